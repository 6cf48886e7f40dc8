"""Builds ResNet v1.5 (He et al. 2016, with the stride on the 3x3 layer), named as in timm."""

from typing import Any, Literal

from classifier.config import values as v
from classifier.config.section import ConfigError, Section, option
from classifier.errors import UserError
from classifier.models.family import L2_DOC, MOMENTUM_DOC, Family, Graph, Shape
from classifier.models.hub import Repository
from classifier.models.published import (
    Published,
    processor_preprocessing,
    timm_arguments,
    timm_preprocessing,
    to_keras_weights,
)

# Maps each name to the number of blocks in each stage, and whether the blocks are bottlenecks.
_SIZES = {
    "resnet18": ((2, 2, 2, 2), False),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet50": ((3, 4, 6, 3), True),
    "resnet101": ((3, 4, 23, 3), True),
    "resnet152": ((3, 8, 36, 3), True),
}
# Renames the layers of `transformers`, which counts from 0, to timm's, which counts from 1.
_LAYER_RENAMES: dict[str, Any] = {
    r"^resnet\.": "",
    r"embedder\.embedder\.convolution": "conv1",
    r"embedder\.embedder\.normalization": "bn1",
    r"encoder\.stages\.(\d+)\.layers": lambda match: f"layer{int(match[1]) + 1}",
    r"layer\.(\d)\.convolution": lambda match: f"conv{int(match[1]) + 1}",
    r"layer\.(\d)\.normalization": lambda match: f"bn{int(match[1]) + 1}",
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
    r"^(fc|classifier\.1)$": "logits",
}


class Options(Section):
    """Holds the `model_params` of the ResNets."""

    stem: Literal["auto", "small", "standard"] = option(
        "auto",
        "The first layers. `standard` downsamples the image by 4, and `small` is one 3x3 "
        "convolution. `auto` chooses `small` for images of up to 64 pixels.",
    )
    padding: Literal["torch", "same"] = option(
        "torch",
        "How strided 3x3 layers pad: evenly like PyTorch (`torch`), or like TensorFlow (`same`).",
    )
    init: Literal["identity", "model_garden"] = option(
        "identity", "How blocks are initialised: as the identity function, or as in Model Garden."
    )
    bn_momentum: v.Fraction = option(0.9, MOMENTUM_DOC)
    dropout: v.Fraction = option(0.0, "The dropout rate before the last layer.")
    l2: v.NonNegative = option(0.0, L2_DOC)
    depths: v.Counts | None = option(
        None, "The number of blocks in each stage. Default: set by `model.name`."
    )
    widths: v.Counts | None = option(
        None, "The number of output channels of each stage. Default: set by `model.name`."
    )
    stem_width: v.Count = option(64, "The number of filters in the first convolution.")
    stride_first_stage: bool = option(False, "Halve the image in the first stage too.")
    stride_first_layer: bool = option(
        False, "Put a bottleneck's stride on its first 1x1 layer, as ResNet v1 does."
    )

    def check(self) -> None:
        if self.widths and len(self.widths) != len(self.depths or range(4)):
            raise ConfigError("widths", "should have one value for each stage in depths.")


