"""Where a run's seconds go. Speed counts the train steps alone."""

import time
from collections.abc import Callable

from classifier.training.state import Progress


class Stopwatch:
    def __init__(
        self, progress: Progress, batch: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._progress, self._batch, self._clock = progress, batch, clock
        self._mark = clock()
        self._steps, self._seconds = 0, 0.0
        self._is_warm = False
        self.line_times: list[tuple[int, float]] = []  # the step and the time of day
        self.speed = 1.0  # examples a second, since the last log line

    def trained(self, steps: int, epoch: int) -> None:
        """The time since the last call went into these steps of this run's epoch, from 0."""
        seconds, progress = self._lap(), self._progress
        progress.training_seconds += seconds
        progress.epoch_seconds += [0.0] * (epoch + 1 - len(progress.epoch_seconds))
        progress.epoch_seconds[epoch] += seconds
        self._steps, self._seconds = self._steps + steps, self._seconds + seconds
        self.speed = self._steps * self._batch / max(self._seconds, 1e-9)
        if not self._is_warm:  # the first execution is mostly tracing
            self._is_warm = True
            self.start_line()

    def evaluated(self) -> None:
        self._progress.evaluation_seconds += self._lap()

    def skip(self) -> None:
        """For time that is neither, such as a save's."""
        self._lap()

    def start_line(self) -> None:
        self._steps, self._seconds = 0, 0.0

    def _lap(self) -> float:
        before, self._mark = self._mark, self._clock()
        return self._mark - before
