"""Parses the recall targets, and fits thresholds at which all of the targets hold at once.

An image may reach the thresholds of several targets. It is assigned to the target whose threshold
it exceeds by the largest factor. So lowering a target's threshold always raises its recall.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from classifier.config.section import unknown_value_message
from classifier.errors import UserError
from classifier.tasks import arrays
from classifier.tasks.thresholds import Ranking, min_examples_for, share

SEPARATOR = "|"
_EPSILON = 1e-30  # keeps the ratio defined when a probability or a threshold is 0
_MAX_ROUNDS = 1000


class RecallTarget(NamedTuple):
    """Holds one entry of `decision.recall`."""

    name: str
    classes: list[int]
    recall: float


class Threshold(NamedTuple):
    """Forces the answer to be one of `classes` when their summed probability reaches `value`."""

    classes: Sequence[int]
    value: float
    # If several thresholds are reached, the largest `priority` x summed probability wins.
    priority: float


class FittedThresholds(NamedTuple):
    """Holds a threshold for each recall target, and whether the targets are all met together."""

    thresholds: list[Threshold]
    all_targets_hold: bool


def targets_of(
    recall_by_key: Mapping[str, float] | None, class_names: Sequence[str]
) -> list[RecallTarget]:
    """Parses `decision.recall`, in which a key is one class or several, as in `crack|dent`."""
    targets = []
    key_by_class: dict[str, str] = {}
    for key, recall in (recall_by_key or {}).items():
        members = [key] if key in class_names else [name.strip() for name in key.split(SEPARATOR)]
        for name in members:
            if name not in class_names:
                raise UserError(f"decision.recall: {unknown_value_message(name, class_names)}")
            if key_by_class.setdefault(name, key) != key:
                raise UserError(
                    f"decision.recall: the class {name} is in both {key_by_class[name]} and {key}. "
                    "Give each class only one target."
                )
        class_ids = sorted({class_names.index(name) for name in members})
        targets.append(RecallTarget(key, class_ids, recall))
    return targets


def predicted_classes(probabilities: Any, thresholds: Sequence[Threshold]) -> Any:
    """Returns each image's predicted class under the thresholds, for an array or a tensor."""
    claims = probabilities * 0  # for each class, the strength of the threshold that covers it
    for classes, value, priority in thresholds:
        is_member = np.isin(np.arange(probabilities.shape[1]), classes).astype("f4")
        summed = arrays.row_sum(probabilities * is_member)[:, None]
        is_reached = arrays.cast(summed >= np.float32(value), "float32")
        claims = claims + is_reached * (summed + _EPSILON) * priority * is_member
    # Where no threshold is reached, every class is a candidate.
    is_candidate = arrays.cast(claims >= arrays.row_max(claims)[:, None], "float32")
    return arrays.argmax(probabilities * is_candidate + (is_candidate - 1))


def fit_thresholds(
    probabilities: np.ndarray, labels: np.ndarray, targets: Sequence[RecallTarget]
) -> FittedThresholds:
    """Finds the highest thresholds at which every recall target holds.

    Each target in turn lowers its threshold until it has won enough images from the other targets.
    If that never converges, each target gets the threshold that it would have had alone.
    """
    columns = [probabilities[:, target.classes].sum(1) for target in targets]
    summed = np.stack(columns, 1) + _EPSILON
    positive_rows = [summed[np.isin(labels, target.classes)].astype(float) for target in targets]

    def highest_threshold(index: int, values: np.ndarray) -> float:
        """Fits the threshold of target `index`, given the other targets' threshold `values`."""
        rows = positive_rows[index]
        best_rival_ratio = np.delete(rows / values, index, axis=1).max(1, initial=1)
        ranking = Ranking(rows[:, index] / best_rival_ratio, np.ones(len(rows), bool))
        return ranking.threshold_for_recall(targets[index].recall)

    def as_thresholds(values: np.ndarray) -> list[Threshold]:
        return [
            Threshold(target.classes, value - _EPSILON, 1 / value)
            for target, value in zip(targets, values.tolist(), strict=True)
        ]

    no_rivals = np.full(len(targets), np.inf)
    independent = np.array([highest_threshold(index, no_rivals) for index in range(len(targets))])
    values = independent.copy()
    for _ in range(_MAX_ROUNDS):
        previous = values.copy()
        for index in range(len(targets)):
            values[index] = min(values[index], highest_threshold(index, values))
        if (values == previous).all():
            return FittedThresholds(as_thresholds(values), all_targets_hold=True)
        if values.min() < _EPSILON / 2:
            break
    return FittedThresholds(as_thresholds(independent), all_targets_hold=False)


def sample_size_warnings(target: RecallTarget, positives: int) -> list[str]:
    """Returns a warning if `positives` validation images are too few to guarantee the target."""
    min_positives = min_examples_for(target.recall)
    if positives >= min_positives:
        return []
    return [
        f"decision.recall: {positives:,} validation images of {target.name} are too few to "
        f"guarantee a recall of {target.recall:g}, which needs {min_positives:,}. The threshold "
        "catches all of those images, but its recall on new images may be below the target."
    ]


def outcome(
    target: RecallTarget, is_predicted: np.ndarray, is_positive: np.ndarray
) -> dict[str, Any]:
    """Returns the measured recall for a target, and the false positives that come with it."""
    is_false_positive = is_predicted[~is_positive]
    return {
        "value": share(is_predicted[is_positive]),
        "target": target.recall,
        "false_positive_rate": share(is_false_positive),
        "false_positives": int(is_false_positive.sum()),
        "negatives": len(is_false_positive),
    }
