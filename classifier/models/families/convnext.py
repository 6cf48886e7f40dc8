"""ConvNeXt (Liu et al. 2022). Layers have timm's names."""

from typing import Any

from classifier.config import values as v
from classifier.config.section import ConfigError, Section, option
from classifier.errors import UserError
from classifier.models.family import Family, Graph, Shape
from classifier.models.hub import Repository
from classifier.models.published import Published, count_of, renamed, timm_arguments, timm_keys

_SIZES = ("tiny", "atto", "femto", "pico", "nano", "small", "base", "large", "xlarge", "xxlarge")
_LAYERS = {r"(blocks\.\d+)$": r"\1.scale", r"^head\.fc$": "logits"}


class Options(Section):
    """Holds the `model_params` of `convnext`. The defaults are ConvNeXt-T's."""

    depths: v.Counts = option((3, 3, 9, 3), "The blocks of each stage.")
    widths: v.Counts = option((96, 192, 384, 768), "The channels of each stage.")
    norm_epsilon: v.Positive = option(1e-6, "Of layer norm.")
    dropout: v.Fraction = option(0.0, "Dropout before the last layer.")

    def check(self) -> None:
        if not self.depths or len(self.depths) != len(self.widths):
            raise ConfigError("widths", "should have a value for each stage. See depths.")


def build(name: str, shape: Shape, outputs: int, options: Options) -> Graph:
    from tf_keras import layers

    from classifier.models.layers import LayerScale, small_values

    if min(shape[:2]) < (least := 2 ** (len(options.depths) + 1)):
        raise UserError(f"train_dataset.image_size: convnext needs {least} pixels. Raise it.")

    def norm(x: Any, name: str) -> Any:
        return layers.LayerNormalization(epsilon=options.norm_epsilon, name=name)(x)

    def dense(x: Any, units: int, name: str, activation: str | None = None) -> Any:
        return layers.Dense(units, activation, kernel_initializer=small_values(), name=name)(x)

    def shrink(x: Any, width: int, by: int, name: str) -> Any:
        return layers.Conv2D(width, by, by, kernel_initializer=small_values(), name=name)(x)

    def block(x: Any, name: str) -> Any:
        # On a CPU, a grouped Conv2D would be over thirty times slower.
        y = layers.DepthwiseConv2D(
            7, padding="same", depthwise_initializer=small_values(), name=f"{name}.conv_dw"
        )(x)
        y = dense(norm(y, f"{name}.norm"), 4 * x.shape[-1], f"{name}.mlp.fc1", "gelu")
        y = LayerScale(1e-6, name=f"{name}.scale")(dense(y, x.shape[-1], f"{name}.mlp.fc2"))
        return layers.Add(name=name)([x, y])

    images = layers.Input(shape, name="images")
    blocks = [x := norm(shrink(images, options.widths[0], 4, "stem.0"), "stem.1")]
    for stage, (depth, width) in enumerate(zip(options.depths, options.widths, strict=True)):
        scope = f"stages.{stage}"
        if stage:
            x = shrink(norm(x, f"{scope}.downsample.0"), width, 2, f"{scope}.downsample.1")
        for index in range(depth):
            blocks.append(x := block(x, f"{scope}.blocks.{index}"))
    blocks[-1] = norm(layers.GlobalAveragePooling2D(name="global_pool")(x), "head.norm")
    x = layers.Dropout(options.dropout, name="dropout")(blocks[-1])
    return Graph(images, blocks, dense(x, outputs, "logits"))


def read(repository: Repository, kind: str) -> Published:
    """From timm. The tensors give the size."""
    stated = timm_arguments(repository, ("depths", "dims", "conv_mlp", "norm_eps"), pool="avg")
    weights = renamed(repository.tensors(), _LAYERS, r"norm|stem\.1|downsample\.0|scale")
    for name, value in weights.items():
        if ".mlp." in name:  # the smallest sizes have these as 1x1 convolutions
            weights[name] = value.reshape(value.shape[-2:])
    stages = [f"stages.{stage}.blocks." for stage in range(count_of(weights, "stages."))]
    params = {
        "depths": [count_of(weights, stage) for stage in stages],
        "widths": [len(weights[f"{stage}0.norm/gamma"]) for stage in stages],
        "norm_epsilon": stated.get("norm_eps") or (1e-5 if kind.endswith("xxlarge") else 1e-6),
    }
    return Published("convnext", params, timm_keys(repository), weights)


FAMILY = Family(
    Options,
    build,
    usual_sides=(32, 224),
    has_int8_activations=False,  # as in a transformer, there are outliers
    is_mostly_dense=True,
    published=tuple(f"convnext_{size}" for size in _SIZES),
    read=read,
    example="timm/convnext_tiny.fb_in22k_ft_in1k",
)
