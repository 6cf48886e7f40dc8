"""The images that tables list: a table that is named, or those that are found in a folder."""

import collections
import contextlib
import dataclasses
import os
import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from classifier.config.dataset import Source
from classifier.data.images.formats import is_image_name
from classifier.data.sources.layouts import folders, sidecars
from classifier.data.sources.layouts.layout import Item, Listed
from classifier.data.sources.layouts.paths import Endings, Finder, steps_of
from classifier.data.sources.layouts.tree import Tree, is_under, within
from classifier.data.sources.tables import formats
from classifier.data.sources.tables.grid import Grid
from classifier.data.sources.tables.table import NoSuchColumn, Table, parse
from classifier.data.split_names import spelt_once, split_among, split_of_folder, standard_split
from classifier.errors import UserError
from classifier.runtime.files import files_at

_MOST_TABLES = 50  # in one folder: more are a file for each image, such as captions or boxes
_MOST_JSON_BYTES = 2**28  # which has to be parsed whole to see what it is
_NUMBER = re.compile(r"[-+\d.,eE]+")
_PREDICTED = re.compile(r"(path|id|decision|class_(name|id)(_\d+)?|class_names|probability(_.+)?)")
_TEMPLATE = re.compile(r"submi(t|ssion)|sample_?sub", re.IGNORECASE)


class Place(NamedTuple):
    """Says where a table's files are looked for."""

    tree: Tree
    roots: Sequence[str]
    endings: Endings | None


def place_of(tree: Tree, home: str, endings: Endings | None, image_dir: str | None) -> Place:
    """`image_dir`; or else the table's own folder, or one of the folders beside the table."""
    if image_dir:
        return Place(tree, [image_dir], endings)
    roots = [home, *(os.path.join(home, name) for name in tree.contents(home).folders[:50])]
    roots += [endings.folder] if endings else []
    return Place(tree, list(dict.fromkeys(roots)), endings)


def split_of_table(path: str, folder: str | None = None) -> str | None:
    """By its name, or that of the folder that it lies in, below `folder`."""
    *above, name = within(path, folder).split("/") if folder else [os.path.basename(path)]
    stem, ending = os.path.splitext(name)
    own = "test" if _TEMPLATE.search(name) else split_among(name.partition(".")[0])
    if stem == "trainval" and not files_at(path).exists(f"{os.path.dirname(path)}/train{ending}"):
        own = "train"
    return own or next(filter(None, map(split_of_folder, reversed(above))), None)


def items_of(
    grids: Sequence[Grid],
    source: Source,
    place: Place,
    split: str | None,
    class_names: Collection[str] = (),
    needs_labels: bool = True,
) -> list[Item]:
    """An item for each row, found or not. Their `split` is set only by a column or a sheet."""
    finder, items, errors = Finder(place.tree, grids[0].path, *place[1:]), list[Item](), []
    for grid in grids:
        try:
            table = _parsed(_as_meant(grid, finder), source, finder, class_names, needs_labels)
        except UserError as error:
            if len(grids) == 1 or _mentioned(grid, finder):
                raise
            errors.append(error)  # a sheet of notes
            continue
        own = standard_split(grid.sheet) if len(grids) > 1 else None
        items += _rows(table, source, finder, own, own or split)
    if not items:
        raise errors[0]
    return items


