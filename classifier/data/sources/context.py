"""Defines the context that every source reads with, and how sources report bad images."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from classifier.config.dataset import TrainDataset
from classifier.config.tasks import LabelKind
from classifier.data import cache
from classifier.data.account import UNREADABLE, Account
from classifier.data.examples import FACTS
from classifier.data.images import settling
from classifier.data.images.rasters import NeedsPixelOptions, PixelOptions
from classifier.data.rules import Rules
from classifier.data.sources.layouts.tree import Tree
from classifier.data.stored import Stored
from classifier.errors import UserError
from classifier.runtime.packages import reason_of

log = logging.getLogger(__name__)
_MAX_LISTED_PROBLEMS = 200


class BadImages(UserError):
    """Some images cannot be read. The message names each."""

    def __init__(self, problems: list[str], can_skip: bool = True) -> None:
        self.problems = problems
        other_fix = ", or set train_dataset.on_bad_image: skip" if can_skip else ""
        super().__init__(
            f"{len(problems):,} of the images cannot be read. Replace or remove them{other_fix}."
            f"{_as_lines(problems)}"
        )


@dataclasses.dataclass(frozen=True)
class ReadContext:
    """Holds what a source needs, beside its own keys, to read a split."""

    train: TrainDataset
    known: np.ndarray  # the FACTS that an earlier job found, so that files are not read again
    rules: Rules
    stored: Stored | None = None  # set when a stored run's own data is read
    labels: LabelKind = "classes"
    given: Any = None  # `data=`, from Python
    tree: Tree = dataclasses.field(default_factory=Tree)
    account: Account = dataclasses.field(default_factory=Account)
    class_names: Sequence[str] | None = None  # the training data's classes, once it has been read
    # the number that the training TFRecords store for the first class
    first_label: int | None = None
    # the classes of the model that this data is for, if there is one
    trained_classes: Sequence[str] = ()
    is_unlabelled: bool = False
    environment: str | None = None  # if set, only the table rows of this environment are read

    @classmethod
    def of(
        cls, train: TrainDataset, known: np.ndarray | None = None, **fields: Any
    ) -> "ReadContext":
        is_for_a_run = bool(fields.get("stored") or fields.get("class_names"))
        train = fields["stored"].applied_to(train) if fields.get("stored") else train
        rules = Rules(train, is_accepted=is_for_a_run)
        fields["trained_classes"] = fields.get("class_names") or ()
        return cls(train, np.zeros(0, FACTS) if known is None else known, rules, **fields)

    @property
    def cache_dir(self) -> str:
        return cache.folder(self.train.cache_dir)

    @property
    def pixels(self) -> PixelOptions:
        return PixelOptions.of(self.train)

    def report(self, problems: Mapping[str, str | NeedsPixelOptions], total: int = 0) -> None:
        """Raises an error for the bad images, or leaves them out if `on_bad_image` is `skip`.

        Images that need `bands` or `value_range` are never skipped if they exceed a fifth of
        `total`.
        """
        unsettled = {
            image: problem
            for image, problem in problems.items()
            if isinstance(problem, NeedsPixelOptions)
        }
        if unsettled and (self.train.on_bad_image != "skip" or 5 * len(unsettled) > total):
            raise settling.proposal(unsettled)
        lines = [f"{image}: {problem}" for image, problem in problems.items()]
        if lines and self.train.on_bad_image != "skip":
            raise BadImages(lines)
        if lines:
            self.account.leave_out(problems, UNREADABLE)
            log.warning(f"{len(lines):,} of the images are left out:{_as_lines(lines)}")


def problem_of(error: Exception) -> str | NeedsPixelOptions:
    """Returns what to report about an unreadable image, without keeping its values in memory."""
    if isinstance(error, NeedsPixelOptions):
        return error.with_traceback(None)
    return reason_of(error)


def _as_lines(problems: list[str]) -> str:
    rest = len(problems) - _MAX_LISTED_PROBLEMS
    shown = problems[:_MAX_LISTED_PROBLEMS]
    if rest > 0:
        shown.append(f"and {rest:,} more")
    return "".join(f"\n  {problem}" for problem in shown)
