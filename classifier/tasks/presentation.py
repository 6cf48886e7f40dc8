"""Defines `Presentation`, the base class that formats a task's answers and scores as text."""

from __future__ import annotations

import abc
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from classifier.tasks.records import Decided, Scores

if TYPE_CHECKING:
    from classifier.tasks.base import Task

# With fewer examples, the 95% interval of a typical score is over ten points wide.
MIN_RELIABLE_EXAMPLES = 100


class Presentation(abc.ABC):
    """Formats answers and scores for people, JSON and CSV files."""

    has_top_k: ClassVar[bool] = False  # True if `answer` can list several ranked classes
    has_names: ClassVar[bool] = False  # True if an answer is a class or tags; see `names_in`
    difference_unit: ClassVar[str] = " points"  # follows the result of `show_difference`

    def __init__(self, task: Task) -> None:
        self.task = task

    @abc.abstractmethod
    def answer(self, row: Decided, top_k: int) -> dict[str, Any]:
        """Returns the JSON-ready dict that `predict` gives for one image.

        `row` holds that image's outputs from `Task.decide`, without a batch axis.
        """

    def names_in(self, answer: dict[str, Any]) -> list[str]:
        """Returns the class or the tags in a dict from `answer`."""
        return []

    def text(self, answer: dict[str, Any]) -> str:
        """Formats a dict from `answer` as a label is written in a table."""
        if self.has_names:
            return ";".join(self.names_in(answer))
        return ";".join(f"{value:.6g}" for value in self.cells(answer).values())

    def cells(self, answer: dict[str, Any]) -> dict[str, str | float]:
        """Flattens a dict from `answer` into CSV cells, keyed by column name."""
        return answer

    def line(self, answer: dict[str, Any]) -> str:
        """Formats a dict from `answer` as padded terminal text, which the image's path follows."""
        return "".join(f"{value:<12.6g} " for value in self.cells(answer).values())

    def show(self, value: float) -> str:
        """Formats a metric's value, by default as a percentage."""
        return f"{value:.2%}"

    def show_roughly(self, value: float) -> str:
        """Formats one end of a confidence interval, which needs fewer digits than `show` gives."""
        return f"{value:.1%}"

    def show_difference(self, difference: float) -> str:
        """Formats the difference between two values of a metric, with its sign."""
        return f"{100 * difference:+.2f}"

    def describe_sample(self, scores: Scores) -> str:
        """States how many examples were scored, and the main metric's 95% interval if known."""
        text = f"{scores['examples']:,} examples"
        if "out_of_fold" in scores:
            text += ", each scored out of fold"
        if "partial" in scores:
            text += ", partial"
        if interval := self.task.scoring.interval(scores):
            low, high = interval
            text += f"; 95% interval {self.show_roughly(low)} to {self.show_roughly(high)}"
        return text

    def describe_rule(self) -> Iterable[str]:
        """Returns sentences for the model card that state the thresholds in `Task.rule`."""
        return ()

    def describe_baselines(self, scores: Scores) -> Iterable[str]:
        """Returns sentences that state the baselines in `scores`, from `Scoring.baselines`."""
        return ()

    def reliability_warnings(self, split: str, scores: Scores) -> Iterable[str]:
        """Yields a warning for each reason not to rely on a split's scores."""
        metric = self.task.main
        baseline = scores.get(f"baseline_{metric}")
        interval = self.task.scoring.interval(scores)
        if baseline is not None and interval:
            low, high = interval
            lower_is_better = metric in self.task.scoring.minimised
            may_be_no_better = high >= baseline if lower_is_better else low <= baseline
            if may_be_no_better:
                yield (
                    f"the {split} {metric} of {self.show(scores[metric])} is not clearly better "
                    f"than giving the same answer for every image ({self.show(baseline)}). "
                    "Check the labels; then try more data, more epochs or pretrained weights."
                )
        count = scores["examples"]
        if count < MIN_RELIABLE_EXAMPLES:
            yield (
                f"{count} {split} examples are too few to rely on. Score at least "
                f"{MIN_RELIABLE_EXAMPLES} examples."
            )
