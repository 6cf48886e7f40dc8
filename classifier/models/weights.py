"""Putting saved weights into a model, or saying where the two first differ."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf
import tf_keras

from classifier.errors import UserError
from classifier.models.factory import named_weights
from classifier.models.parts import head_names
from classifier.runtime import private


def first_difference(
    variables: Mapping[str, tf.Variable], values: Mapping[str, np.ndarray]
) -> str | None:
    for name, variable in variables.items():
        if name not in values:
            return f"it has no {name}"
        if (here := tuple(variable.shape)) != values[name].shape:
            return f"{name} has shape {values[name].shape} there and {here} here"
    extra = sorted(set(values) - set(variables))
    return f"it has {extra[0]}, which this model lacks" if extra else None


def load_weights(network: tf_keras.Model, values: Mapping[str, np.ndarray], source: str) -> None:
    _assign(named_weights(network), values, source)


def load_pretrained(
    network: tf_keras.Model, values: Mapping[str, np.ndarray], source: str, *, may_keep_head: bool
) -> bool:
    """Every weight and every value is accounted for, but for the head's. True if that is kept."""
    weights, head = named_weights(network), head_names(network)
    values = dict(values)
    if (name := "tokens/position") in values and name in weights:
        values[name] = resize_positions(values[name], *weights[name].shape[:2])
    fits = all(name in values and weights[name].shape == values[name].shape for name in head)
    dropped = () if may_keep_head and fits else head
    _assign(
        {name: weight for name, weight in weights.items() if name not in dropped},
        {name: value for name, value in values.items() if name not in dropped},
        source,
    )
    return not dropped


def zero_head(network: tf_keras.Model) -> None:
    """Only a plain dense one: another kind of layer may divide by its weights' norm."""
    dense = [each for each in private.all_layers(network) if type(each) is tf_keras.layers.Dense]
    plain, weights = {id(w) for layer in dense for w in layer.weights}, named_weights(network)
    for name in head_names(network):
        if id(weights[name]) in plain:
            weights[name].assign(tf.zeros(weights[name].shape))


def resize_positions(grid: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """With PyTorch's bicubic kernel, which the published models use. TensorFlow's is another."""

    def matrix(old: int, new: int) -> np.ndarray:
        centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
        taps = np.floor(centres).astype(int) + np.arange(-1, 3)
        d, a = np.abs(centres - taps), -0.75
        shares = np.where(d <= 1, ((a + 2) * d - a - 3) * d**2 + 1, a * (((d - 5) * d + 8) * d - 4))
        return np.einsum("nt,nto->no", shares, np.eye(old)[taps.clip(0, old - 1)])

    by_row = np.tensordot(matrix(grid.shape[0], rows), grid, 1)
    return (matrix(grid.shape[1], columns) @ by_row).astype(np.float32)


def _assign(
    weights: Mapping[str, tf.Variable], values: Mapping[str, np.ndarray], source: str
) -> None:
    if difference := first_difference(weights, values):
        raise UserError(
            f"{source} does not fit this model: {difference}. Use the model and image size that "
            "it was trained with."
        )
    for name, weight in weights.items():
        weight.assign(values[name])
