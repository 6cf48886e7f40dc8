"""Implements `--mode eval` and `--mode export_only`, for a run or a Model Garden checkpoint."""

import logging
from typing import Any

import numpy as np

from classifier.config.dataset import EvalDataset
from classifier.config.experiment import ExperimentConfig
from classifier.data import environments
from classifier.data.examples import Examples
from classifier.data.sources.context import ReadContext
from classifier.data.sources.locating import locate
from classifier.data.splits import load_splits
from classifier.errors import UserError
from classifier.evaluation.evaluate import evaluate, score_model, with_copies
from classifier.evaluation.shipped import SeenImages
from classifier.inference.decisions import Decisions
from classifier.inference.model import Model
from classifier.inference.opening import open_checkpoint
from classifier.planning.plan import make_plan
from classifier.runs.checkpoints import Checkpoint
from classifier.runs.directory import RunDirectory, find_checkpoint, open_saved
from classifier.runs.export_folder import SAVED_MODEL, ExportFolder
from classifier.runs.spec import RunSpec
from classifier.runtime.devices.strategy import one_device
from classifier.runtime.files import absolute
from classifier.serving.export import export, write_export
from classifier.tasks.base import task_of

log = logging.getLogger(__name__)


def evaluate_only(config: ExperimentConfig) -> dict[str, Any]:
    """Returns a saved model's scores on the config's data, or on its run's data by default."""
    one_device()
    run = RunDirectory(config.run_path)
    if not run.is_run:
        checkpoint = _garden_checkpoint(config)
        examples = _evaluation_examples(config)
        model = Model.of_checkpoint(_spec_for(config, examples), checkpoint)
        return score_model(
            model, "validation", examples, SeenImages(), model.spec.config.logged_metrics
        )
    _check_keys_match_run(config, run)
    data_dirs = _data_dirs(config)
    if not any(data_dirs) or data_dirs == _data_dirs(run.spec().config):
        return evaluate(config.run_path, config.export.checkpoint)
    spec, checkpoint = open_saved(run, config.export.checkpoint)
    examples = _evaluation_examples(config, spec.class_names).labelled_as(spec.class_names)
    model = open_checkpoint(run, spec, checkpoint)
    seen = with_copies(SeenImages.by(run), run, spec, examples)
    return score_model(model, "test", examples, seen, spec.config.logged_metrics)


def export_only(config: ExperimentConfig) -> str:
    """Exports a saved model without training it, and returns the export's path."""
    one_device()
    run = RunDirectory(config.run_path)
    if run.is_run:
        _check_keys_match_run(config, run)
        return export(config.run_path, config.export.checkpoint, config.export.destination)
    if not config.export.destination:
        raise UserError(
            f"export.destination: is needed, since {config.run_path} is not a run directory that "
            "classifier wrote. Add --set export.destination=DIR."
        )
    checkpoint = _garden_checkpoint(config)
    dataset = config.train_dataset
    try:
        examples = real_examples = _evaluation_examples(config)
    except UserError as error:
        if not dataset.num_classes:
            raise
        log.warning(
            "the data could not be read, so the classes are numbered instead of named, and the "
            f"export is checked on generated images: {error}"
        )
        pixels = np.zeros((1, 1, 1, dataset.num_channels or 3), np.uint8)
        examples = Examples.from_pixels("", pixels, np.array([dataset.num_classes - 1]))
        real_examples = None
    destination = absolute(config.export.destination)
    ExportFolder(destination, SAVED_MODEL).check()
    spec = _spec_for(config, examples)
    decisions = Decisions(task_of(spec))
    write_export(spec, checkpoint, decisions, destination, real_examples, scores={}, reference={})
    return destination


def _check_keys_match_run(config: ExperimentConfig, run: RunDirectory) -> None:
    """Raises a UserError for keys that these modes would otherwise silently ignore."""
    if config.decision.is_stated and config.decision != run.spec().config.decision:
        raise UserError(
            f"decision: differs from the `decision` keys of {run.shown}. Run the same command "
            "without --mode, which fits the new decisions and does not train again."
        )
    if config.model.average_flips and not run.spec().config.model.average_flips:
        raise UserError(
            f"model.average_flips: {run.shown} was trained without this key, and its model cannot "
            "be changed. Remove the key, or train a new run with it."
        )


def _garden_checkpoint(config: ExperimentConfig) -> Checkpoint:
    """Finds the config's checkpoint outside a run directory. It must come from Model Garden."""
    name = config.export.checkpoint
    checkpoint = find_checkpoint(config.run_path if name in ("best", "latest") else name)
    if not checkpoint.metadata.is_gardens:
        raise UserError(f"model_dir: should be the run that {checkpoint.path} belongs to.")
    if config.decision.is_stated or config.states("task"):
        raise UserError(
            f"{checkpoint.path}: is a Model Garden checkpoint, which supports neither `task` nor "
            "`decision`. Remove those keys."
        )
    if not config.model.name:
        raise UserError(
            f"{checkpoint.path}: is a Model Garden checkpoint, which does not name its "
            "architecture. Add --model_type."
        )
    return checkpoint


def _data_dirs(config: ExperimentConfig) -> list[str | None]:
    """Returns the absolute training and validation `data_dir`, each None if it is not set."""
    folders = (config.train_dataset.data_dir, config.validation_dataset.data_dir)
    return [folder and absolute(folder) for folder in folders]


def _evaluation_examples(
    config: ExperimentConfig, class_names: list[str] | None = None
) -> Examples:
    """Reads the validation data, or failing that the test data, or else the training data."""
    section = config.validation_dataset
    if section.is_stated:
        context = ReadContext.of(
            config.train_dataset, class_names=class_names, labels=config.datasets.labels
        )
        return environments.read(locate(section, "validation", context), "validation", context)
    splits = load_splits(config.datasets._replace(unlabelled=EvalDataset()))
    return splits.get("validation") or splits.get("test") or splits["train"]


def _spec_for(config: ExperimentConfig, examples: Examples) -> RunSpec:
    """Returns the spec that a run with this config would have on these examples."""
    return make_plan(config, {"train": examples, "validation": examples}, 1, None).spec
