"""Defines `Scoring`, the base class for a task's metrics and per-example errors."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from classifier.tasks.records import Outputs, Scores

if TYPE_CHECKING:
    from classifier.tasks.base import Task

# A label whose `Scoring.suspicion` is at least this high is likely to be wrong.
SUSPICION_THRESHOLD = 0.9


class Suspicion(NamedTuple):
    """Holds, for each example, how suspect its label is and which label to suggest instead."""

    scores: np.ndarray  # from 0 to 1
    suggested_labels: np.ndarray


class ClassScore(NamedTuple):
    """Holds the `Scoring.class_metric` of one class, tag or target."""

    value: float | None  # None if no example has the class
    examples: int


class Scoring(abc.ABC):
    """Computes metrics from labels and logits, in NumPy."""

    minimised: ClassVar[tuple[str, ...]] = ("loss",)  # the metrics for which lower is better
    class_metric: ClassVar[str] = "score"  # the metric of `class_scores`
    is_main_a_share: ClassVar[bool] = False  # True if it is the share of examples without a mistake

    def __init__(self, task: Task) -> None:
        self.task = task

    @abc.abstractmethod
    def metrics(self, outputs: Outputs) -> Scores:
        """Scores the answers that `Task.rule` gives for these logits.

        The result has each of the task's metrics in `TASKS`, and `loss`, which is computed without
        class weights or label smoothing.
        """

    def weighted_main_metric(self, outputs: Outputs, weights: np.ndarray) -> np.ndarray | None:
        """Returns the main metric under each row of example `weights` [draws, N], to bootstrap it.

        A task whose confidence interval does not come from a bootstrap returns None.
        """
        return None

    def baselines(self, outputs: Outputs) -> Scores:
        """Returns reference scores to log beside the metrics, such as a constant predictor's.

        The baseline of a metric has the key `baseline_<metric>`.
        """
        return {}

    def breakdown(self, outputs: Outputs) -> Scores:
        """Returns the detailed scores that `evaluate` and the report add, such as per-class F1."""
        return {}

    def figures(self, outputs: Outputs) -> Scores:
        """Returns the JSON-ready data for the report's charts, such as curves and confusions."""
        return {}

    def errors(self, outputs: Outputs) -> np.ndarray:
        """Returns the severity of each example's mistake, which is 0 for a correct answer."""
        return np.zeros(len(outputs.labels))

    def mistakes(self, outputs: Outputs) -> np.ndarray:
        """Returns the size of each example's mistake, on a scale that all models share."""
        return (self.errors(outputs) > 0).astype(float)

    def class_scores(self, outputs: Outputs) -> dict[str, ClassScore]:
        """Returns one score for each class, tag or target, by which two models are compared."""
        classes = self.breakdown(outputs).get("classes", {})
        return {k: ClassScore(v[self.class_metric], v["examples"]) for k, v in classes.items()}

    def suspicion(self, outputs: Outputs) -> Suspicion:
        """Rates how likely each label is to be wrong. The logits must be out-of-fold."""
        return Suspicion(np.zeros(len(outputs.labels)), outputs.labels)

    def example_losses(self, outputs: Outputs) -> np.ndarray:
        """Returns each example's loss, by which `auto` compares models on the same images."""
        count = len(outputs.labels)
        return np.array([self.metrics(outputs.subset([row]))["loss"] for row in range(count)])

    def best_logit_factor(self, outputs: Outputs) -> float:
        """Returns the factor on the logits that removes an overall over- or underconfidence."""
        return 1.0

    def resampled_main_metric(self, outputs: Outputs, weights: np.ndarray) -> np.ndarray:
        """Returns the main metric under each row of example `weights` [draws, N], for any task."""
        scores = self.weighted_main_metric(outputs, weights)
        if scores is not None:
            return scores
        draws = (np.repeat(np.arange(len(row)), row.astype(int)) for row in weights)
        return np.array([self.metrics(outputs.subset(rows))[self.task.main] for rows in draws])

    def survives(self, before: Outputs, after: Outputs) -> bool:
        """Tells whether a transform of the images, such as a flip, appears to keep labels valid.

        `before` and `after` are one model's outputs for the original and the transformed images.
        """
        return False

    def skill(self, scores: Scores) -> float:
        """Returns a unitless score for which higher is better, and a perfect model gets 1."""
        return float(scores[self.task.main])

    def bounds(self, metric: str) -> tuple[float, float]:
        """Returns the lowest and the highest value that the metric can have."""
        return 0, 1

    def interval(self, scores: Scores) -> Sequence[float] | None:
        """Returns the ends of the main metric's 95% confidence interval, or None if unknown."""
        return scores.get(f"{self.task.main}_interval")

    def standard_error(self, scores: Scores, metric: str) -> float:
        """Estimates the standard error of a metric in `scores`. Returns 0 if it is unknown."""
        interval = self.interval(scores) if metric == self.task.main else None
        low, high = interval or (0, 0)
        return (high - low) / 3.92  # a 95% interval spans 2 x 1.96 standard errors


def none_if_nan(value: float) -> float | None:
    """Returns a JSON-ready score: None where the score is undefined, and otherwise a float."""
    return None if np.isnan(value) else float(value)
