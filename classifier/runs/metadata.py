"""Defines what a checkpoint stores besides tensors. Field names are part of the stored format."""

import dataclasses
from typing import Any


@dataclasses.dataclass
class HostState:
    """Holds the training state that is kept on the host: the step, best score, log and timings."""

    step: int
    is_settled: bool = True  # false while this step's evaluation or end of epoch is still due
    ended_early: bool = False
    train: dict[str, float] | None = None  # the last epoch's mean training metrics
    validation: dict[str, Any] | None = None
    best: dict[str, Any] | None = None
    score_to_beat: float | None = None  # for early stopping; rises only by more than `min_delta`
    stale_evaluations: int = 0  # the number of evaluations since `score_to_beat` last rose
    lines: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # of `metrics.jsonl`
    tensorboard_files: int = 0  # the number of completed event files
    epoch_seconds: list[float] = dataclasses.field(default_factory=list)
    training_seconds: float = 0.0
    evaluation_seconds: float = 0.0

    def is_finished(self, total_steps: int) -> bool:
        return self.is_settled and (self.ended_early or self.step >= total_steps)

    def note_evaluation(
        self, result: dict[str, Any], monitor: str, sign: int, min_delta: float
    ) -> None:
        """Updates the best result and the early-stopping state with a new evaluation result.

        `sign` is 1 if a higher value of the `monitor` metric is better, and -1 if a lower value is.
        """
        score = sign * result[monitor]
        if self.best is None or score >= sign * self.best[monitor]:  # The later wins a tie.
            self.best = result
        if self.score_to_beat is None or score > self.score_to_beat + min_delta:
            self.score_to_beat = score
            self.stale_evaluations = 0
        else:
            self.stale_evaluations += 1


@dataclasses.dataclass(frozen=True)
class Metadata:
    """Holds a checkpoint's `metadata.json`.

    A checkpoint converted from Model Garden has only the fields up to `progress`.
    """

    step: int
    epoch: float | None
    optimizer: str | list[str]  # a list of candidates, for a Model Garden checkpoint
    model: dict[str, Any]  # the model's `name` and `model_params`
    preprocessing: dict[str, Any]  # the values of PREPROCESSING_KEYS
    progress: HostState
    steps_per_epoch: int | None = None
    global_batch: int | None = None
    rate_batch: int | None = None
    accumulation_steps: int | None = None
    import_root: str | None = None
    class_names: list[str] | None = None
    label_statistics: dict[str, list[float]] | None = None
    versions: dict[str, object] = dataclasses.field(default_factory=dict)
    hardware: dict[str, object] = dataclasses.field(default_factory=dict)

    @property
    def is_gardens(self) -> bool:
        """Tells whether the checkpoint was converted from Model Garden."""
        return self.steps_per_epoch is None
