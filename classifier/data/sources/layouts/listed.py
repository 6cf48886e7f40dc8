"""Turns the rows of a table into items, each with the image file that its row names."""

import collections
import contextlib
import dataclasses
import os
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from classifier.config.dataset import Source
from classifier.data.sources.layouts import folders
from classifier.data.sources.layouts.layout import Item
from classifier.data.sources.layouts.paths import Endings, FileFinder, path_components
from classifier.data.sources.layouts.tree import Tree, within
from classifier.data.sources.tables.grid import Grid
from classifier.data.sources.tables.table import Table, parse
from classifier.data.split_names import (
    split_in_words,
    split_of_folder,
    standard_split,
    standardized_split,
)
from classifier.errors import UserError
from classifier.runtime.files import files_at

_MAX_ROOTS = 50
SUBMISSION_TEMPLATE = re.compile(r"submi(t|ssion)|sample_?sub", re.IGNORECASE)


class SearchPath(NamedTuple):
    """Says where the files that a table names are looked for."""

    tree: Tree
    roots: Sequence[str]  # the folders that paths may start from, the likeliest first
    endings: Endings | None  # finds the files whose paths lead nowhere

    def finder(self, table: str) -> FileFinder:
        return FileFinder(self.tree, table, self.roots, self.endings)


def place_of(tree: Tree, home: str, endings: Endings | None, image_dir: str | None) -> SearchPath:
    """Returns where to look for the files of a table that lies in the folder `home`.

    That is `image_dir` if it is given. Otherwise it is `home`, and each folder in `home`.
    """
    if image_dir:
        return SearchPath(tree, [image_dir], endings)
    roots = [home, *(os.path.join(home, name) for name in tree.contents(home).folders[:_MAX_ROOTS])]
    if endings:
        roots.append(endings.folder)
    return SearchPath(tree, list(dict.fromkeys(roots)), endings)


def split_of_table(path: str, folder: str | None = None) -> str | None:
    """Returns the split that a table's name gives, or else its nearest folder below `folder`."""
    *parents, name = within(path, folder).split("/") if folder else [os.path.basename(path)]
    stem, extension = os.path.splitext(name)
    if stem == "trainval" and not files_at(path).exists(
        f"{os.path.dirname(path)}/train{extension}"
    ):
        return "train"
    if SUBMISSION_TEMPLATE.search(name):
        return "test"
    by_name = split_in_words(name.partition(".")[0])
    return by_name or next(filter(None, map(split_of_folder, reversed(parents))), None)


def items_of(
    grids: Sequence[Grid],
    source: Source,
    place: SearchPath,
    split: str | None,
    class_names: Collection[str] = (),
    needs_labels: bool = True,
) -> list[Item]:
    """Returns an item for each row of a table's sheets, whether or not its file exists.

    `split` is the table's split, and only helps to find the files. An item gets a split only from
    a column, or from the name of its sheet.
    """
    finder = place.finder(grids[0].path)
    items = list[Item]()
    errors = []
    for grid in grids:
        try:
            table = _parse(_rejoin_paths(grid, finder), source, finder, class_names, needs_labels)
        except UserError as error:
            if len(grids) == 1 or sample_of_listed_images(grid, finder):
                raise
            errors.append(error)  # A sheet that names no images holds only notes.
            continue
        sheet_split = standard_split(grid.sheet) if len(grids) > 1 else None
        items += _items_of_rows(table, source, finder, sheet_split, sheet_split or split)
    if not items:
        raise errors[0]
    return items


def _rejoin_paths(grid: Grid, finder: FileFinder) -> Grid:
    """Makes each line one cell, if the lines are paths that contain the separator.

    Only the files can show whether `a,b/1.jpg` is one path, or a label and a path.
    """
    sample = grid.lines[:: max(len(grid.lines) // 20, 1)]
    are_paths = 2 * sum(finder.is_whole_path(cells[0]) for _, cells in sample) > len(sample)
    return dataclasses.replace(grid, rows=list(grid.lines)) if are_paths else grid


def _parse(
    grid: Grid, source: Source, finder: FileFinder, class_names: Collection[str], needs_labels: bool
) -> Table:
    """Parses a grid, first in the cheap way that does not index every image under the folder."""
    with contextlib.suppress(UserError):
        return parse(grid, source, finder.leads_to_file, class_names, needs_labels=needs_labels)
    return parse(grid, source, finder.may_name_file, class_names, needs_labels=needs_labels)


def _items_of_rows(
    table: Table,
    source: Source,
    finder: FileFinder,
    sheet_split: str | None,
    table_split: str | None,
) -> list[Item]:
    rows_by_split = collections.defaultdict(list)
    for row in range(len(table.rows)):
        cell = table.split(row)
        rows_by_split[sheet_split if cell is None else standardized_split(cell)].append(row)
    pattern = source.label_pattern
    items = list[Item]()
    is_any_found = False
    for split, rows in rows_by_split.items():
        cells = [table.cell(row, "path") or "" for row in rows]
        files = finder.find(cells, standard_split(split) if split else table_split)
        is_any_found = is_any_found or any(files)
        for row, cell, file in zip(rows, cells, files, strict=True):
            if file:
                path, name = file
            else:
                name = cell.replace("\\", "/")
                path = os.path.join(finder.roots[0], name)
            label = folders.search(pattern, name) if pattern else table.label(row)
            items.append(Item(path, name, label, split, table, row))
    if not is_any_found:
        raise UserError(
            f"{table.place(0)}: {table.cell(0, 'path')} is not in {finder.roots[0]}. Set image_dir "
            "to the folder that the paths start from."
        )
    return sorted(items, key=lambda item: item.row) if len(rows_by_split) > 1 else items


def sample_of_listed_images(grid: Grid, finder: FileFinder) -> list[str]:
    """Returns the images that the first 200 rows name, in the column that names the most."""
    by_column = collections.defaultdict(list)
    for _, cells in _rejoin_paths(grid, finder).rows[:200]:
        for column, cell in enumerate(cells[:50]):
            if (
                finder.endings
                and path_components(cell)
                and (paths := finder.endings.matches(cell).paths)
            ):
                by_column[column].append(paths[0])
    return max(by_column.values(), key=len, default=[])
