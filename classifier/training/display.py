"""Shows a run's progress, as a bar on a terminal or as plain lines in a log file."""

import datetime
import logging
import math
import sys
import time
from collections.abc import Callable
from typing import TextIO, cast

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from classifier.config.tasks import TASKS
from classifier.data.splits import Splits
from classifier.planning.notices import describe_plan
from classifier.planning.plan import Plan
from classifier.runtime.console import ErrorIgnoringStream, can_draw_bar
from classifier.runtime.devices.strategy import strategy_name
from classifier.runtime.hardware import device_type
from classifier.tasks.base import Task
from classifier.tasks.records import Scores
from classifier.training.job import Job

log = logging.getLogger(__name__)
_REDRAW_SECONDS = 0.2
_MAX_ENVIRONMENT_SCORES = 4  # on one line


def announce(job: Job, plan: Plan, splits: Splits, parameter_count: int) -> None:
    """Logs the data, the model and the distribution strategy at the start of a job."""
    for line in describe_plan(plan, splits, parameter_count):
        log.info(line)
    if plan.config.only_fits_head:
        return
    noun = "replicas" if plan.replicas > 1 else "replica"
    replicas = f"{plan.replicas} {device_type(job.strategy)} {noun}"
    batch = f"global batch {plan.spec.global_batch}"
    if plan.accumulation_steps > 1:
        batch += f" in {plan.accumulation_steps} microbatches"
    strategy = strategy_name(job.strategy)
    log.info(f"Distribution strategy: {strategy}; {replicas}, {batch}, {job.precision}.")


def _format_scores(task: Task, scores: Scores) -> str:
    """Formats the loss, the task's metrics, the last few per-environment scores and sparsity."""
    by_environment = [name for name in scores if name.endswith(f"/{task.main}")]
    names = [task.main, *by_environment[-_MAX_ENVIRONMENT_SCORES:], *TASKS[task.name].metrics[1:]]
    parts = [f"loss {scores['loss']:.4f}"]
    parts += [f"{name} {task.presentation.show(scores[name])}" for name in names if name in scores]
    if "sparsity" in scores:
        parts.append(f"sparsity {scores['sparsity']:.2%}")
    return ", ".join(parts)


class Display:
    """Shows a run's progress and scores. It is a context manager, which removes the bar on exit.

    A run that only fits a head shows its validation scores, and nothing about steps or epochs.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.task = plan.task
        self._shows_steps = not plan.config.only_fits_head
        self._drawn_at = 0.0
        self._bar: Progress | None = None

    def __enter__(self) -> "Display":
        if self._shows_steps and can_draw_bar():
            columns = (
                TextColumn("{task.description}"),
                BarColumn(None),
                TextColumn("{task.fields[text]}"),
            )
            console = Console(
                file=cast(TextIO, ErrorIgnoringStream(sys.stderr)), highlight=False, markup=False
            )
            self._bar = Progress(
                *columns,
                console=console,
                transient=True,
                auto_refresh=False,
                redirect_stdout=ErrorIgnoringStream(sys.stdout).isatty(),
            )
            self._row = self._bar.add_task(
                "Starting", total=self.plan.timeline.total_steps, text=""
            )
            self._bar.start()
            console.show_cursor()  # A killed process would leave the cursor hidden.
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def update_bar(
        self, step: int, read_scores: Callable[[], Scores], examples_per_second: float
    ) -> None:
        """Redraws the bar if that is due. Only then is `read_scores` called, as it may be slow."""
        if not self._bar or time.monotonic() - self._drawn_at <= _REDRAW_SECONDS:
            return
        self._drawn_at = time.monotonic()
        scores = read_scores()
        parts = [f"loss {scores['loss']:.3f}"]
        if self.task.main in scores:
            parts.append(self.task.presentation.show(scores[self.task.main]))
        parts.append(self._format_throughput(step, examples_per_second))
        self._bar.update(
            self._row,
            completed=step,
            description=self._format_epoch(step),
            text=", ".join(parts),
            refresh=True,
        )

    def show_train_line(self, line: Scores, examples_per_second: float) -> None:
        """Logs a training line of `metrics.jsonl`, unless the bar already shows the progress."""
        if self._shows_steps and not self._bar:
            step = line["step"]
            scores = _format_scores(self.task, line)
            throughput = self._format_throughput(step, examples_per_second)
            log.info(f"Step {step:,}/{self.plan.timeline.total_steps:,}: {scores}, {throughput}")

    def show_scores(self, step: int, train: Scores | None, validation: Scores | None) -> None:
        """Logs the scores at the end of an epoch, or of a mid-epoch evaluation (no `train`)."""
        parts = []
        if train and self._shows_steps:
            parts.append(f"train {_format_scores(self.task, train)}")
        if validation:
            partial = " (partial)" if validation.get("partial") else ""
            parts.append(f"validation {_format_scores(self.task, validation)}{partial}")
        if not self._shows_steps:
            title = "The fitted head"
        elif train:
            title = self._format_epoch(step)
        else:
            title = f"Step {step:,}"
        if parts:
            log.info(f"{title}: {'; '.join(parts)}")

    def _format_epoch(self, step: int) -> str:
        timeline = self.plan.timeline
        return f"Epoch {math.ceil(step / timeline.steps_per_epoch)}/{timeline.total_epochs}"

    def _format_throughput(self, step: int, examples_per_second: float) -> str:
        """Formats the throughput and the time that the remaining steps would take at that rate."""
        examples_left = (self.plan.timeline.total_steps - step) * self.plan.spec.global_batch
        time_left = datetime.timedelta(seconds=round(examples_left / examples_per_second))
        return f"{examples_per_second:,.0f} images/s, {time_left} left"
