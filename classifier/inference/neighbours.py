"""Finds the nearest images by the cosine distance between their features."""

import numpy as np

_MAX_IMAGES_AT_FULL_WIDTH = 10_000
_REDUCED_WIDTH = 128
_SIMILARITIES_AT_ONCE = 2**24
_EXCLUDED = -2  # lower than any cosine


def unit(rows: np.ndarray) -> np.ndarray:
    """Scales each row to length 1."""
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)


def narrowed(features: np.ndarray) -> np.ndarray:
    """Projects very many images' features onto their main directions, to make a search quicker."""
    if len(features) <= _MAX_IMAGES_AT_FULL_WIDTH or features.shape[1] <= _REDUCED_WIDTH:
        return features
    sample = features[:: len(features) // _MAX_IMAGES_AT_FULL_WIDTH]
    _, directions = np.linalg.eigh(sample.T @ sample)
    return features @ directions[:, -_REDUCED_WIDTH:]


def nearest(
    known: np.ndarray, count: int, queries: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices and cosine distances of each query's nearest `known` rows, nearest first.

    Without `queries`, each known row is a query, and is not its own neighbour. For a few
    neighbours, one pass of `argmax` for each is several times as quick as a partition.
    """
    known = unit(known)
    rows = known if queries is None else unit(queries)
    count = min(count, len(known) - 1 if queries is None else len(known))
    indices = np.zeros((len(rows), count), int)
    distances = np.zeros((len(rows), count), np.float32)
    chunk_size = max(_SIMILARITIES_AT_ONCE // len(known), 1)
    for start in range(0, len(rows), chunk_size):
        cosines = rows[start : start + chunk_size] @ known.T
        chunk = np.arange(len(cosines))
        if queries is None:
            cosines[chunk, start + chunk] = _EXCLUDED
        for rank in range(count):
            best = cosines.argmax(1)
            indices[start + chunk, rank] = best
            distances[start + chunk, rank] = 1 - cosines[chunk, best]
            cosines[chunk, best] = _EXCLUDED
    return indices, distances
