"""Makes a small greyscale copy of each image, and finds blank, tiny, dark and blurred images."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from classifier.config.dataset import TrainDataset
from classifier.data import samples
from classifier.data.examples import Examples
from classifier.data.images.preprocessing import Preprocessing
from classifier.runtime.console import progress_bar

_MAX_MEASURED_SIDE = 128  # the size at which sharpness is measured
_MAX_THUMBNAIL_SIDE = 64
_BATCH_SIZE = 64


class Thumbnails(NamedTuple):
    """Holds a greyscale thumbnail and some measures of quality for each of N images."""

    pixels: np.ndarray  # uint8 [N, side, side], resized to a square whatever the aspect ratio
    original_sizes: np.ndarray  # [N, 2]: height and width
    brightness: np.ndarray  # the grey level of the brightest parts, from 0 to 255
    contrast: np.ndarray  # the range of grey levels
    sharpness: np.ndarray  # the strength of the sharpest edges, divided by the contrast


class QualityProblem(NamedTuple):
    """Says what is wrong with one poor image."""

    image: int
    name: str  # "blank", "tiny", "dark" or "blurred"
    severity: float  # from 0 to 1


def make_thumbnails(splits: Sequence[Examples], dataset: TrainDataset) -> Thumbnails:
    """Decodes every image of the splits once, in order, and shrinks and measures it."""
    facts = np.concatenate([examples.facts for examples in splits])
    sizes = np.stack([facts["height"], facts["width"]], 1).astype(float)
    measured_side = int(np.clip(np.median(sizes.min(1)), 8, _MAX_MEASURED_SIDE))
    grey_square = Preprocessing(
        (measured_side, measured_side, 1), (0,), (1,), bit_depth=dataset.bit_depth
    )
    side = min(measured_side, _MAX_THUMBNAIL_SIDE)
    pixels = np.empty((len(sizes), side, side), np.uint8)
    measures = np.empty((len(sizes), 3))
    with progress_bar("Looking at the images", len(sizes), "images", 0) as show:
        for index, grey in enumerate(_grey_images(splits, grey_square)):
            thumbnail = cv2.resize(grey, (side, side), interpolation=cv2.INTER_AREA)
            pixels[index] = thumbnail
            edges = np.abs(cv2.Laplacian(grey, cv2.CV_16S)).ravel()
            brightness = _upper_quantile(thumbnail.ravel(), one_in=50)
            contrast = float(thumbnail.max()) - float(thumbnail.min())
            sharpness = _upper_quantile(edges, one_in=200) / max(contrast, 1)
            measures[index] = brightness, contrast, sharpness
            if index % _BATCH_SIZE == 0:
                show(index)
    return Thumbnails(pixels, sizes, *measures.T)


def quality_problems(thumbnails: Thumbnails) -> Iterator[QualityProblem]:
    """Yields the first problem of each poor image. Most thresholds scale with the median image."""
    shorter_sides = thumbnails.original_sizes.min(1)
    brightness = thumbnails.brightness
    sharpness = thumbnails.sharpness
    # Each measure is divided by its threshold, so a ratio below 1 is a problem.
    ratios = {
        "blank": thumbnails.contrast / 6,
        "tiny": shorter_sides / min(np.median(shorter_sides) / 3, 100),
        "dark": brightness / max(min(np.median(brightness) / 4, 45), 1e-9),
        "blurred": sharpness / max(np.median(sharpness) / 4, 1e-9),
    }
    names = list(ratios)
    table = np.stack(list(ratios.values()), 1)
    for image in np.flatnonzero((table < 1).any(1)).tolist():
        first = int(np.argmax(table[image] < 1))
        yield QualityProblem(image, names[first], 1 - float(table[image, first]))


def _grey_images(splits: Sequence[Examples], preprocessing: Preprocessing) -> Iterator[np.ndarray]:
    for examples in splits:
        for batch in samples.resized_batches(examples, preprocessing, _BATCH_SIZE):
            yield from batch[..., 0]


def _upper_quantile(values: np.ndarray, one_in: int) -> float:
    """Returns the level that only one in `one_in` of the non-negative integer values exceeds."""
    counts = np.bincount(values)[::-1].cumsum()
    return float(len(counts) - 1 - np.searchsorted(counts, len(values) / one_in))
