"""Defines the values that pass between a network, its task and the reports."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from classifier.tasks.recall import Threshold

Scores = dict[str, Any]  # keyed by metric name, as in a line of `metrics.jsonl`
Details = dict[str, Any]  # a report's scores, figures and mistakes, as in `predictions.json`
Decided = Mapping[str, Any]  # the outputs of `Task.decide`, for a batch or for one image


class Outputs(NamedTuple):
    """Holds a split's labels and the network's logits, with a row for each example."""

    labels: np.ndarray
    logits: np.ndarray

    def subset(self, rows: Any) -> Outputs:
        """Returns the examples that `rows` selects: a slice, a boolean mask or indices."""
        return Outputs(self.labels[rows], self.logits[rows])

    def scaled(self, factor: float) -> Outputs:
        """Returns the same examples, with the logits multiplied by `factor`."""
        return Outputs(self.labels, self.logits * factor)


class Rule(NamedTuple):
    """Holds the temperature and thresholds, fitted on validation data, that give the answers."""

    temperature: float = 1.0
    thresholds: Sequence[float] | None = None  # multilabel: the threshold of each tag
    least_confidence: float | None = None  # multiclass: a lower probability is `unsure`
    recall_thresholds: Sequence[Threshold] = ()  # multiclass: one for each recall target
    warnings: Sequence[str] = ()  # about the targets that are only partly met
    refusal: str | None = None  # why a target cannot be met; if set, nothing is exported

    def to_dict(self) -> dict[str, Any]:
        return self._asdict() | {
            "warnings": list(self.warnings),
            "recall_thresholds": [threshold._asdict() for threshold in self.recall_thresholds],
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], task: str) -> Rule:
        """Reads a rule that `to_dict` stored for the task of that name, in any release."""
        rule = cls(**{field: values[field] for field in cls._fields if field in values})
        if task == "multiclass" and rule.thresholds:
            # Early files of format 1 have a threshold for each class. A value over 1 means none.
            converted = [
                Threshold([index], value, 1.0)
                for index, value in enumerate(rule.thresholds)
                if value <= 1
            ]
            return rule._replace(thresholds=None, recall_thresholds=converted)
        stored = values.get("recall_thresholds", ())
        return rule._replace(recall_thresholds=[Threshold(**fields) for fields in stored])
