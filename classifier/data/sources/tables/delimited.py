"""Splits a text table into cells, detecting the separator that it was saved with."""

import csv
import io
import itertools
import re
from collections.abc import Sequence

from classifier.data.images.formats import EXTENSIONS, is_image_name
from classifier.data.sources.tables.grid import Cells, Grid
from classifier.errors import UserError

_EXTENSION = rf"\.(?:{'|'.join(sorted(EXTENSIONS))})"
_IMAGE = rf"\S.*{_EXTENSION}"
_IMAGE_THEN_SPACE = re.compile(rf"({_IMAGE}) +([^\s,;|].*)", re.IGNORECASE)
_SPACE_THEN_IMAGE = re.compile(rf"(\S+) +({_IMAGE})", re.IGNORECASE)


def grid_of(text: str, table: str) -> Grid:
    """Returns the non-empty rows of a text table. `table` is the file's path, for messages."""
    cleaned = _without_preamble(text)
    separator = _detect_separator(cleaned)
    if separator == " ":
        rows = _split_at_spaces(cleaned, table)
    else:
        rows = _split(cleaned, table, separator)
    return Grid(table, rows, separator=separator, lines=_lines_if_paths(text))


def _without_preamble(text: str) -> str:
    """Blanks Excel's `sep=` line and leading comments, so that line numbers stay the same."""
    text = re.sub(r'^"?sep=."?(?=\r?\n)', "", text.replace("\ufeff", "")).rstrip("\x1a")
    if comments := re.match(r"(#.*\n){2,}", text):  # A single such line may be the header.
        text = "\n" * comments[0].count("\n") + text[comments.end() :]
    return text


def _detect_separator(text: str) -> str:
    """Returns the separator that most of the first lines contain."""
    sample = [re.sub(r'"[^"]*"', "", line).strip() for line in text[:50_000].splitlines()[:200]]
    votes = {mark: sum(mark in line for line in sample) for mark in "\t;,|"}
    after_image = "".join(re.findall(rf"{_EXTENSION}([\t;,|])", "\n".join(sample), re.IGNORECASE))
    separator = max(votes, key=lambda mark: (votes[mark], after_image.count(mark)))
    votes_for_space = sum(bool(_IMAGE_THEN_SPACE.fullmatch(line)) for line in sample)
    return " " if max(votes_for_space, 1) > votes[separator] else separator


def _lines_if_paths(text: str) -> list[Cells]:
    """Returns each line as one cell if all lines end in an image's extension, or else no rows."""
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
            cells = [_without_excel_quotes(cell.strip()) for cell in row]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                rows.append((reader.line_num, cells))
    except csv.Error as error:
        raise UserError(f"{table}:{reader.line_num}: {error}. Check its quotes.") from None
    return rows


def _without_excel_quotes(cell: str) -> str:
    """Unwraps `="007"`, which is written to keep Excel from dropping leading zeros."""
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell


def _split_at_spaces(text: str, table: str) -> list[Cells]:
    """Splits rows at spaces. If names contain spaces, an image's extension ends its cell."""
    rows = _split(text, table, " ")
    last_row = rows[-1][1] if rows else []
    # A number before an image's name is a cell of its own. A word may be the start of that name.
    may_start_name = any(
        re.fullmatch(_IMAGE, cell, re.IGNORECASE) and not before.isdigit()
        for before, cell in itertools.pairwise(last_row[:-1])
    )
    if len({len(cells) for _, cells in rows}) < 2 and not may_start_name:
        return rows
    all_lines = io.StringIO(text, newline="").readlines()
    lines = {number: all_lines[number - 1].strip() for number, _ in rows}
    end_in_images = all(re.fullmatch(_IMAGE, lines[n], re.IGNORECASE) for n, _ in rows[1:])
    start_with_numbers = all(cells[0].isdigit() for _, cells in rows[1:])
    if end_in_images and not start_with_numbers:  # The file is a list of paths alone.
        return [(number, [line]) for number, line in lines.items()]
    return [(number, _split_around_image(lines[number], cells)) for number, cells in rows]


def _split_around_image(line: str, cells: Sequence[str]) -> list[str]:
    """Splits a line before or after the image's name. A quoted line keeps its `cells`."""
    if line.startswith('"'):
        return list(cells)
    if match := _IMAGE_THEN_SPACE.fullmatch(line):
        return [match[1], *re.split(" {2,}", match[2])]
    match = _SPACE_THEN_IMAGE.fullmatch(line)
    return list(match.groups()) if match else line.split(None, 1)
