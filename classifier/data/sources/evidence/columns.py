"""Checks whether the right column of a table was taken for the labels."""

import re
from collections.abc import Iterator, Sequence

from classifier.config.suggesting import as_flags
from classifier.data.sources.evidence.chosen_layout import ChosenLayout
from classifier.data.sources.layouts.layout import Item, is_one_to_one
from classifier.data.sources.tables.table import Table, is_group_name, marked_split
from classifier.data.split_names import words
from classifier.errors import listing

# A column with one of these words in its name holds no labels.
_METADATA_WORDS = {
    *("width", "height", "w", "h", "size", "bytes", "channels", "depth", "mode", "format"),
    *("license", "licence", "url", "date", "time", "fold", "x", "xmin", "ymin", "xmax", "ymax"),
}
_PREDICTION_NAME = re.compile(r"pred|guess|suggest|model", re.IGNORECASE)
_LABEL_NAME = re.compile(
    r"label|class|correct|true|truth|clean|nois|final|review|choice", re.IGNORECASE
)
_NUMBER_OR_BOOLEAN = re.compile(r"[-\d.]+|true|false|yes|no")


def check_second_label_column(chosen: ChosenLayout) -> None:
    """Stops if another column has the label's values, but differs from it in some rows."""
    for table, items in _tables_with_guessed_label(chosen):
        labels = [str(item.label) for item in items]
        for column in table.spare_columns():
            cells = values_of(items, column)
            if not _is_rival(table, column, labels, cells):
                continue
            reading = f"{column} is the label"
            flags = chosen.flags(label_column=column)
            if "" in cells and not table.allows_blank:
                ignored = [*(chosen.context.train.ignore_labels or ()), ""]
                reading += f", and its {cells.count(''):,} empty rows go unused"
                flags += " " + as_flags({"train_dataset.ignore_labels": ignored})
            differing = sum(
                cell not in ("", label) for label, cell in zip(labels, cells, strict=True)
            )
            raise chosen.error(
                f"both {table.label_name} and {column} may be the label, and they differ in "
                f"{differing:,} rows.",
                {
                    reading: flags,
                    f"{table.label_name} is the label": chosen.flags(label_column=table.label_name),
                },
                table.grid.path,
            )


def _is_rival(table: Table, column: str, labels: list[str], cells: list[str]) -> bool:
    """Tells whether a column could be the label as well as the column that was taken."""
    pairs = [(label, cell) for label, cell in zip(labels, cells, strict=True) if cell]
    if _PREDICTION_NAME.search(column) or all(label == cell for label, cell in pairs):
        return False
    values = {cell for _, cell in pairs}
    has_same_values = 2 * len(values & set(labels)) >= len(values)
    # Numbers and booleans coincide by chance, so they count only in a column named as labels are.
    are_words = not all(_NUMBER_OR_BOOLEAN.fullmatch(value.lower()) for value in values)
    if has_same_values and (are_words or _LABEL_NAME.search(column)):
        return True
    # In Label Studio's export, `label` may be an imported guess, and another column the answer.
    is_answer = table.is_label_studio_export and may_hold_labels(column, cells)
    return is_answer and not is_one_to_one(pairs)


def check_label_among_tags(chosen: ChosenLayout) -> None:
    """Stops if a column called `label` or `Y` holds only yes and no, as other columns do."""
    are_tags_asked = chosen.context.labels == "tags"
    for table, _ in _tables_with_guessed_label(chosen):
        spare = table.spare_columns()
        binary = [x for x, index in spare.items() if table.is_binary(index) and not marked_split(x)]
        are_all_binary = len(binary) == len(spare) > 1
        if table.has_yes_no_labels and binary and (are_tags_asked or are_all_binary):
            tags = [name for name in table.header if name in (*binary, table.label_name)]
            task = "" if are_tags_asked else "--set task=multilabel "
            only_label = chosen.flags(label_column=table.label_name)
            raise chosen.error(
                f"the column {table.label_name} holds only yes and no, and so do "
                f"{listing(binary, 4)}.",
                {
                    "each column is a tag": task + chosen.flags(label_column=tags),
                    f"only {table.label_name} is the label": only_label,
                },
                table.grid.path,
            )


def check_minus_one(chosen: ChosenLayout) -> None:
    """Stops at the label -1 beside numbered classes, since it may mark images without a label."""
    context = chosen.context
    if chosen.split != "train" or context.labels != "classes" or "-1" in context.rules.new_names:
        return
    labels = {item.label for item in chosen.by_split["train"]} - {""}
    others = labels - {"-1"}
    if "-1" in labels and len(others) > 1 and all(map(str.isdecimal, others)):
        raise chosen.error(
            f"has the label -1 beside {listing(sorted(others, key=int), 4)}.",
            {
                "-1 means no label": as_flags({"train_dataset.ignore_labels": ["-1"]}),
                "-1 is a class": as_flags({"train_dataset.rename_labels": {"-1": "-1"}}),
                "the labels are numbers to predict": as_flags({"task": "regression"}),
            },
        )


def may_hold_labels(column: str, cells: Sequence[str]) -> bool:
    """Tells whether a column's values repeat as classes do, and its name suggests nothing else."""
    if _METADATA_WORDS & set(words(column)) or marked_split(column):
        return False
    if is_group_name(column) and not _LABEL_NAME.search(column) and "categ" not in column:
        return False
    distinct = set(cells) - {""}
    has_fractions = any(re.fullmatch(r"-?\d*\.\d*[1-9]\d*", cell) for cell in distinct)
    return 1 < len(distinct) <= len(cells) / 2 and not has_fractions


def values_of(items: Sequence[Item], column: str) -> list[str]:
    """Returns the items' cells in a column. A cell is empty if its sheet lacks the column."""
    tables = {item.table for item in items}
    indices = {x: x.header.index(column) for x in tables if x and column in x.header}
    return [
        item.table.rows[item.row][1][indices[item.table]] if item.table in indices else ""
        for item in items
    ]


def _tables_with_guessed_label(chosen: ChosenLayout) -> Iterator[tuple[Table, list[Item]]]:
    """Yields each table whose label column was guessed, with the items that it labels."""
    if chosen.source.label_column or chosen.source.label_pattern:
        return
    by_table = dict[Table, list[Item]]()
    for item in chosen.items:
        if item.table and not item.may_be_non_image:
            by_table.setdefault(item.table, []).append(item)
    for table, items in by_table.items():
        is_guessed = table.label_name and table.label_name not in table.grid.label_columns
        if is_guessed and items[0].label == table.label(items[0].row):
            yield table, items
