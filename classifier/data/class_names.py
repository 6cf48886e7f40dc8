"""Checks class names that a user has typed, so that a table of labels can hold them."""

import csv
import io
import unicodedata
from collections.abc import Iterable

from classifier.data.sources.layouts.paths import comparable, composed
from classifier.data.sources.layouts.unlabelled import means_no_label
from classifier.errors import UserError, argument

MAX_TYPED_CLASSES = 1000
MAX_NAME_LENGTH = 200
_UNPRINTABLE = ("Cc", "Cs", "Zl", "Zp")  # Unicode's controls, surrogates and line separators


def checked_name(text: str) -> str:
    """Returns the name as a table's reader would give it back, or raises a UserError."""
    name = composed(text).replace("\ufeff", "").strip()
    if not name:
        raise UserError("A class needs a name.")
    if len(name) > MAX_NAME_LENGTH:
        raise UserError(f"A name may have at most {MAX_NAME_LENGTH} characters.")
    if any(unicodedata.category(character) in _UNPRINTABLE for character in name):
        raise UserError(f"{name!r} has a line break, a tab or another unprintable character.")
    if means_no_label(name):
        raise UserError(f"{name!r} would be read as having no label. Choose another name.")
    return name


def parse_classes(classes: str | Iterable[str], fewest: int = 2) -> list[str]:
    """Returns the names in a list, or in a text that separates them by commas as a CSV row does."""
    flag = argument("classes")
    if isinstance(classes, str):
        rows = csv.reader(classes.splitlines(), skipinitialspace=True)
        classes = [cell for row in rows for cell in row if cell.strip()]
    try:
        names = [checked_name(str(name)) for name in classes]
    except UserError as error:
        raise UserError(f"{flag}: {error}") from None
    if not fewest <= len(names) <= MAX_TYPED_CLASSES:
        raise UserError(
            f"{flag}: should have from {fewest} to {MAX_TYPED_CLASSES:,} names, as in cat,dog, and "
            f"has {len(names):,}."
        )
    seen = set[str]()
    for name in names:
        if comparable(name) in seen:
            raise UserError(f"{flag}: has {name!r} twice. Remove one.")
        seen.add(comparable(name))
    return names


def format_classes(names: Iterable[str]) -> str:
    """Returns the text that `parse_classes` reads as these names."""
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(names)
    return text.getvalue()
