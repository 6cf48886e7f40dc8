"""`auto/record.json`: all that `auto` has decided by the clock. A restart follows it."""

import dataclasses
import json
from typing import Any

from classifier.errors import UserError
from classifier.runs.checkpoints import FORMAT, check_format
from classifier.runs.directory import RECORD, RunDirectory


@dataclasses.dataclass
class Stage:
    """Describes one run that `auto` makes, and then how it ended."""

    name: str  # of its folder
    title: str
    keys: dict[str, Any]  # of its config; the user's own apply after them
    seconds: float  # expected
    finishing_seconds: float  # expected for the test score and the export, if it wins
    image_seconds: float  # expected of its answers
    most_seconds: float | None = None  # a job that takes longer gives the stage up
    outcome: str | None = None  # `scored`, or why not
    scores: dict[str, Any] = dataclasses.field(default_factory=dict)  # on the validation data
    took: float = 0.0
    is_too_large: bool = False  # to win, under --max_megabytes

    @property
    def kind(self) -> str:
        return self.name.partition("-")[2]


@dataclasses.dataclass
class Record:
    """Holds what was asked of `auto`, its stages so far, and at last its winner."""

    request: dict[str, Any]  # the minutes, the data's fingerprints and the user's keys
    spent: float = 0.0  # seconds, up to the last decision
    stages: list[Stage] = dataclasses.field(default_factory=list)
    winner: str | None = None
    duplicates: list[list[str]] | None = None  # that are held out together. None before the audit
    leaks: list[int] = dataclasses.field(default_factory=list)  # see `RunDirectory.leaks`

    @classmethod
    def read(cls, run: RunDirectory) -> "Record | None":
        if not run.files.exists(run / RECORD):
            return None
        damaged = UserError(f"{run / RECORD}: is damaged. Restore it, or use --restart.")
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
