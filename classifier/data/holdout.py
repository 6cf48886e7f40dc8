"""Which examples are held out for validation, where the data has no such split."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from classifier.data.examples import Examples, digest
from classifier.errors import UserError


class NothingToHoldOut(UserError):
    """The data has too few images or groups for a validation split."""


def held_out(examples: Examples, fraction: float) -> np.ndarray:
    """By a hash of each name or group, so that adding examples moves none across the split."""
    if not fraction:
        return np.zeros(len(examples), bool)
    hashes = _hashes(examples)
    if examples.groups is not None or examples.labels.ndim > 1:
        return _by_group(examples, hashes, fraction)
    held = hashes < fraction
    for members in _by_class(examples.labels, hashes):
        held[members[0]] = True  # every class is validated...
        held[members[-1]] = False  # ...unless that leaves it nothing to train on
    return held


def folds_of(examples: Examples, count: int) -> np.ndarray:
    """Each example's fold, from 0. Classes are spread evenly, and groups stay whole.

    scikit-learn's may change with its version, and a stored run's must not.
    """
    hashes, labels = _hashes(examples), examples.strata()
    _, group, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    if len(sizes) < count:
        what = "examples" if examples.groups is None else "groups"
        raise UserError(f"{examples.origin}: has {len(sizes)} {what}. Use no more folds than that.")
    folds = np.empty(len(examples), int)
    if examples.groups is None:
        folds[np.lexsort((hashes, labels))] = np.arange(len(examples)) % count
        return folds
    members = np.split(np.argsort(group, kind="stable"), np.cumsum(sizes)[:-1])
    totals, held = np.bincount(labels), np.zeros((count, labels.max() + 1))
    filled = np.zeros(count)
    for ids in sorted(members, key=len, reverse=True):  # each to where its classes are scarcest
        classes, counts = np.unique(labels[ids], return_counts=True)
        crowding = (held[:, classes] * counts / totals[classes] ** 2).sum(1)
        folds[ids] = fold = np.lexsort((filled, crowding))[0]
        held[fold, classes] += counts
        filled[fold] += len(ids)
    return folds


def with_linked(examples: Examples, sets: Sequence[Sequence[str]]) -> Examples:
    """With the images of each set of names in one group, together with any that they had."""
    if not sets:
        return examples
    places = {name: index for index, name in enumerate(examples.names)}
    keys, ids = np.unique(
        examples.names if examples.groups is None else examples.groups, return_inverse=True
    )
    found = ([ids[places[name]] for name in names if name in places] for names in sets)
    pairs = [pair for members in found for pair in itertools.pairwise(members)]
    return dataclasses.replace(examples, groups=keys[lowest_linked(len(keys), pairs)[ids]])


def lowest_linked(count: int, pairs: Sequence[tuple[int, int]]) -> np.ndarray:
    """For each number below `count`, the lowest that a chain of pairs leads to."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array(
        (np.ones(len(pairs)), np.reshape(pairs, (-1, 2)).astype(int).T), (count, count)
    )
    components = csgraph.connected_components(graph, directed=False)[1]
    return np.unique(components, return_index=True)[1][components]


def _hashes(examples: Examples) -> np.ndarray:
    keys = examples.names if examples.groups is None else examples.groups
    encoded = (key.encode(errors="surrogateescape") for key in keys)
    return np.fromiter(map(digest, encoded), np.uint64, len(examples)) / 2.0**64


def _by_group(examples: Examples, hashes: np.ndarray, fraction: float) -> np.ndarray:
    """As for classes, but a group or image that is in several sets moves for all of them."""
    values, group = np.unique(hashes, return_inverse=True)
    held, is_needed = values < fraction, np.zeros(len(values), bool)
    classes = [np.unique(group[members]) for members in examples.kind.members(examples.labels)]
    for groups in classes:
        is_needed[groups[-1] if held[groups].all() else groups[~held[groups]][-1]] = True
    held &= ~is_needed
    for groups in classes:
        if not held[groups].any():
            held[groups[~is_needed[groups]][:1]] = True
    if not held.any():
        what = "images" if examples.groups is None else "groups"
        raise NothingToHoldOut(
            f"{examples.origin}: none of its {len(values)} {what} can be held out and leave every "
            f"{examples.kind.noun} something to train on. Add {what}, or set "
            "validation_fraction: 0."
        )
    return held[group]


def _by_class(labels: np.ndarray, hashes: np.ndarray) -> list[np.ndarray]:
    """Each class's examples, in the order of their hashes."""
    order = np.lexsort((hashes, labels))
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
