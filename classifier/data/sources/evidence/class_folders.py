"""Checks whether the right level of folders was taken for the classes and for the splits."""

import collections
import os
from collections.abc import Iterable
from typing import NamedTuple

from classifier.data.images.formats import is_image_name
from classifier.data.sources.evidence.chosen_layout import ChosenLayout
from classifier.data.sources.layouts import folders
from classifier.data.sources.layouts.layout import Item, is_many
from classifier.data.sources.layouts.tree import is_under, within
from classifier.data.split_names import split_of_folder
from classifier.errors import listing

_SubFolders = dict[str, set[str]]  # the names of the sub-folders of each class folder


class _SubFolderPatterns(NamedTuple):
    """Holds the regular expressions that make an image's sub-folder its label, or its group."""

    label: str
    group: str


def check_sub_folders(chosen: ChosenLayout) -> None:
    """Stops if the class folders hold only sub-folders, which could be the classes themselves."""
    source = chosen.source
    images = chosen.layout.images
    if not chosen.is_guessed or chosen.split != "train":
        return
    if source.group_pattern or source.group_column:
        return
    training = [item for item in chosen.by_split["train"] if item.path in images]
    if not _lie_in_sub_folders(training):
        return
    sub_folders = _sub_folders_by_class(training)
    split_to_train_on = None
    if not _has_several(sub_folders):
        # In data for anomaly detection, only the test split has more than one kind of image.
        by_split = {
            name: _sub_folders_by_class(item for item in split.items if item.path in images)
            for name, split in chosen.layout.splits.items()
        }
        other_split = next((name for name in by_split if _has_several(by_split[name])), None)
        if other_split is None:
            return
        if len(set[str]().union(*sub_folders.values())) < 2:
            split_to_train_on = other_split
        sub_folders = by_split[other_split]
    names = set[str]().union(*sub_folders.values())
    nested = [item.name for item in training if item.name.count("/") > 1]
    do_names_recur = 2 * len(names) <= sum(map(len, sub_folders.values())) + len(names) // 2
    if not do_names_recur and folders.has_a_folder_for_each_photo(nested, len(sub_folders)):
        return

    patterns = _patterns_for_sub_folders([item.name for item in training])
    inner = f"the classes are {listing(sorted(names), 4)}"
    if split_to_train_on:
        inner += f", which only {split_to_train_on} has, so train on that split"
        readings = {inner: chosen.flags(label_pattern=patterns.label, split=split_to_train_on)}
    else:
        readings = {inner: chosen.flags(label_pattern=patterns.label)}
    outer = listing(sorted(sub_folders), 4)
    if len({item.label for item in training}) > 1:
        as_groups = (
            f"the classes are {outer}, and each sub-folder is one patient, video or the like"
        )
        as_nothing = f"the classes are {outer}, and the sub-folders mean nothing"
        readings[as_groups] = chosen.flags(group_pattern=patterns.group)
        readings[as_nothing] = chosen.flags_to_confirm()
    strays = "" if len(nested) == len(training) else ", apart from a few images"
    raise chosen.error(f"each of {outer} holds only sub-folders{strays}.", readings)


def _lie_in_sub_folders(items: list[Item]) -> bool:
    """Tells whether each class folder has its images in sub-folders, apart from a few strays."""
    if not all(item.may_be_non_image for item in items):
        return False
    totals = collections.Counter(item.label for item in items)
    strays = collections.Counter(item.label for item in items if item.name.count("/") < 2)
    has_flat_class = any(is_many(count, totals[label]) for label, count in strays.items())
    return 2 * strays.total() < len(items) and not has_flat_class


def _sub_folders_by_class(items: Iterable[Item]) -> _SubFolders:
    """Returns the sub-folders of each class folder, without generic names such as `images`."""
    sub_folders = collections.defaultdict[str, set[str]](set)
    for folder in {item.name.rpartition("/")[0] for item in items if item.may_be_non_image}:
        class_name, *inner = folder.split("/")
        sub_folders[class_name].update(name for name in inner if not folders.are_generic([name]))
    return sub_folders


def _has_several(sub_folders: _SubFolders) -> bool:
    return any(len(names) > 1 for names in sub_folders.values())


def _patterns_for_sub_folders(names: list[str]) -> _SubFolderPatterns:
    """Returns a `label_pattern` and a `group_pattern` that pick the images' sub-folders.

    The patterns skip generic folders, such as `train` above the sub-folder or `images` below it.
    """
    paths = [folder.split("/") for folder in {name.rpartition("/")[0] for name in names}]
    levels_above = list[int]()
    levels_below = list[int]()
    for path in paths:
        levels = [n for n in range(1, len(path)) if not folders.are_generic([path[n]])]
        if levels:
            levels_above.append(levels[0])
            levels_below.append(len(path) - 1 - levels[-1])
    label = "([^/]+)/" + "[^/]+/" * min(levels_below, default=0) + "[^/]+$"
    group_folder = "[^/]+/" * min(levels_above, default=1) + "[^/]+"
    if len(levels_above) < len(paths):  # A stray image gets no label, and is a group of its own.
        return _SubFolderPatterns(f"^.+/{label}", f"^({group_folder}|.+/.+)")
    return _SubFolderPatterns(label, f"^({group_folder})/")


def check_single_training_class(chosen: ChosenLayout) -> None:
    """Stops if the training split has one class and another split has several, as in MVTec AD."""
    if chosen.split != "train" or chosen.context.labels != "classes":
        return
    classes = classes_of(chosen.by_split["train"])
    if len(classes) != 1 or chosen.context.train.environments:
        return
    for name, split in chosen.layout.splits.items():
        other_classes = classes_of(split.items)
        if name and len(other_classes) > 1:
            raise chosen.error(
                f"the training split has only the class {listing(classes)}, and a classifier needs "
                f"two or more. The split {name} has {listing(sorted(other_classes), 4)}.",
                {f"train on {name}, and hold out a part of it": chosen.flags(split=name)},
            )


def classes_of(items: list[Item]) -> set[str]:
    """Returns the items' labels, without folders such as `labels` whose files are no images."""
    return {
        item.label
        for item in items
        if not item.may_be_non_image
        or is_image_name(item.path)
        or not os.path.splitext(item.path)[1]
    } - {""}


def check_split_folders_in_training_data(chosen: ChosenLayout) -> None:
    """Stops if training images lie in a folder such as `test`, which was not taken for a split."""
    if not chosen.is_guessed or chosen.split != "train":
        return
    images = chosen.layout.images
    items = [item for item in chosen.by_split["train"] if not item.split and item.path in images]
    if not items:
        return
    root = _common_folder(items)  # A folder that holds all the images is no split.
    paths = []
    names = set[str]()
    for item in items:
        name = folders.split_folder_of(item, root)
        if name and folders.is_plain_split_name(name) and split_of_folder(name) != "train":
            paths.append(item.path)
            names.add(name)
    if paths:
        raise chosen.error(
            f"{len(paths):,} of the training images lie in folders called "
            f"{listing(sorted(names))}, such as {within(paths[0], chosen.layout.root)}.",
            {
                "leave them out": chosen.how_to_exclude([f"*/{name}/*" for name in sorted(names)]),
                "train on them": chosen.flags_to_confirm(),
            },
        )


def _common_folder(items: list[Item]) -> str:
    """Returns the deepest folder that holds all the items. `commonpath` would break `gs://`."""
    folder = os.path.dirname(items[0].path)
    for item in items:
        while not is_under(item.path, folder) and folder != os.path.dirname(folder):
            folder = os.path.dirname(folder)
    return folder
