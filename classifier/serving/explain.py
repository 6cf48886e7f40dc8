"""Why a model has answered as it has: a heatmap, and the nearest training images."""

import functools
import logging
from typing import Any

import numpy as np
from PIL import Image

from classifier.data import run_data
from classifier.data.examples import Examples
from classifier.data.images import resizer
from classifier.data.images.preprocessing import FULL_SIZE
from classifier.data.images.tf_preprocessing import in_tensorflow
from classifier.errors import UserError
from classifier.evaluation import pictures
from classifier.evaluation.heatmaps import Heatmaps, painted
from classifier.inference import neighbours
from classifier.inference.decisions import balanced_sample
from classifier.inference.encoder import Encoder, pooled
from classifier.inference.model import Model
from classifier.inference.rounding import recorded_precision
from classifier.runtime.settings import exact_float32

log = logging.getLogger(__name__)
NEAREST = 5
_MOST_SEARCHED = 5000
_LARGEST_PICTURE = 1024


class Explainer:
    """Explains a model's answers. It knows the training images only if the model is a run."""

    def __init__(self, model: Model) -> None:
        network = model.network.keras()
        if not Heatmaps.can_explain(network):
            raise UserError(
                f"model.name: {model.spec.config.model.name} has no feature map, and so no "
                "heatmaps. Use a convolutional network or a transformer."
            )
        self.model, self.preprocessing = model, in_tensorflow(model.preprocessing)
        self.heatmaps = Heatmaps(network, model.task, self.preprocessing)

    def heatmap(self, file: bytes) -> dict[str, Any]:
        """`heatmap`, of the photo's size, and `picture`, which has it over a smaller copy."""
        heat, photo = self._heat(file), self._photo(file, max(FULL_SIZE))
        whole = self.heatmaps.over_photo(heat, photo.height, photo.width)
        return {"heatmap": whole, "picture": self._painted(heat, photo)}

    def picture(self, file: bytes) -> Image.Image:
        return self._painted(self._heat(file), self._photo(file, _LARGEST_PICTURE // 2))

    @exact_float32()
    def _heat(self, file: bytes) -> np.ndarray:
        return self.heatmaps.of(self.preprocessing.from_bytes(file).numpy()[None])[0]

    def _photo(self, file: bytes, needed_side: int) -> Image.Image:
        return Image.fromarray(resizer.decode(file, needed_side, self.preprocessing.bit_depth))

    def _painted(self, heat: np.ndarray, photo: Image.Image) -> Image.Image:
        photo.thumbnail((_LARGEST_PICTURE, _LARGEST_PICTURE))
        return painted(np.asarray(photo), self.heatmaps.over_photo(heat, photo.height, photo.width))

    @exact_float32()
    def nearest(self, file: bytes) -> dict[str, Any]:
        """`nearest`, and `nearest_picture`, which shows them."""
        if not self._known:
            return {"nearest": []}
        train, known = self._known
        (ids,), (distances,) = neighbours.nearest(known, NEAREST, self.model.embed([file]))
        found = [
            {
                "path": train.path(at),
                "label": train.label_text(at),
                "distance": max(float(distance), 0),
            }
            for at, distance in zip(ids, distances, strict=True)
        ]
        photos = [pictures.photo_of(train, at, 128, self.preprocessing.bit_depth) for at in ids]
        sheet = pictures.contact_sheet(photos, [str(each["label"]) for each in found], NEAREST)
        return {"nearest": found, "nearest_picture": sheet}

    @functools.cached_property
    def _known(self) -> tuple[Examples, np.ndarray] | None:
        spec, run = self.model.spec, self.model.source.run
        if not run:
            log.info("For the nearest training images too, name the run.")
            return None
        try:
            train = run_data.own_data(run, spec, "train")
        except UserError as error:
            log.warning(f"the nearest training images are not shown: {error}")
            return None
        train = train.subset(balanced_sample(train, _MOST_SEARCHED))
        encoder = Encoder(self.model.network, recorded_precision(spec))
        return train, pooled(encoder.encode(train, "train"))
