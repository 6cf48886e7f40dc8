"""Reads regression targets: one number, or several, for each image."""

from collections.abc import Callable, Sequence

import numpy as np

from classifier.data.account import IGNORED
from classifier.data.examples import Examples
from classifier.data.labels import LabelNames
from classifier.data.sources.context import ReadContext
from classifier.data.sources.labels import cells, classes, hints
from classifier.data.sources.labels.classes import ClassReader, Labels, Rows
from classifier.data.sources.layouts.layout import NO_LABEL, Item
from classifier.data.sources.tables.grid import Values, as_text
from classifier.errors import UserError

_MAX_MAGNITUDE = 1e30  # float32 overflows not far above this.


class NumberReader(ClassReader):
    """Reads a column for each target, lists, and numbers in the names of files or folders."""

    def choose(self, items: list[Item], context: ReadContext) -> list[Item]:
        """Returns the items to use. Each item's label becomes the list of its targets' cells."""
        kept = dict[str, Item]()
        relabel = classes.relabeller(context)
        for item in items:
            table = item.table if item.table and item.table.has_labels else None
            if table and table.label_columns:
                row_cells = tuple(table.label_cells(item.row).values())
            else:
                row_cells = cells.listed(item.label) or (item.label,)
            texts = list(map(relabel, row_cells)) if context.rules.new_names else row_cells
            if None in texts:
                classes.leave_out(item, IGNORED, context)
            elif not (table or item.label):
                context.account.leave_out([item.path], NO_LABEL)
            else:
                classes.check_path(item)
                classes.keep_once(kept, item._replace(label=Values.of(map(str, texts))))
        return list(kept.values())

    def of_items(self, items: list[Item], context: ReadContext) -> Labels:
        table = items[0].table
        rows = [cells.listed(item.label) or () for item in items]
        names = list(table.label_cells(0)) if table and table.has_labels else ["value"]
        separator = table.grid.separator if table else ""
        return _parse_numbers(rows, names, lambda row: classes.place_of(items[row]), separator)

    def of_rows(
        self, origin: str, rows: Rows, names: LabelNames | None, context: ReadContext
    ) -> Labels:
        if not hints.is_ragged(rows):
            rows = np.asarray(rows).reshape(len(rows), -1).tolist()
        texts = [[as_text(value) for value in np.ravel(np.asarray(row, object))] for row in rows]
        return _parse_numbers(texts, names or ["value"], lambda row: f"{origin}, image {row}")

    def of_classes(self, examples: Examples) -> Examples:
        rows = [[name] for name in examples.class_names]
        names, values = _parse_numbers(rows, ["value"], lambda _: examples.origin)
        return classes.with_labels(examples, (names, values[examples.labels]))


def _parse_numbers(
    rows: Sequence[Sequence[str]],
    names: LabelNames,
    place: Callable[[int], str],
    separator: str = "",
) -> Labels:
    """Parses rows of text into targets. `place` names a row in messages.

    `separator` is the table's delimiter, which helps to choose the decimal mark.
    """
    if len(names) == 1 and len(rows[0]) > 1:
        names = [f"{names[0]}_{number}" for number in range(1, len(rows[0]) + 1)]
    for row, row_cells in enumerate(rows):
        if len(row_cells) != len(names):
            raise UserError(f"{place(row)}: has {len(row_cells)} numbers. Give it {len(names)}.")
    labels = np.empty((len(rows), len(names)))
    for target, (name, column) in enumerate(zip(names, zip(*rows, strict=True), strict=True)):
        mark = cells.decimal_mark(column, separator)
        for row, cell in enumerate(column):
            if not mark and ("," in cell or "." in cell):
                raise UserError(
                    f"{place(row)}: {name} is {cell}, and no row shows whether that mark is "
                    "decimal. Save the numbers with another count of decimals, and ungrouped."
                )
            value = cells.number(cell, mark or ".")
            if value is None or abs(value) > _MAX_MAGNITUDE:
                raise UserError(
                    f"{place(row)}: {name} is {repr(cell[:40]) if cell else 'empty'}, which is not "
                    f"a usable number. Correct it, or leave the image out with ignore_labels: "
                    f"[{cell[:40]!r}]."
                )
            labels[row, target] = value
    return names, labels
