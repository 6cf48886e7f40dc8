"""Builds ConvNeXt (Liu et al. 2022), with timm's layer names."""

from typing import Any

from classifier.config import values as v
from classifier.config.section import ConfigError, Section, option
from classifier.errors import UserError
from classifier.models.family import Family, Graph, Shape
from classifier.models.hub import Repository
from classifier.models.published import (
    Published,
    count_layers,
    timm_arguments,
    timm_preprocessing,
    to_keras_weights,
)

_SIZES = ("tiny", "atto", "femto", "pico", "nano", "small", "base", "large", "xlarge", "xxlarge")
_LAYER_RENAMES = {r"(blocks\.\d+)$": r"\1.scale", r"^head\.fc$": "logits"}


class Options(Section):
    """Holds the `model_params` of `convnext`. The defaults are ConvNeXt-T's."""

    depths: v.Counts = option((3, 3, 9, 3), "The number of blocks in each stage.")
    widths: v.Counts = option((96, 192, 384, 768), "The number of channels in each stage.")
    norm_epsilon: v.Positive = option(1e-6, "The epsilon added to layer norm's variance.")
    dropout: v.Fraction = option(0.0, "The dropout rate before the last layer.")

    def check(self) -> None:
        if not self.depths or len(self.depths) != len(self.widths):
            raise ConfigError("widths", "should have one value for each stage in depths.")


def build(name: str, shape: Shape, outputs: int, options: Options) -> Graph:
    from tf_keras import layers

    from classifier.models.layers import LayerScale, truncated_normal

    min_side = 2 ** (len(options.depths) + 1)
    if min(shape[:2]) < min_side:
        raise UserError(
            f"train_dataset.image_size: convnext needs {min_side} pixels or more. Raise it."
        )

    def norm(x: Any, name: str) -> Any:
        return layers.LayerNormalization(epsilon=options.norm_epsilon, name=name)(x)

    def dense(x: Any, units: int, name: str, activation: str | None = None) -> Any:
        return layers.Dense(units, activation, kernel_initializer=truncated_normal(), name=name)(x)

    def downsample(x: Any, width: int, factor: int, name: str) -> Any:
        return layers.Conv2D(
            width, factor, factor, kernel_initializer=truncated_normal(), name=name
        )(x)

    def block(x: Any, name: str) -> Any:
        # On a CPU, a grouped Conv2D would be over thirty times slower.
        y = layers.DepthwiseConv2D(
            7, padding="same", depthwise_initializer=truncated_normal(), name=f"{name}.conv_dw"
        )(x)
        y = dense(norm(y, f"{name}.norm"), 4 * x.shape[-1], f"{name}.mlp.fc1", "gelu")
        y = LayerScale(1e-6, name=f"{name}.scale")(dense(y, x.shape[-1], f"{name}.mlp.fc2"))
        return layers.Add(name=name)([x, y])

    images = layers.Input(shape, name="images")
    x = norm(downsample(images, options.widths[0], 4, "stem.0"), "stem.1")
    blocks = [x]
    for stage, (depth, width) in enumerate(zip(options.depths, options.widths, strict=True)):
        scope = f"stages.{stage}"
        if stage:
            x = downsample(norm(x, f"{scope}.downsample.0"), width, 2, f"{scope}.downsample.1")
        for index in range(depth):
            x = block(x, f"{scope}.blocks.{index}")
            blocks.append(x)
    blocks[-1] = norm(layers.GlobalAveragePooling2D(name="global_pool")(x), "head.norm")
    x = layers.Dropout(options.dropout, name="dropout")(blocks[-1])
    return Graph(images, blocks, dense(x, outputs, "logits"))


def read(repository: Repository, architecture: str) -> Published:
    """Converts a ConvNeXt from timm. The depths and widths are read from the tensors."""
    arguments = timm_arguments(repository, ("depths", "dims", "conv_mlp", "norm_eps"), pool="avg")
    weights = to_keras_weights(
        repository.tensors(), _LAYER_RENAMES, r"norm|stem\.1|downsample\.0|scale"
    )
    for name, value in weights.items():
        if ".mlp." in name:  # The smallest sizes store the MLP as 1x1 convolutions.
            weights[name] = value.reshape(value.shape[-2:])
    stages = [f"stages.{stage}.blocks." for stage in range(count_layers(weights, "stages."))]
    params = {
        "depths": [count_layers(weights, stage) for stage in stages],
        "widths": [len(weights[f"{stage}0.norm/gamma"]) for stage in stages],
        "norm_epsilon": arguments.get("norm_eps")
        or (1e-5 if architecture.endswith("xxlarge") else 1e-6),
    }
    return Published("convnext", params, timm_preprocessing(repository), weights)


FAMILY = Family(
    Options,
    build,
    default_side_range=(32, 224),
    has_int8_activations=False,  # As in a transformer, the activations have outliers.
    is_mostly_dense=True,
    published=tuple(f"convnext_{size}" for size in _SIZES),
    read=read,
    example="timm/convnext_tiny.fb_in22k_ft_in1k",
)
