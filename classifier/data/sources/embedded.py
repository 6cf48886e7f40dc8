"""Provides the sources that need no files: scikit-learn's digits, and synthetic images."""

import dataclasses

import numpy as np

from classifier.config.dataset import Source
from classifier.data.examples import Examples, digest
from classifier.data.sources.context import ReadContext
from classifier.errors import UserError


def digits() -> Examples:
    from sklearn.datasets import load_digits  # slow to import

    data = load_digits()
    pixels = np.round(data.images * (255 / 16)).astype(np.uint8)
    return Examples.from_pixels("digits", pixels[..., None], data.target)


def read_synthetic(source: Source, split: str | None, context: ReadContext) -> Examples:
    if context.rules.new_names:
        raise UserError(
            "train_dataset.builder: synthetic has no labels to change. Set num_classes."
        )
    # In regression, the class names become the values of the single target.
    classes = 10 if context.labels == "numbers" else context.train.num_classes or 10
    channels = context.train.num_channels or 3
    examples = synthetic(str(split), source.num_examples or 1024, classes, channels)
    return dataclasses.replace(examples, class_names=tuple(map(str, range(classes))))


def synthetic(split: str, count: int, classes: int, channels: int) -> Examples:
    """Makes 16 x 16 images of a coarse pattern for each class, plus noise.

    The data is learnable, and takes little memory whatever the model's image size.
    """
    # RandomState's stream is frozen across NumPy versions; Generator's is not.
    patterns = np.random.RandomState(0).randint(0, 128, (classes, 4, 4, channels), np.uint8)
    noise = np.random.RandomState(digest(split.encode()) % 2**32)
    labels = np.arange(count) % classes
    pixels = patterns[labels].repeat(4, axis=1).repeat(4, axis=2)
    pixels += noise.randint(0, 128, pixels.shape, np.uint8)
    return Examples.from_pixels("synthetic", pixels, labels)
