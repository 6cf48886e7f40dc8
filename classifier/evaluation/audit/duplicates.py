"""Finds copies of the same photo. Features suggest candidate pairs, and pixels confirm them.

Features cannot decide alone, since another photo of the same subject is as near as a cropped copy.
But fine detail matches only between copies, once they are aligned by a shift, a scale and perhaps
a horizontal flip.
"""

import concurrent.futures
from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from classifier.evaluation.audit.thumbnails import Thumbnails
from classifier.runtime.hardware import usable_cpus

COMPARED_NEIGHBOURS = 3  # Each image is compared with this many of its nearest neighbours.
_SCALES = 1.09 ** np.arange(-5, 1)  # the sizes of a crop that are tried, relative to the whole
_MIN_COARSE_CORRELATION = 0.7  # for a pair to be worth aligning precisely
_MIN_DETAIL_CORRELATION = 0.92  # for a pair to count as duplicates
# Small images have little detail beyond their outline, so they have to match more closely.
_MIN_DETAIL_CORRELATION_IF_SMALL = 0.985
_MIN_OVERLAP = 0.45
_ECC_STOP_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 12, 1e-4)


class DuplicatePair(NamedTuple):
    """Holds the indices of two images that show the same photo."""

    earlier: int
    later: int
    similarity: float  # at most 1


class _Alignment(NamedTuple):
    """Says where one thumbnail, taken as a crop, fits best inside another thumbnail."""

    whole: np.ndarray
    crop: np.ndarray
    correlation: float
    warp: np.ndarray  # the affine map [2, 3] from the crop's pixels to the whole image's


def exact_duplicates(digests: np.ndarray) -> tuple[np.ndarray, list[DuplicatePair]]:
    """Returns the index of each digest's first image, and a pair for each later exact copy."""
    _, first_indices, inverse = np.unique(digests, return_index=True, return_inverse=True)
    pairs = [
        DuplicatePair(int(first), image, 1.0)
        for image, first in enumerate(first_indices[inverse])
        if first != image
    ]
    return np.sort(first_indices), pairs


def confirm_pairs(thumbnails: Thumbnails, candidates: np.ndarray) -> Iterator[DuplicatePair]:
    """Compares the candidate pairs of indices [N, 2], and yields those that show the same photo."""
    pixels = thumbnails.pixels
    is_small = pixels.shape[1] < 48
    threshold = _MIN_DETAIL_CORRELATION_IF_SMALL if is_small else _MIN_DETAIL_CORRELATION
    aspects = thumbnails.original_sizes[:, 0] / thumbnails.original_sizes[:, 1]

    def compare(chunk: np.ndarray) -> list[DuplicatePair]:
        return [
            DuplicatePair(a, b, _similarity(pixels[a], pixels[b], aspects[b] / aspects[a]))
            for a, b in chunk.tolist()
        ]

    chunks = np.array_split(candidates, 1 + len(candidates) // 256)
    with concurrent.futures.ThreadPoolExecutor(usable_cpus()) as pool:
        for pairs in pool.map(compare, chunks):
            yield from (pair for pair in pairs if pair.similarity >= threshold)


def _similarity(first: np.ndarray, second: np.ndarray, stretch: float) -> float:
    """Returns the correlation of two thumbnails' fine detail after alignment, or 0 if that fails.

    `stretch` is the second image's height-to-width ratio divided by the first image's.
    """
    first, second = first.astype(np.float32), second.astype(np.float32)
    if min(first.std(), second.std()) < 1:
        return 0
    best = 0.0
    for oriented in (second, second[:, ::-1].copy()):
        alignment = max(  # Either image may be the crop.
            _align_coarsely(first, oriented, stretch),
            _align_coarsely(oriented, first, 1 / stretch),
            key=lambda alignment: alignment.correlation,
        )
        if alignment.correlation >= _MIN_COARSE_CORRELATION:
            best = max(best, _detail_correlation(alignment))
    return best


def _align_coarsely(whole: np.ndarray, crop: np.ndarray, stretch: float) -> _Alignment:
    """Finds the position and scale at which the centre of `crop` best matches a part of `whole`."""
    side = len(whole)
    coarse_side = min(side, 24)
    coarse = cv2.resize(whole, (coarse_side, coarse_side), interpolation=cv2.INTER_AREA)
    zoom = side / coarse_side
    margin = side // 8
    centre = crop[margin:-margin, margin:-margin]
    scales = [(1.0, 1.0), *((scale / stretch**0.5, scale * stretch**0.5) for scale in _SCALES)]
    sizes = {(round(x * len(centre) / zoom), round(y * len(centre) / zoom)) for x, y in scales}
    best = _Alignment(whole, crop, -1.0, np.eye(2, 3, dtype=np.float32))
    for width, height in sorted(sizes):
        if max(width, height) > coarse_side or min(width, height) < coarse_side / 3:
            continue
        template = cv2.resize(centre, (width, height), interpolation=cv2.INTER_AREA)
        matches = cv2.matchTemplate(coarse, template, cv2.TM_CCOEFF_NORMED)
        _, correlation, _, (left, top) = cv2.minMaxLoc(matches)
        if correlation > best.correlation:
            scale_x = width * zoom / len(centre)
            scale_y = height * zoom / len(centre)
            shift_x = left * zoom - scale_x * (margin - 0.5) - 0.5
            shift_y = top * zoom - scale_y * (margin - 0.5) - 0.5
            warp = np.array([[scale_x, 0, shift_x], [0, scale_y, shift_y]], np.float32)
            best = _Alignment(whole, crop, correlation, warp)
    return best


def _detail_correlation(alignment: _Alignment) -> float:
    """Refines a coarse alignment, and correlates the images' fine detail where they overlap."""
    whole, crop, _, warp = alignment
    try:
        warp = cv2.findTransformECC(crop, whole, warp, cv2.MOTION_AFFINE, _ECC_STOP_CRITERIA)[1]
    except cv2.error:  # The alignment did not converge.
        return 0
    warp[0, 1] = warp[1, 0] = 0  # Rotation is ruled out: a camera that turned took another photo.
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    warped = cv2.warpAffine(whole, warp, crop.shape, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    # Only the columns and rows that are inside the borders of both images are compared.
    in_crop = np.arange(len(crop))
    in_whole = warp.diagonal()[:, None] * in_crop + warp[:, 2:]
    is_inside_crop = (in_crop > 0) & (in_crop < len(crop) - 1)
    columns, rows = (in_whole >= 1) & (in_whole <= len(whole) - 2) & is_inside_crop
    if columns.mean() * rows.mean() * max(warp[0, 0] * warp[1, 1], 1) < _MIN_OVERLAP:
        return 0
    a, b = (_fine_detail(image[rows][:, columns]).ravel() for image in (warped, crop))
    return float(a @ b / max(np.linalg.norm(a) * np.linalg.norm(b), 1e-9))


def _fine_detail(image: np.ndarray) -> np.ndarray:
    """Band-pass filters an image, and compresses strong edges so that they do not dominate."""
    band = cv2.GaussianBlur(image, (0, 0), 0.8) - cv2.GaussianBlur(image, (0, 0), 1.8)
    return np.tanh(band / (np.abs(band).mean() + 0.1))
