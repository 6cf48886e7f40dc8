"""Decides whether the training images' features may be computed in int8 or bfloat16.

That is quicker, but the head is then fitted to rounded features and used on float32 ones. So the
two are first compared on a sample of the user's own images.
"""

import logging
from typing import NamedTuple

import numpy as np

from classifier.data.examples import Examples
from classifier.inference.encoder import Encoder
from classifier.inference.engines import quickest_precision
from classifier.inference.neighbours import unit
from classifier.inference.network import LazyNetwork
from classifier.runs.spec import RunSpec

log = logging.getLogger(__name__)
SAMPLE_SIZE = 24
FEWEST_IMAGES = 200  # with fewer, the comparison costs more than the rounding saves


class Agreement(NamedTuple):
    """Says how close some images' rounded features are to their float32 features."""

    mean_cosine: float
    lowest_cosine: float
    # The squared error over the variance between the images. Where all images look alike, as on a
    # production line, a high cosine can still hide an error as large as their differences.
    error_share: float

    @classmethod
    def between(cls, rounded: np.ndarray, exact: np.ndarray) -> "Agreement":
        rounded, exact = (x.reshape(len(x), -1).astype(float) for x in (rounded, exact))
        cosines = (unit(rounded) * unit(exact)).sum(1)
        error_share = np.square(rounded - exact).mean() / max(exact.var(0).mean(), 1e-30)
        return cls(float(cosines.mean()), float(cosines.min()), float(error_share))

    @property
    def is_close(self) -> bool:
        """Tells whether rounding is safe. The limits leave a margin for unsampled images."""
        return self.mean_cosine >= 0.993 and self.lowest_cosine >= 0.985 and self.error_share <= 0.1


def checked_precision(network: LazyNetwork, train: Examples, total: int | None = None) -> str:
    """Returns the quickest precision if its features agree with float32's, and else float32.

    If `train` is only the first of the images to encode, `total` is the number of all of them.
    """
    precision = quickest_precision(network.config)
    if precision == "float32" or (total or len(train)) < FEWEST_IMAGES:
        return "float32"
    agreement = agreement_on(network, precision, sample_of(train))
    verdict = "they are used for the training images" if agreement.is_close else "float32 is used"
    log.info(
        f"On {SAMPLE_SIZE} images, {precision} features have a cosine of "
        f"{agreement.mean_cosine:.3f} to float32's (the lowest is {agreement.lowest_cosine:.3f}), "
        f"and their error is {agreement.error_share:.1%} of the variance between images, so "
        f"{verdict}."
    )
    return precision if agreement.is_close else "float32"


def sample_of(examples: Examples) -> Examples:
    """Picks the images to compare by their content, so that new labels leave the sample alone."""
    distinct = np.unique(examples.facts["digest"], return_index=True)[1]
    return examples.subset(np.sort(distinct[:SAMPLE_SIZE]))


def agreement_on(network: LazyNetwork, precision: str, sample: Examples) -> Agreement:
    rounded, exact = (
        Encoder(network, each).encode(sample, None) for each in (precision, "float32")
    )
    return Agreement.between(rounded, exact)


def recorded_precision(spec: RunSpec) -> str:
    """Returns the precision of a run's training features, as checked at its first start.

    The check holds only while the backbone is frozen, and only for the precision that was tried.
    """
    is_frozen = spec.config.model.finetune.freeze_backbone
    quickest = quickest_precision(spec.config)
    return quickest if is_frozen and spec.feature_precision == quickest else "float32"
