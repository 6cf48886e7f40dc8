"""Chooses validation examples and cross-validation folds for data that has no such split."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from classifier.data.examples import Examples, digest
from classifier.errors import UserError


class NothingToHoldOut(UserError):
    """Signals that the data has too few images or groups for a validation split."""


def held_out(examples: Examples, fraction: float) -> np.ndarray:
    """Returns a mask of the examples to hold out for validation, about `fraction` of them.

    A hash of each example's name or group decides, so that adding examples moves none of the others
    across the split.
    """
    if not fraction:
        return np.zeros(len(examples), bool)
    hashes = _unit_hashes(examples)
    if examples.groups is not None or examples.labels.ndim > 1:
        return _held_out_by_group(examples, hashes, fraction)
    is_held_out = hashes < fraction
    for members in _class_members(examples.labels, hashes):
        # Every class gets a validation example, unless that leaves it nothing to train on.
        is_held_out[members[0]] = True
        is_held_out[members[-1]] = False
    return is_held_out


def folds_of(examples: Examples, count: int) -> np.ndarray:
    """Assigns each example to one of `count` stratified folds, and keeps each group whole.

    Folds are numbered from 0. scikit-learn is not used, because its folds may change with its
    version, and a stored run's folds must not.
    """
    hashes = _unit_hashes(examples)
    labels = examples.strata()
    # The labels that can be scored get strata of their own, so that every fold has its share.
    labels = labels + (int(labels.max()) + 1) * examples.is_model_labelled
    _, group_ids, group_sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    if len(group_sizes) < count:
        noun = "examples" if examples.groups is None else "groups"
        raise UserError(
            f"{examples.origin}: has {len(group_sizes)} {noun}. Use no more folds than that."
        )
    folds = np.empty(len(examples), int)
    if examples.groups is None:
        folds[np.lexsort((hashes, labels))] = np.arange(len(examples)) % count
        return folds
    members = np.split(np.argsort(group_ids, kind="stable"), np.cumsum(group_sizes)[:-1])
    class_totals = np.bincount(labels)
    class_counts = np.zeros((count, labels.max() + 1))
    fold_sizes = np.zeros(count)
    # Each group, largest first, goes to the fold in which its classes are scarcest.
    for ids in sorted(members, key=len, reverse=True):
        classes, counts = np.unique(labels[ids], return_counts=True)
        crowding = (class_counts[:, classes] * counts / class_totals[classes] ** 2).sum(1)
        folds[ids] = fold = np.lexsort((fold_sizes, crowding))[0]
        class_counts[fold, classes] += counts
        fold_sizes[fold] += len(ids)
    return folds


def linked(
    examples: Examples, duplicates: Sequence[Sequence[str]] | None, split_by: str
) -> Examples:
    """Returns the examples with the groups by which they are held out or put into folds.

    With `split_by: content`, a group is named after the lowest digest of its images, and identical
    files share a group.
    """
    merged = with_merged_groups(examples, duplicates or ())
    if split_by == "path":
        return merged
    digests, image_ids = np.unique(examples.facts["digest"], return_inverse=True)
    if merged.groups is not None:
        _, firsts, group_ids = np.unique(merged.groups, return_index=True, return_inverse=True)
        pairs = np.stack([image_ids, image_ids[firsts[group_ids]]], 1)
        image_ids = lowest_in_component(len(digests), pairs)[image_ids]
    return dataclasses.replace(examples, groups=digests[image_ids].astype(str).astype(object))


def with_whole_groups(examples: Examples, chosen: np.ndarray) -> np.ndarray:
    """Extends a mask to every example that shares a group with a chosen one."""
    if examples.groups is None:
        return chosen
    groups = set(examples.groups[chosen])
    return np.array([group in groups for group in examples.groups], bool)


def count_groups(examples: Examples) -> int:
    """Counts the groups. Without groups, each example counts as one."""
    return len(examples) if examples.groups is None else len(set(examples.groups))


def sample_by_content(examples: Examples, count: int) -> np.ndarray:
    """Returns the sorted indices of a stratified sample, which is part of any larger such sample.

    Every class, in every environment, gives its first two images before any gives a third. After
    that, the labels of people come before those of a model.
    """
    digests, strata = examples.facts["digest"], examples.strata()
    if examples.environments is not None:
        strata = strata.astype(int) * len(examples.environment_names) + examples.environments
    is_model_labelled = examples.is_model_labelled
    order = np.lexsort((digests, is_model_labelled, strata))
    strata = strata[order]
    ranks = np.arange(len(order)) - np.searchsorted(strata, strata)
    later_turns = ranks / np.bincount(strata)[strata] + is_model_labelled[order]
    turns = np.where(ranks < 2, ranks - 2, later_turns)
    return np.sort(order[np.lexsort((digests[order], turns))[:count]])


def with_merged_groups(examples: Examples, sets: Sequence[Sequence[str]]) -> Examples:
    """Returns the examples with the images of each set of names merged into one group.

    If an image is in a group already, that whole group is merged too.
    """
    if not sets:
        return examples
    indices = {name: index for index, name in enumerate(examples.names)}
    group_names, group_ids = np.unique(
        examples.names if examples.groups is None else examples.groups, return_inverse=True
    )
    pairs = list[tuple[int, int]]()
    for names in sets:
        linked_groups = [group_ids[indices[name]] for name in names if name in indices]
        pairs.extend(itertools.pairwise(linked_groups))
    return dataclasses.replace(
        examples, groups=group_names[lowest_in_component(len(group_names), pairs)[group_ids]]
    )


def lowest_in_component(count: int, pairs: Sequence[tuple[int, int]] | np.ndarray) -> np.ndarray:
    """Returns the lowest node in the connected component of each of a graph's `count` nodes.

    `pairs` are the graph's undirected edges.
    """
    from scipy.sparse import coo_array, csgraph

    graph = coo_array(
        (np.ones(len(pairs)), np.reshape(pairs, (-1, 2)).astype(int).T), (count, count)
    )
    components = csgraph.connected_components(graph, directed=False)[1]
    return np.unique(components, return_index=True)[1][components]


def _unit_hashes(examples: Examples) -> np.ndarray:
    """Hashes each example's group, or else its name, to a number from 0 to 1."""
    keys = examples.names if examples.groups is None else examples.groups
    encoded = (key.encode(errors="surrogateescape") for key in keys)
    return np.fromiter(map(digest, encoded), np.uint64, len(examples)) / 2.0**64


