"""`classifier.evaluate`: scores a saved run."""

import logging
import os
from typing import Any

import numpy as np

from classifier.config.dataset import EvalDataset
from classifier.config.runtime import Runtime
from classifier.data import manifest, splits
from classifier.data.examples import Examples
from classifier.data.locating import locate, recognise
from classifier.data.reading import Reading
from classifier.errors import UserError
from classifier.runs.directory import RunDirectory
from classifier.runs.record import Record
from classifier.runs.saved import open_saved
from classifier.runtime.console import show_logs
from classifier.runtime.files import absolute
from classifier.runtime.strategy import make_strategy
from classifier.training.evaluator import Evaluator

log = logging.getLogger(__name__)
PathLike = str | os.PathLike[str]


def evaluate(
    run_dir: PathLike, checkpoint: PathLike | None = None, data_dir: PathLike | None = None
) -> dict[str, Any]:
    """Scores the run's validation data, or all of `data_dir`, on one device in float32.

    `checkpoint` is `best`, `latest` or a path; by default, the run's `export.checkpoint`.
    """
    show_logs()
    run = RunDirectory(run_dir)
    record, chosen = open_saved(run, checkpoint)
    strategy = make_strategy(Runtime(distribution_strategy="off"))
    known = manifest.known_facts(run.manifests())
    if data_dir is None:
        split, examples = _own_data(run, record, known)
    else:
        split, examples = "test", _other_data(os.fspath(data_dir), record, known)
    log.info(f"Scoring step {chosen.step} on {len(examples):,} examples of {examples.origin}.")
    evaluator = Evaluator(strategy, record, {split: examples.labelled_as(record.class_names)})
    max_batches = record.config.evaluation.steps if split == "validation" else None
    result = evaluator.score(split, chosen.tensors(), source=chosen.path, max_batches=max_batches)
    return result | {"step": chosen.step, "checkpoint": chosen.path}


def _other_data(path: str, record: Record, known: np.ndarray) -> Examples:
    """If it is of the training data's kind, it is read with the same columns, keys and labels."""
    train = record.config.train_dataset
    builder = recognise(absolute(os.path.expanduser(path)))
    keys = set(train.KEYS_OF.get(builder, ())) - {"filenames", "image_dir", "name", "download"}
    options = {key: getattr(train, key) for key in keys}
    place = locate(EvalDataset(builder=builder, data_dir=path, **options), "validation")
    return place.read(Reading(train, known, record.class_names))


def _own_data(run: RunDirectory, record: Record, known: np.ndarray) -> tuple[str, Examples]:
    config = record.config
    split = next((name for name in ("validation", "test") if name in record.data), None)
    if split is None:
        raise UserError(f"{run.shown}: has no validation or test data. Name some with --data_dir.")
    train, section = config.train_dataset, getattr(config, f"{split}_dataset")
    if section.is_stated:  # the training data need not be there any more
        examples = locate(section, split, train).read(Reading(train, known, record.class_names))
    else:
        found = splits.load_splits(train, config.validation_dataset, config.test_dataset, known)
        if split not in found:
            raise UserError(f"{train.data_dir}: has lost its {split} data. Use --data_dir.")
        examples = found[split]
    examples = examples.labelled_as(record.class_names)
    if manifest.fingerprint(examples) != record.data[split]:
        change = manifest.describe_change(run.manifest(split), examples)
        log.warning(f"the {split} data has changed since training: {change}.")
    return split, examples
