"""Converts the built-in families' layers directly to ONNX Runtime's fused operations.

This takes a moment, whereas a general converter takes many seconds and leaves attention unfused.
The graph refers to its weights by name and does not contain them, so an export needs no second copy
of them. Loading the graph folds batch norm, padding and layer scale into the kernels.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper
from tf_keras import layers

from classifier.data.images.preprocessing import Preprocessing
from classifier.models import heads
from classifier.models.layers import (
    Attention,
    LayerScale,
    LearnedQueryPooling,
    Positions,
    RmsNorm,
    TokenPooling,
    Tokens,
)
from classifier.models.network import Network
from classifier.models.records import POOLED, SMALLEST_PROBABILITY, OnnxGraph

_CONTRIB_DOMAIN = "com.microsoft"
_CONTRIB_OPS = ("Gelu", "FastGelu", "MultiHeadAttention", "DynamicQuantizeMatMul", "QuickGelu")
_ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "linear": ("Identity", {}),
    "relu": ("Relu", {}),
    "tanh": ("Tanh", {}),
    "sigmoid": ("Sigmoid", {}),
    "gelu": ("Gelu", {}),
    "gelu_tanh": ("FastGelu", {}),
    "swish": ("QuickGelu", {"alpha": 1.0}),
    "hard_swish": ("HardSwish", {}),
    "hard_gate": ("HardSigmoid", {"alpha": 1 / 6}),
}
_SUPPORTED_SETTINGS = {
    "data_format": "channels_last",
    "dilation_rate": (1, 1),
    "groups": 1,
    "depth_multiplier": 1,
    "max_value": None,
    "negative_slope": 0,
    "center": True,
    "scale": True,
}
# Without VNNI instructions, the sum of two products with larger weights overflows 16 bits.
_MAX_INT8_WEIGHT = 64


class _Value(NamedTuple):
    """Names a tensor in the graph."""

    name: str
    is_channels_first: bool = False  # [N, C, H, W], which ONNX's convolutions need


def can_convert(network: Network) -> bool:
    """Tells whether every layer is supported, and was first called as part of this network."""
    model = network.model
    if not (network.is_built_in and all(map(_is_supported, model.layers))):
        return False
    return model.layers[1].get_input_at(0) is model.input


def convert(network: Network, preprocessing: Preprocessing, in_int8: bool = False) -> OnnxGraph:
    """Returns a graph that normalises resized images, and gives their `features` and `logits`.

    The graph also gives whatever else the network's heads read.

    `in_int8` quantizes the dense layers after the first block. Their input range is taken from the
    whole batch, so run such a graph on one image at a time.
    """
    model = network.model
    writer = _Writer(network, in_int8)
    outputs = {POOLED: network.features, "logits": model.output, **network.head_inputs}
    pixels = writer.node("Cast", writer.channels_first(_Value("images")), to=onnx.TensorProto.FLOAT)
    for operation, per_channel in (("Sub", preprocessing.mean), ("Div", preprocessing.std)):
        operand = (255 * np.reshape(per_channel, (-1, 1, 1))).astype("f4")
        pixels = writer.node(operation, pixels, operand)
    values = {id(model.input): _Value(pixels, True)}
    for layer in model.layers[1:]:
        keras_input = layer.get_input_at(0)
        keras_inputs = keras_input if isinstance(keras_input, list) else [keras_input]
        inputs = [values[id(x)] for x in keras_inputs]
        values[id(layer.get_output_at(0))] = _CONVERTERS[type(layer)](writer, layer, *inputs)
    for name, tensor in outputs.items():
        writer.nodes.append(helper.make_node("Identity", [values[id(tensor)].name], [name]))
    image_type = helper.np_dtype_to_tensor_dtype(preprocessing.dtype)
    graph = helper.make_graph(
        writer.nodes,
        model.name,
        [helper.make_tensor_value_info("images", image_type, ["batch", *model.input.shape[1:]])],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in outputs],
        writer.tensors,
    )
    versions = [helper.make_opsetid("", 18), helper.make_opsetid(_CONTRIB_DOMAIN, 1)]
    proto = helper.make_model(graph, opset_imports=versions, ir_version=8)
    return OnnxGraph(proto.SerializeToString(), writer.weights)


def _is_supported(layer: layers.Layer) -> bool:
    activation = getattr(getattr(layer, "activation", None), "__name__", "linear")
    has_supported_settings = all(
        getattr(layer, key, value) == value for key, value in _SUPPORTED_SETTINGS.items()
    )
    return (
        type(layer) in (*_CONVERTERS, layers.InputLayer)
        and activation in _ACTIVATIONS
        and has_supported_settings
    )


class _Writer:
    """Collects the ONNX graph's nodes and weights, with a method for each kind of Keras layer."""

    def __init__(self, network: Network, in_int8: bool) -> None:
        self.in_int8 = in_int8
        self.weights: dict[str, np.ndarray] = {}
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: list[onnx.TensorProto] = []
        self._names = {id(weight): name for name, weight in network.weights.items()}
        self._layer_scale_after = {
            id(layer.get_input_at(0)): layer
            for layer in network.model.layers
            if isinstance(layer, LayerScale)
        }
        # On a plain background, the first block's tokens differ by less than one int8 step.
        self._float_weights = {name for block in network.blocks[:2] for name in block}

    def node(self, op_type: str, *inputs: Any, count: int = 1, **attributes: Any) -> Any:
        """Adds a node, and returns its output's name, or a list of names if `count` is above 1.

        Each input is a tensor's name, a Keras variable or a constant.
        """
        names = list(map(self._name_of, inputs))
        outputs = [f"{len(self.nodes)}:{index}" for index in range(count)]
        domain = _CONTRIB_DOMAIN if op_type in _CONTRIB_OPS else ""
        self.nodes.append(helper.make_node(op_type, names, outputs, domain=domain, **attributes))
        return outputs if count > 1 else outputs[0]

    def _name_of(self, value: Any) -> str:
        """Returns the name of a node's input, and adds a new weight or constant to the graph."""
        if isinstance(value, str):
            return value
        name = self._names.get(id(value))
        if name is None:
            is_computed_weight = self.in_int8 and np.size(value) > 8
            if not is_computed_weight:
                name = f"constant:{len(self.tensors)}"
                self.tensors.append(numpy_helper.from_array(np.asarray(value), name))
                return name
            name = f"weight:{len(self.tensors)}"
        if name not in self.weights:
            self.weights[name] = array = np.ascontiguousarray(value)
            data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=data_type)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="given")
            self.tensors.append(tensor)
        return name

    def channels_first(self, x: _Value) -> str:
        return x.name if x.is_channels_first else self.node("Transpose", x.name, perm=[0, 3, 1, 2])

    def channels_last(self, x: _Value) -> str:
        return self.node("Transpose", x.name, perm=[0, 2, 3, 1]) if x.is_channels_first else x.name

    def activation(self, layer: Any, x: _Value) -> _Value:
        op_type, attributes = _ACTIVATIONS[layer.activation.__name__]
        return x._replace(name=self.node(op_type, x.name, **attributes))

    def convolution(self, layer: Any, x: _Value) -> _Value:
        is_depthwise = isinstance(layer, layers.DepthwiseConv2D)
        kernel = layer.weights[0]
        y = self.node(
            "Conv",
            self.channels_first(x),
            self.node("Transpose", kernel, perm=[2, 3, 0, 1] if is_depthwise else [3, 2, 0, 1]),
            *layer.weights[1:],
            group=kernel.shape[2] if is_depthwise else 1,
            **_window_attributes(layer, layer.kernel_size),
        )
        return self.activation(layer, _Value(y, True))

    def pooling(self, layer: Any, x: _Value) -> _Value:
        op_type = "MaxPool" if isinstance(layer, layers.MaxPooling2D) else "AveragePool"
        return _Value(
            self.node(
                op_type, self.channels_first(x), **_window_attributes(layer, layer.pool_size)
            ),
            True,
        )

    def global_pooling(self, layer: Any, x: _Value) -> _Value:
        y = self.node("GlobalAveragePool", self.channels_first(x))
        return _Value(y, True) if layer.keepdims else _Value(self.node("Flatten", y))

    def padding(self, layer: Any, x: _Value) -> _Value:
        (top, bottom), (left, right) = layer.padding
        pads = [0, 0, top, left, 0, 0, bottom, right]
        return _Value(self.node("Pad", self.channels_first(x), pads), True)

    def batch_norm(self, layer: Any, x: _Value) -> _Value:
        weights = (layer.gamma, layer.beta, layer.moving_mean, layer.moving_variance)
        x = _Value(self.channels_first(x), True) if len(layer.get_input_at(0).shape) == 4 else x
        y = self.node("BatchNormalization", x.name, *weights, epsilon=layer.epsilon)
        return x._replace(name=y)

    def shared_norm(self, layer: Any, x: _Value) -> _Value:
        return self.layer_norm(layer.get_norm(), x)

    def layer_norm(self, layer: Any, x: _Value) -> _Value:
        inputs = (self.channels_last(x), layer.gamma, layer.beta)
        return _Value(self.node("LayerNormalization", *inputs, epsilon=layer.epsilon))

    def dense(self, layer: Any, x: _Value) -> _Value:
        kernel = layer.kernel
        bias = layer.bias if layer.use_bias else np.zeros(layer.units, np.float32)
        scale = self._layer_scale_after.get(id(layer.get_output_at(0)))
        if self.in_int8 and self._names[id(kernel)] not in self._float_weights:
            factors = scale.gamma.numpy() if scale else np.float32(1)
            y = self._int8_product(self.channels_last(x), kernel.numpy() * factors)
            return self.activation(layer, _Value(self.node("Add", y, np.asarray(bias) * factors)))
        if scale:
            kernel, bias = (self.node("Mul", weight, scale.gamma) for weight in (kernel, bias))
        y = self.node("Add", self.node("MatMul", self.channels_last(x), kernel), bias)
        return self.activation(layer, _Value(y))

    def _int8_product(self, tokens: str, kernel: np.ndarray) -> str:
        """Multiplies in int8, with a scale for each token and for each output.

        ONNX Runtime quantizes its whole input with one range. A few of DINOv2's tokens are hundreds
        of times larger than the rest, so with a shared scale the others would all round to zero.
        """
        kernel_scales = np.maximum(np.abs(kernel).max(0), 1e-30) / _MAX_INT8_WEIGHT
        int8_kernel = np.rint(kernel / kernel_scales).astype(np.int8)
        token_scales = self.node("ReduceMax", self.node("Abs", tokens), [-1])
        token_scales = self.node("Max", token_scales, np.float32(1e-12))
        scaled_tokens = self.node("Div", tokens, token_scales)
        product = self.node("DynamicQuantizeMatMul", scaled_tokens, int8_kernel, kernel_scales)
        return self.node("Mul", product, token_scales)

    def merge(self, layer: Any, first: _Value, second: _Value) -> _Value:
        names = map(
            self.channels_first if second.is_channels_first else self.channels_last, (first, second)
        )
        op_type = "Add" if isinstance(layer, layers.Add) else "Mul"
        return second._replace(name=self.node(op_type, *names))

    def tokens(self, layer: Any, x: _Value) -> _Value:
        width = layer.class_token.shape[0]
        patches = self.node("Add", self.channels_last(x), layer.position)
        rows = self.node("Reshape", patches, [0, -1, width])
        shape = self.node("Concat", self.node("Shape", rows, end=1), [1, width], axis=0)
        return _Value(
            self.node("Concat", self.node("Expand", layer.class_token, shape), rows, axis=1)
        )

    def positions(self, layer: Any, x: _Value) -> _Value:
        return _Value(self.node("Add", self.channels_last(x), layer.position))

    def attention(self, layer: Any, x: _Value) -> _Value:
        is_map = len(layer.get_input_at(0).shape) == 4
        tokens = self.patch_tokens(layer, x) if is_map else x
        query_key_value = self.node("Split", tokens.name, count=3, axis=2, num_outputs=3)
        y = self.node("MultiHeadAttention", *query_key_value, num_heads=layer.heads)
        if is_map:
            y = self.node("Reshape", y, [0, *layer.get_output_at(0).shape[1:]])
        return _Value(y)

    def learned_query_pooling(self, layer: Any, x: _Value) -> _Value:
        tokens = self.patch_tokens(layer, x).name
        key, value = self.node("Split", tokens, count=2, axis=2, num_outputs=2)
        shape = self.node("Concat", self.node("Shape", key, end=1), [1, 1], axis=0)
        query = self.node("Expand", layer.query, shape)
        y = self.node("MultiHeadAttention", query, key, value, num_heads=layer.heads)
        return _Value(self.node("Flatten", y))

    def rms_norm(self, layer: Any, x: _Value) -> _Value:
        mean_square = self.node("ReduceMean", self.node("Mul", x.name, x.name), [-1])
        root = self.node("Sqrt", self.node("Add", mean_square, np.float32(layer.epsilon)))
        return _Value(self.node("Div", x.name, root))

    def token_pooling(self, layer: Any, x: _Value) -> _Value:
        token = self.node("Gather", x.name, 0, axis=1)
        if not layer.with_mean:
            return _Value(token)
        patches = self.node("Slice", x.name, [1], [2**31], [1])
        mean = self.node("ReduceMean", patches, [1], keepdims=0)
        return _Value(self.node("Concat", token, mean, axis=1))

    def concatenate(self, layer: Any, *inputs: _Value) -> _Value:
        return _Value(self.node("Concat", *map(self.channels_last, inputs), axis=layer.axis))

    def patch_tokens(self, layer: Any, x: _Value) -> _Value:
        shape = layer.get_input_at(0).shape
        if len(shape) == 3:
            return _Value(self.node("Slice", x.name, [1], [2**31], [1]))
        return _Value(self.node("Reshape", self.channels_last(x), [0, -1, shape[-1]]))

    def token_statistics(self, layer: Any, x: _Value) -> _Value:
        patches = self.patch_tokens(layer, x).name
        mean = self.node("ReduceMean", patches, [1])
        centred = self.node("Sub", patches, mean)
        variance = self.node("ReduceMean", self.node("Mul", centred, centred), [1], keepdims=0)
        statistics = [
            self.node("Flatten", mean),
            self.node("ReduceMax", patches, [1], keepdims=0),
            self.node("Sqrt", self.node("Add", variance, np.float32(heads.VARIANCE_EPSILON))),
        ]
        if len(layer.get_input_at(0).shape) == 3:
            statistics.insert(0, self.node("Gather", x.name, 0, axis=1))
        return _Value(self.node("Concat", *statistics, axis=1))

    def standardise(self, layer: Any, x: _Value) -> _Value:
        return _Value(self.node("Mul", self.node("Sub", x.name, layer.mean), layer.factor))

    def attentive_pooling(self, layer: Any, x: _Value) -> _Value:
        scores = self.node("Transpose", self.node("MatMul", x.name, layer.queries), perm=[0, 2, 1])
        means = self.node("MatMul", self.node("Softmax", scores), x.name)
        return _Value(self.node("Flatten", means))

    def mean_of_heads(self, layer: Any, _features: _Value, *inputs: _Value) -> _Value:
        logits = [x.name for x in inputs]
        if len(logits) == 1 or layer.link == "identity":
            return _Value(self.node("Mean", *logits))

        def log_mean(op_type: str, values: list[str]) -> str:
            mean = self.node("Mean", *(self.node(op_type, x) for x in values))
            return self.node("Log", self.node("Add", mean, np.float32(SMALLEST_PROBABILITY)))

        if layer.link == "softmax":
            return _Value(log_mean("Softmax", logits))
        # ONNX Runtime's sigmoid is not accurate near 0, so it is written as a softmax of (x, 0).
        columns = [self.node("Unsqueeze", x, [2]) for x in logits]
        pairs = [self.node("Pad", x, [0, 0, 0, 0, 0, 1]) for x in columns]
        both = log_mean("Softmax", pairs)
        return _Value(self.node("Sub", *(self.node("Gather", both, i, axis=2) for i in (0, 1))))


