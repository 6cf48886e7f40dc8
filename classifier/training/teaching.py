"""`model.distill`, outside the step: the teacher's network, weights and fixed outputs."""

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
PREFIX = "teacher/"


def teacher_of(spec: RunSpec, precision: str) -> Teacher:
    """Without its weights."""
    theirs, is_fixed = spec.teacher_spec, has_fixed_views(spec.config.train_dataset)
    preprocessing = in_tensorflow(theirs.config.train_dataset)
    return Teacher(
        network_of(theirs, precision), preprocessing, theirs.config.model.average_flips, is_fixed
    )


def teachers_state(spec: RunSpec, splits: Mapping[str, Examples]) -> Tensors:
    """From its run, as a checkpoint of the student names it."""
    try:
        run = RunDirectory(str(spec.config.model.distill.teacher))
        theirs, checkpoint = open_saved(run)
    except UserError as error:
        raise UserError(f"model.distill.teacher: {error}") from None
    log.info(f"Learning from step {checkpoint.step:,} of {run.shown}.")
    for warning in theirs.warnings:
        log.warning(f"model.distill.teacher: {warning}")
    for name in splits.keys() & {"validation", "test"}:
        if count := int(trained_on(run, splits[name]).sum()):
            log.warning(
                f"the teacher was trained on {count:,} {name} images, which flatters the score."
            )
    return {PREFIX + name: value for name, value in checkpoint.weights.items()}


def teachers_logits(
    strategy: tf.distribute.Strategy,
    spec: RunSpec,
    state: Tensors,
    examples: Examples,
) -> np.ndarray:
    """Of each whole image. The feature cache may have most of the work already."""
    theirs, ours = spec.teacher_spec, spec.config.train_dataset
    dataset = theirs.config.train_dataset.replace(
        cache=False, cache_dir=ours.cache_dir, **{key: getattr(ours, key) for key in PIXEL_KEYS}
    )
    theirs = dataclasses.replace(theirs, config=theirs.config.replace(train_dataset=dataset))
    evaluator = Evaluator(strategy, theirs, {"train": Pipeline(examples, dataset)})
    weights = {name.removeprefix(PREFIX): value for name, value in state.items()}
    if evaluator.can_score_features:
        evaluator.keep_features(weights, ["train"])
    return evaluator.outputs("train", weights).logits
