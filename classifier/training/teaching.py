"""Loads the teacher of `model.distill`, and computes its logits ahead of training.

The part of distillation that runs in the train step is in `classifier.methods.distillation`.
"""

import dataclasses
import logging
from collections.abc import Mapping

import numpy as np
import tensorflow as tf

from classifier.config.dataset import PIXEL_KEYS
from classifier.data.batching.pipeline import Pipeline
from classifier.data.examples import Examples
from classifier.data.images.tf_preprocessing import in_tensorflow
from classifier.data.run_data import trained_on
from classifier.errors import UserError
from classifier.evaluation.evaluator import Evaluator
from classifier.methods.base import Teacher
from classifier.methods.distillation import has_fixed_views
from classifier.planning.plan import network_of
from classifier.runs.directory import RunDirectory, open_saved
from classifier.runs.spec import RunSpec
from classifier.runs.tensors import Tensors

log = logging.getLogger(__name__)
TEACHER_PREFIX = "teacher/"  # of the teacher's weights in the student's checkpoints


def build_teacher(student_spec: RunSpec, precision: str) -> Teacher:
    """Builds the teacher's network and preprocessing. The trained weights are not loaded yet."""
    teacher_spec = student_spec.teacher_spec
    preprocessing = in_tensorflow(teacher_spec.config.train_dataset)
    return Teacher(
        network=network_of(teacher_spec, precision),
        preprocessing=preprocessing,
        average_flips=teacher_spec.config.model.average_flips,
        has_precomputed_logits=has_fixed_views(student_spec.config.train_dataset),
    )


def load_teacher_weights(student_spec: RunSpec, splits: Mapping[str, Examples]) -> Tensors:
    """Reads the teacher's weights from its run, under the names that the student saves them by.

    Warns if the teacher was trained on any of the student's validation or test images.
    """
    try:
        teacher_run = RunDirectory(str(student_spec.config.model.distill.teacher))
        teacher_spec, checkpoint = open_saved(teacher_run)
    except UserError as error:
        raise UserError(f"model.distill.teacher: {error}") from None
    if teacher_spec.config.only_fits_head:
        log.info(f"The teacher is the model of {teacher_run.shown}.")
    else:
        log.info(
            f"The teacher is the checkpoint at step {checkpoint.step:,} of {teacher_run.shown}."
        )
    for warning in teacher_spec.warnings:
        log.warning(f"model.distill.teacher: {warning}")
    for split in splits.keys() & {"validation", "test"}:
        if count := int(trained_on(teacher_run, splits[split]).sum()):
            log.warning(
                f"the teacher was trained on {count:,} {split} images, so the student's {split} "
                "score will be too optimistic."
            )
    return {TEACHER_PREFIX + name: value for name, value in checkpoint.weights.items()}


def compute_teacher_logits(
    strategy: tf.distribute.Strategy,
    student_spec: RunSpec,
    teacher_weights: Tensors,
    examples: Examples,
) -> np.ndarray:
    """Returns the teacher's logits for each unaugmented image, from cached features if possible."""
    teacher_spec = student_spec.teacher_spec
    student_dataset = student_spec.config.train_dataset
    pixel_options = {key: getattr(student_dataset, key) for key in PIXEL_KEYS}
    dataset = teacher_spec.config.train_dataset.replace(
        cache=False, cache_dir=student_dataset.cache_dir, **pixel_options
    )
    teacher_spec = dataclasses.replace(
        teacher_spec, config=teacher_spec.config.replace(train_dataset=dataset)
    )
    evaluator = Evaluator(strategy, teacher_spec, {"train": Pipeline(examples, dataset)})
    weights = {name.removeprefix(TEACHER_PREFIX): value for name, value in teacher_weights.items()}
    if evaluator.can_score_features:
        evaluator.cache_features(weights, ["train"])
    return evaluator.outputs("train", weights).logits
