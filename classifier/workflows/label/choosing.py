"""Chooses the images that are most useful to label next."""

import math
from typing import NamedTuple

import numpy as np

from classifier.inference import spreading
from classifier.workflows.label.learning import Fit
from classifier.workflows.label.pile import Pile
from classifier.workflows.label.snapshot import Snapshot

SAMPLE_SHARE = 1 / 5  # of all the labels
_ENOUGH_SAMPLE = 300  # Its interval is then at most about 6 points to either side.
_FEWEST_TO_CHOOSE_FROM = 100
_SPREAD_LABELS = 20  # Until there are this many, a head's margins mean little.
_MAX_CLUSTERED = 1500
_MAX_AVOIDED = 100
_CANDIDATES_PER_CHOICE = 5
_NO_ROWS = np.zeros(0, int)


class Screen(NamedTuple):
    """Holds the rows to label: those that the model wants, and those that are random."""

    chosen: np.ndarray
    random: np.ndarray


def choose(count: int, snapshot: Snapshot, pile: Pile, fit: Fit, seed: int) -> Screen:
    """Returns `count` open images. Until enough of them have features, all are random."""
    if len(queued := open_in_queue(snapshot, pile)):
        return Screen(queued[:count], _NO_ROWS)
    next_random = snapshot.next_random[~pile.is_unreadable[snapshot.next_random]]
    random = next_random[: _sample_shortfall(count, snapshot)]
    is_candidate = snapshot.is_open & pile.is_encoded
    is_candidate[random] = False
    wanted = count - len(random)
    if not wanted or (pile.pending_count and is_candidate.sum() < _FEWEST_TO_CHOOSE_FROM):
        chosen = _NO_ROWS
    elif fit.margins is None or len(fit.training) < _SPREAD_LABELS:
        chosen = _spread_out(wanted, is_candidate, fit.training, pile, seed)
    else:
        chosen = _least_certain(wanted, is_candidate, fit.margins, pile, seed)
    rest = next_random[: 2 * count]
    return Screen(chosen, rest[~np.isin(rest, chosen)][: count - len(chosen)])


def open_in_queue(snapshot: Snapshot, pile: Pile) -> np.ndarray:
    """Returns what is left of the order that a table of `predict` or `compare` has given."""
    return pile.queue[snapshot.is_open[pile.queue] & ~pile.is_unreadable[pile.queue]]


def _sample_shortfall(count: int, snapshot: Snapshot) -> int:
    """Returns how many of a screen's images should extend the random sample."""
    wanted = min(round(SAMPLE_SHARE * (snapshot.label_count + count)), _ENOUGH_SAMPLE)
    return int(np.clip(wanted - snapshot.random_labels, 0, math.ceil(count / 4)))


def _spread_out(
    count: int, is_candidate: np.ndarray, labelled: np.ndarray, pile: Pile, seed: int
) -> np.ndarray:
    """Returns the images nearest to the centres of the largest clusters that have no label yet."""
    candidates = np.flatnonzero(is_candidate)[:_MAX_CLUSTERED]
    if not len(candidates):
        return candidates
    avoided = labelled[-_MAX_AVOIDED:]
    rows = np.concatenate([candidates, avoided])
    cluster_count = max(count + len(avoided), _SPREAD_LABELS)
    clusters = spreading.cluster(pile.features[rows], cluster_count, seed)
    centres = clusters.lowest_of_each(clusters.distances)
    has_label = np.isin(clusters.ids[centres], clusters.ids[len(candidates) :])
    return rows[centres[~has_label][:count]]


def _least_certain(
    count: int, is_candidate: np.ndarray, margins: np.ndarray, pile: Pile, seed: int
) -> np.ndarray:
    """Spreads the choice over several times as many images, which have the smallest margins."""
    candidates = np.flatnonzero(is_candidate & np.isfinite(margins))
    if not len(candidates):
        return candidates
    rows = candidates[np.argsort(margins[candidates], kind="stable")]
    rows = rows[: _CANDIDATES_PER_CHOICE * count]
    clusters = spreading.cluster(pile.features[rows], count, seed)
    return rows[clusters.lowest_of_each(clusters.distances)]
