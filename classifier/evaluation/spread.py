"""How far a score can be relied on."""

import statistics
from collections.abc import Sequence

import numpy as np

from classifier.tasks.base import Task
from classifier.tasks.records import Outputs

_DRAWS = 400
_MOST_VALUES = 100_000  # of the logits that are drawn from


def bootstrap(task: Task, outputs: Outputs, groups: np.ndarray | None) -> list[float] | None:
    """The main metric's 95% interval, from draws of examples, or of whole groups.

    Of a large set it draws from a sample, and narrows the interval by the root of their ratio.
    """
    if (value := task.scoring.resampled(outputs, np.ones((1, len(outputs.labels))))) is None:
        return None
    random = np.random.RandomState(0)  # whose stream no version of NumPy changes
    units = (
        np.arange(len(outputs.labels))
        if groups is None
        else np.unique(groups, return_inverse=True)[1]
    )
    total = units.max() + 1
    count = min(total, max(total * _MOST_VALUES // outputs.logits.size, 200))
    units = random.permutation(total)[units]
    some, units = outputs.subset(units < count), units[units < count]
    draws = random.multinomial(count, [1 / count] * count, _DRAWS)
    found = task.scoring.resampled(some, np.vstack([np.ones(count), draws]).astype("f4")[:, units])
    assert found is not None
    ends = value[0] + (np.quantile(found[1:], (0.025, 0.975)) - found[0]) * (count / total) ** 0.5
    return np.clip(ends, *task.scoring.bounds(task.main)).tolist()


def mean_and_interval(values: Sequence[float]) -> tuple[float, float, float]:
    """The mean of the scores on two or more folds, and the ends of its 95% interval.

    Folds share their training data, so the variance is widened as Nadeau and Bengio (2003) do.
    """
    from scipy import stats  # slow to import

    count, mean = len(values), statistics.fmean(values)
    error = statistics.stdev(values) * (1 / count + 1 / (count - 1)) ** 0.5
    half = float(stats.t.ppf(0.975, count - 1)) * error
    return mean, mean - half, mean + half
