"""Builds MobileNetV3 (Howard et al. 2019) and EfficientNet (Tan and Le 2019).

Both are stacks of inverted residual blocks. Layer names and channel rounding follow timm.
"""

import math
from typing import Any, Literal, NamedTuple

from classifier.config import values as v
from classifier.config.section import Section, option
from classifier.models.family import MOMENTUM_DOC, Family, Graph, Shape
from classifier.models.hub import Repository
from classifier.models.published import (
    Published,
    timm_arguments,
    timm_preprocessing,
    to_keras_weights,
)


class _Stage(NamedTuple):
    """Describes a run of blocks that have the same output width.

    Only the first block has the stride. Blocks added by `depth` repeat the last expansion ratio.
    """

    expansions: tuple[float, ...]  # each block's expansion ratio
    width: int
    kernel: int
    stride: int
    has_squeeze_excite: bool = True
    has_relu: bool = False


_STAGES = {
    "mobilenetv3_small": [
        _Stage((1,), 16, 3, 2, True, True),
        _Stage((4.5, 3.67), 24, 3, 2, False, True),
        _Stage((4, 6, 6), 40, 5, 2),
        _Stage((3, 3), 48, 5, 1),
        _Stage((6, 6, 6), 96, 5, 2),
    ],
    "mobilenetv3_large": [
        _Stage((1,), 16, 3, 1, False, True),
        _Stage((4, 3), 24, 3, 2, False, True),
        _Stage((3, 3, 3), 40, 5, 2, True, True),
        _Stage((6, 2.5, 2.3, 2.3), 80, 3, 2, False),
        _Stage((6, 6), 112, 3, 1),
        _Stage((6, 6, 6), 160, 5, 2),
    ],
    "timm_efficientnet": [
        _Stage((1,), 16, 3, 1),
        _Stage((6, 6), 24, 3, 2),
        _Stage((6, 6), 40, 5, 2),
        _Stage((6, 6, 6), 80, 3, 2),
        _Stage((6, 6, 6), 112, 5, 1),
        _Stage((6, 6, 6, 6), 192, 5, 2),
        _Stage((6,), 320, 3, 1),
    ],
}
_WIDTH_MULTIPLIERS = (1.0, 1.0, 1.1, 1.2, 1.4, 1.6, 1.8, 2.0, 2.2)
_DEPTH_MULTIPLIERS = (1.0, 1.1, 1.2, 1.4, 1.8, 2.2, 2.6, 3.1, 3.6)
# Maps each timm architecture to its `model.name`, width multiplier and depth multiplier.
_SIZES = {
    **{
        f"efficientnet_b{n}": ("timm_efficientnet", _WIDTH_MULTIPLIERS[n], _DEPTH_MULTIPLIERS[n])
        for n in range(9)
    },
    "efficientnet_l2": ("timm_efficientnet", 4.3, 5.3),
    **{
        f"{name}_{width:03d}": (name, width / 100, 1.0)
        for name in ("mobilenetv3_large", "mobilenetv3_small")
        for width in (100, 75, 50)
    },
}


class Options(Section):
    """Holds the `model_params` of MobileNetV3 and of timm's EfficientNet."""

    width: v.Positive = option(1.0, "Multiplies the number of channels.")
    depth: v.Positive = option(1.0, "Multiplies the number of blocks in each stage.")
    padding: Literal["torch", "same"] = option(
        "torch",
        "How strided layers pad: evenly like PyTorch (`torch`), or like TensorFlow (`same`).",
    )
    bn_epsilon: v.Positive = option(1e-5, "The epsilon added to batch norm's variance.")
    bn_momentum: v.Fraction = option(0.9, MOMENTUM_DOC)
    dropout: v.Fraction = option(0.0, "The dropout rate before the last layer.")


