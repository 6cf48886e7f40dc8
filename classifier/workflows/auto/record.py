"""Stores every timing-dependent decision of `auto` in `auto/record.json`.

A job that resumes the search follows those decisions, and so ends with the same model.
"""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from classifier.errors import UserError, argument
from classifier.runs.checkpoints import check_format
from classifier.runs.directory import RECORD, RunDirectory
from classifier.workflows.auto.candidates import Candidate

FORMAT = 2
SCORED = "scored"
RAN_LATE = "given up, since it ran late"


class Unsuitable(Exception):
    """Signals that a candidate cannot work with this data and these keys. The text says why."""


class Speed(NamedTuple):
    """Holds what was last measured for one backbone at one image size, in seconds."""

    setup: float  # to build and convert the network
    decoding: float  # of one image
    rounded_image: float  # to decode a training image, and compute its features
    exact_image: float  # the same in float32, as for a held-out image
    fitting: float = 0  # of all the heads, for each image
    cached_train: int = 0  # how many training images have their features in the cache
    cached_held_out: int = 0

    def slowed(self, factor: float) -> "Speed":
        """Returns the speed on a machine that takes `factor` times as long."""
        times = self._fields[: self._fields.index("cached_train")]
        return self._replace(**{name: factor * getattr(self, name) for name in times})


@dataclasses.dataclass
class Trial:
    """Describes one candidate that `auto` has decided to train and, afterwards, its result."""

    name: str  # such as "3-finetune"
    candidate: Candidate
    title: str
    keys: dict[str, Any]  # its config keys, which the user's overrides take priority over
    is_too_large: bool = False  # Its model exceeds `max_megabytes`, so it can only be a teacher.
    outcome: str | None = None  # SCORED, or the reason why it has no scores
    scores: dict[str, Any] = dataclasses.field(default_factory=dict)
    # For a stronger backbone: its gain over the first one on the same sample, in standard errors.
    sample_gain: float | None = None
    was_best: bool = False  # True if it was the best model when it was scored
    planned_seconds: float = 0.0
    took: float = 0.0  # in seconds


def best_head(trials: Sequence[Trial]) -> Trial | None:
    """Returns the last head that was the best model when it was scored."""
    heads = [trial for trial in trials if trial.was_best and trial.candidate.method == "head"]
    return heads[-1] if heads else None


@dataclasses.dataclass
class Record:
    """Holds what `auto` needs to resume: the request, the measurements and the trials."""

    request: dict[str, Any]  # the data's fingerprints and the user's keys
    minutes: float
    spent: float = 0.0  # the seconds used up to the last decision, without downloads
    trials: list[Trial] = dataclasses.field(default_factory=list)
    speeds: dict[str, Speed] = dataclasses.field(default_factory=dict)  # by `Candidate.features`
    # The seconds that a training step takes for each image, by `estimates.training_key`.
    training_speeds: dict[str, float] = dataclasses.field(default_factory=dict)
    best: str | None = None  # the name of the best trial so far
    winner: str | None = None  # the same, once the search has ended
    leaks: list[int] = dataclasses.field(default_factory=list)  # See `RunDirectory.leaks`.
    finished: str | None = None  # the name of the trial whose run is in the run directory
    # A search of format 1 holds its validation images out by their paths, and gets no new trials.
    is_format_1: bool = False

    def trial(self, name: str | None) -> Trial:
        return next(trial for trial in self.trials if trial.name == name)

    @property
    def best_trial(self) -> Trial | None:
        return self.trial(self.best) if self.best else None

    def scale_speeds(self, factor: float) -> None:
        """Updates every measurement, now that the machine takes `factor` times as long."""
        self.speeds = {key: speed.slowed(factor) for key, speed in self.speeds.items()}
        self.training_speeds = {
            key: factor * seconds for key, seconds in self.training_speeds.items()
        }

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
        stored_format = values.pop("format", None)
        check_format(stored_format, run / RECORD, newest=FORMAT)
        try:
            if stored_format == 1:
                return _from_format_1(values, run.is_run)
            trials = [
                Trial(**trial | {"candidate": Candidate(**trial["candidate"])})
                for trial in values.pop("trials")
            ]
            speeds = {key: Speed(**speed) for key, speed in values.pop("speeds").items()}
            return cls(trials=trials, speeds=speeds, **values)
        except (TypeError, KeyError, AttributeError):
            raise damaged from None

    def write(self, run: RunDirectory) -> None:
        trials = [vars(trial) | {"candidate": trial.candidate._asdict()} for trial in self.trials]
        speeds = {key: speed._asdict() for key, speed in self.speeds.items()}
        values = {"format": FORMAT, **vars(self), "trials": trials, "speeds": speeds}
        run.files.write(run / RECORD, json.dumps(values, indent=1).encode() + b"\n")


def _from_format_1(values: dict[str, Any], has_run: bool) -> Record:
    """Converts a record in which every model, even a head, was an ordinary run called a stage."""
    trials = []
    for stage in values["stages"]:
        keys = stage["keys"]
        keys.setdefault("train_dataset", {})["duplicates"] = values.get("duplicates") or None
        kind = stage["name"].partition("-")[2]
        candidate = Candidate("head_run" if kind == "head" else kind, "", side=0, examples=0)
        # Without a winner, each stage's run is opened again, to compare its answers.
        is_settled = values["winner"] or stage["outcome"] != SCORED
        outcome = stage["outcome"] if is_settled else None
        trials.append(
            Trial(
                stage["name"],
                candidate,
                stage["title"],
                keys,
                is_too_large=stage["is_too_large"],
                outcome=outcome,
                scores=stage["scores"],
                took=stage["took"],
            )
        )
    request = dict(values["request"])
    return Record(
        minutes=request.pop("minutes"),
        request=request,
        spent=values["spent"],
        trials=trials,
        best=values["winner"],
        winner=values["winner"],
        leaks=values.get("leaks", []),
        finished=values["winner"] if has_run else None,
        is_format_1=True,
    )
