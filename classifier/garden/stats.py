"""Adds the `stats` that Model Garden's `train_and_eval` returns to a run's summary."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

# This maps each of Model Garden's stats to a split and a metric in the summary.
_SCORES = {
    "accuracy_top_1": ("validation", "accuracy"),
    "eval_loss": ("validation", "loss"),
    "loss": ("train", "loss"),
    "training_accuracy_top_1": ("train", "accuracy"),
}


class BatchTimestamp(NamedTuple):
    """Holds the time at which a step was logged, with Model Garden's field names."""

    batch_index: int
    timestamp: float


def with_stats(
    summary: dict[str, Any], first_step: int, times: Sequence[tuple[int, float]] = ()
) -> dict[str, Any]:
    """Returns `summary` with Model Garden's stats added.

    `first_step` is the step that this job started from. `times` holds the step and the timestamp of
    each training line that this job logged.
    """
    stats = {}
    for name, (split, metric) in _SCORES.items():
        if metric in (summary[split] or ()):
            stats[name] = summary[split][metric]
    if seconds := summary.get("training_seconds"):
        examples = (summary["step"] - first_step) * summary["global_batch"]
        stats |= {
            "avg_exp_per_second": examples / seconds,
            "step_timestamp_log": [BatchTimestamp(*step_and_time) for step_and_time in times],
            "train_finish_time": time.time(),
        }
    return summary | stats
