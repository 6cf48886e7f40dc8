"""Any number of tags for each image."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from classifier.data.examples import Examples
from classifier.data.labels import TAGS, UNKNOWN, Names, spelt_as
from classifier.data.sources.context import ReadContext
from classifier.data.sources.labels import cells, classes, hints
from classifier.data.sources.labels.classes import ClassReader, Labels, Rows
from classifier.data.sources.layouts.layout import NO_LABEL, Item
from classifier.data.sources.layouts.paths import composed
from classifier.data.sources.tables.grid import Values, as_text
from classifier.data.sources.tables.table import MARKS, Table
from classifier.errors import UserError

_MISSING = {cell for cell, mark in MARKS.items() if cell and mark is None}
MAX_CELLS = 2**30  # images x tags


class TagReader(ClassReader):
    """Reads a column for each tag, tags in one cell, a row for each tag, and lists."""

    def choose(self, items: list[Item], context: ReadContext) -> list[Item]:
        """An item's label becomes the list of its tags, or of its cells in the tags' columns."""
        labelled = []
        for item in items:
            table = item.table
            is_blank = (
                table.is_unlabelled(item.row) if table and table.has_labels else not item.label
            )
            if is_blank or (item.label.lower() in _MISSING and not _has_columns(table)):
                context.account.leave_out([item.path], NO_LABEL)
            else:
                classes.check_path(item)
                labelled.append(item)
        is_paired = len({(i.path, i.label) for i in labelled}) > len({i.path for i in labelled})
        may_split = any(item.table and item.table.has_labels for item in labelled)
        plain = {item.label for item in labelled if not _has_columns(item.table)}
        is_listed = any(isinstance(item.label, Values) for item in labelled)
        separator = _separator(plain, may_split and not is_listed, not is_paired, context)
        kept = dict[str, Item]()
        for item in labelled:
            if _has_columns(table := item.table) and table:
                classes.keep_once(kept, item._replace(label=_marks(table, item.row)))
                continue
            tags = _tags(item.label, separator, context)
            first = kept.get(item.path)
            if first and first.table is table and not (table and table.allows_blank):
                tags = (*_values(kept.pop(item.path).label), *tags)
            is_hot = all(tag.lower() in MARKS for tag in tags)
            label = Values.of(tags if is_hot else sorted(set(tags)))
            classes.keep_once(kept, item._replace(label=label))
        return list(kept.values())

    def of_items(self, items: list[Item], context: ReadContext) -> Labels:
        origin = items[0].table.grid.path if items[0].table else items[0].path
        if len(forms := {_has_columns(item.table) for item in items}) > 1:
            raise UserError(f"{origin}: only some tables have a column for each tag. Use one form.")
        if forms == {True}:
            names, labels = _of_columns(items, origin)
        else:
            rows = [_values(item.label) for item in items]
            names, labels = _of_lists(origin, rows, None, context)
            if items[0].table and items[0].table.grid.class_names:
                stated = classes.in_stated_order(set(names), items[0], context)
                names, labels = stated, TAGS.under(labels, names, stated, origin)
        new = list(map(classes.relabeller(context), names))
        names, labels, _ = TAGS.relabelled(labels, new)
        if forms == {True}:  # a tag that has no column here is unknown, and not absent
            spelt = {spelt_as(name, context.class_names or ()) for name in names}
            lacking = [name for name in context.class_names or () if name not in spelt]
            return [*names, *lacking], np.hstack([labels, TAGS.blank(len(items), lacking)])
        return names, labels

    def of_rows(self, origin: str, rows: Rows, names: Names | None, context: ReadContext) -> Labels:
        array = np.asarray(rows, object if hints.is_ragged(rows) else None)
        if array.ndim == 2 and array.dtype.kind in "biuf" and array.size:
            is_unknown = np.isnan(array.astype(np.float32))
            if np.all(is_unknown | (array == 0) | (array == 1)):
                labels = np.where(is_unknown, UNKNOWN, array).astype(np.int8)
                return _numbered(origin, labels.shape[1], names), labels
            if np.all(np.isin(array, (-1, 0, 1))):
                raise UserError(f"{origin}: has the label -1. Use 0 for no, and NaN for unknown.")
        texts = [as_text(_plain(row)) for row in rows]
        may_split = not any(isinstance(text, Values) for text in texts)
        separator = _separator(set(texts), may_split, True, context)
        return _of_lists(
            origin, [_tags(text, separator, context) for text in texts], names, context
        )

    def of_classes(self, examples: Examples) -> Examples:
        names = examples.class_names
        _check_size(examples.origin, len(examples), len(names))
        hot = (examples.labels[:, None] == np.arange(len(names))).astype(np.int8)
        return classes.with_labels(examples, (names, hot))


def _plain(row: Any) -> Any:
    if isinstance(row, set | frozenset):
        return sorted(row)
    return row.tolist() if isinstance(row, np.ndarray | np.generic) else row


def _values(label: str) -> tuple[str, ...]:
    assert isinstance(label, Values)
    return label.values


def _has_columns(table: Table | None) -> bool:
    return bool(table and (table.label_columns or (table.is_marks and not table.grid.class_names)))


def _marks(table: Table, row: int) -> Values:
    found = table.label_cells(row)
    for name, cell in found.items():
        if cell.lower() not in table.marks:
            raise UserError(
                f"{table.place(row)}: {name} is {cell[:40]!r}. Write 1 or 0, or leave it empty if "
                "it is unknown."
            )
    codes = {True: "1", False: "0", None: ""}
    return Values.of(codes[table.marks[cell.lower()]] for cell in found.values())


def _of_columns(items: list[Item], origin: str) -> Labels:
    headers = {t: list(t.label_cells(0)) for t in dict.fromkeys(i.table for i in items) if t}
    names = list(dict.fromkeys(name for header in headers.values() for name in header))
    _check_size(origin, len(items), len(names))
    places = {table: [names.index(name) for name in header] for table, header in headers.items()}
    labels = TAGS.blank(len(items), names)
    for row, item in zip(labels, items, strict=True):
        assert item.table
        row[places[item.table]] = [int(mark or UNKNOWN) for mark in _values(item.label)]
    return names, labels


def _separator(
    texts: Collection[str], may_split: bool, may_be_space: bool, context: ReadContext
) -> str | None:
    """The stated one, or the first of the usual ones that occurs."""
    if (stated := context.train.label_separator) or not may_split:
        return stated
    known = set(context.class_names or ())
    plain = [text for text in texts if text not in known and cells.listed(text) is None]
    for separator in cells.SEPARATORS[: None if may_be_space else -1]:
        if example := min((text for text in plain if separator in text), default=None):
            if not known:
                context.account.notes.append(
                    f"Tags are separated by {separator!r}, as in {example[:60]!r}; "
                    "train_dataset.label_separator changes that."
                )
            return separator
    return None


def _tags(cell: str, separator: str | None, context: ReadContext) -> tuple[str, ...]:
    if (found := _listed(cell) if type(cell) is str else cells.listed(cell)) is not None:
        return found
    is_whole = cell in (context.class_names or ()) or cell in context.rules.new_names
    return cells.parts(cell, None if is_whole else separator)


_listed = functools.lru_cache(2**16)(cells.listed)


def _of_lists(
    origin: str, rows: Sequence[Sequence[str]], names: Names | None, context: ReadContext
) -> Labels:
    """Of tags, or of their numbers; or of a mark for every tag, if all are so."""
    present = {composed(tag) for tag in {tag for row in rows for tag in row}}
    if len({*map(len, rows)}) == 1 < len(rows[0]) and all(tag.lower() in MARKS for tag in present):
        codes = {tag: UNKNOWN if (m := MARKS[tag.lower()]) is None else int(m) for tag in present}
        labels = np.array([[codes[tag] for tag in row] for row in rows], np.int8)
        return _numbered(origin, len(rows[0]), names), labels
    present.discard("")
    is_numbers = all(tag.isdecimal() for tag in present)
    if names and is_numbers:
        ids = {str(index + (context.first_label or 0)): index for index in range(len(names))}
    else:
        names = names or sorted(present, key=int if is_numbers else None)
        ids = {name: index for index, name in enumerate(names)}
    if odd := sorted(present - set(ids)):
        raise UserError(f"{origin}: has the tag {odd[0]}. Check class_names and first_label.")
    _check_size(origin, len(rows), len(names))
    labels = np.zeros((len(rows), len(names)), np.int8)
    for row, tags in zip(labels, rows, strict=True):
        row[[ids[composed(tag)] for tag in tags if tag]] = 1
    return names, labels


def _numbered(origin: str, width: int, names: Names | None) -> Names:
    if names and len(names) != width:
        raise UserError(f"class_names: lists {len(names)}, but {origin} has {width} tags.")
    return names or [str(index) for index in range(width)]


def _check_size(origin: str, images: int, tags: int) -> None:
    if images * tags > MAX_CELLS:
        raise UserError(
            f"{origin}: {images:,} images x {tags:,} tags is over the limit of {MAX_CELLS:,}. "
            "Check label_column and label_separator."
        )
