"""The base class for a task's metrics and per-example errors."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from classifier.tasks.records import Outputs, Scores

if TYPE_CHECKING:
    from classifier.tasks.base import Task

SUSPECT = 0.9  # from this `suspicion` on, a label is likely to be wrong


class Scoring(abc.ABC):
    """Computes metrics from labels and logits, in NumPy."""

    minimised: ClassVar[tuple[str, ...]] = ("loss",)  # of any other metric, more is better

    def __init__(self, task: Task) -> None:
        self.task = task

    @abc.abstractmethod
    def metrics(self, outputs: Outputs) -> Scores:
        """Scores the answers under `rule`: the plain `loss`, and each metric in `TASKS`."""

    def resampled(self, outputs: Outputs, weights: np.ndarray) -> np.ndarray | None:
        """The main metric under each row of example weights, if its interval is a bootstrap's."""
        return None

    def baselines(self, outputs: Outputs) -> Scores:
        """What is logged beside the metrics, to judge them by."""
        return {}

    def breakdown(self, outputs: Outputs) -> Scores:
        """What `evaluate` adds to the scores."""
        return {}

    def figures(self, outputs: Outputs) -> Scores:
        """What the report draws, beside the breakdown."""
        return {}

    def errors(self, outputs: Outputs) -> np.ndarray:
        """How badly each example is answered: 0 if rightly."""
        return np.zeros(len(outputs.labels))

    def suspicion(self, outputs: Outputs) -> tuple[np.ndarray, np.ndarray]:
        """Given held-out logits: a score up to 1 for each label, and the one to suggest for it."""
        return np.zeros(len(outputs.labels)), outputs.labels

    def calibrated_loss(self, outputs: Outputs) -> float:
        """The loss, less what is due to too much or too little confidence throughout."""
        return float(self.metrics(outputs)["loss"])

    def survives(self, before: Outputs, after: Outputs) -> bool:
        """Whether a model's outputs give evidence that a change of the images keeps each label."""
        return False

    def skill(self, scores: Scores) -> float:
        """1 for a perfect model."""
        return float(scores[self.task.main])

    def bounds(self, metric: str) -> tuple[float, float]:
        return 0, 1

    def interval(self, scores: Scores) -> Sequence[float] | None:
        """The 95% interval of the main metric."""
        return scores.get(f"{self.task.main}_interval")

    def standard_error(self, scores: Scores, metric: str) -> float:
        low, high = (self.interval(scores) if metric == self.task.main else None) or (0, 0)
        return (high - low) / 3.92
