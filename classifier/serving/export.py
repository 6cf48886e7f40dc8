"""`classifier.export`. An export replaces the one before only once it has been loaded and tried."""

import dataclasses
import importlib
import logging
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from classifier.config.dataset import PIXEL_KEYS, PREPROCESSING_KEYS
from classifier.data import run_data, samples
from classifier.data.examples import Examples
from classifier.data.sources import embedded
from classifier.errors import UserError, listing
from classifier.evaluation.evaluate import scores_to_export
from classifier.inference.decisions import Decisions, model_warnings
from classifier.inference.model import Model
from classifier.inference.opening import open_checkpoint
from classifier.models.family import Family, family_of
from classifier.runs.checkpoints import FORMAT, Checkpoint
from classifier.runs.directory import RunDirectory, open_saved
from classifier.runs.export_folder import (
    CARD,
    LITERT,
    ONNX,
    SAVED_MODEL,
    ExportFiles,
    ExportFolder,
    labels_file,
)
from classifier.runs.spec import RunSpec
from classifier.runtime import hardware
from classifier.runtime.console import show_logs
from classifier.runtime.devices.strategy import one_device
from classifier.runtime.files import absolute
from classifier.runtime.settings import exact_float32
from classifier.serving.card import model_card
from classifier.serving.exporters import saved_model
from classifier.serving.exporters.verification import Converted, Verifier
from classifier.serving.served import ServedModel
from classifier.tasks.records import Scores

log = logging.getLogger(__name__)
PathLike = str | os.PathLike[str]
_CHECKED_IMAGES = 16
_SCORED_IMAGES = 5000
_COMPARED_IMAGES = 500  # training images make up this number, for a precision that loses


class Format(NamedTuple):
    """Describes a kind of export."""

    title: str
    folder: str  # in the run
    layout: ExportFiles
    precisions: tuple[str, ...]
    module: str = ""  # of `exporters`, which has `conversions`


FORMATS = {
    "saved_model": Format("SavedModel", "export", SAVED_MODEL, ("float32",)),
    "tflite": Format("LiteRT", "tflite", LITERT, ("float32", "float16", "int8"), "litert"),
    "onnx": Format("ONNX", "onnx", ONNX, ("float32", "int8"), "onnx"),
}


@exact_float32()
def export(
    run_dir: PathLike,
    checkpoint: PathLike | None = None,
    destination: PathLike | None = None,
    *,
    format: str = "saved_model",
    precision: str = "float32",
    _most_bytes: float = math.inf,  # for `auto`
) -> str:
    """Writes a `saved_model`, `tflite` or `onnx` folder, by default into the run.

    Returns the folder's path; of `onnx`, that of the model's file. `checkpoint` is `best`, `latest`
    or a path; by default, the run's `export.checkpoint`. `precision` may be `int8` for `tflite` and
    `onnx`, and `float16` for `tflite`.
    """
    show_logs()
    kind = _checked(format, precision)
    one_device()
    run = RunDirectory(run_dir)
    spec, chosen = open_saved(run, checkpoint)
    target = absolute(os.path.expanduser(destination)) if destination else run / kind.folder
    if format == "onnx" and target.endswith(".onnx"):
        raise UserError(
            f"--destination: names a folder, which gets {ONNX.marker}. Leave out .onnx."
        )
    (place := ExportFolder(target, kind.layout)).check()
    split: str | None = next(name for name in ("validation", "test", "train") if name in spec.data)
    try:
        examples = run_data.own_data(run, spec, str(split))
    except UserError as error:
        log.warning(f"the export is tried on generated images, since the data is gone: {error}")
        examples, split = None, None
    model = open_checkpoint(run, spec, chosen)
    model.decisions.require_targets()
    scores = scores_to_export(run, chosen, model)
    for warning in model.warnings:
        log.warning(warning)
    if format == "saved_model":
        write_export(spec, chosen, model.decisions, target, examples, scores)
        return target
    served, train, extra = ServedModel(model), None, None
    if precision != "float32":
        train = _training_data(run, spec, precision)
        if (missing := _COMPARED_IMAGES - len(examples or ())) > 0 and train and split != "train":
            extra = train.subset(samples.spread(train, missing))
    calibrates = (
        precision == "int8" and (family_of(spec.config.model.name) or Family).has_int8_activations
    )
    exporter = importlib.import_module(f"classifier.serving.exporters.{kind.module}")
    most = _CHECKED_IMAGES if (format, precision) == ("onnx", "float32") else _SCORED_IMAGES
    scored = split if most == _SCORED_IMAGES else None
    conversions = exporter.conversions(served, precision, train if calibrates else None)
    converted, check = Verifier(served, examples or _stand_ins(), scored, most, extra).best_of(
        f"{kind.title}, {precision}", _within(_most_bytes, conversions)
    )
    about = _about(spec, chosen, served, scores)
    about |= {
        "precision": precision,
        "check": check
        | {
            "bytes": converted.size,
            "quantised": converted.how.strip() or None,
            "is_real_data": bool(split),
        },
    }
    files = {name: labels_file(spec.class_names) for name in kind.layout.usual} | converted.files
    other = place.about().get("precision", precision)
    place.write(files | {CARD: model_card(format, served, about)}, about)
    if other != precision:
        log.warning(
            f"this has replaced the {other} model in {target}. To keep both, export that again "
            "with another --destination."
        )
    return f"{target}/{ONNX.marker}" if format == "onnx" else target


