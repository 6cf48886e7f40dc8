"""Holds the classes of a labelling project, as a value that each edit replaces."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from classifier.data.class_names import checked_name
from classifier.data.label_table import TAG_SEPARATOR
from classifier.data.sources.layouts.paths import comparable
from classifier.errors import UserError


class Vocabulary(NamedTuple):
    """Holds the names of the classes or tags, in the order of their keys on the page."""

    names: tuple[str, ...] = ()
    # The new name of each renamed or merged class. Another tab, or the data, may use the old one.
    renamed: Mapping[str, str] = {}
    has_tags: bool = False  # True if an image may have any number of the names

    def current_name(self, name: str) -> str:
        return self.renamed.get(name, name)

    def find(self, typed: str) -> str | None:
        """Returns the class of that name, in any letter case, or None."""
        if typed in self.names:
            return typed
        wanted = comparable(typed.strip())
        return next((name for name in self.names if comparable(name) == wanted), None)

    def checked(self, typed: str) -> str:
        """Returns a new class's name, or raises a UserError if the table could not hold it."""
        name = checked_name(typed)
        if self.has_tags and TAG_SEPARATOR in name:
            raise UserError(f"{name!r} cannot be a tag, since {TAG_SEPARATOR!r} separates tags.")
        return name

    def with_names(self, names: Iterable[str]) -> "Vocabulary":
        """Returns the vocabulary with those of the names that it lacks added at the end."""
        all_names = dict.fromkeys([*self.names, *names])
        renamed = {old: new for old, new in self.renamed.items() if old not in all_names}
        return self._replace(names=tuple(all_names), renamed=renamed)

    def with_renamed(self, old: str, new: str) -> "Vocabulary":
        """Returns the vocabulary with `old` renamed, or merged into `new` if that exists."""
        if new in self.names:
            names = [name for name in self.names if name != old]
        else:
            names = [new if name == old else name for name in self.names]
        renamed = {first: new if last == old else last for first, last in self.renamed.items()}
        renamed[old] = new
        renamed.pop(new, None)
        return self._replace(names=tuple(names), renamed=renamed)
