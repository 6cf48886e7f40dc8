"""What a person sees of a run: a bar on a terminal, and plain lines in a log file."""

import datetime
import logging
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from classifier.data.examples import Examples
from classifier.errors import listing
from classifier.runtime.hardware import device_type
from classifier.runtime.strategy import strategy_name
from classifier.training.job import Job
from classifier.training.plan import Plan

log = logging.getLogger(__name__)
_BAR_SECONDS = 0.2


def describe_plan(plan: Plan, splits: Mapping[str, Examples], parameters: int) -> list[str]:
    record, timeline, model = plan.record, plan.timeline, plan.config.model
    counts = ", ".join(f"{len(examples):,} {name}" for name, examples in splits.items())
    later = f", then {sum(timeline.stage_steps):,} steps of self-training"
    shape = "x".join(map(str, plan.preprocessing.shape))
    return [
        f"Data: {counts}; {shape}; {len(record.class_names):,} classes: "
        f"{listing(record.class_names, 10)}.",
        f"Model: {model.name}, {parameters:,} parameters; {model.optimizer.name}, "
        f"{model.learning_rate.name} rate; {_counted(timeline.epochs, 'epoch')} of "
        f"{_counted(timeline.steps_per_epoch, 'step')}{later if timeline.stage_steps else ''}.",
        *(
            f"Environments of the {name} data: {listing(examples.environment_names)}."
            for name, examples in splits.items()
            if examples.environment_names
        ),
    ]


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def announce(job: Job, plan: Plan, splits: Mapping[str, Examples], parameters: int) -> None:
    for line in describe_plan(plan, splits, parameters):
        log.info(line)
    replicas = f"{plan.replicas} {device_type(job.strategy)} replica{'s' * (plan.replicas > 1)}"
    parts = f" in {plan.accumulation_steps} parts" if plan.accumulation_steps > 1 else ""
    log.info(
        f"Strategy: {strategy_name(job.strategy)}, {replicas}, global batch "
        f"{plan.record.global_batch}{parts}, {job.precision}."
    )


def describe_scores(scores: Mapping[str, Any]) -> str:
    text = f"loss {scores['loss']:.4f}, accuracy {scores['accuracy']:.2%}"
    others = [name for name in scores if name.endswith("/accuracy")][-4:]
    others += [n for n in ("top_5", "balanced_accuracy", "macro_f1", "sparsity") if n in scores]
    return text + "".join(f", {name} {scores[name]:.2%}" for name in others)


class Display:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._drawn_at = 0.0
        self._bar: Progress | None = None

    def __enter__(self) -> "Display":
        if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
            columns = (
                TextColumn("{task.description}"),
                BarColumn(None),
                TextColumn("{task.fields[text]}"),
            )
            console = Console(file=sys.stderr, highlight=False, markup=False)
            self._bar = Progress(
                *columns,
                console=console,
                transient=True,
                auto_refresh=False,
                redirect_stdout=sys.stdout.isatty(),
            )
            self._task = self._bar.add_task(
                "Starting", total=self.plan.timeline.total_steps, text=""
            )
            self._bar.start()
            console.show_cursor()  # a kill would leave it hidden
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def step(self, step: int, scores: Callable[[], Mapping[str, Any]], speed: float) -> None:
        if self._bar and time.monotonic() - self._drawn_at > _BAR_SECONDS:
            self._drawn_at, now = time.monotonic(), scores()
            text = f"loss {now['loss']:.3f} acc {now['accuracy']:.1%} {self._pace(step, speed)}"
            self._bar.update(
                self._task, completed=step, description=self._epoch(step), text=text, refresh=True
            )

    def train_line(self, line: Mapping[str, Any], speed: float) -> None:
        if not self._bar:
            step, total = line["step"], self.plan.timeline.total_steps
            log.info(f"Step {step:,}/{total:,}: {describe_scores(line)}, {self._pace(step, speed)}")

    def result(
        self, step: int, train: Mapping[str, Any] | None, validation: Mapping[str, Any] | None
    ) -> None:
        named = {"train": train, "validation": validation}
        scores = "; ".join(f"{name} {describe_scores(s)}" for name, s in named.items() if s)
        partial = " (partial)" if validation and validation.get("partial") else ""
        log.info(f"{self._epoch(step) if train else f'Step {step:,}'}: {scores}{partial}")

    def _epoch(self, step: int) -> str:
        timeline = self.plan.timeline
        return f"Epoch {-(-step // timeline.steps_per_epoch)}/{timeline.total_epochs}"

    def _pace(self, step: int, speed: float) -> str:
        examples_left = (self.plan.timeline.total_steps - step) * self.plan.record.global_batch
        left = datetime.timedelta(seconds=round(examples_left / speed))
        return f"{speed:,.0f} images/s, {left} left"
