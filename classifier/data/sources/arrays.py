"""Turns arrays of images and labels into `Examples`, for Python, `.npz` and pixel tables."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from classifier.data.account import MARKED_UNLABELLED
from classifier.data.examples import Examples
from classifier.data.sources.context import ReadContext
from classifier.data.sources.labels import READERS
from classifier.data.sources.labels.classes import with_labels
from classifier.data.sources.layouts import unlabelled
from classifier.errors import UserError


class Unlabelled(UserError):
    """Signals a split without labels, such as a competition's test data."""


def examples_of(
    origin: str, images: Any, labels: Any, names: Sequence[str] | None, context: ReadContext
) -> Examples:
    """Builds examples from arrays. `names` names the label columns, if there are several."""
    pixels = _pixels(images, origin)
    rows = labels if isinstance(labels, list | tuple) else np.asarray(labels)
    count = len(rows) if np.iterable(rows) else 0
    if count != len(pixels):
        raise UserError(
            f"{origin}: has {len(pixels):,} images, and {count:,} labels. Give each image one "
            "label."
        )
    examples = Examples.from_pixels(origin, pixels, np.zeros(len(pixels), int))
    return with_labels(examples, READERS[context.labels].of_rows(origin, rows, names, context))


def of_file(origin: str, images: Any, labels: Any, context: ReadContext) -> Examples:
    """Builds examples from a file's arrays, and leaves out images marked unlabelled, as by -1.

    If `labels` is None, the images can only be used as unlabelled data.
    """
    if context.is_unlabelled:
        return Examples.from_pixels(origin, _pixels(images, origin), np.zeros(len(images), int))
    if labels is None:
        raise Unlabelled(f"{origin}: has no labels. Name data that has some.")
    examples = examples_of(origin, images, labels, None, context)
    if examples.labels.ndim > 1:
        return examples
    marks = unlabelled.among(examples.class_names, context, are_codes=True)
    kept = [None if name in marks else name for name in examples.class_names]
    if not any(kept):
        raise Unlabelled(f"{origin}: has no labels but {min(marks)}. Name data that has some.")
    class_names, ids, is_kept = examples.kind.relabelled(examples.labels, kept)
    context.account.leave_out(
        map(examples.path, np.flatnonzero(~is_kept).tolist()), MARKED_UNLABELLED
    )
    return (
        examples if None not in kept else with_labels(examples, (class_names, ids)).subset(is_kept)
    )


def _pixels(images: Any, origin: str) -> np.ndarray:
    """Validates the images, and returns them as uint8 [N, H, W, 1 or 3]."""
    try:
        pixels = np.asarray(images)
    except ValueError:
        raise UserError(
            f"{origin}: the images differ in size. Resize them, or give their paths."
        ) from None
    shaped = pixels[..., None] if pixels.ndim == 3 else pixels
    if shaped.ndim != 4 or shaped.shape[3] not in (1, 3) or not shaped.size:
        raise UserError(
            f"{origin}: the images should be [N, H, W], or [N, H, W, C] with 1 or 3 channels, "
            f"not {list(pixels.shape)}."
        )
    if pixels.dtype != np.uint8 and not (
        pixels.dtype.kind in "iu" and 0 <= pixels.min() <= pixels.max() <= 255
    ):
        raise UserError(
            f"{origin}: the images should be uint8, not {pixels.dtype}. For values from 0 to 1, "
            "use (images * 255).round().astype('uint8')."
        )
    return np.ascontiguousarray(shaped, np.uint8)
