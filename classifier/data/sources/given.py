"""Reads the Python API's `data=`: a DataFrame of paths and labels, or a pair of arrays."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from classifier.config.dataset import Source
from classifier.data.examples import Examples
from classifier.data.sources import arrays
from classifier.data.sources.context import ReadContext
from classifier.data.sources.layouts import finding
from classifier.data.sources.layouts.layout import Layout
from classifier.data.sources.tables.grid import Grid, as_text
from classifier.data.split_names import standard_split
from classifier.errors import UserError, listing
from classifier.runtime.files import absolute

_FORMS = "a DataFrame of paths and labels, a pair (images, labels), or a dict of either by split"


def by_split(data: Any) -> dict[str | None, Any]:
    """Validates `data=`, and returns it by split. Data that names no split has the key None."""
    if data is None:
        raise UserError(
            "train_dataset.builder: this run's data was given from Python, and is not stored. "
            "Pass it again as `data=`."
        )
    splits = dict(data) if isinstance(data, Mapping) else {None: data}
    if unknown := [name for name in splits if name is not None and not standard_split(str(name))]:
        raise UserError(
            f"data: {listing(unknown)} is not train, validation or test. Give {_FORMS}."
        )
    is_pair = (isinstance(part, tuple | list) and len(part) == 2 for part in splits.values())
    if not splits or not (all(map(is_frame, splits.values())) or all(is_pair)):
        raise UserError(f"data: should be {_FORMS}, not {type(data).__name__}.")
    return splits


def is_frame(data: Any) -> bool:
    return hasattr(data, "columns") and hasattr(data, "iloc")


def grid_of(frame: Any, name: str = "data") -> Grid:
    """Converts a DataFrame to a `Grid` of text. A named index becomes a column."""
    frame = frame.reset_index() if any(frame.index.names) else frame
    plain = frame.astype(object).where(frame.notna(), None)
    rows = enumerate(plain.itertuples(index=False))
    return Grid(
        name,
        [(number, [as_text(_as_builtin(value)) for value in row]) for number, row in rows],
        list(map(str, frame.columns)),
    )


def _as_builtin(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(value)
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def layout_of(frames: dict[str | None, Any], source: Source, context: ReadContext) -> Layout:
    """Returns the frames' layout. Paths are relative to `image_dir`, `data_dir` or the cwd."""
    folder = absolute(source.data_dir or os.getcwd())
    combined = Layout("data", "a DataFrame", {}, {})
    for split, frame in frames.items():
        layout = finding.of_table(
            [grid_of(frame, f"data[{split!r}]" if split else "data")], folder, source, context
        )
        if split and list(layout.splits) != [None]:
            raise UserError(f"data[{split!r}]: has a column of splits too. Remove it.")
        combined.splits |= {split: layout.splits[None]} if split else layout.splits
        combined.images |= layout.images
    return combined


def read_arrays(
    pairs: dict[str | None, Any], source: Source, split: str | None, context: ReadContext
) -> Examples:
    origin = f"data[{split!r}]" if split else "data"
    if stated := next(filter(source.states, ("data_dir", *source.KEYS_BY_BUILDER["python"])), None):
        raise UserError(f"train_dataset.{stated}: has no meaning for arrays. Remove it.")
    images, labels = pairs[split]
    names = list(map(str, labels.columns)) if is_frame(labels) else None
    return arrays.examples_of(origin, images, labels, names, context)
