"""Temperatures and thresholds, fitted to validation outputs, and the curves that they lie on."""

import logging
import math
from collections.abc import Callable

import numpy as np

log = logging.getLogger(__name__)
NEVER = 2.0  # a threshold that no probability reaches
_RISK = 0.1  # that the true share is below its bound
_CURVE_POINTS = 40


def best_temperature(loss: Callable[[float], float], errors: np.ndarray) -> float:
    """Without a mistake, the loss would fall for ever as the temperature does."""
    from scipy.optimize import minimize_scalar

    if not errors.any():
        log.info("Every validation answer is right, so there is nothing to calibrate on.")
        return 1.0
    return math.exp(minimize_scalar(lambda x: loss(math.exp(x)), bounds=(-4.6, 4.6)).x)


def lower_bound(hits: np.ndarray, tries: np.ndarray | float) -> np.ndarray:
    """Clopper and Pearson's, one-sided, on a share."""
    from scipy.special import betaincinv

    return np.nan_to_num(betaincinv(hits, tries - hits + 1, _RISK))


class Ranking:
    """Counts, for each threshold from the highest down, the scores that reach it and their hits."""

    def __init__(self, scores: np.ndarray, is_hit: np.ndarray) -> None:
        order = np.argsort(-scores, kind="stable")
        ends = np.flatnonzero(np.diff(scores[order], append=-1))
        self.values, self.reached = scores[order][ends].astype(float), ends + 1
        self.hits, self.all_hits = np.cumsum(is_hit[order])[ends], int(is_hit.sum())

    def for_f1(self) -> float:
        return self._at(int(np.argmax(self.hits / (self.reached + self.all_hits))))

    def for_precision(self, target: float) -> float:
        """Returns the lowest threshold whose bound reaches the target, or NEVER."""
        good = np.flatnonzero(lower_bound(self.hits, self.reached) >= target)
        return self._at(good[-1]) if len(good) else NEVER

    def why_no_precision(self, target: float) -> str:
        """Says how many validation examples it would take for a threshold to reach the target."""
        count = int(self.reached.max(initial=0))
        more = np.geomspace(1.01, 1000, 200)
        enough = (x for x in more if (lower_bound(x * self.hits, x * self.reached) >= target).any())
        needed = f"It takes at least {fewest_for(target):,} confident answers that are all right."
        if times := next(enough, None):
            needed = f"With answers as good as these, it takes about {math.ceil(count * times):,}."
        return f"no threshold assures {target:g} on {count:,} validation examples. {needed}"

    def for_recall(self, target: float) -> float:
        """Returns the highest threshold whose bound reaches the target.

        With too few positives for any bound to reach it, the threshold catches them all.
        """
        if len(good := np.flatnonzero(lower_bound(self.hits, self.all_hits) >= target)):
            return self._at(good[0])
        return self._at(int(np.argmax(self.hits))) if self.all_hits else NEVER

    def curves(self) -> dict[str, list[list[float]]]:
        """Some points of precision against recall, and of the ROC curve."""
        if not 0 < self.all_hits < self.reached.max(initial=0):
            return {"precision_recall": [], "roc": []}
        recall = self.hits / self.all_hits
        alarms = (self.reached - self.hits) / (self.reached[-1] - self.all_hits)
        marks = np.linspace(0, 1, _CURVE_POINTS // 2)
        at = np.union1d(np.searchsorted(recall, marks), np.searchsorted(alarms, marks**2))
        return {
            "precision_recall": _points(recall[at], (self.hits / self.reached)[at]),
            "roc": [[0, 0], *_points(alarms[at], recall[at])],
        }

    def coverage(self) -> list[list[float]]:
        """Some points of the share of hits, against the share of scores that reach a threshold."""
        shares = self.reached / self.reached[-1]
        at = np.unique(np.searchsorted(shares, np.linspace(0, 1, _CURVE_POINTS + 1)[1:]))
        return _points(shares[at], (self.hits / self.reached)[at])

    def _at(self, index: int) -> float:
        """Returns a hair less than that score, so that it still passes in another runtime."""
        below = self.values[index + 1] if index + 1 < len(self.values) else 0
        return float(max(self.values[index] * (1 - 5e-5), (self.values[index] + below) / 2))


def share(flags: np.ndarray) -> float | None:
    return float(flags.mean()) if flags.size else None


def fewest_for(target: float) -> int:
    """Returns how many examples, all of them hits, it takes for the bound to reach the target."""
    return math.ceil(math.log(_RISK) / math.log(target))


def _points(x: np.ndarray, y: np.ndarray) -> list[list[float]]:
    return np.stack([x, y], 1).round(4).tolist()
