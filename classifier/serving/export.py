"""Implements `classifier.export`.

A new export replaces the previous export only after it has been loaded and verified.
"""

import dataclasses
import importlib
import logging
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from classifier.config.dataset import PIXEL_KEYS, PREPROCESSING_KEYS
from classifier.data import holdout, run_data, samples
from classifier.data.examples import Examples
from classifier.data.sources import embedded
from classifier.errors import UserError, argument, listing
from classifier.evaluation.evaluate import scores_to_export
from classifier.inference import drift
from classifier.inference.decisions import Decisions, model_warnings
from classifier.inference.model import Model
from classifier.inference.opening import open_checkpoint
from classifier.inference.out_of_fold import OutOfFold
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
from classifier.serving.exporters.verification import Converted, Verified, Verifier
from classifier.serving.served import ServedModel
from classifier.tasks.records import Scores

log = logging.getLogger(__name__)
PathLike = str | os.PathLike[str]
_CHECKED_IMAGES = 16  # for an export whose outputs are only compared with the model's
# A large network takes seconds for so many, and a fault in a SavedModel shows on any image.
_CHECKED_IMAGES_IF_LARGE = 4
_LARGE_PARAMETERS = 10_000_000
_MAX_SCORED_IMAGES = 5000  # for an export that is also scored against the labels
_MIN_COMPARED_IMAGES = 500  # for a lossy precision; training images make up any shortfall


class Format(NamedTuple):
    """Describes an export format."""

    title: str
    folder: str  # the default destination, inside the run
    layout: ExportFiles
    precisions: tuple[str, ...]
    module: str = ""  # the module in `exporters` that has this format's `conversions`


class _CheckData(NamedTuple):
    """Holds the examples that an export is verified on. Both fields are None if they are gone."""

    split: str | None
    examples: Examples | None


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
    _max_bytes: float = math.inf,  # `auto`'s limit on the size of the model
) -> str:
    """Exports a run as a `saved_model`, `tflite` or `onnx` folder, by default inside the run.

    Returns the path of the folder, or for `onnx` the path of the model's file. `checkpoint` is
    `best`, `latest` or a path, and defaults to the run's `export.checkpoint`. `precision` may be
    `int8` for `tflite` and `onnx`, and `float16` for `tflite`.
    """
    show_logs()
    export_format = _find_format(format, precision)
    one_device()
    run = RunDirectory(run_dir)
    spec, saved = open_saved(run, checkpoint)
    path = absolute(os.path.expanduser(destination)) if destination else run / export_format.folder
    if format == "onnx" and path.endswith(".onnx"):
        raise UserError(
            f"{argument('destination')}: must name a folder, in which {ONNX.marker} is written. "
            "Leave out the .onnx ending."
        )
    folder = ExportFolder(path, export_format.layout)
    folder.check()
    data = _check_data(run, spec)
    model = open_checkpoint(run, spec, saved)
    model.decisions.require_targets()
    scores = scores_to_export(run, saved, model)
    for warning in model.warnings:
        log.warning(warning)
    reference = _drift_reference(run, model)
    if format == "saved_model":
        write_export(spec, saved, model.decisions, path, data.examples, scores, reference)
        return path
    served = ServedModel(model)
    converted, check = _convert(run, served, format, precision, data, _max_bytes)
    about = _about(spec, saved, served, scores, reference)
    about["precision"] = precision
    about["check"] = check | {
        "bytes": converted.size,
        "quantised": converted.quantization or None,
        "is_real_data": bool(data.split),
    }
    files = {name: labels_file(spec.class_names) for name in export_format.layout.usual}
    files |= converted.files
    previous_precision = folder.about().get("precision", precision)
    folder.write(files | {CARD: model_card(format, served, about)}, about)
    if previous_precision != precision:
        log.warning(
            f"this export has replaced the {previous_precision} model in {path}. To keep both, "
            f"export the {previous_precision} model again with another {argument('destination')}."
        )
    return f"{path}/{ONNX.marker}" if format == "onnx" else path


@exact_float32()
def write_export(
    spec: RunSpec,
    checkpoint: Checkpoint,
    decisions: Decisions,
    folder: str,
    examples: Examples | None,
    scores: Mapping[str, Scores],
    reference: drift.Reference,
) -> None:
    """Builds a checkpoint's SavedModel, verifies it on `examples`, and writes it to `folder`.

    The export records `scores`, which are the model's scores by split, and `reference`. Without
    `examples`, the SavedModel is verified on generated images.
    """
    with tf.device(hardware.local_cpu()):
        served = ServedModel(Model.of_checkpoint(spec, checkpoint, decisions))
        is_large = served.network.model.count_params() > _LARGE_PARAMETERS
        count = _CHECKED_IMAGES_IF_LARGE if is_large else _CHECKED_IMAGES
        verifier = Verifier(served, examples or _generated_examples(), None, count)
        converted, check = verifier.best_of("SavedModel", [saved_model.conversion(served)])
    about = _about(spec, checkpoint, served, scores, reference)
    about["check"] = check | {"is_real_data": bool(examples)}
    card = model_card("saved_model", served, about)
    ExportFolder(folder, SAVED_MODEL).write(converted.files | {CARD: card}, about)


