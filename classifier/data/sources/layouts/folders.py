"""Labels from the names of folders and of files."""

import collections
import functools
import os
import re
import statistics
from collections.abc import Collection, Iterable, Sequence

from classifier.data.sources.layouts.layout import Item
from classifier.data.sources.layouts.paths import comparable
from classifier.data.sources.layouts.tree import Tree, within
from classifier.data.split_names import HOLDER_WORDS, split_of_folder, standard_split, words

_UNLABELLED = re.compile(
    r"unlabell?ed|no[-_ ]?label|unsup|unknown|unsorted|pred|infer|^new\b|^new_", re.IGNORECASE
)
_NUMBERED = re.compile(r"(.*?[^\W\d_])[-_. ]*\(?\d+\)?\.\w+")
_CAMERAS = {"dsc", "dscn", "dscf", "pxl", "dji", "gopr", "mvimg", "vid", "frame", "screenshot"}


def unwrapped(tree: Tree, folder: str, classes: Collection[str], keeps_split: bool = False) -> str:
    """Looks through folders that only wrap another one, as archives make them."""
    while len(inner := tree.with_images(folder)) == 1:
        child = os.path.join(folder, inner[0])
        is_named = comparable(inner[0]) in classes or (keeps_split and split_of_folder(inner[0]))
        is_most = 2 * len(tree.images(child)) > len(tree.images(folder))
        if is_named or not (is_most and tree.with_images(child)):
            break
        folder = child
    return folder


def by_class(tree: Tree, folder: str) -> list[Item]:
    """All files in its sub-folders: an image is told by its content."""
    items = []
    for path in tree.files(folder):
        name = within(path, folder)
        if "/" in name:
            items.append(Item(path, name, name.partition("/")[0], may_be_litter=True))
    return items


def by_class_with_splits(tree: Tree, folder: str) -> list[Item]:
    """As `by_class`, but cat/train and test/cat are splits, and a copy of the whole is no class."""
    inner = {name: tree.with_images(f"{folder}/{name}") for name in tree.with_images(folder)}
    items = by_class(tree, folder)
    splits = [{standard_split(name) for name in names} for names in inner.values()]
    if (
        splits
        and all("train" in each and None not in each for each in splits)
        and len(splits[0]) > 1
    ):
        return [item._replace(split=standard_split(item.name.split("/")[1])) for item in items]
    nested = {name for name, names in inner.items() if len(set(names) & set(inner) - {name}) > 1}
    items = [item for item in items if item.label not in nested]
    for name in nested:
        if split := split_of_folder(name):
            items += [item._replace(split=split) for item in by_class(tree, f"{folder}/{name}")]
    return items


def with_splits_from_folders(items: list[Item], root: str) -> list[Item]:
    """Gives the items the splits that their folders name, at any depth below `root`.

    The items are returned unchanged if any has a split already, or if the folders may be no splits:
    there is no training folder, and most classes have no validation or test folder either.
    """
    if any(item.split for item in items):
        return items
    named = [split_folder_of(item, root) for item in items]
    splits = [name and split_of_folder(name) for name in named]
    if len(set(splits)) < 2:
        return items
    if "train" in splits:
        if set(splits) <= {"train", None}:
            return items
        # `seg_train` and `seg_test` are splits, but `steam_train` and `blood_test` are not.
        prefixes = {tuple(_other_words(name)) for name in set(named) if name}
        are_splits = len(prefixes) < len(set(splits) - {None}) or () in prefixes
    else:
        classes = {item.label for item in items}
        scored = {
            item.label
            for item, name in zip(items, named, strict=True)
            if name and is_plain_split_name(name)
        }
        are_splits = 2 * len(scored) > len(classes)
    if not are_splits:
        return items
    return [item._replace(split=split) for item, split in zip(items, splits, strict=True)]


def split_folder_of(item: Item, root: str) -> str | None:
    """Returns the first of an item's folders below `root` that is named as a split is."""
    return _split_folder_in(within(item.path, root).rpartition("/")[0], item.label)


@functools.lru_cache(2**14)
def _split_folder_in(folder: str, label: str) -> str | None:
    names = [name for name in folder.split("/") if split_of_folder(name)]
    return next((name for name in names if comparable(name) != comparable(label)), None)


def is_plain_split_name(name: str) -> bool:
    """Tells whether a name can only mean a split, as `test_images` does and `blood_test` not."""
    return split_of_folder(name) is not None and not _other_words(name)


def _other_words(name: str) -> list[str]:
    """Returns the words of a folder's name that name no split and are not generic."""
    return [
        word
        for word in words(name)
        if len(word) > 1 and word not in HOLDER_WORDS and not standard_split(word)
    ]


def by_name(tree: Tree, folder: str, pattern: str | None) -> list[Item]:
    """Without a pattern: `cat.0.jpg` and `great_dane_12.jpg`, if that gives likely classes."""
    items = [Item(path, within(path, folder), "") for path in tree.images(folder)]
    if pattern:
        labelled = (item._replace(label=search(pattern, item.name)) for item in items)
        return [item for item in labelled if item.label]
    matches = ((item, _NUMBERED.fullmatch(item.name.rpartition("/")[2])) for item in items)
    named = [item._replace(label=match[1]) for item, match in matches if match]
    counts = collections.Counter(item.label for item in named)
    likely = {label for label in counts if _may_be_class(label)}
    named = [item for item in named if item.label in likely]
    return named if 2 * len(named) > len(items) and len(named) >= 2 * len(likely) else []


def search(pattern: str, name: str) -> str:
    """The first group, or else the whole match: in the file's name, or else in its path."""
    match = re.search(pattern, name.rpartition("/")[2]) or re.search(pattern, name)
    return (match[min(match.re.groups, 1)] or "") if match else ""


def are_holders(names: Iterable[str]) -> bool:
    """Whether folders such as `images`, or `part_1` and `part_2`, merely hold the files."""
    spelt = {name: tuple(word for word in words(name) if len(word) > 1) for name in names}
    if len(kinds := set(spelt.values())) == 1 and HOLDER_WORDS.intersection(*kinds):
        return True
    return all(split_of_folder(n) or (w and HOLDER_WORDS.issuperset(w)) for n, w in spelt.items())


def has_one_for_each_photo(names: Sequence[str], classes: int) -> bool:
    """Returns whether the images lie in many small, numbered folders, as a photo's copies do."""
    if not names or any(name.count("/") < 2 for name in names):
        return False
    sizes = collections.Counter(name.rpartition("/")[0] for name in names)
    own = [folder.rpartition("/")[2] for folder in sizes]
    templates = {re.sub(r"[0-9a-f-]{8,}|\d+", "0", name) for name in own}
    are_numbered = len(templates) <= max(classes, 3) and all("0" in each for each in templates)
    are_many = len(sizes) >= 2 * classes and 1 < statistics.median(sizes.values()) < len(sizes)
    return are_numbered and are_many and not all(map(split_of_folder, own))


def is_for_prediction(name: str) -> bool:
    return bool(_UNLABELLED.search(name))


def _may_be_class(label: str) -> bool:
    """Not a camera's prefix, a date or a number of a series, as in IMG_20240131_0042.jpg."""
    spelt = words(label)
    is_generic = spelt and (HOLDER_WORDS | _CAMERAS).issuperset(spelt)
    return bool(spelt) and not (is_generic or re.search(r"\d{3}", label))
