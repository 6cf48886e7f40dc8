"""Takes labels and splits from the names of folders and files."""

import collections
import functools
import os
import re
import statistics
from collections.abc import Collection, Iterable, Sequence

from classifier.data.sources.layouts.layout import Item
from classifier.data.sources.layouts.paths import comparable
from classifier.data.sources.layouts.tree import Tree, within
from classifier.data.split_names import GENERIC_WORDS, split_of_folder, standard_split, words

_FOR_PREDICTION = re.compile(
    r"unlabell?ed|no[-_ ]?label|unsup|unknown|unsorted|pred|infer|^new\b|^new_", re.IGNORECASE
)
_LABEL_THEN_NUMBER = re.compile(r"(.*?[^\W\d_])[-_. ]*\(?\d+\)?\.\w+")
_CAMERA_WORDS = {"dsc", "dscn", "dscf", "pxl", "dji", "gopr", "mvimg", "vid", "frame", "screenshot"}


def unwrapped(tree: Tree, folder: str, classes: Collection[str], keeps_split: bool = False) -> str:
    """Descends through folders that only wrap one other folder, as archives make them.

    The descent stops above a folder that is one of the known `classes`, and with `keeps_split`
    above a folder that is named as a split.
    """
    while len(names := tree.folders_with_images(folder)) == 1:
        child = os.path.join(folder, names[0])
        if comparable(names[0]) in classes or (keeps_split and split_of_folder(names[0])):
            break
        has_most_images = 2 * len(tree.images(child)) > len(tree.images(folder))
        if not (has_most_images and tree.folders_with_images(child)):
            break
        folder = child
    return folder


def by_class(tree: Tree, folder: str) -> list[Item]:
    """Labels every file by the first sub-folder that it lies in.

    Files of any name are included, because an image is later recognised by its content.
    """
    items = []
    for path in tree.files(folder):
        name = within(path, folder)
        if "/" in name:
            items.append(Item(path, name, name.partition("/")[0], may_be_non_image=True))
    return items


def by_class_with_splits(tree: Tree, folder: str) -> list[Item]:
    """Labels files as `by_class` does, but takes `cat/train` and `test/cat` for splits.

    A sub-folder that repeats the class folders, such as `copy/cat` and `copy/dog`, is no class.
    """
    inner = {
        name: tree.folders_with_images(f"{folder}/{name}")
        for name in tree.folders_with_images(folder)
    }
    items = by_class(tree, folder)
    splits_by_class = [{standard_split(name) for name in names} for names in inner.values()]
    hold_only_splits = all("train" in splits and None not in splits for splits in splits_by_class)
    if splits_by_class and hold_only_splits and len(splits_by_class[0]) > 1:
        return [item._replace(split=standard_split(item.name.split("/")[1])) for item in items]
    repeating = {name for name, names in inner.items() if len(set(names) & set(inner) - {name}) > 1}
    items = [item for item in items if item.label not in repeating]
    for name in repeating:
        if split := split_of_folder(name):
            items += [item._replace(split=split) for item in by_class(tree, f"{folder}/{name}")]
    return items


def with_splits_from_folders(items: list[Item], root: str) -> list[Item]:
    """Gives the items the splits that their folders name, at any depth below `root`.

    The same list is returned if any item has a split already, or if the folders may be no splits:
    there is no training folder, and most classes have no validation or test folder either.
    """
    if any(item.split for item in items):
        return items
    folder_names = [split_folder_of(item, root) for item in items]
    splits = [name and split_of_folder(name) for name in folder_names]
    if len(set(splits)) < 2 or set(splits) <= {"train", None}:
        return items
    if "train" in splits:
        # `seg_train` and `seg_test` are splits, but `steam_train` and `blood_test` are not.
        prefixes = {tuple(_other_words(name)) for name in set(folder_names) if name}
        are_splits = len(prefixes) < len(set(splits) - {None}) or () in prefixes
    else:
        classes_with_split = {
            item.label
            for item, name in zip(items, folder_names, strict=True)
            if name and is_plain_split_name(name)
        }
        are_splits = 2 * len(classes_with_split) > len({item.label for item in items})
    if not are_splits:
        return items
    return [item._replace(split=split) for item, split in zip(items, splits, strict=True)]


