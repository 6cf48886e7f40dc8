"""Recall targets: which classes each one covers, and thresholds at which all hold at once.

An image may reach the thresholds of several targets. It goes to the one whose threshold it exceeds
by the largest factor. So lowering a threshold always raises that target's recall.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from classifier.config.section import not_one_of
from classifier.errors import UserError
from classifier.tasks import arrays
from classifier.tasks.thresholds import Ranking, fewest_for, share

SEPARATOR = "|"
_TINY = 1e-30  # so that a probability or a threshold of 0 still has a ratio
_MOST_ROUNDS = 1000


class Target(NamedTuple):
    """Holds one entry of `decision.recall`."""

    name: str
    classes: list[int]
    recall: float


class Threshold(NamedTuple):
    """Makes one of `classes` the answer wherever their summed probability reaches `value`."""

    classes: Sequence[int]
    value: float
    priority: float  # multiplies that probability, to choose among the thresholds that are reached


def targets_of(stated: Mapping[str, float] | None, names: Sequence[str]) -> list[Target]:
    """Reads `decision.recall`, in which a key is one class or several, as in `crack|dent`."""
    targets, taken = [], dict[str, str]()
    for key, recall in (stated or {}).items():
        members = [key] if key in names else [name.strip() for name in key.split(SEPARATOR)]
        for name in members:
            if name not in names:
                raise UserError(f"decision.recall: {not_one_of(name, names)}")
            if taken.setdefault(name, key) != key:
                raise UserError(
                    f"decision.recall: {name} is in both {taken[name]} and {key}. Give each class "
                    "one target."
                )
        targets.append(Target(key, sorted({names.index(name) for name in members}), recall))
    return targets


def answered_classes(probabilities: Any, thresholds: Sequence[Threshold]) -> Any:
    """Returns each image's class under the thresholds, for an array or a tensor."""
    claims = probabilities * 0
    for classes, value, priority in thresholds:
        is_member = np.isin(np.arange(probabilities.shape[1]), classes).astype("f4")
        summed = arrays.total(probabilities * is_member)[:, None]
        is_reached = arrays.cast(summed >= np.float32(value), "float32")
        claims = claims + is_reached * (summed + _TINY) * priority * is_member
    # Where no threshold is reached, every class is a candidate.
    is_candidate = arrays.cast(claims >= arrays.largest(claims)[:, None], "float32")
    return arrays.argmax(probabilities * is_candidate + (is_candidate - 1))


def fit_together(
    probabilities: np.ndarray, labels: np.ndarray, targets: Sequence[Target]
) -> tuple[list[Threshold], bool]:
    """Returns the highest thresholds at which every target holds, and whether there are any.

    Each target in turn lowers its threshold until it has won enough images from the others. If
    that never settles, the thresholds are those that each target would have alone.
    """
    summed = np.stack([probabilities[:, each.classes].sum(1) for each in targets], 1) + _TINY
    own_rows = [summed[np.isin(labels, each.classes)].astype(float) for each in targets]

    def highest(index: int, values: np.ndarray) -> float:
        rows = own_rows[index]
        rivals = np.delete(rows / values, index, axis=1).max(1, initial=1)
        ranking = Ranking(rows[:, index] / rivals, np.ones(len(rows), bool))
        return ranking.for_recall(targets[index].recall)

    def thresholds(values: np.ndarray) -> list[Threshold]:
        return [
            Threshold(target.classes, value - _TINY, 1 / value)
            for target, value in zip(targets, values.tolist(), strict=True)
        ]

    alone = np.array(
        [highest(index, np.full(len(targets), np.inf)) for index in range(len(targets))]
    )
    values = alone.copy()
    for _ in range(_MOST_ROUNDS):
        before = values.copy()
        for index in range(len(targets)):
            values[index] = min(values[index], highest(index, values))
        if (values == before).all():
            return thresholds(values), True
        if values.min() < _TINY / 2:
            break
    return thresholds(alone), False


def too_few(target: Target, positives: int) -> list[str]:
    """Returns a warning if that many validation images cannot assure the target."""
    if positives >= fewest_for(target.recall):
        return []
    return [
        f"decision.recall: {positives:,} validation images of {target.name} cannot assure "
        f"{target.recall:g}, which takes {fewest_for(target.recall):,}. The threshold catches all "
        "of them, but may catch a smaller share of new images."
    ]


def outcome(target: Target, is_answered: np.ndarray, is_positive: np.ndarray) -> dict[str, Any]:
    """Returns the recall that a target gets, with the false positives that it costs."""
    others = is_answered[~is_positive]
    return {
        "value": share(is_answered[is_positive]),
        "target": target.recall,
        "false_positive_rate": share(others),
        "false_positives": int(others.sum()),
        "negatives": len(others),
    }
