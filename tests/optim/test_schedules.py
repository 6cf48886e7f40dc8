import math
from fractions import Fraction

import numpy as np
import pytest

from classifier.config.optimizer import SCHEDULES
from classifier.config.timeline import Timeline
from classifier.optim.schedules import make_schedule

EPOCHS, STEPS, BATCH = 6, 10, 64
DECAYS = [
    ({"name": "constant"}, lambda e, w: 1),
    ({"name": "exponential"}, lambda e, w: 1),
    ({"name": "exponential", "decay_epochs": 0}, lambda e, w: 1),
    ({"name": "exponential", "decay_rate": 0.5, "decay_epochs": 2}, lambda e, w: 0.5 ** (e / 2)),
    (
        {"name": "exponential", "decay_rate": 0.8, "decay_epochs": 1.1, "staircase": True},
        lambda e, w: 0.8 ** math.floor(e / Fraction("1.1")),
    ),
    (
        {"name": "stepped", "boundaries": [2.3, 4, 99], "multipliers": [1, 0.5, 0.1, 0]},
        lambda e, w: 1 if e < Fraction("2.3") else 0.5 if e < 4 else 0.1,
    ),
    ({"name": "cosine"}, lambda e, w: (1 + math.cos(math.pi * (e - w) / (EPOCHS - w))) / 2),
    ({"name": "linear"}, lambda e, w: (EPOCHS - e) / (EPOCHS - w)),
]


@pytest.mark.parametrize(
    ("warmup", "scale"), [("0", None), ("1.25", 1 / 256), ("6", None), ("9", None)]
)
@pytest.mark.parametrize(("options", "decay"), DECAYS)
def test_the_rate_at_every_step_is_that_of_the_definition(options, decay, warmup, scale):
    common = {"initial_lr": 0.2, "warmup_epochs": warmup, "scale_by_batch_size": scale}
    schedule = make_schedule(SCHEDULES.parse(options | common), Timeline(EPOCHS, STEPS), BATCH)
    peak, w = 0.2 * (scale * BATCH if scale else 1), Fraction(warmup)
    epochs = [Fraction(step, STEPS) for step in range(EPOCHS * STEPS)]
    expected = [peak * float(e / w if e < w else decay(e, w)) for e in epochs]
    np.testing.assert_allclose([schedule(step) for step in range(len(epochs))], expected, rtol=2e-6)
