"""Holds the images of one start of `label`, and the features that have been computed so far."""

import json
import os
from collections.abc import Iterator, Sequence

import numpy as np

from classifier.data.catalog import Catalog
from classifier.data.examples import FACTS
from classifier.data.label_table import path_in_table
from classifier.data.sources.layouts.tree import within
from classifier.errors import UserError
from classifier.inference.encoder import allocate_rows
from classifier.inference.neighbours import unit
from classifier.runtime.files import files_at
from classifier.workflows.label.store import Entry, Store

_ROWS_AT_ONCE = 8192


class Pile:
    """Numbers the images by rows, in the catalog's random order.

    A row holds for one start only. The store and the page know an image by its id.
    """

    def __init__(self, catalog: Catalog, store: Store, base: str) -> None:
        """`base` is the folder that the table's paths start from."""
        self.catalog, self.paths, self.base = catalog, catalog.paths, base
        self._store = store
        self.ids = store.register(path_in_table(path, base) for path in catalog.paths)
        self.rows = {image: row for row, image in enumerate(self.ids)}  # by id
        self.splits = np.array([catalog.held_out.get(path, "train") for path in self.paths], object)
        self.groups = np.array([catalog.groups.get(path, "") for path in self.paths], object)
        row_by_path = {path: row for row, path in enumerate(self.paths)} if catalog.queue else {}
        queued = catalog.queue.paths if catalog.queue else ()
        # These rows are labelled first, in this order.
        self.queue = np.array([row_by_path[path] for path in queued if path in row_by_path], int)
        self.suggestions = catalog.queue.suggestions if catalog.queue else {}  # by path
        self.features = np.zeros((len(self), 0), np.float32)  # of length 1, where `is_encoded`
        self.is_encoded = np.zeros(len(self), bool)
        self.is_unreadable = np.zeros(len(self), bool)
        self.facts = np.zeros(len(self), FACTS)
        self._absent_ids: dict[int, int] = {}  # by digest: labelled images that are not here now
        self._read_facts()
        self._exists: dict[int, bool] = {}

    def __len__(self) -> int:
        return len(self.paths)

    def name(self, row: int) -> str:
        """Returns the image's path within the data."""
        return within(self.paths[row], self.catalog.root)

    def row_of(self, image: int) -> int:
        if image not in self.rows:
            raise UserError(f"There is no image {image}.")
        return self.rows[image]

    def feature_chunks(self) -> Iterator[np.ndarray]:
        """Yields all the rows' features in order, in parts, so that a head's outputs stay small."""
        for start in range(0, len(self), _ROWS_AT_ONCE):
            yield self.features[start : start + _ROWS_AT_ONCE]

    def exists(self, image: int) -> bool:
        """Tells whether an image of this start, or of an earlier one, can be trained on."""
        if image in self.rows:
            return not self.is_unreadable[self.rows[image]]
        if image not in self._exists:
            path = os.path.join(self.base, self._store.paths[image])
            self._exists[image] = files_at(path).exists(path)
        return self._exists[image]

    @property
    def pending_count(self) -> int:
        """Counts the images whose features are still to come."""
        return len(self) - int(self.is_encoded.sum()) - int(self.is_unreadable.sum())

    def import_given_labels(self, classes: Sequence[str]) -> None:
        """Adds the classes, and the labels that are new or have changed in the data itself."""
        store = self._store
        vocabulary = store.vocabulary
        vocabulary = vocabulary._replace(has_tags=vocabulary.has_tags or self.catalog.has_tags)
        new_names = [name for name in classes if not vocabulary.find(vocabulary.current_name(name))]
        vocabulary = vocabulary.with_names(map(vocabulary.checked, new_names))
        imported = dict(store.database.rows("SELECT id, given FROM images WHERE given NOT NULL"))
        entries, texts = {}, []
        for image, path in zip(self.ids, self.paths, strict=True):
            given = self.catalog.labels.get(path)
            if given is not None and (text := json.dumps(given)) != imported.get(image):
                labels = {vocabulary.current_name(name) for name in given}
                entries[image] = Entry("person", tuple(sorted(labels)))
                texts.append((text, image))
        with store.database.transaction() as connection:
            connection.executemany("UPDATE images SET given = ? WHERE id = ?", texts)
            store.apply_for_good(entries, vocabulary)

    def add(self, rows: np.ndarray, facts: np.ndarray, features: np.ndarray) -> None:
        """Takes in the facts of some images, and the features of the readable ones."""
        is_readable = facts["channels"] > 0
        if len(features):
            if not self.features.shape[1]:
                self.features = allocate_rows(len(self), features.shape[1:])
                self.features[:] = 0
            self.features[rows[is_readable]] = unit(features)
        is_new = is_readable & (facts != self.facts[rows])
        self.facts[rows] = facts
        if is_new.any():
            with self._store.database.transaction() as connection:
                connection.executemany(
                    "UPDATE images SET facts = ? WHERE id = ?",
                    ((self.facts[row].tobytes(), self.ids[row]) for row in rows[is_new]),
                )
            self._follow_moved_images(rows[is_new])
        self.is_unreadable[rows] = ~is_readable
        self.is_encoded[rows[is_readable]] = True

    def _read_facts(self) -> None:
        query = "SELECT id, facts FROM images WHERE length(facts) = ?"
        stored = self._store.database.rows(query, FACTS.itemsize)
        facts = np.frombuffer(b"".join(data for _, data in stored), FACTS)
        rows = np.array([self.rows.get(image, -1) for image, _ in stored], int)
        self.facts[rows[rows >= 0]] = facts[rows >= 0]
        for index in np.flatnonzero(rows < 0).tolist():
            if stored[index][0] in self._store.entries:
                self._absent_ids[int(facts["digest"][index])] = stored[index][0]

    def _follow_moved_images(self, rows: np.ndarray) -> None:
        """Gives a new image the state of a vanished image that had the same content."""
        store = self._store
        with store.lock:
            moved = {}
            for row in rows.tolist() if self._absent_ids else ():
                old = self._absent_ids.get(int(self.facts["digest"][row]))
                if old in store.entries and self.ids[row] not in store.entries:
                    assert old
                    if not self.exists(old):
                        moved[self.ids[row]] = store.entries[old]
            if moved:
                store.apply_for_good(moved, store.vocabulary)
