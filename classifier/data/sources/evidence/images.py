"""Evidence in which images there are, and where they lie."""

import collections
import logging
import os
from collections.abc import Iterable

from classifier.config.suggesting import as_flags
from classifier.data.account import EXPECTED, by_reason
from classifier.data.images.formats import is_image_name
from classifier.data.rules import exclude_file
from classifier.data.sources import unread
from classifier.data.sources.evidence.choice import Choice
from classifier.data.sources.layouts import finding, folders, masks
from classifier.data.sources.layouts.layout import NO_LABEL, Item, is_many
from classifier.data.sources.layouts.masks import Masks
from classifier.data.sources.layouts.tree import is_under, within
from classifier.data.split_names import split_of_folder
from classifier.errors import UserError, listing
from classifier.runtime.files import files_at

log = logging.getLogger(__name__)
_SAMPLED_NAMES = 50


def masks_among_them(choice: Choice) -> None:
    """Those that are called masks have been left out already."""
    if not (found := masks_in(choice)):
        return
    fix = _exclude_setting(choice, [each.kind.pattern for each in found])
    if choice.source.layout:
        log.warning(masks_found(choice, found, f"To leave them out: {fix}"))
        return
    others = f"\n  they are images to learn from: {choice.as_it_is()}" if choice.is_guessed else ""
    raise masks_found(
        choice, found, f"Say what is meant:\n  they are {found[0].role}: {fix}{others}"
    )


def masks_in(choice: Choice) -> list[Masks]:
    return [each for each in choice.layout.masks if any(x in choice.labels for x in each.paths)]


def masks_found(choice: Choice, found: list[Masks], fix: str) -> UserError:
    count = sum(len(each.paths) for each in found)
    mask, photo = (within(path, choice.layout.root) for path in found[0].example)
    return UserError(
        f"{choice.layout.path}: {count:,} of its images look like the {found[0].role} of others, "
        f"as {mask} does beside {photo}. {fix}"
    )


