"""Writes the built-in families' layers as ONNX Runtime's own fused operations.

That takes a moment, where a converter takes many seconds and leaves attention in pieces. The graph
names its weights and holds none, so an export needs no second copy. Loading it folds batch norm,
padding and layer scale into the kernels.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper
from tf_keras import layers

from classifier.data.images.preprocessing import Preprocessing
from classifier.models import layers as ours
from classifier.models.network import Network
from classifier.models.records import OnnxGraph

_CONTRIB = "com.microsoft"
_FUSED = ("Gelu", "MultiHeadAttention", "DynamicQuantizeMatMul", "QuickGelu")
_ACTIVATIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "linear": ("Identity", {}),
    "relu": ("Relu", {}),
    "tanh": ("Tanh", {}),
    "sigmoid": ("Sigmoid", {}),
    "gelu": ("Gelu", {}),
    "swish": ("QuickGelu", {"alpha": 1.0}),
    "hard_swish": ("HardSwish", {}),
    "hard_gate": ("HardSigmoid", {"alpha": 1 / 6}),
}
_USUAL = {
    "data_format": "channels_last",
    "dilation_rate": (1, 1),
    "groups": 1,
    "depth_multiplier": 1,
    "max_value": None,
    "negative_slope": 0,
    "center": True,
    "scale": True,
}
# Without VNNI, the sum of two products overflows 16 bits from here on.
_LARGEST_INT8 = 64


class _Value(NamedTuple):
    """Names a tensor in the graph."""

    name: str
    is_planar: bool = False  # [N, C, H, W], as ONNX's convolutions need it


def can_convert(network: Network) -> bool:
    """Tells whether every layer is known here, and was first called in this network."""
    if not (network.is_built_in and all(map(_is_known, found := network.model.layers))):
        return False
    return found[1].get_input_at(0) is network.model.input


def convert(network: Network, preprocessing: Preprocessing, in_int8: bool = False) -> OnnxGraph:
    """Returns a graph that normalises resized images, and gives their `features` and `logits`.

    `in_int8` quantizes the dense layers after the first block. Their input range is taken from the
    whole batch, so run such a graph on one image at a time.
    """
    model, writer = network.model, _Writer(network, in_int8)
    outputs, ends = ("features", "logits"), (network.features, model.output)
    pixels = writer.node("Cast", writer.planar(_Value("images")), to=onnx.TensorProto.FLOAT)
    for operation, numbers in (("Sub", preprocessing.mean), ("Div", preprocessing.std)):
        pixels = writer.node(
            operation, pixels, (255 * np.reshape(numbers, (-1, 1, 1))).astype("f4")
        )
    values = {id(model.input): _Value(pixels, True)}
    for layer in model.layers[1:]:
        given = layer.get_input_at(0)
        inputs = [values[id(x)] for x in (given if isinstance(given, list) else [given])]
        values[id(layer.get_output_at(0))] = _RULES[type(layer)](writer, layer, *inputs)
    for name, end in zip(outputs, ends, strict=True):
        writer.nodes.append(helper.make_node("Identity", [values[id(end)].name], [name]))
    described, kind = (
        helper.make_tensor_value_info,
        helper.np_dtype_to_tensor_dtype(preprocessing.dtype),
    )
    graph = helper.make_graph(
        writer.nodes,
        model.name,
        [described("images", kind, ["batch", *model.input.shape[1:]])],
        [described(name, onnx.TensorProto.FLOAT, None) for name in outputs],
        writer.tensors,
    )
    versions = [helper.make_opsetid("", 18), helper.make_opsetid(_CONTRIB, 1)]
    proto = helper.make_model(graph, opset_imports=versions, ir_version=8)
    return OnnxGraph(proto.SerializeToString(), writer.weights)


def _is_known(layer: layers.Layer) -> bool:
    activation = getattr(getattr(layer, "activation", None), "__name__", "linear")
    is_plain = all(getattr(layer, key, usual) == usual for key, usual in _USUAL.items())
    return type(layer) in (*_RULES, layers.InputLayer) and activation in _ACTIVATIONS and is_plain


class _Writer:
    """Collects the nodes. It has a method for each kind of layer."""

    def __init__(self, network: Network, in_int8: bool) -> None:
        self.in_int8, self.weights = in_int8, dict[str, np.ndarray]()
        self.nodes, self.tensors = list[onnx.NodeProto](), list[onnx.TensorProto]()
        self._names = {id(weight): name for name, weight in network.weights.items()}
        ends = (x for x in network.model.layers if isinstance(x, ours.LayerScale))
        self._scales = {id(scale.get_input_at(0)): scale for scale in ends}
        # On a plain background, the first block's tokens differ by less than one int8 step.
        self._float_weights = {name for block in network.blocks[:2] for name in block}

    def node(self, kind: str, *inputs: Any, count: int = 1, **attributes: Any) -> Any:
        """An input is a name, a variable or a constant."""
        names = list(map(self._name_of, inputs))
        outputs = [f"{len(self.nodes)}:{index}" for index in range(count)]
        domain = _CONTRIB * (kind in _FUSED)
        self.nodes.append(helper.make_node(kind, names, outputs, domain=domain, **attributes))
        return outputs if count > 1 else outputs[0]

    def _name_of(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        name = self._names.get(id(value))
        if name is None and not (self.in_int8 and np.size(value) > 8):
            name = f"constant:{len(self.tensors)}"
            self.tensors.append(numpy_helper.from_array(np.asarray(value), name))
        elif (name := name or f"weight:{len(self.tensors)}") not in self.weights:
            self.weights[name] = array = np.ascontiguousarray(value)
            kind = helper.np_dtype_to_tensor_dtype(array.dtype)
            tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=kind)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="given")
            self.tensors.append(tensor)
        return name

    def planar(self, x: _Value) -> str:
        return x.name if x.is_planar else self.node("Transpose", x.name, perm=[0, 3, 1, 2])

    def plain(self, x: _Value) -> str:
        return self.node("Transpose", x.name, perm=[0, 2, 3, 1]) if x.is_planar else x.name

    def activation(self, layer: Any, x: _Value) -> _Value:
        kind, attributes = _ACTIVATIONS[layer.activation.__name__]
        return x._replace(name=self.node(kind, x.name, **attributes))

    def convolution(self, layer: Any, x: _Value) -> _Value:
        is_depthwise, kernel = isinstance(layer, layers.DepthwiseConv2D), layer.weights[0]
        y = self.node(
            "Conv",
            self.planar(x),
            self.node("Transpose", kernel, perm=[2, 3, 0, 1] if is_depthwise else [3, 2, 0, 1]),
            *layer.weights[1:],
            group=kernel.shape[2] if is_depthwise else 1,
            **_window(layer, layer.kernel_size),
        )
        return self.activation(layer, _Value(y, True))

    def pooling(self, layer: Any, x: _Value) -> _Value:
        kind = "MaxPool" if isinstance(layer, layers.MaxPooling2D) else "AveragePool"
        return _Value(self.node(kind, self.planar(x), **_window(layer, layer.pool_size)), True)

    def global_pooling(self, layer: Any, x: _Value) -> _Value:
        y = self.node("GlobalAveragePool", self.planar(x))
        return _Value(y, True) if layer.keepdims else _Value(self.node("Flatten", y))

    def padding(self, layer: Any, x: _Value) -> _Value:
        (top, bottom), (left, right) = layer.padding
        pads = [0, 0, top, left, 0, 0, bottom, right]
        return _Value(self.node("Pad", self.planar(x), pads), True)

    def batch_norm(self, layer: Any, x: _Value) -> _Value:
        weights = (layer.gamma, layer.beta, layer.moving_mean, layer.moving_variance)
        x = _Value(self.planar(x), True) if len(layer.get_input_at(0).shape) == 4 else x
        y = self.node("BatchNormalization", x.name, *weights, epsilon=layer.epsilon)
        return x._replace(name=y)

    def layer_norm(self, layer: Any, x: _Value) -> _Value:
        inputs = (self.plain(x), layer.gamma, layer.beta)
        return _Value(self.node("LayerNormalization", *inputs, epsilon=layer.epsilon))

    def dense(self, layer: Any, x: _Value) -> _Value:
        kernel = layer.kernel
        bias = layer.bias if layer.use_bias else np.zeros(layer.units, np.float32)
        scale = self._scales.get(id(layer.get_output_at(0)))
        if self.in_int8 and self._names[id(kernel)] not in self._float_weights:
            factors = scale.gamma.numpy() if scale else np.float32(1)
            y = self._int8_product(self.plain(x), kernel.numpy() * factors)
            return self.activation(layer, _Value(self.node("Add", y, np.asarray(bias) * factors)))
        if scale:
            kernel, bias = (self.node("Mul", each, scale.gamma) for each in (kernel, bias))
        y = self.node("Add", self.node("MatMul", self.plain(x), kernel), bias)
        return self.activation(layer, _Value(y))

    def _int8_product(self, tokens: str, kernel: np.ndarray) -> str:
        """Multiplies in int8, with a scale for each token and for each output.

        ONNX Runtime has one range for its whole input. A few tokens of DINOv2 are hundreds of
        times the rest, so without a scale of their own the others would all round to zero.
        """
        steps = np.maximum(np.abs(kernel).max(0), 1e-30) / _LARGEST_INT8
        largest = self.node("ReduceMax", self.node("Abs", tokens), [-1])
        largest = self.node("Max", largest, np.float32(1e-12))
        scaled, rounded = self.node("Div", tokens, largest), np.rint(kernel / steps).astype(np.int8)
        return self.node("Mul", self.node("DynamicQuantizeMatMul", scaled, rounded, steps), largest)

    def merge(self, layer: Any, first: _Value, second: _Value) -> _Value:
        names = map(self.planar if second.is_planar else self.plain, (first, second))
        kind = "Add" if isinstance(layer, layers.Add) else "Mul"
        return second._replace(name=self.node(kind, *names))

    def tokens(self, layer: Any, x: _Value) -> _Value:
        width = layer.class_token.shape[0]
        patches = self.node("Add", self.plain(x), layer.position)
        rows = self.node("Reshape", patches, [0, -1, width])
        shape = self.node("Concat", self.node("Shape", rows, end=1), [1, width], axis=0)
        return _Value(
            self.node("Concat", self.node("Expand", layer.class_token, shape), rows, axis=1)
        )

    def attention(self, layer: Any, x: _Value) -> _Value:
        three = self.node("Split", x.name, count=3, axis=2, num_outputs=3)
        return _Value(self.node("MultiHeadAttention", *three, num_heads=layer.heads))

    def token_pooling(self, layer: Any, x: _Value) -> _Value:
        token = self.node("Gather", x.name, 0, axis=1)
        if not layer.with_mean:
            return _Value(token)
        patches = self.node("Slice", x.name, [1], [2**31], [1])
        mean = self.node("ReduceMean", patches, [1], keepdims=0)
        return _Value(self.node("Concat", token, mean, axis=1))


def _window(layer: Any, size: Sequence[int]) -> dict[str, Any]:
    """Where `same` padding is uneven, TensorFlow puts the more after the image."""
    sides = zip(layer.get_input_at(0).shape[1:3], size, layer.strides, strict=True)
    missing = [max(k - (side % stride or stride), 0) for side, k, stride in sides]
    pads = [n // 2 for n in missing] + [n - n // 2 for n in missing]
    return {
        "kernel_shape": size,
        "strides": layer.strides,
        "pads": pads if layer.padding == "same" else [0] * 4,
    }


_RULES: dict[type, Callable[..., _Value]] = {
    layers.Activation: _Writer.activation,
    layers.Add: _Writer.merge,
    layers.AveragePooling2D: _Writer.pooling,
    layers.BatchNormalization: _Writer.batch_norm,
    layers.Conv2D: _Writer.convolution,
    layers.Dense: _Writer.dense,
    layers.DepthwiseConv2D: _Writer.convolution,
    layers.Dropout: lambda _, layer, x: x,
    layers.Flatten: lambda writer, _, x: _Value(writer.node("Flatten", writer.plain(x))),
    layers.GlobalAveragePooling2D: _Writer.global_pooling,
    layers.LayerNormalization: _Writer.layer_norm,
    layers.MaxPooling2D: _Writer.pooling,
    layers.Multiply: _Writer.merge,
    layers.ReLU: lambda writer, _, x: x._replace(name=writer.node("Relu", x.name)),
    layers.ZeroPadding2D: _Writer.padding,
    ours.Attention: _Writer.attention,
    ours.LayerScale: lambda _, layer, x: x,  # it follows a linear dense layer, which takes it in
    ours.TokenPooling: _Writer.token_pooling,
    ours.Tokens: _Writer.tokens,
}
