"""Figures from a model's predictions. They follow scikit-learn's definitions."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

CALIBRATION_BINS = 10
_Z = 1.959964  # for 95%


@dataclasses.dataclass(frozen=True)
class Predictions:
    """An array each, with an element an example."""

    labels: np.ndarray
    predicted: np.ndarray
    confidence: np.ndarray  # the probability of the predicted class
    losses: np.ndarray
    in_top_5: np.ndarray

    @property
    def is_right(self) -> np.ndarray:
        return self.labels == self.predicted

    def subset(self, chosen: np.ndarray) -> "Predictions":
        return Predictions(*(column[chosen] for column in vars(self).values()))


def by_class(found: Predictions, class_names: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Precision is None for a class that is never predicted, and recall for one that is absent."""

    def share(part: int, whole: int) -> float | None:
        return part / whole if whole else None

    counts = (each.tolist() for each in _counts(found, len(class_names)))
    return {
        name: {
            "precision": share(right, said),
            "recall": share(right, true),
            "f1": share(2 * right, true + said),
            "examples": true,
        }
        for name, true, said, right in zip(class_names, *counts, strict=True)
    }


def class_means(found: Predictions) -> dict[str, float]:
    """Recall over the classes that are present, and F1 over those that are predicted too."""
    true, said, right = _counts(found, max(found.labels.max(), found.predicted.max()) + 1)
    either = true + said > 0
    return {
        "balanced_accuracy": float(np.mean(right[true > 0] / true[true > 0])),
        "macro_f1": float(np.mean(2 * right[either] / (true + said)[either])),
    }


def confusions(found: Predictions) -> list[list[int]]:
    """[true class, predicted class, count] for each pair that occurs."""
    pairs, counts = np.unique([found.labels, found.predicted], axis=1, return_counts=True)
    return np.vstack([pairs, counts]).T.tolist()


def calibration(found: Predictions) -> list[dict[str, float]]:
    """For each tenth of confidence that occurs, how often the prediction is right."""
    bins = np.searchsorted(np.linspace(0, 1, CALIBRATION_BINS + 1)[1:-1], found.confidence)
    return [
        {
            "confidence": float(found.confidence[bins == each].mean(dtype=np.float64)),
            "accuracy": float(found.is_right[bins == each].mean()),
            "examples": int((bins == each).sum()),
        }
        for each in np.unique(bins)
    ]


def calibration_error(bins: list[dict[str, float]]) -> float:
    gaps = [abs(each["accuracy"] - each["confidence"]) for each in bins]
    return float(np.average(gaps, weights=[each["examples"] for each in bins]))


def wilson_interval(accuracy: float, examples: int) -> tuple[float, float]:
    centre = accuracy + _Z**2 / (2 * examples)
    half = _Z * math.sqrt(accuracy * (1 - accuracy) / examples + (_Z / (2 * examples)) ** 2)
    scale = 1 + _Z**2 / examples
    return max((centre - half) / scale, 0.0), min((centre + half) / scale, 1.0)


def _counts(found: Predictions, classes: int) -> list[np.ndarray]:
    """By class: its examples, its predictions, and the right ones."""
    columns = (found.labels, found.predicted, found.labels[found.is_right])
    return [np.bincount(values, minlength=classes) for values in columns]
