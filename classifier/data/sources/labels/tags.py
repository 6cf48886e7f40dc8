"""Reads multi-label tags: any number for each image."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from classifier.data.examples import Examples
from classifier.data.labels import TAGS, UNKNOWN, LabelNames, match_case_insensitively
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
        """Returns the items to use. Each label becomes a list of tags, or of the columns' marks."""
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
        has_row_per_tag = len({(item.path, item.label) for item in labelled}) > len(
            {item.path for item in labelled}
        )
        may_split = any(item.table and item.table.has_labels for item in labelled)
        plain = {item.label for item in labelled if not _has_columns(item.table)}
        is_listed = any(isinstance(item.label, Values) for item in labelled)
        separator = _separator(plain, may_split and not is_listed, not has_row_per_tag, context)
        kept = dict[str, Item]()
        for item in labelled:
            table = item.table
            if table and _has_columns(table):
                classes.keep_once(kept, item._replace(label=_marks(table, item.row)))
                continue
            tags = _split_tags(item.label, separator, context)
            first = kept.get(item.path)
            if first and first.table is table and not (table and table.allows_blank):
                tags = (*_values(kept.pop(item.path).label), *tags)
            is_multi_hot = all(tag.lower() in MARKS for tag in tags)
            label = Values.of(tags if is_multi_hot else sorted(set(tags)))
            classes.keep_once(kept, item._replace(label=label))
        return list(kept.values())

    def of_items(self, items: list[Item], context: ReadContext) -> Labels:
        origin = items[0].table.grid.path if items[0].table else items[0].path
        forms = {_has_columns(item.table) for item in items}
        if len(forms) > 1:
            raise UserError(f"{origin}: only some tables have a column for each tag. Use one form.")
        has_columns = forms == {True}
        if has_columns:
            names, labels = _labels_from_columns(items, origin)
        else:
            rows = [_values(item.label) for item in items]
            names, labels = _labels_from_lists(origin, rows, None, context)
            if items[0].table and items[0].table.grid.class_names:
                stated = classes.in_stated_order(set(names), items[0], context)
                labels = TAGS.under(labels, names, stated, origin)
                names = stated
        new = list(map(classes.relabeller(context), names))
        names, labels, _ = TAGS.relabelled(labels, new)
        if has_columns:
            # A training tag that has no column here is unknown, not absent.
            spelt = {match_case_insensitively(name, context.class_names or ()) for name in names}
            lacking = [name for name in context.class_names or () if name not in spelt]
            return [*names, *lacking], np.hstack([labels, TAGS.blank(len(items), lacking)])
        return names, labels

    def of_rows(
        self, origin: str, rows: Rows, names: LabelNames | None, context: ReadContext
    ) -> Labels:
        array = np.asarray(rows, object if hints.is_ragged(rows) else None)
        if array.ndim == 2 and array.dtype.kind in "biuf" and array.size:
            is_unknown = np.isnan(array.astype(np.float32))
            if np.all(is_unknown | (array == 0) | (array == 1)):
                labels = np.where(is_unknown, UNKNOWN, array).astype(np.int8)
                return _column_names(origin, labels.shape[1], names), labels
            if np.all(np.isin(array, (-1, 0, 1))):
                raise UserError(f"{origin}: has the label -1. Use 0 for no, and NaN for unknown.")
        texts = [as_text(_as_builtin(row)) for row in rows]
        may_split = not any(isinstance(text, Values) for text in texts)
        separator = _separator(set(texts), may_split, True, context)
        return _labels_from_lists(
            origin, [_split_tags(text, separator, context) for text in texts], names, context
        )

    def of_classes(self, examples: Examples) -> Examples:
        names = examples.class_names
        _check_size(examples.origin, len(examples), len(names))
        one_hot = (examples.labels[:, None] == np.arange(len(names))).astype(np.int8)
        return classes.with_labels(examples, (names, one_hot))


def _as_builtin(row: Any) -> Any:
    if isinstance(row, set | frozenset):
        return sorted(row)
    return row.tolist() if isinstance(row, np.ndarray | np.generic) else row


def _values(label: str) -> tuple[str, ...]:
    assert isinstance(label, Values)
    return label.values


def _has_columns(table: Table | None) -> bool:
    """Tells whether the table has a column for each tag."""
    return bool(
        table and (table.label_columns or (table.has_yes_no_labels and not table.grid.class_names))
    )


