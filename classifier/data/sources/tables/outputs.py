"""Recognises the tables that `predict` and `compare` write, by their columns."""

import contextlib
import re
from collections.abc import Sequence

from classifier.data.sources.tables import formats
from classifier.data.sources.tables.grid import Grid
from classifier.errors import UserError
from classifier.runtime.files import files_at

_PREDICT_COLUMN = re.compile(
    r"path|id|decision|class_(name|id)(_\d+)?|class_names|probability(_.+)?|top_k"
)


def header_of(grid: Grid) -> Sequence[str]:
    return grid.header or (grid.rows[0][1] if grid.rows else ())


def header_at(path: str) -> Sequence[str]:
    """Returns the header of the table at `path`, or () if there is no table that can be read."""
    if formats.is_table_name(path) and files_at(path).exists(path):
        with contextlib.suppress(UserError):  # The usual reader explains what is wrong.
            return header_of(formats.read(path, None, only_start=True)[0])
    return ()


def is_output(header: Sequence[str]) -> bool:
    """Tells whether a table is a file that `predict` or `compare` has written."""
    return is_destination(header) or is_disagreements(header)


def is_destination(header: Sequence[str]) -> bool:
    """Tells whether `predict --destination` wrote the table, and nobody has added labels to it."""
    return {"path", "id", "decision", "error"} <= set(header) and not _has_labels(header)


def is_printed_by_predict(header: Sequence[str]) -> bool:
    has_scores = any(name.startswith("probability") for name in header)
    return has_scores and all(map(_PREDICT_COLUMN.fullmatch, header))


def is_predictions(header: Sequence[str]) -> bool:
    return "path" in header and (is_destination(header) or is_printed_by_predict(header))


def is_disagreements(header: Sequence[str]) -> bool:
    is_ours = re.match(r"path,old_(class|tags|value),new_\1(,|$)", ",".join(header))
    return bool(is_ours) and not _has_labels(header)


def _has_labels(header: Sequence[str]) -> bool:
    return any("label" in name.lower() for name in header if not name.startswith("probability_"))
