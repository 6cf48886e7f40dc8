"""The base class for a task's training targets and loss."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import numpy as np

from classifier.errors import UserError
from classifier.runtime.startup import tf
from classifier.tasks.records import Decided

if TYPE_CHECKING:
    from classifier.tasks.base import Task


class HeadProblem(NamedTuple):
    """Describes the convex problem that fits a task's last layer to features."""

    loss: Literal["softmax", "sigmoids", "squared_error"]
    targets: np.ndarray
    output_weights: np.ndarray  # the class weights, with one for each logit
    strata: np.ndarray  # a sample of the examples takes evenly from each stratum


class Objective(abc.ABC):
    """Turns labels into training targets, and logits into a loss, in TensorFlow operations."""

    step_metrics: ClassVar[tuple[str, ...]] = ()  # the means that training logs
    survives_reframing: ClassVar[bool] = False  # whether crops and small turns keep a label

    def __init__(self, task: Task) -> None:
        self.task = task

    def statistics_of(self, labels: np.ndarray) -> dict[str, list[float]] | None:
        """What has to be kept of them, as part of the model."""
        return None

    def balanced_weights(self, labels: np.ndarray) -> Sequence[float]:
        raise UserError(
            f"model.loss.class_weights: task: {self.task.name} has none. Remove the key."
        )

    def suggested_keys(self, labels: np.ndarray) -> dict[str, Any]:
        """For `auto`, where the defaults don't suit them."""
        return {}

    def head_problem(self, labels: np.ndarray) -> HeadProblem:
        """How a last layer is fitted to features."""
        raise UserError(
            f"model.finetune.fit_head: task: {self.task.name} has none. Remove the key."
        )

    @abc.abstractmethod
    def targets(self, labels: tf.Tensor) -> tf.Tensor:
        """float32, a row an example. Mixing blends rows, and a row of zeros has no loss."""

    @abc.abstractmethod
    def loss(self, logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """The training loss of each example."""

    def measure(self, logits: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
        """Each example's value of each of the `step_metrics`."""
        return []

    def labels_of(self, decided: Decided) -> tf.Tensor:
        """The labels that those answers would get right."""
        return decided[self.task.answer_name]

    def divergence(self, logits: tf.Tensor, teachers: tf.Tensor, temperature: float) -> tf.Tensor:
        """Each example's distillation loss: T^2 x KL(teacher || student), both at temperature T."""
        raise UserError(f"model.distill: has no meaning for task: {self.task.name}. Remove it.")

    def pseudo_labels(self, logits: tf.Tensor, temperature: float | None) -> Sequence[tf.Tensor]:
        """A teacher's labels, its targets, and its confidence in each."""
        raise UserError(
            f"unlabelled_dataset: has no meaning for task: {self.task.name}. Remove it."
        )
