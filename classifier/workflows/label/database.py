"""Opens the SQLite file that holds a labelling project. One process at a time may have it open."""

import contextlib
import json
import os
import sqlite3
import threading
from collections.abc import Iterator
from typing import Any

from classifier.errors import StorageError, UserError

FORMAT = 1
_APPLICATION_ID = int.from_bytes(b"clbl")
_SCHEMA = (
    "CREATE TABLE settings (name TEXT PRIMARY KEY, value)",
    # `given` is the label in the data, `entry` the image's state, and `facts` a row of FACTS.
    "CREATE TABLE images (id INTEGER PRIMARY KEY, path TEXT UNIQUE, given, entry, facts)",
    # `key` is the client's name for a change, and `before` is what undoing the change restores.
    "CREATE TABLE changes (number INTEGER PRIMARY KEY, key TEXT UNIQUE, description, before, "
    "can_undo)",
    "CREATE TABLE table_writes (number INTEGER PRIMARY KEY, before)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)


class Database:
    """Runs statements from any thread. A transaction is on disk when it ends."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.lock = threading.RLock()
        if not os.path.lexists(path):  # The file holds the server's token.
            os.close(os.open(path, os.O_CREAT, 0o600))
        try:
            self._connection = sqlite3.connect(
                path, timeout=1, isolation_level=None, check_same_thread=False
            )
            self._prepare()
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorname == "SQLITE_BUSY":
                raise UserError(
                    f"{path}: is in use by another `classifier label`. Open that one's address, "
                    "or choose another --destination."
                ) from None
            raise UserError(
                f"{path}: cannot be opened ({error}). Move it away, or choose another "
                "--destination."
            ) from None

    def _prepare(self) -> None:
        self._connection.execute("PRAGMA locking_mode = EXCLUSIVE")
        self._connection.execute("PRAGMA synchronous = FULL")
        self._connection.execute("PRAGMA fullfsync = ON")  # On macOS, fsync leaves data in a cache.
        self._connection.execute("BEGIN EXCLUSIVE")
        if not self.rows("SELECT name FROM sqlite_master"):
            for statement in _SCHEMA:
                self._connection.execute(statement)
        self._connection.execute("COMMIT")
        if self.rows("PRAGMA application_id") != [(_APPLICATION_ID,)]:
            raise UserError(
                f"{self.path}: was not written by classifier, so it is left alone. Move it, or "
                "choose another --destination."
            )
        if self.rows("PRAGMA user_version") != [(FORMAT,)]:
            raise UserError(f"{self.path}: was written by a later release. Upgrade classifier.")

    def rows(self, query: str, *values: Any) -> list[Any]:
        with self.lock:
            return self._connection.execute(query, values).fetchall()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """Commits at the end, or rolls back on an error. An inner transaction joins the outer."""
        with self.lock:
            if self._connection.in_transaction:
                yield self._connection
                return
            try:
                with self._connection:
                    self._connection.execute("BEGIN")
                    yield self._connection
            except sqlite3.OperationalError as error:
                raise StorageError(f"cannot write {self.path}: {error}.") from None

    def get(self, name: str, default: Any = None) -> Any:
        """Returns a setting: bytes, or any value that JSON can hold."""
        for (value,) in self.rows("SELECT value FROM settings WHERE name = ?", name):
            return value if isinstance(value, bytes) else json.loads(value)
        return default

    def put(self, name: str, value: Any) -> None:
        stored = value if isinstance(value, bytes) else json.dumps(value)
        with self.transaction() as connection:
            connection.execute("REPLACE INTO settings VALUES (?, ?)", (name, stored))

    def close(self) -> None:
        with self.lock:
            self._connection.close()
