"""Defines the hooks through which a training method acts, and what a method is given."""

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
    """Holds the frozen teacher model that `model.distill.teacher` names."""

    network: Network
    preprocessing: TfPreprocessing
    average_flips: bool
    has_precomputed_logits: bool  # computed once for each example, before the first step


@dataclasses.dataclass(frozen=True)
class Context:
    """Holds the parts of a run that a training method may use."""

    network: Network
    task: Task
    trainable: Weights
    copies: dict[str, Weights]  # the optimizer's `average` and `lookahead` weights, if any
    preprocessing: TfPreprocessing
    timeline: Timeline
    replicas: int
    microbatch_size: int
    another_network: Callable[[], Network]  # builds a new network of the same architecture
    teacher: Teacher | None = None


class Microbatch(NamedTuple):
    """Holds the examples that pass through the network together, under the gradient tape."""

    batch: Batch  # includes the task's `targets`
    step_key: tf.Tensor  # the random key of this step, which is the same on every replica
    logits: tf.Tensor | None = None


class Method(Hook):
    """Changes training by overriding hooks, which run before the optimizer's own hooks.

    A method that the config leaves off is never constructed.
    """

    # If no method needs images, batches may hold a frozen backbone's features instead.
    needs_images = True
    # `after_step` is called at least at each multiple of `period`, and at each milestone. At a
    # milestone, the model is also evaluated, and a checkpoint is saved and kept.
    period: int | None = None
    milestones: Sequence[int] = ()

    # These hooks run inside the traced train step.

    def prepare_batch(self, batch: Batch) -> Batch:
        """Returns a replica's batch with any changes, before it is split into microbatches."""
        return batch

    def losses(self, losses: tf.Tensor, microbatch: Microbatch) -> tf.Tensor:
        """Returns each example's loss, with this method's changes applied to `losses`."""
        return losses

    # These hooks run on the host between steps, and must do the same on every worker.

    def begin(self, step: int) -> None:
        """Initialises the method before a run's first step. A resume loads `variables` instead."""

    def enter_phase(self, step: int) -> Hashable:
        """Returns the phase that `step` is in. A change of phase retraces the train step."""
        return None

    def after_step(self, step: int) -> None:
        """Acts on the state after `step`, before that step is logged, evaluated or saved."""

    def figures(self) -> dict[str, float]:
        """Returns extra values for the log's training and validation lines."""
        return {}

    def may_be_best(self, step: int) -> bool:
        """Tells whether the model at `step` is eligible to be the best checkpoint."""
        return True

    def describe_best(self, score: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
        """Returns extra values for the summary's `best` entry, at the end of the run.

        `score` takes the name of a split, and returns the best checkpoint's scores on that split.
        """
        return {}
