"""`run.json`: what a run is. A resume is checked against it, and `evaluate` starts from it."""

import dataclasses
import json
from typing import Any

from classifier.config.experiment import ExperimentConfig
from classifier.errors import UserError
from classifier.runs.checkpoints import FORMAT, check_format


@dataclasses.dataclass(frozen=True)
class Record:
    config: ExperimentConfig  # resolved; `params.yaml` is a copy that people may edit
    class_names: list[str]
    data: dict[str, str]  # each split's fingerprint
    global_batch: int
    part_size: int  # the examples in one pass through the model, at the first start
    rate_batch: int  # the batch that the peak rate is scaled by
    first_step: int  # not 0 after an init checkpoint
    import_root: str | None = None  # where a user's own model was imported from
    saved_step: int | None = None  # of the newest checkpoint that was ever committed
    pretrained: dict[str, Any] | None = None  # the weights' hash, architecture and preprocessing
    resumed_at: list[int] = dataclasses.field(default_factory=list)

    def encode(self) -> bytes:
        values = {"format": FORMAT, **vars(self), "config": self.config.to_dict()}
        return json.dumps(values, indent=1, default=str).encode()

    @classmethod
    def decode(cls, data: bytes | str, path: str) -> "Record":
        damaged = UserError(f"{path}: is damaged. Restore it from a copy, or use --restart.")
        try:
            values = dict(json.loads(data))
        except (ValueError, TypeError):
            raise damaged from None
        check_format(values.pop("format", None), path)
        try:
            values["config"] = ExperimentConfig.parse(values["config"])
            return cls(**values)
        except (ValueError, TypeError, KeyError):
            raise damaged from None