def _held_out_by_group(examples: Examples, hashes: np.ndarray, fraction: float) -> np.ndarray:
    """Returns a mask of held-out examples that keeps each group on one side of the split.

    Each class or tag keeps a group to train on and, where possible, gets one for validation. An
    example without a group counts as its own group.
    """
    group_hashes, group_ids = np.unique(hashes, return_inverse=True)
    is_held_out = group_hashes < fraction
    must_train = np.zeros(len(group_hashes), bool)
    groups_by_class = [
        np.unique(group_ids[members]) for members in examples.kind.members(examples.labels)
    ]
    for groups in groups_by_class:
        candidates = groups if is_held_out[groups].all() else groups[~is_held_out[groups]]
        must_train[candidates[-1]] = True
    is_held_out &= ~must_train
    for groups in groups_by_class:
        if not is_held_out[groups].any():
            is_held_out[groups[~must_train[groups]][:1]] = True
    if not is_held_out.any():
        noun = "images" if examples.groups is None else "groups"
        raise NothingToHoldOut(
            f"{examples.origin}: none of its {len(group_hashes)} {noun} can be held out for "
            f"validation without leaving a {examples.kind.noun} with nothing to train on. "
            f"Add {noun}, or set validation_fraction: 0."
        )
    return is_held_out[group_ids]


def _class_members(labels: np.ndarray, hashes: np.ndarray) -> list[np.ndarray]:
    """Returns the indices of each class's examples, sorted by their hashes."""
    order = np.lexsort((hashes, labels))
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
