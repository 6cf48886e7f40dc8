"""Remembers what each write of the table has changed, to tell which version an edit started from.

A spreadsheet that is left open saves an old copy of the table. Against the newest version, that
would look like the removal of every label that has been given since.
"""

import collections
import json
from collections.abc import Mapping

from classifier.data.label_table import Row
from classifier.workflows.label.database import Database

Rows = Mapping[str, Row]  # by path
Write = dict[str, Row | None]  # the rows that one write has changed, as they were before it


def record_write(database: Database, before: Rows, after: Rows) -> None:
    paths = before.keys() | after.keys()
    write = {path: before.get(path) for path in paths if before.get(path) != after.get(path)}
    text = json.dumps(write)
    with database.transaction() as connection:
        connection.execute("INSERT INTO table_writes (before) VALUES (?)", (text,))


def version_behind(database: Database, edited: Rows, newest: Rows) -> Rows:
    """Returns the rows that the user had before them, when they made the `edited` rows.

    That is the last version whose write left any trace in the edited rows. A single row that is as
    it used to be is taken for a deliberate edit.
    """
    texts = database.rows("SELECT before FROM table_writes ORDER BY number")
    writes: list[Write] = [
        {path: cells and Row(*cells) for path, cells in json.loads(text).items()}
        for (text,) in texts
    ]
    earlier_rows = collections.defaultdict[str, list[Row | None]](list)
    for write in writes:
        for path, row in write.items():
            earlier_rows[path].append(row)

    version: dict[str, Row | None] = dict(newest)
    for write in reversed(writes):
        if any(_is_trace(edited.get(x), version.get(x), earlier_rows[x]) for x in write):
            break
        version |= write
        for path in write:
            earlier_rows[path].pop()
    outdated = [
        path for path, row in version.items() if edited.get(path) == row != newest.get(path)
    ]
    if len(outdated) < 2:
        return newest
    return {path: row for path, row in version.items() if row}


def _is_trace(edited: Row | None, written: Row | None, earlier: list[Row | None]) -> bool:
    """Tells whether an edited row has what a write put there, and what no older version had."""
    if not (edited and written):
        return False
    if not any(earlier):  # The write added the row, so its presence is enough.
        return True
    return edited.label == written.label and all(
        (row.label, row.source) != (edited.label, edited.source) for row in earlier if row
    )