def _find_format(format: str, precision: str) -> Format:
    """Returns the format of that name. Raises a UserError unless it supports the precision."""
    if format not in FORMATS:
        raise UserError(
            f"{argument('format')}: should be one of {listing(FORMATS)}, not {format!r}."
        )
    export_format = FORMATS[format]
    if precision in export_format.precisions:
        return export_format
    message = (
        f"{argument('precision')}: {export_format.title} supports only "
        f"{listing(export_format.precisions)}."
    )
    alternatives = [
        argument("format", name) for name, other in FORMATS.items() if precision in other.precisions
    ]
    if alternatives:
        message += f" For {precision}, use {' or '.join(alternatives)}."
    raise UserError(message)


def _check_data(run: RunDirectory, spec: RunSpec) -> _CheckData:
    """Loads the run's validation split, or else its test split, or else its training split."""
    held_out = ("test",) if spec.is_cross_validated else ("validation", "test")
    split = next(name for name in (*held_out, "train") if name in spec.data)
    try:
        return _CheckData(split, run_data.read_run_split(run, spec, split))
    except UserError as error:
        log.warning(
            "the export is verified on generated images, because the run's data cannot be read: "
            f"{error}"
        )
        return _CheckData(None, None)


def _drift_reference(run: RunDirectory, model: Model) -> drift.Reference:
    """Returns the reference of the run's own export, or else makes one from the held-out data."""
    if "drift" in model.source.about:
        return drift.stored_reference(model.source.about)
    try:
        split, examples = run_data.read_held_out_split(run, model.spec)
        if len(examples) < drift.MIN_REFERENCE_IMAGES:
            return {}
        sample = examples.subset(holdout.sample_by_content(examples, drift.MAX_REFERENCE_IMAGES))
        if model.spec.is_cross_validated:
            answered = model.answer_out_of_fold(sample, OutOfFold.stored(run))
        else:
            answered = model.answer_split(split, sample)
    except UserError:  # `_check_data` has warned that the data is gone.
        return {}
    return answered.drift_reference(model.task, model.preprocessing)


def _convert(
    run: RunDirectory,
    served: ServedModel,
    format: str,
    precision: str,
    data: _CheckData,
    max_bytes: float,
) -> Verified:
    """Converts the model to LiteRT or ONNX, and returns the conversion that the verifier picks."""
    train = None if precision == "float32" else _training_data(run, served.spec, precision)
    shortfall = _MIN_COMPARED_IMAGES - len(data.examples or ())
    extra = None
    if train and shortfall > 0 and data.split != "train":
        extra = train.subset(samples.spread(train, shortfall))

    calibration = None
    if precision == "int8":
        family = family_of(served.spec.config.model.name) or Family
        calibration = train if family.has_int8_activations else None
    export_format = FORMATS[format]
    exporter = importlib.import_module(f"classifier.serving.exporters.{export_format.module}")
    conversions = exporter.conversions(served, precision, calibration)

    examples = data.examples or _generated_examples()
    if format == "onnx" and precision == "float32":
        verifier = Verifier(served, examples, None, _CHECKED_IMAGES, extra)
    else:
        verifier = Verifier(served, examples, data.split, _MAX_SCORED_IMAGES, extra)
    title = f"{export_format.title}, {precision}"
    return verifier.best_of(title, _within_size(max_bytes, conversions))


def _within_size(max_bytes: float, conversions: Iterator[Converted]) -> Iterator[Converted]:
    """Yields the conversions of at most `max_bytes`, or the smallest conversion if none fits."""
    too_large = []
    any_fits = False
    for converted in conversions:
        if converted.size <= max_bytes:
            any_fits = True
            yield converted
        else:
            too_large.append(converted)
    if not any_fits:
        yield min(too_large, key=lambda converted: converted.size)


def _training_data(run: RunDirectory, spec: RunSpec, precision: str) -> Examples | None:
    """Loads the training data, because a lossy precision has to be verified on real images.

    float16 loses almost nothing, so for float16 missing data gives None and is not an error.
    """
    try:
        return run_data.read_run_split(run, spec, "train")
    except UserError as error:
        if precision == "float16":
            return None
        raise UserError(
            f"{argument('precision')}: {precision} has to be verified on the run's own images, "
            f"which cannot be read. Restore the data, or use {argument('precision', 'float32')}. "
            f"The reason is: {error}"
        ) from None


def _about(
    spec: RunSpec,
    checkpoint: Checkpoint,
    served: ServedModel,
    scores: Mapping[str, Scores],
    reference: drift.Reference,
) -> dict[str, Any]:
    """Returns the fields of `classifier.json` that every export format has."""
    validation = scores.get("validation")
    return {
        "format": FORMAT,
        "step": checkpoint.step,
        "checkpoint": checkpoint.digest,
        "feature_precision": spec.feature_precision,
        "task": spec.config.task,
        "model": spec.config.model.name,
        "model_params": spec.config.model.model_params,
        "head": spec.config.model.head,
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
        "drift": dict(reference),
        "warnings": model_warnings(spec, served.task),
        "versions": hardware.versions(),
    }


def _generated_examples() -> Examples:
    """Returns synthetic images, to verify an export on when the run's data is gone."""
    return embedded.synthetic("export", _CHECKED_IMAGES, 2, 3)
