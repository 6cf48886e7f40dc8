"""A run, an export or a published model, opened for answering."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from classifier.data.images.rasters import PixelOptions
from classifier.errors import RunError, UserError
from classifier.runs.checkpoints import check_format
from classifier.runs.directory import RunDirectory
from classifier.runs.garden import is_model_dir
from classifier.runtime.hardware import has_unused_gpu
from classifier.runtime.startup import Later
from classifier.serving import direct
from classifier.serving.destination import CARD, SAVED_MODEL, Destination
from classifier.tasks.base import Task, make_task

if TYPE_CHECKING:
    from classifier.serving.served import ServedModel

log = logging.getLogger(__name__)
building = Later("classifier.serving.building")


class Opened(NamedTuple):
    """Holds the ways to use one model."""

    task: Task
    pixels: PixelOptions
    outputs: Callable[[list[bytes]], dict[str, np.ndarray]]  # those of the SavedModel
    features: Callable[[], Callable[[list[bytes]], np.ndarray]]  # raises if it has none
    served: Callable[[], ServedModel]  # with its Keras network, for heatmaps
    run: RunDirectory | None = None
    refusal: str | None = None  # why it has no answers


def open_model(path: str | os.PathLike[str]) -> Opened:
    place = RunDirectory(path)
    if place.is_run or is_model_dir(place.files, place.path):
        return building.of_run(place)
    if (export := Destination(place.path, SAVED_MODEL)).has_model:
        _warn_of_its_run(export)
        return _directly(export, place) or building.of_export(export, place.shown)
    return building.of_published(place.shown)


def _warn_of_its_run(export: Destination) -> None:
    """An earlier release's export lists no warnings, but the run around it may know of some."""
    warnings, run = export.about().get("warnings"), RunDirectory(os.path.dirname(export.folder))
    if warnings is None:
        with contextlib.suppress(UserError, RunError, OSError):
            warnings = run.spec().warnings if export.folder == run / "export" else None
    for warning in warnings or ():
        log.warning(warning)


def _directly(export: Destination, place: RunDirectory) -> Opened | None:
    """None beside a GPU, and unless the export has a graph, and its model is as it was written."""
    about = export.about()
    check_format(about.get("format"), place.shown)
    hashes = {name: value for name, value in about.get("files", {}).items() if name != CARD}
    if direct.GRAPH not in hashes or has_unused_gpu(os.environ):
        return None
    try:
        files = {
            name: place.files.read(place / name) for name in (direct.GRAPH, *SAVED_MODEL.names[1:])
        }
    except FileNotFoundError:
        return None
    if hashes != {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}:
        return None
    model = direct.unpacked(files)
    return Opened(
        make_task(about.get("task", "multiclass"), about["class_names"]),
        PixelOptions.stored(model.resize.options),
        model.outputs,
        lambda: model.features,
        functools.cache(lambda: building.rebuilt(about, model.written.weights, place.shown)),
    )
