"""Recognises the tables that `predict` and `compare` write, by their columns."""

import re
from collections.abc import Sequence

from classifier.data.sources.tables.grid import Grid

_PREDICT_COLUMN = re.compile(
    r"path|id|decision|class_(name|id)(_\d+)?|class_names|probability(_.+)?|top_k"
)


def header_of(grid: Grid) -> Sequence[str]:
    return grid.header or (grid.rows[0][1] if grid.rows else ())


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
