"""Works out the layout of a folder or table, from the names of files and the tables among them."""

import collections
import functools
import logging
import os
from collections.abc import Iterator

from classifier.config.dataset import TABLE_KEYS, Source
from classifier.data.account import NOT_YET_LABELLED, UNLABELLED_TEST
from classifier.data.images.formats import is_image_name
from classifier.data.sources import archives, unread
from classifier.data.sources.context import ReadContext
from classifier.data.sources.layouts import (
    aside,
    folders,
    listed,
    mentions,
    plain,
    splitting,
    table_search,
)
from classifier.data.sources.layouts.labelling import Labeller, Labellings
from classifier.data.sources.layouts.layout import LOOSE, UNLISTED, FoundTable, Item, Layout, Subset
from classifier.data.sources.layouts.paths import Endings, comparable, split_of
from classifier.data.sources.layouts.tree import Tree, is_under, is_visible, within
from classifier.data.sources.tables import formats, outputs
from classifier.data.sources.tables.grid import Grid
from classifier.data.sources.tables.table import Table
from classifier.data.split_names import split_of_folder
from classifier.errors import UserError, listing
from classifier.runtime.files import absolute, files_at

log = logging.getLogger(__name__)


class NoLabels(UserError):
    """Reports that a folder or table has images, but nothing that labels them."""


def find(source: Source, key: str, path: str, context: ReadContext) -> Layout:
    """Returns the layout of the folder or table at `path`, which is `data_dir` after unpacking.

    `key` is the source's config section, for messages.
    """
    if files_at(path).is_folder(path):
        is_plain = getattr(source, "environments", None) or context.is_unlabelled
        if is_plain and not source.wants_table:
            return plain.read(source, path, context)
        names = context.tree.contents(path).files
        tables = [name for name in names if name.lower().endswith((".csv", ".tsv"))]
        if len(tables) != 1 or not (is_plain or source.image_dir):
            return _of_folder(source, key, path, context)
        path = f"{path}/{tables[0]}"
    return of_table(formats.read(path, source.encoding), os.path.dirname(path), source, context)


def of_table(grids: list[Grid], home: str, source: Source, context: ReadContext) -> Layout:
    """Returns the layout of a table that the user named, whose paths start at the folder `home`.

    The table's rows are all the data, however many other images there are.
    """
    tree = context.tree
    path = grids[0].path
    says_which_labels = source.label_column or source.label_pattern or context.is_unlabelled
    if outputs.is_output(outputs.header_of(grids[0])) and not says_which_labels:
        raise answers_are_not_labels(path)
    image_dir = _unpacked_image_dir(source, context)
    image_root = image_dir or home
    excluded = aside.set_aside_excluded(image_root, path, context)
    search_path = listed.place_of(tree, home, Endings(tree, image_root), image_dir)
    split = listed.split_of_table(path)
    needs_labels = not context.is_unlabelled or bool(source.environment_column)
    class_names = context.class_names or ()
    items = listed.items_of(grids, source, search_path, split, class_names, needs_labels)
    has_labels = source.label_pattern or any(x.table and x.table.has_labels for x in items)
    if not (has_labels or context.is_unlabelled):
        items = _labelled_by_parent_folder(items, path)
    parents = sorted({os.path.dirname(item.path) for item in items})
    folder_splits = {split_of(within(f"{parent}/", image_root)) for parent in parents} - {None}
    has_splits = split or any(item.split for item in items)
    if len(folder_splits) > 1 and not (has_splits or context.stored):
        log.warning(
            f"{path}: has no column of splits, so its images are read as one set, though they lie "
            "in folders such as train and test. To use those splits, name the folder in place of "
            "the table."
        )
    neighbours = (f"{parent}/{name}" for parent in parents for name in tree.contents(parent).files)
    is_in_progress = items[0].table and items[0].table.has_label_sources
    reason = NOT_YET_LABELLED if is_in_progress else UNLISTED
    images = dict.fromkeys(filter(is_image_name, neighbours), reason)
    layout = Layout(path, f"the table {os.path.basename(path)}", {}, images | excluded, root=home)
    layout.has_coded_labels = path.lower().endswith(formats.PARQUET)
    return splitting.assembled(layout, source, [Subset(None, path, items)], context)


def answers_are_not_labels(table: str) -> NoLabels:
    return NoLabels(
        f"{table}: has a model's answers, and not labels. Run `classifier label` on it. To take "
        "the answers for labels all the same, set label_column."
    )


