"""Formats the regression task's answers and scores as text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from classifier.tasks.presentation import Presentation
from classifier.tasks.records import Decided, Scores


class RegressionPresentation(Presentation):
    """Formats regression answers and scores."""

    difference_unit = ""

    def answer(self, row: Decided, top_k: int) -> dict[str, Any]:
        values = row["value"].tolist()
        return {"value": values if self.task.width > 1 else values[0]}

    def cells(self, answer: dict[str, Any]) -> dict[str, str | float]:
        if self.task.width == 1:
            return {"value": answer["value"]}
        pairs = zip(self.task.class_names, answer["value"], strict=True)
        return {f"value_{name}": value for name, value in pairs}

    def line(self, answer: dict[str, Any]) -> str:
        prefixes = [f"{name} " for name in self.task.class_names] if self.task.width > 1 else [""]
        pairs = zip(prefixes, self.cells(answer).values(), strict=True)
        return "".join(f"{prefix}{value:<11.6g} " for prefix, value in pairs)

    def show(self, value: float) -> str:
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"

    def show_roughly(self, value: float) -> str:
        return self.show(value)

    def show_difference(self, difference: float) -> str:
        return ("+" if difference >= 0 else "") + self.show(difference)

    def describe_baselines(self, scores: Scores) -> Iterator[str]:
        if (baseline := scores.get(f"baseline_{self.task.main}")) is not None:
            yield (
                f"Always predicting the median scores {self.show(baseline)}. "
                f"The model's r2 is {scores['r2']:.3f}."
            )
