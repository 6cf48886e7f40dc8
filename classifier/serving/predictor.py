"""Implements `classifier.Predictor`, which classifies, embeds and explains images."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from classifier.data.class_names import parse_classes
from classifier.errors import UserError, argument
from classifier.evaluation.evaluate import evaluate_model
from classifier.inference.opening import open_model, run_around
from classifier.runtime.console import show_logs
from classifier.runtime.files import absolute, files_at
from classifier.runtime.startup import LazyModule
from classifier.serving import batches, inputs
from classifier.serving.batches import BatchFunction, Result

if TYPE_CHECKING:
    from classifier.serving.explain import Explainer

log = logging.getLogger(__name__)
explain = LazyModule("classifier.serving.explain")
exporting = LazyModule("classifier.serving.export")
PathLike = str | os.PathLike[str]


class Predictor:
    """Classifies images with a run's `export.checkpoint`, an export, or a published model.

    A `Predictor` can be pickled. The pickle holds the weights, so it works on another machine.
    """

    class_names: list[str]
    path: str  # the run or the export, as an absolute path; or the name of a published model
    summary: dict[str, Any]  # a run's `summary.json`, or the scores that an export has recorded

    def __init__(self, path: PathLike, *, classes: Iterable[str] | None = None) -> None:
        """Opens the model at `path`.

        If `classes` is given, the model has to be an image-text model such as SigLIP. It then
        answers with one of those names, without any training.
        """
        show_logs()
        self.model = open_model(path, classes=None if classes is None else parse_classes(classes))
        self.class_names = [] if self.model.no_classes_reason else list(self.model.task.class_names)
        name = os.path.expanduser(path)
        self.path = absolute(name) if files_at(name).exists(name) else name
        source = self.model.source
        self.summary = source.run.summary() if source.run else dict(source.about.get("metrics", {}))
        for warning in self.model.warnings:
            log.warning(warning)

    def __fspath__(self) -> str:
        """Lets a `Predictor` stand for its model wherever a path is taken, as in `compare`."""
        return self.path

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "explainer"}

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
        answer = functools.partial(batches.answer_files, self.model, top_k)
        return self._map_batches(images, image_dir, answer)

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
        embed = functools.partial(batches.embed_files, self.model)
        return self._map_batches(images, image_dir, embed)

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
        explain_files = functools.partial(self.explainer.explain_files, top_k)
        return self._map_batches(images, image_dir, explain_files)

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

    def evaluate(
        self, data: Any = None, *, image_dir: PathLike | None = None, overrides: Iterable[str] = ()
    ) -> dict[str, Any]:
        """Returns the scores of `classifier.evaluate`, on `data` or on the run's validation data.

        `data` is a labelled folder, archive or table, a DataFrame, or a pair of arrays.
        """
        data_dir, given = (data, None) if isinstance(data, str | os.PathLike) else (None, data)
        return evaluate_model(self.model, self.path, data_dir, image_dir, given, overrides)

    def export(
        self,
        destination: PathLike | None = None,
        *,
        format: str = "saved_model",
        precision: str = "float32",
    ) -> str:
        """Exports this model as `classifier.export` does, and returns the export's path."""
        run, source = run_around(self.model), self.model.source
        checkpoint = source.path if source.run else f"step-{source.step or 0:08d}"
        if not run:
            raise UserError(f"{self.path}: is not a finished run, so it cannot be exported.")
        if run.checkpoints.digest(source.step or 0) != source.about.get(
            "checkpoint", source.digest
        ):
            raise UserError(f"{self.path}: no longer has this model's checkpoint. Open it again.")
        path: str = exporting.export(
            run.path, checkpoint, destination, format=format, precision=precision
        )
        return path

    def _map_batches(
        self, images: Any, image_dir: PathLike | None, process: BatchFunction
    ) -> Iterator[Result]:
        options = self.model.preprocessing.pixel_options
        items = inputs.expand(images, os.path.expanduser(image_dir) if image_dir else None, options)
        return (result for _, result in batches.results(items, process, options))
