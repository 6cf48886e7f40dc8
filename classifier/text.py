"""Text files, as people's editors and spreadsheets encode and read them."""

import codecs
import functools
import logging
import re

import chardetng_py

from classifier.errors import UserError

_NEGATIVE = re.compile(r"-\d+(\.\d+)?(e[-+]?\d+)?")
warn_once = functools.cache(logging.getLogger(__name__).warning)  # a table is read for each split


def encoding_of(data: bytes) -> str:
    """Returns what Firefox takes the bytes for. Its detector leaves UTF-16 to the file's mark."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return chardetng_py.detect(data, allow_utf8=True).lower()


def decode_text(data: bytes, name: str, fix: str, stated: str | None = None) -> str:
    """Decodes a text file. A garbled label would become a class, so a guess is shown."""
    encoding = stated or encoding_of(data)
    try:
        text = data.decode(encoding)
    except (UnicodeError, LookupError) as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise UserError(f"{name}:{line}: {error}. {fix}") from None
    if not stated and (doubt := doubt_about(text, encoding)):
        line = next(n for n, each in enumerate(text.split("\n"), 1) if not each.isascii())
        warn_once(f"{name}:{line}: {doubt} {fix}")
    return text


def doubt_about(text: str, guessed_encoding: str) -> str | None:
    """Shows the first line that depends on the encoding, unless that is Unicode."""
    if guessed_encoding.startswith("utf") or text.isascii():
        return None
    line = next(line for line in text.split("\n") if not line.isascii())
    return f"is read as {guessed_encoding}: {line.strip()[:80]!r}. Is that wrong?"


def as_cell(text: str) -> str:
    """For a CSV file: a spreadsheet would run text that starts like a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NEGATIVE.fullmatch(text)
    return "'" * is_formula + text


def from_cell(cell: str) -> str:
    """Undoes `as_cell`."""
    return cell[1:] if cell.startswith("'") and as_cell(cell[1:]) == cell else cell
