"""The base class for a task's answers and scores as text."""

from __future__ import annotations

import abc
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from classifier.tasks.records import Decided, Scores

if TYPE_CHECKING:
    from classifier.tasks.base import Task

FEW_EXAMPLES = 100  # below this, the interval of a usual score is over ten points wide


class Presentation(abc.ABC):
    """Formats answers and scores for people, JSON and CSV files."""

    has_top_k: ClassVar[bool] = False

    def __init__(self, task: Task) -> None:
        self.task = task

    @abc.abstractmethod
    def answer(self, row: Decided, top_k: int) -> dict[str, Any]:
        """What `predict` says of one image."""

    def cells(self, answer: dict[str, Any]) -> dict[str, str | float]:
        """An answer as the cells of a CSV file."""
        return answer

    def line(self, answer: dict[str, Any]) -> str:
        """An answer for people, before the image's path."""
        return "".join(f"{value:<12.6g} " for value in self.cells(answer).values())

    def show(self, value: float) -> str:
        """A metric's value."""
        return f"{value:.2%}"

    def describe_sample(self, scores: Scores) -> str:
        text = f"{scores['examples']:,} examples{', partial' * ('partial' in scores)}"
        if not (ends := self.task.scoring.interval(scores)):
            return text
        return "{}; 95% interval {} to {}".format(text, *map(self.show_roughly, ends))

    def show_roughly(self, value: float) -> str:
        return f"{value:.1%}"

    def describe_rule(self) -> Iterable[str]:
        """States the thresholds in `rule`, for the model card."""
        return ()

    def describe_baselines(self, scores: Scores) -> Iterable[str]:
        return ()

    def doubts(self, split: str, scores: Scores) -> Iterable[str]:
        """The reasons not to rely on these scores."""
        baseline, ends = (
            scores.get(f"baseline_{self.task.main}"),
            self.task.scoring.interval(scores),
        )
        is_less = self.task.main in self.task.scoring.minimised
        if (
            baseline is not None
            and ends
            and (ends[1] >= baseline if is_less else ends[0] <= baseline)
        ):
            yield (
                f"the {split} {self.task.main} of {self.show(scores[self.task.main])} is not "
                f"clearly better than that of one answer for all images ({self.show(baseline)}). "
                "Check the labels; then try more data, more epochs or pretrained weights."
            )
        if (count := scores["examples"]) < FEW_EXAMPLES:
            yield f"{count} {split} examples are too few to rely on. Score {FEW_EXAMPLES} or more."
