"""From the items of a layout's split to its examples."""

from collections.abc import Callable, Iterator

import numpy as np

from classifier.config.dataset import Source
from classifier.data import rules
from classifier.data.account import EXCLUDED
from classifier.data.examples import Examples, Shards
from classifier.data.sources import probe
from classifier.data.sources.context import ReadContext
from classifier.data.sources.labels import READERS
from classifier.data.sources.labels.classes import leave_out
from classifier.data.sources.layouts.folders import search
from classifier.data.sources.layouts.layout import Item, Layout, Split
from classifier.data.sources.layouts.paths import composed
from classifier.errors import UserError, listing

# The items' FACTS, their `Examples.images`, and the reader of those if they are in shards.
Index = Callable[[list[Item], ReadContext], tuple[np.ndarray, np.ndarray, Shards | None]]


def of_split(layout: Layout, split: str | None) -> Split:
    """None stands for all of them."""
    if split in layout.splits:
        return layout.splits[split]
    return Split(layout.path, [item for each in layout.splits.values() for item in each.items])


def environments(layout: Layout, split: str | None, is_unlabelled: bool) -> list[str]:
    """In the table's order: those that have labels, or those that have none."""
    items = sorted(of_split(layout, split).items, key=lambda item: item.row)
    labelled = {_cell(item, "environment") for item in items if item.label}
    names = dict.fromkeys(_cell(item, "environment") for item in items)
    return [name for name in names if (name in labelled) != is_unlabelled]


def index_files(items: list[Item], context: ReadContext) -> tuple[np.ndarray, np.ndarray, None]:
    paths, may_be_litter = [i.path for i in items], [i.may_be_litter for i in items]
    return *probe.read_files(paths, may_be_litter, context), None


def read(
    layout: Layout, source: Source, index: Index, split: str | None, context: ReadContext
) -> Examples:
    origin, listed = of_split(layout, split)
    items = [i for i in listed if context.environment in (None, _cell(i, "environment"))]
    if listed and not items:
        there = listing(dict.fromkeys(_cell(item, "environment") for item in listed))
        raise UserError(f"{origin}: has no environment {context.environment}, only {there}.")
    reader = READERS["classes" if context.is_unlabelled else context.labels]
    kept = reader.choose(list(_not_excluded(items, layout.path, context)), context)
    if items and not kept:
        raise rules.nothing_left(origin)
    facts, images, shards = index(kept, context)
    names = [composed(item.name) for item in kept]
    order = np.flatnonzero(facts["channels"]).tolist()
    order = order if shards else sorted(order, key=names.__getitem__)
    if not order:
        if items and not items[0].may_be_litter:
            raise UserError(f"{origin}: none of its images can be read. Check image_dir.")
        fix = f"Give each class a folder, as in {origin}/cat/1.jpg, or name a table of labels."
        wanted = (
            ". Name the folder that holds them."
            if context.is_unlabelled
            else f" in class folders. {fix}"
        )
        raise UserError(f"{origin}: has no images{wanted}")
    kept = [kept[at] for at in order]
    context.account.used.update(item.path for item in kept)
    class_names, labels = reader.of_items(kept, context)
    found = (np.array(names, object)[order], facts[order], images[order], shards)
    groups, paths = _groups(kept, source), np.array([item.path for item in kept], object)
    examples = Examples(
        origin,
        tuple(class_names),
        labels,
        *found,
        groups=groups,
        paths=paths,
        columns=_columns(kept),
        left_out=context.rules.count_left_out((item.path for item in items), layout.path),
    )
    return (
        examples
        if context.is_unlabelled
        else context.rules.corrected(examples, layout.path, context.class_names is None)
    )


def _not_excluded(items: list[Item], root: str, context: ReadContext) -> Iterator[Item]:
    for item in items:
        if context.rules.is_excluded(item.path, root):
            leave_out(item, EXCLUDED, context)
        else:
            yield item


def _cell(item: Item, kind: str) -> str:
    return (item.table and item.table.cell(item.row, kind)) or ""


def _groups(items: list[Item], source: Source) -> np.ndarray | None:
    """An image whose cell is empty is a group of its own."""
    if pattern := source.group_pattern:
        groups = [search(pattern, composed(item.name)) for item in items]
        if odd := [item.name for item, group in zip(items, groups, strict=True) if not group]:
            raise UserError(f"group_pattern: finds no group in {listing(odd, 3)}. Change it.")
        return np.array(groups, object)
    if source.group_column:
        return np.array([composed(_cell(i, "group") or i.name) for i in items], object)
    return None


def _columns(items: list[Item]) -> dict[str, np.ndarray]:
    """The tables' other columns, empty where an image has no such cell."""
    others = {t: t.other_columns() for t in dict.fromkeys(i.table for i in items) if t}
    columns = {name: np.full(len(items), "", object) for found in others.values() for name in found}
    for at, item in enumerate(items if columns else ()):
        if table := item.table:
            for name, column in others[table].items():
                columns[name][at] = table.rows[item.row][1][column]
    return columns
