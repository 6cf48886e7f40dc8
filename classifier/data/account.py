"""What became of every image under the paths that were read."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from classifier.config.tasks import LabelKind, task_for
from classifier.errors import UserError, listing

UNLABELLED_TEST = "test images without labels"
IGNORED = "in ignore_labels"
EXCLUDED = "in exclude"  # or in corrections
UNREADABLE = "unreadable"
MASKS = "masks of other images"
THUMBNAILS = "thumbnails of other images"
MARKED_UNLABELLED = "marked as unlabelled"
# These need no warning of their own.
EXPECTED = (UNLABELLED_TEST, IGNORED, EXCLUDED, UNREADABLE, MASKS, THUMBNAILS, MARKED_UNLABELLED)


class Hint(NamedTuple):
    """Says that labels which are read as classes look like another kind."""

    kind: LabelKind
    why: str
    is_clear: bool = True

    def __str__(self) -> str:
        return (
            f"the labels look like {self.kind}: {self.why}. If so, set task: {task_for(self.kind)}"
        )


class OtherKind(UserError):
    """The labels cannot be read as classes, and look like another kind."""

    def __init__(self, problem: str, hint: Hint) -> None:
        super().__init__(f"{problem} But {hint}")
        self.hint = hint

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return UserError, (str(self),)


@dataclasses.dataclass
class Account:
    """Collects, while sources are read, which images there are and which are used."""

    layouts: dict[str, str] = dataclasses.field(default_factory=dict)  # each path's, in words
    tables: set[str] = dataclasses.field(default_factory=set)  # that were found, not named
    reasons: dict[str, str] = dataclasses.field(default_factory=dict)  # should an image go unused
    others: set[str] = dataclasses.field(default_factory=set)  # hidden, or not named as images
    used: set[str] = dataclasses.field(default_factory=set)
    notes: list[str] = dataclasses.field(default_factory=list)  # on how labels were read
    hint: Hint | None = None

    def leave_out(self, images: Iterable[str], reason: str) -> None:
        self.reasons.update(dict.fromkeys(images, reason))

    def close(self) -> None:
        """Forgets the images that are used, which may be millions."""
        self.reasons = {path: why for path, why in self.reasons.items() if path not in self.used}
        self.others -= self.used | self.tables | set(self.reasons)
        self.used = set()

    @property
    def unused(self) -> dict[str, list[str]]:
        """By reason, the commonest first."""
        return by_reason(self.reasons.items())

    def lines(self) -> Iterator[str]:
        yield from (f"Layout of {path}: {how}." for path, how in self.layouts.items())
        yield from dict.fromkeys(self.notes)
        if unused := self.unused:
            yield f"Unused: {listing(f'{len(paths):,} {why}' for why, paths in unused.items())}."

    def warnings(self) -> Iterator[str]:
        if self.hint:
            yield f"each label is taken for one class, but {self.hint}"
        for why, paths in self.unused.items():
            if why not in EXPECTED:
                yield f"{len(paths):,} of the images are not used, as {why}: {listing(paths, 3)}."


def by_reason(reasons: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    found = collections.defaultdict(list)
    for path, why in reasons:
        found[why].append(path)
    return dict(sorted(found.items(), key=lambda pair: -len(pair[1])))
