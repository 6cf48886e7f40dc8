"""Compares two models' answers for the same images, also where their classes differ."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from classifier.data.examples import Examples
from classifier.data.labels import NUMBERS, match_case_insensitively
from classifier.errors import UserError, listing
from classifier.evaluation.answers import answers_of
from classifier.evaluation.cost import Cost
from classifier.evaluation.paired import Answered, PairedTest, paired_test
from classifier.inference.model import AnsweredSplit
from classifier.tasks.base import Task
from classifier.tasks.records import Outputs, Scores
from classifier.tasks.scoring import ClassScore


class Side(NamedTuple):
    """Holds one model's answers, and the facts about it that a comparison states."""

    name: str
    task: Task
    answered: AnsweredSplit
    cost: Cost
    knows_training_images: bool

    @property
    def refused(self) -> float:
        """Returns the share of the images that are `unsure` or `unfamiliar`."""
        return float(np.mean(self.answered.decided.get("decision_id", np.zeros(1)) > 0))


class Change(NamedTuple):
    """Describes one image on which the models disagree."""

    row: int
    kind: str  # "broken", "fixed", or "changed" where neither or nothing is known
    old_answer: str
    new_answer: str
    label: str


class ClassChange(NamedTuple):
    """Holds both models' scores on one class, tag or target. A model that lacks it has None."""

    name: str
    old: float | None
    new: float | None
    examples: int


def in_new_spelling(old: Task, new: Task) -> Task:
    """Returns the old task, with the new task's name for each class that both have."""
    names = [match_case_insensitively(name, new.class_names) for name in old.class_names]
    if not old.presentation.has_names and old.width == new.width == 1:
        names = list(new.class_names)
    is_unambiguous = len(set(names)) == len(names)
    return dataclasses.replace(old, class_names=names) if is_unambiguous else old


