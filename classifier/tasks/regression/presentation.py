"""The regression task's answers and scores as text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from classifier.tasks.presentation import Presentation
from classifier.tasks.records import Decided, Scores

if TYPE_CHECKING:
    from classifier.tasks.regression import Regression


class RegressionPresentation(Presentation):
    """Formats regression answers and scores."""

    task: Regression

    def answer(self, row: Decided, top_k: int) -> dict[str, Any]:
        values = row["value"].tolist()
        return {"value": values if self.task.width > 1 else values[0]}

    def cells(self, answer: dict[str, Any]) -> dict[str, str | float]:
        if self.task.width == 1:
            return {"value": answer["value"]}
        return {
            f"value_{n}": x for n, x in zip(self.task.class_names, answer["value"], strict=True)
        }

    def line(self, answer: dict[str, Any]) -> str:
        names = [f"{name} " for name in self.task.class_names] if self.task.width > 1 else [""]
        return "".join(
            f"{n}{x:<11.6g} " for n, x in zip(names, self.cells(answer).values(), strict=True)
        )

    def show(self, value: float) -> str:
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"

    def show_roughly(self, value: float) -> str:
        return self.show(value)

    def describe_baselines(self, scores: Scores) -> Iterator[str]:
        if (baseline := scores.get(f"baseline_{self.task.main}")) is not None:
            yield f"Always the median scores {self.show(baseline)}. r2: {scores['r2']:.3f}."