@exact_float32()
def write_export(
    spec: RunSpec,
    checkpoint: Checkpoint,
    decisions: Decisions,
    folder: str,
    examples: Examples | None,
    scores: Mapping[str, Scores],
) -> None:
    """Writes the SavedModel. `scores` are those of its answers, by split."""
    with tf.device(hardware.local_cpu()):
        served = ServedModel(Model.of_checkpoint(spec, checkpoint, decisions))
        trial = Verifier(served, examples or _stand_ins(), None, _CHECKED_IMAGES)
        converted, check = trial.best_of("SavedModel", [saved_model.conversion(served)])
    about = _about(spec, checkpoint, served, scores) | {
        "check": check | {"is_real_data": bool(examples)}
    }
    card = model_card("saved_model", served, about)
    ExportFolder(folder, SAVED_MODEL).write(converted.files | {CARD: card}, about)


def _within(most_bytes: float, conversions: Iterator[Converted]) -> Iterator[Converted]:
    """Yields those that fit, or else the smallest."""
    too_large, has_fitted = [], False
    for converted in conversions:
        if converted.size <= most_bytes:
            has_fitted = True
            yield converted
        else:
            too_large.append(converted)
    if not has_fitted:
        yield min(too_large, key=lambda each: each.size)


def _checked(format: str, precision: str) -> Format:
    if format not in FORMATS:
        raise UserError(f"format: should be one of {listing(FORMATS)}, not {format!r}.")
    if precision not in (kind := FORMATS[format]).precisions:
        others = [
            f"--format {name}" for name, each in FORMATS.items() if precision in each.precisions
        ]
        fix = f" For {precision}, use {' or '.join(others)}." * bool(others)
        raise UserError(f"--precision: {kind.title} takes {listing(kind.precisions)}.{fix}")
    return kind


def _training_data(run: RunDirectory, spec: RunSpec, precision: str) -> Examples | None:
    """A precision that loses has to be checked on real images. float16 loses next to nothing."""
    try:
        return run_data.own_data(run, spec, "train")
    except UserError as error:
        if precision == "float16":
            return None
        raise UserError(
            f"--precision: {precision} is checked on the run's own images. Put the data back, or "
            f"use float32: {error}"
        ) from None


def _about(
    spec: RunSpec, checkpoint: Checkpoint, served: ServedModel, scores: Mapping[str, Scores]
) -> dict[str, Any]:
    validation = scores.get("validation")
    return {
        "format": FORMAT,
        "step": checkpoint.step,
        "checkpoint": checkpoint.digest,
        "feature_precision": spec.feature_precision,
        "task": spec.config.task,
        "model": spec.config.model.name,
        "model_params": spec.config.model.model_params,
        "dataset": {
            key: getattr(spec.config.train_dataset, key)
            for key in (*PREPROCESSING_KEYS, *PIXEL_KEYS)
        },
        "average_flips": spec.config.model.average_flips,
        "class_names": spec.class_names,
        "label_statistics": spec.label_statistics,
        "decision": served.decisions.describe(),
        "preprocessing": dataclasses.asdict(served.preprocessing),
        "metrics": {
            "validation": validation and {"split": "validation", **validation},
            "test": scores.get("test"),
        },
        "warnings": model_warnings(spec, served.task),
        "versions": hardware.versions(),
    }


def _stand_ins() -> Examples:
    return embedded.synthetic("export", _CHECKED_IMAGES, 2, 3)
