"""Measures what it costs to use a model: its size, and its latency on this machine."""

import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

from classifier.inference.model import Model

_MIN_ROUNDS, _MAX_ROUNDS = 3, 15
_TIMING_SECONDS = 0.5


class Cost(NamedTuple):
    """Holds the size of a model's weights, and the median time to answer one image."""

    megabytes: float
    milliseconds: float


def measure_costs(models: Sequence[Model], file: bytes) -> list[Cost]:
    """Times the models on one encoded image. They take turns, since a machine's speed drifts."""

    def seconds_of(model: Model) -> float:
        began = time.monotonic()
        model.answer([file])
        return time.monotonic() - began

    for model in models:
        model.answer([file])  # The first call loads the model.
    rounds: list[list[float]] = []
    while len(rounds) < _MIN_ROUNDS or (
        len(rounds) < _MAX_ROUNDS and sum(map(sum, rounds)) < _TIMING_SECONDS
    ):
        rounds.append(list(map(seconds_of, models)))
    return [
        Cost(model.weight_bytes / 1e6, 1000 * statistics.median(seconds))
        for model, seconds in zip(models, zip(*rounds, strict=True), strict=True)
    ]
