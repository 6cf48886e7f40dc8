"""Stores every timing-dependent decision of `auto` in `auto/record.json`.

A job that resumes the search follows those decisions, and so ends with the same model.
"""

import dataclasses
import json
from typing import Any

from classifier.errors import UserError, argument
from classifier.runs.checkpoints import FORMAT, check_format
from classifier.runs.directory import RECORD, RunDirectory


@dataclasses.dataclass
class Stage:
    """Describes one training run that `auto` has planned and, once it has ended, its result."""

    name: str  # the name of its folder, such as "1-head"
    title: str
    keys: dict[str, Any]  # its config keys, which the user's overrides take priority over
    seconds: float  # the estimated duration
    finishing_seconds: float  # the estimated time for the test score and the export, if it wins
    image_seconds: float  # the estimated time for its model to predict one image
    most_seconds: float | None = None  # the time limit, after which the stage is abandoned
    outcome: str | None = None  # "scored", or the reason why it has no scores
    scores: dict[str, Any] = dataclasses.field(default_factory=dict)  # on the validation data
    took: float = 0.0  # the actual duration, in seconds
    is_too_large: bool = False  # Its model exceeds `max_megabytes`, so it can only be a teacher.

    @property
    def kind(self) -> str:
        """Returns "head", "finetune", "scratch" or "student"."""
        return self.name.partition("-")[2]


@dataclasses.dataclass
class Record:
    """Holds what `auto` needs to resume: the request, the planned runs and the best run's name."""

    request: dict[str, Any]  # the minutes, the data's fingerprints and the user's keys
    spent: float = 0.0  # the seconds used up to the last decision
    stages: list[Stage] = dataclasses.field(default_factory=list)
    winner: str | None = None
    # The sets of duplicates that stay on one side of the validation split; None before the audit.
    duplicates: list[list[str]] | None = None
    leaks: list[int] = dataclasses.field(default_factory=list)  # See `RunDirectory.leaks`.

    @classmethod
    def read(cls, run: RunDirectory) -> "Record | None":
        """Returns the run's record, or None if the run has none."""
        if not run.files.exists(run / RECORD):
            return None
        damaged = UserError(
            f"{run / RECORD}: is damaged. Restore the file, or start again with "
            f"{argument('restart', True)}."
        )
        try:
            values = dict(json.loads(run.files.read(run / RECORD)))
        except (ValueError, TypeError):
            raise damaged from None
        check_format(values.pop("format", None), run / RECORD)
        try:
            return cls(stages=[Stage(**stage) for stage in values.pop("stages")], **values)
        except (TypeError, KeyError):
            raise damaged from None

    def write(self, run: RunDirectory) -> None:
        values = {"format": FORMAT, **dataclasses.asdict(self)}
        run.files.write(run / RECORD, json.dumps(values, indent=1).encode() + b"\n")
