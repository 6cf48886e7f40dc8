"""Reads CelebA's list of attributes and its list of partitions."""

import os

from classifier.data.sources.tables.grid import SIGNS, Cells, Grid

_PARTITIONS = {"0": "train", "1": "validation", "2": "test"}


def grid_of(text: str, path: str) -> Grid | None:
    """Parses a list of attributes, or returns None for any other text.

    Such a list has an optional count, a header that may lack the column of the files, and then a
    file name and a 1 or -1 for each attribute on every line.
    """
    first_lines = [line.split() for line in text[:100_000].lstrip("\ufeff").splitlines()[:3]]
    header_index = (
        1 if first_lines and len(first_lines[0]) == 1 and first_lines[0][0].isdecimal() else 0
    )
    if len(first_lines) < header_index + 2:
        return None
    header, first_row = first_lines[header_index : header_index + 2]
    # The attributes are the 1 and -1 at the end of a row, since a file name may contain spaces.
    count = next((n for n, cell in enumerate(reversed(first_row)) if cell not in SIGNS), 0)
    has_other_separator = any(mark in "".join(header) for mark in ",;|")
    if count < 2 or len(header) - count not in (0, 1) or has_other_separator:
        return None
    if not SIGNS.keys().isdisjoint(header):
        return None
    rows = list[Cells]()
    for number, line in enumerate(text.splitlines()[header_index + 1 :], header_index + 2):
        if line.strip():
            rows.append((number, line.strip().rsplit(None, count)))
    if any(len(cells) <= count or not SIGNS.keys() >= set(cells[1:]) for _, cells in rows):
        return None
    return Grid(path, rows, ["path", *header[-count:]], image_column="path")


def with_named_partitions(grid: Grid) -> Grid:
    """Names the splits of CelebA's `list_eval_partition`, and returns any other table unchanged.

    Only that file is known to mean train, validation and test by 0, 1 and 2.
    """
    if not os.path.basename(grid.path).lower().startswith("list_eval_partition."):
        return grid
    has_header = bool(grid.rows) and grid.rows[0][1][-1] not in _PARTITIONS
    body = grid.rows[1:] if has_header else grid.rows
    if not all(len(cells) == 2 and cells[1] in _PARTITIONS for _, cells in body):
        return grid
    rows: list[Cells] = [(line, [cells[0], _PARTITIONS[cells[1]]]) for line, cells in body]
    return Grid(grid.path, rows, ["path", "split"], image_column="path")
