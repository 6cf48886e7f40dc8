"""Detects labels that are read as classes but look like tags or numbers."""

import collections
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from classifier.data.account import Account, Hint
from classifier.data.sources.labels import cells
from classifier.data.sources.layouts.layout import Item

_MIN_DISTINCT_NUMBERS = 10  # Fewer distinct values may be grades, such as 1.5.


def note_items(items: list[Item], account: Account) -> None:
    """Records in `account` a hint or a note if the training labels suggest another task."""
    texts = [item.label for item in items]
    table = items[0].table if items else None
    if table and table.label_columns and not table.has_yes_no_labels:
        account.hint = Hint("numbers", "label_column lists columns of more than 0 and 1")
        return
    account.hint = (table and _hint_from_repeated_rows(items)) or of_texts(
        texts, may_be_tags=bool(table)
    )
    names = set(texts) - {""}
    if not account.hint and len(names) > 2 and all(n.lstrip("-").isdecimal() for n in names):
        account.notes.append(
            "The labels are whole numbers, and are taken for classes. To predict a number, set "
            "task: regression"
        )


def of_texts(texts: Sequence[str], may_be_tags: bool) -> Hint | None:
    """Returns a hint if the label texts look like numbers or tags, or else None."""
    distinct = list(dict.fromkeys(filter(None, texts)))
    mark = cells.decimal_mark(distinct) or ","
    parsed = {text: cells.number(text, mark) for text in distinct}
    values = {text: value for text, value in parsed.items() if value is not None}
    if values and len(values) >= 0.8 * len(distinct):
        if fractions := [text for text, value in values.items() if value % 1]:
            reason = f"{len(values):,} different ones, such as {fractions[0]}"
            return Hint("numbers", reason, len(values) >= _MIN_DISTINCT_NUMBERS)
        if len(values) >= max(_MIN_DISTINCT_NUMBERS, len(texts) / 3):
            return Hint(
                "numbers", f"{len(texts):,} images have {len(values):,} different ones", False
            )
        return None
    if not may_be_tags:
        return None
    lists = [cells.listed(text) or () for text in texts]
    if several := [tags for tags in lists if len(tags) > 1]:
        return of_lists(several)._replace(is_clear=_are_many(len(several), len(texts)))
    for separator in cells.SEPARATORS:
        if hint := _hint_from_separator(distinct, separator):
            return hint
    return None


def of_lists(rows: Any) -> Hint:
    """Returns the hint for labels that are lists but not one-hot: numbers if any is a fraction."""
    values = [str(value) for row in rows[:1000] for value in np.ravel(np.asarray(row, object))]
    parsed = [cells.number(text, ".") for text in values if text != "nan"]
    if parsed and None not in parsed and any(value % 1 for value in parsed if value):
        return Hint("numbers", "they are not all whole")
    return Hint("tags", "an image has a list of them")


def is_ragged(rows: Any) -> bool:
    """Tells whether the rows are lists or sets that don't form a rectangular array."""
    if isinstance(rows, np.ndarray) and rows.dtype != object:
        return False
    is_single = (isinstance(row, str | bytes | numbers.Number | np.generic | None) for row in rows)
    return not all(is_single) and (
        (isinstance(rows, np.ndarray) and rows.ndim == 1)
        or len({len(row) if hasattr(row, "__len__") else -1 for row in rows}) > 1
        or any(isinstance(row, set | frozenset) for row in rows)
    )


def _hint_from_repeated_rows(items: list[Item]) -> Hint | None:
    """Returns a hint of tags if many images have several rows with different labels.

    A few such images, or a disagreement between two tables, are labelling errors instead.
    """
    first = dict[str, Item]()
    several = set[str]()
    for item in items:
        other = first.setdefault(item.path, item)
        if other.label != item.label and other.table is item.table:
            several.add(item.path)
    if items[0].table and not items[0].table.allows_blank and _are_many(len(several), len(first)):
        return Hint("tags", f"{len(several):,} images have rows with different ones")
    return None


def _hint_from_separator(distinct: list[str], separator: str) -> Hint | None:
    """Returns a hint of tags if the parts between separators recur in other combinations.

    Tags do recur, but the words of a class such as `golden retriever` rarely do.
    """
    split = [cells.parts(text, separator) for text in distinct]
    counts = collections.Counter(part for parts in split for part in set(parts))
    recurring = {part for part, count in counts.items() if count > 1}
    alone = recurring.intersection(distinct)
    if len(recurring) < 2 or (separator in ", " and 2 * len(recurring) <= len(counts)):
        return None
    is_clear = separator in ";|" or (
        len(counts) < len(distinct) and (separator == "," or len(alone) > 1)
    )
    example = max(distinct, key=lambda text: text.count(separator))
    return Hint("tags", f"one is {example[:60]!r}", is_clear)


def _are_many(count: int, total: int) -> bool:
    return count > max(total / 50, 2)
