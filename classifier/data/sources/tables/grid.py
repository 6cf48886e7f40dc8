"""Holds a table's cells as text, whatever format the table came in."""

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Cells = tuple[int, Sequence[str]]  # a row's line number or position, and its cells
SIGNS = {"1": True, "+1": True, "-1": False}  # yes and no, in a list of attributes


class Values(str):
    """Represents a cell that holds a list, and can still be used as a string.

    The string is empty for no values, the value itself for one, and a JSON list for several.
    """

    values: tuple[str, ...]

    @classmethod
    def of(cls, values: Iterable[str]) -> "Values":
        values = tuple(values)
        cell = cls(json.dumps(values, ensure_ascii=False) if len(values) > 1 else "".join(values))
        cell.values = values
        return cell


def is_several(cell: str) -> bool:
    """Tells whether a cell holds a list of two or more values."""
    return isinstance(cell, Values) and len(cell.values) > 1


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """Holds the rows of one table or sheet, and what the file's format says about its columns."""

    path: str
    rows: list[Cells]
    header: Sequence[str] | None = None  # None if the header has to be found among the rows
    sheet: str = ""
    image_column: str | None = None  # the column of paths, if the format says which it is
    label_columns: Sequence[str] = ()  # the columns that the format marks as labels
    # The classes of each label column, in the order that the file states.
    class_names: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    allows_blank: bool = False  # True if a row may simply not have been labelled yet
    separator: str = ""  # the character between the cells of a text table
    lines: Sequence[Cells] = ()  # each line as one cell, in case paths contain the separator
    labels_whole_images: bool = False  # True if the format exists to label whole images
    spans: Sequence[tuple[int, int]] = ()  # where each row's image lies in a shard's bytes


def from_records(path: str, records: Iterable[tuple[int, Mapping[str, Any]]], **known: Any) -> Grid:
    """Returns a grid of numbered dicts, with a column for each key. `known` sets other fields."""
    numbered = list(records)
    header = list(dict.fromkeys(key for _, record in numbered for key in record))
    rows: list[Cells] = [
        (number, [as_text(record.get(key)) for key in header]) for number, record in numbered
    ]
    return Grid(path, rows, header, **known)


def as_text(value: Any) -> str:
    """Returns a value as a spreadsheet shows it: 7.0 is "7", and a missing value is ""."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, list | tuple):
        return Values.of(map(as_text, value))
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
