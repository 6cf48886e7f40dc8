"""Formats the multilabel task's answers and scores as text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from classifier.errors import listing
from classifier.tasks.presentation import Presentation
from classifier.tasks.records import Decided, Scores

if TYPE_CHECKING:
    from classifier.tasks.multilabel import Multilabel


class MultilabelPresentation(Presentation):
    """Formats multilabel answers and scores."""

    task: Multilabel
    has_names = True

    def answer(self, row: Decided, top_k: int) -> dict[str, Any]:
        names = self.task.class_names
        return {
            "class_names": [names[index] for index in np.flatnonzero(row["is_present"]).tolist()],
            "probabilities": dict(zip(names, row["probabilities"].tolist(), strict=True)),
        }

    def names_in(self, answer: dict[str, Any]) -> list[str]:
        return list(answer["class_names"])

    def cells(self, answer: dict[str, Any]) -> dict[str, str | float]:
        columns = {f"probability_{name}": value for name, value in answer["probabilities"].items()}
        return {"class_names": ";".join(answer["class_names"])} | columns

    def line(self, answer: dict[str, Any]) -> str:
        tags = [f"{name} {answer['probabilities'][name]:.0%}" for name in answer["class_names"]]
        return f"{', '.join(tags) or '(no tag)':40}   "

    def describe_rule(self) -> Iterator[str]:
        thresholds = [
            f"{name} never" if value > 1 else f"{name} {value:.4g}"
            for name, value in zip(self.task.class_names, self.task.thresholds, strict=True)
        ]
        yield (
            "A tag is predicted when its probability reaches its threshold: "
            f"{listing(thresholds, 30)}."
        )

    def describe_baselines(self, scores: Scores) -> Iterator[str]:
        if (baseline := scores.get(f"baseline_{self.task.main}")) is not None:
            yield f"Giving the same answer for every image scores {baseline:.2%}."
