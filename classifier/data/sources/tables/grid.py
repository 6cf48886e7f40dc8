"""A table's cells as text, whatever format they came in."""

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

Cells = tuple[int, Sequence[str]]  # a row's line or number, and its cells
SIGNS = {"1": True, "+1": True, "-1": False}  # what a list of attributes has for yes and no


class Values(str):
    """Is a cell that holds a list. The text of a list of one is its value, and of none, empty."""

    values: tuple[str, ...]

    @classmethod
    def of(cls, values: Iterable[str]) -> "Values":
        found = tuple(values)
        cell = cls(json.dumps(found, ensure_ascii=False) if len(found) > 1 else "".join(found))
        cell.values = found
        return cell


def is_several(cell: str) -> bool:
    return isinstance(cell, Values) and len(cell.values) > 1


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """Holds the rows of one table or sheet, and what its format says of them."""

    path: str
    rows: list[Cells]
    header: Sequence[str] | None = None  # None where it has to be found among the rows
    sheet: str = ""
    image_column: str | None = None
    label_columns: Sequence[str] = ()  # those that the format itself marks as classes
    class_names: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict)
    allows_blank: bool = False  # whether a row may simply not have been labelled yet
    separator: str = ""  # of a text table's cells
    lines: Sequence[Cells] = ()  # the rows, should what look like separators be parts of paths
    labels_whole_images: bool = False  # whether its format exists for just that
    spans: Sequence[tuple[int, int]] = ()  # of each row's image, in a shard's bytes


def from_records(path: str, records: Iterable[tuple[int, Mapping[str, Any]]], **known: Any) -> Grid:
    numbered = list(records)
    header = list(dict.fromkeys(key for _, record in numbered for key in record))
    rows: list[Cells] = [(n, [as_text(record.get(k)) for k in header]) for n, record in numbered]
    return Grid(path, rows, header, **known)


def as_text(value: Any) -> str:
    """As a spreadsheet shows it: 7.0 is 7, and what is missing is empty."""
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, list | tuple):
        return Values.of(map(as_text, value))
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
