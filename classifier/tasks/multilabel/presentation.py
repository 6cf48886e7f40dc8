"""The multilabel task's answers and scores as text."""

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

    def answer(self, row: Decided, top_k: int) -> dict[str, Any]:
        return {
            "class_names": [
                self.task.class_names[at] for at in np.flatnonzero(row["is_present"]).tolist()
            ],
            "probabilities": dict(
                zip(self.task.class_names, row["probabilities"].tolist(), strict=True)
            ),
        }

    def cells(self, answer: dict[str, Any]) -> dict[str, str | float]:
        each = {f"probability_{name}": x for name, x in answer["probabilities"].items()}
        return {"class_names": ";".join(answer["class_names"])} | each

    def line(self, answer: dict[str, Any]) -> str:
        tags = [f"{name} {answer['probabilities'][name]:.0%}" for name in answer["class_names"]]
        return f"{', '.join(tags) or '(no tag)':40}   "

    def describe_rule(self) -> Iterator[str]:
        pairs = zip(self.task.class_names, self.task.thresholds, strict=True)
        each = (f"{name} {'never' if value > 1 else f'{value:.4g}'}" for name, value in pairs)
        yield f"A tag is answered where its probability reaches its threshold: {listing(each, 30)}."

    def describe_baselines(self, scores: Scores) -> Iterator[str]:
        if (baseline := scores.get(f"baseline_{self.task.main}")) is not None:
            yield f"One answer for all images scores {baseline:.2%}."
