"""Implements `classifier check`, a dry run that validates an experiment without training it."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from classifier.config.experiment import ExperimentConfig
from classifier.data.batching.pipeline import Pipeline
from classifier.data.examples import Examples
from classifier.data.splits import Splits, load_splits
from classifier.errors import listing
from classifier.evaluation import pictures
from classifier.planning import pretrained
from classifier.planning.notices import describe_plan, give_notices
from classifier.planning.plan import Plan, make_plan
from classifier.runtime.devices.strategy import one_device
from classifier.training import start
from classifier.training.model_checks import check_model
from classifier.training.step import Learner
from classifier.training.trainer import compile_learner


def check_experiment(config: ExperimentConfig, figures: dict[str, Any]) -> Iterator[str]:
    """Reads the data, fetches pretrained weights and builds the model for a single device.

    Yields the lines to print, and fills `figures` with machine-readable counts of the examples.
    """
    strategy = one_device()
    weights = pretrained.fetch(config.model.pretrained) if config.model.pretrained else None
    if weights:
        config = pretrained.adopt(config, weights.origin)
    splits = load_splits(config.datasets)
    plan = make_plan(config, splits, 1, None)
    learner = compile_learner(strategy, plan, "float32")
    check_model(learner)
    if weights:
        start.restore(learner, weights, {})
    yield from describe_plan(plan, splits, learner.keras_model.count_params())
    yield from _describe_details(learner, splits)
    picture_path = _write_batch_picture(plan, splits["train"], config.run_path)
    yield f"An augmented batch: {picture_path}"
    give_notices(plan, splits, is_first_start=True)
    unused = splits.account.unused
    figures["examples"] = {
        split: _nonzero_class_counts(examples)
        for split, examples in splits.items()
        if split != "unlabelled"
    }
    figures["unused"] = sum(map(len, unused.values()))
    figures["unused_by_reason"] = {reason: len(paths) for reason, paths in unused.items()}


def _nonzero_class_counts(examples: Examples) -> dict[str, int]:
    counts = zip(examples.class_names, examples.class_counts(), strict=True)
    return {name: count for name, count in counts if count}


def _describe_details(learner: Learner, splits: Splits) -> Iterator[str]:
    """Yields lines about the class counts, the learning rate schedule and the memory needed."""
    plan = learner.plan
    train = splits["train"]
    labelled = [name for name in splits if name != "unlabelled"]
    counts = [splits[name].class_counts() for name in labelled]
    rows = zip(train.class_names, *counts, strict=True)
    class_counts = listing((f"{name} {'/'.join(map(str, row))}" for name, *row in rows), 100)
    yield f"Examples by {train.kind.noun} ({'/'.join(labelled)}): {class_counts}"
    if ignored := len(splits.account.others):
        yield f"Ignored {ignored:,} files and folders that are hidden or are not images."
    if not plan.config.only_fits_head:
        steps = np.unique(np.linspace(0, plan.timeline.total_steps - 1, 6).astype(int))
        rates = ", ".join(
            f"{float(learner.state.schedule(step)):.3g} at step {step + 1:,}" for step in steps
        )
        yield f"Global batch {plan.spec.global_batch} on one replica. Learning rate: {rates}."
    state_bytes = sum(value.nbytes for value in learner.state.tensors().values())
    pixel_bytes = sum(map(len, splits.values())) * math.prod(plan.preprocessing.shape)
    yield (
        f"Memory, without activations: {state_bytes / 1e6:,.1f} MB of training state (also the "
        f"size of a checkpoint), and {pixel_bytes / 1e6:,.1f} MB of resized images if they are "
        "cached."
    )


def _write_batch_picture(plan: Plan, examples: Examples, run_path: str) -> str:
    """Writes a contact sheet of one augmented batch, and returns the file's path.

    The file goes beside the run directory, which has to stay empty until the run starts.
    """
    # Each environment needs an equal share of the batch, and mixing needs that share to be even.
    environment_count = len(examples.members())
    share = max(min(plan.spec.global_batch, 32) // environment_count // 2, 1) * 2
    batches = Pipeline(examples, plan.config.train_dataset.replace(cache=False)).for_training(
        tf.distribute.InputContext(),
        seed=plan.config.seed,
        batch=share * environment_count,
        first_step=0,
    )
    batch = next(batches.as_numpy_iterator())
    captions = [examples.kind.text(label, examples.class_names) for label in batch["labels"]]
    sheet = pictures.contact_sheet(list(map(pictures.as_image, batch["images"])), captions)
    return pictures.write_png(sheet, f"{run_path.rstrip('/')}-batch")
