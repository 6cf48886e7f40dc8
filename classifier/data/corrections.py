"""Parses the `train_dataset.corrections` file, and refuses rows that must be mistakes."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from classifier.config.section import nearest
from classifier.data.sources.layouts.paths import composed
from classifier.data.sources.tables import delimited
from classifier.errors import UserError, listing
from classifier.text import unescape_cell

COLUMNS = ("path", "action", "label")
FIX = "Name the file that audit.html has saved."


class Correction(NamedTuple):
    """Holds one row of the corrections file."""

    place: str  # the file and the line, for messages
    image: str
    label: str | None  # None leaves the image out

    @property
    def effect(self) -> str:
        """Describes what the row does to its image, for messages."""
        return "leaves it out" if self.label is None else f"labels it {self.label!r}"


def parse(text: str, path: str) -> list[Correction]:
    """Parses the CSV text of a corrections file. `path` names the file in messages."""
    rows = delimited.grid_of(text, path).rows
    corrections = []
    if rows and tuple(rows[0][1]) != COLUMNS:
        raise UserError(f"{path}: should have the columns {listing(COLUMNS)}. {FIX}")
    for line, cells in rows[1:]:
        image, action, label, *rest = (*map(unescape_cell, cells), "", "")
        if action not in ("exclude", "relabel") or any(rest):
            raise UserError(
                f"{path}:{line}: should have a path, then exclude, or relabel and a label. "
                "Correct the row."
            )
        new_label = composed(label) if action == "relabel" else None
        corrections.append(Correction(f"{path}:{line}", image, new_label))
    return corrections


def check_agree(rows: Iterable[Correction]) -> None:
    """Raises an error if the rows, which all name one image, contradict each other."""
    first, *others = rows
    for other in others:
        if other.label != first.label:
            raise UserError(
                f"{other.place}: names {other.image} and {other.effect}, but {first.place} "
                f"{first.effect}. Remove one of the rows."
            )


def check_known(
    row: Correction, name: str, existing: Collection[str], new: Collection[str]
) -> None:
    """Refuses a class or tag that no training image has, unless `new_labels` lists it."""
    if name in existing or name in new:
        return
    guess = nearest(name, [*existing, *new])
    hint = f"Did you mean {guess!r}?" if guess else f"The labels are {listing(sorted(existing))}."
    raise UserError(
        f"{row.place}: no training image has the label {name!r}. {hint} If it is a new one, list "
        "it in train_dataset.new_labels."
    )
