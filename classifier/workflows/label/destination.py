"""Keeps the destination table and the store in step, whichever of the two has changed."""

import collections
import logging
import os
import threading
import zlib

import numpy as np

from classifier.data import label_table
from classifier.data.examples import BY_MODEL
from classifier.data.label_table import TAG_SEPARATOR, LabelTable, NotALabelTable, Row
from classifier.errors import StorageError, UserError
from classifier.runtime.files import Entry as FileEntry
from classifier.runtime.files import files_at
from classifier.text import count_images
from classifier.workflows.label import table_history
from classifier.workflows.label.pile import Pile
from classifier.workflows.label.store import LABELLED, UNSEEN, Entry, Store

log = logging.getLogger(__name__)
_NO_TABLE = LabelTable([], {})


def check_ownership(path: str, database_path: str) -> None:
    """Raises a UserError unless `path` is free, or is a table of labels that may be rewritten."""
    if not os.path.lexists(path):
        return
    try:
        if not os.path.isfile(path):
            raise NotALabelTable
        if not os.path.exists(database_path):
            label_table.decode(files_at(path).read(path), path, os.path.dirname(path))
    except NotALabelTable:
        raise UserError(
            f"{path}: was not written by `classifier label`, so it is left alone. Choose another "
            "--destination."
        ) from None


