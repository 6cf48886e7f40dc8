"""Explains a model's answer with a heatmap and the nearest training images."""

import functools
import logging
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from classifier.data import run_data
from classifier.data.examples import Examples
from classifier.data.images import resizer
from classifier.data.images.preprocessing import FULL_SIZE
from classifier.data.images.tf_preprocessing import in_tensorflow
from classifier.errors import UserError
from classifier.evaluation import pictures
from classifier.evaluation.heatmaps import Heatmaps, overlay_heatmap
from classifier.inference import neighbours
from classifier.inference.encoder import Encoder, pooled
from classifier.inference.model import Model
from classifier.inference.rounding import recorded_precision
from classifier.inference.unfamiliar import balanced_sample
from classifier.runtime.settings import exact_float32
from classifier.serving.batches import Result, answer_files

log = logging.getLogger(__name__)
_NUM_NEIGHBOURS = 5
_MAX_SEARCHED_IMAGES = 5000
_MAX_PICTURE_SIDE = 1024


class _SearchIndex(NamedTuple):
    """Holds a sample of the training examples, and their features."""

    examples: Examples
    features: np.ndarray


class Explainer:
    """Explains a model's answers. Only a run, not an export, has nearest training images."""

    def __init__(self, model: Model) -> None:
        network = model.network.keras()
        if not Heatmaps.can_explain(network):
            raise UserError(
                f"model.name: {model.spec.config.model.name} has no feature map, so heatmaps "
                "cannot be computed. Use a convolutional network or a transformer. In your own "
                "model, pool the map with a layer of the outermost model."
            )
        self.model = model
        self.preprocessing = in_tensorflow(model.preprocessing)
        self.heatmaps = Heatmaps(network, model.task, self.preprocessing)

    def explain_files(self, top_k: int, files: list[bytes]) -> list[Result]:
        """Returns each encoded image's answer, with its heatmap and its nearest training images."""
        pairs = zip(answer_files(self.model, top_k, files), files, strict=True)
        return [answer | self.heatmap(file) | self.nearest(file) for answer, file in pairs]

    def heatmap(self, file: bytes) -> dict[str, Any]:
        """Returns a dict with an encoded image's `heatmap` and `picture`.

        `heatmap` is an array of the photo's size. `picture` is the heatmap over a shrunk photo.
        """
        coarse = self._coarse_heatmap(file)
        photo = self._decode(file, max(FULL_SIZE))
        full_size = self.heatmaps.align_to_photo(coarse, photo.height, photo.width)
        return {"heatmap": full_size, "picture": self._overlay(coarse, photo)}

    def picture(self, file: bytes) -> Image.Image:
        """Returns only the heatmap over a shrunk photo, which avoids decoding it at full size."""
        return self._overlay(self._coarse_heatmap(file), self._decode(file, _MAX_PICTURE_SIDE // 2))

    @exact_float32()
    def _coarse_heatmap(self, file: bytes) -> np.ndarray:
        return self.heatmaps.compute(self.preprocessing.from_bytes(file).numpy()[None])[0]

    def _decode(self, file: bytes, needed_side: int) -> Image.Image:
        return Image.fromarray(resizer.decode(file, needed_side, self.preprocessing.bit_depth))

    def _overlay(self, coarse_heatmap: np.ndarray, photo: Image.Image) -> Image.Image:
        """Shrinks the photo in place, and returns a copy with the heatmap blended over it."""
        photo.thumbnail((_MAX_PICTURE_SIDE, _MAX_PICTURE_SIDE))
        heatmap = self.heatmaps.align_to_photo(coarse_heatmap, photo.height, photo.width)
        return overlay_heatmap(np.asarray(photo), heatmap)

    @exact_float32()
    def nearest(self, file: bytes) -> dict[str, Any]:
        """Finds the training images whose features are nearest to those of an encoded image.

        The result lists them under `nearest`, and shows them in `nearest_picture`. If the training
        data is not available, the list is empty and there is no picture.
        """
        if not self._search_index:
            return {"nearest": []}
        train, features = self._search_index
        query = self.model.embed([file])
        (indices,), (distances,) = neighbours.nearest(features, _NUM_NEIGHBOURS, query)
        matches = [
            {
                "path": train.path(index),
                "label": train.label_text(index),
                "distance": max(float(distance), 0),
            }
            for index, distance in zip(indices, distances, strict=True)
        ]
        bit_depth = self.preprocessing.bit_depth
        photos = [pictures.photo_of(train, index, 128, bit_depth) for index in indices]
        captions = [str(match["label"]) for match in matches]
        sheet = pictures.contact_sheet(photos, captions, _NUM_NEIGHBOURS)
        return {"nearest": matches, "nearest_picture": sheet}

    @functools.cached_property
    def _search_index(self) -> _SearchIndex | None:
        """Encodes a class-balanced sample of the training data, if that data is available."""
        spec = self.model.spec
        run = self.model.source.run
        if not run:
            log.info("To see the nearest training images too, give the run's folder as the model.")
            return None
        try:
            train = run_data.read_run_split(run, spec, "train")
        except UserError as error:
            log.warning(f"the nearest training images are not shown: {error}")
            return None
        train = train.subset(balanced_sample(train, _MAX_SEARCHED_IMAGES))
        encoder = Encoder(self.model.network, recorded_precision(spec))
        return _SearchIndex(train, pooled(encoder.encode(train, "train")))