def split_folder_of(item: Item, root: str) -> str | None:
    """Returns the item's first folder below `root` that names a split and is not its label."""
    return _split_folder_in(within(item.path, root).rpartition("/")[0], item.label)


@functools.lru_cache(2**14)
def _split_folder_in(folder: str, label: str) -> str | None:
    names = [name for name in folder.split("/") if split_of_folder(name)]
    return next((name for name in names if comparable(name) != comparable(label)), None)


def is_plain_split_name(name: str) -> bool:
    """Tells whether a name can only mean a split: `test_images` does, and `blood_test` does not."""
    return split_of_folder(name) is not None and not _other_words(name)


def _other_words(name: str) -> list[str]:
    """Returns the words of a folder's name that name no split and are not generic."""
    return [
        word
        for word in words(name)
        if len(word) > 1 and word not in GENERIC_WORDS and not standard_split(word)
    ]


def by_name(tree: Tree, folder: str, pattern: str | None) -> list[Item]:
    """Returns the images that `pattern` finds a label for.

    Without a pattern, the label is the text before the number in names such as `cat.0.jpg` and
    `great_dane_12.jpg`. No image is returned unless that gives most of them a plausible class.
    """
    items = [Item(path, within(path, folder), "") for path in tree.images(folder)]
    if pattern:
        searched = (item._replace(label=search(pattern, item.name)) for item in items)
        return [item for item in searched if item.label]
    matches = ((item, _LABEL_THEN_NUMBER.fullmatch(item.name.rpartition("/")[2])) for item in items)
    labelled = [item._replace(label=match[1]) for item, match in matches if match]
    classes = set(filter(_may_be_class, {item.label for item in labelled}))
    labelled = [item for item in labelled if item.label in classes]
    is_plausible = 2 * len(labelled) > len(items) and len(labelled) >= 2 * len(classes)
    return labelled if is_plausible else []


def search(pattern: str, name: str) -> str:
    """Returns the pattern's first group, or its whole match if it has no group, or else "".

    The pattern is tried on the file name first, and then on the whole relative path.
    """
    match = re.search(pattern, name.rpartition("/")[2]) or re.search(pattern, name)
    return (match[min(match.re.groups, 1)] or "") if match else ""


def are_generic(names: Iterable[str]) -> bool:
    """Tells whether folder names only say where files are kept, as `images` and `part_1` do."""
    words_by_name = {name: tuple(word for word in words(name) if len(word) > 1) for name in names}
    distinct = set(words_by_name.values())
    if len(distinct) == 1 and GENERIC_WORDS.intersection(*distinct):
        return True
    return all(
        split_of_folder(name) or (name_words and GENERIC_WORDS.issuperset(name_words))
        for name, name_words in words_by_name.items()
    )


def has_a_folder_for_each_photo(names: Sequence[str], class_count: int) -> bool:
    """Tells whether the images lie in many small, numbered folders, as a photo's copies do."""
    if not names or any(name.count("/") < 2 for name in names):
        return False
    sizes = collections.Counter(name.rpartition("/")[0] for name in names)
    folder_names = [folder.rpartition("/")[2] for folder in sizes]
    templates = {re.sub(r"[0-9a-f-]{8,}|\d+", "0", name) for name in folder_names}
    are_numbered = len(templates) <= max(class_count, 3) and all("0" in x for x in templates)
    are_many = len(sizes) >= 2 * class_count and 1 < statistics.median(sizes.values()) < len(sizes)
    return are_numbered and are_many and not all(map(split_of_folder, folder_names))


def is_for_prediction(name: str) -> bool:
    """Tells whether a folder's name suggests images that are still to be classified."""
    return bool(_FOR_PREDICTION.search(name))


def _may_be_class(label: str) -> bool:
    """Rules out a camera's prefix, a date and a serial number, as in IMG_20240131_0042.jpg."""
    label_words = words(label)
    if not label_words or (GENERIC_WORDS | _CAMERA_WORDS).issuperset(label_words):
        return False
    return not re.search(r"\d{3}", label)
