"""Why a model has answered as it has: a heatmap, and the nearest training images."""

import functools
import logging
from typing import Any

import numpy as np
from PIL import Image

from classifier.data.examples import Examples
from classifier.data.images.decode import FULL_SIZE, decode_to_depth
from classifier.errors import UserError
from classifier.evaluation import neighbours, pictures, saved_data
from classifier.evaluation.decisions import balanced_sample
from classifier.evaluation.features import Features
from classifier.evaluation.heatmaps import Heatmaps, painted
from classifier.evaluation.rounding import recorded_precision
from classifier.models.network import pooled
from classifier.runs.directory import RunDirectory
from classifier.runtime.settings import exact_float32
from classifier.serving.served import ServedModel

log = logging.getLogger(__name__)
NEAREST = 5
_MOST_SEARCHED = 5000
_LARGEST_PICTURE = 1024


class Explainer:
    """Explains a model's answers. Only with its `run` does it know the training images."""

    def __init__(self, served: ServedModel, run: RunDirectory | None) -> None:
        if not Heatmaps.can_explain(served.network):
            raise UserError(
                f"model.name: {served.spec.config.model.name} has no feature map, and so no "
                "heatmaps. Use a convolutional network or a transformer."
            )
        self.served, self.run = served, run
        self.heatmaps = Heatmaps(served.network, served.task, served.preprocessing)

    def heatmap(self, file: bytes) -> dict[str, Any]:
        """`heatmap`, of the photo's size, and `picture`, which has it over a smaller copy."""
        heat, photo = self._heat(file), self._photo(file, FULL_SIZE)
        whole = self.heatmaps.over_photo(heat, photo.height, photo.width)
        return {"heatmap": whole, "picture": self._painted(heat, photo)}

    def picture(self, file: bytes) -> Image.Image:
        return self._painted(self._heat(file), self._photo(file, [_LARGEST_PICTURE // 2] * 2))

    @exact_float32()
    def _heat(self, file: bytes) -> np.ndarray:
        return self.heatmaps.of(self.served.preprocessing.from_bytes(file).numpy()[None])[0]

    def _photo(self, file: bytes, needed: list[int]) -> Image.Image:
        return Image.fromarray(
            decode_to_depth(file, needed, self.served.preprocessing.bit_depth).numpy()
        )

    def _painted(self, heat: np.ndarray, photo: Image.Image) -> Image.Image:
        photo.thumbnail((_LARGEST_PICTURE, _LARGEST_PICTURE))
        return painted(np.asarray(photo), self.heatmaps.over_photo(heat, photo.height, photo.width))

    @exact_float32()
    def nearest(self, file: bytes) -> dict[str, Any]:
        """`nearest`, and `nearest_picture`, which shows them."""
        if not self._known:
            return {"nearest": []}
        train, known = self._known
        (ids,), (distances,) = neighbours.nearest(
            known, NEAREST, self.served.serve_features([file]).numpy()
        )
        found = [
            {
                "path": train.path(at),
                "label": train.label_text(at),
                "distance": max(float(distance), 0),
            }
            for at, distance in zip(ids, distances, strict=True)
        ]
        photos = [
            pictures.photo_of(train, at, 128, self.served.preprocessing.bit_depth) for at in ids
        ]
        sheet = pictures.contact_sheet(photos, [str(each["label"]) for each in found], NEAREST)
        return {"nearest": found, "nearest_picture": sheet}

    @functools.cached_property
    def _known(self) -> tuple[Examples, np.ndarray] | None:
        spec = self.served.spec
        if not self.run:
            log.info("For the nearest training images too, name the run.")
            return None
        try:
            train = saved_data.own_data(self.run, spec, "train")
        except UserError as error:
            log.warning(f"the nearest training images are not shown: {error}")
            return None
        train = train.subset(balanced_sample(train, _MOST_SEARCHED))
        features = Features(spec, self.served.network, recorded_precision(spec))
        return train, np.asarray(pooled(features.of(train, "train")))
