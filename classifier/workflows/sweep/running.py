"""Trains the runs of a sweep, and writes the table and the chart that compare them."""

import csv
import io
import logging
import math
import time
from typing import Any, NamedTuple

from classifier.config.experiment import ExperimentConfig
from classifier.data.prepared import PreparedData
from classifier.errors import RunError, Stopped, UserError, argument
from classifier.evaluation.spread import mean_and_interval
from classifier.reports import page
from classifier.runs.directory import RunDirectory
from classifier.runs.lock import Busy
from classifier.runtime import ownership, signals
from classifier.runtime.console import deduplicated_logs, show_logs
from classifier.tasks.base import Task, make_task
from classifier.text import escape_cell
from classifier.training.loop import OUT_OF_TIME
from classifier.training.resume import OtherExperiment
from classifier.training.state import Diverged
from classifier.training.trainer import train_and_eval
from classifier.workflows.one_machine import local_strategy
from classifier.workflows.sweep.trials import Trial

log = logging.getLogger(__name__)
_FIRST_COLUMNS = ("run", "fold", "status")


class Results(NamedTuple):
    """Holds the rows of `sweep.csv`, and the comparison to print."""

    rows: list[dict[str, Any]]
    lines: list[str]


def run_sweep(trials: list[Trial], folder: str, restart: bool) -> Results:
    """Trains each trial that no other job is training."""
    show_logs()
    directory = RunDirectory(folder)
    first_config = trials[0].config
    deadline = time.monotonic() + 60 * (first_config.train.max_minutes or math.inf)
    _check_directory(directory)
    if any(trial.config.evaluation.skip_eval for trial in trials):
        raise UserError("evaluation.skip_eval: a sweep compares validation scores. Remove the key.")
    if len({trial.config.task for trial in trials}) > 1:
        raise UserError(
            "--vary task: scores of different tasks cannot be compared. Run a sweep for each task."
        )
    strategy = local_strategy(first_config.runtime, "sweep")
    prepared = PreparedData()
    for trial in trials:
        if trial.problem:
            log.warning(f"{trial.title_and_fold} is left out: {trial.problem}")
    runnable = [index for index, trial in enumerate(trials) if not trial.problem]
    trials = list(trials)
    with deduplicated_logs():
        for number, index in enumerate(runnable, 1):
            trial = trials[index]
            config = trial.config.replace(model_dir=f"{directory.shown}/{trial.folder_name}")
            if deadline < math.inf:
                seconds_left = max(deadline - time.monotonic(), 1)
                config = config.replace(train=config.train.replace(max_minutes=seconds_left / 60))
            log.info(f"Run {number} of {len(runnable)}: {trial.title_and_fold}.")
            was_finished = RunDirectory(config.run_path).summary().get("status") == "finished"
            try:
                train_and_eval(config, strategy, restart=restart, _prepared=prepared)
            except Busy:
                log.info(f"Run {number} is skipped, since another job is training it.")
            except Diverged as error:
                log.warning(f"{trial.title_and_fold}: {error}")
            except OtherExperiment:
                raise
            except UserError as error:
                trials[index] = trial._replace(problem=str(error))
                if all(other.problem for other in trials):
                    raise
                log.warning(f"{trial.title_and_fold} is left out: {error}")
            signals.end_run()
            if not (was_finished or trials[index].problem):
                _write_results(directory, trials)
                if time.monotonic() > deadline and number < len(runnable):
                    raise Stopped(OUT_OF_TIME)
    return _write_results(directory, trials, is_last=True)


def _check_directory(directory: RunDirectory) -> None:
    """Raises a UserError if the sweep would overwrite a run or one of the user's own files."""
    if directory.is_run:
        raise UserError(
            f"model_dir: {directory.shown} holds a single run. Give the sweep a new folder."
        )
    header = ownership.starts_with(",".join(_FIRST_COLUMNS))
    ownership.require_replaceable(directory / "sweep.csv", header, argument("model_dir"))
    page.check_page_path(directory / "sweep.html")


