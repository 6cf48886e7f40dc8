"""Finds the tables that list a folder's images, among the other files that lie with them."""

import contextlib
import logging
import os
import re
from collections.abc import Collection, Iterator

from classifier.config.dataset import Source
from classifier.data.images.formats import is_image_name
from classifier.data.sources.layouts import sidecars
from classifier.data.sources.layouts.layout import FoundTable, Item
from classifier.data.sources.layouts.listed import (
    SUBMISSION_TEMPLATE,
    SearchPath,
    items_of,
    place_of,
    sample_of_listed_images,
    split_of_table,
)
from classifier.data.sources.layouts.paths import Endings
from classifier.data.sources.layouts.tree import Tree, is_under
from classifier.data.sources.tables import formats, outputs
from classifier.data.sources.tables.grid import Grid
from classifier.data.sources.tables.table import NoSuchColumn, Table
from classifier.data.split_names import (
    split_in_words,
)
from classifier.errors import UserError
from classifier.runtime.files import files_at
from classifier.runtime.packages import advice

# A folder with more tables than this has a file for each image, such as captions or boxes.
log = logging.getLogger(__name__)
_MAX_TABLES = 50
_MAX_JSON_BYTES = 2**28  # A JSON file has to be parsed whole to see what it is.
_NUMBER = re.compile(r"[-+\d.,eE]+")


def find_tables(
    tree: Tree,
    folder: str,
    parent: str,
    source: Source,
    image_dir: str | None,
    only_names: Collection[str] | None,
) -> list[FoundTable]:
    """Returns the tables that list the folder's images: under `folder`, or directly in `parent`.

    If `only_names` is given, tables with other file names are ignored.
    """
    image_root = image_dir or folder
    endings = Endings(tree, image_root)
    tables = list[FoundTable]()
    for path in _candidate_tables(tree, folder, parent):
        if only_names is None or os.path.basename(path) in only_names:
            place = place_of(tree, os.path.dirname(path), endings, image_dir)
            if table := _read_found_table(path, folder, image_root, source, place):
                tables.append(table)
    wants_class_files = only_names is None or sidecars.CLASS_FILES in only_names
    if wants_class_files and (grid := sidecars.class_files(tree, folder)):
        items = items_of([grid], source, SearchPath(tree, [folder], None), None)
        tables.append(FoundTable(grid.path, items, has_labels=True, is_label_marked=True))
    return _without_false_test_labels(tables)


def _read_found_table(
    path: str, folder: str, image_root: str, source: Source, place: SearchPath
) -> FoundTable | None:
    """Reads a file that may be a table. Returns None if it lists no images under `image_root`."""
    finder = place.finder(path)
    is_beside = not is_under(path, folder)
    try:
        previews = _preview(path, source)
        sample = [image for grid in previews for image in sample_of_listed_images(grid, finder)]
    except UserError:
        return None
    except ModuleNotFoundError as error:
        problem = f"{path}: may hold labels, but reading it {advice(error.name)}."
        if not is_beside:
            raise UserError(problem) from None
        log.warning(problem)
        return None
    if not sample:
        return None
    split = split_of_table(path, None if is_beside else folder)
    is_template = bool(SUBMISSION_TEMPLATE.search(os.path.basename(path)))
    class_names = {name for _, contents in place.tree.walk(folder) for name in contents.folders}
    column_error = None
    try:
        grids = formats.read(path, source.encoding)
        if outputs.is_output(outputs.header_of(grids[0])) or _is_written_by_audit(grids[0]):
            return FoundTable(path, [], is_beside=is_beside)
        _refuse_predictions(grids[0])
        try:
            items = _items_with_optional_labels(
                grids, source, place, split, class_names, is_template
            )
        except NoSuchColumn as error:
            items = items_of(grids, source, place, split, needs_labels=False)
            column_error = error
    except UserError as error:
        if is_template:
            return None
        sampled = [Item(image, image, "") for image in sample if is_under(image, image_root)]
        return FoundTable(path, sampled, is_beside=is_beside, error=error, is_whole=False)
    if is_beside:
        items = _without_other_folders(items, image_root)
    table = items[0].table if items else None
    if not table or _is_only_an_index(table, items, split):
        return None
    if split:
        items = [item._replace(split=split) if item.split is None else item for item in items]
    has_labels = any(item.label for item in items)
    return FoundTable(path, items, has_labels, table.is_label_marked, is_beside, column_error)


