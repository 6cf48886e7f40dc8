"""`classifier sweep`: a run for each setting and fold, and their scores side by side."""

import csv
import hashlib
import io
import logging
import math
import re
import time
from typing import Any, NamedTuple

from classifier.config.experiment import ExperimentConfig
from classifier.data.prepared import PreparedData
from classifier.errors import RunError, Stopped, UserError
from classifier.evaluation.spread import mean_and_interval
from classifier.reports import page
from classifier.runs.directory import RunDirectory
from classifier.runs.lock import Busy
from classifier.runtime import ownership, signals
from classifier.runtime.console import once_each, show_logs
from classifier.tasks.base import Task, make_task
from classifier.text import as_cell
from classifier.training.loop import OUT_OF_TIME
from classifier.training.resume import OtherExperiment
from classifier.training.state import Diverged
from classifier.training.trainer import train_and_eval
from classifier.workflows.one_machine import local_strategy

log = logging.getLogger(__name__)
_FIRST_COLUMNS = ("run", "fold", "status")


class Trial(NamedTuple):
    """Is one setting on one fold, which is 0 without folds."""

    setting: dict[str, str]
    fold: int
    config: ExperimentConfig  # of an invalid setting, that of any valid one
    problem: str = ""  # why the setting is invalid

    @property
    def title_and_fold(self) -> str:
        return f"{self.title}, fold {self.fold}" if self.fold else self.title

    @property
    def title(self) -> str:
        return ", ".join(map("=".join, self.setting.items())) or "as configured"

    @property
    def name(self) -> str:
        """Of its folder. It stays the same when other values join the sweep."""
        pairs = sorted(self.setting.items())
        text = "_".join(f"{key.rpartition('.')[2]}-{value}" for key, value in pairs)
        mark = hashlib.sha256(ascii(pairs).encode()).hexdigest()[:6]
        pieces = [re.sub(r"[^\w.-]+", "-", text, flags=re.ASCII)[:80], mark] if pairs else []
        return "_".join(pieces + [f"fold{self.fold}"] * bool(self.fold))


def sweep(trials: list[Trial], folder: str, restart: bool) -> list[str]:
    """Trains the runs that no other job has. Returns the table's lines."""
    show_logs()
    home, first = RunDirectory(folder), trials[0].config
    deadline = time.monotonic() + 60 * (first.train.max_minutes or math.inf)
    _check_place(home)
    if any(trial.config.evaluation.skip_eval for trial in trials):
        raise UserError("evaluation.skip_eval: a sweep compares validation scores. Remove it.")
    if len({trial.config.task for trial in trials}) > 1:
        raise UserError("--vary task: the tasks' scores cannot be compared. Make a sweep for each.")
    strategy, prepared = local_strategy(first.runtime, "sweep"), PreparedData()
    for trial in (each for each in trials if each.problem):
        log.warning(f"{trial.title_and_fold} is left out: {trial.problem}")
    runnable = [index for index, trial in enumerate(trials) if not trial.problem]
    trials = list(trials)
    with once_each():
        for number, index in enumerate(runnable, 1):
            trial = trials[index]
            config = trial.config.replace(model_dir=f"{home.shown}/{trial.name}")
            if (left := deadline - time.monotonic()) < math.inf:
                config = config.replace(train=config.train.replace(max_minutes=max(left, 1) / 60))
            log.info(f"Run {number} of {len(runnable)}: {trial.title_and_fold}.")
            is_done = RunDirectory(config.run_path).summary().get("status") == "finished"
            try:
                train_and_eval(config, strategy, restart=restart, _prepared=prepared)
            except Busy:
                log.info(f"Another job has run {number}.")
            except Diverged as error:
                log.warning(f"{trial.title_and_fold}: {error}")
            except OtherExperiment:
                raise
            except UserError as error:
                trials[index] = trial._replace(problem=str(error))
                if all(each.problem for each in trials):
                    raise
                log.warning(f"{trial.title_and_fold} is left out: {error}")
            signals.end_run()
            if not (is_done or trials[index].problem):
                _write(home, trials)
                if time.monotonic() > deadline and number < len(runnable):
                    raise Stopped(OUT_OF_TIME)
    return _write(home, trials, is_last=True)


def _check_place(home: RunDirectory) -> None:
    if home.is_run:
        raise UserError(f"model_dir: {home.shown} is one run. Give the sweep a new folder.")
    header = ownership.starts_with(",".join(_FIRST_COLUMNS))
    ownership.require_replaceable(home / "sweep.csv", header, "--model_dir")
    page.check_place(home / "sweep.html")


