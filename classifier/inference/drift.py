"""Tells whether many images, taken together, differ from a model's held-out images.

A measure is one number for each image. An export stores a limit on each measure, which only a few
held-out images are over. New images have drifted if a far larger share of them is over a limit.
"""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from classifier.data import holdout, samples
from classifier.data.examples import Examples
from classifier.data.images.preprocessing import Preprocessing
from classifier.tasks.base import Task
from classifier.tasks.records import Decided

Measures = dict[str, np.ndarray]  # by a key of DESCRIPTIONS; a higher value is more unusual

DESCRIPTIONS = {
    "distance": "far from the training images",
    "uncertainty": "hard for the model to classify",
    "blur": "blurred",
    "darkness": "dark",
    "brightness": "bright",
}
MIN_REFERENCE_IMAGES = 40
MAX_REFERENCE_IMAGES = 500
# The share of held-out images that is over a limit. Cameras differ in ways that a model ignores, so
# the limits on pixels are further out.
_UNUSUAL_ANSWERS, _UNUSUAL_PIXELS = 0.05, 0.02
_FALSE_ALARM_RATE = 0.01  # of all the measures together
# Among a million images the smallest shift is significant, so a shift also has to be this large.
_MIN_EXCESS_SHARE = 0.08
_BLUR_PIXELS = 4


class Limit(NamedTuple):
    """Holds the `rank`-th highest value of one measure among the held-out images."""

    value: float
    rank: int
    held_out: int

    @classmethod
    def of(cls, values: np.ndarray, unusual_share: float) -> "Limit":
        rank = round(unusual_share * (len(values) + 1))
        return cls(float(np.sort(values)[-rank]), rank, len(values))

    @property
    def usual_share(self) -> float:
        """Returns the share of new images that is expected to be over the limit, without drift."""
        return self.rank / (self.held_out + 1)

    def chance_of(self, unusual: int, total: int) -> float:
        """Returns the probability that at least so many images are over the limit, without drift.

        The limit is itself a random value, which makes the exact distribution a beta-binomial.
        """
        from scipy import integrate, stats  # slow to import

        share = stats.beta(self.rank, self.held_out + 1 - self.rank)
        quantiles = np.linspace(0, 1, 20_001)  # `betabinom.sf` would sum a term for each image.
        return float(
            integrate.trapezoid(stats.binom.sf(unusual - 1, total, share.ppf(quantiles)), quantiles)
        )


Reference = Mapping[str, Limit]


def measures_of_answers(task: Task, decided: Decided, distances: np.ndarray | None) -> Measures:
    """Returns the measures that come from the model. `distances` are those to its bank, if any."""
    certainty = task.certainty(decided)
    measures = {"distance": distances, "uncertainty": None if certainty is None else -certainty}
    return {name: values for name, values in measures.items() if values is not None}


def measures_of_pixels(images: np.ndarray) -> Measures:
    """Returns the measures of resized images [N, H, W, C]."""
    means, sharpness = np.zeros((2, len(images)))
    for row, image in enumerate(images):  # One image at a time stays in the CPU's cache.
        grey = image[..., image.shape[2] // 2].astype(np.float32)
        means[row], sharpness[row] = grey.mean(), min(_sharpness(grey), _sharpness(grey.T))
    return {"blur": -sharpness, "darkness": -means, "brightness": means}


def _sharpness(grey: np.ndarray) -> float:
    """Compares the change between neighbouring rows with the change over several rows.

    The ratio hardly depends on the contrast, or on how much of the image is plain background.
    """
    changes = (grey[gap:] - grey[:-gap] for gap in (1, _BLUR_PIXELS))
    near, far = (np.einsum("ij,ij->", change, change) for change in changes)
    return float(near / max(far, 1))


def make_reference(
    held_out: Examples, of_answers: Measures, preprocessing: Preprocessing
) -> Reference:
    """Returns each measure's limit, or no limits if there are too few held-out images."""
    if len(held_out) < MIN_REFERENCE_IMAGES:
        return {}
    sample = held_out.subset(holdout.sample_by_content(held_out, MAX_REFERENCE_IMAGES))
    batches = list(map(measures_of_pixels, samples.resized_batches(sample, preprocessing, 16)))
    of_pixels = {name: np.concatenate([each[name] for each in batches]) for name in batches[0]}
    limits = {name: Limit.of(values, _UNUSUAL_ANSWERS) for name, values in of_answers.items()}
    return limits | {name: Limit.of(values, _UNUSUAL_PIXELS) for name, values in of_pixels.items()}


def stored_reference(about: Mapping[str, Any]) -> Reference:
    """Returns the reference in an export's description."""
    return {name: Limit(*fields) for name, fields in about.get("drift", {}).items()}


class DriftMonitor:
    """Counts the images that are over each limit. Its memory does not grow with their number."""

    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self._unusual = dict.fromkeys(reference, 0)
        self._total = 0

    def add(self, measures: Mapping[str, float]) -> None:
        """Takes in one image's measures."""
        self._total += 1
        for name, limit in self.reference.items():
            if name in measures and measures[name] > limit.value:
                self._unusual[name] += 1

    def findings(self) -> Iterator[str]:
        """Yields a phrase for each measure on which the images have drifted."""
        for name, limit in self.reference.items():
            share = self._unusual[name] / max(self._total, 1)
            if share < limit.usual_share + _MIN_EXCESS_SHARE:
                continue
            chance = limit.chance_of(self._unusual[name], self._total)
            if chance < _FALSE_ALARM_RATE / len(self.reference):
                yield (
                    f"{share:.0%} are unusually {DESCRIPTIONS[name]}, against "
                    f"{limit.usual_share:.0%} of the held-out images"
                )
