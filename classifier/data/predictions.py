"""Reads the tables of `predict` and `compare`, whose answers must never pass for labels."""

import contextlib
import csv
import io
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from classifier.data.label_table import TAG_SEPARATOR, path_on_disk
from classifier.data.labels import Classes
from classifier.data.sources import archives
from classifier.data.sources.tables import formats
from classifier.data.sources.tables.grid import Grid, Values
from classifier.data.sources.tables.outputs import (
    header_at,
    header_of,
    is_disagreements,
    is_predictions,
)
from classifier.errors import UserError, argument, listing
from classifier.runtime.files import absolute, files_at, is_remote
from classifier.text import escape_cell, unescape_cell

_ANSWER_WORDS = {"class": "class", "tag": "tags", "target": "value"}  # by a kind's noun
_NAME_COLUMN = r"class_name|(old|new)_(class|tags)"
_SAMPLED_PATHS = 20


class Queue(NamedTuple):
    """Holds a table's images, in the order in which they are worth labelling."""

    paths: list[str]  # absolute
    suggestions: dict[str, tuple[str, ...]]  # by path
    class_names: list[str]
    has_tags: bool
    root: str  # the folder that the paths start from
    image_dir: str | None  # the archive or the bucket that has the images, if they are in one


def encode_disagreements(kind: Classes, rows: Iterable[Sequence[str]]) -> bytes:
    """Returns `compare`'s table. Each row is a path, the old answer and the new answer."""
    word = _ANSWER_WORDS[kind.noun]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["path", f"old_{word}", f"new_{word}"])
    writer.writerows(map(escape_cell, row) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")


def is_as_compare_writes(data: bytes) -> bool:
    return bool(re.match(rb"path,old_(\w+),new_\1\n", data))


def read_queue(path: str, image_dir: str | None, cache_dir: str) -> Queue | None:
    """Returns the images in a table of `predict` or `compare`, or None for any other data."""
    header = header_at(path)
    if not (is_predictions(header) or is_disagreements(header)):
        return None
    rows = [row for row in _rows_of(formats.read(path, None)[0]) if not row.get("error")]
    if not rows:
        raise UserError(f"{path}: lists no readable image, so there is nothing to label.")
    answer_columns = [name for name in header if re.match(_NAME_COLUMN, name)]
    if not answer_columns:
        raise UserError(f"{path}: has numbers, but only classes and tags can be labelled.")
    has_tags = "class_names" in header or "old_tags" in header
    if is_predictions(header):
        rows.sort(key=lambda row: _certainty(row, has_tags))
    cells = [unescape_cell(row["path"]) for row in rows]
    root, archive = _start_of_paths(path, cells, image_dir)
    paths = [path_on_disk(cell, root) for cell in cells]
    if archive:
        root = archives.unpacked(archive, cache_dir)
        paths = [root + each.removeprefix(archive) for each in paths]

    def names_in(cell: str) -> tuple[str, ...]:
        parts = unescape_cell(cell).split(TAG_SEPARATOR) if has_tags else [unescape_cell(cell)]
        return tuple(filter(None, cell.values if isinstance(cell, Values) else parts))

    names = {name for row in rows for x in answer_columns for name in names_in(row.get(x, ""))}
    if has_tags:
        names |= {x.removeprefix("probability_") for x in header if x.startswith("probability_")}
    # A suggestion would bias the labels that decide between two models.
    suggestions = {}
    if is_predictions(header):
        pairs = zip(paths, rows, strict=True)
        suggestions = {each: names_in(row.get(answer_columns[0], "")) for each, row in pairs}
    in_bucket = "/".join(paths[0].split("/")[:3]) if is_remote(paths[0]) else None
    unique_paths = list(dict.fromkeys(paths))
    return Queue(
        unique_paths, suggestions, sorted(names), has_tags, in_bucket or root, archive or in_bucket
    )


def _rows_of(grid: Grid) -> list[dict[str, str]]:
    header, body = header_of(grid), grid.rows if grid.header else grid.rows[1:]
    return [dict(zip(header, cells, strict=False)) for _, cells in body]


def _certainty(row: Mapping[str, str], has_tags: bool) -> float:
    """Returns the answer's probability, or the certainty of the least certain tag."""
    cells = [row.get("probability", "")]
    if has_tags:
        cells = [cell for name, cell in row.items() if name.startswith("probability_")]
    with contextlib.suppress(ValueError):  # A spreadsheet may have written a decimal comma.
        probabilities = [float(cell.replace(",", ".")) for cell in cells]
        return min(max(each, 1 - each) if has_tags else each for each in probabilities)
    return 1.0


def _start_of_paths(
    table: str, cells: Sequence[str], image_dir: str | None
) -> tuple[str, str | None]:
    """Returns the folder that the paths start from, and the archive that they lead into, if any.

    `predict` writes each path as it was given, so a path starts where that command was run.
    """
    sample = cells[:: max(len(cells) // _SAMPLED_PATHS, 1)]
    around_table = [] if is_remote(table) else list(map(str, Path(table).parents))
    roots = [absolute(image_dir)] if image_dir else [os.getcwd(), *around_table]
    fix = (
        f"add {argument('set', 'train_dataset.image_dir=DIR')} with the folder that the paths "
        "start from."
    )
    found: dict[str, tuple[str, str | None]] = {}  # by where the first path leads
    for root in roots:
        paths = [path_on_disk(cell, root) for cell in sample]
        are_files = 2 * sum(files_at(path).exists(path) for path in paths) > len(paths)
        archive = None if are_files else _archive_around(cells, root)
        if are_files or archive:
            found.setdefault(os.path.realpath(paths[0]), (root, archive))
    if len(found) > 1:
        starts = listing(root for root, _ in found.values())
        raise UserError(f"{table}: its images may be under any of {starts}. To choose, {fix}")
    if not found:
        raise UserError(
            f"{table}: cannot find its images, such as {cells[0]}. They have to be files, or lie "
            f"in one archive. If they are, {fix}"
        )
    return next(iter(found.values()))


def _archive_around(cells: Sequence[str], root: str) -> str | None:
    """Returns the local file that all the paths lead into, if there is one."""
    first = path_on_disk(cells[0], root)
    archive = None if is_remote(first) else next(filter(Path.is_file, Path(first).parents), None)
    if archive and all(path_on_disk(cell, root).startswith(f"{archive}/") for cell in cells):
        return str(archive)
    return None
