"""`classifier.Predictor`."""

from __future__ import annotations

import concurrent.futures
import functools
import itertools
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from classifier.data.images import formats
from classifier.data.images.rasters import PixelOptions
from classifier.errors import UserError
from classifier.evaluation.answers import answers_of
from classifier.runtime.console import show_logs
from classifier.runtime.startup import Later
from classifier.serving import inputs
from classifier.serving.opening import open_model

explain = Later("classifier.serving.explain")
PathLike = str | os.PathLike[str]
Result = dict[str, Any]
Work = Callable[[list[bytes]], list[Result]]
BATCH = 16
_BATCH_BYTES = 256 * 2**20


class Predictor:
    """Classifies images with a run's `export.checkpoint`, an export, or a published model."""

    class_names: list[str]

    def __init__(self, path: PathLike) -> None:
        show_logs()
        self._model = open_model(path)
        self.class_names = [] if self._model.refusal else list(self._model.task.class_names)

    def predict(
        self, images: Any, top_k: int = 1, *, image_dir: PathLike | None = None
    ) -> list[Result]:
        """A dict for each image, in order: `path`, and the task's answer, such as `class_name`.

        `images` is a file, folder, pattern, archive, table or DataFrame, a file's bytes, a Pillow
        image, a uint8 array [H, W, C], or any iterable of those. An unreadable one has `error` in
        place of an answer. A table's row has its `id` too, and its paths may start at `image_dir`.
        """
        return list(self.stream(images, top_k, image_dir=image_dir))

    def stream(
        self, images: Any, top_k: int = 1, *, image_dir: PathLike | None = None
    ) -> Iterator[Result]:
        """As `predict`, but a batch at a time."""
        return self._each(images, image_dir, self._answering(top_k))

    def embed(self, images: Any, *, image_dir: PathLike | None = None) -> np.ndarray:
        """The images' features [N, width], in the order of `predict`. All must be readable."""
        results = list(self._each(images, image_dir, self._embedding()))
        for failed in (result for result in results if "error" in result):
            raise UserError(f"{failed['path'] or 'an image'}: {failed['error']}")
        return np.array([result["embedding"] for result in results], np.float32)

    def explain(
        self, images: Any, top_k: int = 1, *, image_dir: PathLike | None = None
    ) -> list[Result]:
        """As `predict`, with more in each dict.

        `heatmap` is an array from 0 to 1, of the photo's size, and `picture` a Pillow image of it.
        `nearest` has the `path`, `label` and `distance` of the nearest training images, if the
        model is a run, and `nearest_picture` then shows them.
        """
        return list(self._each(images, image_dir, self._explaining(top_k)))

    def _answering(self, top_k: int) -> Work:
        task = self._model.task
        if self._model.refusal:
            raise UserError(self._model.refusal)
        if top_k < 1:
            raise UserError(f"top_k: should be 1 or more, not {top_k}.")
        if top_k > 1 and not task.has_top_k:
            raise UserError(f"top_k: has no meaning for task: {task.name}. Remove it.")

        def work(files: list[bytes]) -> list[Result]:
            return list(answers_of(task, self._model.outputs(files), top_k))

        return work

    def _embedding(self) -> Work:
        features = self._model.features()
        return lambda files: [{"embedding": x} for x in features(files)]

    def _explaining(self, top_k: int) -> Work:
        answer, explainer = self._answering(top_k), self._explainer

        def work(files: list[bytes]) -> list[Result]:
            pairs = zip(answer(files), files, strict=True)
            return [
                said | explainer.heatmap(file) | explainer.nearest(file) for said, file in pairs
            ]

        return work

    @functools.cached_property
    def _explainer(self) -> Any:
        return explain.Explainer(self._model.served(), self._model.run)

    def _each(self, images: Any, image_dir: PathLike | None, work: Work) -> Iterator[Result]:
        options = self._model.pixels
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
            for item in (inputs.load(each, options) for each in itertools.islice(items, BATCH)):
                batch.append(item)
                if (size := size + len(item.data or b"")) > _BATCH_BYTES:
                    break
        return batch

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        coming = pool.submit(read)
        while batch := coming.result():
            coming = pool.submit(read)
            yield batch
