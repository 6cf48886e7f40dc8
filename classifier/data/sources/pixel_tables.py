"""Reads CSV files that hold pixels: all in one cell, as FER-2013 does, or one in each column."""

import codecs
import csv
import math
import os
import re
from typing import Any, NamedTuple

import numpy as np

from classifier.config.dataset import Source
from classifier.data.examples import Examples
from classifier.data.images.formats import is_image_name
from classifier.data.sources import arrays
from classifier.data.sources.context import ReadContext
from classifier.data.sources.layouts.tree import Tree
from classifier.data.sources.tables import formats
from classifier.data.sources.tables.grid import Grid, as_text
from classifier.data.sources.tables.table import Table, parse, plain
from classifier.data.split_names import split_in_words, standard_split, standardized_split
from classifier.errors import UserError, listing
from classifier.runtime.files import files_at
from classifier.text import encoding_of

_MIN_PIXELS = 16
_PIXEL_COLUMN = re.compile(r"(pixel|px)_?\d+|\d+x\d+", re.IGNORECASE)
_CELL_OF_PIXELS = re.compile(rf'(^|[,;\t])"? *\d{{1,3}}( +\d{{1,3}}){{{_MIN_PIXELS - 1}}}')
_ID_COLUMNS = ("", "id", "imageid", "index")  # These must not be taken for the labels.
_PREVIEW_BYTES = 2**20


class _Preview(NamedTuple):
    """Holds what the start of a CSV file shows."""

    header: list[str]
    first_row: str
    separator: str
    encoding: str


def files_in(tree: Tree, path: str) -> list[str]:
    """Returns the pixel table at `path`, or the pixel tables of a folder that has no images."""
    is_folder = files_at(path).is_folder(path)
    paths = [f"{path}/{name}" for name in tree.contents(path).files] if is_folder else [path]
    found = [file for file in paths if file.lower().endswith(".csv") and _holds_pixels(file)]
    return [] if found and is_folder and tree.has_many_image_files(path) else found


def splits(source: Source, context: ReadContext) -> list[str]:
    paths = _paths_by_split(source, context)
    if None not in paths:
        return [str(split) for split in paths]
    table = _PixelTable(paths[None], source, context).table
    cells = [table.split(row) for row in range(len(table.rows))]
    for row, cell in enumerate(cells):
        if cell is not None and not (source.split or standard_split(cell)):
            raise UserError(
                f"{table.place(row)}: the split {cell[:40]!r} is not train, validation or test. "
                "Change it, or name each dataset's split."
            )
    return list(dict.fromkeys(standardized_split(cell) for cell in cells if cell is not None))


def read(source: Source, split: str | None, context: ReadContext) -> Examples:
    paths = _paths_by_split(source, context)
    loaded = _PixelTable(paths.get(split) or paths[None], source, context)
    table = loaded.table
    rows = list(range(len(table.rows)))
    if split and None in paths:
        rows = [row for row in rows if standardized_split(table.split(row) or "") == split]
    labels = [table.label(row) for row in rows] if table.has_labels else None
    origin = f"{table.grid.path}[{split}]" if split and None in paths else table.grid.path
    return arrays.of_file(origin, loaded.images(rows), labels, context)


def _paths_by_split(source: Source, context: ReadContext) -> dict[str | None, str]:
    """Maps each split to the table that is named after it. A single table has the key None."""
    paths = files_in(context.tree, source.folder)
    if len(paths) == 1:
        return {None: paths[0]}
    found = {split_in_words(os.path.basename(path).partition(".")[0]): path for path in paths}
    if None in found or len(found) < max(len(paths), 1):
        raise UserError(
            f"{source.folder}: has {listing(paths, 3) or 'no table of pixels'}. Name one table "
            "of pixels in data_dir."
        )
    return found


def _first_lines(path: str, encoding: str | None = None) -> _Preview:
    data = files_at(path).read_range(path, 0, _PREVIEW_BYTES)
    encoding = encoding or encoding_of(data[: 2**16].rpartition(b"\n")[0])
    header, row, *_ = (*data.decode(encoding, "replace").lstrip("\ufeff").splitlines(), "", "")
    separator = max(",;\t", key=header.count)
    names = [cell.strip() for cell in next(csv.reader([header], delimiter=separator))]
    return _Preview(names, row, separator, encoding)


