"""The one step that works out a layout, from the names of files and the tables among them."""

import collections
import functools
import logging
import os
from collections.abc import Iterator

from classifier.config.dataset import TABLE_KEYS, Source
from classifier.data.account import UNLABELLED_TEST
from classifier.data.images.formats import is_image_name
from classifier.data.sources import archives, unread
from classifier.data.sources.context import ReadContext
from classifier.data.sources.layouts import aside, folders, listed, mentions, plain, splitting
from classifier.data.sources.layouts.labelling import Labeller, Readings
from classifier.data.sources.layouts.layout import LOOSE, UNLISTED, Item, Layout, Listed, Subset
from classifier.data.sources.layouts.paths import Endings, comparable, split_of
from classifier.data.sources.layouts.tree import Tree, is_under, is_visible, within
from classifier.data.sources.tables import formats
from classifier.data.sources.tables.grid import Grid
from classifier.data.sources.tables.table import Table
from classifier.data.split_names import split_of_folder
from classifier.errors import UserError, listing
from classifier.runtime.files import absolute, files_at

log = logging.getLogger(__name__)


def find(source: Source, key: str, path: str, context: ReadContext) -> Layout:
    """`key` is the source's section, for messages, and `path` its `data_dir`, unpacked."""
    if files_at(path).is_folder(path):
        is_divided = getattr(source, "environments", None) or context.is_unlabelled
        if not source.wants_table and is_divided:
            return plain.read(source, path, context)
        names = context.tree.contents(path).files
        tables = [name for name in names if name.lower().endswith((".csv", ".tsv"))]
        if len(tables) != 1 or not (is_divided or source.image_dir):
            return _of_folder(source, key, path, context)
        path = f"{path}/{tables[0]}"
    return of_table(formats.read(path, source.encoding), os.path.dirname(path), source, context)


def image_folder(source: Source, context: ReadContext) -> str | None:
    if not source.image_dir:
        return None
    return archives.unpacked(absolute(source.image_dir), context.cache_dir, source.encoding)


def of_table(grids: list[Grid], home: str, source: Source, context: ReadContext) -> Layout:
    """Whoever names a table means its rows, however many other images there are."""
    tree, path, image_dir = context.tree, grids[0].path, image_folder(source, context)
    excluded = aside.excluded(image_dir or home, path, context)
    endings = Endings(tree, image_dir or home)
    place, split = listed.place_of(tree, home, endings, image_dir), listed.split_of_table(path)
    needs_labels = not context.is_unlabelled or bool(source.environment_column)
    items = listed.items_of(grids, source, place, split, context.class_names or (), needs_labels)
    has_labels = source.label_pattern or any(i.table and i.table.has_labels for i in items)
    if not (has_labels or context.is_unlabelled):
        items = [i._replace(label=os.path.basename(os.path.dirname(i.path))) for i in items]
        if folders.are_holders({item.label for item in items}):
            raise UserError(
                f"{path}: has no column of labels, and its images are not in class folders. Add "
                "one, or set label_pattern."
            )
    homes = {os.path.dirname(item.path) for item in items}
    kinds = {split_of(within(f"{inner}/", image_dir or home)) for inner in homes} - {None}
    if len(kinds) > 1 and not (split or context.stored or any(item.split for item in items)):
        log.warning(
            f"{path}: has no column of splits, so its images are one set, though they lie in the "
            "folders of several. To split them by those, name the folder in place of the table."
        )
    beside = (f"{inner}/{name}" for inner in homes for name in tree.contents(inner).files)
    images = dict.fromkeys(filter(is_image_name, beside), UNLISTED)
    layout = Layout(path, f"the table {os.path.basename(path)}", {}, images | excluded, root=home)
    layout.has_coded_labels = path.lower().endswith(formats.PARQUET)
    return splitting.assembled(layout, source, [Subset(None, path, items)], context)


def _of_folder(source: Source, key: str, root: str, context: ReadContext) -> Layout:
    tree, image_dir = context.tree, image_folder(source, context)
    left_out, masks = aside.excluded_and_masks(image_dir or root, source.folder, context)
    tables = _tables(source, key, root, image_dir, context)
    scope, known = image_dir or root, set(map(comparable, context.class_names or ()))
    top = folders.unwrapped(tree, scope, known, keeps_split=True)
    readings = _readings(Labeller(tree, source, key, tables), top, known)
    for table in tables:
        if not table.is_used and not table.is_beside and listed.split_of_table(table.path):
            log.warning(f"{os.path.basename(table.path)} is not used. {table.error}")
    images = _reasons(tree, scope, top, readings, tables) | left_out
    files = (f"{home}/{name}" for home, c in tree.walk(scope) for name in c.files + c.hidden)
    is_sure = source.layout or source.split or context.stored
    setting = readings[None].setting if None in readings else "split_folders"
    layout = Layout(
        source.folder, _description(readings), {}, images, root=root, listed=tables, masks=masks
    )
    layout.others = [path for path in files if path not in images]
    layout.tables = [table.path for table in tables if table.is_used and table.items]
    layout.has_coded_labels = any(x.lower().endswith(formats.PARQUET) for x in layout.tables)
    by_tables = (x for each in readings.values() if each.setting == "tables" for x in each.items)
    layout.label_tables = {table.grid.path for table in {x.table for x in by_tables} if table}
    layout.setting = None if is_sure else setting
    layout = splitting.assembled(layout, source, _subsets(top, readings, tables), context)
    if not layout.splits:
        raise no_labels(layout, tree, key)
    return layout