def _write_results(directory: RunDirectory, trials: list[Trial], is_last: bool = False) -> Results:
    """Writes `sweep.csv` and `sweep.html` from the runs' summaries.

    With `is_last`, it raises a RunError if every run has failed or is invalid.
    """
    config = trials[0].config
    task = make_task(config.task, ())
    metric = task.main if config.evaluation.metric == "loss" else config.evaluation.monitor
    rows = [_result_row(directory, trial) for trial in trials]
    # Other jobs write the same files, so write again until no run has changed in the meantime.
    while True:
        directory.files.write(directory / "sweep.csv", _as_csv(rows))
        means = _mean_scores(task, metric, trials, rows)
        page.write(page.sweep(directory.shown, metric, means, task), directory / "sweep.html")
        latest_rows = [_result_row(directory, trial) for trial in trials]
        if latest_rows == rows:
            break
        rows = latest_rows

    statuses = [row["status"] for row in rows]
    if is_last and set(statuses) <= {"failed", "invalid"}:
        raise RunError(f"{directory.shown}: every run has failed. See the warnings above.")
    width = max(len(mean.title) for mean in means)
    lines = [f"Mean validation {metric} of each setting, with its 95% interval:"]
    lines += [f"  {mean.title:{width}}  {mean.describe(task)}" for mean in means]
    if invalid := statuses.count("invalid"):
        lines.append(f"{invalid} of the runs are invalid. The table's `problem` column says why.")
    if waiting := sum(status not in ("finished", "failed", "invalid") for status in statuses):
        lines.append(
            f"Other jobs are still training {waiting} of the runs. The last job to finish "
            "completes the table."
        )
    folder = directory.shown
    lines.append(f"The table is {folder}/sweep.csv, and the chart is {folder}/sweep.html.")
    return Results(rows, lines)


def _as_csv(rows: list[dict[str, Any]]) -> bytes:
    columns = dict.fromkeys(key for row in rows for key in row)
    text = io.StringIO()
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    for row in rows:
        writer.writerow(
            {
                key: escape_cell(value) if isinstance(value, str) else value
                for key, value in row.items()
            }
        )
    return text.getvalue().encode(errors="replace")


def _result_row(directory: RunDirectory, trial: Trial) -> dict[str, Any]:
    """Returns a trial's row of `sweep.csv`: its status, its setting and any scores."""
    summary = {} if trial.problem else RunDirectory(directory / trial.folder_name).summary()
    status = "invalid" if trial.problem else summary.get("status", "waiting")
    row = dict(zip(_FIRST_COLUMNS, (trial.folder_name, trial.fold or "", status), strict=True))
    row |= trial.setting
    if trial.problem:
        row["problem"] = trial.problem
    if status == "finished":
        row |= _score_columns(trial.config, summary)
    return row


def _score_columns(config: ExperimentConfig, summary: dict[str, Any]) -> dict[str, Any]:
    """Returns a finished run's validation and test scores, by column name.

    The validation scores come from the last evaluation, since the best of many would favour the
    noisiest settings. But decisions are fitted only to the exported checkpoint. So if the last
    evaluation was made without the run's decisions, the best checkpoint's scores are used.
    """
    names = (*config.logged_metrics, config.evaluation.monitor, "examples")
    lacks_decisions = (summary.get("validation") or {}).get("before_decisions")
    validation_entry = "best" if lacks_decisions else "validation"
    columns: dict[str, Any] = {}
    for entry, prefix in ((validation_entry, ""), ("test", "test_")):
        if scores := summary.get(entry):
            columns |= {prefix + name: scores[name] for name in names if name in scores}
            if interval := make_task(config.task, ()).scoring.interval(scores):
                columns[f"{prefix}interval_low"], columns[f"{prefix}interval_high"] = interval
    return columns


def _mean_scores(
    task: Task, metric: str, trials: list[Trial], rows: list[dict[str, Any]]
) -> list[page.Mean]:
    """Returns each setting's score, averaged over its folds, with the best setting first."""
    rows_by_setting: dict[str, list[dict[str, Any]]] = {}
    for trial, row in zip(trials, rows, strict=True):
        rows_by_setting.setdefault(trial.title, []).append(row)
    means = [
        _mean_of_folds(task, metric, title, fold_rows)
        for title, fold_rows in rows_by_setting.items()
    ]
    sign = 1 if metric.rpartition("/")[2] in task.scoring.minimised else -1
    return sorted(means, key=lambda mean: math.inf if mean.value is None else sign * mean.value)


def _mean_of_folds(task: Task, metric: str, title: str, rows: list[dict[str, Any]]) -> page.Mean:
    """Returns one setting's mean score and 95% interval, from the rows of its folds."""
    scored = [row for row in rows if metric in row]
    if len(scored) <= 1:
        row = scored[0] if scored else {}
        has_interval = metric == task.main and "interval_low" in row
        interval = (row["interval_low"], row["interval_high"]) if has_interval else None
        return page.Mean(title, len(scored), len(rows), row.get(metric), interval)
    mean, low, high = mean_and_interval([row[metric] for row in scored])
    # Folds may agree by chance, so the interval is at least as wide as that of the pooled examples.
    pooled = {task.main: mean, "examples": sum(row.get("examples", 0) for row in rows)}
    pooled_low, pooled_high = task.scoring.interval(pooled) or (low, high)
    floor, ceiling = task.scoring.bounds(metric.rpartition("/")[2])
    interval = (max(min(low, pooled_low), floor), min(max(high, pooled_high), ceiling))
    return page.Mean(title, len(scored), len(rows), mean, interval)
