"""What a person sees of a run: a bar on a terminal, and plain lines in a log file."""

import datetime
import logging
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
from classifier.runtime.console import Forgiving
from classifier.runtime.devices.strategy import strategy_name
from classifier.runtime.hardware import device_type
from classifier.tasks.base import Task
from classifier.tasks.records import Scores
from classifier.training.job import Job

log = logging.getLogger(__name__)
_BAR_SECONDS = 0.2


def announce(job: Job, plan: Plan, splits: Splits, parameters: int) -> None:
    for line in describe_plan(plan, splits, parameters):
        log.info(line)
    replicas = f"{plan.replicas} {device_type(job.strategy)} replica{'s' * (plan.replicas > 1)}"
    microbatches = (
        f" in {plan.accumulation_steps} microbatches" if plan.accumulation_steps > 1 else ""
    )
    parts = [strategy_name(job.strategy), replicas]
    if not plan.config.only_fits_head:
        parts.append(f"global batch {plan.spec.global_batch}{microbatches}")
    log.info(f"Strategy: {', '.join(parts)}, {job.precision}.")


def describe_scores(task: Task, scores: Scores) -> str:
    names = [task.main, *[name for name in scores if name.endswith(f"/{task.main}")][-4:]]
    names = [name for name in (*names, *TASKS[task.name].metrics[1:]) if name in scores]
    sparsity = f", sparsity {scores['sparsity']:.2%}" if "sparsity" in scores else ""
    shown = "".join(f", {name} {task.presentation.show(scores[name])}" for name in names)
    return f"loss {scores['loss']:.4f}{shown}{sparsity}"


class Display:
    """Shows a run's progress and scores while it is entered."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.task = plan, plan.task
        self._shows_steps = not plan.config.only_fits_head
        self._drawn_at = 0.0
        self._bar: Progress | None = None

    def __enter__(self) -> "Display":
        if self._shows_steps and Forgiving(sys.stderr).isatty() and log.isEnabledFor(logging.INFO):
            columns = (
                TextColumn("{task.description}"),
                BarColumn(None),
                TextColumn("{task.fields[text]}"),
            )
            console = Console(
                file=cast(TextIO, Forgiving(sys.stderr)), highlight=False, markup=False
            )
            self._bar = Progress(
                *columns,
                console=console,
                transient=True,
                auto_refresh=False,
                redirect_stdout=Forgiving(sys.stdout).isatty(),
            )
            self._row = self._bar.add_task(
                "Starting", total=self.plan.timeline.total_steps, text=""
            )
            self._bar.start()
            console.show_cursor()  # a kill would leave it hidden
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def step(self, step: int, scores: Callable[[], Scores], speed: float) -> None:
        if self._bar and time.monotonic() - self._drawn_at > _BAR_SECONDS:
            self._drawn_at, now = time.monotonic(), scores()
            score = (
                f"{self.task.presentation.show(now[self.task.main])}, "
                if self.task.main in now
                else ""
            )
            text = f"loss {now['loss']:.3f}, {score}{self._pace(step, speed)}"
            self._bar.update(
                self._row, completed=step, description=self._epoch(step), text=text, refresh=True
            )

    def train_line(self, line: Scores, speed: float) -> None:
        if self._shows_steps and not self._bar:
            step, total = line["step"], self.plan.timeline.total_steps
            scores = describe_scores(self.task, line)
            log.info(f"Step {step:,}/{total:,}: {scores}, {self._pace(step, speed)}")

    def result(self, step: int, train: Scores | None, validation: Scores | None) -> None:
        named = {"train": train if self._shows_steps else None, "validation": validation}
        scores = "; ".join(
            f"{name} {describe_scores(self.task, s)}" for name, s in named.items() if s
        )
        partial = " (partial)" if validation and validation.get("partial") else ""
        if self._shows_steps:
            log.info(f"{self._epoch(step) if train else f'Step {step:,}'}: {scores}{partial}")
        elif validation:
            log.info(f"The fitted head: {scores}{partial}")

    def _epoch(self, step: int) -> str:
        timeline = self.plan.timeline
        return f"Epoch {-(-step // timeline.steps_per_epoch)}/{timeline.total_epochs}"

    def _pace(self, step: int, speed: float) -> str:
        examples_left = (self.plan.timeline.total_steps - step) * self.plan.spec.global_batch
        left = datetime.timedelta(seconds=round(examples_left / speed))
        return f"{speed:,.0f} images/s, {left} left"
