"""Loads saved weights into a model, or reports the first place where the two differ."""

from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf
import tf_keras
from PIL import Image

from classifier.errors import UserError
from classifier.models.network import Network, StandIn
from classifier.runtime import private

# The pretrained weights may have heads that this network has no layers for.
_HEAD_PREFIXES = ("logits/", "multi_block.", "attentive.")


def _first_difference(
    variables: Mapping[str, tf.Variable], values: Mapping[str, np.ndarray]
) -> str | None:
    """Describes the first mismatch between a model's variables and saved values, if any."""
    for name, variable in variables.items():
        if name not in values:
            return f"it has no {name}"
        model_shape = tuple(variable.shape)
        if model_shape != values[name].shape:
            return f"{name} has shape {values[name].shape} there and {model_shape} in this model"
    extra = sorted(set(values) - set(variables))
    return f"it has {extra[0]}, which this model lacks" if extra else None


def load_weights(network: Network, values: Mapping[str, np.ndarray], source: str) -> None:
    """Loads values that must match the network exactly. `source` names them in an error."""
    _assign(network.weights, values, source)


def load_pretrained(
    network: Network, values: Mapping[str, np.ndarray], source: str, *, may_keep_head: bool
) -> bool:
    """Loads pretrained values into the network, and tells whether the head was loaded too.

    Outside the head, the values must match the weights one to one. Position embeddings are resized.
    The head is loaded only if `may_keep_head` is set and its shapes match.
    """
    weights = network.weights
    head = network.head
    values = dict(values)
    for name in set(network.position_grids) & set(values):
        rows, columns, _ = weights[name].shape
        values[name] = resize_positions(values[name], rows, columns, network.antialiases_grids)
    head_fits = all(name in values and weights[name].shape == values[name].shape for name in head)
    skipped = set() if may_keep_head and head_fits else set(head)
    is_head_kept = not skipped
    skipped |= {name for name in values if name.startswith(_HEAD_PREFIXES) and name not in weights}
    _assign(
        {name: weight for name, weight in weights.items() if name not in skipped},
        {name: value for name, value in values.items() if name not in skipped},
        source,
    )
    return is_head_kept


def zero_head(network: Network) -> None:
    """Sets the head's weights to zero, if the head is a plain dense layer.

    Any other kind of layer is left alone, because it may divide by the norm of its weights.
    """
    head_ids = {id(network.weights[name]) for name in network.head}
    for layer in private.all_layers(network.model):
        if type(layer) is tf_keras.layers.Dense or (isinstance(layer, StandIn) and layer.is_dense):
            for weight in layer.weights:
                if id(weight) in head_ids:
                    weight.assign(tf.zeros(weight.shape))


def copy_shared_classes(
    network: Network,
    values: Mapping[str, np.ndarray],
    pretrained_classes: Sequence[str],
    classes: Sequence[str],
) -> int:
    """Copies the pretrained head's weights for each class that the network has too.

    Returns the number of classes copied, which is 0 if the two heads are not compatible.
    """
    head = {name: network.weights[name].numpy() for name in network.head}
    for name, weight in head.items():
        expected_shape = (*weight.shape[:-1], len(pretrained_classes))
        if np.shape(values.get(name, 0)) != expected_shape or weight.shape[-1] != len(classes):
            return 0
    pretrained_index = {name: index for index, name in enumerate(pretrained_classes)}
    targets = [index for index, name in enumerate(classes) if name in pretrained_index]
    sources = [pretrained_index[classes[index]] for index in targets]
    for name, weight in head.items():
        weight[..., targets] = values[name][..., sources]
        network.weights[name].assign(weight)
    return len(targets)


def resize_positions(
    grid: np.ndarray, rows: int, columns: int, antialias: bool = False
) -> np.ndarray:
    """Resizes a grid of position embeddings with PyTorch's bicubic interpolation.

    With `antialias`, PyTorch's kernel is the same as Pillow's. TensorFlow's kernel differs.
    """

    def resize_matrix(old: int, new: int) -> np.ndarray:
        if antialias:
            identity = Image.fromarray(np.eye(old, dtype=np.float32))
            return np.asarray(identity.resize((old, new), Image.Resampling.BICUBIC))
        centres = (np.arange(new)[:, None] + 0.5) * old / new - 0.5
        taps = np.floor(centres).astype(int) + np.arange(-1, 3)
        # This is the cubic convolution kernel at distance `d`, with PyTorch's parameter `a`.
        d = np.abs(centres - taps)
        a = -0.75
        tap_weights = np.where(
            d <= 1, ((a + 2) * d - a - 3) * d**2 + 1, a * (((d - 5) * d + 8) * d - 4)
        )
        return np.einsum("nt,nto->no", tap_weights, np.eye(old)[taps.clip(0, old - 1)])

    by_row = np.tensordot(resize_matrix(grid.shape[0], rows), grid, 1)
    return (resize_matrix(grid.shape[1], columns) @ by_row).astype(np.float32)


def _assign(
    weights: Mapping[str, tf.Variable], values: Mapping[str, np.ndarray], source: str
) -> None:
    if difference := _first_difference(weights, values):
        raise UserError(
            f"{source} does not fit this model: {difference}. Use the model and image size that "
            "it was trained with."
        )
    for name, weight in weights.items():
        weight.assign(values[name])
