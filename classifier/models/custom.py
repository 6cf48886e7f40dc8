"""Wraps a user's own model, named as `package.module:function`, in a `Network`.

The model may be from Keras 3 or from `tf_keras`.
"""

import dataclasses
import inspect
import re
from collections.abc import Mapping
from typing import Any

import keras
import tf_keras

from classifier.config.user_code import import_named
from classifier.errors import UserError
from classifier.models.family import Shape
from classifier.models.keras3 import parts, pixels, wrapping
from classifier.models.network import Network, named_weights
from classifier.runtime import private

# Matches the built-in families' block names, for a user's model that copies them. Group 1 matches
# the layers that never start a block.
_BLOCK_NAME = re.compile(r"layer\d+\.\d+|block\d+(?=\.)|stack_\d+/block_\d+|(bn\d+|tokens)")


def custom_network(path: str, shape: Shape, classes: int, params: Mapping[str, Any]) -> Network:
    """Calls the user's function at `path`, checks the model that it returns, and wraps the model.

    The function gets `params`, and also `input_shape` and `num_classes` if it accepts them.
    """
    function = import_named(path, "model.name")
    signature = inspect.signature(function)
    takes_any_keyword = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    offered = {"input_shape": shape, "num_classes": classes}
    arguments = {
        name: value
        for name, value in offered.items()
        if takes_any_keyword or name in signature.parameters
    }
    try:
        signature.bind(**arguments | dict(params))
    except TypeError as error:
        raise UserError(
            f"model.model_params: does not match the parameters of {path}: {error}. The function "
            "gets them as keyword arguments, with input_shape and num_classes if it accepts those."
        ) from None
    with private.fresh_keras3_state():
        keras.config.set_dtype_policy(tf_keras.mixed_precision.global_policy().name)
        model = function(**arguments | dict(params))
        if isinstance(model, keras.Model):
            return _keras3_network(model, shape, classes, f"model.name: {path}")
    if not isinstance(model, tf_keras.Model):
        type_name = f"{type(model).__module__}.{type(model).__name__}"
        raise UserError(
            f"model.name: {path} returned a {type_name}. Return a Model of keras or tf_keras."
        )
    _check(model, shape, classes, path)
    return _infer_network(model, _find_features(model))


def _keras3_network(model: keras.Model, shape: Shape, classes: int, source: str) -> Network:
    parts.check(model, shape, classes, source)
    expected = pixels.expected_pixels(model, shape)
    network = _infer_network(*wrapping.wrap(model, shape, source))
    return dataclasses.replace(network, expected_pixels=expected)


def _check(model: tf_keras.Model, shape: Shape, classes: int, path: str) -> None:
    try:
        logits = model(tf_keras.Input(shape), training=False)
    except ValueError as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(
            f"model.name: {path} cannot take images of shape {shape}: {reason}"
        ) from None
    logits_shape = getattr(logits, "shape", None)
    if logits_shape is None or logits_shape[1:].as_list() != [classes]:
        raise UserError(
            f"model.name: {path} should return logits [batch, {classes}], not {logits_shape}."
        )
    last_layer = model.layers[-1] if model.layers else None
    if isinstance(last_layer, tf_keras.layers.Softmax) or (
        getattr(last_layer, "activation", None) is tf_keras.activations.softmax
    ):
        raise UserError(f"model.name: {path} ends in a softmax. Remove it, and return logits.")


def _infer_network(model: tf_keras.Model, features: Any) -> Network:
    """Infers the structure that a built-in family would declare, from weight names and shapes.

    This is the only place that guesses. The head is the last layer that has a kernel.
    """
    weights = named_weights(model)
    kernels = [name for name, weight in weights.items() if weight.shape.rank > 1]
    head_layer = (kernels or ["", *weights])[-1].rpartition("/")[0]
    head = [name for name in weights if name.rpartition("/")[0] == head_layer]
    no_decay = {name for name in weights if name not in kernels or "/position" in name}
    position_grids = {"tokens/position"} & set(weights)
    blocks = _infer_blocks(weights)
    return Network(model, blocks, head, no_decay, position_grids, features)


def _infer_blocks(weights: Mapping[str, Any]) -> list[list[str]]:
    """Groups the weights' names into blocks: by a known block name, or else one for each kernel."""
    blocks: list[list[str]] = [[]]
    seen_block_names: set[str] = set()
    for name, weight in weights.items():
        if match := _BLOCK_NAME.match(name):
            starts_block = not match[1] and match[0] not in seen_block_names
            seen_block_names.add(match[0])
        else:
            starts_block = weight.shape.rank > 1
        if starts_block:
            blocks.append([])
        blocks[-1].append(name)
    return blocks


def _find_features(model: tf_keras.Model) -> Any:
    """Returns the Keras tensor that feeds the final dense layer, or the dropout before that layer.

    Returns None if the model does not end in a dense layer, or cannot be split there.
    """
    if not (model.layers and isinstance(model.layers[-1], tf_keras.layers.Dense)):
        return None
    try:
        features = model.layers[-1].input
        for layer in model.layers:
            if isinstance(layer, tf_keras.layers.Dropout) and layer.output is features:
                features = layer.input
        # Building both halves proves that the model can be split at this tensor.
        tf_keras.Model(model.input, features)
        tf_keras.Model(features, model.output)
    except (AttributeError, ValueError):  # The layers do not form a functional graph.
        return None
    return features
