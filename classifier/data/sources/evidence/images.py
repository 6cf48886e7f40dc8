"""Checks which images there are, and how many of them the layout uses."""

import logging
import os

from classifier.data.account import EXPECTED, by_reason
from classifier.data.images.formats import is_image_name
from classifier.data.sources import unread
from classifier.data.sources.evidence.chosen_layout import ChosenLayout
from classifier.data.sources.evidence.class_folders import classes_of
from classifier.data.sources.layouts import derived_images, finding, folders
from classifier.data.sources.layouts.derived_images import DerivedImages
from classifier.data.sources.layouts.layout import NO_LABEL, is_many
from classifier.data.sources.layouts.tree import within
from classifier.errors import UserError, listing
from classifier.runtime.files import files_at

log = logging.getLogger(__name__)
_SAMPLED_NAMES = 50


def check_masks_and_thumbnails(chosen: ChosenLayout) -> None:
    """Stops if images look like masks or thumbnails, or only warns if `layout` is stated.

    Images whose names call them masks or thumbnails have been left out already.
    """
    suspects = suspects_in_use(chosen)
    if not suspects:
        return
    evidence = describe_suspects(chosen, suspects)
    fix = chosen.how_to_exclude([suspect.family.pattern for suspect in suspects])
    if chosen.source.layout:
        log.warning(f"{chosen.layout.path}: {evidence} To leave them out: {fix}")
        return
    readings = {f"they are {suspects[0].role}": fix}
    if chosen.is_guessed:
        readings["they are images to learn from"] = chosen.flags_to_confirm()
    raise chosen.error(evidence, readings)


def suspects_in_use(chosen: ChosenLayout) -> list[DerivedImages]:
    """Returns the likely masks and thumbnails that would be read as examples."""
    return [
        suspect
        for suspect in chosen.layout.suspects
        if any(path in chosen.labels for path in suspect.paths)
    ]


def describe_suspects(chosen: ChosenLayout, suspects: list[DerivedImages]) -> str:
    count = sum(len(suspect.paths) for suspect in suspects)
    derived, photo = (within(path, chosen.layout.root) for path in suspects[0].example)
    return (
        f"{count:,} of its images look like the {suspects[0].role} of other images, such as "
        f"{derived} for {photo}."
    )


def check_second_image_folder(chosen: ChosenLayout) -> None:
    """Stops if a named table has bare file names, and they fit a likelier folder nearby too."""
    source = chosen.source
    tree = chosen.context.tree
    sample = chosen.items[:: len(chosen.items) // _SAMPLED_NAMES + 1]
    is_named_table = sample and sample[0].table and sample[0].table.grid.path == chosen.layout.path
    if not is_named_table or source.image_dir or source.builder not in ("csv", "folder"):
        return
    if any("/" in item.name for item in sample) or not files_at(source.folder).exists(
        source.folder
    ):
        return
    table_folder = os.path.dirname(chosen.layout.path)
    used_folders = {os.path.dirname(item.path) for item in sample}
    stems = {os.path.splitext(item.name)[0] for item in sample}
    for parent in (table_folder, os.path.dirname(table_folder)):
        for folder in sorted(set(tree.readable_folders(parent)) - used_folders - {table_folder}):
            names = filter(is_image_name, tree.contents(folder).files)
            by_stem = {os.path.splitext(name)[0]: f"{folder}/{name}" for name in names}
            is_a_link = os.path.realpath(folder) in map(os.path.realpath, used_folders)
            if is_a_link or not stems <= by_stem.keys():
                continue
            is_generic = folders.are_generic([os.path.basename(folder)])
            is_likelier = is_generic and used_folders != {table_folder}
            if is_likelier or (
                derived_images.look_like_masks([item.path for item in sample])
                and not derived_images.look_like_masks([by_stem[stem] for stem in sorted(stems)])
            ):
                readings = {
                    f"it labels the images in {option}": chosen.flags(image_dir=option)
                    for option in (folder, os.path.commonpath(list(used_folders)))
                }
                raise chosen.error("its names fit the images of two folders.", readings)


def check_files_beside_shards(chosen: ChosenLayout) -> None:
    """Stops if shards were recognised in a folder that also holds many image files."""
    root = chosen.layout.root
    if (
        not chosen.layout.is_packed
        or chosen.is_builder_stated
        or not files_at(root).is_folder(root)
    ):
        return
    file_count = sum(map(is_image_name, chosen.context.tree.images(root)))
    if is_many(file_count, file_count + len(chosen.items)):
        raise chosen.error(
            f"holds {chosen.layout.description}, and also {file_count:,} image files.",
            {
                "read the shards": chosen.flags(builder=chosen.source.builder),
                "read the image files": chosen.flags(builder="folder"),
            },
        )


def check_labels_were_found(chosen: ChosenLayout) -> None:
    """Stops if the only class is a folder such as `images`, so the labels must be elsewhere."""
    if not chosen.is_guessed or chosen.split != "train":
        return
    items = chosen.by_split.get("train", [])
    classes = classes_of(items)
    if len(classes) == 1 and items[0].may_be_non_image:
        has_unread_labels = unread.describe_labels(list(chosen.labels), chosen.layout.others)
        if has_unread_labels or folders.are_generic(classes):
            raise finding.no_labels_error(chosen.layout, chosen.context.tree, "train_dataset")


def check_unused_share(chosen: ChosenLayout) -> None:
    """Stops if over a fifth of the images would go unused, since the layout is probably wrong."""
    if not chosen.is_guessed:
        return
    layout = chosen.layout
    is_excluded = chosen.context.rules.is_excluded
    unlabelled = _images_with_blank_labels(chosen)
    used = {item.path for items in chosen.by_split.values() for item in items} - unlabelled
    reasons = layout.images | dict.fromkeys(unlabelled & layout.images.keys(), NO_LABEL)
    unused = by_reason(
        (path, reason)
        for path, reason in reasons.items()
        if not (path in used or reason in EXPECTED or is_excluded(path, layout.path))
    )
    count = sum(map(len, unused.values()))
    if is_many(count, len(layout.images)):
        lines = "".join(
            f"\n  {len(paths):,} {reason}: {listing(paths, 2)}" for reason, paths in unused.items()
        )
        raise UserError(
            f"{layout.path}: {count:,} of its {len(layout.images):,} images would go unused with "
            f"the layout that was found ({layout.description}):{lines}\nLabel them, or name them "
            f"in a dataset. To go on without them: {chosen.flags_to_confirm()}"
        )


def _images_with_blank_labels(chosen: ChosenLayout) -> set[str]:
    """Returns the images that will be left out because their rows have no label."""
    context = chosen.context
    if "" in context.rules.new_names or chosen.source.environment_column:
        return set()
    blank = set[str]()
    kept = set[str]()
    for split, items in chosen.by_split.items():
        for item in items:
            table = item.table
            if item.label or split == "unlabelled" or not (table and table.allows_blank):
                kept.add(item.path)
            elif context.labels == "classes" or table.is_unlabelled(item.row):
                blank.add(item.path)
    return blank - kept
