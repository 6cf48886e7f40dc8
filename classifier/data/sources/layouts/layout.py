"""What working out a layout gives: each split's images, and a reason for every other one."""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from classifier.data.sources.layouts.masks import Masks
from classifier.data.sources.tables.table import Table
from classifier.errors import UserError

NO_LABEL = "without a label"
UNLISTED = "in no table"
LOOSE = "outside the class folders"
OTHER_SPLIT = "in a split that no dataset uses"


class Item(NamedTuple):
    """Stands for one file that has not been read yet."""

    path: str
    name: str  # within its split's folder, or as its table has it
    label: str
    split: str | None = None
    table: Table | None = None  # that has a row for it
    row: int = 0
    may_be_litter: bool = False  # found in a folder, where not every file is an image


class Subset(NamedTuple):
    """Holds the files of one folder, table or shard, before they are put into splits."""

    name: str | None  # the split of those items that don't state their own
    origin: str
    items: list[Item]


class Split(NamedTuple):
    """Holds the files of one split."""

    origin: str  # a folder or table, for messages
    items: list[Item]


class Listed(NamedTuple):
    """Holds what one table says of the images, or why it gives no labels."""

    path: str
    items: list[Item]
    has_labels: bool = False
    is_label_marked: bool = False
    is_beside: bool = False  # the folder, and not in it
    error: UserError | None = None
    is_whole: bool = True  # if not, the table could not be read, and the items are only a sample

    @property
    def is_used(self) -> bool:
        """A table whose label's column is unclear may still give the splits."""
        return not self.error or (self.is_whole and any(item.split for item in self.items))


@dataclasses.dataclass
class Layout:
    """Holds one reading of a path."""

    path: str
    description: str
    splits: dict[str | None, Split]  # under None, if the data is all one
    images: dict[str, str]  # all that the path holds, each with the reason if it goes unused
    others: Sequence[str] = ()  # hidden, or not named as images
    tables: Sequence[str] = ()  # all that list any of the images
    setting: str | None = None  # the `layout` that states this reading, if it was worked out
    root: str = ""  # the folder that was searched
    listed: Sequence[Listed] = ()
    label_tables: Collection[str] = ()  # those of them that give the labels
    masks: Sequence[Masks] = ()  # images that look like masks, and are not called so
    is_packed: bool = False  # whether the images are in shards
    has_coded_labels: bool = False  # whether they are stored as numbers, with -1 for none


def agree(pairs: Iterable[tuple[str, str]]) -> bool:
    """Returns whether the first values are the second ones under other names."""
    distinct = set(pairs)
    return len(distinct) == len({a for a, _ in distinct}) == len({b for _, b in distinct})


def is_many(count: int, total: int) -> bool:
    """More than strays."""
    return count > max(total / 5, 3)


def two_fit(path: str, key: str, readings: dict[str, str]) -> UserError:
    lines = "".join(f"\n  {what}: --set {key}.{setting}" for what, setting in readings.items())
    return UserError(f"{path}: can be read in more than one way. Say which:{lines}")
