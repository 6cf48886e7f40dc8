"""`classifier.export`. An export replaces the one before only once it has been loaded and tried."""

import dataclasses
import json
import logging
import os
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from classifier.data import embedded, samples
from classifier.data.examples import Examples
from classifier.errors import RunError, StorageError, UserError, listing
from classifier.runs.checkpoints import FORMAT, Checkpoint
from classifier.runs.directory import RunDirectory
from classifier.runs.record import Record
from classifier.runs.saved import open_saved
from classifier.runtime import hardware
from classifier.runtime.console import show_logs
from classifier.runtime.files import absolute, files_at
from classifier.runtime.strategy import one_device
from classifier.serving import litert, saved_data
from classifier.serving.served import Served

log = logging.getLogger(__name__)
PathLike = str | os.PathLike[str]
ABOUT = "assets.extra/classifier.json"
TOLERANCE = 1e-3  # of a probability
_MARKER = "saved_model.pb"
_CONTENTS = (_MARKER, "fingerprint.pb", "keras_metadata.pb", "variables", "assets", "assets.extra")
_CHECKED_IMAGES = 16


def export(
    run_dir: PathLike,
    checkpoint: PathLike | None = None,
    destination: PathLike | None = None,
    *,
    format: str = "saved_model",
    precision: str = "float32",
) -> str:
    """Writes a `saved_model` or a `tflite` folder, by default into the run, and returns its path.

    `checkpoint` is `best`, `latest` or a path; by default, the run's `export.checkpoint`.
    `precision` may be `float16` or `int8` for `tflite`.
    """
    show_logs()
    if format not in ("saved_model", "tflite") or precision not in litert.PRECISIONS:
        raise UserError(
            f"format is saved_model or tflite; precision, {listing(litert.PRECISIONS)}."
        )
    if format == "saved_model" and precision != "float32":
        raise UserError(
            f"--precision: a SavedModel is float32. For {precision}, add --format tflite."
        )
    run = RunDirectory(run_dir)
    record, chosen = open_saved(run, checkpoint)
    one_device()
    usual = run / ("tflite" if format == "tflite" else "export")
    target = absolute(os.path.expanduser(destination)) if destination else usual
    _check_replaceable(target, litert.CONTENTS if format == "tflite" else _CONTENTS)
    split = next(name for name in ("validation", "test", "train") if name in record.data)
    try:
        examples = saved_data.own_data(run, record, split)
    except UserError as error:
        log.warning(f"the export is tried on generated images, since the data is gone: {error}")
        examples = None
    test = run.summary().get("test")
    if format == "saved_model":
        write_export(record, chosen, target, examples, test)
        return target
    served = Served(record, chosen)
    # A transformer's activations have outliers that no fixed range holds: it keeps them in float.
    calibrates = precision == "int8" and record.config.model.name != "vit"
    train = saved_data.own_data(run, record, "train") if calibrates else None
    model = litert.convert(served, precision, train)
    measured = litert.measure(model, served, examples or _stand_ins(), precision, TOLERANCE)
    measured = litert.report(measured, model, precision, split if examples else None)
    about = _about(record, chosen, served, test) | {"precision": precision, "check": measured}
    files_at(target).publish(target, litert.contents(model, record.class_names, _encoded(about)))
    return target


def is_exported(folder: str) -> bool:
    return files_at(folder).exists(f"{folder}/{_MARKER}")


def write_export(
    record: Record,
    checkpoint: Checkpoint,
    folder: str,
    examples: Examples | None,
    test: dict[str, Any] | None,
) -> None:
    _check_replaceable(folder, _CONTENTS)
    with tf.device(hardware.local_cpu()), tempfile.TemporaryDirectory() as scratch:
        served = Served(record, checkpoint)
        signatures = {"serving_default": served.serve_bytes, "serve_pixels": served.serve_pixels}
        try:
            options = tf.saved_model.SaveOptions(experimental_io_device=hardware.local_cpu())
            tf.saved_model.save(served.module(), scratch, signatures, options)
        except tf.errors.OpError as error:
            raise StorageError(f"cannot build the export in {scratch}: {error.message}") from error
        checked = _compare(scratch, served, examples or _stand_ins())
        about = _about(record, checkpoint, served, test)
        contents = {ABOUT: _encoded(about | {"check": checked | {"is_real_data": bool(examples)}})}
        for file in sorted(Path(scratch).rglob("*"), key=lambda file: file.name == _MARKER):
            if file.is_file():
                contents[file.relative_to(scratch).as_posix()] = file.read_bytes()
    files_at(folder).publish(folder, contents)


def _compare(folder: str, served: Served, examples: Examples) -> dict[str, Any]:
    """The export, given files, against the Keras model given what evaluation makes of them."""
    files = samples.files_of(examples, samples.spread(examples, _CHECKED_IMAGES))
    expected = served.probabilities(tf.stack([served.preprocessing.from_bytes(f) for f in files]))
    options = tf.saved_model.LoadOptions(experimental_io_device=hardware.local_cpu())
    loaded = tf.saved_model.load(folder, options=options)
    found = loaded.signatures["serving_default"](image_bytes=tf.constant(files))["probabilities"]
    difference = float(np.abs(found - expected).max())
    if not difference <= TOLERANCE:
        raise RunError(
            f"the export's probabilities differ from the model's by {difference:.2g}, so it was "
            "not written. Is a layer random outside of training, or does it keep state in Python?"
        )
    return {"examples": len(files), "largest_difference": difference}


def _about(
    record: Record, checkpoint: Checkpoint, served: Served, test: dict[str, Any] | None
) -> dict[str, Any]:
    lines, step = checkpoint.metadata["progress"]["lines"], checkpoint.step
    scored = (line for line in lines if (line["split"], line["step"]) == ("validation", step))
    return {
        "format": FORMAT,
        "step": step,
        "model": record.config.model.name,
        "average_flips": record.config.model.average_flips,
        "class_names": record.class_names,
        "preprocessing": dataclasses.asdict(served.preprocessing),
        "metrics": {
            "validation": next(scored, None),
            "test": test if test and test["checkpoint_step"] == step else None,
        },
        "versions": hardware.versions(),
    }


def _encoded(about: dict[str, Any]) -> bytes:
    return json.dumps(about, indent=1).encode()


def _stand_ins() -> Examples:
    return embedded.synthetic("export", _CHECKED_IMAGES, 2, 3)


def _check_replaceable(folder: str, ours: Collection[str]) -> None:
    files = files_at(folder)
    if files.exists(folder) and not files.is_folder(folder):
        raise UserError(f"{folder}: is a file. Name a new folder for the export.")
    litter = (".DS_Store", ".partial")
    others = [n for n in files.names(folder) if n not in ours and not n.endswith(litter)]
    if others:
        raise UserError(
            f"{folder}: holds {listing(others, 4)}, which an export would replace. Move that, or "
            "name a new folder with --destination."
        )