class Destination:
    """Writes the store's labels to the table, after reading any edits that the table has had.

    An edit is a difference between the file and `_known`, which is the table as it was last
    written or read. The database holds that too, so edits between two starts are found as well.
    """

    def __init__(self, path: str, store: Store, pile: Pile) -> None:
        self.path, self._store, self._pile = path, store, pile
        self._lock = threading.Lock()
        self.problem: str | None = None  # why the table is out of date, if it is
        self.news: str | None = None  # what the last edit of the table has changed
        # The cells that the user has typed into other columns, by path.
        self.typed_cells: dict[str, dict[str, str]] = store.database.get("typed_cells", {})
        self._known = self._stored_table("table")
        self._file: FileEntry | None = None
        self._version: object = None
        self._read_edits()

    def sync(self) -> None:
        """Brings both sides up to date. A failure becomes `problem`, and loses nothing."""
        with self._lock:
            try:
                self._read_edits()
                self._write()
                self.problem = None
            except (UserError, StorageError, OSError) as error:
                if str(error) != self.problem:
                    log.warning(f"the table is not being updated. {error}")
                self.problem = str(error)

    @property
    def source_counts(self) -> collections.Counter[str]:
        """Counts the table's rows by who labelled them, with the rows of earlier data."""
        return collections.Counter(row.source for row in self._known.rows.values())

    def was_edited(self) -> bool:
        """Tells whether the file is not as it was last seen, unless it is being written now."""
        return not self._lock.locked() and files_at(self.path).entry(self.path) != self._file

    def _stored_table(self, name: str) -> LabelTable:
        data = self._store.database.get(name)
        if not data:
            return _NO_TABLE
        return label_table.decode(zlib.decompress(data), self.path, self._pile.base)

    def _read_edits(self) -> None:
        files = files_at(self.path)
        file = files.entry(self.path)
        if file == self._file:
            return
        if file:
            data = files.read(self.path)
            table = label_table.decode(data, self.path, self._pile.base)
            # A kill may have come between writing the file and recording that.
            is_ours = table == self._known or table == self._stored_table("table_being_written")
            with self._store.database.transaction():
                if not is_ours:
                    self._merge(table)
                self._record(zlib.compress(data, 1), table)
        self._file, self._version = file, None

    def _merge(self, table: LabelTable) -> None:
        store, newest = self._store, self._known.rows
        base = table_history.version_behind(store.database, table.rows, newest)
        differing = [x for x in {**newest, **table.rows} if table.rows.get(x) != newest.get(x)]
        edited = [path for path in differing if table.rows.get(path) != base.get(path)]
        entries: dict[str, Entry | None] = {}
        typed_cells = dict(self.typed_cells)
        for path in edited:
            row, before = table.rows.get(path), base.get(path, Row("", ""))
            if row is None:
                entries[path] = None
                continue
            if (row.label, row.source) != (before.label, before.source):
                entries[path] = self._entry_of(path, row, before)
            for column in table.other_columns:
                if (cell := row.others.get(column, "")) != before.others.get(column, ""):
                    typed_cells[path] = typed_cells.get(path, {}) | {column: cell}
        name = os.path.basename(self.path)
        ids = store.register(entries)
        store.database.put("typed_cells", typed_cells)
        if entries:
            by_id = dict(zip(ids, entries.values(), strict=True))
            store.apply(f"reading your edits of {name}", by_id)
        self.typed_cells = typed_cells
        if news := _describe_edits(name, list(entries.values()), len(differing) - len(edited)):
            self.news = news
            log.info(news)

    def _entry_of(self, path: str, row: Row, before: Row) -> Entry | None:
        file = label_table.path_on_disk(path, self._pile.base)
        if not before.source and not files_at(file).exists(file):
            raise UserError(f"{self.path}: there is no image {path}. Correct or remove its row.")
        vocabulary = self._store.vocabulary
        cells = row.label.split(TAG_SEPARATOR) if vocabulary.has_tags else [row.label]
        try:
            labels = {vocabulary.find(x) or vocabulary.checked(x) for x in cells if x.strip()}
        except UserError as error:
            raise UserError(f"{self.path}: in the row of {path}: {error}") from None
        if not labels and not vocabulary.has_tags:
            return None
        # Whoever corrects a model's label is a person, even if the source cell is left as it was.
        is_by_model = row.source == BY_MODEL and before.source != BY_MODEL
        return Entry("model" if is_by_model else "person", tuple(sorted(labels)))

    def _write(self) -> None:
        version = (self._store.version, int(self._pile.is_unreadable.sum()))
        if version == self._version:
            return
        table = self._current_table()
        is_up_to_date = table == self._known if self._file else not table.rows
        if not is_up_to_date:
            data = table.encode()
            compressed = zlib.compress(data, 1)
            table_history.record_write(self._store.database, self._known.rows, table.rows)
            self._store.database.put("table_being_written", compressed)
            files = files_at(self.path)
            if files.entry(self.path) != self._file:
                return  # It has just been edited, and the next sync reads that.
            files.write(self.path, data)
            self._file = files.entry(self.path)
            self._record(compressed, table)
        self._version = version

    def _record(self, compressed: bytes, table: LabelTable) -> None:
        with self._store.database.transaction():
            self._store.database.put("table", compressed)
            self._store.database.put("table_being_written", None)
        self._known = table

    def _current_table(self) -> LabelTable:
        store, pile = self._store, self._pile
        with store.lock:
            entries = dict(store.entries)
            unseen_by_model = store.database.get(UNSEEN, [])
        has_model_labels = any(entry.state == "model" for entry in entries.values())
        columns = dict.fromkeys(self._known.other_columns)
        validation = set(unseen_by_model if has_model_labels else ())
        if validation or np.any(pile.splits != "train"):
            columns["split"] = None
        if any(pile.groups):
            columns["group"] = None

        rows = {}
        for image, entry in entries.items():
            if entry.state not in LABELLED or not pile.exists(image):
                continue
            path = store.paths[image]
            cells = dict(self._known.rows[path].others) if path in self._known.rows else {}
            if image in pile.rows and columns:
                row = pile.rows[image]
                cells["split"] = "validation" if image in validation else pile.splits[row]
                cells["group"] = pile.groups[row]
            cells.setdefault("split", "train")
            cells |= self.typed_cells.get(path, {})
            others = {name: cells[name] for name in columns if cells.get(name)}
            rows[path] = Row(TAG_SEPARATOR.join(entry.labels), entry.state, others)
        # The rows keep the order that the file has, and new rows go at the end.
        order = [*(path for path in self._known.rows if path in rows), *rows]
        return LabelTable(list(columns), {path: rows[path] for path in order})


def _describe_edits(name: str, entries: list[Entry | None], outdated: int) -> str:
    removed = entries.count(None)
    effects = [f"label {count_images(len(entries) - removed)}"] if len(entries) > removed else []
    if removed:
        effects.append(f"remove the labels of {count_images(removed)}")
    sentences = []
    if effects:
        sentences.append(
            f"Your edits of {name} were read. They {' and '.join(effects)}. Undo takes them back."
        )
    if outdated:
        sentences.append(
            f"{name} was saved from an old copy, which lacks the newest changes to "
            f"{count_images(outdated)}. Those changes are kept. Open the file again before you "
            "edit it."
        )
    return " ".join(sentences)
