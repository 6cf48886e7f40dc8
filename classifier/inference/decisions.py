"""From logits to answers: the task's rule, and whether an image is like those of training."""

from __future__ import annotations

import dataclasses
import io
import json
import math
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from classifier.config.tasks import Decision
from classifier.data.examples import Examples
from classifier.errors import UserError
from classifier.inference.neighbours import unit
from classifier.runs.checkpoints import Checkpoint
from classifier.runs.directory import RunDirectory
from classifier.runs.spec import RunSpec
from classifier.tasks import arrays
from classifier.tasks.base import Task
from classifier.tasks.records import Decided, Outputs, Rule, Scores
from classifier.tasks.thresholds import share

Array = Any  # a NumPy array, or in an export's graph a tensor
VERDICTS = ("accepted", "unsure", "unfamiliar")
NEIGHBOUR = 5
MOST_IN_BANK = 1000
_FEWEST_BANK_VALUES = 200_000  # a bank may have these, or a twentieth of the network's weights
_ROWS_AT_ONCE = 4096
_FILE = "decision.npz"


@dataclasses.dataclass(frozen=True, eq=False)
class Decisions:
    """Holds all that was fitted to validation data, and answers by it."""

    task: Task  # with its rule
    options: Decision = dataclasses.field(default_factory=Decision)
    bank: np.ndarray | None = None  # the features of some training images, each of length 1
    farthest: float = 0.0  # from those, of an image that is familiar

    @classmethod
    def fit(
        cls,
        task: Task,
        options: Decision,
        validation: Outputs,
        features: Callable[[], tuple[np.ndarray, np.ndarray]],
    ) -> Decisions:
        """`features` gives those of the bank's images, and of the validation images."""
        rule, count = task.calibration.fit_rule(validation, options), len(validation.labels)
        has_guard = bool(options.unfamiliar)
        if options.unfamiliar and count < (fewest := math.ceil(2 / options.unfamiliar)):
            warning = (
                f"decision.unfamiliar: {count:,} validation images are too few to calibrate a "
                f"share of {options.unfamiliar:g}, which takes {fewest:,}. The guard is left out, "
                "so this model calls no image unfamiliar."
            )
            rule, has_guard = rule._replace(warnings=[*rule.warnings, warning]), False
        task = dataclasses.replace(task, rule=rule)
        if not (options.unfamiliar and has_guard):
            return cls(task, options)
        known, ours = features()
        fitted = cls(task, options, unit(np.asarray(known, np.float32)))
        distances = np.concatenate(
            [fitted._distances(x) for x in _pieces(ours[: len(validation.labels)])]
        )
        return dataclasses.replace(
            fitted, farthest=float(np.quantile(distances, 1 - options.unfamiliar)) + 1e-6
        )

    def require_targets(self) -> None:
        """Refuses to ship a model that cannot meet its targets."""
        if refusal := self.task.rule.refusal:
            raise UserError(
                f"{refusal} Nothing is exported. The training, and any earlier export, are kept."
            )

    @property
    def texts(self) -> dict[str, tuple[str, Any]]:
        """For each output that is an index: the output that has it as text, and the texts."""
        return {
            "class_id": ("class_name", self.task.class_names),
            "decision_id": ("decision", VERDICTS),
        }

    def outputs(self, logits: Array, features: Array) -> dict[str, Array]:
        """Those that are numbers. `features` are needed if there is a bank."""
        found = self.task.decide(self.task.activate(logits))
        if not self.options.is_stated:
            return found
        verdicts = 1 - arrays.cast(self.task.is_sure(found), "int32")
        if self.bank is not None:
            is_strange = arrays.cast(self._distances(features) > self.farthest, "int32")
            verdicts = arrays.maximum(verdicts, 2 * is_strange)
        return found | {"decision_id": verdicts}

    def with_texts(self, outputs: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Adds the class and the decision as UTF-8 bytes, as the SavedModel gives them."""
        named = {
            name: np.array([texts[i].encode(errors="replace") for i in outputs[key]], object)
            for key, (name, texts) in self.texts.items()
            if key in outputs
        }
        return outputs | named

    def of_split(self, logits: np.ndarray, features: np.ndarray | None) -> dict[str, np.ndarray]:
        others = _pieces(logits if features is None else features[: len(logits)])
        found = list(map(self.outputs, _pieces(logits), others))
        return {key: np.concatenate([each[key] for each in found]) for key in found[0]}

    def scores(self, labels: np.ndarray, decided: Decided, was_fitted_to_these: bool) -> Scores:
        """If `decision` is stated, gives the share of each verdict, and whether each target held.

        On the images that it was fitted to, a target holds by construction, so `held` is None.
        """
        if not self.options.is_stated:
            return {}
        verdicts = decided["decision_id"]
        found = self.task.calibration.judge(
            labels, {**decided, "is_accepted": verdicts == 0}, self.options
        )
        for each in found.setdefault("targets", {}).values():
            is_unknown = was_fitted_to_these or each["value"] is None
            each["held"] = None if is_unknown else each["value"] >= each["target"]
        shares = (share(verdicts == index) for index in range(len(VERDICTS)))
        return {"decision": dict(zip(("answered", *VERDICTS[1:]), shares, strict=True)) | found}

    def describe(self) -> dict[str, Any]:
        """For the summary, and the export's description."""
        limit = {} if self.bank is None else {"farthest": self.farthest, "bank": len(self.bank)}
        return {"options": self.options.to_dict(), **self.task.rule.to_dict(), **limit}

    def in_words(self) -> Iterator[str]:
        """States what turns the network's outputs into answers, for the model card."""
        if (temperature := self.task.rule.temperature) != 1:
            yield f"The probabilities are calibrated, with a temperature of {temperature:.4g}."
        yield from self.task.presentation.describe_rule()
        if self.bank is not None:
            yield (
                f"An image is unfamiliar if the cosine distance from its features to the fifth "
                f"nearest of {len(self.bank):,} training images is over {self.farthest:.4g}."
            )

    def store(self, run: RunDirectory, checkpoint: Checkpoint) -> None:
        about = json.dumps(self.describe() | {"checkpoint": checkpoint.digest})
        bank: dict[str, Any] = {} if self.bank is None else {"bank": self.bank}
        np.savez(data := io.BytesIO(), about=about, **bank)
        run.files.write(run / _FILE, data.getvalue())

    @classmethod
    def stored(
        cls, run: RunDirectory, checkpoint: Checkpoint, task: Task, options: Decision
    ) -> Decisions | None:
        """None unless the run has those of this checkpoint and these options."""
        try:
            with np.load(io.BytesIO(run.files.read(run / _FILE))) as stored:
                about, bank = json.loads(str(stored["about"])), stored.get("bank")
        except (FileNotFoundError, ValueError, EOFError, KeyError, zipfile.BadZipFile):
            return None
        if (about["checkpoint"], Decision.parse(about["options"])) != (checkpoint.digest, options):
            return None
        return cls.described(task, about, bank)

    @classmethod
    def described(cls, task: Task, description: Mapping[str, Any], bank: Array) -> Decisions:
        """Returns the decisions that `describe` has described, for a task without a rule."""
        task = dataclasses.replace(task, rule=Rule.from_dict(description, task.name))
        options = Decision.parse(description.get("options"))
        return cls(task, options, bank, description.get("farthest", 0))

    def _distances(self, features: Array) -> Array:
        """The cosine distance to the NEIGHBOUR-th nearest in the bank."""
        assert self.bank is not None
        return 1 - arrays.nth_cosine(features, self.bank, min(NEIGHBOUR, len(self.bank)))


def is_fitted(task: Task, options: Decision) -> bool:
    """Whether the answers depend on validation data."""
    return options.is_stated or task.calibration.needs_rule


def bank_size(width: int, weights: int) -> int:
    return int(
        np.clip(max(weights // 20, _FEWEST_BANK_VALUES) // width, 4 * NEIGHBOUR, MOST_IN_BANK)
    )


def balanced_sample(train: Examples, most: int) -> np.ndarray:
    """The classes take turns, each in the order of its images' contents. No image comes twice."""
    order = np.unique(train.facts["digest"], return_index=True)[1]
    order = order[np.argsort(train.strata()[order], kind="stable")]
    strata = train.strata()[order]
    turns = np.arange(len(order)) - np.searchsorted(strata, strata)
    return np.sort(order[np.argsort(turns, kind="stable")[:most]])


def _pieces(rows: np.ndarray) -> Iterator[np.ndarray]:
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        yield np.asarray(rows[start : start + _ROWS_AT_ONCE], np.float32)


def model_warnings(spec: RunSpec, task: Task) -> list[str]:
    """Lists what is wrong with a model, whatever images it is given."""
    return [*spec.warnings, *task.rule.warnings, *filter(None, [task.rule.refusal])]
