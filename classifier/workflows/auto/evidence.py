"""Makes the choices of `auto` that follow from the images alone."""

import math

import numpy as np

from classifier.data.examples import Examples

# Portrait and landscape photos at 4:3 differ by a factor of 1.78, which is within this limit.
_MAX_ASPECT_SPREAD = 2.0


def median_size(examples: Examples) -> tuple[float, float]:
    """Returns the median height and the median width of the images."""
    height, width = (float(np.median(examples.facts[side])) for side in ("height", "width"))
    return height, width


def have_varied_shapes(examples: Examples) -> bool:
    """Tells whether the aspect ratios differ so much that padding may beat stretching."""
    low, high = np.quantile(examples.facts["height"] / examples.facts["width"], (0.1, 0.9))
    return bool(high / low > _MAX_ASPECT_SPREAD)


def image_size(examples: Examples, side: int, side_multiple: int) -> list[int]:
    """Returns a height and a width with about `side` x `side` pixels.

    The size has the images' median aspect ratio if their ratios are similar, and is square
    otherwise.
    """
    aspects = examples.facts["height"] / examples.facts["width"]
    low, median, high = np.quantile(aspects, (0.1, 0.5, 0.9))
    stretch = math.sqrt(np.clip(median, 1 / 4, 4)) if high / low < 1.5 else 1
    factors = (stretch, 1 / stretch)
    return [max(round(side * factor / side_multiple), 1) * side_multiple for factor in factors]


def labels_depend_on_lighting(labels: np.ndarray, pixels: np.ndarray) -> bool:
    """Tells whether the class explains most variance in brightness, contrast or saturation."""
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    pixels = pixels[:, ::2, ::2].astype(np.float32)
    grey = pixels.mean(3)
    brightness = grey.mean((1, 2))
    contrast = grey.std((1, 2))
    saturation = np.ptp(pixels, axis=3).mean((1, 2))
    for values in (brightness, contrast, saturation):
        class_means = np.bincount(classes, values) / counts
        residuals = values - class_means[classes]
        if np.sum(residuals**2) < values.var() / 2 * (len(values) - len(counts)):
            return True
    return False
