"""`--mode eval` and `--mode export_only`, which also work where there is only a checkpoint."""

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
from classifier.evaluation.evaluate import evaluate, score_model
from classifier.evaluation.shipped import Seen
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
    one_device()
    if not (run := RunDirectory(config.run_path)).is_run:
        checkpoint, examples = _checkpoint(config), _validation(config)
        model = Model.of_checkpoint(_spec(config, examples), checkpoint)
        return score_model(model, "validation", examples, Seen(), model.spec.config.logged_metrics)
    _check_keys(config, run)
    if not any(_places(config)) or _places(config) == _places(run.spec().config):
        return evaluate(config.run_path, config.export.checkpoint)
    spec, checkpoint = open_saved(run, config.export.checkpoint)
    examples = _validation(config, spec.class_names).labelled_as(spec.class_names)
    model = open_checkpoint(run, spec, checkpoint)
    return score_model(model, "test", examples, Seen.by(run), spec.config.logged_metrics)


def export_only(config: ExperimentConfig) -> str:
    one_device()
    if (run := RunDirectory(config.run_path)).is_run:
        _check_keys(config, run)
        return export(config.run_path, config.export.checkpoint, config.export.destination)
    if not config.export.destination:
        raise UserError(
            f"export.destination: is needed, since {config.run_path} is no run of ours. Add "
            "--set export.destination=DIR."
        )
    checkpoint, dataset = _checkpoint(config), config.train_dataset
    try:
        examples = real = _validation(config)
    except UserError as error:
        if not dataset.num_classes:
            raise
        log.warning(
            f"the classes are numbered, and the export is tried on generated images: {error}"
        )
        pixels = np.zeros((1, 1, 1, dataset.num_channels or 3), np.uint8)
        examples, real = Examples.from_pixels("", pixels, np.array([dataset.num_classes - 1])), None
    ExportFolder(target := absolute(config.export.destination), SAVED_MODEL).check()
    spec = _spec(config, examples)
    write_export(spec, checkpoint, Decisions(task_of(spec)), target, real, {})
    return target


def _check_keys(config: ExperimentConfig, run: RunDirectory) -> None:
    if config.decision.is_stated and config.decision != run.spec().config.decision:
        raise UserError(
            f"decision: differs from that of {run.shown}. Run the same command without --mode, "
            "which fits it, and trains nothing."
        )
    if config.model.average_flips and not run.spec().config.model.average_flips:
        raise UserError(
            f"model.average_flips: {run.shown} was trained without it, and keeps its own model. "
            "Remove the key, or train a new run with it."
        )


def _checkpoint(config: ExperimentConfig) -> Checkpoint:
    which = config.export.checkpoint
    checkpoint = find_checkpoint(config.run_path if which in ("best", "latest") else which)
    if not checkpoint.metadata.is_gardens:
        raise UserError(f"model_dir: should be the run that {checkpoint.path} belongs to.")
    if config.decision.is_stated or config.states("task"):
        raise UserError(f"{checkpoint.path}: is Model Garden's. Remove `task` and `decision`.")
    if not config.model.name:
        raise UserError(f"{checkpoint.path}: is Model Garden's. Add --model_type.")
    return checkpoint


def _places(config: ExperimentConfig) -> list[str | None]:
    folders = (config.train_dataset.data_dir, config.validation_dataset.data_dir)
    return [folder and absolute(folder) for folder in folders]


def _validation(config: ExperimentConfig, class_names: list[str] | None = None) -> Examples:
    train, section = config.train_dataset, config.validation_dataset
    if section.is_stated:
        context = ReadContext.of(train, class_names=class_names, labels=config.datasets.labels)
        return environments.read(locate(section, "validation", context), "validation", context)
    found = load_splits(config.datasets._replace(unlabelled=EvalDataset()))
    return found.get("validation") or found.get("test") or found["train"]


def _spec(config: ExperimentConfig, examples: Examples) -> RunSpec:
    return make_plan(config, {"train": examples, "validation": examples}, 1, None).spec
