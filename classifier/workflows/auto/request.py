"""What the user has asked of `auto`, and how that joins each stage's own keys."""

import copy
import functools
import json
import logging
import math
import os
from collections.abc import Iterable, Sequence
from typing import Any

from classifier.config import changes
from classifier.config.experiment import ExperimentConfig
from classifier.config.files import reading
from classifier.config.files.layers import Layer, keys_in
from classifier.config.tasks import TASKS, task_for
from classifier.data import manifest
from classifier.data.account import OtherKind
from classifier.data.prepared import PreparedData
from classifier.data.splits import Splits
from classifier.errors import UserError
from classifier.loading import as_config, load
from classifier.workflows.auto.recipes import merged

log = logging.getLogger(__name__)

# With this many, nine guards in ten that aim at 5% refuse under 10% of ordinary images.
_FEWEST_FOR_GUARD = 100
# The user's values of these are for the stages that take gradient steps.
_TRAINING_KEYS = (
    "train_dataset.augmenter",
    "train_dataset.sampling",
    "model.average_flips",
    "model.sync_batch_norm",
    "model.finetune",
    "model.distill",
    "model.loss.label_smoothing",
    "model.optimizer",
    "model.learning_rate",
    *(f"train.{key}" for key in ("epochs", "steps", "examples_per_epoch", "early_stopping")),
    *(f"train.{key}" for key in ("pruning", "manifold_mixup", "dynamics")),
)
_REFUSED = {
    "train.max_minutes": "use --minutes",
    "train.init_checkpoint": "use model.pretrained",
    "train.resume_checkpoint": "use --restart",
    "train.callbacks.enable_checkpoint_and_export": "it needs checkpoints",
    "train.callbacks.enable_keep_best": "it exports the best checkpoint",
    "evaluation.skip_eval": "it chooses by validation scores",
    "export.checkpoint": "it exports the best checkpoint",
    "unlabelled_dataset": "use `classifier train`",
}


class Request:
    """Holds the data, minutes and overrides of one command, and makes its stages' configs."""

    def __init__(
        self,
        data: Any,
        minutes: float,
        model_dir: str | None,
        overrides: Iterable[str],
        decides: bool = True,
        max_megabytes: float | None = None,
    ) -> None:
        if not (isinstance(minutes, int | float) and 0 < minutes < math.inf):
            raise UserError(f"--minutes: should be a number above 0, not {minutes!r}.")
        self.minutes = int(minutes) if minutes == int(minutes) else minutes
        if not (
            max_megabytes is None or (isinstance(max_megabytes, int | float) and max_megabytes > 0)
        ):
            raise UserError(f"--max_megabytes: should be a number above 0, not {max_megabytes!r}.")
        self.max_megabytes = max_megabytes and float(max_megabytes)
        self._users = reading.override_layer(overrides)
        is_path = isinstance(data, str | os.PathLike)
        self.given: Any = None if is_path else data
        self._stated = {".".join(key) for key in keys_in(self._users.values)}
        for key in sorted(self._stated & _REFUSED.keys()):
            raise UserError(f"{key}: is not for `auto`: {_REFUSED[key]}. Remove the key.")
        self._decides, self._ours = (
            decides,
            dict[str, Any]({"train_dataset.data_dir": os.fspath(data)} if is_path else {}),
        )
        self.take({"task": "multilabel"} if self.states("train_dataset.label_separator") else {})
        self.model_dir = model_dir or self.base.model_dir or f"{self.base.run_path}-auto"
        self.training_keys = [key for key in _TRAINING_KEYS if key in self._stated]

    def read(self, prepared: PreparedData, manifests: Sequence[bytes] = ()) -> Splits:
        """Under the task that the labels clearly call for, unless the user has named one."""
        try:
            splits = prepared.read(self.base.datasets, manifests, given=self.given)
            if not (hint := splits.account.hint) or not hint.is_clear or self.states("task"):
                return splits
        except OtherKind as error:
            if not (hint := error.hint).is_clear or self.states("task"):
                raise
        self.take({"task": task_for(hint.kind)})
        log.info(f"The task is {self.base.task}, since the labels are {hint.kind}: {hint.why}.")
        return prepared.read(self.base.datasets, manifests, given=self.given)

    def take(self, keys: dict[str, Any]) -> None:
        """Adds dotted keys to every stage's. The user's own still apply last."""
        self._ours |= keys | {"decision.calibrate": False}
        plain = self.config({}, is_head=True)
        if self._decides:
            self._ours["decision.calibrate"] = "decision.calibrate" not in TASKS[plain.task].refused
        every = self.config({"model": {"pretrained": "any"}})  # a mistake is refused now
        self.users_flip = bool(getattr(every.train_dataset.augmenter, "flip", False))
        self.base = self.config({}, is_head=True)

    def guard_against_unfamiliar(self, validation_images: int) -> None:
        """Turns the guard on if there are enough images to calibrate it."""
        is_wanted = not (self.base.model.import_path or self.states("decision.unfamiliar"))
        has_enough = validation_images >= _FEWEST_FOR_GUARD
        if is_wanted and not has_enough:
            log.info(
                f"The model gets no guard against unfamiliar images: calibrating one takes "
                f"{_FEWEST_FOR_GUARD} validation images, and there are {validation_images}."
            )
        self.take({"decision.unfamiliar": 0.05 if is_wanted and has_enough else None})

    def states(self, key: str) -> bool:
        return key in self._stated

    def config(self, keys: dict[str, Any], is_head: bool = False) -> ExperimentConfig:
        users = copy.deepcopy(self._users)
        for *parents, name in (key.split(".") for key in _TRAINING_KEYS if is_head):
            if ".".join([*parents, name]) in self._stated:
                del functools.reduce(dict.__getitem__, parents, users.values)[name]
        config = load(None, Layer(merged(self._ours)), Layer(copy.deepcopy(keys)), users)
        return as_config(config, has_data=self.given is not None)

    def facts(self, splits: Splits) -> dict[str, Any]:
        """All that has to stay the same for a job to go on with another's record."""
        usual = changes.fixed_values(ExperimentConfig())
        keys = changes.fixed_values(self.base)
        keys = {key: value for key, value in keys.items() if value != usual.get(key)}
        keys |= {key: self._value(key) for key in self.training_keys}
        data = {f"{name} data": manifest.fingerprint(each)[:16] for name, each in splits.items()}
        keys |= {"max_megabytes": self.max_megabytes} if self.max_megabytes else {}
        return dict(json.loads(json.dumps({"minutes": self.minutes} | data | keys, default=str)))

    def _value(self, key: str) -> Any:
        return functools.reduce(dict.__getitem__, key.split("."), self._users.values)
