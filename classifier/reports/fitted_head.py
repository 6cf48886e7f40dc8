"""Describes a run whose whole training is the fitting of a head.

Such a run is stored with train steps at a learning rate of 0. Those steps change nothing, so the
console and the pages describe the fit and leave out the optimizer, the epochs and the steps.
"""

from classifier.config.model import describe_heads
from classifier.runs.spec import RunSpec

_UNUSED_SECTIONS = ("model.optimizer.", "model.learning_rate.")
_UNUSED_KEYS = ("train.epochs", "train.steps")


def describe_fit(spec: RunSpec | None) -> str:
    """Returns a sentence that says how the model was made, with the image count if it is known."""
    count = spec.examples.get("train") if spec else None  # earlier releases stored no counts
    images = f"{count:,} images" if count else "the training images"
    heads = describe_heads(spec.config.model.head if spec else ["linear"]).capitalize()
    return f"{heads} was fitted to the frozen backbone's features of {images}."


def is_unused_key(key: str) -> bool:
    """Tells whether a config key only describes the train steps, which do not affect the head."""
    return key.startswith(_UNUSED_SECTIONS) or key in _UNUSED_KEYS