def _write(home: RunDirectory, trials: list[Trial], is_last: bool = False) -> list[str]:
    """Other jobs write too, so this one goes on until what it wrote is still true."""
    config, rows = trials[0].config, None
    task = make_task(config.task, ())
    metric = task.main if config.evaluation.metric == "loss" else config.evaluation.monitor
    while rows != (rows := [_row(home, trial) for trial in trials]):
        columns = dict.fromkeys(key for row in rows for key in row)
        writer = csv.DictWriter(text := io.StringIO(), columns, lineterminator="\n")
        writer.writeheader()
        for row in rows:
            writer.writerow({k: as_cell(v) if isinstance(v, str) else v for k, v in row.items()})
        home.files.write(home / "sweep.csv", text.getvalue().encode(errors="replace"))
        means = _means(task, metric, trials, rows)
        page.write(page.sweep(home.shown, metric, means, task), home / "sweep.html")
    statuses = [row["status"] for row in rows or ()]
    if is_last and set(statuses) <= {"failed", "invalid"}:
        raise RunError(f"{home.shown}: every run has failed. See the warnings above.")
    width = max(len(mean.title) for mean in means)
    lines = [f"Validation {metric}: the mean, and its 95% interval."]
    lines += [f"  {mean.title:{width}}  {mean.describe(task)}" for mean in means]
    if invalid := statuses.count("invalid"):
        lines.append(f"{invalid} of the runs are invalid. The table's `problem` column says why.")
    if waiting := sum(status not in ("finished", "failed", "invalid") for status in statuses):
        lines.append(f"Other jobs have {waiting} of the runs. The last to end completes the table.")
    return [*lines, f"The table is {home.shown}/sweep.csv, and the chart {home.shown}/sweep.html."]


def _row(home: RunDirectory, trial: Trial) -> dict[str, Any]:
    """Takes the last evaluation, since the best of many would flatter the settings that vary most.

    Decisions are fitted only to the exported checkpoint, so with them it takes that one's.
    """
    summary = {} if trial.problem else RunDirectory(home / trial.name).summary()
    status = "invalid" if trial.problem else summary.get("status", "waiting")
    row = dict(zip(_FIRST_COLUMNS, (trial.name, trial.fold or "", status), strict=True))
    row |= {"problem": trial.problem} if trial.problem else {}
    names = (*trial.config.logged_metrics, trial.config.evaluation.monitor, "examples")
    is_undecided = (summary.get("validation") or {}).get("before_decisions")
    entries = (("best" if is_undecided else "validation", ""), ("test", "test_"))
    for entry, prefix in entries if status == "finished" else ():
        if scores := summary.get(entry):
            row |= {prefix + name: scores[name] for name in names if name in scores}
            if ends := make_task(trial.config.task, ()).scoring.interval(scores):
                row |= {f"{prefix}interval_low": ends[0], f"{prefix}interval_high": ends[1]}
    return {key: row[key] for key in _FIRST_COLUMNS} | trial.setting | row


def _means(
    task: Task, metric: str, trials: list[Trial], rows: list[dict[str, Any]]
) -> list[page.Mean]:
    settings: dict[str, list[dict[str, Any]]] = {}
    for trial, row in zip(trials, rows, strict=True):
        settings.setdefault(trial.title, []).append(row)
    means = []
    for title, own in settings.items():
        values = [row[metric] for row in own if metric in row]
        if len(values) > 1:
            mean, *ends = mean_and_interval(values)
            # Folds that happen to agree are no surer than all of their examples together.
            pooled = {task.main: mean, "examples": sum(row.get("examples", 0) for row in own)}
            least = task.scoring.interval(pooled) or ends
            floor, ceiling = task.scoring.bounds(metric.rpartition("/")[2])
            low, high = max(min(ends[0], least[0]), floor), min(max(ends[1], least[1]), ceiling)
            means.append(page.Mean(title, len(values), len(own), mean, (low, high)))
        else:
            (scored,) = [row for row in own if metric in row] or [{}]
            has_ends = metric == task.main and "interval_low" in scored
            interval = (scored["interval_low"], scored["interval_high"]) if has_ends else None
            means.append(page.Mean(title, len(values), len(own), scored.get(metric), interval))
    sign = 1 if metric.rpartition("/")[2] in task.scoring.minimised else -1
    return sorted(means, key=lambda each: math.inf if each.value is None else sign * each.value)