def _as_meant(grid: Grid, finder: Finder) -> Grid:
    """Only the files can say whether `a,b/1.jpg` is a path, or a label and a path."""
    sample = grid.lines[:: max(len(grid.lines) // 20, 1)]
    is_list = 2 * sum(finder.is_whole_path(cells[0]) for _, cells in sample) > len(sample)
    return dataclasses.replace(grid, rows=list(grid.lines)) if is_list else grid


def _parsed(
    grid: Grid, source: Source, finder: Finder, class_names: Collection[str], needs_labels: bool
) -> Table:
    with contextlib.suppress(UserError):  # first without searching all that is under the folder
        return parse(grid, source, finder.leads_to_file, class_names, needs_labels=needs_labels)
    return parse(grid, source, finder.may_name_file, class_names, needs_labels=needs_labels)


def _rows(
    table: Table, source: Source, finder: Finder, own: str | None, split: str | None
) -> list[Item]:
    by_split = collections.defaultdict(list)
    for row in range(len(table.rows)):
        cell = table.split(row)
        by_split[own if cell is None else spelt_once(cell)].append(row)
    items, is_any_found = list[Item](), False
    for its, rows in by_split.items():
        cells = [table.cell(row, "path") or "" for row in rows]
        found = finder.find(cells, standard_split(its) if its else split)
        is_any_found = is_any_found or any(found)
        for row, cell, file in zip(rows, cells, found, strict=True):
            name = cell.replace("\\", "/")
            path, name = file or (os.path.join(finder.roots[0], name), name)
            pattern = source.label_pattern
            label = folders.search(pattern, name) if pattern else table.label(row)
            items.append(Item(path, name, label, its, table, row))
    if not is_any_found:
        raise UserError(
            f"{table.place(0)}: {table.cell(0, 'path')} is not in {finder.roots[0]}. Set image_dir "
            "to the folder that the paths start from."
        )
    return sorted(items, key=lambda item: item.row) if len(by_split) > 1 else items


def found_for(
    tree: Tree,
    folder: str,
    beside: str,
    source: Source,
    image_dir: str | None,
    only: Collection[str] | None,
) -> list[Listed]:
    """The tables in the folder, and in `beside`, that list its images. `only` limits the names."""
    endings, found = Endings(tree, image_dir or folder), list[Listed]()
    for path in _candidates(tree, folder, beside):
        if only is None or os.path.basename(path) in only:
            place = place_of(tree, os.path.dirname(path), endings, image_dir)
            found += filter(None, [_listed(path, folder, image_dir or folder, source, place)])
    if (only is None or sidecars.CLASS_FILES in only) and (
        grid := sidecars.class_files(tree, folder)
    ):
        items = items_of([grid], source, Place(tree, [folder], None), None)
        found.append(Listed(grid.path, items, has_labels=True, is_label_marked=True))
    return _with_same_labels(found)


def _listed(path: str, folder: str, scope: str, source: Source, place: Place) -> Listed | None:
    """None if it is no list of the images under `scope`."""
    finder, is_beside = Finder(place.tree, path, *place[1:]), not is_under(path, folder)
    try:
        sample = [file for grid in _start(path, source) for file in _mentioned(grid, finder)]
    except UserError:
        return None
    if not sample:
        return None
    split = split_of_table(path, None if is_beside else folder)
    is_template = bool(_TEMPLATE.search(os.path.basename(path)))
    class_names = {name for _, inner in place.tree.walk(folder) for name in inner.folders}
    sampled, error = [Item(file, file, "") for file in sample if is_under(file, scope)], None
    try:
        grids = formats.read(path, source.encoding)
        if _is_audits(grids[0]):
            return Listed(path, [], is_beside=is_beside)
        _check_is_no_prediction(grids[0])
        try:
            items = _items_or_unlabelled(grids, source, place, split, class_names, is_template)
        except NoSuchColumn as unclear:
            items, error = items_of(grids, source, place, split, needs_labels=False), unclear
    except UserError as unreadable:
        if is_template:
            return None
        return Listed(path, sampled, is_beside=is_beside, error=unreadable, is_whole=False)
    items = _not_elsewhere(items, scope) if is_beside else items
    if not (table := items and items[0].table) or _only_numbers_them(table, items, split):
        return None
    if split:
        items = [item._replace(split=split) if item.split is None else item for item in items]
    has_labels = any(item.label for item in items)
    return Listed(path, items, has_labels, table.is_label_marked, is_beside, error)


def _is_audits(grid: Grid) -> bool:
    """`audit`'s two files are known by their exact headers, and by what their rows hold."""
    header, *rows = [tuple(cells) for _, cells in grid.rows] or [()]
    if header == ("path", "action", "label"):
        return all(row[1:2] in (("exclude",), ("relabel",)) for row in rows)
    kinds = ("label", "duplicate", "leak", "outlier", "quality")
    return header == ("kind", "path", "other", "score") and all(row[0] in kinds for row in rows)


def _check_is_no_prediction(grid: Grid) -> None:
    """Learning from a model's own answers has to be asked for."""
    header = grid.header or (grid.rows[0][1] if grid.rows else ())
    has_scores = any(name.startswith("probability") for name in header)
    if has_scores and all(_PREDICTED.fullmatch(name) or name == "top_k" for name in header):
        raise UserError(
            f"{grid.path}: has just the columns that `predict` writes. To learn from those "
            "answers, set data_dir to it."
        )


def _items_or_unlabelled(
    grids: list[Grid],
    source: Source,
    place: Place,
    split: str | None,
    class_names: Collection[str],
    is_template: bool,
) -> list[Item]:
    """A test table may lack the columns that the training table has."""
    if not is_template:
        try:
            return items_of(grids, source, place, split, class_names)
        except NoSuchColumn:
            if split != "test":
                raise
    return items_of(grids, Source(path_column=source.path_column), place, split, needs_labels=False)


def _with_same_labels(found: list[Listed]) -> list[Listed]:
    """A test table's one spare column holds labels only if they are like the training table's."""
    others = [item for each in found for item in each.items if item.split != "test"]
    labels = {item.label for item in others} - {""}
    columns = {
        table.label_name
        for table in {item.table for item in others}
        if table and table.header[0] != "column 1"
    }

    def is_other(each: Listed) -> bool:
        is_test = all(item.split == "test" for item in each.items)
        is_unsure = is_test and each.has_labels and not each.is_label_marked
        if (table := each.items[0].table if each.items else None) and table.label_name in columns:
            return False
        return bool(is_unsure and labels and labels.isdisjoint(i.label for i in each.items))

    return [
        Listed(each.path, [i._replace(label="") for i in each.items], is_beside=each.is_beside)
        if is_other(each)
        else each
        for each in found
    ]


def _not_elsewhere(items: list[Item], folder: str) -> list[Item]:
    """Without the rows whose files are outside the folder. Those that are nowhere are errors."""
    inside = [is_under(item.path, folder) for item in items]
    if not any(inside):
        return []
    return [
        i for i, ok in zip(items, inside, strict=True) if ok or not files_at(i.path).exists(i.path)
    ]


def _only_numbers_them(table: Table, items: list[Item], split: str | None) -> bool:
    """Returns whether it is a list that only numbers the images or the classes."""
    is_each_its_own = table.has_labels and len({item.label for item in items}) == len(items)
    is_counted = not table.is_label_marked and [i.label for i in items[:5]] == list("12345")
    is_numbered = (table.cell(0, "path") or "").isdigit() and not _NUMBER.fullmatch(items[0].label)
    return is_each_its_own and not split and (is_counted or is_numbered)


def _candidates(tree: Tree, folder: str, beside: str) -> Iterator[str]:
    places = dict(tree.walk(folder))
    with contextlib.suppress(UserError):
        places.setdefault(beside, tree.contents(beside))
    for home, contents in places.items():
        names = list(filter(formats.is_table_name, contents.files))
        if names and "run.json" not in names:
            stems = {name.rpartition(".")[0] for name in contents.files if is_image_name(name)}
            names = [name for name in names if name.rpartition(".")[0] not in stems]
            if len(names) > _MOST_TABLES:
                names = [n for n in names if "label" in n or split_among(n.partition(".")[0])]
            yield from (os.path.join(home, name) for name in names[:_MOST_TABLES])


def _start(path: str, source: Source) -> list[Grid]:
    entry = files_at(path).entry(path)
    is_huge = path.lower().endswith(".json") and entry and entry.size > _MOST_JSON_BYTES
    return (
        [] if is_huge or not (entry and entry.size) else formats.read(path, source.encoding, True)
    )


def _mentioned(grid: Grid, finder: Finder) -> list[str]:
    """The images that the column which has the most of them names in its first rows."""
    by_column = collections.defaultdict(list)
    for _, cells in _as_meant(grid, finder).rows[:200]:
        for column, cell in enumerate(cells[:50]):
            if finder.endings and steps_of(cell) and (found := finder.endings.matches(cell)[0]):
                by_column[column].append(found[0])
    return max(by_column.values(), key=len, default=[])
