"""Files that are not used, and that name most of the images: they may hold labels or splits."""

import logging
import os
import re
from collections.abc import Iterator, Sequence

from classifier.data.sources import unread
from classifier.data.sources.evidence.choice import Choice
from classifier.data.sources.evidence.columns import may_hold_labels, values_of
from classifier.data.sources.layouts import mentions, sidecars
from classifier.data.sources.layouts.layout import Listed, agree, is_many
from classifier.data.sources.layouts.paths import AmbiguousImageFolder, comparable
from classifier.data.sources.layouts.tree import is_under, within
from classifier.data.split_names import standard_split, words
from classifier.errors import UserError, listing
from classifier.runtime.files import files_at

log = logging.getLogger(__name__)
_SIDECARS = (".txt", ".xml", ".json", ".mat", ".csv", ".label", ".lbl")
_SAMPLED_SIDECARS = 9


def one_for_each_image(choice: Choice) -> None:
    """Such files are harmless if they repeat the label, as the boxes of class folders do."""
    if not choice.is_guessed or _are_labels_stated(choice):
        return
    candidates = [path for path in choice.layout.others if path.lower().endswith(_SIDECARS)]
    if not (candidates and (beside := sidecars.of_most(choice.labels, candidates))):
        return
    some = list(beside.items())[:: len(beside) // _SAMPLED_SIDECARS + 1]
    if 2 * sum(_has_words_of(choice.labels[image], path) for image, path in some) <= len(some):
        example = some[0][1]
        raise choice.stop(
            f"most images have a file such as {within(example, choice.layout.root)}, in "
            f"{unread.format_of_sidecar(example)}, which is not read.",
            _readings(choice, "they hold"),
        )


def tables_with_other_labels(choice: Choice) -> None:
    """A table that was read has a column that may be the labels or the splits, and is neither."""
    for each in choice.layout.listed if choice.is_guessed else ():
        rows = [item for item in each.items if item.table and item.path in choice.labels]
        count = len({item.path for item in rows})
        if (
            each.is_beside
            or not is_many(count, len(choice.labels))
            or mentions.is_harmless(each.path)
        ):
            continue
        name = within(each.path, choice.layout.root)
        columns, gives_labels = (
            dict(_columns(each, choice)),
            each.path in choice.layout.label_tables,
        )
        if not any(item.split for item in rows):
            _check_splits(choice, name, columns, gives_labels)
        ours = [choice.labels[item.path] for item in rows]
        likely = [name for name, cells in columns.items() if may_hold_labels(name, cells)]
        if gives_labels or not likely or _are_labels_stated(choice):
            continue
        has_ours = any(agree(zip(ours, cells, strict=True)) for cells in columns.values())
        if not has_ours or len(set(ours)) == 1:
            raise choice.stop(
                f"{name} lists {count:,} of the images, and may have labels: {listing(likely, 3)}.",
                _labels_from_column(choice, each, likely[0]) | _as_it_is(choice),
            )


def _labels_from_column(choice: Choice, listed: Listed, column: str) -> dict[str, str]:
    """Returns the reading that takes the labels from one column of a table, with its flags."""
    reading = f"{column} holds the labels"
    if len(choice.layout.splits) > 1:
        if _can_keep_splits(choice, listed, column):
            return {reading: choice.setting(layout="tables", label_column=column)}
        reading += f", and the data's splits ({listing(map(str, choice.layout.splits))}) go unused"
    keys = {"data_dir": listed.path, "label_column": column}
    if not all(is_under(item.path, os.path.dirname(listed.path)) for item in listed.items):
        keys["image_dir"] = choice.layout.root
    return {reading: choice.setting(**keys)}


def _can_keep_splits(choice: Choice, listed: Listed, column: str) -> bool:
    """Tells whether no other table has the column, and the training split has all its values."""
    others = [other for other in choice.layout.listed if other is not listed and other.items]
    if any(column in table.header for other in others if (table := other.items[0].table)):
        return False
    training_paths = {item.path for item in choice.by_split[choice.split]}
    training_rows = [row for row in listed.items if row.path in training_paths]
    return set(values_of(listed.items, column)) <= {"", *values_of(training_rows, column)}


def others_that_name_the_images(choice: Choice) -> None:
    """A file that could not be read as a table is searched for the images' names."""
    if not choice.is_guessed:
        return
    layout = choice.layout
    read = {each.path for each in layout.listed if _is_understood(each, choice)}
    copies = {os.path.splitext(path)[0] for path in read}  # the same list in another format
    copies |= {
        os.path.splitext(x)[0] for x in sidecars.of_most(choice.labels, layout.others).values()
    }
    unread_files = [path for path in layout.others if os.path.splitext(path)[0] not in copies]
    found = mentions.likely_labels(list(choice.labels), unread_files)
    if _are_labels_stated(choice):
        found = list(filter(mentions.is_named_for_splits, found))
    for table in layout.listed:
        if isinstance(table.error, AmbiguousImageFolder) and table.path in found:
            raise _which_image_folder(choice, table.path, table.error.folders)
    if found:
        if not _are_labels_stated(choice):
            numbered = mentions.with_a_line_for_each_image(len(layout.images), unread_files)
            found = sorted({*found, *numbered})
        names = listing((within(path, layout.root) for path in found), 4)
        errors = (str(each.error) for each in layout.listed if each.error and each.path in found)
        why = next(errors, None) or unread.describe(found) or ""
        raise choice.stop(
            f"{names} may hold labels or splits, and would go unused. {why}".strip(),
            _readings(choice, "it holds" if len(found) == 1 else "they hold"),
        )


def _which_image_folder(choice: Choice, table: str, image_folders: Sequence[str]) -> UserError:
    root = choice.layout.root
    readings = {
        f"it labels the images in {within(folder, root)}": choice.setting(image_dir=folder)
        for folder in image_folders
    }
    classes = listing(sorted(set(choice.labels.values())), 4)
    readings[f"it is not needed, and the classes are {classes}"] = choice.as_it_is()
    return choice.stop(
        f"the names in {within(table, root)} fit the images of several folders.", readings
    )


def warn_of_unused_splits(choice: Choice) -> None:
    """Warns of lists of splits that a stated `layout` leaves unused, since it prevents the stop."""
    layout = choice.layout
    if not choice.source.layout or len(layout.splits) > 1:
        return
    unused = [path for path in layout.others if path not in layout.tables]
    named = filter(mentions.is_named_for_splits, unused)
    if lists := mentions.likely_labels(list(choice.labels), named):
        names = listing((within(path, layout.root) for path in lists), 4)
        log.warning(
            f"{layout.path}: the splits that {names} may give are not used, so all the images are "
            "one set. To use them, write a table with the columns path, label and split."
        )


def _is_understood(listed: Listed, choice: Choice) -> bool:
    """A bare list of some of the images is not: it may be those of a class or of a split."""
    if not (listed.is_whole and listed.items and (table := listed.items[0].table)):
        return listed.is_whole
    is_bare = len(table.header) == 1 and not listed.items[0].split
    return not is_bare or choice.labels.keys() <= {item.path for item in listed.items}


def _check_splits(
    choice: Choice, name: str, columns: dict[str, list[str]], gives_labels: bool
) -> None:
    if len(choice.layout.splits) > 1:
        return
    for column, cells in columns.items():
        if len(set(cells)) > 1 and all(map(standard_split, set(cells))):
            raise choice.stop(
                f"the column {column} of {name} looks like splits.",
                {"it is": choice.setting(split_column=column), **_as_it_is(choice)},
            )
    if not gives_labels and mentions.is_named_for_splits(name):
        raise choice.stop(
            f"{name} lists many of the images, and may give their splits, but not in a column of "
            "train, validation and test.",
            _readings(choice, "it holds"),
        )


def _columns(listed: Listed, choice: Choice) -> Iterator[tuple[str, list[str]]]:
    """Yields each column but the paths, with its cells for the images that are used."""
    rows = [item for item in listed.items if item.table and item.path in choice.labels]
    table = rows[0].table
    assert table
    for name in [*table.other_columns(), *filter(None, [table.label_name])]:
        yield name, values_of(rows, name)


def _readings(choice: Choice, they_hold: str) -> dict[str, str]:
    return {f"{they_hold} labels or splits": unread.WRITE_A_TABLE, **_as_it_is(choice)}


def _as_it_is(choice: Choice) -> dict[str, str]:
    return {f"go by {choice.layout.description} alone": choice.as_it_is()}


def _are_labels_stated(choice: Choice) -> bool:
    return bool(choice.source.label_column or choice.source.label_pattern)


def _has_words_of(label: str, path: str) -> bool:
    text = comparable(files_at(path).read_range(path, 0, 2**16).decode(errors="replace"))
    return any(re.search(rf"(?<![a-z]){word}", text) for word in words(label) if len(word) > 2)
