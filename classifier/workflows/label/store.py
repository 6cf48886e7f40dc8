"""Keeps each image's state and the classes, with the history of changes that undo needs."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from classifier.errors import UserError
from classifier.workflows.label.database import Database
from classifier.workflows.label.vocabulary import Vocabulary

# The first two are labels, and name who gave them.
State = Literal["person", "model", "skipped", "unusable"]
LABELLED = ("person", "model")
# This setting lists the labelled images that the model had not seen when it labelled the rest.
UNSEEN = "unseen_by_model"


class Entry(NamedTuple):
    """Holds one image's state. An image that nobody has dealt with has no entry."""

    state: State
    labels: tuple[str, ...] = ()  # the image's class, or its tags
    is_reviewed: bool = False  # True if a person has looked at an existing label again
    change: int = 0  # the number of the change that first made this entry


Entries = Mapping[int, Entry | None]  # by the images' ids


class Change(NamedTuple):
    """Names one step of the history."""

    number: int
    description: str


class Store:
    """Mirrors the database in memory. Memory changes only once the database has committed."""

    def __init__(self, database: Database) -> None:
        self.database, self.lock = database, database.lock
        self.version = 0  # This grows with every change and every undo.
        self.vocabulary = _decode_vocabulary(database.get("vocabulary", Vocabulary()))
        self.paths: dict[int, str] = {}  # by id, as the table spells them
        self.entries: dict[int, Entry] = {}
        for image, path, entry in database.rows("SELECT id, path, entry FROM images"):
            self.paths[image] = path
            if decoded := _decode_entry(entry):
                self.entries[image] = decoded
        self._ids = {path: image for image, path in self.paths.items()}

    def register(self, paths: Iterable[str]) -> list[int]:
        """Returns each path's id. A path keeps its id for as long as the project exists."""
        paths = list(paths)
        with self.lock:
            unknown = [path for path in dict.fromkeys(paths) if path not in self._ids]
            new = dict(enumerate(unknown, len(self.paths) + 1))
            if new:
                with self.database.transaction() as connection:
                    connection.executemany(
                        "INSERT INTO images (id, path) VALUES (?, ?)", new.items()
                    )
            self.paths |= new
            self._ids |= {path: image for image, path in new.items()}
            return [self._ids[path] for path in paths]

    def apply(
        self,
        description: str,
        entries: Entries,
        vocabulary: Vocabulary | None = None,
        key: str | None = None,
        unseen: Sequence[int] | None = None,
    ) -> None:
        """Makes one change that can be undone. A `key` that was already applied changes nothing.

        `unseen` is a new value for the setting `UNSEEN`.
        """
        with self.lock:
            if key and self.database.rows("SELECT 1 FROM changes WHERE key = ?", key):
                return
            before: dict[str, object] = {
                "entries": [(image, _encode_entry(self.entries.get(image))) for image in entries],
                "vocabulary": self.vocabulary,
            }
            with self.database.transaction() as connection:
                if unseen is not None:
                    before[UNSEEN] = self.database.get(UNSEEN, [])
                    self.database.put(UNSEEN, unseen)
                number = connection.execute(
                    "INSERT INTO changes (key, description, before, can_undo) VALUES (?, ?, ?, 1)",
                    (key, description, json.dumps(before)),
                ).lastrowid
                assert number
                numbered = {
                    image: entry and entry._replace(change=entry.change or number)
                    for image, entry in entries.items()
                }
                vocabulary = self._write(numbered, vocabulary or self.vocabulary)
            self._remember(numbered, vocabulary)

    def apply_for_good(self, entries: Entries, vocabulary: Vocabulary) -> None:
        """Makes a change that is no step of the history, and that undo cannot go back past."""
        with self.lock:
            with self.database.transaction() as connection:
                if entries:
                    connection.execute("UPDATE changes SET can_undo = 0")
                vocabulary = self._write(entries, vocabulary)
            self._remember(entries, vocabulary)

    def last_change(self) -> Change | None:
        """Returns the change that undo would take back."""
        rows = self.database.rows(
            "SELECT number, description FROM changes WHERE can_undo ORDER BY number DESC LIMIT 1"
        )
        return Change(*rows[0]) if rows else None

    def undo(self, number: int) -> list[int]:
        """Takes back the last change, which has to be `number`. Returns the ids of its images."""
        with self.lock:
            last = self.last_change()
            if not last or last.number != number:
                raise UserError("Another tab has changed something since, so nothing was undone.")
            ((text,),) = self.database.rows("SELECT before FROM changes WHERE number = ?", number)
            before = json.loads(text)
            entries = {image: _decode_entry(entry) for image, entry in before["entries"]}
            with self.database.transaction() as connection:
                connection.execute("UPDATE changes SET can_undo = 0 WHERE number = ?", (number,))
                if UNSEEN in before:
                    self.database.put(UNSEEN, before[UNSEEN])
                vocabulary = self._write(entries, _decode_vocabulary(before["vocabulary"]))
            self._remember(entries, vocabulary)
            return list(entries)

    def _write(self, entries: Entries, vocabulary: Vocabulary) -> Vocabulary:
        """Writes the entries, and the vocabulary with any name added that they use."""
        used = {name for entry in entries.values() if entry for name in entry.labels}
        vocabulary = vocabulary.with_names(sorted(used))
        with self.database.transaction() as connection:
            connection.executemany(
                "UPDATE images SET entry = ? WHERE id = ?",
                ((_encode_entry(entry), image) for image, entry in entries.items()),
            )
            self.database.put("vocabulary", vocabulary)
        return vocabulary

    def _remember(self, entries: Entries, vocabulary: Vocabulary) -> None:
        for image, entry in entries.items():
            if entry:
                self.entries[image] = entry
            else:
                self.entries.pop(image, None)
        self.vocabulary = vocabulary
        self.version += 1


def _encode_entry(entry: Entry | None) -> str | None:
    return json.dumps(entry) if entry else None


def _decode_entry(text: str | None) -> Entry | None:
    if text is None:
        return None
    state, labels, is_reviewed, change = json.loads(text)
    return Entry(state, tuple(labels), is_reviewed, change)


def _decode_vocabulary(values: Iterable) -> Vocabulary:
    names, renamed, has_tags = values
    return Vocabulary(tuple(names), renamed, has_tags)
