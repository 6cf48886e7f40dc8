"""Parses the lists and numbers that are written in a table's cells."""

import ast
import re
from collections.abc import Sequence

from classifier.data.sources.tables.grid import Values, as_text

SEPARATORS = (";", "|", ",", " ")  # from the least ambiguous to the most
_PLAIN = r"[-+]?(\d+({0}\d*)?|{0}\d+)([eE][-+]?\d+)?"
_GROUPED = r"[-+]?[1-9]\d{{0,2}}([{1} \u00a0\u202f']\d{{3}})+({0}\d*)?"
_NUMBERS = {
    mark: re.compile(f"{_PLAIN}|{_GROUPED}".format(re.escape(mark), other), re.ASCII)
    for mark, other in (".,", ",.")
}


def listed(cell: str) -> tuple[str, ...] | None:
    """Parses a list as JSON, Python or NumPy prints one. Returns None for any other cell."""
    if isinstance(cell, Values):
        return cell.values
    if cell[:1] + cell[-1:] not in ("[]", "{}", "()"):
        return None
    inner = cell[1:-1].strip()
    if "'" not in inner and '"' not in inner:
        if "," in inner:
            return parts(inner, ",")
        return None if cell[0] == "(" else parts(inner, " ")
    try:
        values = ast.literal_eval("[" + re.sub(r"""(['"])\s+(['"])""", r"\1,\2", inner) + "]")
    except (ValueError, SyntaxError, MemoryError, RecursionError):
        return None
    return tuple(map(as_text, values))


def parts(cell: str, separator: str | None) -> tuple[str, ...]:
    """Splits a cell into stripped, non-empty parts. Without a separator, it stays whole."""
    pieces = cell.split(None if separator == " " else separator) if separator else [cell]
    return tuple(filter(None, map(str.strip, pieces)))


def number(cell: str, decimal_mark: str) -> float | None:
    """Parses a number that may have grouped digits or a percent sign, or else returns None."""
    cell = cell.replace("\u2212", "-").removesuffix("%").rstrip()
    if not _NUMBERS[decimal_mark].fullmatch(cell):
        return None
    return float(re.sub(rf"[^-+\deE{decimal_mark}]", "", cell).replace(",", "."))


def decimal_mark(column: Sequence[str], separator: str = "") -> str | None:
    """Returns a column's decimal mark, "." or ",", or None if it could be either.

    The first cell that only one mark can parse decides. Failing that, a semicolon as the table's
    `separator` suggests decimal commas.
    """
    for cell in column:
        if "," in cell or "." in cell:
            fits_point = _is_number(cell, ".")
            if fits_point != _is_number(cell, ","):
                return "." if fits_point else ","
    marked = [cell for cell in column if ("," in cell or "." in cell) and _is_number(cell, ".")]
    if separator == ";" and marked:
        return "," if all("," in cell or not _is_number(cell, ".") for cell in column) else None
    return None if any("," in cell for cell in marked) else "."


def _is_number(cell: str, mark: str) -> bool:
    return number(cell, mark) is not None
