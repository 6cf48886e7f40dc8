"""Decodes text files in the encodings that editors use, escapes cells, and words counts."""

import codecs
import functools
import logging
import re

import chardetng_py

from classifier.errors import UserError

_NEGATIVE_NUMBER = re.compile(r"-\d+(\.\d+)?(e[-+]?\d+)?")
# A table is read once for each split, which would otherwise repeat its warnings.
warn_once = functools.cache(logging.getLogger(__name__).warning)


def encoding_of(data: bytes) -> str:
    """Guesses the text encoding of `data`, with the detector that Firefox uses.

    That detector does not recognize UTF-16, so the byte order mark is checked first.
    """
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    return chardetng_py.detect(data, allow_utf8=True).lower()


def decode_text(data: bytes, name: str, fix: str, stated: str | None = None) -> str:
    """Decodes the text file `name` with the `stated` encoding, or else with a guessed encoding.

    A wrong guess would turn a garbled label into a class, so a non-Unicode guess logs a warning.
    `fix` is the advice that ends the warning or the error.
    """
    encoding = stated or encoding_of(data)
    try:
        text = data.decode(encoding)
    except (UnicodeError, LookupError) as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise UserError(f"{name}:{line}: {error}. {fix}") from None
    doubt = None if stated else encoding_warning(text, encoding)
    if doubt:
        line = next(
            number for number, content in enumerate(text.split("\n"), 1) if not content.isascii()
        )
        warn_once(f"{name}:{line}: {doubt} {fix}")
    return text


def encoding_warning(text: str, guessed_encoding: str) -> str | None:
    """Returns a warning that quotes the first non-ASCII line, so that the user can check it.

    Returns None if the guessed encoding is Unicode, or if the text is all ASCII.
    """
    if guessed_encoding.startswith("utf") or text.isascii():
        return None
    line = next(line for line in text.split("\n") if not line.isascii())
    return f"is read as {guessed_encoding}: {line.strip()[:80]!r}. Is that wrong?"


def escape_cell(text: str) -> str:
    """Escapes `text` for a CSV cell, so that a spreadsheet does not run it as a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NEGATIVE_NUMBER.fullmatch(
        text
    )
    return f"'{text}" if is_formula else text


def unescape_cell(cell: str) -> str:
    """Removes the escape that `escape_cell` adds."""
    return cell[1:] if cell.startswith("'") and escape_cell(cell[1:]) == cell else cell


def count_images(count: int) -> str:
    return "1 image" if count == 1 else f"{count:,} images"
