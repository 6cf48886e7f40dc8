"""Defines `run.json`, the description of a run.

A resume is checked against this file, and `evaluate` starts from it.
"""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from classifier.config.dataset import AS_SHOWN, TrainDataset
from classifier.config.experiment import ExperimentConfig
from classifier.errors import UserError, argument
from classifier.runs.checkpoints import FORMAT, check_format

UNCHECKED_INT8 = "unchecked int8"  # a `feature_precision` that only runs of earlier releases have
# The version of the rules for reading data. Increase it whenever the same folder would give
# different examples or pixels. See `data/recovery.py`.
READING_RULES = 2


def with_reading_rules(rules: int, train: TrainDataset) -> TrainDataset:
    """Returns the dataset config that reads data as this version of the reading rules did.

    Version 1 read every file as an image viewer shows it, and had no `bands` key to say so.
    """
    return train.replace(bands=train.bands or AS_SHOWN) if rules == 1 else train


@dataclasses.dataclass(frozen=True)
class Origin:
    """Describes a run's pretrained weights, so that a resume does not need the weights again."""

    sha256: str
    model: dict[str, Any]  # the keys of the `model` section that the weights determine
    dataset: dict[str, Any]  # the keys of `train_dataset` that the weights determine
    import_root: str | None = None
    licence: str | None = None  # as stated by the publisher


@dataclasses.dataclass(frozen=True)
class RunSpec:
    """Identifies the experiment that a run performs: its config, its data and its batch sizes."""

    config: ExperimentConfig  # resolved; `params.yaml` is a copy that people may edit
    class_names: list[str]
    data: dict[str, str]  # each split's fingerprint
    global_batch: int
    microbatch_size: int  # at the first start; stored as `part_size`
    rate_batch: int  # the batch size by which the peak learning rate is scaled
    first_step: int  # 0, unless the run started from an init checkpoint
    import_root: str | None = None  # where a user's own model was imported from
    probe_logits: list[list[float]] | None = None  # of a user's own model; see `models/probe.py`
    saved_step: int | None = None  # the step of the newest checkpoint ever committed
    pretrained: Origin | None = None
    resumed_at: list[int] = dataclasses.field(default_factory=list)
    found_tables: Sequence[str] | None = None  # the names of the tables found in the data folders
    reading_rules: int = READING_RULES
    image_traits: int = 0  # the `Trait`s that any training image has
    examples: dict[str, int] = dataclasses.field(default_factory=dict)  # each split's size
    teacher: str | None = None  # the `run.json` of `model.distill.teacher`
    label_statistics: dict[str, list[float]] | None = None  # These are part of the model.
    feature_precision: str | None = None  # the precision of the features that `fit_head` used

    @classmethod
    def without_training(
        cls, config: ExperimentConfig, class_names: list[str], **fields: Any
    ) -> "RunSpec":
        """Returns a spec that has no data or batch sizes, but is enough to build the network."""
        return cls(config, class_names, {}, 1, 1, 1, 0, **fields)

    @property
    def is_cross_validated(self) -> bool:
        """Tells whether the validation split is the training data, answered out of fold."""
        return bool(self.config.train_dataset.cross_validation_folds)

    @property
    def teacher_spec(self) -> "RunSpec":
        assert self.teacher
        return RunSpec.decode(self.teacher, "model.distill.teacher")

    @property
    def warnings(self) -> list[str]:
        """Lists what is wrong with the model itself, whatever images it is given."""
        if self.feature_precision != UNCHECKED_INT8:
            return []
        return [
            "an earlier release fitted this model's last layer to int8 features that were never "
            "checked, so its answers may be far worse than they should be. Train it again, "
            f"with {argument('restart', True)}."
        ]

    def encode(self) -> bytes:
        values = {"format": FORMAT, **vars(self), "config": self.config.to_dict()}
        values["part_size"] = values.pop("microbatch_size")
        values["pretrained"] = self.pretrained and vars(self.pretrained)
        return json.dumps(values, indent=1, default=str).encode()

    @classmethod
    def decode(cls, data: bytes | str, path: str) -> "RunSpec":
        damaged = UserError(
            f"{path}: is damaged. Restore it from a copy, or start again with "
            f"{argument('restart', True)}."
        )
        try:
            values = dict(json.loads(data))
        except (ValueError, TypeError):
            raise damaged from None
        check_format(values.pop("format", None), path)
        try:
            config = ExperimentConfig.parse(values["config"])
            dataset = with_reading_rules(
                values.setdefault("reading_rules", 1), config.train_dataset
            )
            model = config.model.with_default_params()
            values["config"] = config.replace(model=model, train_dataset=dataset)
            values["pretrained"] = values.get("pretrained") and Origin(**values["pretrained"])
            return cls(microbatch_size=values.pop("part_size"), **values)
        except (ValueError, TypeError, KeyError):
            raise damaged from None