def _is_written_by_audit(grid: Grid) -> bool:
    """Tells whether a table is `audit`'s corrections or findings, by its header and its values."""
    header, *rows = [tuple(cells) for _, cells in grid.rows] or [()]
    if header == ("path", "action", "label"):
        return all(row[1:2] in (("exclude",), ("relabel",)) for row in rows)
    kinds = ("label", "duplicate", "leak", "outlier", "quality")
    return header == ("kind", "path", "other", "score") and all(row[0] in kinds for row in rows)


def _refuse_predictions(grid: Grid) -> None:
    """Raises for the output of `predict`, since training on predictions has to be asked for."""
    if outputs.is_printed_by_predict(outputs.header_of(grid)):
        raise UserError(
            f"{grid.path}: has just the columns that `predict` writes. To train on these "
            "predictions, set data_dir to this file."
        )


def _items_with_optional_labels(
    grids: list[Grid],
    source: Source,
    place: SearchPath,
    split: str | None,
    class_names: Collection[str],
    is_template: bool,
) -> list[Item]:
    """Returns a table's items, without labels if it is a test table that lacks the label column.

    A submission template's labels are placeholders, and are never read.
    """
    if not is_template:
        try:
            return items_of(grids, source, place, split, class_names)
        except NoSuchColumn:
            if split != "test":
                raise
    return items_of(grids, Source(path_column=source.path_column), place, split, needs_labels=False)


def _without_false_test_labels(tables: list[FoundTable]) -> list[FoundTable]:
    """Drops the labels of a test table whose only spare column holds something else.

    The column counts as labels only if its name or its values are those of the training labels.
    """
    training = [item for table in tables for item in table.items if item.split != "test"]
    training_labels = {item.label for item in training} - {""}
    label_names = {
        table.label_name
        for table in {item.table for item in training}
        if table and table.header[0] != "column 1"
    }

    def has_false_labels(found: FoundTable) -> bool:
        table = found.items[0].table if found.items else None
        if table and table.label_name in label_names:
            return False
        is_test = all(item.split == "test" for item in found.items)
        if not (is_test and found.has_labels and training_labels) or found.is_label_marked:
            return False
        return training_labels.isdisjoint(item.label for item in found.items)

    results = []
    for found in tables:
        if has_false_labels(found):
            items = [item._replace(label="") for item in found.items]
            results.append(FoundTable(found.path, items, is_beside=found.is_beside))
        else:
            results.append(found)
    return results


def _without_other_folders(items: list[Item], folder: str) -> list[Item]:
    """Drops the rows whose files exist outside the folder. Missing files stay, to be reported."""
    if not any(is_under(item.path, folder) for item in items):
        return []
    return [
        item
        for item in items
        if is_under(item.path, folder) or not files_at(item.path).exists(item.path)
    ]


def _is_only_an_index(table: Table, items: list[Item], split: str | None) -> bool:
    """Tells whether a table only numbers the images or the classes, and gives no labels."""
    are_labels_unique = table.has_labels and len({item.label for item in items}) == len(items)
    first_labels = [item.label for item in items[:5]]
    numbers_images = not table.is_label_marked and first_labels == ["1", "2", "3", "4", "5"]
    first_path = table.cell(0, "path") or ""
    numbers_classes = first_path.isdigit() and not _NUMBER.fullmatch(items[0].label)
    return are_labels_unique and not split and (numbers_images or numbers_classes)


def _candidate_tables(tree: Tree, folder: str, parent: str) -> Iterator[str]:
    """Yields the files that may be tables, except the sidecars of images and the files of runs."""
    contents_by_folder = dict(tree.walk(folder))
    with contextlib.suppress(UserError):
        contents_by_folder.setdefault(parent, tree.contents(parent))
    for home, contents in contents_by_folder.items():
        names = list(filter(formats.is_table_name, contents.files))
        if not names or "run.json" in names:
            continue
        image_stems = {name.rpartition(".")[0] for name in contents.files if is_image_name(name)}
        names = [name for name in names if name.rpartition(".")[0] not in image_stems]
        if len(names) > _MAX_TABLES:
            names = [x for x in names if "label" in x or split_in_words(x.partition(".")[0])]
        yield from (os.path.join(home, name) for name in names[:_MAX_TABLES])


def _preview(path: str, source: Source) -> list[Grid]:
    """Returns the first rows of a file, or nothing if it is empty or is too large a JSON file."""
    entry = files_at(path).entry(path)
    if not (entry and entry.size):
        return []
    if path.lower().endswith(".json") and entry.size > _MAX_JSON_BYTES:
        return []
    return formats.read(path, source.encoding, only_start=True)
