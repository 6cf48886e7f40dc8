"""The `stats` that Garden's `train_and_eval` returns."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple


class BatchTimestamp(NamedTuple):
    batch_index: int
    timestamp: float


def with_stats(
    summary: dict[str, Any], first_step: int, times: Sequence[tuple[int, float]] = ()
) -> dict[str, Any]:
    """`times` has the step and the time of each train line of this job."""
    stats: dict[str, Any] = {}
    if validation := summary["validation"]:
        stats |= {"accuracy_top_1": validation["accuracy"], "eval_loss": validation["loss"]}
    if train := summary["train"]:
        stats |= {"loss": train["loss"], "training_accuracy_top_1": train["accuracy"]}
    if seconds := summary.get("training_seconds"):
        examples = (summary["step"] - first_step) * summary["global_batch"]
        stats |= {
            "avg_exp_per_second": examples / seconds,
            "step_timestamp_log": [BatchTimestamp(*each) for each in times],
            "train_finish_time": time.time(),
        }
    return summary | stats
