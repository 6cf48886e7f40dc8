"""Fits temperatures and thresholds to validation outputs, and samples the threshold curves."""

import logging
import math
from collections.abc import Callable

import numpy as np

log = logging.getLogger(__name__)
NEVER = 2.0  # a threshold that no probability reaches
_ALPHA = 0.1  # the accepted risk that the true proportion is below its lower bound
_CURVE_POINTS = 40


def best_temperature(loss: Callable[[float], float], errors: np.ndarray) -> float:
    """Returns the temperature, from about 0.01 to 100, that minimises `loss(temperature)`.

    Returns 1 if all of the per-example `errors` are 0, because the loss then has no minimum: it
    keeps falling as the temperature falls.
    """
    from scipy.optimize import minimize_scalar

    if not errors.any():
        log.info("Every validation answer is correct, so the temperature cannot be calibrated.")
        return 1.0
    return math.exp(minimize_scalar(lambda x: loss(math.exp(x)), bounds=(-4.6, 4.6)).x)


def lower_bound(successes: np.ndarray, trials: np.ndarray | float) -> np.ndarray:
    """Returns the one-sided 90% Clopper-Pearson lower confidence bound on a proportion."""
    from scipy.special import betaincinv

    return np.nan_to_num(betaincinv(successes, trials - successes + 1, _ALPHA))


class Ranking:
    """Counts the predicted and the true positives at every threshold, from the highest down.

    Each distinct score is a candidate threshold. An example is predicted positive if its score
    reaches the threshold.
    """

    def __init__(self, scores: np.ndarray, is_positive: np.ndarray) -> None:
        order = np.argsort(-scores, kind="stable")
        last_of_ties = np.flatnonzero(np.diff(scores[order], append=-1))
        self.scores = scores[order][last_of_ties].astype(float)
        self.predicted = last_of_ties + 1
        self.true_positives = np.cumsum(is_positive[order])[last_of_ties]
        self.positives = int(is_positive.sum())

    def threshold_for_f1(self) -> float:
        """Returns the threshold with the highest F1."""
        half_f1 = self.true_positives / (self.predicted + self.positives)
        return self._threshold_at(int(np.argmax(half_f1)))

    def threshold_for_precision(self, target: float) -> float:
        """Returns the lowest threshold whose precision's lower bound meets the target, or NEVER."""
        passing = np.flatnonzero(lower_bound(self.true_positives, self.predicted) >= target)
        return self._threshold_at(passing[-1]) if len(passing) else NEVER

    def explain_unmet_precision(self, target: float) -> str:
        """Returns a message that says how many validation examples the precision target needs."""
        count = int(self.predicted.max(initial=0))
        problem = (
            f"no threshold guarantees a precision of {target:g} on {count:,} validation examples."
        )
        for factor in np.geomspace(1.01, 1000, 200):
            if (lower_bound(factor * self.true_positives, factor * self.predicted) >= target).any():
                return (
                    f"{problem} The guarantee needs more examples: at this model's accuracy, it "
                    f"takes about {math.ceil(count * factor):,}."
                )
        return (
            f"{problem} That needs at least {min_examples_for(target):,} confident answers that "
            "are all correct."
        )

    def threshold_for_recall(self, target: float) -> float:
        """Returns the highest threshold whose lower bound on recall meets the target.

        If there are too few positives for any bound to meet the target, the threshold catches every
        positive. Without any positives, the result is NEVER.
        """
        passing = np.flatnonzero(lower_bound(self.true_positives, self.positives) >= target)
        if len(passing):
            return self._threshold_at(passing[0])
        return self._threshold_at(int(np.argmax(self.true_positives))) if self.positives else NEVER

    def curves(self) -> dict[str, list[list[float]]]:
        """Returns sampled [x, y] points of the precision-recall curve and of the ROC curve."""
        if not 0 < self.positives < self.predicted.max(initial=0):
            return {"precision_recall": [], "roc": []}
        recall = self.true_positives / self.positives
        precision = self.true_positives / self.predicted
        negatives = self.predicted[-1] - self.positives
        false_positive_rate = (self.predicted - self.true_positives) / negatives
        grid = np.linspace(0, 1, _CURVE_POINTS // 2)
        sampled = np.union1d(
            np.searchsorted(recall, grid), np.searchsorted(false_positive_rate, grid**2)
        )
        return {
            "precision_recall": _points(recall[sampled], precision[sampled]),
            "roc": [[0, 0], *_points(false_positive_rate[sampled], recall[sampled])],
        }

    def coverage(self) -> list[list[float]]:
        """Returns sampled [coverage, precision] points.

        Coverage is the fraction of the examples whose score reaches a threshold.
        """
        coverage = self.predicted / self.predicted[-1]
        precision = self.true_positives / self.predicted
        sampled = np.unique(np.searchsorted(coverage, np.linspace(0, 1, _CURVE_POINTS + 1)[1:]))
        return _points(coverage[sampled], precision[sampled])

    def _threshold_at(self, index: int) -> float:
        """Returns a threshold just below `scores[index]`, and above the next lower score.

        The margin lets that example still pass in another runtime, which rounds differently.
        """
        score = self.scores[index]
        next_lower = self.scores[index + 1] if index + 1 < len(self.scores) else 0
        return float(max(score * (1 - 5e-5), (score + next_lower) / 2))


def share(flags: np.ndarray) -> float | None:
    """Returns the fraction of the flags that are true, or None if there are no flags."""
    return float(flags.mean()) if flags.size else None


def min_examples_for(target: float) -> int:
    """Returns how many examples, all of them correct, `lower_bound` needs to reach the target."""
    return math.ceil(math.log(_ALPHA) / math.log(target))


def _points(x: np.ndarray, y: np.ndarray) -> list[list[float]]:
    return np.stack([x, y], 1).round(4).tolist()
