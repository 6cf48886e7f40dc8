"""Holds what every check is given, and writes the errors that offer settings."""

import dataclasses
import functools
from collections.abc import Mapping

from classifier.config.dataset import Source
from classifier.config.suggesting import as_flags
from classifier.data.rules import exclude_file
from classifier.data.sources.context import ReadContext
from classifier.data.sources.layouts.layout import Item, Layout, is_many
from classifier.data.sources.tables.grid import is_several
from classifier.errors import UserError, listing


@dataclasses.dataclass(frozen=True)
class ChosenLayout:
    """Holds the layout that was chosen for one path, before any image is read."""

    split: str  # the first dataset that reads this path, such as "train"
    source: Source
    is_builder_stated: bool
    layout: Layout
    by_split: Mapping[str, list[Item]]  # the items of every dataset, from this path or another
    context: ReadContext

    @property
    def is_guessed(self) -> bool:
        """Tells whether the layout was worked out, and not settled by the config."""
        return self.layout.setting is not None

    @functools.cached_property
    def items(self) -> list[Item]:
        """Returns the items of all of this path's splits, except the items in `exclude`."""
        is_excluded = self.context.rules.is_excluded
        items = (item for split in self.layout.splits.values() for item in split.items)
        return [item for item in items if not is_excluded(item.path, self.layout.path)]

    @functools.cached_property
    def labels(self) -> dict[str, str]:
        """Returns the label of each item, by its path."""
        return {item.path: item.label for item in self.items}

    def flags(self, **keys: object) -> str:
        """Returns the `--set` flags that set these keys of the dataset that reads this path."""
        return as_flags({f"{self.split}_dataset.{key}": value for key, value in keys.items()})

    def flags_to_confirm(self) -> str:
        """Returns the flags that accept the guessed layout, and the task that its labels need."""
        flags = self.flags(layout=self.layout.setting)
        with_several = sum(is_several(item.label) for item in self.items)
        if self.context.labels == "classes" and is_many(with_several, len(self.items)):
            return f"{flags} {as_flags({'task': 'multilabel'})}"
        return flags

    def how_to_exclude(self, patterns: list[str]) -> str:
        """Returns how to add the patterns to `exclude`, keeping what is excluded already."""
        stated = self.context.train.exclude
        if exclude_file(self.context.train):
            return f"add {listing(patterns)} to {stated}"
        earlier = [stated] if isinstance(stated, str) else list(stated or ())
        return as_flags({"train_dataset.exclude": [*earlier, *patterns]})

    def error(self, evidence: str, readings: Mapping[str, str], path: str = "") -> UserError:
        """Returns an error that states the evidence, and has a line for each possible reading.

        `readings` maps each reading to its flags. `path` defaults to the data's path.
        """
        lines = "".join(f"\n  {reading}: {flags}" for reading, flags in readings.items())
        return UserError(f"{path or self.layout.path}: {evidence} Choose what applies:{lines}")
