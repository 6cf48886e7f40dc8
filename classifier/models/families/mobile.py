"""Networks of inverted residuals, with timm's names and rounding.

They are MobileNetV3 (Howard et al. 2019) and EfficientNet (Tan and Le 2019).
"""

import math
from typing import Any, Literal, NamedTuple

from classifier.config import values as v
from classifier.config.section import Section, option
from classifier.models.family import MOMENTUM_DOC, Family, Graph, Shape
from classifier.models.hub import Repository
from classifier.models.published import Published, renamed, timm_arguments, timm_keys


class _Stage(NamedTuple):
    """Describes blocks with the same output. The first has the stride, and the last repeats."""

    expansions: tuple[float, ...]
    width: int
    kernel: int
    stride: int
    is_gated: bool = True  # by squeeze and excitation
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
_WIDER = (1.0, 1.0, 1.1, 1.2, 1.4, 1.6, 1.8, 2.0, 2.2)
_DEEPER = (1.0, 1.1, 1.2, 1.4, 1.8, 2.2, 2.6, 3.1, 3.6)
# timm's architectures: our name, the width and the depth.
_SIZES = {
    **{f"efficientnet_b{n}": ("timm_efficientnet", _WIDER[n], _DEEPER[n]) for n in range(9)},
    "efficientnet_l2": ("timm_efficientnet", 4.3, 5.3),
    **{
        f"{name}_{width:03d}": (name, width / 100, 1.0)
        for name in ("mobilenetv3_large", "mobilenetv3_small")
        for width in (100, 75, 50)
    },
}


class Options(Section):
    """Holds the `model_params` of MobileNetV3 and of timm's EfficientNet."""

    width: v.Positive = option(1.0, "Multiplies the channels.")
    depth: v.Positive = option(1.0, "Multiplies the blocks of each stage.")
    padding: Literal["torch", "same"] = option(
        "torch", "How strided layers pad: evenly as PyTorch does, or as TensorFlow does."
    )
    bn_epsilon: v.Positive = option(1e-5, "Added to batch norm's variance.")
    bn_momentum: v.Fraction = option(0.9, MOMENTUM_DOC)
    dropout: v.Fraction = option(0.0, "Dropout before the last layer.")


def _rounded(channels: float) -> int:
    """To a multiple of 8, but never down by a tenth."""
    nearest = max(int(channels + 4) // 8 * 8, 8)
    return nearest + 8 * (nearest < 0.9 * channels)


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
        x: Any, width: int | None, name: str, size: int = 1, stride: int = 1, **more: Any
    ) -> Any:
        """Depthwise if it has no width."""
        if is_even := stride > 1 and options.padding == "torch":
            x = layers.ZeroPadding2D(size // 2, name=f"{name}.pad")(x)
        more = {"use_bias": False, "padding": "valid" if is_even else "same", "name": name} | more
        if width is None:
            small = tf_keras.initializers.RandomNormal(stddev=math.sqrt(2) / size)
            return layers.DepthwiseConv2D(size, stride, depthwise_initializer=small, **more)(x)
        he = tf_keras.initializers.VarianceScaling(2.0, "fan_out", "untruncated_normal")
        return layers.Conv2D(width, size, stride, kernel_initializer=he, **more)(x)

    def norm(x: Any, name: str, activation: Any = None) -> Any:
        x = layers.BatchNormalization(-1, options.bn_momentum, options.bn_epsilon, name=name)(x)
        return layers.Activation(activation, name=f"{name}.act")(x) if activation else x

    def gated(x: Any, width: int, name: str) -> Any:
        inner, last = ("relu", hard_gate) if is_v3 else ("swish", "sigmoid")
        y = layers.GlobalAveragePooling2D(keepdims=True, name=f"{name}.pool")(x)
        y = conv(y, width, f"{name}.conv_reduce", use_bias=True, activation=inner)
        y = conv(y, x.shape[-1], f"{name}.conv_expand", use_bias=True, activation=last)
        return layers.Multiply(name=name)([x, y])

    def block(x: Any, stage: _Stage, expansion: float, stride: int, name: str) -> Any:
        activation, y = "relu" if stage.has_relu else usual, x
        norms = iter(f"{name}.bn{number}" for number in (1, 2, 3))
        if expansion > 1:
            y = conv(y, _rounded(x.shape[-1] * expansion), f"{name}.conv_pw")
            y = norm(y, next(norms), activation)
        y = norm(conv(y, None, f"{name}.conv_dw", stage.kernel, stride), next(norms), activation)
        if stage.is_gated:
            inner = _rounded(y.shape[-1] / 4) if is_v3 else round(y.shape[-1] / 4 / expansion)
            y = gated(y, inner, f"{name}.se")
        last = f"{name}.conv_pw{'l' * (expansion > 1)}"
        y = norm(conv(y, _rounded(stage.width * options.width), last), next(norms))
        is_residual = stride == 1 and x.shape[-1] == y.shape[-1]
        return layers.Add(name=name)([x, y]) if is_residual else y

    usual, stages = hard_swish if is_v3 else "swish", _STAGES[name]
    stem = 16 if is_v3 and options.width < 0.75 else _rounded((16 if is_v3 else 32) * options.width)
    images = layers.Input(shape, name="images")
    blocks = [x := norm(conv(images, stem, "conv_stem", 3, 2), "bn1", usual)]
    for number, stage in enumerate(stages):
        for index in range(math.ceil(len(stage.expansions) * options.depth)):
            expansion, scope = stage.expansions[: index + 1][-1], f"blocks.{number}.{index}"
            blocks.append(x := block(x, stage, expansion, 1 if index else stage.stride, scope))
    if is_v3:
        scope, width = f"blocks.{len(stages)}.0", _rounded(6 * stages[-1].width * options.width)
        x = norm(conv(x, width, f"{scope}.conv"), f"{scope}.bn1", usual)
        x = layers.GlobalAveragePooling2D(keepdims=True, name="global_pool")(x)
        width = 1280 if name.endswith("large") else 1024
        x = conv(x, width, "conv_head", use_bias=True, activation=usual)
        blocks.append(layers.Flatten(name="flatten")(x))
    else:
        x = norm(conv(x, _rounded(1280 * options.width), "conv_head"), "bn2", usual)
        blocks.append(layers.GlobalAveragePooling2D(name="global_pool")(x))
    x = layers.Dropout(options.dropout, name="dropout")(blocks[-1])
    return Graph(images, blocks, layers.Dense(outputs, name="logits")(x))


def read(repository: Repository, kind: str) -> Published:
    """From timm, whose `tf_` sizes pad and normalise as TensorFlow's do."""
    timm_arguments(repository, (), pool="avg")
    name, width, depth = _SIZES[kind.removeprefix("tf_")]
    params: dict[str, Any] = {"width": width, "depth": depth}
    params |= {"padding": "same", "bn_epsilon": 1e-3} if kind.startswith("tf_") else {}
    weights = renamed(repository.tensors(), {r"^classifier$": "logits"}, r"bn\d")
    return Published(name, params, timm_keys(repository), weights)


FAMILY = Family(
    Options,
    build,
    usual_sides=(32, 224),
    published=(*_SIZES, *(f"tf_{name}" for name in _SIZES)),
    read=read,
    example="timm/mobilenetv3_large_100.ra_in1k",
)
