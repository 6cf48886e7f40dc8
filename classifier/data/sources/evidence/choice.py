"""What a check is given: one reading of one path."""

import dataclasses
import functools
from collections.abc import Mapping

from classifier.config.dataset import Source
from classifier.config.suggesting import as_flags
from classifier.data.sources.context import ReadContext
from classifier.data.sources.layouts.layout import Item, Layout, is_many
from classifier.data.sources.tables.grid import is_several
from classifier.errors import UserError


@dataclasses.dataclass(frozen=True)
class Choice:
    """Holds the layout that was chosen for a path, before any image is read."""

    split: str  # the first that is read from this path
    source: Source
    is_builder_stated: bool
    layout: Layout
    by_split: Mapping[str, list[Item]]  # what each dataset takes, from whatever path
    context: ReadContext

    @property
    def is_guessed(self) -> bool:
        """Returns False once `layout` states the reading."""
        return self.layout.setting is not None

    @functools.cached_property
    def items(self) -> list[Item]:
        """Returns those of all this path's splits that `exclude` leaves."""
        is_excluded, root = self.context.rules.is_excluded, self.layout.path
        found = (item for split in self.layout.splits.values() for item in split.items)
        return [item for item in found if not is_excluded(item.path, root)]

    @functools.cached_property
    def labels(self) -> dict[str, str]:
        return {item.path: item.label for item in self.items}

    def setting(self, **keys: object) -> str:
        """Returns the flags that set those keys of this path's dataset."""
        return as_flags({f"{self.split}_dataset.{key}": value for key, value in keys.items()})

    def as_it_is(self) -> str:
        flags = self.setting(layout=self.layout.setting)
        with_several = sum(is_several(item.label) for item in self.items)
        if self.context.labels == "classes" and is_many(with_several, len(self.items)):
            return f"{flags} {as_flags({'task': 'multilabel'})}"
        return flags

    def stop(self, evidence: str, readings: Mapping[str, str], place: str = "") -> UserError:
        """`readings` has the setting for each."""
        lines = "".join(f"\n  {reading}: {setting}" for reading, setting in readings.items())
        return UserError(f"{place or self.layout.path}: {evidence} Say what is meant:{lines}")
