"""Writes and reads the table of `path`, `label` and `source` that `label` and `auto` keep."""

import csv
import io
import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from classifier.data.examples import BY_MODEL, BY_PERSON, SOURCE_COLUMN
from classifier.data.sources.layouts.tree import within
from classifier.data.sources.tables import delimited
from classifier.errors import UserError, listing
from classifier.runtime.files import is_remote
from classifier.text import decode_text, escape_cell, unescape_cell

COLUMNS = ("path", "label", SOURCE_COLUMN)
TAG_SEPARATOR = ";"


class NotALabelTable(UserError):
    """Reports a table whose header lacks one of `COLUMNS`."""


class Row(NamedTuple):
    """Holds one image's cells."""

    label: str
    source: str
    others: Mapping[str, str] = {}  # the cells of any other columns, without the empty ones


class LabelTable(NamedTuple):
    """Holds the names of the columns besides `COLUMNS`, and the rows by their paths."""

    other_columns: list[str]
    rows: dict[str, Row]

    def encode(self) -> bytes:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(self._lines())
        return text.getvalue().encode()

    def _lines(self) -> Iterator[list[str]]:
        yield [*COLUMNS, *map(escape_cell, self.other_columns)]
        for path, row in self.rows.items():
            # A reader would strip a space, and a spreadsheet would run a formula.
            is_safe = path == escape_cell(path).strip()
            others = (escape_cell(row.others.get(name, "")) for name in self.other_columns)
            yield [path if is_safe else f"./{path}", escape_cell(row.label), row.source, *others]


def path_in_table(path: str, base: str) -> str:
    """Spells an image's path from the folder `base`, or in full if the image lies elsewhere."""
    return within(path, base)


def path_on_disk(cell: str, base: str) -> str:
    """Returns the absolute path that a cell names."""
    path = os.path.join(base, cell.replace("\\", "/"))
    return path.replace("/./", "/") if is_remote(path) else os.path.normpath(path)


def decode(data: bytes, name: str, base: str) -> LabelTable:
    """Parses a table that may have been saved by a spreadsheet. `name` is for messages."""
    lines = delimited.grid_of(decode_text(data, name, "Save it as UTF-8."), name).rows
    header = [unescape_cell(cell) for cell in lines[0][1]] if lines else []
    if not set(COLUMNS) <= set(header) or len(set(header)) < len(header):
        raise NotALabelTable(f"{name}: should have the columns {listing(COLUMNS)}, each once.")
    rows = dict[str, Row]()
    for number, line in lines[1:]:
        place = f"{name}:{number}"
        if len(line) > len(header):
            raise UserError(f"{place}: has more cells than the header. Check its quotes.")
        cells = {key: unescape_cell(cell) for key, cell in zip(header, line, strict=False) if cell}
        path, label, source = (cells.pop(column, "") for column in COLUMNS)
        row = Row(label, source.lower() or BY_PERSON, cells)
        # An open quote swallows the rows after it, which must not be taken for removed.
        swallowed = re.search(rf"[,;\t]({BY_PERSON}|{BY_MODEL})\b", "".join(cells.values()))
        if "\n" in path + label + source or (swallowed and "\n" in "".join(cells.values())):
            first_line = number - "".join(line).count("\n")
            raise UserError(f"{name}:{first_line}: a quote is not closed. Close or remove it.")
        if not path or row.source not in (BY_PERSON, BY_MODEL):
            raise UserError(
                f"{place}: should have a path, and the source {BY_PERSON} or {BY_MODEL}. "
                "Correct the row."
            )
        if rows.setdefault(path_in_table(path_on_disk(path, base), base), row) != row:
            raise UserError(f"{place}: {path} is in an earlier row too. Remove one of the rows.")
    return LabelTable([column for column in header if column not in COLUMNS], rows)
