"""Defines `Objective`, the base class for a task's training targets and loss."""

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
    output_weights: np.ndarray  # the class weight of each logit
    strata: np.ndarray  # each example's stratum, for stratified sampling


class PseudoLabels(NamedTuple):
    """Holds a teacher's predictions for a batch of unlabelled images."""

    labels: tf.Tensor
    targets: tf.Tensor
    confidences: tf.Tensor  # used only to rank the images


class Objective(abc.ABC):
    """Turns labels into training targets, and logits into a loss, in TensorFlow operations."""

    step_metrics: ClassVar[tuple[str, ...]] = ()  # the metrics that `measure` computes
    # True if cropping or slightly rotating an image leaves its label valid.
    labels_survive_cropping: ClassVar[bool] = False

    def __init__(self, task: Task) -> None:
        self.task = task

    def statistics_of(self, labels: np.ndarray) -> dict[str, list[float]] | None:
        """Returns the training labels' statistics that are stored with the model, if it needs any.

        They come back as `Task.statistics`.
        """
        return None

    def balanced_weights(self, labels: np.ndarray) -> Sequence[float]:
        """Returns a loss weight for each logit that offsets the imbalance of these labels."""
        raise self._unsupported("model.loss.class_weights", "class weights")

    def suggested_keys(self, labels: np.ndarray) -> dict[str, Any]:
        """Returns the config keys that `auto` should set if the defaults don't suit the labels."""
        return {}

    def is_uneven(self, labels: np.ndarray) -> bool:
        """Tells whether the labels are so imbalanced that `auto` should try class weights."""
        return False

    def head_problem(self, labels: np.ndarray) -> HeadProblem:
        """Returns the convex problem that fits the last layer to these labels on fixed features."""
        raise self._unsupported("model.finetune.fit_head", "fitting a head to features")

    @abc.abstractmethod
    def targets(self, labels: tf.Tensor) -> tf.Tensor:
        """Encodes a batch of labels as float32 targets, with one row for each example.

        Mixup and CutMix blend the rows linearly, so a blend must be a valid target too. A row of
        zeros must have no loss.
        """

    @abc.abstractmethod
    def loss(self, logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """Returns the training loss of each example, as a vector [N]."""

    def measure(self, logits: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
        """Returns a per-example vector [N] for each of `step_metrics`. Training logs the means."""
        return []

    def labels_of(self, decided: Decided) -> tf.Tensor:
        """Converts the outputs of `Task.decide` into labels, in the form that `targets` takes."""
        return decided[self.task.answer_name]

    def divergence(
        self, logits: tf.Tensor, teacher_logits: tf.Tensor, temperature: float
    ) -> tf.Tensor:
        """Returns each example's distillation loss, T^2 x KL(teacher || student).

        Both distributions are softened by the temperature T.
        """
        raise self._unsupported("model.distill", "distillation")

    def pseudo_labels(self, logits: tf.Tensor, temperature: float | None) -> PseudoLabels:
        """Labels a batch for self-training, from a teacher's logits.

        The targets are soft if there is a `temperature`, and hard otherwise.
        """
        raise self._unsupported("unlabelled_dataset", "self-training")

    def _unsupported(self, key: str, feature: str) -> UserError:
        return UserError(
            f"{key}: the {self.task.name} task does not support {feature}. Remove the key."
        )
