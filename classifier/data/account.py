"""Records which images under the data's paths are used, and why each other image is not."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from classifier.config.tasks import LabelKind, task_for
from classifier.errors import UserError, listing

# Reasons why an image is unused, as the summary prints them.
UNLABELLED_TEST = "test images without labels"
IGNORED = "in ignore_labels"
EXCLUDED = "in exclude"  # also for images that `corrections` leaves out
UNREADABLE = "unreadable"
MASKS = "masks of other images"
THUMBNAILS = "thumbnails of other images"
MARKED_UNLABELLED = "marked as unlabelled"
NOT_YET_LABELLED = "not labelled yet"  # They are beside those of a table that `label` has written.
# Images that are unused for one of these reasons get no warning.
EXPECTED = (
    UNLABELLED_TEST,
    IGNORED,
    EXCLUDED,
    UNREADABLE,
    MASKS,
    THUMBNAILS,
    MARKED_UNLABELLED,
    NOT_YET_LABELLED,
)


class Hint(NamedTuple):
    """Says that labels which are being read as classes look like tags or numbers."""

    kind: LabelKind
    why: str
    is_clear: bool = True

    def __str__(self) -> str:
        return (
            f"the labels look like {self.kind}: {self.why}. If so, set task: {task_for(self.kind)}"
        )


class WrongLabelKind(UserError):
    """Reports labels that cannot be read as classes, and that look like tags or numbers."""

    def __init__(self, problem: str, hint: Hint) -> None:
        super().__init__(f"{problem} But {hint}")
        self.hint = hint

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return UserError, (str(self),)


@dataclasses.dataclass
class Account:
    """Collects, while sources are read, which images there are and which are used."""

    # The description of each path's layout.
    layouts: dict[str, str] = dataclasses.field(default_factory=dict)
    # The tables that were found in a folder, as opposed to being named in the config.
    tables: set[str] = dataclasses.field(default_factory=set)
    # For each image, the reason to give if it goes unused.
    reasons: dict[str, str] = dataclasses.field(default_factory=dict)
    # The files that are hidden, or have no image's extension.
    others: set[str] = dataclasses.field(default_factory=set)
    used: set[str] = dataclasses.field(default_factory=set)
    # Sentences for the summary, about how the labels and groups were read.
    notes: list[str] = dataclasses.field(default_factory=list)
    hint: Hint | None = None

    def leave_out(self, images: Iterable[str], reason: str) -> None:
        self.reasons.update(dict.fromkeys(images, reason))

    def close(self) -> None:
        """Keeps only the unused files once reading is done, since the used may be millions."""
        self.reasons = {path: why for path, why in self.reasons.items() if path not in self.used}
        self.others -= self.used | self.tables | set(self.reasons)
        self.used = set()

    @property
    def unused(self) -> dict[str, list[str]]:
        """Returns the unused images by reason, the commonest reason first."""
        return by_reason(self.reasons.items())

    def lines(self) -> Iterator[str]:
        """Yields the summary: each path's layout, the notes, and the counts of unused images."""
        yield from (f"Layout of {path}: {how}." for path, how in self.layouts.items())
        yield from dict.fromkeys(self.notes)
        if unused := self.unused:
            yield f"Unused: {listing(f'{len(paths):,} {why}' for why, paths in unused.items())}."

    def warnings(self) -> Iterator[str]:
        if self.hint:
            yield f"each label is taken for one class, but {self.hint}"
        for why, paths in self.unused.items():
            if why not in EXPECTED:
                yield f"{len(paths):,} of the images are not used ({why}): {listing(paths, 3)}."


def by_reason(reasons: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Groups (path, reason) pairs by reason, the commonest reason first."""
    groups = collections.defaultdict(list)
    for path, why in reasons:
        groups[why].append(path)
    return dict(sorted(groups.items(), key=lambda pair: -len(pair[1])))
