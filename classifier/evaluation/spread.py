"""Computes confidence intervals for scores, by bootstrap or across cross-validation folds."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from classifier.tasks.base import Task
from classifier.tasks.records import Outputs

_DRAWS = 400
_MAX_LOGITS = 100_000  # a split with more logits than this is subsampled first
_MIN_UNITS = 200  # the smallest such subsample, in examples or groups


class MeanInterval(NamedTuple):
    """Holds a mean, and the ends of its 95% confidence interval."""

    mean: float
    low: float
    high: float


def bootstrap_interval(
    task: Task, outputs: Outputs, groups: np.ndarray | None
) -> list[float] | None:
    """Returns the main metric's 95% bootstrap interval, or None if the task does not bootstrap.

    The resampled units are examples, or whole groups if `groups` is given. A large split is
    subsampled first, and the interval is then narrowed by the square root of the sampled fraction.
    """
    scoring = task.scoring
    full_score = scoring.weighted_main_metric(outputs, np.ones((1, len(outputs.labels))))
    if full_score is None:
        return None
    random = np.random.RandomState(0)  # this generator's stream is the same in every NumPy version
    if groups is None:
        unit_ids = np.arange(len(outputs.labels))
    else:
        unit_ids = np.unique(groups, return_inverse=True)[1]
    total = unit_ids.max() + 1
    count = min(total, max(total * _MAX_LOGITS // outputs.logits.size, _MIN_UNITS))
    unit_ids = random.permutation(total)[unit_ids]
    is_sampled = unit_ids < count
    draws = random.multinomial(count, [1 / count] * count, _DRAWS)
    # The first row weights all units equally, and so gives the score of the subsample itself.
    weights = np.vstack([np.ones(count), draws]).astype("f4")[:, unit_ids[is_sampled]]
    scores = scoring.weighted_main_metric(outputs.subset(is_sampled), weights)
    assert scores is not None
    offsets = np.quantile(scores[1:], (0.025, 0.975)) - scores[0]
    ends = full_score[0] + offsets * (count / total) ** 0.5
    return np.clip(ends, *scoring.bounds(task.main)).tolist()


def mean_and_interval(values: Sequence[float]) -> MeanInterval:
    """Returns the mean of the scores of two or more folds, with its 95% confidence interval.

    Folds share training data, so the variance is corrected as in Nadeau and Bengio (2003).
    """
    from scipy import stats  # slow to import

    count = len(values)
    mean = statistics.fmean(values)
    standard_error = statistics.stdev(values) * (1 / count + 1 / (count - 1)) ** 0.5
    half_width = float(stats.t.ppf(0.975, count - 1)) * standard_error
    return MeanInterval(mean, mean - half_width, mean + half_width)
