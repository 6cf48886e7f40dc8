"""Implements `classifier.evaluate`, which scores a run, an export or a published model."""

import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from classifier.data import manifest, run_data
from classifier.data.examples import Examples
from classifier.errors import UserError, argument
from classifier.evaluation.copies import NotSearched, find_copies
from classifier.evaluation.shipped import SeenImages, describe_scores, shipped_scores, warnings_of
from classifier.inference.model import AnsweredSplit, Model
from classifier.inference.opening import open_model, run_around
from classifier.inference.out_of_fold import OutOfFold
from classifier.runs.checkpoints import Checkpoint
from classifier.runs.directory import RunDirectory
from classifier.runs.spec import RunSpec
from classifier.runtime.console import show_logs
from classifier.runtime.files import absolute_if_given
from classifier.tasks.records import Scores

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def evaluate(
    run_dir: PathLike,
    checkpoint: PathLike | None = None,
    data_dir: PathLike | None = None,
    *,
    image_dir: PathLike | None = None,
    data: Any = None,
    overrides: Iterable[str] = (),
) -> dict[str, Any]:
    """Scores a model on its run's validation data, or on all of `data_dir` or `data`, in float32.

    `run_dir` is a run, an export or a published model. If `data_dir` or `data` is the run's own
    data, only the validation split is scored. `image_dir` is the folder that a table's image paths
    are relative to. `checkpoint` is `best`, `latest` or a path, and defaults to the run's
    `export.checkpoint`. Each of the `overrides` has the form `train_dataset.key=value`, and says
    how to read `data_dir` or `data`.
    """
    show_logs()
    model = open_model(run_dir, checkpoint)
    return evaluate_model(model, os.fspath(run_dir), data_dir, image_dir, data, overrides)


def evaluate_model(
    model: Model,
    name: str,
    data_dir: PathLike | None,
    image_dir: PathLike | None,
    data: Any,
    overrides: Iterable[str],
) -> dict[str, Any]:
    """Does the work of `evaluate` for a model that is already open. `name` is for messages."""
    model.require_classes()
    run = run_around(model)
    spec = run.spec() if run and not model.source.run else model.spec
    data_path = absolute_if_given(data_dir)
    image_path = absolute_if_given(image_dir)
    keys = run_data.reading_keys(overrides, spec, "evaluate")
    if data_path is not None or data is not None:
        split, examples = run_data.read_data_to_score(run, spec, data_path, image_path, data, keys)
    elif run and not keys:
        split, examples = run_data.read_held_out_split(run, run_data.moved(spec, None, image_path))
    else:
        if run:
            problem = "the train_dataset overrides apply only to new data, and none was given"
        elif model.source.search:
            problem = "has no validation outputs to score until `classifier auto` has finished"
        else:
            problem = "has no data of its own"
        raise UserError(f"{name}: {problem}. Name the data to score with {argument('data_dir')}.")
    if run and split == "validation" and spec.is_cross_validated and model.source.file_bytes:
        # The stored out-of-fold outputs are the trained model's, and say nothing about this file.
        if "test" not in spec.data:
            raise UserError(
                f"{name}: was fitted to all of its run's images, so none is left to score this "
                f"file on. Name other labelled images with {argument('data_dir')}."
            )
        split, examples = "test", run_data.read_run_split(run, spec, "test", data)
    manifests = run or model.source.search
    if not manifests:
        log.info(
            "The model's run is not available, so it is not known whether the model was trained "
            "on these images."
        )
    seen = SeenImages.by(manifests) if manifests else SeenImages()
    if run and split == "test":
        seen = with_copies(seen, run, spec, examples)
    return score_model(model, split, examples, seen, spec.config.logged_metrics)


def with_copies(
    seen: SeenImages, run: RunDirectory, spec: RunSpec, examples: Examples
) -> SeenImages:
    """Adds any copies of training images that are among images which the run does not know."""
    known = manifest.known_facts(run.manifests())["digest"]
    is_new = ~np.isin(examples.facts["digest"], known)
    if not is_new.any():
        return seen
    try:
        copies = find_copies(run, spec, examples.subset(is_new))
    except NotSearched as reason:
        log.info(f"Only exact copies of training images are recognised, since {reason}.")
        return seen
    return seen._replace(near_copies=np.union1d(seen.near_copies, copies))


def score_model(
    model: Model, split: str, examples: Examples, seen: SeenImages, metrics: Sequence[str]
) -> Scores:
    """Scores a model on `examples`, logs any warnings, and returns the same dict as `evaluate`."""
    answered = answer_split(model, split, examples)
    scores = shipped_scores(model.spec, model.decisions, answered, seen, metrics)
    for warning in scores["warnings"]:
        log.warning(warning)
    for line in describe_scores(model.task, scores):
        log.info(line)
    source = {"step": model.source.step, "checkpoint": model.source.path}
    return scores | source | model.task.scoring.breakdown(answered.outputs)


def answer_split(model: Model, split: str, examples: Examples) -> AnsweredSplit:
    """Logs what is being scored, and returns the model's answers for `examples`."""
    own_run = run_around(model) if split == "validation" else None
    if own_run and own_run.spec().is_cross_validated:
        answered = model.answer_out_of_fold(examples, OutOfFold.stored(own_run))
        log.info(
            f"The model was fitted to {len(answered.examples):,} images of {examples.origin}, so "
            "their stored out-of-fold outputs are scored, against the labels that they have now."
        )
        if added := len(examples) - len(answered.examples):
            log.info(
                f"The other {added:,} images have no such outputs, and are left out. To score "
                f"them, put them in a folder of their own, and give it as {argument('data_dir')}."
            )
        return answered
    run = model.source.run
    model_name = run.path if run else model.source.path
    if run and not model.spec.config.only_fits_head:
        model_name = f"the checkpoint of step {model.source.step:,}"
    log.info(f"Scoring {model_name} on {len(examples):,} examples of {examples.origin}.")
    return model.answer_split(split, examples)


def scores_to_export(run: RunDirectory, checkpoint: Checkpoint, model: Model) -> dict[str, Scores]:
    """Returns the scores that the run recorded for this checkpoint, by split.

    If the model has decisions, scores that were recorded without them are computed again. Such a
    split is left out if its data is gone.
    """
    summary = run.summary() if checkpoint.path.startswith(run.checkpoints.folder) else {}
    logged = [line for line in checkpoint.metadata.progress.lines if line["split"] == "validation"]
    recorded = {
        "validation": [summary.get("best"), summary.get("validation"), *logged],
        "test": [summary.get("test")],
    }
    spec = model.spec
    by_split = {}
    for split, entries in recorded.items():
        scores = _first_at_step(entries, checkpoint.step)
        if not scores:
            continue
        predates_decisions = "warnings" not in scores
        if model.decisions.options.is_stated and predates_decisions:
            try:
                examples = run_data.read_run_split(run, spec, split)
            except UserError:
                continue
            answered = answer_split(model, split, examples)
            metrics = spec.config.logged_metrics
            scores = shipped_scores(spec, model.decisions, answered, SeenImages.by(run), metrics)
        by_split[split] = scores | {"warnings": warnings_of(spec, model.task, split, scores)}
    return by_split


def _first_at_step(entries: Iterable[Scores | None], step: int) -> Scores | None:
    """Returns the first entry that was scored on the checkpoint of that step."""
    for entry in entries:
        if entry and entry.get("checkpoint_step", entry["step"]) == step:
            return entry
    return None