def _holds_pixels(path: str) -> bool:
    try:
        header, row, separator, _ = _first_lines(path)
    except (OSError, csv.Error):
        return False
    if any(is_image_name(cell.strip(' "')) for cell in row.split(separator)):
        return False
    is_wide = sum(bool(_PIXEL_COLUMN.fullmatch(name)) for name in header) >= _MIN_PIXELS
    is_named = any(re.search("pixel|^im(age|g)$", name.lower()) for name in header)
    return is_wide or (is_named and bool(_CELL_OF_PIXELS.search(row)))


class _PixelTable:
    """Holds one table: its pixels as they were stored, and its other columns as a `Table`."""

    def __init__(self, path: str, source: Source, context: ReadContext) -> None:
        with formats.library_errors(path):
            columns = _read_columns(path, source.encoding)
        pixel_names = sorted(
            filter(_PIXEL_COLUMN.fullmatch, columns),
            key=lambda name: list(map(int, re.findall(r"\d+", name))),
        )
        self._pixel_columns = [columns[name] for name in pixel_names]
        others = {
            name: column
            for name, column in columns.items()
            if not (_PIXEL_COLUMN.fullmatch(name) or plain(name) in _ID_COLUMNS)
        }
        if not self._pixel_columns:
            # The pixels are in the column whose first cell is longest.
            lengths = {
                name: len(str(column[0])) if len(column) else 0 for name, column in others.items()
            }
            self._pixel_cells = others.pop(max(lengths, key=lengths.__getitem__))
        count = len(next(iter(columns.values())))
        texts = (map(as_text, column.to_pylist()) for column in others.values())
        cells = zip(map(str, range(count)), *texts, strict=True)
        grid = Grid(path, list(enumerate(cells, 2)), ["", *others], image_column="")
        self.table: Table = parse(
            grid, source, lambda _: False, needs_labels=not context.is_unlabelled
        )

    def images(self, rows: list[int]) -> np.ndarray:
        """Returns the rows' images, which must be square: grey, or RGB with interleaved values."""
        path = self.table.grid.path
        if self._pixel_columns:
            if any(column.null_count for column in self._pixel_columns):
                raise UserError(f"{path}: has an empty cell among its pixels. Fill it in.")
            values = np.stack([column.to_numpy() for column in self._pixel_columns], 1)[rows]
        else:
            images = [self._parse_cell(row) for row in rows]
            for row, image in zip(rows, images, strict=True):
                if len(image) != len(images[0]):
                    raise UserError(
                        f"{self.table.place(row)}: should have {len(images[0]):,} pixels, as the "
                        "first image has. Correct the row."
                    )
            values = np.stack(images)
        for channels in (1, 3):
            side = math.isqrt(values.shape[1] // channels)
            if side * side * channels == values.shape[1]:
                return values.reshape(-1, side, side, channels)
        raise UserError(
            f"{path}: {values.shape[1]:,} values do not make a square image. Save the images as "
            ".npz."
        )

    def _parse_cell(self, row: int) -> np.ndarray:
        try:
            return np.frombuffer(bytes(map(int, self._pixel_cells[row].as_py().split())), np.uint8)
        except ValueError:
            place = self.table.place(row)
            raise UserError(f"{place}: pixels should be whole numbers from 0 to 255.") from None


def _read_columns(path: str, stated_encoding: str | None) -> dict[str, Any]:
    """Reads the columns with Arrow, since Python's reader would make an object of each pixel."""
    import pyarrow as pa
    import pyarrow.csv

    entry = files_at(path).entry(path)
    formats.check_size(path, entry.size if entry else 0)
    header, row, separator, encoding = _first_lines(path, stated_encoding)
    if codecs.lookup(encoding).name == "utf-8":
        # Arrow does not decode plain UTF-8, and would print a traceback for a damaged row.
        encoding = "utf-8-sig"
    pixel_type = pa.float32() if "." in row else pa.uint8()  # pandas may write 255 as 255.0.
    types = {name: pixel_type if _PIXEL_COLUMN.fullmatch(name) else pa.string() for name in header}
    with files_at(path).open(path) as file:
        table = pyarrow.csv.read_csv(
            file,
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=2**24,
                skip_rows=1,
                column_names=header,
                encoding=encoding,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
            ),
            pyarrow.csv.ConvertOptions(column_types=types),
        )
    columns = zip(header, table.columns, strict=True)
    return {
        name: column.cast(pa.uint8()) if column.type == pixel_type else column
        for name, column in columns
    }
