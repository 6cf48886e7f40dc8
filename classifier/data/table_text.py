"""A table of paths and labels, as spreadsheets and competitions save it, to its rows."""

import csv
import io
import re
from collections.abc import Callable
from typing import NamedTuple

from classifier.config.dataset import Source
from classifier.data.formats import is_image_name
from classifier.errors import UserError, listing
from classifier.text import decode_text

MAX_BYTES = 2**30
_HEADER_WITHIN = 50
# For each kind of column, the names that mean it: surely, and only if there is no surer one.
_USUAL = {
    "path": (
        "path filepath filename file fname imagepath imgpath imagefile imagename imgname",
        "image img photo picture imageid imgid",
        "id name",
    ),
    "label": ("label labels class classname labelname category target", "y classid labelid"),
    "split": ("split subset partition", "set usage dataset"),
    "environment": (),
}


class Row(NamedTuple):
    line: int
    path: str
    label: str
    split: str | None
    environment: str | None


Cells = tuple[int, list[str]]


def parse(data: bytes, table: str, source: Source, is_file: Callable[[str], bool]) -> list[Row]:
    """`is_file` says whether a cell names an image, for columns with names of their own."""
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise UserError(f"{table}: is a spreadsheet's own file. Save it as CSV.")
    text = re.sub(r'^"?sep=."?(?=\r?\n)', "", decode_text(data).replace("\ufeff", ""))
    rows = _cells(text.rstrip("\x1a"), table)
    if not rows:
        raise UserError(f"{table}: is empty. Give it a row for each image: its path and its label.")
    header, body = _split_header(rows, table, source, is_file)
    if not body:
        raise UserError(f"{table}: has a header but no rows. Give it a row for each image.")
    path, label, *others = _columns(header, body, table, source, is_file)
    parsed = []
    for line, cells in body:
        if len(cells) > len(header):
            raise UserError(
                f"{table}:{line}: has {len(cells)} cells, and the header {len(header)}. Put quotes "
                "around a name that holds the separator."
            )
        if any(
            re.search("[\r\n]", cell) for cell in cells[path : path + 1] + cells[label : label + 1]
        ):
            raise UserError(f"{table}:{line}: a path or label spans lines. Check its quotes.")
        if cells != header:  # as where two tables were joined
            cells = cells + [""] * (len(header) - len(cells))
            split, environment = (None if index is None else cells[index] for index in others)
            parsed.append(Row(line, cells[path], cells[label], split, environment))
    return parsed


def _cells(text: str, table: str) -> list[Cells]:
    """The rows that hold anything, split at the separator that most of the first lines have."""
    sample = [re.sub(r'"[^"]*"', "", line) for line in text[:50_000].splitlines()[:200]]
    separator = max("\t;,|", key=lambda mark: sum(mark in line.strip() for line in sample))
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    rows = []
    try:
        for row in reader:
            cells = [re.sub(r'^="(.*)"$', r"\1", cell.strip()) for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append((reader.line_num, cells))
    except csv.Error as error:
        raise UserError(f"{table}:{reader.line_num}: {error}. Check its quotes.") from None
    return rows


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _named(header: list[str], kind: str, source: Source) -> list[int]:
    stated = getattr(source, f"{kind}_column")
    for names in [[_plain(stated)]] if stated else map(str.split, _USUAL[kind]):
        if found := [index for index, name in enumerate(header) if _plain(name) in names]:
            return found
    return []


def _split_header(
    rows: list[Cells], table: str, source: Source, is_file: Callable[[str], bool]
) -> tuple[list[str], list[Cells]]:
    """The header is the row before the first image. Above it may be a title."""
    for index, (_, cells) in enumerate(rows[:_HEADER_WITHIN]):
        if len(cells) < 2:
            continue
        if not any(is_image_name(cell) or is_file(cell) for cell in cells):
            if _named(cells, "path", source) and _named(cells, "label", source):
                return cells, rows[index + 1 :]
            continue
        above = [row for row in rows[:index] if len(row[1]) >= len(cells)]
        if len(above) > 1:
            raise UserError(
                f"{table}:{above[-1][0]}: is this the header, or a row whose image is missing? "
                "Set path_column and label_column, or remove the lines above the header."
            )
        numbered = [f"column {number}" for number in range(1, len(cells) + 1)]
        return above[0][1] if above else numbered, rows[index:]
    raise UserError(
        f"{table}: no row names an image and its label. Separate the two with commas, and set "
        "image_dir if the images are elsewhere."
    )


def _columns(
    header: list[str], body: list[Cells], table: str, source: Source, is_file: Callable[[str], bool]
) -> tuple[int, int, int | None, int | None]:
    found = {kind: _named(header, kind, source) for kind in _USUAL}
    if not source.path_column:
        first = body[0][1][: len(header)]
        files = [i for i, cell in enumerate(first) if is_image_name(cell)]
        files = files or [i for i, cell in enumerate(first) if is_file(cell)]
        found["path"] = [i for i in found["path"] if i in files] or files or found["path"]
    if not source.label_column and not found["label"]:
        taken = found["path"] + found["split"] + found["environment"]
        found["label"] = [i for i, name in enumerate(header) if name and i not in taken]
    for kind, columns in found.items():
        is_optional = kind in ("split", "environment") and not getattr(source, f"{kind}_column")
        if len(columns) > 1 or not (columns or is_optional):
            raise UserError(
                f"{table}: which column holds the {kind}? Set {kind}_column to one of "
                f"{listing(filter(None, header), 12)}."
            )
    split, environment = (next(iter(found[kind]), None) for kind in ("split", "environment"))
    return found["path"][0], found["label"][0], split, environment