def _marks(table: Table, row: int) -> Values:
    """Returns a row's cells in the tags' columns as "1", "0", or "" for unknown."""
    label_cells = table.label_cells(row)
    for name, cell in label_cells.items():
        if cell.lower() not in table.marks:
            raise UserError(
                f"{table.place(row)}: {name} is {cell[:40]!r}. Write 1 or 0, or leave it empty if "
                "it is unknown."
            )
    codes = {True: "1", False: "0", None: ""}
    return Values.of(codes[table.marks[cell.lower()]] for cell in label_cells.values())


def _labels_from_columns(items: list[Item], origin: str) -> Labels:
    headers = {
        table: list(table.label_cells(0))
        for table in dict.fromkeys(item.table for item in items)
        if table
    }
    names = list(dict.fromkeys(name for header in headers.values() for name in header))
    _check_size(origin, len(items), len(names))
    indices = {table: [names.index(name) for name in header] for table, header in headers.items()}
    labels = TAGS.blank(len(items), names)
    for row, item in zip(labels, items, strict=True):
        assert item.table
        row[indices[item.table]] = [int(mark or UNKNOWN) for mark in _values(item.label)]
    return names, labels


def _separator(
    texts: Collection[str], may_split: bool, may_be_space: bool, context: ReadContext
) -> str | None:
    """Returns `label_separator`, or else the first common separator in the texts, or None."""
    stated = context.train.label_separator
    if stated or not may_split:
        return stated
    known = set(context.class_names or ())
    plain = [text for text in texts if text not in known and cells.listed(text) is None]
    for separator in cells.SEPARATORS:
        if separator == " " and not may_be_space:
            continue
        if example := min((text for text in plain if separator in text), default=None):
            if not known:
                context.account.notes.append(
                    f"Tags are separated by {separator!r}, as in {example[:60]!r}; "
                    "train_dataset.label_separator changes that."
                )
            return separator
    return None


def _split_tags(cell: str, separator: str | None, context: ReadContext) -> tuple[str, ...]:
    """Splits a cell into tags. A cell that is itself a known label stays whole."""
    # `Values` is a `str` whose list isn't part of its hash, so only plain strings are cached.
    tags = _cached_listed(cell) if type(cell) is str else cells.listed(cell)
    if tags is not None:
        return tags
    is_whole = cell in (context.class_names or ()) or cell in context.rules.new_names
    return cells.parts(cell, None if is_whole else separator)


_cached_listed = functools.lru_cache(2**16)(cells.listed)


def _labels_from_lists(
    origin: str, rows: Sequence[Sequence[str]], names: LabelNames | None, context: ReadContext
) -> Labels:
    """Builds the labels from rows of tag names, of tag numbers, or of multi-hot marks."""
    present = {composed(tag) for tag in {tag for row in rows for tag in row}}
    is_rectangular = len(set(map(len, rows))) == 1 and len(rows[0]) > 1
    if is_rectangular and all(tag.lower() in MARKS for tag in present):
        marks = {tag: MARKS[tag.lower()] for tag in present}
        codes = {tag: UNKNOWN if mark is None else int(mark) for tag, mark in marks.items()}
        labels = np.array([[codes[tag] for tag in row] for row in rows], np.int8)
        return _column_names(origin, len(rows[0]), names), labels
    present.discard("")
    is_numbers = all(tag.isdecimal() for tag in present)
    if names and is_numbers:
        ids = {str(index + (context.first_label or 0)): index for index in range(len(names))}
    else:
        names = names or sorted(present, key=int if is_numbers else None)
        ids = {name: index for index, name in enumerate(names)}
    if unknown := sorted(present - set(ids)):
        raise UserError(
            f"{origin}: has the tag {unknown[0]}, which is not known. Check class_names and "
            "first_label."
        )
    _check_size(origin, len(rows), len(names))
    labels = np.zeros((len(rows), len(names)), np.int8)
    for row, tags in zip(labels, rows, strict=True):
        row[[ids[composed(tag)] for tag in tags if tag]] = 1
    return names, labels


def _column_names(origin: str, width: int, names: LabelNames | None) -> LabelNames:
    """Returns the names of `width` tag columns: `names`, or else their numbers."""
    if names and len(names) != width:
        raise UserError(
            f"class_names: lists {len(names)}, but {origin} has {width} tags. List one name for "
            "each tag."
        )
    return names or [str(index) for index in range(width)]


def _check_size(origin: str, images: int, tags: int) -> None:
    if images * tags > MAX_CELLS:
        raise UserError(
            f"{origin}: {images:,} images x {tags:,} tags is over the limit of {MAX_CELLS:,}. "
            "Check label_column and label_separator."
        )
