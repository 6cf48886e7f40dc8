"""What a method is given, and where it may act. A method that is off is never made."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from classifier.config.timeline import Timeline
from classifier.data.batching.pipeline import Batch
from classifier.data.images.tf_preprocessing import TfPreprocessing
from classifier.models.network import Network
from classifier.optim.hooks import Hook, Weights
from classifier.tasks.base import Task


class Teacher(NamedTuple):
    """Holds the model that `model.distill` names."""

    network: Network
    preprocessing: TfPreprocessing
    average_flips: bool
    is_asked_once: bool  # of each example, before the first step


@dataclasses.dataclass(frozen=True)
class Context:
    """Holds what a method may know of the run."""

    network: Network
    task: Task
    trainable: Weights
    copies: dict[str, Weights]  # `average` and `lookahead`, where the optimizer has them
    preprocessing: TfPreprocessing
    timeline: Timeline
    replicas: int
    microbatch_size: int
    another_network: Callable[[], Network]
    teacher: Teacher | None = None


class Microbatch(NamedTuple):
    """These examples pass through the network together, under the gradient tape."""

    batch: Batch  # with the task's `targets`
    step_key: tf.Tensor
    logits: tf.Tensor | None = None


class Method(Hook):
    """A method changes training through hooks, which come before the optimizer's own."""

    needs_images = True  # so a frozen backbone's features are not kept in their place
    period: int | None = None  # `after_step` is called at least at each multiple of this
    milestones: Sequence[int] = ()  # and at these steps, which are evaluated, saved and kept

    # In the traced step.

    def prepare_batch(self, batch: Batch) -> Batch:
        """A replica's whole share, before any accumulation."""
        return batch

    def losses(self, losses: tf.Tensor, microbatch: Microbatch) -> tf.Tensor:
        return losses

    # On the host, between steps. Every worker does the same.

    def begin(self, step: int) -> None:
        """Once, before a run's first step. A resume restores `variables` instead."""

    def enter_phase(self, step: int) -> Hashable:
        """The step is traced anew whenever the result changes."""
        return None

    def after_step(self, step: int) -> None:
        """Before that step is logged, evaluated or saved."""

    def figures(self) -> dict[str, float]:
        """For the log's train and validation lines."""
        return {}

    def may_be_best(self, step: int) -> bool:
        return True

    def describe_best(self, score: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
        """At the end: more for the summary's `best`. `score` scores that checkpoint on a split."""
        return {}