def _window_attributes(layer: Any, size: Sequence[int]) -> dict[str, Any]:
    """Returns the ONNX window size, strides and padding of a convolution or pooling layer.

    Where `same` padding is uneven, TensorFlow puts the extra pixel after the image.
    """
    axes = zip(layer.get_input_at(0).shape[1:3], size, layer.strides, strict=True)
    total_padding = [max(window - (side % stride or stride), 0) for side, window, stride in axes]
    pads = [n // 2 for n in total_padding] + [n - n // 2 for n in total_padding]
    return {
        "kernel_shape": size,
        "strides": layer.strides,
        "pads": pads if layer.padding == "same" else [0] * 4,
    }


_CONVERTERS: dict[type, Callable[..., _Value]] = {
    layers.Activation: _Writer.activation,
    layers.Add: _Writer.merge,
    layers.AveragePooling2D: _Writer.pooling,
    layers.BatchNormalization: _Writer.batch_norm,
    layers.Concatenate: _Writer.concatenate,
    layers.Conv2D: _Writer.convolution,
    layers.Dense: _Writer.dense,
    layers.DepthwiseConv2D: _Writer.convolution,
    layers.Dropout: lambda _, layer, x: x,
    layers.Flatten: lambda writer, _, x: _Value(writer.node("Flatten", writer.channels_last(x))),
    layers.GlobalAveragePooling2D: _Writer.global_pooling,
    layers.LayerNormalization: _Writer.layer_norm,
    layers.MaxPooling2D: _Writer.pooling,
    layers.Multiply: _Writer.merge,
    layers.ReLU: lambda writer, _, x: x._replace(name=writer.node("Relu", x.name)),
    layers.ZeroPadding2D: _Writer.padding,
    Attention: _Writer.attention,
    LayerScale: lambda _, layer, x: x,  # `dense` folds it into the preceding dense layer.
    LearnedQueryPooling: _Writer.learned_query_pooling,
    Positions: _Writer.positions,
    RmsNorm: _Writer.rms_norm,
    TokenPooling: _Writer.token_pooling,
    Tokens: _Writer.tokens,
    heads.AttentivePooling: _Writer.attentive_pooling,
    heads.MeanOfHeads: _Writer.mean_of_heads,
    heads.PatchTokens: _Writer.patch_tokens,
    heads.SharedNorm: _Writer.shared_norm,
    heads.Standardise: _Writer.standardise,
    heads.TokenStatistics: _Writer.token_statistics,
}
