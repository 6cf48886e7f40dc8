"""`classifier.Predictor`."""

import concurrent.futures
import itertools
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from classifier.data import formats
from classifier.errors import UserError
from classifier.garden.directory import is_model_dir
from classifier.runs.checkpoints import check_format
from classifier.runs.directory import RunDirectory
from classifier.runs.saved import open_saved
from classifier.runtime.console import show_logs
from classifier.runtime.strategy import one_device
from classifier.serving import inputs
from classifier.serving.export import ABOUT, is_exported
from classifier.serving.served import Outputs, Served

_BATCH = 16
_BATCH_BYTES = 256 * 2**20


class Predictor:
    """Classifies images with a run's `export.checkpoint`, or with an exported SavedModel."""

    class_names: list[str]

    def __init__(self, path: str | os.PathLike[str]) -> None:
        show_logs()
        place = RunDirectory(path)
        one_device()
        self._serve: Callable[[tf.Tensor], Outputs]
        if place.is_run or is_model_dir(place.files, place.path):
            served = Served(*open_saved(place))
            self.class_names, self._serve = list(served.class_names), served.serve_bytes
        elif is_exported(place.path):
            self._load(place)
        else:
            raise UserError(
                f"{place.shown}: is no run and no SavedModel. Name a model_dir, or its export."
            )

    def predict(self, images: Any, top_k: int = 1) -> list[dict[str, Any]]:
        """A dict for each image, in order: `path`, `class_name`, `probability` and `top_k`.

        `images` is a file, folder or pattern, a file's bytes, a Pillow image, a uint8 array
        [H, W, C], or any iterable of those. An unreadable one has only `path` and `error`.
        """
        return list(self.stream(images, top_k))

    def stream(self, images: Any, top_k: int = 1) -> Iterator[dict[str, Any]]:
        """As `predict`, but a batch at a time."""
        if top_k < 1:
            raise UserError(f"top_k: should be 1 or more, not {top_k}.")
        for batch in _read_ahead(inputs.expand(images)):
            rows = iter(self._probabilities([item.data for item in batch if item.data]))
            for item in batch:
                row = next(rows) if item.data else item.error
                if isinstance(row, str):
                    yield {"path": item.path, "error": row}
                elif row is not None:
                    top = [
                        {"class_name": self.class_names[index], "probability": float(row[index])}
                        for index in np.argsort(-row, kind="stable")[:top_k]
                    ]
                    yield {"path": item.path, **top[0], "top_k": top}

    def _probabilities(self, files: list[bytes]) -> list[np.ndarray | str]:
        try:
            return list(self._serve(tf.constant(files))["probabilities"].numpy()) if files else []
        except tf.errors.InvalidArgumentError:  # Pillow has read it, but TensorFlow cannot
            if len(files) == 1:
                return ["cannot be decoded"]
            return [row for file in files for row in self._probabilities([file])]

    def _load(self, place: RunDirectory) -> None:
        try:
            about = json.loads(place.files.read(place / ABOUT))
            check_format(about["format"], place.shown)
            self.class_names, self._model = about["class_names"], tf.saved_model.load(place.path)
        except UserError:
            raise
        except Exception:  # of as many kinds as there are files in it
            raise UserError(
                f"{place.shown}: is damaged, or not one of our exports. Export it again."
            ) from None
        self._serve = lambda files: self._model.signatures["serving_default"](image_bytes=files)


def _read_ahead(items: Iterator[inputs.Input]) -> Iterator[list[inputs.Loaded]]:
    """One batch is read while the one before is classified."""

    def read() -> list[inputs.Loaded]:
        batch, size = [], 0
        with formats.pillow_prepared():
            for item in map(inputs.load, itertools.islice(items, _BATCH)):
                batch.append(item)
                if (size := size + len(item.data or b"")) > _BATCH_BYTES:
                    break
        return batch

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        coming = pool.submit(read)
        while batch := coming.result():
            coming = pool.submit(read)
            yield batch
