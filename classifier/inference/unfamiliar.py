"""Measures how far images are from the training data, for `decision.unfamiliar`."""

from typing import Any

import numpy as np

from classifier.data.examples import Examples
from classifier.data.labels import label_kind_of
from classifier.inference.neighbours import unit
from classifier.tasks import arrays

NEIGHBOUR = 5  # an image's distance is that to this nearest training image, counted from 1
MOST_IN_BANK = 1000
_MIN_BANK_BUDGET = 200_000  # values; a larger network's bank may have a twentieth of its weights
_ROWS_AT_ONCE = 4096
_RARE_FRACTION = 1 / 3  # A class with fewer images than this fraction of the commonest is rare.
_MIN_RARE_IMAGES = 10  # Fewer images say too little about their distances.


def distances_to(bank: np.ndarray, features: Any) -> Any:
    """Returns each image's cosine distance to its NEIGHBOUR-th nearest row of the unit `bank`.

    `features` is a NumPy array, or in an export's graph a tensor.
    """
    return 1 - arrays.nth_cosine(features, bank, min(NEIGHBOUR, len(bank)))


def distances_of_split(bank: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Returns `distances_to` for features that may be too many to copy at once."""
    starts = range(0, len(features), _ROWS_AT_ONCE)
    chunks = (np.asarray(features[start : start + _ROWS_AT_ONCE], np.float32) for start in starts)
    return np.concatenate([distances_to(bank, chunk) for chunk in chunks])


def out_of_fold_distances(
    train: Examples, features: np.ndarray, folds: np.ndarray, parameters: int
) -> np.ndarray:
    """Returns each training image's distance to a bank that is drawn from the other folds."""
    distances = np.zeros(len(train), np.float32)
    for fold in np.unique(folds):
        others = np.flatnonzero(folds != fold)
        chosen = balanced_sample(train.subset(others), bank_size(features.shape[1], parameters))
        bank = unit(np.asarray(features[others[chosen]], np.float32))
        distances[folds == fold] = distances_of_split(bank, features[folds == fold])
    return distances


def max_distance(distances: np.ndarray, labels: np.ndarray, refused_share: float) -> float:
    """Returns the lowest limit that refuses that share of all images, and of the rare classes'.

    A rare class has few neighbours in the bank, so its images are farther from the bank than most.
    """
    members = label_kind_of(labels).members(labels)
    largest = max(map(len, members), default=0)
    rare = [ids for ids in members if len(ids) < _RARE_FRACTION * largest]
    if rare:
        large_enough = [ids for ids in rare if len(ids) * refused_share >= 2]
        rare = [np.unique(np.concatenate(rare)), *large_enough]
    # With "lower", one stray image among a few cannot switch the guard off.
    limits = [
        np.quantile(distances[ids], 1 - refused_share, method="lower")
        for ids in rare
        if len(ids) >= _MIN_RARE_IMAGES
    ]
    return float(max([np.quantile(distances, 1 - refused_share), *limits])) + 1e-6


def bank_size(feature_width: int, parameters: int) -> int:
    """Returns how many training images the guard may keep without swelling the export."""
    budget = max(parameters // 20, _MIN_BANK_BUDGET)
    return int(np.clip(budget // feature_width, 4 * NEIGHBOUR, MOST_IN_BANK))


def balanced_sample(train: Examples, most: int) -> np.ndarray:
    """Returns the indices of at most `most` distinct images, taken from each class in turn."""
    order = np.unique(train.facts["digest"], return_index=True)[1]
    order = order[np.argsort(train.strata()[order], kind="stable")]
    strata = train.strata()[order]
    turns = np.arange(len(order)) - np.searchsorted(strata, strata)
    return np.sort(order[np.argsort(turns, kind="stable")[:most]])