class Comparison:
    """Holds everything that `compare` reports. Without labels, it has no `test` and no scores."""

    def __init__(
        self,
        old: Side,
        new: Side,
        examples: Examples,
        is_labelled: bool,
        left_out: int,
        notes: Sequence[str],
    ) -> None:
        """The labels of `examples` may be of either model's classes."""
        self.old, self.new, self.examples, self.left_out = old, new, examples, left_out
        self.task, self.notes = new.task, notes
        self.shared = [name for name in new.task.class_names if name in old.task.class_names]
        self._rows = np.arange(len(examples))  # those that the verdict is on
        self.test: PairedTest | None = None
        self.scores: list[Scores] = [{}, {}]
        self.classes: list[ClassChange] = []
        if is_labelled:
            self._score()
        self.changes = self._find_changes()

    @property
    def count(self) -> int:
        """Counts the images that the verdict is on."""
        return len(self._rows)

    @property
    def groups(self) -> np.ndarray | None:
        """Returns the group of each image that the verdict is on, if there are groups."""
        return None if self.examples.groups is None else self.examples.groups[self._rows]

    @property
    def worse_classes(self) -> list[ClassChange]:
        """Returns the shared classes on which the new model is worse, the largest drop first."""
        sign = -1 if self.task.scoring.class_metric in self.task.scoring.minimised else 1
        drops = [
            (sign * (each.new - each.old), each)
            for each in self.classes
            if each.old is not None and each.new is not None
        ]
        return [each for drop, each in sorted(drops, key=lambda pair: pair[0]) if drop < 0]

    def record(self) -> dict[str, Any]:
        """Returns the result as JSON values: numbers and texts, and a dict for each model."""
        test = self.test
        low, high = test.interval if test and test.interval else (None, None)
        return {
            "verdict": test.verdict if test else "undecided",
            "metric": self.task.main,
            "difference": test and test.difference,
            "interval_low": low,
            "interval_high": high,
            "p_value": test and test.p_value,
            "examples": self.count,
            "fixed": test and int(test.is_fixed.sum()),
            "broken": test and int(test.is_broken.sum()),
            "disagreements": len(self.changes),
            "left_out": self.left_out,
            "old": self._record_of(self.old, self.scores[0], [x.old for x in self.classes]),
            "new": self._record_of(self.new, self.scores[1], [x.new for x in self.classes]),
        }

    def _score(self) -> None:
        examples = self.examples
        if examples.labels.ndim == 1:
            is_shared = np.isin(examples.class_names, self.shared)
            self._rows = np.flatnonzero(is_shared[examples.labels])
            if not len(self._rows):
                raise UserError(
                    f"{examples.origin}: has no image of the classes that both models have "
                    f"({listing(self.shared)}). Name other data."
                )
        old, new = (self._on(side, self.shared) for side in (self.old, self.new))
        self.test = paired_test(old, new, self.groups)
        self.scores = [each.task.scoring.metrics(each.outputs) for each in (old, new)]
        before, after = self._class_scores(self.old), self._class_scores(self.new)
        for name, score in (before | after).items():
            values = [side[name].value if name in side else None for side in (before, after)]
            self.classes.append(ClassChange(name, values[0], values[1], score.examples))

    def _on(self, side: Side, names: Sequence[str]) -> Answered:
        """Returns a model's outputs on those of its classes, tags or targets.

        A model with classes still chooses among all of its own, so an image of a shared class
        that goes to an added class counts as a mistake.
        """
        examples, logits = self.examples, side.answered.outputs.logits
        if examples.labels.ndim == 1:
            is_wanted = np.isin(examples.class_names, names)[examples.labels]
            labels = examples.subset(is_wanted).labelled_as(side.task.class_names).labels
            return Answered(side.task, Outputs(labels, logits[is_wanted]))
        task, columns = side.task.narrowed_to(names)
        labels = examples.labels[:, list(map(examples.class_names.index, names))]
        return Answered(task, Outputs(labels, logits[:, columns]))

    def _class_scores(self, side: Side) -> dict[str, ClassScore]:
        names = [name for name in side.task.class_names if name in self.examples.class_names]
        task, outputs = self._on(side, names)
        return task.scoring.class_scores(outputs)

    def _find_changes(self) -> list[Change]:
        """Returns the broken images, then the fixed, then the rest; the surest changes first."""
        kinds = np.full(len(self.examples), "changed", object)
        if self.test:
            kinds[self._rows[self.test.is_fixed]] = "fixed"
            kinds[self._rows[self.test.is_broken]] = "broken"
        old_texts, new_texts = map(self._answer_texts, (self.old, self.new))
        is_changed, strengths = old_texts != new_texts, self._strength_of_changes()
        if self.examples.kind is NUMBERS:  # Two models never give exactly the same number.
            is_changed = self.task.narrowed_to(self.shared)[0].answers_differ(
                *self._shared_outputs()
            )
        rows = self._rows[is_changed[self._rows]].tolist()
        rows.sort(
            key=lambda row: (("broken", "fixed", "changed").index(kinds[row]), -strengths[row])
        )
        label_of = self.examples.label_text if self.test else lambda row: ""
        return [
            Change(row, kinds[row], old_texts[row], new_texts[row], label_of(row)) for row in rows
        ]

    def _answer_texts(self, side: Side) -> np.ndarray:
        """Formats each image's answer. Of tags and numbers, it gives only the shared ones."""
        task, decided = side.task, side.answered.decided
        if self.examples.labels.ndim > 1:
            task, columns = task.narrowed_to(self.shared)
            decided = task.decide(decided[task.answer_name][:, columns])
        return np.array(list(map(task.presentation.text, answers_of(task, decided))), object)

    def _shared_outputs(self) -> list[dict[str, np.ndarray]]:
        """Returns each model's probabilities or values, for the shared names alone."""
        name = self.task.answer_name
        return [
            {name: side.answered.decided[name][:, side.task.narrowed_to(self.shared)[1]]}
            for side in (self.old, self.new)
        ]

    def _strength_of_changes(self) -> np.ndarray:
        before, after = (each[self.task.answer_name] for each in self._shared_outputs())
        return np.abs(after - before).max(1)

    def _record_of(self, side: Side, scores: Scores, by_class: list[float | None]) -> Scores:
        pairs = zip(self.classes, by_class, strict=True)
        return {
            **scores,
            "model": side.name,
            **side.cost._asdict(),
            "refused": side.refused,
            "knows_training_images": side.knows_training_images,
            "classes": {each.name: x for each, x in pairs if each.name in side.task.class_names},
        }
