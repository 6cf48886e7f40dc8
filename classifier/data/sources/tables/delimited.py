"""A text table, as spreadsheets and competitions save it, to its cells."""

import csv
import io
import itertools
import re

from classifier.data.images.formats import EXTENSIONS, is_image_name
from classifier.data.sources.tables.grid import Cells, Grid
from classifier.errors import UserError

_EXTENSION = rf"\.(?:{'|'.join(sorted(EXTENSIONS))})"
_IMAGE = rf"\S.*{_EXTENSION}"
_IMAGE_THEN_SPACE = re.compile(rf"({_IMAGE}) +([^\s,;|].*)", re.IGNORECASE)
_SPACE_THEN_IMAGE = re.compile(rf"(\S+) +({_IMAGE})", re.IGNORECASE)


def grid_of(text: str, table: str) -> Grid:
    rows, separator = _cells(text, table)
    return Grid(table, rows, separator=separator, lines=_lines(text))


def _cells(text: str, table: str) -> tuple[list[Cells], str]:
    """The rows that hold anything, split at the separator that most of the first lines have."""
    text = re.sub(r'^"?sep=."?(?=\r?\n)', "", text.replace("\ufeff", "")).rstrip("\x1a")
    if comments := re.match(r"(#.*\n){2,}", text):  # a single such line may be the header
        text = "\n" * comments[0].count("\n") + text[comments.end() :]
    sample = [re.sub(r'"[^"]*"', "", line).strip() for line in text[:50_000].splitlines()[:200]]
    votes = {mark: sum(mark in line for line in sample) for mark in "\t;,|"}
    after_image = "".join(re.findall(rf"{_EXTENSION}([\t;,|])", "\n".join(sample), re.IGNORECASE))
    separator = max(votes, key=lambda mark: (votes[mark], after_image.count(mark)))
    if max(sum(bool(_IMAGE_THEN_SPACE.fullmatch(line)) for line in sample), 1) > votes[separator]:
        return _spaced(text, table), " "
    return _split(text, table, separator), separator


def _lines(text: str) -> list[Cells]:
    """Each line as one cell, if all end as an image's name does: it may be a list of paths."""
    rows = list[Cells]()
    for number, line in enumerate(io.StringIO(text.lstrip("\ufeff"), newline=""), 1):
        if cell := line.strip().strip('"'):
            if not is_image_name(cell):
                return []
            rows.append((number, [cell]))
    return rows


def _split(text: str, table: str, separator: str) -> list[Cells]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
    rows = list[Cells]()
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            cells = [c[2:-1] if c.startswith('="') and c.endswith('"') else c for c in cells]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append((reader.line_num, cells))
    except csv.Error as error:
        raise UserError(f"{table}:{reader.line_num}: {error}. Check its quotes.") from None
    return rows


def _spaced(text: str, table: str) -> list[Cells]:
    """Where names hold spaces too, the image's extension shows where its cell ends."""
    rows = _split(text, table, " ")
    last = rows[-1][1] if rows else []
    # A number before an image's name is a cell of its own. A word may be the start of that name.
    starts_name = any(
        re.fullmatch(_IMAGE, cell, re.IGNORECASE) and not before.isdigit()
        for before, cell in itertools.pairwise(last[:-1])
    )
    if len({len(cells) for _, cells in rows}) < 2 and not starts_name:
        return rows
    lines = io.StringIO(text, newline="").readlines()
    whole = [(number, lines[number - 1].strip(), cells) for number, cells in rows]
    if all(re.fullmatch(_IMAGE, line, re.IGNORECASE) for _, line, _ in whole[1:]) and not all(
        cells[0].isdigit() for _, cells in rows[1:]
    ):
        return [(number, [line]) for number, line, _ in whole]  # a list of paths alone

    def around_image(line: str, cells: list[str]) -> list[str]:
        if line.startswith('"'):
            return cells
        if match := _IMAGE_THEN_SPACE.fullmatch(line):
            return [match[1], *re.split(" {2,}", match[2])]
        match = _SPACE_THEN_IMAGE.fullmatch(line)
        return list(match.groups()) if match else line.split(None, 1)

    return [(number, around_image(line, list(cells))) for number, line, cells in whole]
