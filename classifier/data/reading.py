"""What every source is given to read with, and how it reports bad images."""

import dataclasses
import logging
import os
from collections.abc import Sequence

import numpy as np

from classifier.config.dataset import TrainDataset
from classifier.errors import UserError
from classifier.runtime.files import absolute

log = logging.getLogger(__name__)
_MOST_NAMED = 200


class BadImages(UserError):
    def __init__(self, problems: list[str], can_skip: bool = True) -> None:
        self.problems = problems
        other_fix = ", or set train_dataset.on_bad_image: skip" if can_skip else ""
        super().__init__(
            f"{len(problems):,} of the images cannot be read. Replace or remove them{other_fix}."
            f"{_as_lines(problems)}"
        )


@dataclasses.dataclass(frozen=True)
class Reading:
    train: TrainDataset
    known: np.ndarray  # the FACTS that an earlier start found
    class_names: Sequence[str] | None = None  # of the training data, once that has been read
    is_unlabelled: bool = False
    environment: str | None = None  # of a table, only the rows of this one

    @property
    def cache_dir(self) -> str:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        return absolute(self.train.cache_dir or f"{home}/classifier")

    def report(self, problems: list[str]) -> None:
        if problems and self.train.on_bad_image != "skip":
            raise BadImages(problems)
        if problems:
            log.warning(f"{len(problems):,} of the images are left out:{_as_lines(problems)}")


def _as_lines(problems: list[str]) -> str:
    rest = len(problems) - _MOST_NAMED
    shown = problems[:_MOST_NAMED] + [f"and {rest:,} more"] * (rest > 0)
    return "".join(f"\n  {problem}" for problem in shown)