def _round_channels(channels: float) -> int:
    """Rounds a channel count to a multiple of 8, but never down by more than 10%."""
    nearest = max(int(channels + 4) // 8 * 8, 8)
    return nearest + 8 if nearest < 0.9 * channels else nearest


def build(name: str, shape: Shape, outputs: int, options: Options) -> Graph:
    import tensorflow as tf
    import tf_keras
    from tf_keras import layers

    is_v3 = name != "timm_efficientnet"

    def hard_gate(x: Any) -> Any:
        return tf.nn.relu6(x + 3) * (1 / 6)

    def hard_swish(x: Any) -> Any:
        return x * hard_gate(x)

    def conv(
        x: Any, width: int | None, name: str, size: int = 1, stride: int = 1, **layer_options: Any
    ) -> Any:
        """Applies a convolution, which is depthwise if `width` is None."""
        pads_evenly = stride > 1 and options.padding == "torch"
        if pads_evenly:
            x = layers.ZeroPadding2D(size // 2, name=f"{name}.pad")(x)
        padding = "valid" if pads_evenly else "same"
        layer_options = {"use_bias": False, "padding": padding, "name": name} | layer_options
        if width is None:
            depthwise = tf_keras.initializers.RandomNormal(stddev=math.sqrt(2) / size)
            return layers.DepthwiseConv2D(
                size, stride, depthwise_initializer=depthwise, **layer_options
            )(x)
        initializer = tf_keras.initializers.VarianceScaling(2.0, "fan_out", "untruncated_normal")
        return layers.Conv2D(width, size, stride, kernel_initializer=initializer, **layer_options)(
            x
        )

    def norm(x: Any, name: str, activation: Any = None) -> Any:
        x = layers.BatchNormalization(-1, options.bn_momentum, options.bn_epsilon, name=name)(x)
        return layers.Activation(activation, name=f"{name}.act")(x) if activation else x

    def squeeze_excite(x: Any, width: int, name: str) -> Any:
        activation, gate = ("relu", hard_gate) if is_v3 else ("swish", "sigmoid")
        y = layers.GlobalAveragePooling2D(keepdims=True, name=f"{name}.pool")(x)
        y = conv(y, width, f"{name}.conv_reduce", use_bias=True, activation=activation)
        y = conv(y, x.shape[-1], f"{name}.conv_expand", use_bias=True, activation=gate)
        return layers.Multiply(name=name)([x, y])

    def block(x: Any, stage: _Stage, expansion: float, stride: int, name: str) -> Any:
        activation = "relu" if stage.has_relu else default_activation
        y = x
        norm_names = iter(f"{name}.bn{number}" for number in (1, 2, 3))
        if expansion > 1:
            y = conv(y, _round_channels(x.shape[-1] * expansion), f"{name}.conv_pw")
            y = norm(y, next(norm_names), activation)
        y = norm(
            conv(y, None, f"{name}.conv_dw", stage.kernel, stride), next(norm_names), activation
        )
        if stage.has_squeeze_excite:
            squeezed_width = (
                _round_channels(y.shape[-1] / 4) if is_v3 else round(y.shape[-1] / 4 / expansion)
            )
            y = squeeze_excite(y, squeezed_width, f"{name}.se")
        projection = f"{name}.conv_pwl" if expansion > 1 else f"{name}.conv_pw"
        y = norm(
            conv(y, _round_channels(stage.width * options.width), projection), next(norm_names)
        )
        is_residual = stride == 1 and x.shape[-1] == y.shape[-1]
        return layers.Add(name=name)([x, y]) if is_residual else y

    default_activation = hard_swish if is_v3 else "swish"
    stages = _STAGES[name]
    if is_v3 and options.width < 0.75:
        stem_width = 16
    else:
        stem_width = _round_channels((16 if is_v3 else 32) * options.width)
    images = layers.Input(shape, name="images")
    x = norm(conv(images, stem_width, "conv_stem", 3, 2), "bn1", default_activation)
    blocks = [x]
    for number, stage in enumerate(stages):
        for index in range(math.ceil(len(stage.expansions) * options.depth)):
            expansion = stage.expansions[min(index, len(stage.expansions) - 1)]
            stride = stage.stride if index == 0 else 1
            x = block(x, stage, expansion, stride, f"blocks.{number}.{index}")
            blocks.append(x)
    if is_v3:
        scope = f"blocks.{len(stages)}.0"
        width = _round_channels(6 * stages[-1].width * options.width)
        x = norm(conv(x, width, f"{scope}.conv"), f"{scope}.bn1", default_activation)
        x = layers.GlobalAveragePooling2D(keepdims=True, name="global_pool")(x)
        width = 1280 if name.endswith("large") else 1024
        x = conv(x, width, "conv_head", use_bias=True, activation=default_activation)
        blocks.append(layers.Flatten(name="flatten")(x))
    else:
        x = norm(
            conv(x, _round_channels(1280 * options.width), "conv_head"), "bn2", default_activation
        )
        blocks.append(layers.GlobalAveragePooling2D(name="global_pool")(x))
    x = layers.Dropout(options.dropout, name="dropout")(blocks[-1])
    return Graph(images, blocks, layers.Dense(outputs, name="logits")(x))


def read(repository: Repository, architecture: str) -> Published:
    """Converts a model from timm. The `tf_` variants use TensorFlow's padding and norm epsilon."""
    timm_arguments(repository, (), pool="avg")
    name, width, depth = _SIZES[architecture.removeprefix("tf_")]
    params: dict[str, Any] = {"width": width, "depth": depth}
    if architecture.startswith("tf_"):
        params |= {"padding": "same", "bn_epsilon": 1e-3}
    weights = to_keras_weights(repository.tensors(), {r"^classifier$": "logits"}, r"bn\d")
    return Published(name, params, timm_preprocessing(repository), weights)


FAMILY = Family(
    Options,
    build,
    default_side_range=(32, 224),
    published=(*_SIZES, *(f"tf_{name}" for name in _SIZES)),
    read=read,
    example="timm/mobilenetv3_large_100.ra_in1k",
)
