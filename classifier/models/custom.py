"""A user's own model, from `package.module:function`."""

import inspect
from collections.abc import Mapping
from typing import Any

import tf_keras

from classifier.errors import UserError
from classifier.runtime.imports import import_named


def custom_model(
    path: str, shape: tuple[int, int, int], classes: int, params: Mapping[str, Any]
) -> tf_keras.Model:
    """Calls the function with `input_shape` and `num_classes`, if it takes them, and the params."""
    function = import_named(path, "model.name")
    signature = inspect.signature(function)
    takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
    offered = {"input_shape": shape, "num_classes": classes}
    arguments = {k: v for k, v in offered.items() if takes_any or k in signature.parameters}
    try:
        signature.bind(**arguments | dict(params))
    except TypeError as error:
        raise UserError(
            f"model.model_params: {path} {error}. It is called with input_shape, num_classes and "
            "model_params, all by keyword."
        ) from None
    model = function(**arguments | dict(params))
    if not isinstance(model, tf_keras.Model):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise UserError(f"model.name: {path} returned a {kind}. Build the model with tf_keras.")
    try:
        logits = model(tf_keras.Input(shape), training=False)
    except ValueError as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(
            f"model.name: {path} cannot take images of shape {shape}: {reason}"
        ) from None
    found = getattr(logits, "shape", None)
    if found is None or found[1:].as_list() != [classes]:
        raise UserError(f"model.name: {path} should return logits [batch, {classes}], not {found}.")
    last = model.layers[-1] if model.layers else None
    if isinstance(last, tf_keras.layers.Softmax) or (
        getattr(last, "activation", None) is tf_keras.activations.softmax
    ):
        raise UserError(f"model.name: {path} ends in a softmax. Remove it, and return logits.")
    return model
