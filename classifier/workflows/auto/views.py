"""Makes altered views of held-out images, on which `auto` checks its candidates."""

import dataclasses
from typing import NamedTuple

import cv2
import numpy as np

from classifier.data import samples
from classifier.data.examples import Examples
from classifier.data.images.preprocessing import Preprocessing

_MIN_CROPPED_AREA = 0.7
_MAX_DEGREES = 10
_MAX_COLOR_CHANGE = 0.3


class SafeAugmentations(NamedTuple):
    """Says which augmentations leave an image's label unchanged."""

    reframing: bool = False
    color_jitter: bool = False
    flips: bool = False


def checked_images(held_out: Examples, count: int) -> Examples:
    """Picks the images to alter by their content, so that all candidates get the same ones."""
    return held_out.subset(np.argsort(held_out.facts["digest"], kind="stable")[:count])


def resized_pixels(examples: Examples, preprocessing: Preprocessing) -> np.ndarray:
    batches = samples.resized_batches(examples, preprocessing, batch_size=8)
    return np.concatenate(list(batches)).astype(np.uint8)


def with_pixels(examples: Examples, pixels: np.ndarray) -> Examples:
    """Returns the examples with other images, and with those images' digests."""
    facts = Examples.from_pixels("", pixels, np.zeros(len(pixels))).facts
    return dataclasses.replace(examples, facts=facts, images=pixels, shards=None)


def augmented(
    examples: Examples, preprocessing: Preprocessing, safe: SafeAugmentations
) -> Examples:
    """Returns one altered view of each image. At any size, an image is altered in the same way."""
    images = zip(resized_pixels(examples, preprocessing), examples.facts["digest"], strict=True)
    views = []
    for image, digest in images:
        random = np.random.RandomState(int(digest) % 2**32)
        framing, colour = random.uniform(-1, 1, 4), random.uniform(-1, 1, 3)
        image = _reframed(image, *framing) if safe.reframing else image
        views.append(_recoloured(image, *colour) if safe.color_jitter else image)
    return with_pixels(examples, np.stack(views))


def _reframed(image: np.ndarray, zoom: float, turn: float, right: float, down: float) -> np.ndarray:
    """Crops and rotates an image. Each of the four amounts is from -1 to 1."""
    height, width, _ = image.shape
    scale = np.interp(zoom, (-1, 1), (_MIN_CROPPED_AREA, 1)) ** -0.5
    warp = cv2.getRotationMatrix2D((width / 2, height / 2), _MAX_DEGREES * turn, scale)
    warp[:, 2] += (scale - 1) / 2 * np.array([right * width, down * height])
    warped = cv2.warpAffine(image, warp, (width, height), borderMode=cv2.BORDER_REFLECT)
    return warped.reshape(image.shape)


def _recoloured(
    image: np.ndarray, brightness: float, contrast: float, saturation: float
) -> np.ndarray:
    """Changes an image's colours. Each of the three amounts is from -1 to 1."""
    values = image * np.float32(1 + _MAX_COLOR_CHANGE * brightness)
    values += (values - values.mean()) * (_MAX_COLOR_CHANGE * contrast)
    values += (values - values.mean(2, keepdims=True)) * (_MAX_COLOR_CHANGE * saturation)
    return np.rint(values).clip(0, 255).astype(np.uint8)