def build(name: str, shape: Shape, outputs: int, options: Options) -> Graph:
    import tf_keras
    from tf_keras import layers

    default_depths, has_bottlenecks = _SIZES[name]
    depths = options.depths or default_depths
    default_widths = [(256 if has_bottlenecks else 64) * 2**stage for stage in range(len(depths))]
    has_garden_init = options.init == "model_garden"
    penalty = tf_keras.regularizers.L2(options.l2) if options.l2 else None

    def conv(x: Any, width: int, size: int, stride: int, name: str) -> Any:
        # At stride 2, `same` pads only after the image. Model Garden's stem pads evenly too.
        pads_evenly = stride > 1 and (size == 7 or (size == 3 and options.padding == "torch"))
        if pads_evenly:
            x = layers.ZeroPadding2D(size // 2, name=f"{name}.pad")(x)
        he_fan_out = tf_keras.initializers.VarianceScaling(2.0, "fan_out", "untruncated_normal")
        padding = "valid" if pads_evenly else "same"
        return layers.Conv2D(
            width,
            size,
            stride,
            padding,
            use_bias=False,
            kernel_initializer="he_normal" if has_garden_init else he_fan_out,
            kernel_regularizer=penalty,
            name=name,
        )(x)

    def norm(x: Any, name: str, gamma: str = "ones") -> Any:
        return layers.BatchNormalization(
            momentum=options.bn_momentum, epsilon=1e-5, gamma_initializer=gamma, name=name
        )(x)

    def block(x: Any, width: int, stride: int, name: str) -> Any:
        basic = [(width, 3, stride), (width, 3, 1)]
        strides = (stride, 1) if options.stride_first_layer else (1, stride)
        bottleneck = [(width // 4, 1, strides[0]), (width // 4, 3, strides[1]), (width, 1, 1)]
        convolutions = bottleneck if has_bottlenecks else basic  # (width, kernel size, stride)
        y = x
        for number, convolution in enumerate(convolutions, 1):
            is_last = number == len(convolutions)
            y = conv(y, *convolution, f"{name}.conv{number}")
            # Each block starts as the identity (Goyal et al. 2017).
            y = norm(
                y, f"{name}.bn{number}", "zeros" if is_last and not has_garden_init else "ones"
            )
            y = y if is_last else layers.ReLU(name=f"{name}.act{number}")(y)
        if stride > 1 or x.shape[-1] != y.shape[-1]:
            x = norm(
                conv(x, y.shape[-1], 1, stride, f"{name}.downsample.0"), f"{name}.downsample.1"
            )
        return layers.ReLU(name=name)(layers.Add(name=f"{name}.add")([x, y]))

    has_small_stem = options.stem == "small" or (options.stem == "auto" and max(shape[:2]) <= 64)
    images = layers.Input(shape, name="images")
    stem_size, stem_stride = (3, 1) if has_small_stem else (7, 2)
    x = conv(images, options.stem_width, stem_size, stem_stride, "conv1")
    x = layers.ReLU(name="act1")(norm(x, "bn1"))
    if not has_small_stem and options.padding == "torch":
        # After a ReLU no value is negative, so padding with zeros never changes the maximum.
        x = layers.ZeroPadding2D(1, name="maxpool.pad")(x)
        x = layers.MaxPooling2D(3, 2, name="maxpool")(x)
    elif not has_small_stem:
        x = layers.MaxPooling2D(3, 2, "same", name="maxpool")(x)
    blocks = [x]
    for stage, depth in enumerate(depths):
        for index in range(depth):
            stride = 2 if (stage or options.stride_first_stage) and not index else 1
            width = (options.widths or default_widths)[stage]
            blocks.append(block(blocks[-1], width, stride, f"layer{stage + 1}.{index}"))
    blocks[-1] = layers.GlobalAveragePooling2D(name="global_pool")(blocks[-1])
    x = layers.Dropout(options.dropout, name="dropout")(blocks[-1])
    head_initializer = (
        tf_keras.initializers.RandomNormal(stddev=0.01) if has_garden_init else "glorot_uniform"
    )
    head = layers.Dense(
        outputs,
        kernel_initializer=head_initializer,
        kernel_regularizer=penalty,
        bias_regularizer=penalty,
        name="logits",
    )
    return Graph(images, blocks, head(x))


def read(repository: Repository, architecture: str) -> Published:
    """Converts a ResNet from timm, or from `transformers`, where every size is named `resnet`."""
    weights = to_keras_weights(repository.tensors(), _LAYER_RENAMES, r"bn\d|downsample\.1")
    if architecture in _SIZES:
        timm_arguments(repository, ("zero_init_last",), pool="avg")
        return Published(
            architecture, {"stem": "standard"}, timm_preprocessing(repository), weights
        )
    config = repository.settings()
    processor = repository.settings("preprocessor_config.json")
    activation = config.get("hidden_act", "relu")
    if activation != "relu":
        raise UserError(
            f"{repository.name}: hidden_act: {activation} is not supported. Choose a ResNet that "
            "uses relu."
        )
    has_bottlenecks = config["layer_type"] == "bottleneck"
    size = (tuple(config["depths"]), has_bottlenecks)
    same_block_type = [name for name in _SIZES if _SIZES[name][1] == has_bottlenecks]
    params = {
        "stem": "standard",
        "depths": config["depths"],
        "widths": config["hidden_sizes"],
        "stem_width": config["embedding_size"],
        "stride_first_stage": config.get("downsample_in_first_stage", False),
        "stride_first_layer": config.get("downsample_in_bottleneck", False),
    }
    name = next((name for name in same_block_type if _SIZES[name] == size), same_block_type[0])
    return Published(name, params, processor_preprocessing(processor, 224), weights)


FAMILY = Family(
    Options, build, published=(*_SIZES, "resnet"), read=read, example="timm/resnet50.a1_in1k"
)
