"""The multiclass task's answers and scores as text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from classifier.tasks.multiclass.scoring import wilson_interval
from classifier.tasks.presentation import FEW_EXAMPLES, Presentation
from classifier.tasks.records import Decided, Scores

if TYPE_CHECKING:
    from classifier.tasks.multiclass import Multiclass


class MulticlassPresentation(Presentation):
    """Formats multiclass answers and scores."""

    task: Multiclass
    has_top_k = True

    def answer(self, row: Decided, top_k: int) -> dict[str, Any]:
        """The answered class comes first, even where `decision.recall` has put it there."""
        order, first = np.argsort(-row["probabilities"], kind="stable"), int(row["class_id"])
        top = [
            {
                "class_name": self.task.class_names[index],
                "probability": float(row["probabilities"][index]),
            }
            for index in [first, *order[order != first][: top_k - 1]]
        ]
        return {**top[0], "top_k": top}

    def cells(self, answer: dict[str, Any]) -> dict[str, str | float]:
        ranked = enumerate(answer["top_k"], 1)
        return {key + f"_{n}" * (n > 1): x for n, each in ranked for key, x in each.items()}

    def line(self, answer: dict[str, Any]) -> str:
        width = min(max(map(len, self.task.class_names)), 30)
        return "".join(
            f"{x['class_name']:{width}} {x['probability']:6.1%}   " for x in answer["top_k"]
        )

    def describe_rule(self) -> Iterator[str]:
        for classes, value, _ in self.task.rule.recall_thresholds:
            names = [self.task.class_names[index] for index in classes]
            which = names[0] if len(names) == 1 else f"the likeliest of {', '.join(names)}"
            whose = "its" if len(names) == 1 else "their summed"
            yield (
                f"The answer is {which} wherever {whose} probability reaches {value:.4g}, even if "
                "another class is likelier."
            )
        if (least := self.task.rule.least_confidence) is not None:
            yield f"An answer whose probability is under {least:.4g} is unsure."

    def describe_baselines(self, scores: Scores) -> Iterator[str]:
        if "baseline_accuracy" in scores:
            text = f"Always answering the commonest class scores {scores['baseline_accuracy']:.2%}."
            balanced = scores.get("balanced_accuracy")
            yield text if balanced is None else f"{text} Balanced accuracy: {balanced:.2%}."

    def doubts(self, split: str, scores: Scores) -> Iterator[str]:
        accuracy, count = scores["accuracy"], scores["examples"]
        low, high = wilson_interval(accuracy, count)
        if (baseline := scores.get("baseline_accuracy", 0)) == 1:
            yield f"the {split} examples are all of one class, so their accuracy says little."
        elif low <= baseline:
            how = "no better" if accuracy <= baseline else "not clearly better"
            advice = (
                "For uneven classes, try model.loss.class_weights: balanced, with "
                "evaluation.monitor: balanced_accuracy."
                if "balanced_accuracy" in scores
                else "Check the labels; then try more data, more epochs or pretrained weights."
            )
            yield (
                f"the {split} accuracy of {accuracy:.2%} is {how} than always answering the "
                f"commonest class ({baseline:.2%}). {advice}"
            )
        if count < FEW_EXAMPLES:
            yield (
                f"{count} {split} examples are too few to rely on: the accuracy on more of the "
                f"same could be from {low:.0%} to {high:.0%}. Score {FEW_EXAMPLES} examples "
                "or more."
            )
