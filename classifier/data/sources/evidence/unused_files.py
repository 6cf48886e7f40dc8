"""Checks for files and columns that would go unused, though they may hold labels or splits."""

import logging
import os
import re
from collections.abc import Sequence

from classifier.data.sources import unread
from classifier.data.sources.evidence.chosen_layout import ChosenLayout
from classifier.data.sources.evidence.columns import may_hold_labels, values_of
from classifier.data.sources.layouts import mentions, sidecars
from classifier.data.sources.layouts.layout import FoundTable, Item, is_many, is_one_to_one
from classifier.data.sources.layouts.paths import AmbiguousImageFolder, comparable
from classifier.data.sources.layouts.tree import is_under, within
from classifier.data.split_names import standard_split, words
from classifier.errors import UserError, listing
from classifier.runtime.files import files_at

log = logging.getLogger(__name__)
_SIDECAR_EXTENSIONS = (".txt", ".xml", ".json", ".mat", ".csv", ".label", ".lbl")
_SAMPLED_SIDECARS = 9


def check_sidecars(chosen: ChosenLayout) -> None:
    """Stops if most images have an annotation file of their own, which is not read.

    Such files are harmless if they repeat the image's label, as boxes within class folders do.
    """
    if not chosen.is_guessed or _are_labels_stated(chosen):
        return
    files = [path for path in chosen.layout.others if path.lower().endswith(_SIDECAR_EXTENSIONS)]
    by_image = sidecars.by_image(chosen.labels, files)
    if not by_image:
        return
    sample = list(by_image.items())[:: len(by_image) // _SAMPLED_SIDECARS + 1]
    repeating = sum(_mentions_label(sidecar, chosen.labels[image]) for image, sidecar in sample)
    if 2 * repeating <= len(sample):
        example = sample[0][1]
        raise chosen.error(
            f"most images have a file such as {within(example, chosen.layout.root)}, in "
            f"{unread.format_of_sidecar(example)}, which is not read.",
            _convert_or_ignore(chosen, is_one_file=False),
        )


def check_other_columns(chosen: ChosenLayout) -> None:
    """Stops if a table in the folder has an unused column that may be the labels or the splits."""
    if not chosen.is_guessed:
        return
    for table in chosen.layout.found_tables:
        rows = [item for item in table.items if item.table and item.path in chosen.labels]
        count = len({item.path for item in rows})
        lists_many = is_many(count, len(chosen.labels))
        if table.is_beside or not lists_many or mentions.is_harmless(table.path):
            continue
        name = within(table.path, chosen.layout.root)
        columns = _cells_by_column(rows)
        gives_labels = table.path in chosen.layout.label_tables
        if not any(item.split for item in rows):
            _check_unused_splits(chosen, name, columns, gives_labels)
        candidates = [column for column, cells in columns.items() if may_hold_labels(column, cells)]
        if gives_labels or not candidates or _are_labels_stated(chosen):
            continue
        labels = [chosen.labels[item.path] for item in rows]
        repeats_labels = any(
            is_one_to_one(zip(labels, cells, strict=True)) for cells in columns.values()
        )
        if not repeats_labels or len(set(labels)) == 1:
            raise chosen.error(
                f"{name} lists {count:,} of the images, and may have labels in "
                f"{listing(candidates, 3)}.",
                _labels_from_column(chosen, table, candidates[0]) | _ignore(chosen, name),
            )


def _check_unused_splits(
    chosen: ChosenLayout, table_name: str, columns: dict[str, list[str]], gives_labels: bool
) -> None:
    """Stops if the data has no splits, but a table has a column or a name that suggests some."""
    if len(chosen.layout.splits) > 1:
        return
    for column, cells in columns.items():
        values = set(cells)
        if len(values) > 1 and all(map(standard_split, values)):
            as_splits = {f"{column} gives the splits": chosen.flags(split_column=column)}
            raise chosen.error(
                f"the column {column} of {table_name} looks like splits.",
                as_splits | _ignore(chosen, "the column"),
            )
    if not gives_labels and mentions.is_named_for_splits(table_name):
        raise chosen.error(
            f"{table_name} lists many of the images, and may give their splits, but it has no "
            "column of train, validation and test.",
            _convert_or_ignore(chosen, is_one_file=True),
        )


def _cells_by_column(rows: list[Item]) -> dict[str, list[str]]:
    """Returns the rows' cells in the label column, and in each column that has no known use."""
    table = rows[0].table
    assert table
    names = list(table.other_columns())
    if table.label_name:
        names.append(table.label_name)
    return {name: values_of(rows, name) for name in names}


def _labels_from_column(chosen: ChosenLayout, table: FoundTable, column: str) -> dict[str, str]:
    """Returns the reading that takes the labels from one column of a table, with its flags."""
    reading = f"{column} holds the labels"
    if len(chosen.layout.splits) > 1:
        if _can_keep_splits(chosen, table, column):
            return {reading: chosen.flags(layout="tables", label_column=column)}
        reading += f", and the data's splits ({listing(chosen.layout.splits)}) go unused"
    keys = {"data_dir": table.path, "label_column": column}
    if not all(is_under(item.path, os.path.dirname(table.path)) for item in table.items):
        keys["image_dir"] = chosen.layout.root
    return {reading: chosen.flags(**keys)}


def _can_keep_splits(chosen: ChosenLayout, table: FoundTable, column: str) -> bool:
    """Tells whether no other table has the column, and the training split has all its values."""
    for other in chosen.layout.found_tables:
        parsed = other.items[0].table if other.items else None
        if other is not table and parsed and column in parsed.header:
            return False
    training_paths = {item.path for item in chosen.by_split[chosen.split]}
    training_rows = [row for row in table.items if row.path in training_paths]
    return set(values_of(table.items, column)) <= {"", *values_of(training_rows, column)}


def check_unread_files(chosen: ChosenLayout) -> None:
    """Stops if a file that could not be read as a table mentions most of the images."""
    if not chosen.is_guessed:
        return
    layout = chosen.layout
    understood = [table.path for table in layout.found_tables if _is_understood(table, chosen)]
    understood += sidecars.by_image(chosen.labels, layout.others).values()
    # A file with the same stem, such as train.json beside train.txt, is a copy in another format.
    stems = {os.path.splitext(path)[0] for path in understood}
    unread_files = [path for path in layout.others if os.path.splitext(path)[0] not in stems]
    suspects = mentions.likely_label_files(list(chosen.labels), unread_files)
    if _are_labels_stated(chosen):
        suspects = list(filter(mentions.is_named_for_splits, suspects))
    if not suspects:
        return
    for table in layout.found_tables:
        if isinstance(table.error, AmbiguousImageFolder) and table.path in suspects:
            raise _image_folder_error(chosen, table.path, table.error.folders)
    if not _are_labels_stated(chosen):
        numbered = mentions.with_a_line_for_each_image(len(layout.images), unread_files)
        suspects = sorted({*suspects, *numbered})
    names = listing((within(path, layout.root) for path in suspects), 4)
    errors = (str(x.error) for x in layout.found_tables if x.error and x.path in suspects)
    explanation = next(errors, None) or unread.describe(suspects) or ""
    raise chosen.error(
        f"{names} may hold labels or splits, and would go unused. {explanation}".strip(),
        _convert_or_ignore(chosen, is_one_file=len(suspects) == 1),
    )


def _is_understood(table: FoundTable, chosen: ChosenLayout) -> bool:
    """Tells whether a table was read and its purpose is clear.

    A bare list of some of the images is unclear, since it may list one class or one split.
    """
    parsed = table.items[0].table if table.items else None
    if not (table.is_whole and parsed):
        return table.is_whole
    is_bare_list = len(parsed.header) == 1 and not table.items[0].split
    return not is_bare_list or chosen.labels.keys() <= {item.path for item in table.items}


def _image_folder_error(
    chosen: ChosenLayout, table: str, image_folders: Sequence[str]
) -> UserError:
    root = chosen.layout.root
    readings = {
        f"it labels the images in {within(folder, root)}": chosen.flags(image_dir=folder)
        for folder in image_folders
    }
    classes = listing(sorted(set(chosen.labels.values())), 4)
    readings[f"it is not needed, and the classes are {classes}"] = chosen.flags_to_confirm()
    return chosen.error(
        f"the names in {within(table, root)} fit the images of several folders.", readings
    )


def warn_of_unused_splits(chosen: ChosenLayout) -> None:
    """Warns of unused lists of splits when `layout` is stated, since that turns the stops off."""
    layout = chosen.layout
    if not chosen.source.layout or len(layout.splits) > 1:
        return
    unused = [path for path in layout.others if path not in layout.tables]
    named_for_splits = filter(mentions.is_named_for_splits, unused)
    if lists := mentions.likely_label_files(list(chosen.labels), named_for_splits):
        names = listing((within(path, layout.root) for path in lists), 4)
        log.warning(
            f"{layout.path}: the splits that {names} may give are not used, so all the images are "
            "one set. To use them, write a table with the columns path, label and split."
        )


def _convert_or_ignore(chosen: ChosenLayout, is_one_file: bool) -> dict[str, str]:
    """Returns the two readings of files that are not read: they matter, or they do not."""
    if is_one_file:
        return {"it holds labels or splits": unread.WRITE_A_TABLE} | _ignore(chosen, "it")
    return {"they hold labels or splits": unread.WRITE_A_TABLE} | _ignore(chosen, "them")


def _ignore(chosen: ChosenLayout, what: str) -> dict[str, str]:
    return {f"ignore {what}, and use {chosen.layout.description}": chosen.flags_to_confirm()}


def _are_labels_stated(chosen: ChosenLayout) -> bool:
    return bool(chosen.source.label_column or chosen.source.label_pattern)


def _mentions_label(path: str, label: str) -> bool:
    """Tells whether the start of a file has any word of the label that has over two letters."""
    text = comparable(files_at(path).read_range(path, 0, 2**16).decode(errors="replace"))
    return any(re.search(rf"(?<![a-z]){word}", text) for word in words(label) if len(word) > 2)
