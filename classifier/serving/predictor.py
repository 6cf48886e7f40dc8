"""Implements `classifier.Predictor`, which classifies, embeds and explains images."""

from __future__ import annotations

import concurrent.futures
import functools
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from classifier.data.class_names import parse_classes
from classifier.data.images import formats
from classifier.data.images.rasters import PixelOptions
from classifier.errors import UserError, argument
from classifier.evaluation.answers import answers_of
from classifier.inference.model import BATCH_SIZE
from classifier.inference.opening import open_model
from classifier.runtime.console import show_logs
from classifier.runtime.startup import LazyModule
from classifier.serving import inputs

if TYPE_CHECKING:
    from classifier.serving.explain import Explainer

log = logging.getLogger(__name__)
explain = LazyModule("classifier.serving.explain")
PathLike = str | os.PathLike[str]
Result = dict[str, Any]
BatchFunction = Callable[[list[bytes]], list[Result]]  # gives a result for each encoded image
_MAX_BATCH_BYTES = 256 * 2**20


class Predictor:
    """Classifies images with a run's `export.checkpoint`, an export, or a published model."""

    class_names: list[str]

    def __init__(self, path: PathLike, *, classes: Iterable[str] | None = None) -> None:
        """Opens the model at `path`.

        If `classes` is given, the model has to be an image-text model such as SigLIP. It then
        answers with one of those names, without any training.
        """
        show_logs()
        self.model = open_model(path, classes=None if classes is None else parse_classes(classes))
        self.class_names = [] if self.model.no_classes_reason else list(self.model.task.class_names)
        for warning in self.model.warnings:
            log.warning(warning)

    def predict(
        self, images: Any, top_k: int = 1, *, image_dir: PathLike | None = None
    ) -> list[Result]:
        """Returns a dict for each image, in order, with `path` and an answer such as `class_name`.

        `images` is a file, folder, pattern, archive, table or DataFrame, a file's bytes, a Pillow
        image, a uint8 array [H, W, C], or any iterable of those. An unreadable image has `error`
        in place of an answer. The result for a table's row also has the row's `id`. `image_dir` is
        the folder that a table's image paths are relative to.
        """
        return list(self.stream(images, top_k, image_dir=image_dir))

    def stream(
        self, images: Any, top_k: int = 1, *, image_dir: PathLike | None = None
    ) -> Iterator[Result]:
        """Yields the results of `predict` one by one, without keeping all the images in memory."""
        self.check_top_k(top_k)
        return self._map_batches(images, image_dir, functools.partial(self._answers, top_k))

    def embed(self, images: Any, *, image_dir: PathLike | None = None) -> np.ndarray:
        """Returns the images' embeddings [N, width], in the same order as `predict`.

        Raises a ValueError if any image cannot be read.
        """
        results = list(self.stream_embeddings(images, image_dir=image_dir))
        for result in results:
            if "error" in result:
                raise UserError(f"{result['path'] or 'an image'}: {result['error']}")
        return np.array([result["embedding"] for result in results], np.float32)

    def stream_embeddings(
        self, images: Any, *, image_dir: PathLike | None = None
    ) -> Iterator[Result]:
        """Yields a dict for each image, with `path`, and either `embedding` or `error`."""
        self.model.require_features()
        return self._map_batches(images, image_dir, self._embeddings)

    def explain(
        self, images: Any, top_k: int = 1, *, image_dir: PathLike | None = None
    ) -> list[Result]:
        """Returns the results of `predict`, each with a heatmap and the nearest training images.

        `heatmap` is an array of the photo's size, with values from 0 to 1. `picture` is a Pillow
        image of the heatmap over the photo. If the model is a run, `nearest` lists the `path`,
        `label` and `distance` of the nearest training images, and `nearest_picture` shows them.
        """
        return list(self.stream_explanations(images, top_k, image_dir=image_dir))

    def stream_explanations(
        self, images: Any, top_k: int = 1, *, image_dir: PathLike | None = None
    ) -> Iterator[Result]:
        """Yields the results of `explain` one by one, without keeping all the images in memory."""
        self.check_top_k(top_k)
        explainer = self.explainer

        def explain_batch(files: list[bytes]) -> list[Result]:
            pairs = zip(self._answers(top_k, files), files, strict=True)
            return [
                answer | explainer.heatmap(file) | explainer.nearest(file) for answer, file in pairs
            ]

        return self._map_batches(images, image_dir, explain_batch)

    def check_top_k(self, top_k: int) -> None:
        """Raises a ValueError unless the model can give `top_k` classes for each image."""
        self.model.require_classes()
        task = self.model.task
        name = argument("top_k")
        if top_k < 1:
            raise UserError(f"{name}: should be 1 or more, not {top_k}.")
        if top_k > 1 and not task.presentation.has_top_k:
            raise UserError(
                f"{name}: has no meaning for the {task.name} task, which does not rank classes. "
                "Leave it out."
            )

    @functools.cached_property
    def explainer(self) -> Explainer:
        """Returns the model's `Explainer`. Heatmaps need gradients, so this imports TensorFlow."""
        explainer: Explainer = explain.Explainer(self.model)
        return explainer

    def _answers(self, top_k: int, files: list[bytes]) -> list[Result]:
        return list(answers_of(self.model.task, self.model.answer(files), top_k))

    def _embeddings(self, files: list[bytes]) -> list[Result]:
        return [{"embedding": row} for row in self.model.embed(files)]

    def _map_batches(
        self, images: Any, image_dir: PathLike | None, process: BatchFunction
    ) -> Iterator[Result]:
        """Yields a result for each image: the output of `process`, or why it could not be read."""
        options = self.model.preprocessing.pixel_options
        items = inputs.expand(images, os.path.expanduser(image_dir) if image_dir else None, options)
        for batch in _prefetch_batches(items, options):
            results = iter(isolate_failures(process, [item.data for item in batch if item.data]))
            for item in batch:
                identity = {"path": item.path}
                if item.id is not None:
                    identity["id"] = item.id
                if item.data:
                    yield identity | next(results)
                elif item.error:
                    yield identity | {"error": item.error}


def isolate_failures(process: BatchFunction, files: list[bytes]) -> list[Result]:
    """Runs `process` on a batch, in which a file that TensorFlow cannot decode fails alone.

    Pillow has already accepted such a file. Its result has an `error`, and the other files are
    processed again. Any other failure is the model's own, and is raised.
    """
    try:
        return process(files) if files else []
    except Exception as error:
        # The class is matched by name, because referring to it would import TensorFlow.
        if type(error).__name__ != "InvalidArgumentError":
            raise
        is_decodable = list(map(formats.tensorflow_decodes, files))
        if all(is_decodable):
            raise
    results = iter(isolate_failures(process, list(itertools.compress(files, is_decodable))))
    return [next(results) if ok else {"error": "cannot be decoded"} for ok in is_decodable]


def _prefetch_batches(
    items: Iterator[inputs.Input], options: PixelOptions
) -> Iterator[list[inputs.Loaded]]:
    """Yields batches of loaded images. A thread reads the next batch while the caller works."""

    def read_batch() -> list[inputs.Loaded]:
        batch = []
        total_bytes = 0
        with formats.decoders_prepared():
            for item in itertools.islice(items, BATCH_SIZE):
                loaded = inputs.load(item, options)
                batch.append(loaded)
                total_bytes += len(loaded.data or b"")
                if total_bytes > _MAX_BATCH_BYTES:
                    break
        return batch

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        next_batch = pool.submit(read_batch)
        while batch := next_batch.result():
            next_batch = pool.submit(read_batch)
            yield batch
