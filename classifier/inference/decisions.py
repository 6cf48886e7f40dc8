"""`Decisions` turn logits into answers, by the task's thresholds and the guard for odd images."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from classifier.config.tasks import Decision
from classifier.errors import UserError
from classifier.inference import unfamiliar
from classifier.runs.array_files import DamagedArrays, read_arrays, write_arrays
from classifier.runs.checkpoints import Checkpoint
from classifier.runs.directory import RunDirectory
from classifier.runs.spec import RunSpec
from classifier.tasks import arrays
from classifier.tasks.base import Task
from classifier.tasks.records import Decided, Outputs, Rule, Scores
from classifier.tasks.thresholds import share

Array = Any  # a NumPy array, or in an export's graph a tensor
VERDICTS = ("accepted", "unsure", "unfamiliar")
_ROWS_AT_ONCE = 4096
_FILE = "decision.npz"


@dataclasses.dataclass(frozen=True, eq=False)
class Decisions:
    """Holds everything that was fitted to the validation data, and applies it to logits."""

    task: Task  # with its fitted rule
    options: Decision = dataclasses.field(default_factory=Decision)
    bank: np.ndarray | None = None  # unit-length features of a sample of the training images
    max_distance: float = 0.0  # an image that is farther from the bank is unfamiliar

    @classmethod
    def fit(
        cls,
        task: Task,
        options: Decision,
        validation: Outputs,
        guard: Callable[[], tuple[np.ndarray, np.ndarray]] | None,
    ) -> Decisions:
        """Fits the temperature, the thresholds and the guard that `options` ask for.

        `guard` is called only if needed. It returns the bank and the validation images' distances.
        """
        rule = task.calibration.fit_rule(validation, options)
        count = len(validation.labels)
        refused_share = options.unfamiliar
        if refused_share and count < (needed := math.ceil(2 / refused_share)):
            warning = (
                f"decision.unfamiliar: {count:,} validation images are too few to calibrate a "
                f"share of {refused_share:g}, which takes {needed:,}. The guard is left out, "
                "so this model calls no image unfamiliar."
            )
            rule = rule._replace(warnings=[*rule.warnings, warning])
            refused_share = None
        task = dataclasses.replace(task, rule=rule)
        if not (refused_share and guard):
            return cls(task, options)
        bank, distances = guard()
        max_distance = unfamiliar.max_distance(distances[:count], validation.labels, refused_share)
        return cls(task, options, bank, max_distance)

    def require_targets(self) -> None:
        """Refuses to ship a model that cannot meet its targets."""
        if refusal := self.task.rule.refusal:
            raise UserError(
                f"{refusal} Nothing is exported. The training, and any earlier export, are kept."
            )

    @property
    def texts(self) -> dict[str, tuple[str, Any]]:
        """Maps each output that is an index to the name of its text output, and to the texts."""
        return {
            "class_id": ("class_name", self.task.class_names),
            "decision_id": ("decision", VERDICTS),
        }

    def outputs(self, logits: Array, features: Array) -> dict[str, Array]:
        """Returns the export's numeric outputs. `features` may be None if there is no bank."""
        distances = None if self.bank is None else unfamiliar.distances_to(self.bank, features)
        return self.decide(logits, distances)

    def decide(self, logits: Array, distances: Array) -> dict[str, Array]:
        """Returns `outputs` for images whose distances from the bank are already known."""
        decided = self.task.decide(self.task.activate(logits))
        if not self.options.is_stated:
            return decided
        verdicts = 1 - arrays.cast(self.task.is_sure(decided), "int32")
        if self.bank is not None:
            is_unfamiliar = arrays.cast(distances > self.max_distance, "int32")
            verdicts = arrays.maximum(verdicts, VERDICTS.index("unfamiliar") * is_unfamiliar)
        return decided | {"decision_id": verdicts}

    def with_texts(self, outputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Adds the class and the decision as UTF-8 bytes, as the SavedModel gives them."""
        named = {
            name: np.array([texts[i].encode(errors="replace") for i in outputs[key]], object)
            for key, (name, texts) in self.texts.items()
            if key in outputs
        }
        return outputs | named

    def distances(self, features: Callable[[], np.ndarray | None]) -> np.ndarray | None:
        """Returns a split's distances from the bank. Without a bank, `features` is not called."""
        if self.bank is None:
            return None
        return unfamiliar.distances_of_split(self.bank, np.asarray(features()))

    def of_split(self, logits: np.ndarray, distances: np.ndarray | None) -> dict[str, np.ndarray]:
        """Returns `outputs` for a whole split, whose arrays may be too large to copy at once."""
        chunks = []
        for start in range(0, len(logits), _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            chunk_distances = None if distances is None else distances[rows]
            chunks.append(self.decide(np.asarray(logits[rows], np.float32), chunk_distances))
        return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}

    def scores(self, labels: np.ndarray, decided: Decided, was_fitted_to_these: bool) -> Scores:
        """Returns the share of each verdict and whether each target held, if `decision` is set.

        A target holds by construction on the images that it was fitted to, so there `held` is None.
        """
        if not self.options.is_stated:
            return {}
        verdicts = decided["decision_id"]
        with_acceptance = {**decided, "is_accepted": verdicts == VERDICTS.index("accepted")}
        judged = self.task.calibration.judge(labels, with_acceptance, self.options)
        for target in judged.setdefault("targets", {}).values():
            is_unknown = was_fitted_to_these or target["value"] is None
            target["held"] = None if is_unknown else target["value"] >= target["target"]
        names = ("answered", *VERDICTS[1:])
        shares = {name: share(verdicts == index) for index, name in enumerate(names)}
        return {"decision": shares | judged}

    def describe(self) -> dict[str, Any]:
        """Returns everything but the bank as JSON values, for the summary and the exports."""
        guard = {} if self.bank is None else {"farthest": self.max_distance, "bank": len(self.bank)}
        return {"options": self.options.to_dict(), **self.task.rule.to_dict(), **guard}

    def in_words(self) -> Iterator[str]:
        """States what turns the network's outputs into answers, for the model card."""
        if (temperature := self.task.rule.temperature) != 1:
            yield f"The probabilities are calibrated, with a temperature of {temperature:.4g}."
        yield from self.task.presentation.describe_rule()
        if self.bank is not None:
            yield (
                f"An image is unfamiliar if the cosine distance from its features to the fifth "
                f"nearest of {len(self.bank):,} training images is over {self.max_distance:.4g}."
            )

    def store(self, run: RunDirectory, checkpoint: Checkpoint) -> None:
        about = json.dumps(self.describe() | {"checkpoint": checkpoint.digest})
        bank: dict[str, Any] = {} if self.bank is None else {"bank": self.bank}
        write_arrays(run, _FILE, {"about": about, **bank})

    @classmethod
    def stored(
        cls, run: RunDirectory, checkpoint: Checkpoint, task: Task, options: Decision
    ) -> Decisions | None:
        """Returns the run's stored decisions if they fit this checkpoint and options, or None."""
        try:
            stored = read_arrays(run, _FILE)
            about, bank = json.loads(str(stored["about"])), stored.get("bank")
        except (FileNotFoundError, DamagedArrays):
            return None
        if (about["checkpoint"], Decision.parse(about["options"])) != (checkpoint.digest, options):
            return None
        return cls.described(task, about, bank)

    @classmethod
    def described(cls, task: Task, description: Mapping[str, Any], bank: Array) -> Decisions:
        """Rebuilds the decisions from the result of `describe`, and from their bank."""
        task = dataclasses.replace(task, rule=Rule.from_dict(description, task.name))
        options = Decision.parse(description.get("options"))
        return cls(task, options, bank, description.get("farthest", 0))


def is_fitted(task: Task, options: Decision) -> bool:
    """Tells whether the model's answers depend on anything fitted to the validation data."""
    return options.is_stated or task.calibration.needs_rule


def model_warnings(spec: RunSpec, task: Task) -> list[str]:
    """Lists what is wrong with a model, whatever images it is given."""
    return [*spec.warnings, *task.rule.warnings, *filter(None, [task.rule.refusal])]
