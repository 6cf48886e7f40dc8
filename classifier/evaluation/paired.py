"""Tests whether one model is better than another, from their answers for the same images."""

from typing import NamedTuple

import numpy as np

from classifier.tasks.base import Task
from classifier.tasks.records import Outputs

SIGNIFICANCE = 0.05
_MAX_DRAWS, _MIN_DRAWS = 2000, 200
_LOGITS_IN_ALL_DRAWS = 2 * 10**8  # With more, there are fewer draws.
_WEIGHTS_AT_ONCE = 2**22


class Answered(NamedTuple):
    """Holds one model's task, and its outputs with the labels in that task's own order."""

    task: Task
    outputs: Outputs

    @property
    def main_score(self) -> float:
        return float(self.task.scoring.metrics(self.outputs)[self.task.main])


class PairedTest(NamedTuple):
    """Holds the outcome of a comparison."""

    difference: float  # the new model's main metric minus the old model's
    interval: tuple[float, float] | None  # 95%; None if there is only one image or group
    p_value: float
    verdict: str  # "better", "worse" or "undecided"
    is_fixed: np.ndarray  # True where the new model's mistake is smaller, or gone
    is_broken: np.ndarray


def paired_test(old: Answered, new: Answered, groups: np.ndarray | None) -> PairedTest:
    """Compares the main metrics, by McNemar's exact test for accuracy or else by a bootstrap."""
    from scipy import stats  # slow to import

    scoring = new.task.scoring
    old_mistakes, new_mistakes = (each.task.scoring.mistakes(each.outputs) for each in (old, new))
    is_fixed, is_broken = new_mistakes < old_mistakes, new_mistakes > old_mistakes
    difference = new.main_score - old.main_score
    p_value, interval = _bootstrap(old, new, groups, difference)
    if scoring.is_main_a_share:
        changed = int(is_fixed.sum() + is_broken.sum())
        exact = float(stats.binomtest(int(is_fixed.sum()), changed).pvalue) if changed else 1.0
        # Groups can only add doubt, but a bootstrap of very few changed answers may miss that.
        p_value = exact if groups is None else max(p_value, exact)
    if p_value >= SIGNIFICANCE:
        interval = interval and (min(interval[0], 0.0), max(interval[1], 0.0))
        return PairedTest(difference, interval, p_value, "undecided", is_fixed, is_broken)
    is_better = (difference < 0) if new.task.main in scoring.minimised else (difference > 0)
    verdict = "better" if is_better else "worse"
    return PairedTest(difference, interval, p_value, verdict, is_fixed, is_broken)


def _bootstrap(
    old: Answered, new: Answered, groups: np.ndarray | None, difference: float
) -> tuple[float, tuple[float, float] | None]:
    """Returns the p-value and the interval, from resampling whole groups or single images.

    With few groups, a bootstrap's own percentiles are far too narrow. So it only gives the standard
    error, and Student's t allows for the effective number of groups.
    """
    from scipy import stats

    count = len(new.outputs.labels)
    unit_ids = np.arange(count) if groups is None else np.unique(groups, return_inverse=True)[1]
    sizes = np.bincount(unit_ids).astype(float)
    if len(sizes) < 2:
        return 1.0, None
    effective_units = max(sizes.sum() ** 2 / np.square(sizes).sum(), 2)
    deviation = _resampled_differences(old, new, unit_ids).std(ddof=1)
    error = float(deviation * np.sqrt(effective_units / (effective_units - 1)))
    if error <= 1e-6 * abs(difference):
        # Every unit has changed alike, which is as likely as that many coins landing alike.
        return (2.0 ** (1 - len(sizes)) if difference else 1.0), (difference, difference)
    student = stats.t(effective_units - 1)
    margin = float(student.isf(SIGNIFICANCE / 2)) * error
    p_value = float(2 * student.sf(abs(difference) / error))
    low, high = new.task.scoring.bounds(new.task.main)
    return p_value, (max(difference - margin, low - high), min(difference + margin, high - low))


def _resampled_differences(old: Answered, new: Answered, unit_ids: np.ndarray) -> np.ndarray:
    units = int(unit_ids.max()) + 1
    draws = int(np.clip(_LOGITS_IN_ALL_DRAWS // new.outputs.logits.size, _MIN_DRAWS, _MAX_DRAWS))
    draws_at_once = max(_WEIGHTS_AT_ONCE // len(unit_ids), 1)
    random = np.random.RandomState(0)  # this generator's stream is the same in every NumPy version
    differences = []
    for start in range(0, draws, draws_at_once):
        picks = random.randint(units, size=(min(draws_at_once, draws - start), units))
        counts = np.stack([np.bincount(row, minlength=units) for row in picks])
        weights = counts[:, unit_ids].astype(float)
        before, after = (
            x.task.scoring.resampled_main_metric(x.outputs, weights) for x in (old, new)
        )
        differences.append(after - before)
    return np.concatenate(differences)
