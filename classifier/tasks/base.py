"""Defines `Task`, the base class for what a model predicts."""

from __future__ import annotations

import abc
import dataclasses
import importlib
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from classifier.config.tasks import TASKS
from classifier.runs.spec import RunSpec
from classifier.runtime.startup import tf
from classifier.tasks import arrays
from classifier.tasks.calibration import Calibration
from classifier.tasks.objective import Objective
from classifier.tasks.presentation import Presentation
from classifier.tasks.records import Decided, Rule
from classifier.tasks.scoring import Scoring


@dataclasses.dataclass(frozen=True)
class Task(abc.ABC):
    """Turns logits into answers. `activate`, `decide` and `is_sure` take tensors or NumPy arrays.

    Everything else that depends on the task is in its four parts: `objective` for training,
    `scoring` for metrics, `calibration` for thresholds, and `presentation` for text.
    """

    name: str
    class_names: Sequence[str]
    statistics: Mapping[str, Sequence[float]] | None = None  # see `Objective.statistics_of`
    label_smoothing: float = 0.0
    class_weights: Sequence[float] | None = None
    rule: Rule = Rule()  # noqa: RUF009 (it is immutable)
    answer_name: ClassVar[str] = "probabilities"  # the export's name for `activate`'s output

    objective_class: ClassVar[type[Objective]]
    scoring_class: ClassVar[type[Scoring]]
    calibration_class: ClassVar[type[Calibration]] = Calibration
    presentation_class: ClassVar[type[Presentation]]

    @property
    def objective(self) -> Objective:
        return self.objective_class(self)

    @property
    def scoring(self) -> Scoring:
        return self.scoring_class(self)

    @property
    def calibration(self) -> Calibration:
        return self.calibration_class(self)

    @property
    def presentation(self) -> Presentation:
        return self.presentation_class(self)

    @property
    def main(self) -> str:
        """Returns the name of the task's main metric, such as `accuracy`."""
        return TASKS[self.name].metrics[0]

    @property
    def width(self) -> int:
        """Returns the number of logits for each image."""
        return len(self.class_names)

    @abc.abstractmethod
    def activate(self, logits: tf.Tensor) -> tf.Tensor:
        """Turns logits [N, width] into answers [N, width]: probabilities, or regression values."""

    def decide(self, answers: tf.Tensor) -> dict[str, tf.Tensor]:
        """Applies `rule` to the result of `activate`, and returns the export's numeric outputs.

        The dict must include `answers` itself, under the key `answer_name`.
        """
        return {self.answer_name: answers}

    def is_sure(self, decided: Decided) -> tf.Tensor:
        """Tells, for each image, whether its answer is confident enough not to be `unsure`."""
        return arrays.all_true(decided[self.answer_name])

    def certainty(self, decided: Decided) -> np.ndarray | None:
        """Rates each image's answer from 0 to 1. Returns None if the task has no such measure."""
        return None

    def narrowed_to(self, names: Sequence[str]) -> tuple[Task, list[int]]:
        """Returns a task that answers only these names, and the indices of its logits.

        It serves tasks whose outputs are independent of each other, such as tags and numbers.
        """
        columns = list(map(list(self.class_names).index, names))

        def narrowed(values: Sequence[float]) -> list[float]:
            return [values[column] for column in columns]

        statistics = self.statistics and {k: narrowed(v) for k, v in self.statistics.items()}
        thresholds = self.rule.thresholds and narrowed(self.rule.thresholds)
        rule = self.rule._replace(thresholds=thresholds)
        task = dataclasses.replace(self, class_names=names, statistics=statistics, rule=rule)
        return task, columns

    def heatmap_target(self, logits: tf.Tensor) -> tf.Tensor:
        """Returns, for each image, the scalar whose gradient makes that image's heatmap."""
        return tf.reduce_max(logits, axis=1)

    def logits_of(self, answers: np.ndarray) -> np.ndarray:
        """Inverts `activate`, so that an export, which gives no logits, can be scored."""
        return answers

    def max_difference(self, answers: np.ndarray, other_answers: np.ndarray) -> float:
        """Returns the largest difference between two models' `activate` outputs.

        The scale is that of a probability, so a difference of 1 is very large.
        """
        return float(np.abs(np.subtract(answers, other_answers)).max())

    def answers_differ(self, decided: Decided, other_decided: Decided) -> np.ndarray:
        """Tells, for each image, whether two models' `decide` outputs give different answers."""
        return np.zeros(len(decided[self.answer_name]), bool)

    def decode_litert_answer(self, indicators: np.ndarray) -> dict[str, np.ndarray]:
        """Converts a LiteRT export's `answer` output into the matching outputs of `decide`.

        `indicators` is [N, width], with 1 for each predicted class or tag and 0 elsewhere.
        """
        return {}


def make_task(name: str, class_names: Sequence[str], **options: Any) -> Task:
    """Imports the task called `name` and builds it. `options` are the other fields of `Task`."""
    return importlib.import_module(f"classifier.tasks.{name}").TASK(name, class_names, **options)


def task_of(spec: RunSpec) -> Task:
    """Returns a run's task for scoring and answering, without the options of its loss."""
    return make_task(spec.config.task, spec.class_names, statistics=spec.label_statistics)
