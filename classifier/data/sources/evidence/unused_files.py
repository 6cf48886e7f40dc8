"""Files that are not used, and that name most of the images: they may hold labels or splits."""

import os
import re
from collections.abc import Iterator

from classifier.data.sources import unread
from classifier.data.sources.evidence.choice import Choice
from classifier.data.sources.evidence.columns import may_hold_labels, values_of
from classifier.data.sources.layouts import mentions, sidecars
from classifier.data.sources.layouts.layout import Listed, agree, is_many
from classifier.data.sources.layouts.paths import comparable
from classifier.data.sources.layouts.tree import within
from classifier.data.split_names import standard_split, words
from classifier.errors import listing
from classifier.runtime.files import files_at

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
            table = choice.setting(data_dir=each.path, label_column=likely[0])
            raise choice.stop(
                f"{name} lists {count:,} of the images, and may have labels: {listing(likely, 3)}.",
                {f"{likely[0]} holds the labels": table, **_as_it_is(choice)},
            )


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
    if found:
        names = listing((within(path, layout.root) for path in found), 4)
        errors = (str(each.error) for each in layout.listed if each.error and each.path in found)
        why = next(errors, None) or unread.describe(found) or ""
        raise choice.stop(
            f"{names} may hold labels or splits, and would go unused. {why}".strip(),
            _readings(choice, "it holds" if len(found) == 1 else "they hold"),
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
