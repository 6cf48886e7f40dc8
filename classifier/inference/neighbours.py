"""The nearest images, by the cosine of their features."""

import numpy as np

_MOST_AT_FULL_WIDTH = 10_000
_NARROW = 128
_VALUES_AT_ONCE = 2**24


def unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)


def narrowed(features: np.ndarray) -> np.ndarray:
    """Of very many images, only the directions that hold most of their length."""
    if len(features) <= _MOST_AT_FULL_WIDTH or features.shape[1] <= _NARROW:
        return features
    sample = features[:: len(features) // _MOST_AT_FULL_WIDTH]
    return features @ np.linalg.eigh(sample.T @ sample)[1][:, -_NARROW:]


def nearest(
    known: np.ndarray, count: int, asked: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Their indices and cosine distances, the nearest first: to `asked`, or else to each other.

    For a few neighbours, a pass of `argmax` for each is several times as quick as a partition.
    """
    known = unit(known)
    rows = known if asked is None else unit(asked)
    count = min(count, len(known) - (asked is None))
    ids, distances = np.zeros((len(rows), count), int), np.zeros((len(rows), count), np.float32)
    for start in range(0, len(rows), step := max(_VALUES_AT_ONCE // len(known), 1)):
        nearness = rows[start : start + step] @ known.T
        own = np.arange(len(nearness))
        if asked is None:
            nearness[own, start + own] = -2
        for rank in range(count):
            ids[start + own, rank] = best = nearness.argmax(1)
            distances[start + own, rank], nearness[own, best] = 1 - nearness[own, best], -2
    return ids, distances
