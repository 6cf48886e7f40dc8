"""Putting saved weights into a model, or saying where the two first differ."""

from collections.abc import Mapping

import numpy as np
import tensorflow as tf
import tf_keras

from classifier.errors import UserError
from classifier.models.factory import named_weights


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


def load_backbone(network: tf_keras.Model, values: Mapping[str, np.ndarray], source: str) -> None:
    """All but the last layer that has weights, which stays as it is."""
    weights = named_weights(network)
    last_kernel = [name for name, weight in weights.items() if weight.shape.rank > 1][-1]
    head = last_kernel.rpartition("/")[0] + "/"
    backbone = {name: weight for name, weight in weights.items() if not name.startswith(head)}
    _assign(backbone, {name: v for name, v in values.items() if not name.startswith(head)}, source)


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
