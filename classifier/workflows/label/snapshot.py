"""Sorts the images by their state at one moment, and decides which are the random sample."""

import collections
import dataclasses
from collections.abc import Mapping

import numpy as np

from classifier.data.split_names import standard_split
from classifier.workflows.label.pile import Pile
from classifier.workflows.label.store import Entry, Store
from classifier.workflows.label.vocabulary import Vocabulary

MAX_SAMPLE = 1000


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """Holds the labels by the pile's rows. It never changes, so any thread may read it."""

    version: int
    vocabulary: Vocabulary
    entries: dict[int, Entry]
    is_open: np.ndarray  # True where an image still needs a person
    # The labels that the model learns from, in the order in which they were given.
    training: np.ndarray
    sample: np.ndarray  # the labels that measure the accuracy, which the model never sees
    skipped_in_sample: int
    random_labels: int  # how many labels could be in the sample
    next_random: np.ndarray  # the images that would extend the sample, in order
    state_counts: collections.Counter[str]
    class_counts: collections.Counter[str]  # of people's labels

    @property
    def label_count(self) -> int:
        """Counts people's labels, without those of the data's own validation and test splits."""
        return len(self.training) + len(self.sample)


def take_snapshot(
    store: Store, pile: Pile, typed_cells: Mapping[str, Mapping[str, str]]
) -> Snapshot:
    """Returns the current state. `typed_cells` may put images into another split.

    The rows are in a random order, so any first so many of them are a uniform sample, however they
    came to be labelled. The sample ends before the first image that nobody has dealt with.
    """
    with store.lock:
        version, vocabulary, by_id = store.version, store.vocabulary, dict(store.entries)
    entries = {pile.rows[image]: entry for image, entry in by_id.items() if image in pile.rows}
    for row in np.flatnonzero(pile.is_unreadable).tolist():
        entries.pop(row, None)
    rows_by_state = collections.defaultdict[str, list[int]](list)
    for row, entry in entries.items():
        rows_by_state[entry.state].append(row)
    is_open = ~pile.is_unreadable
    for state in ("person", "skipped", "unusable"):
        is_open[rows_by_state[state]] = False

    is_for_training = _training_split(store, pile, typed_cells)
    labelled = np.sort(np.array(rows_by_state["person"], int))
    labelled = labelled[is_for_training[labelled]]
    next_random = np.flatnonzero(is_open & is_for_training)
    first_open = next_random[0] if len(next_random) else len(pile)
    random_labels = int(np.sum(labelled < first_open))
    # At least half of the labels are left for the model, or it could suggest nothing at first.
    sample, training = np.split(labelled, [min(random_labels, len(labelled) // 2, MAX_SAMPLE)])
    changes = [entries[row].change for row in training.tolist()]
    last_in_sample = int(sample[-1]) if len(sample) else -1
    return Snapshot(
        version,
        vocabulary,
        entries,
        is_open,
        training=training[np.argsort(changes, kind="stable")],
        sample=sample,
        skipped_in_sample=sum(row < last_in_sample for row in rows_by_state["skipped"]),
        random_labels=random_labels,
        next_random=next_random,
        state_counts=collections.Counter({k: len(rows) for k, rows in rows_by_state.items()}),
        class_counts=collections.Counter(
            name for row in rows_by_state["person"] for name in entries[row].labels
        ),
    )


def _training_split(
    store: Store, pile: Pile, typed_cells: Mapping[str, Mapping[str, str]]
) -> np.ndarray:
    """Returns a mask of the images that are in no validation or test split."""
    is_for_training = pile.splits == "train"
    typed = {path: cells["split"] for path, cells in typed_cells.items() if cells.get("split")}
    for image, split in zip(store.register(typed), typed.values(), strict=True):
        if image in pile.rows:
            is_for_training[pile.rows[image]] = standard_split(split) == "train"
    return is_for_training
