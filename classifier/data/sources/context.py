"""What every source is given to read with, and how it reports bad images."""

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
from classifier.data.images.rasters import PixelOptions, Unsettled
from classifier.data.rules import Rules
from classifier.data.sources.layouts.tree import Tree
from classifier.data.stored import Stored
from classifier.errors import UserError

log = logging.getLogger(__name__)
_MOST_NAMED = 200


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
    known: np.ndarray  # the FACTS that an earlier start found
    rules: Rules
    stored: Stored | None = None  # if these are a stored run's own data
    labels: LabelKind = "classes"
    given: Any = None  # `data=`, from Python
    tree: Tree = dataclasses.field(default_factory=Tree)
    account: Account = dataclasses.field(default_factory=Account)
    class_names: Sequence[str] | None = None  # of the training data, once that has been read
    first_label: int | None = None  # what the training data's records call the first class
    trained_classes: Sequence[str] = ()  # of the model that this data is for, if there is one
    is_unlabelled: bool = False
    environment: str | None = None  # of a table, only the rows of this one

    @classmethod
    def of(cls, train: TrainDataset, known: np.ndarray | None = None, **more: Any) -> "ReadContext":
        is_for_a_run = bool(more.get("stored") or more.get("class_names"))
        train = more["stored"].applied_to(train) if more.get("stored") else train
        rules = Rules(train, is_accepted=is_for_a_run)
        more["trained_classes"] = more.get("class_names") or ()
        return cls(train, np.zeros(0, FACTS) if known is None else known, rules, **more)

    @property
    def cache_dir(self) -> str:
        return cache.folder(self.train.cache_dir)

    @property
    def pixels(self) -> PixelOptions:
        return PixelOptions.of(self.train)

    def report(self, problems: Mapping[str, str | Unsettled], total: int = 0) -> None:
        """Stops at these bad images, of `total`, or leaves them out if `on_bad_image` says so."""
        unsettled = {image: why for image, why in problems.items() if isinstance(why, Unsettled)}
        if unsettled and (self.train.on_bad_image != "skip" or 5 * len(unsettled) > total):
            raise settling.proposal(unsettled)
        lines = [f"{image}: {problem}" for image, problem in problems.items()]
        if lines and self.train.on_bad_image != "skip":
            raise BadImages(lines)
        if lines:
            self.account.leave_out(problems, UNREADABLE)
            log.warning(f"{len(lines):,} of the images are left out:{_as_lines(lines)}")


def problem_of(error: Exception) -> str | Unsettled:
    """Returns what to report of an image that could not be read, without its decoded values."""
    if isinstance(error, Unsettled):
        return error.with_traceback(None)
    return str(getattr(error, "strerror", None) or error)


def _as_lines(problems: list[str]) -> str:
    rest = len(problems) - _MOST_NAMED
    shown = problems[:_MOST_NAMED] + [f"and {rest:,} more"] * (rest > 0)
    return "".join(f"\n  {problem}" for problem in shown)
