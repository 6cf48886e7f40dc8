"""Rehearses an experiment without training it."""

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
    """Reads the data, fetches pretrained weights and builds the model, as for one device.

    Yields lines for people, and fills `figures` for programs.
    """
    strategy = one_device()
    borrowed = pretrained.fetch(config.model.pretrained) if config.model.pretrained else None
    config = pretrained.adopt(config, borrowed.origin) if borrowed else config
    splits = load_splits(config.datasets)
    plan = make_plan(config, splits, 1, None)
    learner = compile_learner(strategy, plan, "float32")
    check_model(learner)
    if borrowed:
        start.restore(learner, borrowed, {})
    yield from describe_plan(plan, splits, learner.keras_model.count_params())
    yield from _details(learner, splits)
    yield f"An augmented batch: {_write_picture(plan, splits['train'], config.run_path)}"
    give_notices(plan, splits, is_first_start=True)
    unused = splits.account.unused
    figures["examples"] = {
        split: {name: n for name, n in zip(each.class_names, each.class_counts(), strict=True) if n}
        for split, each in splits.items()
        if split != "unlabelled"
    }
    figures["unused"] = sum(map(len, unused.values()))
    figures["unused_by_reason"] = {why: len(paths) for why, paths in unused.items()}


def _details(learner: Learner, splits: Splits) -> Iterator[str]:
    plan, train = learner.plan, splits["train"]
    labelled = [name for name in splits if name != "unlabelled"]
    counts = [splits[name].class_counts() for name in labelled]
    rows = zip(train.class_names, *counts, strict=True)
    yield f"Examples by {train.kind.noun} ({'/'.join(labelled)}): " + listing(
        (f"{name} {'/'.join(map(str, row))}" for name, *row in rows), 100
    )
    if ignored := len(splits.account.others):
        yield f"Ignored, as hidden or no images: {ignored:,} files and folders."
    steps = np.unique(np.linspace(0, plan.timeline.total_steps - 1, 6).astype(int))
    rates = (f"{float(learner.state.schedule(step)):.3g} at step {step + 1:,}" for step in steps)
    yield f"Global batch {plan.spec.global_batch} on one replica. Rate: {', '.join(rates)}."
    state = sum(value.nbytes for value in learner.state.tensors().values())
    pixels = sum(map(len, splits.values())) * math.prod(plan.preprocessing.shape)
    yield (
        f"Memory, without activations: {state / 1e6:,.1f} MB of state, which is a checkpoint's "
        f"size; {pixels / 1e6:,.1f} MB of resized images, if they are kept."
    )


def _write_picture(plan: Plan, examples: Examples, run_path: str) -> str:
    """Beside the run directory, which has to stay empty until the run starts."""
    sets = len(examples.members())
    size = max(min(plan.spec.global_batch, 32) // sets // 2, 1) * 2 * sets
    batches = Pipeline(examples, plan.config.train_dataset.replace(cache=False)).for_training(
        tf.distribute.InputContext(), seed=plan.config.seed, batch=size, first_step=0
    )
    batch = next(batches.as_numpy_iterator())
    captions = [examples.kind.text(label, examples.class_names) for label in batch["labels"]]
    sheet = pictures.contact_sheet(list(map(pictures.as_image, batch["images"])), captions)
    return pictures.write_png(sheet, f"{run_path.rstrip('/')}-batch")
