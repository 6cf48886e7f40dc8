"""`classifier.Predictor`."""

from __future__ import annotations

import concurrent.futures
import functools
import itertools
import logging
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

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
Work = Callable[[list[bytes]], list[Result]]
_BATCH_BYTES = 256 * 2**20


class Predictor:
    """Classifies images with a run's `export.checkpoint`, an export, or a published model."""

    class_names: list[str]

    def __init__(self, path: PathLike) -> None:
        show_logs()
        self.model = open_model(path)
        self.class_names = [] if self.model.no_classes_reason else list(self.model.task.class_names)
        for warning in self.model.warnings:
            log.warning(warning)

    def predict(
        self, images: Any, top_k: int = 1, *, image_dir: PathLike | None = None
    ) -> list[Result]:
        """Returns a dict for each image, in order, with `path` and an answer such as `class_name`.

        `images` is a file, folder, pattern, archive, table or DataFrame, a file's bytes, a Pillow
        image, a uint8 array [H, W, C], or any iterable of those. An unreadable one has `error` in
        place of an answer. A table's row has its `id` too, and its paths may start at `image_dir`.
        """
        return list(self.stream(images, top_k, image_dir=image_dir))

    def stream(
        self, images: Any, top_k: int = 1, *, image_dir: PathLike | None = None
    ) -> Iterator[Result]:
        """Yields what `predict` returns, and holds only a batch of images at a time."""
        self.check_top_k(top_k)
        return self._each(images, image_dir, functools.partial(self._answers, top_k))

    def embed(self, images: Any, *, image_dir: PathLike | None = None) -> np.ndarray:
        """Returns the features [N, width], in the order of `predict`. All must be readable."""
        results = list(self.stream_embeddings(images, image_dir=image_dir))
        for failed in (result for result in results if "error" in result):
            raise UserError(f"{failed['path'] or 'an image'}: {failed['error']}")
        return np.array([result["embedding"] for result in results], np.float32)

    def stream_embeddings(
        self, images: Any, *, image_dir: PathLike | None = None
    ) -> Iterator[Result]:
        """Yields a dict for each image, with `path`, and either `embedding` or `error`."""
        self.model.require_features()
        return self._each(images, image_dir, self._embeddings)

    def explain(
        self, images: Any, top_k: int = 1, *, image_dir: PathLike | None = None
    ) -> list[Result]:
        """Returns what `predict` does, with a heatmap and the nearest training images in each dict.

        `heatmap` is an array from 0 to 1, of the photo's size, and `picture` a Pillow image of it.
        `nearest` has the `path`, `label` and `distance` of the nearest training images, if the
        model is a run, and `nearest_picture` then shows them.
        """
        return list(self.stream_explanations(images, top_k, image_dir=image_dir))

    def stream_explanations(
        self, images: Any, top_k: int = 1, *, image_dir: PathLike | None = None
    ) -> Iterator[Result]:
        """Yields what `explain` returns, and holds only a batch of images at a time."""
        self.check_top_k(top_k)
        explainer = self.explainer

        def explained(files: list[bytes]) -> list[Result]:
            pairs = zip(self._answers(top_k, files), files, strict=True)
            return [
                answer | explainer.heatmap(file) | explainer.nearest(file) for answer, file in pairs
            ]

        return self._each(images, image_dir, explained)

    def check_top_k(self, top_k: int) -> None:
        """Raises a ValueError unless the model can give that many classes for each image."""
        self.model.require_classes()
        task, name = self.model.task, argument("top_k")
        if top_k < 1:
            raise UserError(f"{name}: should be 1 or more, not {top_k}.")
        if top_k > 1 and not task.presentation.has_top_k:
            raise UserError(f"{name}: has no meaning for task: {task.name}. Remove it.")

    @functools.cached_property
    def explainer(self) -> Explainer:
        """Returns the maker of heatmaps. It needs gradients, and so imports TensorFlow."""
        explainer: Explainer = explain.Explainer(self.model)
        return explainer

    def _answers(self, top_k: int, files: list[bytes]) -> list[Result]:
        return list(answers_of(self.model.task, self.model.answer(files), top_k))

    def _embeddings(self, files: list[bytes]) -> list[Result]:
        return [{"embedding": row} for row in self.model.embed(files)]

    def _each(self, images: Any, image_dir: PathLike | None, work: Work) -> Iterator[Result]:
        options = self.model.preprocessing.pixel_options
        found = inputs.expand(images, os.path.expanduser(image_dir) if image_dir else None, options)
        for batch in _read_ahead(found, options):
            results = iter(isolate_failures(work, [item.data for item in batch if item.data]))
            for item in batch:
                which = {"path": item.path} | ({} if item.id is None else {"id": item.id})
                if item.data or item.error:
                    yield which | (next(results) if item.data else {"error": item.error})


def isolate_failures(work: Work, files: list[bytes]) -> list[Result]:
    """Runs `work`, and lets a file that Pillow has read but TensorFlow cannot decode fail alone.

    Any other failure is the model's, and is raised.
    """
    try:
        return work(files) if files else []
    except Exception as error:
        # Naming TensorFlow's class would import it.
        if type(error).__name__ != "InvalidArgumentError":
            raise
        is_good = list(map(formats.tensorflow_decodes, files))
        if all(is_good):
            raise
    results = iter(isolate_failures(work, list(itertools.compress(files, is_good))))
    return [next(results) if each else {"error": "cannot be decoded"} for each in is_good]


def _read_ahead(
    items: Iterator[inputs.Input], options: PixelOptions
) -> Iterator[list[inputs.Loaded]]:
    """One batch is read while the one before is classified."""

    def read() -> list[inputs.Loaded]:
        batch, size = [], 0
        with formats.decoders_prepared():
            for item in (
                inputs.load(each, options) for each in itertools.islice(items, BATCH_SIZE)
            ):
                batch.append(item)
                if (size := size + len(item.data or b"")) > _BATCH_BYTES:
                    break
        return batch

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        coming = pool.submit(read)
        while batch := coming.result():
            coming = pool.submit(read)
            yield batch
