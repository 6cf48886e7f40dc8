"""Finds the range of pixel values that a Keras 3 model expects, where the model shows it."""

from typing import Any

import keras
import numpy as np

from classifier.models.family import Shape
from classifier.models.keras3.parts import all_layers, watching
from classifier.models.network import ExpectedPixels


def expected_pixels(model: keras.Model, shape: Shape) -> ExpectedPixels | None:
    """Returns None if nothing before the first trained layer depends on the pixels' scale.

    A rescaling is found by its effect, since it may be a layer, an operation or any other code.
    """
    first, (dark, light) = _inputs_of_first_weighted_layer(model, shape)
    gain, offset = np.abs(light - dark).mean() / 2, np.abs(light + dark).mean() / 2
    # The weights of `keras.applications` divide by 58 to 255, or subtract over 100.
    if 0.002 < gain < 0.05 or offset > 20:
        return ExpectedPixels(0, 255, "rescales its own input")
    layers = all_layers(model)
    for layer in layers[: layers.index(first)] if first else ():
        if value_range := getattr(layer, "value_range", None):  # It clips to that range.
            low, high = value_range
            return ExpectedPixels(low, high, f"has a {type(layer).__name__} layer")
    return None


def _inputs_of_first_weighted_layer(
    model: keras.Model, shape: Shape
) -> tuple[keras.Layer | None, np.ndarray]:
    """Returns that layer, and what it receives for an image of -1 and an image of 1."""
    images = np.stack([-np.ones(shape, np.float32), np.ones(shape, np.float32)])
    seen: list[tuple[keras.Layer, Any]] = []
    weighted = [
        layer
        for layer in all_layers(model)
        if layer.weights
        and len(all_layers(layer)) == 1
        and not isinstance(layer, keras.layers.Normalization)
    ]
    with watching(weighted, lambda layer, inputs: seen.append((layer, inputs))):
        model(images, training=False)
    if not seen or getattr(seen[0][1], "shape", ())[:1] != (2,):
        return None, images
    return seen[0][0], np.asarray(keras.ops.cast(seen[0][1], "float32"))