def namesakes_elsewhere(choice: Choice) -> None:
    """A named table has bare names, and a second folder has images with those too."""
    source, tree = choice.source, choice.context.tree
    items = choice.items[:: len(choice.items) // _SAMPLED_NAMES + 1]
    is_named_table = items and items[0].table and items[0].table.grid.path == choice.layout.path
    if not is_named_table or source.image_dir or source.builder not in ("csv", "folder"):
        return
    if any("/" in item.name for item in items) or not files_at(source.folder).exists(source.folder):
        return
    home, ours = os.path.dirname(choice.layout.path), {os.path.dirname(x.path) for x in items}
    stems = {os.path.splitext(item.name)[0] for item in items}
    for above in (home, os.path.dirname(home)):
        for folder in sorted(set(tree.readable_folders(above)) - ours - {home}):
            names = filter(is_image_name, tree.contents(folder).files)
            if stems <= {os.path.splitext(name)[0] for name in names}:
                is_likelier = ours != {home} and folders.are_holders([os.path.basename(folder)])
                if is_likelier or masks.look_like_masks([item.path for item in items]):
                    raise choice.stop(
                        "its names fit the images of two folders.",
                        {
                            f"those in {each}": choice.setting(image_dir=each)
                            for each in (folder, os.path.commonpath(list(ours)))
                        },
                    )


def files_beside_shards(choice: Choice) -> None:
    """Shards were recognised in a folder that holds many image files too."""
    source, path = choice.source, choice.layout.root
    if choice.layout.is_packed and not choice.is_builder_stated and files_at(path).is_folder(path):
        loose = sum(map(is_image_name, choice.context.tree.images(path)))
        if is_many(loose, loose + len(choice.items)):
            raise choice.stop(
                f"holds {choice.layout.description}, and {loose:,} image files.",
                {
                    "the shards": choice.setting(builder=source.builder),
                    "the files": choice.setting(builder="folder"),
                },
            )


def no_labels_found(choice: Choice) -> None:
    """The only class is a folder that holds all the images, so their labels are elsewhere."""
    items = choice.by_split.get("train", []) if choice.split == "train" else []
    labels = _classes_of(items)
    if choice.is_guessed and len(labels) == 1 and items[0].may_be_litter:
        is_unread = unread.describe_labels(list(choice.labels), choice.layout.others)
        if is_unread or folders.are_holders(labels):
            raise finding.no_labels(choice.layout, choice.context.tree, "train_dataset")


def many_unused(choice: Choice) -> None:
    """A layout that leaves many images out is probably wrong."""
    layout, rules = choice.layout, choice.context.rules
    if not choice.is_guessed:
        return
    used = {item.path for items in choice.by_split.values() for item in items}
    blank = _without_label(choice)
    used -= blank
    reasons = layout.images | dict.fromkeys(blank & layout.images.keys(), NO_LABEL)
    unused = by_reason(
        (path, why)
        for path, why in reasons.items()
        if not (path in used or why in EXPECTED or rules.is_excluded(path, layout.path))
    )
    if is_many(count := sum(map(len, unused.values())), len(layout.images)):
        lines = (f"\n  {len(paths):,} {why}: {listing(paths, 2)}" for why, paths in unused.items())
        raise UserError(
            f"{layout.path}: read by {layout.description}, {count:,} of its "
            f"{len(layout.images):,} images would go unused:{''.join(lines)}\nGive them labels "
            f"or a dataset, or go on without them: {choice.as_it_is()}"
        )


def _without_label(choice: Choice) -> set[str]:
    """Returns the images that will be left out because their rows have no label."""
    context = choice.context
    if "" in context.rules.new_names or choice.source.environment_column:
        return set()
    blank, kept = set[str](), set[str]()
    for split, items in choice.by_split.items():
        for item in items:
            table = item.table
            if item.label or split == "unlabelled" or not (table and table.allows_blank):
                kept.add(item.path)
            elif context.labels == "classes" or table.is_unlabelled(item.row):
                blank.add(item.path)
    return blank - kept


def classes_in_sub_folders(choice: Choice) -> None:
    """Stops if the class folders hold only sub-folders, which could be the classes themselves."""
    source = choice.source
    if not choice.is_guessed or choice.split != "train":
        return
    if source.group_pattern or source.group_column:
        return
    training = [item for item in choice.by_split["train"] if item.path in choice.layout.images]
    if not _lie_in_sub_folders(training):
        return
    sub_folders = _sub_folders_by_class(training)
    extra_keys, caveat = {}, ""
    if not _has_several(sub_folders):
        # In data for anomaly detection, only the test split has more than one kind of image.
        by_split = {
            name: _sub_folders_by_class(x for x in split.items if x.path in choice.layout.images)
            for name, split in choice.layout.splits.items()
        }
        other = next((name for name in by_split if _has_several(by_split[name])), None)
        if other is None:
            return
        if len(set[str]().union(*sub_folders.values())) < 2:
            extra_keys, caveat = (
                {"split": other},
                f", and only {other} has them all, so train on it",
            )
        sub_folders = by_split[other]
    names = set[str]().union(*sub_folders.values())
    nested = [item.name for item in training if item.name.count("/") > 1]
    do_recur = 2 * len(names) <= sum(map(len, sub_folders.values())) + len(names) // 2
    if not do_recur and folders.has_one_for_each_photo(nested, len(sub_folders)):
        return
    label_pattern, group_pattern = _patterns_for_sub_folders([item.name for item in training])
    readings = {
        f"the classes are {listing(sorted(names), 4)}{caveat}": choice.setting(
            label_pattern=label_pattern, **extra_keys
        )
    }
    classes = listing(sorted(sub_folders), 4)
    if len({item.label for item in training}) > 1:
        groups = f"the classes are {classes}, and each sub-folder is one patient, video or the like"
        readings[groups] = choice.setting(group_pattern=group_pattern)
        readings[f"the classes are {classes}, and the sub-folders mean nothing"] = choice.as_it_is()
    strays = "" if len(nested) == len(training) else ", apart from a few images"
    raise choice.stop(f"each of {classes} holds only sub-folders{strays}.", readings)


def _lie_in_sub_folders(items: list[Item]) -> bool:
    """Tells whether each class folder has its images in sub-folders, apart from a few strays."""
    if not all(item.may_be_litter for item in items):
        return False
    totals = collections.Counter(item.label for item in items)
    strays = collections.Counter(item.label for item in items if item.name.count("/") < 2)
    has_flat_class = any(is_many(count, totals[label]) for label, count in strays.items())
    return 2 * strays.total() < len(items) and not has_flat_class


def _sub_folders_by_class(items: Iterable[Item]) -> dict[str, set[str]]:
    """Returns the sub-folders of each class folder, without generic names such as `images`."""
    sub_folders = collections.defaultdict[str, set[str]](set)
    for folder in {item.name.rpartition("/")[0] for item in items if item.may_be_litter}:
        class_name, *inner = folder.split("/")
        sub_folders[class_name].update(name for name in inner if not folders.are_holders([name]))
    return sub_folders


def _has_several(sub_folders: dict[str, set[str]]) -> bool:
    return any(len(names) > 1 for names in sub_folders.values())


def _patterns_for_sub_folders(names: list[str]) -> tuple[str, str]:
    """Returns a `label_pattern` and a `group_pattern` that pick the images' sub-folders.

    The patterns skip generic folders, such as `train` above the sub-folder or `images` below it.
    """
    paths = [folder.split("/") for folder in {name.rpartition("/")[0] for name in names}]
    above, below = list[int](), list[int]()
    for path in paths:
        levels = [n for n, name in enumerate(path) if n and not folders.are_holders([name])]
        if levels:
            above.append(levels[0])
            below.append(len(path) - 1 - levels[-1])
    label_pattern = "([^/]+)/" + "[^/]+/" * min(below, default=0) + "[^/]+$"
    group_folder = "[^/]+/" * min(above, default=1) + "[^/]+"
    if len(above) < len(paths):  # A stray image gets no label, and is a group of its own.
        return f"^.+/{label_pattern}", f"^({group_folder}|.+/.+)"
    return label_pattern, f"^({group_folder})/"


def classes_only_in_another_split(choice: Choice) -> None:
    """Stops if the training split has one class and another has several, as MVTec's test has."""
    if choice.split != "train" or choice.context.labels != "classes":
        return
    classes = _classes_of(choice.by_split["train"])
    if len(classes) != 1 or choice.context.train.environments:
        return
    for name, split in choice.layout.splits.items():
        other_classes = _classes_of(split.items)
        if name and len(other_classes) > 1:
            raise choice.stop(
                f"the training split has only the class {listing(classes)}, and a classifier needs "
                f"two or more. The split {name} has {listing(sorted(other_classes), 4)}.",
                {f"train on {name}, and hold out a part of it": choice.setting(split=name)},
            )


def _classes_of(items: list[Item]) -> set[str]:
    """Returns the labels, without folders such as `labels` whose files are no images."""
    return {
        item.label
        for item in items
        if not item.may_be_litter or is_image_name(item.path) or not os.path.splitext(item.path)[1]
    } - {""}


def split_folders_in_training_data(choice: Choice) -> None:
    """Stops if training images lie in a folder such as `test`, which was not taken as a split."""
    if not choice.is_guessed or choice.split != "train":
        return
    items = [x for x in choice.by_split["train"] if not x.split and x.path in choice.layout.images]
    if not items:
        return
    root = os.path.dirname(items[0].path)
    for item in items:  # A folder that holds all the images, whatever its name, is no split.
        while not is_under(item.path, root) and root != os.path.dirname(root):
            root = os.path.dirname(root)
    by_folder = collections.defaultdict[str, list[str]](list)
    for item in items:
        name = folders.split_folder_of(item, root)
        if name and folders.is_plain_split_name(name) and split_of_folder(name) != "train":
            by_folder[name].append(within(item.path, choice.layout.root))
    if by_folder:
        paths = [path for paths in by_folder.values() for path in paths]
        raise choice.stop(
            f"{len(paths):,} of the training images lie in folders called {listing(by_folder)}, "
            f"such as {paths[0]}.",
            {
                "leave them out": _exclude_setting(choice, [f"*/{name}/*" for name in by_folder]),
                "train on them": choice.as_it_is(),
            },
        )


def _exclude_setting(choice: Choice, patterns: list[str]) -> str:
    """Returns how to add the patterns to `exclude`, keeping what the config already excludes."""
    stated = choice.context.train.exclude
    if exclude_file(choice.context.train):
        return f"add {listing(patterns)} to {stated}"
    earlier = [stated] if isinstance(stated, str) else list(stated or ())
    return as_flags({"train_dataset.exclude": [*earlier, *patterns]})
