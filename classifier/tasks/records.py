"""The values that pass between a network, its task and the reports."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from classifier.tasks.recall import Threshold

Scores = dict[str, Any]  # by metric, as a line of `metrics.jsonl` has them
Details = dict[str, Any]  # a report's scores, figures and mistakes, as in `predictions.json`
Decided = Mapping[str, Any]  # the export's outputs: tensors or arrays, of a batch or of one image


class Outputs(NamedTuple):
    """Holds a split's labels and the network's logits, with a row for each example."""

    labels: np.ndarray
    logits: np.ndarray

    def subset(self, chosen: Any) -> Outputs:
        return Outputs(self.labels[chosen], self.logits[chosen])

    def scaled(self, factor: float) -> Outputs:
        return Outputs(self.labels, self.logits * factor)


class Rule(NamedTuple):
    """Holds what is fitted to the validation outputs, to turn logits into answers."""

    temperature: float = 1.0
    thresholds: Sequence[float] | None = None  # from which each tag is answered
    least_confidence: float | None = None  # of an answer that is not `unsure`
    recall_thresholds: Sequence[Threshold] = ()  # for classes
    warnings: Sequence[str] = ()  # about what could be fitted only in part
    refusal: str | None = None  # why a target cannot be met, so that nothing is to be exported

    def to_dict(self) -> dict[str, Any]:
        values = self._asdict() | {"warnings": list(self.warnings)}
        return values | {"recall_thresholds": [x._asdict() for x in self.recall_thresholds]}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], task: str) -> Rule:
        rule = cls(**{field: values[field] for field in cls._fields if field in values})
        if task == "multiclass" and rule.thresholds:  # as format 1 first stored them
            each = enumerate(rule.thresholds)
            listed = [Threshold([index], value, 1.0) for index, value in each if value <= 1]
            return rule._replace(thresholds=None, recall_thresholds=listed)
        stored = values.get("recall_thresholds", ())
        return rule._replace(recall_thresholds=[Threshold(**each) for each in stored])
