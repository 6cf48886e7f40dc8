"""`train_dataset.corrections`: reads the file, and refuses rows that cannot be what was meant."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from classifier.config.section import nearest
from classifier.data.sources.layouts.paths import composed
from classifier.data.sources.tables import delimited
from classifier.errors import UserError, listing
from classifier.text import from_cell

COLUMNS = ("path", "action", "label")
FIX = "Name the file that audit.html has saved."


class Correction(NamedTuple):
    """Holds one row of the file."""

    place: str  # the file and the line, for messages
    image: str
    label: str | None  # None leaves the image out

    @property
    def effect(self) -> str:
        return "leaves it out" if self.label is None else f"labels it {self.label!r}"


def parse(text: str, path: str) -> list[Correction]:
    rows, found = delimited.grid_of(text, path).rows, []
    if rows and tuple(rows[0][1]) != COLUMNS:
        raise UserError(f"{path}: should have the columns {listing(COLUMNS)}. {FIX}")
    for line, cells in rows[1:]:
        image, action, label, *rest = (*map(from_cell, cells), "", "")
        if action not in ("exclude", "relabel") or any(rest):
            raise UserError(
                f"{path}:{line}: should have a path, then exclude, or relabel and a label."
            )
        new_label = composed(label) if action == "relabel" else None
        found.append(Correction(f"{path}:{line}", image, new_label))
    return found


def check_agree(rows: Iterable[Correction]) -> None:
    """Refuses rows about one image that say different things."""
    first, *others = rows
    for other in others:
        if other.label != first.label:
            raise UserError(
                f"{other.place}: names {other.image} and {other.effect}, but {first.place} "
                f"{first.effect}. Remove one of the rows."
            )


def check_known(row: Correction, name: str, usual: Collection[str], new: Collection[str]) -> None:
    """Refuses a class or tag that no training image has, unless `new_labels` lists it."""
    if name in usual or name in new:
        return
    guess = nearest(name, [*usual, *new])
    hint = f"Did you mean {guess!r}?" if guess else f"The labels are {listing(sorted(usual))}."
    raise UserError(
        f"{row.place}: no training image has the label {name!r}. {hint} If it is a new one, list "
        "it in train_dataset.new_labels."
    )
