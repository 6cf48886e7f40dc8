"""`Task`: what a model predicts."""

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
    statistics: Mapping[str, Sequence[float]] | None = None  # see `statistics_of`
    label_smoothing: float = 0.0
    class_weights: Sequence[float] | None = None
    rule: Rule = Rule()  # noqa: RUF009 (it is immutable)
    answer_name: ClassVar[str] = "probabilities"  # the export's output that `activate` gives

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
        return TASKS[self.name].metrics[0]

    @property
    def width(self) -> int:
        """The number of logits."""
        return len(self.class_names)

    @abc.abstractmethod
    def activate(self, logits: tf.Tensor) -> tf.Tensor: ...

    def decide(self, answers: tf.Tensor) -> dict[str, tf.Tensor]:
        """The export's outputs that are numbers."""
        return {self.answer_name: answers}

    def is_sure(self, decided: Decided) -> tf.Tensor:
        return arrays.all_true(decided[self.answer_name])

    def evidence(self, logits: tf.Tensor) -> tf.Tensor:
        """For each image, the number that its heatmap explains."""
        return tf.reduce_max(logits, axis=1)

    def logits_of(self, answers: np.ndarray) -> np.ndarray:
        """The inverse of `activate`, for scoring an export."""
        return answers

    def distance(self, answers: np.ndarray, others: np.ndarray) -> float:
        """The largest between two models' answers, where 1 is a lot."""
        return float(np.abs(np.subtract(answers, others)).max())

    def differs(self, decided: Decided, others: Decided) -> np.ndarray:
        """Returns, for each image, whether two models' answers differ."""
        return np.zeros(len(decided[self.answer_name]), bool)

    def decided_from(self, marks: np.ndarray) -> dict[str, np.ndarray]:
        """Reads LiteRT's `answer`, which has 1 for what is answered, as `decide` would give it."""
        return {}


def make_task(name: str, class_names: Sequence[str], **options: Any) -> Task:
    return importlib.import_module(f"classifier.tasks.{name}").TASK(name, class_names, **options)


def task_of(spec: RunSpec) -> Task:
    """Returns a run's task for scoring and answering, without the options of its loss."""
    return make_task(spec.config.task, spec.class_names, statistics=spec.label_statistics)