def _labelled_by_parent_folder(items: list[Item], table: str) -> list[Item]:
    items = [item._replace(label=os.path.basename(os.path.dirname(item.path))) for item in items]
    if folders.are_generic({item.label for item in items}):
        raise NoLabels(
            f"{table}: has no column of labels, and its images are not in class folders. Add a "
            "column called label, or set label_pattern."
        )
    return items


def _unpacked_image_dir(source: Source, context: ReadContext) -> str | None:
    if not source.image_dir:
        return None
    return archives.unpacked(absolute(source.image_dir), context.cache_dir, source.encoding)


def _of_folder(source: Source, key: str, root: str, context: ReadContext) -> Layout:
    tree = context.tree
    image_dir = _unpacked_image_dir(source, context)
    image_root = image_dir or root
    left_out, suspects = aside.set_aside_excluded_and_derived(image_root, source.folder, context)
    tables = _find_tables(source, key, root, image_dir, context)
    known_classes = set(map(comparable, context.class_names or ()))
    top = folders.unwrapped(tree, image_root, known_classes, keeps_split=True)
    labellings = _label_folders(Labeller(tree, source, key, tables), top, known_classes)
    for table in tables:
        if not table.is_used and not table.is_beside and listed.split_of_table(table.path):
            log.warning(f"{os.path.basename(table.path)} is not used. {table.error}")

    images = _unused_reasons(tree, image_root, top, labellings, tables) | left_out
    files = (
        f"{folder}/{name}"
        for folder, contents in tree.walk(image_root)
        for name in contents.files + contents.hidden
    )
    used_tables = [table.path for table in tables if table.is_used and table.items]
    label_tables = {
        item.table.grid.path
        for labelling in labellings.values()
        if labelling.setting == "tables"
        for item in labelling.items
        if item.table
    }
    is_settled = source.layout or source.split or context.stored
    setting = labellings[None].setting if None in labellings else "split_folders"
    layout = Layout(
        path=source.folder,
        description=_description(labellings),
        splits={},
        images=images,
        others=[path for path in files if path not in images],
        tables=used_tables,
        setting=None if is_settled else setting,
        root=root,
        found_tables=tables,
        label_tables=label_tables,
        suspects=suspects,
        has_coded_labels=any(path.lower().endswith(formats.PARQUET) for path in used_tables),
    )
    layout = splitting.assembled(layout, source, _subsets(top, labellings, tables), context)
    if not layout.splits:
        raise no_labels_error(layout, tree, key)
    return layout


def _find_tables(
    source: Source, key: str, root: str, image_dir: str | None, context: ReadContext
) -> list[FoundTable]:
    """Returns the tables in or beside the folder. A stored run uses only those it began with."""
    if source.layout in ("class_folders", "file_names") and not source.wants_table:
        return []
    only_names = context.stored.tables if context.stored else None
    if context.stored and only_names is None and not source.wants_table:
        return []
    parent = os.path.dirname(source.folder)
    tables = table_search.find_tables(context.tree, root, parent, source, image_dir, only_names)
    if source.wants_table and not tables:
        stated = next(filter(source.states, (*TABLE_KEYS, "layout")), "builder")
        raise UserError(
            f"{key}.{stated}: is for a table, and {source.folder} holds no table that lists its "
            "images. Remove the key, or set data_dir to the table."
        )
    return tables


def _label_folders(labeller: Labeller, top: str, known_classes: set[str]) -> Labellings:
    """Labels each sub-folder of `top` if those are splits, or else all of `top` as one set."""
    tree = labeller.tree
    source = labeller.source
    names = tree.folders_with_images(top)
    split_names = [
        name for name in names if split_of_folder(name) and comparable(name) not in known_classes
    ]
    are_splits_stated = source.layout == "split_folders" or source.split in names
    if source.layout != "class_folders" and (split_names or are_splits_stated):
        by_split = _label_each_split(labeller, top, names, known_classes)
        if by_split and (
            are_splits_stated
            or splitting.are_splits(tree, top, labeller.key, split_names, by_split)
        ):
            return by_split
    labelling = labeller.label(top, known_classes, is_split=False)
    items = folders.with_splits_from_folders(labelling.items, top)
    if items is not labelling.items:
        description = f"{labelling.description}, split by folders"
        labelling = labelling._replace(items=items, description=description)
    return {None: labelling}


def _label_each_split(
    labeller: Labeller, top: str, names: list[str], known_classes: set[str]
) -> Labellings:
    """Labels the training folder first, because its classes help to read the other folders."""
    labellings = Labellings()
    for name in sorted(names, key=lambda name: split_of_folder(name) != "train"):
        labellings[name] = labeller.label(f"{top}/{name}", known_classes, is_split=True)
        if split_of_folder(name) == "train" and len(labellings[name].classes) > 1:
            known_classes = known_classes or set(map(comparable, labellings[name].classes))
    return labellings


