"""Holds what the user has asked of `auto`, and combines that with each trial's config keys."""

import copy
import functools
import json
import logging
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from classifier.config import changes
from classifier.config.experiment import ExperimentConfig
from classifier.config.files import reading
from classifier.config.files.layers import Layer, keys_in
from classifier.config.tasks import TASKS, task_for
from classifier.data import manifest
from classifier.data.account import WrongLabelKind
from classifier.data.examples import Examples
from classifier.data.prepared import PreparedData
from classifier.data.splits import Splits
from classifier.errors import UserError, argument
from classifier.loading import as_config, load
from classifier.runs.mlflow_sink import require_installed
from classifier.workflows.auto.recipes import merged

log = logging.getLogger(__name__)

# The user's overrides of these keys apply only to the trials that take gradient steps.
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
    "evaluation.steps",
    *(f"train.{key}" for key in ("epochs", "steps", "examples_per_epoch", "early_stopping")),
    *(f"train.{key}" for key in ("pruning", "manifold_mixup", "dynamics")),
)


def _refused_keys() -> dict[str, str]:
    """Maps each config key that `auto` does not accept to the rest of its error message."""
    exports_best = ", which always exports the best checkpoint. Remove the key."
    return {
        "train.max_minutes": f". Use {argument('minutes')} instead.",
        "train.last_step": f". Use train.epochs or {argument('minutes')} instead.",
        "train.init_checkpoint": ". Use model.pretrained instead.",
        "train.resume_checkpoint": f". To start again, use {argument('restart', True)} instead.",
        "train.callbacks.enable_checkpoint_and_export": (
            ", which needs checkpoints. Remove the key."
        ),
        "train.callbacks.enable_keep_best": exports_best,
        "evaluation.skip_eval": ", which chooses a model by validation scores. Remove the key.",
        "export.checkpoint": exports_best,
        "train_dataset.cross_validation_folds": ", which chooses its own folds. Remove the key.",
        "train_dataset.max_examples": ", which uses as many images as it can. Remove the key.",
        "unlabelled_dataset": ". Remove the key, or use `classifier train`.",
    }


