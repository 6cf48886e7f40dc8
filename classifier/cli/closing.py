"""What a command says of a finished run."""

import logging
import shlex
from typing import Any

from classifier.config.experiment import ExperimentConfig
from classifier.errors import UserError
from classifier.runtime.console import discard_stdout, printable

log = logging.getLogger(__name__)


def show(lines: list[str]) -> None:
    try:
        print(printable("\n".join(lines)), flush=True)
    except OSError as error:  # the run is no less finished
        discard_stdout()
        log.warning(f"cannot print the result ({error.strerror}). It is in summary.json.")


def words(config: ExperimentConfig, summary: dict[str, Any]) -> list[str]:
    from classifier.evaluation.shipped import describe_scores
    from classifier.tasks.base import make_task

    task = make_task(config.task, ())
    lines = []
    titles = {"validation": "Last validation", "best": "Best validation", "test": "Test"}
    if config.only_fits_head:
        lines.append(_describe_fitted_head(config))
        # There is one model, so its best and last validation scores are the same.
        titles = {"best" if summary.get("best") else "validation": "Validation", "test": "Test"}
    for key, title in titles.items():
        if result := summary.get(key):
            is_chosen = key == "best" and not config.only_fits_head
            epoch = f" at epoch {result['epoch']:g}" if is_chosen else ""
            notes = task.presentation.describe_sample(result)
            if is_chosen and (monitor := config.evaluation.monitor) != task.main:
                notes += f"; chosen by {monitor} {result[monitor]:.4g}"
            if config.decision.recall and result.get("before_decisions"):
                notes += "; before the decisions, and not the exported model"
            score = task.presentation.show(result[task.main])
            lines.append(f"{title} {task.main}: {score}{epoch} ({notes}).")
            if key != "validation" or not summary.get("best"):
                lines += [f"  {line}" for line in task.presentation.describe_baselines(result)]
            if key != "validation" or result["step"] != (summary.get("best") or {}).get("step"):
                lines += [f"  {line}" for line in describe_scores(task, result)]
    run_dir = shlex.quote(config.run_path)
    commands = []
    if "export" in summary:
        step = summary["export"]["step"]
        model = "The model" if config.only_fits_head else f"The model of step {step:,}"
        lines.append(f"{model} is exported to {config.run_path}/export.")
        commands.append(f"classifier predict {run_dir} PHOTO_OR_FOLDER")
        commands.append(
            f"classifier evaluate {run_dir}{'' if summary['best'] else ' --data_dir DIR'}"
        )
    if config.train.callbacks.enable_report:
        lines.append(f"The report is {config.run_path}/report.html.")
    if config.train.callbacks.enable_tensorboard and not config.only_fits_head:
        commands.append(f"tensorboard --logdir {run_dir}")
    return lines + ["Next:"] * bool(commands) + [f"  {command}" for command in commands]


def _describe_fitted_head(config: ExperimentConfig) -> str:
    from classifier.reports.fitted_head import describe_fit
    from classifier.runs.directory import RunDirectory

    try:
        spec = RunDirectory(config.run_path).spec()
    except UserError:  # only the chief has a run directory
        spec = None
    return describe_fit(spec)
