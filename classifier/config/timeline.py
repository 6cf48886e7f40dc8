"""Converts durations from epochs to steps. No other module does this conversion."""

import dataclasses
import fractions
import itertools
import math


@dataclasses.dataclass(frozen=True)
class Timeline:
    """Converts between a run's epochs and its steps."""

    epochs: int
    steps_per_epoch: int
    stage_steps: tuple[int, ...] = ()  # the steps of each self-training stage, after `epochs`

    @property
    def stage_ends(self) -> list[int]:
        """Returns the step at which each stage ends, starting with the stage on labelled data."""
        return list(itertools.accumulate((self.epochs * self.steps_per_epoch, *self.stage_steps)))

    @property
    def total_steps(self) -> int:
        return self.epochs * self.steps_per_epoch + sum(self.stage_steps)

    @property
    def total_epochs(self) -> int:
        return -(-self.total_steps // self.steps_per_epoch)

    def steps(self, epochs: float) -> fractions.Fraction:
        """Converts epochs to steps without rounding error: 0.3 epochs of 10 steps is exactly 3."""
        return fractions.Fraction(epochs).limit_denominator(10**6) * self.steps_per_epoch

    def first_step_at(self, epochs: float) -> int:
        """Returns the first step at which at least `epochs` epochs are complete."""
        return math.ceil(self.steps(epochs))

    def epoch_at(self, step: int) -> float:
        """Returns the epochs completed after `step` steps, as an int at the end of an epoch."""
        whole, rest = divmod(step, self.steps_per_epoch)
        return round(step / self.steps_per_epoch, 6) if rest else whole
