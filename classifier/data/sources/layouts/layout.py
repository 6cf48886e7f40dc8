"""Describes a layout: the images of each split, and the reason why any other image is unused."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from classifier.data.sources.layouts.derived_images import DerivedImages
from classifier.data.sources.tables.table import Table
from classifier.errors import UserError

# Reasons why an image is unused, as the summary prints them.
NO_LABEL = "without a label"
UNLISTED = "in no table"
LOOSE = "outside the class folders"
OTHER_SPLIT = "in a split that no dataset uses"


class Item(NamedTuple):
    """Holds the label and split of one file that has not been read yet."""

    path: str
    name: str  # the path within its split's folder, or as its table spells it
    label: str
    split: str | None = None
    table: Table | None = None  # the table that has a row for this file
    row: int = 0
    may_be_non_image: bool = False  # True if it was found in a class folder, and may be no image


class Subset(NamedTuple):
    """Holds the files of one folder, table or shard, before they are put into splits."""

    name: str | None  # the split of the items that have no split of their own
    origin: str
    items: list[Item]


class Split(NamedTuple):
    """Holds the files of one split."""

    origin: str  # a folder or table, for messages
    items: list[Item]


class FoundTable(NamedTuple):
    """Holds the rows of a table that was found with the images, or why it gives no labels."""

    path: str
    items: list[Item]
    has_labels: bool = False
    is_label_marked: bool = False  # see `Table.is_label_marked`
    is_beside: bool = False  # True if the table lies next to the data folder, and not in it
    error: UserError | None = None
    is_whole: bool = True  # False if the table could not be read, so `items` is only a sample

    @property
    def is_used(self) -> bool:
        """Tells whether the table was read, or at least gives splits while its label is unclear."""
        return not self.error or (self.is_whole and any(item.split for item in self.items))


@dataclasses.dataclass
class Layout:
    """Holds the way in which one path is read: which files it has, and their labels and splits."""

    path: str
    description: str
    splits: dict[str | None, Split]  # data without splits is under the key None
    images: dict[str, str]  # every image under the path, with the reason to give if it goes unused
    others: Sequence[str] = ()  # files that are hidden, or have no image's extension
    tables: Sequence[str] = ()  # the paths of the tables that are used
    setting: str | None = None  # the `layout` that was guessed, or None if the config settles it
    root: str = ""  # the folder that was searched
    found_tables: Sequence[FoundTable] = ()  # every table that lists any of the images
    label_tables: Collection[str] = ()  # the paths of the tables that give the labels
    suspects: Sequence[
        DerivedImages
    ] = ()  # they look like masks or thumbnails, but are not named so
    is_packed: bool = False  # True if the images are in shards
    has_coded_labels: bool = False  # True if labels are stored as numbers, with -1 for none


def is_one_to_one(pairs: Iterable[tuple[str, str]]) -> bool:
    """Tells whether each first value always goes with one second value, and the reverse."""
    distinct = set(pairs)
    return len(distinct) == len({a for a, _ in distinct}) == len({b for _, b in distinct})


def is_many(count: int, total: int) -> bool:
    """Tells whether `count` is more than a few strays: over a fifth of `total`, and over three."""
    return count > max(total / 5, 3)


def ambiguous_layout_error(path: str, key: str, readings: dict[str, str]) -> UserError:
    """Returns the error for a folder that fits several layouts.

    `readings` maps a description of each to its value of `layout`. `key` is the config section.
    """
    lines = "".join(
        f"\n  {description}: --set {key}.layout={layout}"
        for description, layout in readings.items()
    )
    return UserError(f"{path}: can be read in more than one way. Choose one:{lines}")
