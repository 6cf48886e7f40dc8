"""Checks a Keras 3 model, and cuts it where the trainer needs to see inside."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from classifier.errors import UserError
from classifier.models.family import Shape
from classifier.runtime import private


class Part(NamedTuple):
    """Holds Keras 3 layers that are called one after the other."""

    name: str  # what the part's output is
    layers: list[keras.Layer]


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """Returns the layer and those inside it, in the order in which the images reach them."""
    inner = [x for child in private.keras3_children(layer) for x in all_layers(child)]
    return list(dict.fromkeys([layer, *inner]))


def check(model: keras.Model, shape: Shape, classes: int, source: str) -> None:
    """Builds the model, and refuses one that cannot be trained. `source` begins each message."""
    if keras.backend.backend() != "tensorflow":
        raise UserError(
            f"{source} returned a model on Keras's {keras.backend.backend()} backend. Set the "
            "environment variable KERAS_BACKEND to tensorflow."
        )
    try:
        output = model(np.zeros((1, *shape), np.float32), training=False)
    except ValueError as error:
        # Keras puts the cause in bold, between lines about each layer that it was calling.
        bold = re.findall(r"\x1b\[1m([^\x1b]+)\x1b\[0m", str(error))
        reason = " ".join((bold[0] if bold else str(error)).split())[-200:].rstrip(".")
        raise UserError(
            f"{source} cannot take images of shape {shape}: {reason}. Build the model from the "
            "input_shape that the function is given, or set train_dataset.image_size."
        ) from None
    if tuple(getattr(output, "shape", ())) != (1, classes):
        found = [*output.shape[1:]] if hasattr(output, "shape") else None
        actual = f"[batch, {', '.join(map(str, found))}]" if found else type(output).__name__
        raise UserError(f"{source} should return logits [batch, {classes}], not {actual}.")
    values = np.asarray(keras.ops.cast(output, "float32"))
    # This finds a softmax wherever it is, even in a nested model or as a bare operation.
    is_softmax = classes > 1 and values.min() >= 0 and abs(values.sum() - 1) < 0.01
    is_sigmoid = getattr(model.layers[-1], "activation", None) is keras.activations.sigmoid
    if is_softmax or is_sigmoid:
        raise UserError(
            f"{source} ends in a {'softmax' if is_softmax else 'sigmoid'}. Remove it, and return "
            "logits. For a model of keras.applications, pass classifier_activation=None."
        )
    for weight in model.weights:
        if weight.constraint is not None:
            raise UserError(
                f"{source} has a constraint on {weight.path}, which the optimizers do not apply. "
                "Remove it."
            )


@contextlib.contextmanager
def watching(
    layers: Sequence[keras.Layer], observe: Callable[[keras.Layer, Any], None]
) -> Iterator[None]:
    """Calls `observe` with the layer and its input, whenever one of these layers is called."""

    def call(layer: keras.Layer, *arguments: Any, **options: Any) -> Any:
        observe(layer, arguments[0] if arguments else None)
        return type(layer).call(layer, *arguments, **options)

    for layer in layers:
        layer.call = functools.partial(call, layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.call


def split(model: keras.Model, shape: Shape) -> list[Part]:
    """Cuts the model after its last feature map, and before its last dense layer and dropout.

    A model that does not end in a dense layer, or whose layers form no graph, is one part.
    """
    parts = None
    if isinstance(model.layers[-1], keras.layers.Dense):
        if isinstance(model, keras.Sequential):
            parts = _split_sequence(model.layers, shape)
        elif isinstance(model, keras.Function):
            parts = _split_graph(model)
    weights = [id(weight) for part in parts or () for x in part.layers for weight in x.weights]
    # A weight that two parts share would be penalised twice.
    is_exact = sorted(weights) == sorted(map(id, model.weights))
    return parts if parts and is_exact else [Part("logits", [model])]


def _split_sequence(layers: list[keras.Layer], shape: Shape) -> list[Part] | None:
    head = len(layers) - 1
    while head and isinstance(layers[head - 1], keras.layers.Dropout):
        head -= 1
    tensor, map_end = keras.KerasTensor((None, *shape)), 0
    for end, layer in enumerate(layers[:head], 1):
        tensor = layer.compute_output_spec(tensor)
        if _is_feature_map(tensor):
            map_end = end
    parts = [
        Part("feature_map", layers[:map_end]),
        Part("features", layers[map_end:head]),
        Part("logits", layers[head:]),
    ]
    return [part for part in parts if part.layers]


def _split_graph(model: keras.Model) -> list[Part] | None:
    if model.layers[-1].output is not model.outputs[0]:
        return None
    features = model.layers[-1].input
    for layer in reversed(model.layers):
        if isinstance(layer, keras.layers.Dropout) and layer.output is features:
            features = layer.input
    # A nested model's own `output` is inside it, so the maps are taken from the layers' inputs.
    inputs = [x for layer in model.layers[1:] for x in keras.tree.flatten(layer.input)]
    cuts = {"features": features, "logits": model.outputs[0]}
    last_maps = [x for x in inputs if _is_feature_map(x) and x is not model.inputs[0]][-1:]
    for ends in (*({"feature_map": x} | cuts for x in last_maps), cuts):
        starts = [model.inputs[0], *ends.values()]
        try:
            return [
                Part(name, [keras.Model(start, end)])
                for start, (name, end) in zip(starts, ends.items(), strict=False)
            ]
        except ValueError:  # A path through the model goes around one of the cuts.
            continue
    return None


def _is_feature_map(tensor: Any) -> bool:
    shape = getattr(tensor, "shape", ())
    return len(shape) == 4 and tuple(shape[1:3]) != (1, 1)
