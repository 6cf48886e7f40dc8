"""One pass over the pixels: a small grey copy of each image, and whether it is a poor one."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from classifier.config.dataset import TrainDataset
from classifier.data import samples
from classifier.data.examples import Examples
from classifier.data.images.preprocessing import Preprocessing
from classifier.runtime.console import progress_bar

_MEASURED_SIDE, _KEPT_SIDE = 128, 64
_BATCH = 64


class Looks(NamedTuple):
    """Holds a row for each image."""

    copies: np.ndarray  # uint8 [N, side, side], squeezed
    sides: np.ndarray  # [N, 2]: the image's own height and width
    brightness: np.ndarray  # of its brightest parts, from 0 to 255
    contrast: np.ndarray
    sharpness: np.ndarray  # of its sharpest edges, for its contrast


def look_at(splits: Sequence[Examples], dataset: TrainDataset) -> Looks:
    facts = np.concatenate([examples.facts for examples in splits])
    sides = np.stack([facts["height"], facts["width"]], 1).astype(float)
    side = int(np.clip(np.median(sides.min(1)), 8, _MEASURED_SIDE))
    grey_square = Preprocessing((side, side, 1), (0,), (1,), bit_depth=dataset.bit_depth)
    kept = min(side, _KEPT_SIDE)
    copies, measures = np.empty((len(sides), kept, kept), np.uint8), np.empty((len(sides), 3))
    with progress_bar("Looking at the images", len(sides), "images", 0) as show:
        for index, grey in enumerate(
            x for examples in splits for x in _greys(examples, grey_square)
        ):
            copies[index] = copy = cv2.resize(grey, (kept, kept), interpolation=cv2.INTER_AREA)
            edges = np.abs(cv2.Laplacian(grey, cv2.CV_16S)).ravel()
            contrast = float(copy.max()) - float(copy.min())
            measures[index] = _top(copy.ravel(), 50), contrast, _top(edges, 200) / max(contrast, 1)
            if index % _BATCH == 0:
                show(index)
    return Looks(copies, sides, *measures.T)


def faults(looks: Looks) -> Iterator[tuple[int, str, float]]:
    """Each poor image, its fault, and a score up to 1. Most limits follow the median image."""
    shorter = looks.sides.min(1)
    shares = {
        "blank": looks.contrast / 6,
        "tiny": shorter / min(np.median(shorter) / 3, 100),
        "dark": looks.brightness / max(min(np.median(looks.brightness) / 4, 45), 1e-9),
        "blurred": looks.sharpness / max(np.median(looks.sharpness) / 4, 1e-9),
    }
    table, names = np.stack(list(shares.values()), 1), list(shares)
    for index in np.flatnonzero((table < 1).any(1)).tolist():
        first = int(np.argmax(table[index] < 1))
        yield index, names[first], 1 - float(table[index, first])


def _greys(examples: Examples, preprocessing: Preprocessing) -> Iterator[np.ndarray]:
    for batch in samples.resized_batches(examples, preprocessing, _BATCH):
        yield from batch[..., 0]


def _top(values: np.ndarray, one_in: int) -> float:
    """The value that one in so many exceed."""
    counts = np.bincount(values)[::-1].cumsum()
    return float(len(counts) - 1 - np.searchsorted(counts, len(values) / one_in))
