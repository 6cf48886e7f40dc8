"""Composes and prints the closing lines of a command that has finished a run."""

import logging
import shlex
from typing import TYPE_CHECKING, Any

from classifier.config.experiment import ExperimentConfig
from classifier.errors import UserError
from classifier.runtime.console import discard_stdout, printable

if TYPE_CHECKING:
    from classifier.tasks.base import Task

log = logging.getLogger(__name__)


def show(lines: list[str]) -> None:
    """Prints lines to stdout. A failure to print is only a warning, since the work is done."""
    try:
        print(printable("\n".join(lines)), flush=True)
    except OSError as error:
        discard_stdout()
        log.warning(f"cannot print the result ({error.strerror}). It is in summary.json.")


def words(config: ExperimentConfig, summary: dict[str, Any]) -> list[str]:
    """Returns lines with a finished run's scores, where its files are, and commands to try next."""
    from classifier.tasks.base import make_task

    task = make_task(config.task, ())
    lines = []
    titles = {"validation": "Last validation", "best": "Best validation", "test": "Test"}
    if config.only_fits_head:
        lines.append(_describe_fitted_head(config))
        # There is one model, so its best and last validation scores are the same.
        titles = {"best" if summary.get("best") else "validation": "Validation", "test": "Test"}
    for key, title in titles.items():
        if summary.get(key):
            lines += _score_lines(config, task, summary, key, title)
    if "export" in summary:
        step = summary["export"]["step"]
        model = "The model" if config.only_fits_head else f"The model of step {step:,}"
        lines.append(f"{model} is exported to {config.run_path}/export.")
    if config.train.callbacks.enable_report:
        lines.append(f"The report is {config.run_path}/report.html.")
    if commands := _next_commands(config, summary):
        lines.append("Next:")
        lines += [f"  {command}" for command in commands]
    return lines


def _score_lines(
    config: ExperimentConfig, task: "Task", summary: dict[str, Any], key: str, title: str
) -> list[str]:
    """Describes the scores in `summary[key]`, where `key` is "validation", "best" or "test"."""
    from classifier.evaluation.shipped import describe_scores

    scores = summary[key]
    epoch = ""
    notes = task.presentation.describe_sample(scores)
    if key == "best" and not config.only_fits_head:
        epoch = f" at epoch {scores['epoch']:g}"
        monitor = config.evaluation.monitor
        if monitor != task.main:
            notes += f"; chosen by {monitor} {scores[monitor]:.4g}"
    if config.decision.recall and scores.get("before_decisions"):
        notes += "; not the exported model, and scored without the decision thresholds"
    lines = [f"{title} {task.main}: {task.presentation.show(scores[task.main])}{epoch} ({notes})."]
    # The last validation leaves out whatever the lines of the best validation would repeat.
    best = summary.get("best") if key == "validation" else None
    if not best:
        lines += [f"  {line}" for line in task.presentation.describe_baselines(scores)]
    if not best or scores["step"] != best.get("step"):
        lines += [f"  {line}" for line in describe_scores(task, scores)]
    return lines


def _next_commands(config: ExperimentConfig, summary: dict[str, Any]) -> list[str]:
    run_dir = shlex.quote(config.run_path)
    commands = []
    if "export" in summary:
        commands.append(f"classifier predict {run_dir} PHOTO_OR_FOLDER")
        data_flag = "" if summary["best"] else " --data_dir DIR"
        commands.append(f"classifier evaluate {run_dir}{data_flag}")
    if config.train.callbacks.enable_tensorboard and not config.only_fits_head:
        commands.append(f"tensorboard --logdir {run_dir}")
    return commands


def _describe_fitted_head(config: ExperimentConfig) -> str:
    from classifier.reports.fitted_head import describe_fit
    from classifier.runs.directory import RunDirectory

    try:
        spec = RunDirectory(config.run_path).spec()
    except UserError:  # A worker other than the chief may have no run directory.
        spec = None
    return describe_fit(spec)
