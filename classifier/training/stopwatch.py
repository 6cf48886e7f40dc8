"""Measures the time spent on training and evaluation. Throughput counts only the train steps."""

import time
from collections.abc import Callable

from classifier.runs.metadata import HostState


class Stopwatch:
    """Adds the seconds of training and evaluation to a `HostState`.

    Each `record_` method, and `discard_elapsed`, accounts for the time since the last such call.
    """

    def __init__(
        self, host: HostState, batch_size: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._host = host
        self._batch_size = batch_size
        self._clock = clock
        self._lap_started_at = clock()
        self._window_steps = 0
        self._window_seconds = 0.0
        self._has_warmed_up = False
        self.log_timestamps: list[tuple[int, float]] = []  # each log line's step and Unix time
        self.examples_per_second = 1.0  # since the last call of `reset_throughput`

    def record_training(self, steps: int, epoch: int) -> None:
        """Counts the elapsed time as `steps` train steps. This run's first `epoch` is 0."""
        seconds = self._lap()
        host = self._host
        host.training_seconds += seconds
        while len(host.epoch_seconds) <= epoch:
            host.epoch_seconds.append(0.0)
        host.epoch_seconds[epoch] += seconds
        self._window_steps += steps
        self._window_seconds += seconds
        examples = self._window_steps * self._batch_size
        self.examples_per_second = examples / max(self._window_seconds, 1e-9)
        if not self._has_warmed_up:  # The first execution is mostly tracing.
            self._has_warmed_up = True
            self.reset_throughput()

    def record_evaluation(self) -> None:
        self._host.evaluation_seconds += self._lap()

    def discard_elapsed(self) -> None:
        """Drops time that went into neither training nor evaluation, such as a checkpoint save."""
        self._lap()

    def reset_throughput(self) -> None:
        """Starts a new window for `examples_per_second` to be averaged over."""
        self._window_steps = 0
        self._window_seconds = 0.0

    def _lap(self) -> float:
        """Returns the seconds since the previous lap, and starts the next lap."""
        now = self._clock()
        seconds = now - self._lap_started_at
        self._lap_started_at = now
        return seconds
