import numpy as np
import pytest
from scipy import ndimage, stats

from classifier.inference import drift


def findings(reference, values):
    monitor = drift.DriftMonitor({"distance": drift.Limit.of(reference, 0.05)})
    for value in values:
        monitor.add({"distance": value})
    return list(monitor.findings())


def test_the_chance_of_a_count_is_beta_binomial():
    limit = drift.Limit.of(np.arange(99.0), 0.05)
    assert limit == (94, 5, 99)
    assert limit.chance_of(25, 200) == pytest.approx(stats.betabinom.sf(24, 200, 5, 95), rel=0.01)


def test_a_fifth_of_other_images_is_drift_but_a_slight_shift_of_very_many_is_not():
    random = np.random.default_rng(0)
    reference, usual = random.normal(size=300), random.normal(size=200)
    assert not findings(reference, usual)
    assert not findings(reference, random.normal(0.1, size=50_000))
    assert not findings(reference, [9])
    (finding,) = findings(reference, np.append(usual[:160], usual[160:] + 9))
    assert "far from the training images, against 5%" in finding


def test_blur_is_measured_in_either_direction_and_whatever_the_contrast():
    noise = np.random.default_rng(0).integers(0, 256, (40, 40, 3)).astype(float)
    smeared = [ndimage.gaussian_filter1d(noise, 3, axis) for axis in (0, 1)]
    sharp, faint, *blurred = drift.measures_of_pixels(np.stack([noise, noise / 4, *smeared]))[
        "blur"
    ]
    assert sharp == pytest.approx(faint) == pytest.approx(-1, abs=0.1)
    assert min(blurred) > -0.2
