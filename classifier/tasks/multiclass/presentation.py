"""Formats the multiclass task's answers and scores as text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from classifier.tasks.multiclass.scoring import wilson_interval
from classifier.tasks.presentation import MIN_RELIABLE_EXAMPLES, Presentation
from classifier.tasks.records import Decided, Scores

if TYPE_CHECKING:
    from classifier.tasks.multiclass import Multiclass


class MulticlassPresentation(Presentation):
    """Formats multiclass answers and scores."""

    task: Multiclass
    has_top_k = has_names = True

    def answer(self, row: Decided, top_k: int) -> dict[str, Any]:
        """Lists the predicted class first, even if a recall threshold chose a less likely class."""
        probabilities = row["probabilities"]
        predicted = int(row["class_id"])
        order = np.argsort(-probabilities, kind="stable")
        runners_up = order[order != predicted][: top_k - 1]
        top = [
            {"class_name": self.task.class_names[index], "probability": float(probabilities[index])}
            for index in [predicted, *runners_up]
        ]
        return {**top[0], "top_k": top}

    def names_in(self, answer: dict[str, Any]) -> list[str]:
        return [answer["class_name"]]

    def cells(self, answer: dict[str, Any]) -> dict[str, str | float]:
        """Returns `class_name` and `probability`, then `class_name_2` and so on for `top_k`."""
        cells: dict[str, str | float] = {}
        for rank, entry in enumerate(answer["top_k"], 1):
            suffix = f"_{rank}" if rank > 1 else ""
            cells |= {key + suffix: value for key, value in entry.items()}
        return cells

    def line(self, answer: dict[str, Any]) -> str:
        width = min(max(map(len, self.task.class_names)), 30)
        return "".join(
            f"{entry['class_name']:{width}} {entry['probability']:6.1%}   "
            for entry in answer["top_k"]
        )

    def describe_rule(self) -> Iterator[str]:
        rule = self.task.rule
        for threshold in rule.recall_thresholds:
            names = [self.task.class_names[index] for index in threshold.classes]
            if len(names) == 1:
                condition = f"{names[0]} whenever its"
            else:
                condition = f"the likeliest of {', '.join(names)} whenever their summed"
            yield (
                f"The answer is {condition} probability reaches {threshold.value:.4g}, even if "
                "another class is likelier."
            )
        if rule.least_confidence is not None:
            yield f"An answer whose probability is under {rule.least_confidence:.4g} is unsure."

    def describe_baselines(self, scores: Scores) -> Iterator[str]:
        if "baseline_accuracy" in scores:
            text = f"Always answering the commonest class scores {scores['baseline_accuracy']:.2%}."
            balanced = scores.get("balanced_accuracy")
            yield text if balanced is None else f"{text} Balanced accuracy: {balanced:.2%}."

    def reliability_warnings(self, split: str, scores: Scores) -> Iterator[str]:
        accuracy = scores["accuracy"]
        count = scores["examples"]
        baseline = scores.get("baseline_accuracy", 0)
        low, high = wilson_interval(accuracy, count)
        if baseline == 1:
            yield f"the {split} examples are all of one class, so their accuracy says little."
        elif low <= baseline:
            comparison = "no better" if accuracy <= baseline else "not clearly better"
            advice = "Check the labels; then try more data, more epochs or pretrained weights."
            if "balanced_accuracy" in scores:
                advice = (
                    "The classes are imbalanced, so judge the model by its balanced accuracy of "
                    f"{scores['balanced_accuracy']:.2%} too."
                )
            yield (
                f"the {split} accuracy of {accuracy:.2%} is {comparison} than always answering the "
                f"commonest class ({baseline:.2%}). {advice}"
            )
        if count < MIN_RELIABLE_EXAMPLES:
            yield (
                f"{count} {split} examples are too few to rely on: the true accuracy on such "
                f"images could be anywhere from {low:.0%} to {high:.0%}. Score at least "
                f"{MIN_RELIABLE_EXAMPLES} examples."
            )