class Request:
    """Holds the data, time budget and overrides of one command, and builds its trials' configs.

    `base` is the config without any trial's keys, and without the overrides for training.
    `calibrates` turns `decision.calibrate` on, if the task supports it.
    """

    def __init__(
        self,
        data: Any,
        minutes: float,
        model_dir: str | None,
        overrides: Iterable[str],
        calibrates: bool = True,
        max_megabytes: float | None = None,
        callbacks: Sequence[Any] = (),
    ) -> None:
        self.callbacks = list(callbacks)  # the user's Keras callbacks, for every run
        if not (isinstance(minutes, int | float) and 0 < minutes < math.inf):
            raise UserError(f"{argument('minutes')}: should be a number above 0, not {minutes!r}.")
        self.minutes = int(minutes) if minutes == int(minutes) else minutes
        is_valid_limit = isinstance(max_megabytes, int | float) and max_megabytes > 0
        if max_megabytes is not None and not is_valid_limit:
            raise UserError(
                f"{argument('max_megabytes')}: should be a number above 0, not {max_megabytes!r}."
            )
        self.max_megabytes = None if max_megabytes is None else float(max_megabytes)
        self._overrides = reading.override_layer(overrides)
        self._stated_keys = {".".join(key) for key in keys_in(self._overrides.values)}
        for key, advice in sorted(_refused_keys().items()):
            if self.states(key):
                raise UserError(f"{key}: cannot be used with `auto`{advice}")

        self._drop_validation_fraction_of_zero()
        is_path = isinstance(data, str | os.PathLike)
        self.in_memory_data: Any = None if is_path else data
        self._calibrates = calibrates
        self._defaults: dict[str, Any] = {}
        if is_path:
            self._defaults["train_dataset.data_dir"] = os.fspath(data)
        has_tags = self.states("train_dataset.label_separator")
        self.add_defaults({"task": "multilabel"} if has_tags else {})
        self.model_dir = model_dir or self.base.model_dir or f"{self.base.run_path}-auto"
        require_installed(self.base.tracking)
        self.training_keys = [key for key in _TRAINING_KEYS if self.states(key)]

    def _drop_validation_fraction_of_zero(self) -> None:
        """Removes an override that asks for what `auto` does anyway: to hold nothing out."""
        key = "train_dataset.validation_fraction"
        if not self.states(key):
            return
        value = _value_at(self._overrides.values, key.split("."))
        if not load(None, Layer(merged({key: value}))).train_dataset.validation_fraction:
            del self._overrides.values["train_dataset"]["validation_fraction"]
            self._stated_keys.remove(key)

    @property
    def states_holdout(self) -> bool:
        """Tells whether the user has said which of the training images to validate on."""
        return any(self.states(f"train_dataset.{key}") for key in ("validation_fraction", "fold"))

    @property
    def balances(self) -> bool:
        """Tells whether the user wants every class to count equally."""
        return self.base.evaluation.monitor == "balanced_accuracy"

    def read(
        self, prepared: PreparedData, manifests: Sequence[bytes] = (), holds_out: bool = False
    ) -> Splits:
        """Reads the data, and switches to another task if the labels clearly call for one.

        A task that the user has set is never changed. Only `holds_out` takes validation images
        from the training data.
        """

        def read_splits() -> Splits:
            datasets = self.base.datasets
            if not holds_out:
                datasets = datasets._replace(
                    train=datasets.train.replace(fold=None, validation_fraction=0)
                )
            splits = prepared.read(datasets, manifests, given=self.in_memory_data)
            if self.base.train_dataset.fold and not holds_out:
                splits.pop("validation", None)
            return splits

        try:
            splits = read_splits()
            hint = splits.account.hint
            if not hint or not hint.is_clear or self.states("task"):
                return splits
        except WrongLabelKind as error:
            hint = error.hint
            if not hint.is_clear or self.states("task"):
                raise
        self.add_defaults({"task": task_for(hint.kind)})
        log.info(f"The task is {self.base.task}, since the labels are {hint.kind}: {hint.why}.")
        return read_splits()

    def add_defaults(self, keys: dict[str, Any]) -> None:
        """Adds dotted keys to every trial's config. The user's overrides still take priority."""
        self._defaults |= keys | {"decision.calibrate": False}
        task = self.config({}, is_head=True).task
        if self._calibrates:
            self._defaults["decision.calibrate"] = "decision.calibrate" not in TASKS[task].refused
        # This config has all of the overrides, so a mistake in any of them is reported now.
        self.config({"model": {"pretrained": "any"}})
        self.base = self.config({}, is_head=True)

    def states(self, key: str) -> bool:
        """Tells whether the user's overrides set this dotted key."""
        return key in self._stated_keys

    def config(self, trial_keys: dict[str, Any], is_head: bool = False) -> ExperimentConfig:
        """Builds a config from the defaults, then a trial's nested keys, then the user's overrides.

        With `is_head`, the overrides that only concern gradient training are left out.
        """
        overrides = copy.deepcopy(self._overrides)
        if is_head:
            for key in filter(self.states, _TRAINING_KEYS):
                *parents, name = key.split(".")
                del _value_at(overrides.values, parents)[name]
        defaults = Layer(merged(self._defaults))
        config = load(None, defaults, Layer(copy.deepcopy(trial_keys)), overrides)
        return as_config(config, has_data=self.in_memory_data is not None)

    def identity(self, splits: Mapping[str, Examples]) -> dict[str, Any]:
        """Returns the values that must stay the same for a job to resume an earlier search."""
        values: dict[str, Any] = {}
        for split, examples in splits.items():
            values[f"{split} data"] = manifest.fingerprint(examples)[:16]
        default_values = changes.fixed_values(ExperimentConfig())
        for key, value in changes.fixed_values(self.base).items():
            if value != default_values.get(key):
                values[key] = value
        for key in self.training_keys:
            values[key] = _value_at(self._overrides.values, key.split("."))
        if self.max_megabytes:
            values["max_megabytes"] = self.max_megabytes
        # The round trip makes the values comparable with those that are read from a record.
        return dict(json.loads(json.dumps(values, default=str)))


def _value_at(nested: dict[str, Any], path: list[str]) -> Any:
    return functools.reduce(dict.__getitem__, path, nested)
