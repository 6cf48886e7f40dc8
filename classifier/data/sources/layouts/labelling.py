"""Decides what labels the images of one folder: its sub-folders, a table, or the file names."""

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
    FoundTable,
    Item,
    ambiguous_layout_error,
    is_many,
    is_one_to_one,
)
from classifier.data.sources.layouts.mentions import is_harmless
from classifier.data.sources.layouts.paths import comparable
from classifier.data.sources.layouts.tree import Tree, is_under, within
from classifier.data.split_names import split_of_folder
from classifier.errors import UserError, listing


class Labelling(NamedTuple):
    """Holds one way to label a folder's images."""

    setting: str  # the value of `layout` that asks for it
    description: str
    items: list[Item]
    classes: set[str]
    unused_reason: str  # why any other image in the folder is unused


# The keys are the names of split folders, or just None if the data has no split folders.
Labellings = dict[str | None, Labelling]


@dataclasses.dataclass(frozen=True)
class Labeller:
    """Labels the folders of one source, given the tables that list its images."""

    tree: Tree
    source: Source
    key: str  # the source's config section, for messages
    tables: list[FoundTable]

    def label(self, folder: str, known_classes: Collection[str], is_split: bool) -> Labelling:
        """Returns the labelling that fits a folder, or raises `UserError` if two fit.

        `known_classes` are the training data's classes, as `comparable` spells them. `is_split`
        says that the folder is one split, and not the whole data set.
        """
        source = self.source
        inner = folders.unwrapped(self.tree, folder, known_classes)
        by_class = self._by_class(inner, is_split)
        if source.layout == "class_folders" and not source.wants_table:
            return by_class
        if source.label_pattern or source.layout == "file_names":
            return self._with_table_rows(self._by_name(inner), folder)

        names = by_class.classes
        do_folders_fit = _any_known(names, known_classes) or (
            len(names) > 1 and not folders.are_generic(names)
        )
        needs_table = source.wants_table or not (
            do_folders_fit or self._names_match_a_column(inner)
        )
        by_table = self._by_table(folder, needs_table)
        if by_table and self._table_wins(folder, by_table, by_class if do_folders_fit else None):
            return by_table
        if not do_folders_fit:
            by_name = self._by_name(inner)
            if len(by_name.classes) > 1 or _any_known(by_name.classes, known_classes):
                return self._with_table_rows(by_name, folder)
            are_no_classes = all(
                folders.are_generic([name]) or folders.is_for_prediction(name) for name in names
            )
            if known_classes and are_no_classes:
                return Labelling("split_folders", "no labels", [], set(), NO_LABEL)
        return self._with_table_rows(by_class, folder)

    def _by_class(self, folder: str, is_split: bool) -> Labelling:
        if is_split:
            items = folders.by_class(self.tree, folder)
        else:
            items = folders.by_class_with_splits(self.tree, folder)
        classes = set(self.tree.folders_with_images(folder)) & {item.label for item in items}
        return Labelling("class_folders", "class folders", items, classes, LOOSE)

    def _by_name(self, folder: str) -> Labelling:
        items = folders.by_name(self.tree, folder, self.source.label_pattern)
        labels = {item.label for item in items}
        if self.source.label_pattern:
            reason = "not matched by label_pattern"
            return Labelling("file_names", "label_pattern", items, labels, reason)
        return Labelling("file_names", "file names", items, labels, "without a label in the name")

    def _names_match_a_column(self, folder: str) -> bool:
        """Tells whether a table with an unclear label column repeats the labels in the file names.

        The file names can then give the labels, and there is no need to ask for the column.
        """
        unclear = [table for table in self.tables if table.error and table.is_whole]
        if not unclear:
            return False
        label_by_path = {item.path: item.label for item in self._by_name(folder).items}
        for table in unclear:
            rows = [
                (label_by_path[item.path], item.table.rows[item.row][1])
                for item in table.items
                if item.table and item.path in label_by_path
            ]
            labels = [label for label, _ in rows]
            columns = zip(*(cells for _, cells in rows), strict=False)
            if len(set(labels)) > 1 and any(
                is_one_to_one(zip(labels, column, strict=True)) for column in columns
            ):
                return True
        return False

    def _by_table(self, folder: str, needs_table: bool) -> Labelling | None:
        """Returns the labels that tables give the folder's images, or None if they give none.

        With `needs_table`, a table's error is raised unless another table labels its images.
        """
        in_folder = [
            table._replace(items=[item for item in table.items if is_under(item.path, folder)])
            for table in self.tables
        ]
        labelling = [table for table in in_folder if table.has_labels and table.items]
        marked = {item.path for table in labelling if table.is_label_marked for item in table.items}
        # If one table has a column called as labels are, another table's spare column is no label.
        labelling = [
            table
            for table in labelling
            if table.is_label_marked or marked.isdisjoint(item.path for item in table.items)
        ]
        rows = [item for table in labelling for item in table.items]
        covered = {item.path for item in rows}
        for table in in_folder if needs_table else ():
            if table.error and table.items and covered.isdisjoint(x.path for x in table.items):
                raise table.error
        items = _with_table_splits(rows, self._split_by_path(self.tables))
        labels = {item.label for item in items} - {""}
        if not labels:
            return None
        description = listing(os.path.basename(table.path) for table in labelling)
        description += _split_note(folder, rows, items)
        return Labelling("tables", description, items, labels, UNLISTED)

    def _table_wins(self, folder: str, by_table: Labelling, by_class: Labelling | None) -> bool:
        """Tells whether the tables give the labels, and not the class folders.

        `by_class` is None if the folders cannot be classes. Raises `UserError` if both fit.
        """
        source = self.source
        is_table_stated = (
            source.layout == "tables" or source.label_column or source.builder == "csv"
        )
        if not by_class or is_table_stated:
            return source.layout != "class_folders"
        folder_by_path = {item.path: item.label for item in by_class.items}
        pairs = {
            (folder_by_path[item.path], item.label)
            for item in by_table.items
            if item.label and item.path in folder_by_path
        }
        folder_labels = {folder_label for folder_label, _ in pairs}
        table_labels = {table_label for _, table_label in pairs}
        swaps_classes = any(old != new and new in folder_labels for old, new in pairs)
        agrees = is_one_to_one(pairs) and not swaps_classes
        lists_few = 2 * len(by_table.items) < len(self.tree.images(folder))
        if agrees or self._are_tables_incidental(by_table) or lists_few:
            return False
        if (
            len(folder_labels) == 1
        ):  # The table lists one folder, so the others hold something else.
            return True
        if source.layout:
            return False
        # An annotation file exists to give the labels, so it wins over folders with other names.
        are_annotations = all(
            item.table and item.table.grid.labels_whole_images for item in by_table.items
        )
        are_names_different = not _any_known(folder_labels, set(map(comparable, table_labels)))
        if are_annotations and len(table_labels) > 1 and are_names_different:
            return True
        readings = {
            f"as class folders ({listing(sorted(by_class.classes), 4)})": "class_folders",
            f"by {by_table.description} ({listing(sorted(by_table.classes), 4)})": "tables",
        }
        raise ambiguous_layout_error(folder, self.key, readings)

    def _are_tables_incidental(self, by_table: Labelling) -> bool:
        """Tells whether the tables have no named label column, and seem to serve another end."""
        paths = {item.table.grid.path for item in by_table.items if item.table}
        tables = [table for table in self.tables if table.path in paths]
        if any(table.is_label_marked for table in tables):
            return False
        are_beside = all(table.is_beside for table in tables)
        return are_beside or all(is_harmless(table.path) for table in tables)

    def _with_table_rows(self, labelling: Labelling, folder: str) -> Labelling:
        """Links images to the rows of tables that give only their splits or other columns."""
        tables = [table for table in self.tables if table.is_used]
        rows = {item.path: item for table in tables for item in table.items}
        if not rows:
            return labelling
        linked = [
            item._replace(table=row.table, row=row.row) if (row := rows.get(item.path)) else item
            for item in labelling.items
        ]
        split_by_path = self._split_by_path(table for table in tables if not table.is_beside)
        items = _with_table_splits(linked, split_by_path)
        description = labelling.description + _split_note(folder, linked, items)
        return labelling._replace(items=items, description=description)

    def _split_by_path(self, tables: Iterable[FoundTable]) -> dict[str, str | None]:
        """Returns the split that the tables give each image. Raises if two often disagree."""
        first_rows = dict[str, Item]()
        clashes = collections.Counter[tuple[str, ...]]()
        for table in tables:
            for item in table.items:
                if not item.split:
                    continue
                first = first_rows.setdefault(item.path, item)
                if first.split != item.split:
                    clashes[tuple(row.table.grid.path for row in (first, item) if row.table)] += 1
        if is_many(clashes.total(), len(first_rows)):
            paths = clashes.most_common()[0][0]
            if len(set(paths)) > 1:
                root = self.source.folder
                raise UserError(
                    f"{root}: {' and '.join(within(path, root) for path in paths)} put the same "
                    f"images in different splits. Set {self.key}.data_dir to one table, and "
                    "validation_dataset.data_dir to another."
                )
        return {path: row.split for path, row in first_rows.items()}


def _any_known(names: Iterable[str], known_classes: Collection[str]) -> bool:
    return any(comparable(name) in known_classes for name in names)


def _with_table_splits(items: list[Item], split_by_path: dict[str, str | None]) -> list[Item]:
    """Gives each item that has no split the split that a table gives its image."""
    if not split_by_path:
        return items
    return [
        item._replace(split=split_by_path[item.path])
        if item.split is None and item.path in split_by_path
        else item
        for item in items
    ]


def _split_note(folder: str, before: list[Item], after: list[Item]) -> str:
    """Returns the words for the layout's description, if tables moved images to another split."""
    default = split_of_folder(os.path.basename(folder)) or "train"
    pairs = zip(before, after, strict=True)
    is_split = any((old.split or default) != (new.split or default) for old, new in pairs)
    return ", split by tables" if is_split else ""
