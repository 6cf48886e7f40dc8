"""Weighs what may label the images of one folder: its sub-folders, a table, or their names."""

import collections
import dataclasses
import os
from collections.abc import Collection, Iterable
from typing import NamedTuple

from classifier.config.dataset import Source
from classifier.data.sources.layouts import folders
from classifier.data.sources.layouts.layout import (
    LOOSE,
    NO_LABEL,
    UNLISTED,
    Item,
    Listed,
    agree,
    is_many,
    two_fit,
)
from classifier.data.sources.layouts.mentions import is_harmless
from classifier.data.sources.layouts.paths import comparable
from classifier.data.sources.layouts.tree import Tree, is_under, within
from classifier.data.split_names import split_of_folder
from classifier.errors import UserError, listing


class Reading(NamedTuple):
    """Holds one way to label a folder's images."""

    setting: str  # the `layout` that states it
    how: str
    items: list[Item]
    classes: set[str]
    left_out: str  # the reason for any other image in the folder


Readings = dict[str | None, Reading]  # by the folders of splits, or under None for the whole


@dataclasses.dataclass(frozen=True)
class Labeller:
    """Labels the folders of one source, given the tables that list its images."""

    tree: Tree
    source: Source
    key: str  # its section, for messages
    tables: list[Listed]

    def read(self, folder: str, known: Collection[str], is_split: bool) -> Reading:
        """`known` are the training data's classes, as `comparable` spells them."""
        tree, stated = self.tree, self.source.layout
        inner = folders.unwrapped(tree, folder, known)
        items = (folders.by_class if is_split else folders.by_class_with_splits)(tree, inner)
        names = set(tree.with_images(inner)) & {item.label for item in items}
        by_class = Reading("class_folders", "class folders", items, names, LOOSE)
        is_known = any(comparable(name) in known for name in names)
        fits = is_known or (len(names) > 1 and not folders.are_holders(names))
        if stated == "class_folders" and not self.source.wants_table:
            return by_class
        if self.source.label_pattern or stated == "file_names":
            return self._noted(self._by_name(inner), folder)
        is_needed = self.source.wants_table or not (fits or self._names_agree_with_a_column(inner))
        by_table = self._by_table(folder, is_needed)
        if by_table and self._table_wins(folder, by_table, by_class if fits else None):
            return by_table
        if not fits:
            by_name = self._by_name(inner)
            if len(by_name.classes) > 1 or any(comparable(n) in known for n in by_name.classes):
                return self._noted(by_name, folder)
            if known and all(
                folders.are_holders([n]) or folders.is_for_prediction(n) for n in names
            ):
                return Reading("split_folders", "no labels", [], set(), NO_LABEL)
        return self._noted(by_class, folder)

    def _names_agree_with_a_column(self, folder: str) -> bool:
        """Of a table whose label's column is unclear, one may number the classes of the names."""
        unclear = [each for each in self.tables if each.error and each.is_whole]
        named = {item.path: item.label for item in self._by_name(folder).items} if unclear else {}
        for each in unclear:
            rows = [
                (named[i.path], i.table.rows[i.row][1])
                for i in each.items
                if i.table and i.path in named
            ]
            labels = [label for label, _ in rows]
            columns = zip(*(cells for _, cells in rows), strict=False)
            if len(set(labels)) > 1 and any(agree(zip(labels, x, strict=True)) for x in columns):
                return True
        return False

    def _by_name(self, folder: str) -> Reading:
        items = folders.by_name(self.tree, folder, self.source.label_pattern)
        labels = {item.label for item in items}
        if self.source.label_pattern:
            reason = "not matched by label_pattern"
            return Reading("file_names", "label_pattern", items, labels, reason)
        return Reading("file_names", "file names", items, labels, "without a label in the name")

    def _by_table(self, folder: str, is_needed: bool) -> Reading | None:
        mine = [(t, [item for item in t.items if is_under(item.path, folder)]) for t in self.tables]
        good = [(table, items) for table, items in mine if table.has_labels and items]
        marked = {item.path for table, items in good if table.is_label_marked for item in items}
        # Beside a table of labels, one whose last column is unnamed is about something else.
        good = [
            (t, items)
            for t, items in good
            if t.is_label_marked or marked.isdisjoint(i.path for i in items)
        ]
        covered = {item.path for _, items in good for item in items}
        for table, items in mine if is_needed else ():
            if table.error and items and covered.isdisjoint(item.path for item in items):
                raise table.error
        rows = [item for _, items in good for item in items]
        items = self._with_splits(rows)
        how = listing(os.path.basename(table.path) for table, _ in good)
        how += _split_note(folder, rows, items)
        labels = {item.label for item in items} - {""}
        return Reading("tables", how, items, labels, UNLISTED) if labels else None

    def _table_wins(self, folder: str, table: Reading, classes: Reading | None) -> bool:
        source = self.source
        if (
            not classes
            or source.layout == "tables"
            or source.label_column
            or source.builder == "csv"
        ):
            return source.layout != "class_folders"
        folder_of = {item.path: item.label for item in classes.items}
        pairs = {
            (folder_of[i.path], i.label) for i in table.items if i.label and i.path in folder_of
        }
        ours, theirs = ({pair[side] for pair in pairs} for side in (0, 1))
        is_swap = any(a != b and b in ours for a, b in pairs)
        agrees = agree(pairs) and not is_swap
        paths = {item.table.grid.path for item in table.items if item.table}
        used = [each for each in self.tables if each.path in paths]
        is_aside = all(each.is_beside and not each.is_label_marked for each in used)
        is_aside |= all(is_harmless(each.path) and not each.is_label_marked for each in used)
        if agrees or is_aside or 2 * len(table.items) < len(self.tree.images(folder)):
            return False
        if len(ours) == 1:  # it lists one folder, and the others hold something else
            return True
        if source.layout:
            return False
        # Such a file exists to give the labels, and these folders have none of their names.
        are_annotations = all(
            item.table and item.table.grid.labels_whole_images for item in table.items
        )
        if (
            are_annotations
            and len(theirs) > 1
            and set(map(comparable, ours)).isdisjoint(map(comparable, theirs))
        ):
            return True
        raise two_fit(
            folder,
            self.key,
            {
                f"as class folders ({listing(sorted(classes.classes), 4)})": "layout=class_folders",
                f"by {table.how} ({listing(sorted(table.classes), 4)})": "layout=tables",
            },
        )

    def _noted(self, reading: Reading, folder: str) -> Reading:
        """Tables that don't label these images may still give their splits and other columns."""
        good = [table for table in self.tables if table.is_used]
        rows = {item.path: item for table in good for item in table.items}
        if not rows:
            return reading
        items = [
            item._replace(table=row.table, row=row.row) if (row := rows.get(item.path)) else item
            for item in reading.items
        ]
        split = self._with_splits(items, [table for table in good if not table.is_beside])
        how = reading.how + _split_note(folder, items, split)
        return reading._replace(items=split, how=how)

    def _with_splits(self, items: list[Item], tables: Iterable[Listed] | None = None) -> list[Item]:
        """An item without a split takes the one that any table gives its image."""
        splits, clashes = dict[str, Item](), collections.Counter[tuple[str, ...]]()
        for table in self.tables if tables is None else tables:
            for item in table.items:
                if item.split and (first := splits.setdefault(item.path, item)).split != item.split:
                    clashes[
                        tuple(each.table.grid.path for each in (first, item) if each.table)
                    ] += 1
        if (
            is_many(clashes.total(), len(splits))
            and len(set(pair := clashes.most_common()[0][0])) > 1
        ):
            home = self.source.folder
            raise UserError(
                f"{home}: {' and '.join(within(path, home) for path in pair)} put the same images "
                f"in different splits. Set {self.key}.data_dir to one table, and that of "
                "validation_dataset to another."
            )
        if not splits:
            return items
        return [
            i._replace(split=splits[i.path].split) if i.split is None and i.path in splits else i
            for i in items
        ]


def _split_note(folder: str, before: list[Item], after: list[Item]) -> str:
    """Returns the words for the layout's line, if tables put images into another split."""
    default = split_of_folder(os.path.basename(folder)) or "train"
    pairs = zip(before, after, strict=True)
    is_split = any((old.split or default) != (new.split or default) for old, new in pairs)
    return ", split by tables" if is_split else ""
