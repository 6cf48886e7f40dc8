"""Turns the items of a layout's split into `Examples`."""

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

# An indexer returns the items' FACTS, their `Examples.images`, and their shards' reader if any.
Indexer = Callable[[list[Item], ReadContext], tuple[np.ndarray, np.ndarray, Shards | None]]


def of_split(layout: Layout, split: str | None) -> Split:
    """Returns the layout's split of that name, or all its items if it has no such split."""
    if split in layout.splits:
        return layout.splits[split]
    return Split(layout.path, [item for part in layout.splits.values() for item in part.items])


def environments(layout: Layout, split: str | None, is_unlabelled: bool) -> list[str]:
    """Returns the labelled environments in the table's order, or the unlabelled ones if asked."""
    items = sorted(of_split(layout, split).items, key=lambda item: item.row)
    labelled = {_cell(item, "environment") for item in items if item.label}
    names = dict.fromkeys(_cell(item, "environment") for item in items)
    return [name for name in names if (name in labelled) != is_unlabelled]


def index_files(items: list[Item], context: ReadContext) -> tuple[np.ndarray, np.ndarray, None]:
    paths = [item.path for item in items]
    may_be_non_image = [item.may_be_non_image for item in items]
    return *probe.read_files(paths, may_be_non_image, context), None


def read(
    layout: Layout, source: Source, index: Indexer, split: str | None, context: ReadContext
) -> Examples:
    """Filters, indexes and labels the items of one split, and returns their examples."""
    origin, listed = of_split(layout, split)
    items = [item for item in listed if context.environment in (None, _cell(item, "environment"))]
    if listed and not items:
        available = listing(dict.fromkeys(_cell(item, "environment") for item in listed))
        raise UserError(f"{origin}: has no environment {context.environment}, only {available}.")
    reader = READERS["classes" if context.is_unlabelled else context.labels]
    kept = reader.choose(list(_not_excluded(items, layout.path, context)), context)
    if items and not kept:
        raise rules.nothing_left(origin)
    facts, images, shards = index(kept, context)
    names = [composed(item.name) for item in kept]
    order = np.flatnonzero(facts["channels"]).tolist()
    order = order if shards else sorted(order, key=names.__getitem__)
    if not order:
        if items and not items[0].may_be_non_image:
            raise UserError(f"{origin}: none of its images can be read. Check image_dir.")
        if context.is_unlabelled:
            raise UserError(f"{origin}: has no images. Name the folder that holds them.")
        raise UserError(
            f"{origin}: has no images in class folders. Give each class a folder, as in "
            f"{origin}/cat/1.jpg, or name a table of labels."
        )
    kept = [kept[position] for position in order]
    context.account.used.update(item.path for item in kept)
    class_names, labels = reader.of_items(kept, context)
    examples = Examples(
        origin,
        tuple(class_names),
        labels,
        names=np.array(names, object)[order],
        facts=facts[order],
        images=images[order],
        shards=shards,
        groups=groups_of(kept, source),
        paths=np.array([item.path for item in kept], object),
        columns=_columns(kept),
        left_out=context.rules.count_left_out((item.path for item in items), layout.path),
    )
    if context.is_unlabelled:
        return examples
    return context.rules.corrected(examples, layout.path, is_training=context.class_names is None)


def _not_excluded(items: list[Item], root: str, context: ReadContext) -> Iterator[Item]:
    for item in items:
        if context.rules.is_excluded(item.path, root):
            leave_out(item, EXCLUDED, context)
        else:
            yield item


def _cell(item: Item, kind: str) -> str:
    return (item.table and item.table.cell(item.row, kind)) or ""


def groups_of(items: list[Item], source: Source) -> np.ndarray | None:
    """Returns each item's group, or None without groups. An empty cell makes a group of one."""
    if pattern := source.group_pattern:
        groups = [search(pattern, composed(item.name)) for item in items]
        if unmatched := [item.name for item, group in zip(items, groups, strict=True) if not group]:
            raise UserError(
                f"group_pattern: finds no group in {listing(unmatched, 3)}. Change the pattern."
            )
        return np.array(groups, object)
    if source.group_column:
        return np.array([composed(_cell(item, "group") or item.name) for item in items], object)
    return None


def _columns(items: list[Item]) -> dict[str, np.ndarray]:
    """Returns the tables' other columns, with an empty string where an image has no such cell."""
    others = {
        table: table.other_columns()
        for table in dict.fromkeys(item.table for item in items)
        if table
    }
    columns = {
        name: np.full(len(items), "", object)
        for columns_of_table in others.values()
        for name in columns_of_table
    }
    for position, item in enumerate(items if columns else ()):
        if table := item.table:
            for name, column in others[table].items():
                columns[name][position] = table.rows[item.row][1][column]
    return columns