def _tables(
    source: Source, key: str, root: str, image_dir: str | None, context: ReadContext
) -> list[Listed]:
    if source.layout in ("class_folders", "file_names") and not source.wants_table:
        return []
    beside, only = os.path.dirname(source.folder), context.stored.tables if context.stored else None
    if context.stored and only is None and not source.wants_table:
        return []
    tables = listed.found_for(context.tree, root, beside, source, image_dir, only)
    if source.wants_table and not tables:
        stated = next(filter(source.states, (*TABLE_KEYS, "layout")), "builder")
        raise UserError(
            f"{key}.{stated}: is for a table, and {source.folder} holds none that lists its "
            "images. Remove it, or set data_dir to the table."
        )
    return tables


def _readings(labeller: Labeller, top: str, known: set[str]) -> Readings:
    """One for each sub-folder, if those are splits; or else one of the whole, under None."""
    tree, source, readings = labeller.tree, labeller.source, Readings()
    names, classes = tree.with_images(top), known
    usual = [name for name in names if split_of_folder(name) and comparable(name) not in known]
    is_stated = source.layout == "split_folders" or source.split in names
    if source.layout != "class_folders" and (usual or is_stated):
        for name in sorted(names, key=lambda name: split_of_folder(name) != "train"):
            readings[name] = labeller.read(f"{top}/{name}", classes, is_split=True)
            if split_of_folder(name) == "train" and len(readings[name].classes) > 1:
                classes = classes or set(map(comparable, readings[name].classes))
    if readings and (is_stated or splitting.are_splits(tree, top, labeller.key, usual, readings)):
        return readings
    reading = labeller.read(top, known, is_split=False)
    items = folders.with_splits_from_folders(reading.items, top)
    if items is not reading.items:
        reading = reading._replace(items=items, how=f"{reading.how}, split by folders")
    return {None: reading}


def _subsets(top: str, readings: Readings, tables: list[Listed]) -> Iterator[Subset]:
    """With the rows whose images are nowhere, so that those are named as missing."""
    homes, chosen = [f"{top}/{name}" if name else top for name in readings], set[Table | None]()
    for home, (name, reading) in zip(homes, readings.items(), strict=True):
        items = reading.items
        if reading.setting == "tables":
            chosen.update(item.table for item in items)
            items = [_with_folders_split(item, top, name and "train") for item in items]
        yield Subset(name, home, items)
    for table in tables:
        if table.has_labels and table.items[0].table in chosen:
            strays = [i for i in table.items if not any(is_under(i.path, home) for home in homes)]
            yield Subset(None, table.path, strays)


def _reasons(
    tree: Tree, scope: str, top: str, readings: Readings, tables: list[Listed]
) -> dict[str, str]:
    """Every image, with the reason that holds if it ends up in no split."""
    images = dict.fromkeys(tree.images(scope), LOOSE)
    for name, reading in readings.items():
        images |= dict.fromkeys(tree.images(f"{top}/{name}" if name else top), reading.left_out)
    unlabelled = (i for t in tables if not (t.has_labels or t.error) for i in t.items)
    to_predict = {item.path for item in unlabelled if item.split == "test"}
    for path in images:
        if path in to_predict or _is_for_prediction(os.path.dirname(within(path, scope))):
            images[path] = UNLABELLED_TEST
    return images


def _description(readings: Readings) -> str:
    names = collections.defaultdict(list)
    for name, reading in readings.items():
        names[reading.how if reading.classes else "no labels"].append(name)
    return "; ".join(how + f" in {listing(its)}" * (None not in its) for how, its in names.items())


def _with_folders_split(item: Item, top: str, otherwise: str | None) -> Item:
    if item.split is not None:
        return item
    folder = os.path.dirname(within(item.path, top)).partition("/")[0]
    split = _split_of_folders(folder, item.label) or otherwise
    return item._replace(split=split) if split else item


@functools.lru_cache
def _split_of_folders(name: str, label: str) -> str | None:
    return None if comparable(name) == comparable(label) else split_of_folder(name)


@functools.lru_cache
def _is_for_prediction(folder: str) -> bool:
    return split_of(f"{folder}/") == "test" or folders.is_for_prediction(folder)


def no_labels(layout: Layout, tree: Tree, key: str) -> UserError:
    """Returns the error for a folder without labels, which names any format that is not read."""
    path, top = layout.path, folders.unwrapped(tree, layout.root, (), keeps_split=True)
    images, others = (
        tree.images(layout.root),
        [x for x in layout.others if is_visible(os.path.basename(x))],
    )
    packed = [within(each, layout.root) for each in others if archives.is_archive_name(each)]
    if packed and not images:
        return UserError(
            f"{path}: holds no images, but {listing(packed, 3)}. Name one, or unpack them."
        )
    likely = mentions.likely_labels(images, others)
    why = unread.describe_labels(images, [*likely, *others])
    if not why and likely:
        why = f"{os.path.basename(likely[0])} is in a form that is not read. {unread.WRITE_A_TABLE}"
    if why:
        return UserError(f"{path}: has no labelled images that can be read. {why}")
    names = tree.with_images(top)
    fix = f" If {listing(names, 4)} are classes, set {key}.layout=class_folders." * (len(names) > 1)
    return UserError(
        f"{path}: has no images in class folders, and no table or file names that label any. Give "
        f"each class a folder, as in {path}/cat/1.jpg, or name a table, or set label_pattern.{fix}"
    )
