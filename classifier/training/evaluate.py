"""`classifier.evaluate`: scores a saved run."""

import logging
import os
from typing import Any

from classifier.data.examples import Examples
from classifier.reports import figures
from classifier.reports.details import Details, make_details
from classifier.runs.checkpoints import Checkpoint
from classifier.runs.directory import RunDirectory
from classifier.runs.record import Record
from classifier.runs.saved import open_saved
from classifier.runtime.console import show_logs
from classifier.runtime.strategy import one_device
from classifier.serving import saved_data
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
    one_device()
    if data_dir is None:
        split, examples = saved_data.scored_data(run, record)
    else:
        split, examples = "test", saved_data.other_data(run, record, os.fspath(data_dir))
    return score_checkpoint(record, chosen, split, examples)


def score_checkpoint(
    record: Record, chosen: Checkpoint, split: str, examples: Examples
) -> dict[str, Any]:
    evaluator, found = _predict(record, chosen, split, examples)
    return evaluator.score(split, found) | {
        "step": chosen.step,
        "checkpoint": chosen.path,
        "classes": figures.by_class(found, record.class_names),
    }


def details_of(run: RunDirectory) -> Details:
    """For the report of a run that has not finished."""
    record, chosen = open_saved(run)
    one_device()
    split, examples = saved_data.scored_data(run, record)
    evaluator, found = _predict(record, chosen, split, examples)
    return make_details(found, examples, evaluator.preprocessing, split, chosen.step)


def _predict(
    record: Record, chosen: Checkpoint, split: str, examples: Examples
) -> tuple[Evaluator, figures.Predictions]:
    log.info(f"Scoring step {chosen.step} on {len(examples):,} examples of {examples.origin}.")
    evaluator = Evaluator(one_device(), record, {split: examples})
    return evaluator, evaluator.predict(split, chosen.weights, source=chosen.path)