def _subsets(top: str, labellings: Labellings, tables: list[FoundTable]) -> Iterator[Subset]:
    """Yields the items of each labelled folder, and then the rows that lie in no such folder.

    Those rows are kept so that their images are later reported as missing.
    """
    labelled_folders = [f"{top}/{name}" if name else top for name in labellings]
    label_tables = set[Table | None]()
    for folder, (name, labelling) in zip(labelled_folders, labellings.items(), strict=True):
        items = labelling.items
        if labelling.setting == "tables":
            label_tables.update(item.table for item in items)
            default_split = "train" if name else None
            items = [_with_split_of_first_folder(item, top, default_split) for item in items]
        yield Subset(name, folder, items)
    for table in tables:
        if table.has_labels and table.items[0].table in label_tables:
            strays = [
                item
                for item in table.items
                if not any(is_under(item.path, folder) for folder in labelled_folders)
            ]
            yield Subset(None, table.path, strays)


def _unused_reasons(
    tree: Tree, image_root: str, top: str, labellings: Labellings, tables: list[FoundTable]
) -> dict[str, str]:
    """Returns every image, with the reason to give if it ends up in no split."""
    reasons = dict.fromkeys(tree.images(image_root), LOOSE)
    for name, labelling in labellings.items():
        images = tree.images(f"{top}/{name}" if name else top)
        reasons |= dict.fromkeys(images, labelling.unused_reason)
    without_labels = [table for table in tables if not (table.has_labels or table.error)]
    to_predict = {x.path for table in without_labels for x in table.items if x.split == "test"}
    for path in reasons:
        if path in to_predict or _is_for_prediction(os.path.dirname(within(path, image_root))):
            reasons[path] = UNLABELLED_TEST
    return reasons


def _description(labellings: Labellings) -> str:
    """Describes a layout in words such as "class folders in train, val; no labels in test"."""
    folders_by_text = collections.defaultdict(list)
    for name, labelling in labellings.items():
        folders_by_text[labelling.description if labelling.classes else "no labels"].append(name)
    return "; ".join(
        text if None in names else f"{text} in {listing(names)}"
        for text, names in folders_by_text.items()
    )


def _with_split_of_first_folder(item: Item, top: str, default: str | None) -> Item:
    """Gives a row without a split the split that its first folder below `top` names."""
    if item.split is not None:
        return item
    folder = os.path.dirname(within(item.path, top)).partition("/")[0]
    split = _split_unless_label(folder, item.label) or default
    return item._replace(split=split) if split else item


@functools.lru_cache
def _split_unless_label(folder: str, label: str) -> str | None:
    return None if comparable(folder) == comparable(label) else split_of_folder(folder)


@functools.lru_cache
def _is_for_prediction(folder: str) -> bool:
    return split_of(f"{folder}/") == "test" or folders.is_for_prediction(folder)


def no_labels_error(layout: Layout, tree: Tree, key: str) -> UserError:
    """Returns the error for a folder without labels, which names any format that is not read."""
    path = layout.path
    images = tree.images(layout.root)
    others = [file for file in layout.others if is_visible(os.path.basename(file))]
    packed = [within(file, layout.root) for file in others if archives.is_archive_name(file)]
    if packed and not images:
        return UserError(
            f"{path}: holds no images, but {listing(packed, 3)}. Name one archive as the data, or "
            "unpack them all."
        )
    label_files = [
        file
        for file in mentions.likely_label_files(images, others)
        if not outputs.is_output(outputs.header_at(file))
    ]
    explanation = unread.describe_labels(images, [*label_files, *others])
    if not explanation and label_files:
        name = os.path.basename(label_files[0])
        explanation = f"{name} is in a form that is not read. {unread.WRITE_A_TABLE}"
    if explanation:
        return UserError(f"{path}: has no labelled images that can be read. {explanation}")
    message = (
        f"{path}: has no images in class folders, and no table or file names that label any. Give "
        f"each class a folder, as in {path}/cat/1.jpg, or name a table, or set label_pattern."
    )
    names = tree.folders_with_images(folders.unwrapped(tree, layout.root, (), keeps_split=True))
    if len(names) > 1:
        message += f" If {listing(names, 4)} are classes, set {key}.layout=class_folders."
    if not images:
        return UserError(message)
    return NoLabels(
        f"{message} If the images have no labels yet, run `classifier label` on them, or give "
        "`classifier auto` the names of the classes with --classes."
    )
