"""Counts the time that `auto` has used, and stops work that can no longer end in time."""

import collections
import contextlib
import math
import time
from collections.abc import Callable, Iterator

_PLANNED_FRACTION = 0.96  # Only this much of the budget is planned for, since speed drifts.
_GIVE_UP_FRACTION = 1.04  # Work is given up if the job would end later than this.
_WINDOW_SECONDS = 30  # The current speed is the mean over this long.
_MIN_WINDOW_SECONDS = 2
_LARGE_SLOWDOWN = 1.4


class RanLate(Exception):
    """Signals that the job would overrun its budget."""


class Clock:
    """Measures a job against its budget. `began` is a value of `now`."""

    def __init__(
        self, budget_seconds: float, began: float, now: Callable[[], float] = time.monotonic
    ) -> None:
        self.budget_seconds, self._began, self.now = budget_seconds, began, now
        self._paused_at: float | None = None

    def spent(self) -> float:
        return (self._paused_at or self.now()) - self._began

    def set_spent(self, seconds: float) -> None:
        """Continues from the time that an earlier job had reached."""
        self._began = self.now() - seconds

    def left_to_plan(self) -> float:
        return _PLANNED_FRACTION * self.budget_seconds - self.spent()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves a download out of the time that is spent."""
        self._paused_at = self.now()
        try:
            yield
        finally:
            self._began += self.now() - self._paused_at
            self._paused_at = None


class Pace:
    """Follows the speed of some work, such as images or steps, and projects when the job ends.

    `seconds_after` is the time that the job needs after this work, if a unit takes
    `planned_unit_seconds`. If the machine slows down, that time is taken to grow in proportion.
    With None for `seconds_after`, the work is never given up. `waits_for_last_chance` suits work
    that is still of use if it is cut short.
    """

    def __init__(
        self,
        clock: Clock,
        planned_unit_seconds: float,
        seconds_after: float | None,
        waits_for_last_chance: bool = False,
    ) -> None:
        self._waits_for_last_chance = waits_for_last_chance
        self._clock = clock
        self._planned_unit_seconds = planned_unit_seconds
        self._seconds_after = seconds_after
        self._marks = collections.deque[tuple[float, int]]()
        self.unit_seconds: float | None = None  # the current speed, once it is known
        self.last_time: float | None = None  # when the last progress was noted
        self.units_left = 0

    def note(self, units_left: int) -> None:
        """Notes the progress, and raises RanLate if the job would end too late."""
        now = self._clock.spent()
        self.last_time, self.units_left = now, units_left
        marks = self._marks
        marks.append((now, units_left))
        while len(marks) > 2 and now - marks[1][0] >= _WINDOW_SECONDS:
            marks.popleft()
        then, units_then = marks[0]
        if now - then < _MIN_WINDOW_SECONDS or units_then <= units_left:
            return
        self.unit_seconds = (now - then) / (units_then - units_left)
        if self._seconds_after is None or not units_left:
            return
        slowdown = max(self.unit_seconds / (self._planned_unit_seconds or math.inf), 1)
        end = now + units_left * self.unit_seconds + slowdown * self._seconds_after
        latest_end = _GIVE_UP_FRACTION * self._clock.budget_seconds
        # The speed may recover, so the work goes on for as long as the job could end without it.
        # Only a large and lasting slowdown ends it sooner, so that the time can go to other work.
        is_last_chance = now + slowdown * self._seconds_after > latest_end
        is_lasting = now - then >= _WINDOW_SECONDS and slowdown > _LARGE_SLOWDOWN
        is_lasting = is_lasting and not self._waits_for_last_chance
        if end > latest_end and (is_last_chance or is_lasting):
            raise RanLate
