"""Evidence in the table that gives the labels."""

import re
from collections.abc import Iterator, Sequence

from classifier.config.suggesting import as_flags
from classifier.data.sources.evidence.choice import Choice
from classifier.data.sources.layouts.layout import Item, agree
from classifier.data.sources.tables.table import Table, is_group_name, marked_split
from classifier.data.split_names import words
from classifier.errors import listing

_MEASURES = {"width", "height", "w", "h", "size", "bytes", "channels", "depth", "mode", "format"}
_BOOKKEEPING = {
    "license",
    "licence",
    "url",
    "date",
    "time",
    "fold",
    "x",
    "xmin",
    "ymin",
    "xmax",
    "ymax",
}
_GUESSES = re.compile(r"pred|guess|suggest|model", re.IGNORECASE)
_LABELS = re.compile(
    r"label|class|correct|true|truth|clean|nois|final|review|choice", re.IGNORECASE
)


def two_for_the_label(choice: Choice) -> None:
    """Another column has the label's values, but not in the same rows, as corrections have."""
    for table, items in _label_tables(choice):
        ours = [str(item.label) for item in items]
        for name in table.spare_columns():
            cells = values_of(items, name)
            pairs = [(a, b) for a, b in zip(ours, cells, strict=True) if b]
            if not pairs or _GUESSES.search(name) or all(a == b for a, b in pairs):
                continue
            theirs = {cell for _, cell in pairs}
            has_same_values = 2 * len(theirs & set(ours)) >= len(theirs)
            are_words = not all(
                re.fullmatch(r"[-\d.]+|true|false|yes|no", x.lower()) for x in theirs
            )
            is_rival = has_same_values and (are_words or _LABELS.search(name))
            is_answer = table.is_label_studios and may_hold_labels(name, cells) and not agree(pairs)
            if is_rival or is_answer:
                differing = sum(a != b for a, b in pairs)
                readings = {f"{name} is": choice.setting(label_column=name)}
                if len(pairs) < len(cells) and not table.allows_blank:
                    ignored = [*(choice.context.train.ignore_labels or ()), ""]
                    flags = as_flags({"train_dataset.ignore_labels": ignored})
                    reading = f"{name} is, and its {len(cells) - len(pairs):,} empty rows go unused"
                    readings = {reading: f"{choice.setting(label_column=name)} {flags}"}
                readings[f"{table.label_name} is"] = choice.setting(label_column=table.label_name)
                raise choice.stop(
                    f"both {table.label_name} and {name} may be the label, and they differ in "
                    f"{differing:,} rows.",
                    readings,
                    table.grid.path,
                )


def tag_taken_for_the_label(choice: Choice) -> None:
    """A column called `label` or `Y` has only yes and no, and so have others."""
    for table, _ in _label_tables(choice):
        others = [name for name, at in table.spare_columns().items() if table.is_binary(at)]
        others = [name for name in others if not marked_split(name)]
        are_tags_asked = choice.context.labels == "tags"
        are_all = len(others) == len(table.spare_columns()) > 1
        if table.is_marks and others and (are_tags_asked or are_all):
            every = [name for name in table.header if name in (*others, table.label_name)]
            task = "" if are_tags_asked else "--set task=multilabel "
            raise choice.stop(
                f"{table.label_name} holds only yes and no, and so do {listing(others, 4)}.",
                {
                    "each is a tag": task + choice.setting(label_column=every),
                    f"only {table.label_name} is the label": choice.setting(
                        label_column=table.label_name
                    ),
                },
                table.grid.path,
            )


def minus_one_as_a_class(choice: Choice) -> None:
    """Beside classes that are numbered from 0, it may mark the images without a label."""
    context, labels = choice.context, {item.label for item in choice.by_split[choice.split]} - {""}
    if choice.split != "train" or context.labels != "classes" or "-1" in context.rules.new_names:
        return
    rest = labels - {"-1"}
    if "-1" in labels and len(rest) > 1 and all(map(str.isdecimal, rest)):
        raise choice.stop(
            f"has the label -1 beside {listing(sorted(rest, key=int), 4)}.",
            {
                "it means no label": as_flags({"train_dataset.ignore_labels": ["-1"]}),
                "it is a class": as_flags({"train_dataset.rename_labels": {"-1": "-1"}}),
                "the labels are numbers": as_flags({"task": "regression"}),
            },
        )


def may_hold_labels(column: str, cells: Sequence[str]) -> bool:
    """Returns whether its values repeat as classes do, and its name suggests nothing else."""
    distinct = set(cells) - {""}
    is_other = (_MEASURES | _BOOKKEEPING) & set(words(column)) or marked_split(column)
    if is_other or (is_group_name(column) and not _LABELS.search(column) and "categ" not in column):
        return False
    are_fractions = any(re.fullmatch(r"-?\d*\.\d*[1-9]\d*", cell) for cell in distinct)
    return 1 < len(distinct) <= len(cells) / 2 and not are_fractions


def values_of(items: Sequence[Item], column: str) -> list[str]:
    """Returns the items' cells in that column, which are empty where a sheet lacks it."""
    places = {
        x: x.header.index(column) for x in {i.table for i in items} if x and column in x.header
    }
    return [i.table.rows[i.row][1][places[i.table]] if i.table in places else "" for i in items]


def _label_tables(choice: Choice) -> Iterator[tuple[Table, list[Item]]]:
    """Yields each table whose label's column was found by its name, and the rows that it labels."""
    if choice.source.label_column or choice.source.label_pattern:
        return
    by_table = dict[Table, list[Item]]()
    for item in choice.items:
        if item.table and not item.may_be_litter:
            by_table.setdefault(item.table, []).append(item)
    for table, items in by_table.items():
        is_by_name = table.label_name and table.label_name not in table.grid.label_columns
        if is_by_name and items[0].label == table.label(items[0].row):
            yield table, items
