"""ResNet v1.5 (He et al. 2016, with the stride on the 3x3 layer). Layers have timm's names."""

from typing import Any, Literal

from classifier.config import values as v
from classifier.config.section import ConfigError, Section, option
from classifier.errors import UserError
from classifier.models.family import L2_DOC, MOMENTUM_DOC, Family, Graph, Shape
from classifier.models.hub import Repository
from classifier.models.published import (
    Published,
    processor_keys,
    renamed,
    timm_arguments,
    timm_keys,
)

# The blocks of each stage, and whether they are bottlenecks.
_SIZES = {
    "resnet18": ((2, 2, 2, 2), False),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet50": ((3, 4, 6, 3), True),
    "resnet101": ((3, 4, 23, 3), True),
    "resnet152": ((3, 8, 36, 3), True),
}
# The layers' names in transformers, and ours. It counts from 0, and timm from 1.
_LAYERS: dict[str, Any] = {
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
        "`standard` shrinks the image four times at once; `small` is one 3x3 convolution. "
        "`auto` is `small` up to 64 pixels.",
    )
    padding: Literal["torch", "same"] = option(
        "torch", "How strided 3x3 layers pad: evenly as PyTorch does, or as TensorFlow does."
    )
    init: Literal["identity", "model_garden"] = option(
        "identity", "Whether each block starts as the identity, or as in Model Garden."
    )
    bn_momentum: v.Fraction = option(0.9, MOMENTUM_DOC)
    dropout: v.Fraction = option(0.0, "Dropout before the last layer.")
    l2: v.NonNegative = option(0.0, L2_DOC)
    depths: v.Counts | None = option(None, "The blocks of each stage. Default: the name's own.")
    widths: v.Counts | None = option(None, "Each stage's output. Default: the name's own.")
    stem_width: v.Count = option(64, "The first convolution's.")
    stride_first_stage: bool = option(False, "Halve the image in the first stage too.")
    stride_first_layer: bool = option(False, "A bottleneck strides in its 1x1 layer, as in v1.")

    def check(self) -> None:
        if self.widths and len(self.widths) != len(self.depths or range(4)):
            raise ConfigError("widths", "should have a value for each stage. See depths.")


def build(name: str, shape: Shape, outputs: int, options: Options) -> Graph:
    import tf_keras
    from tf_keras import layers

    usual_counts, has_bottlenecks = _SIZES[name]
    counts = options.depths or usual_counts
    usual = [(256 if has_bottlenecks else 64) * 2**stage for stage in range(len(counts))]
    is_gardens = options.init == "model_garden"
    penalty = tf_keras.regularizers.L2(options.l2) if options.l2 else None

    def conv(x: Any, width: int, size: int, stride: int, name: str) -> Any:
        # At stride 2, `same` pads only after the image. Model Garden's stem pads evenly too.
        even = stride > 1 and (size == 7 or (size == 3 and options.padding == "torch"))
        if even:
            x = layers.ZeroPadding2D(size // 2, name=f"{name}.pad")(x)
        he = tf_keras.initializers.VarianceScaling(2.0, "fan_out", "untruncated_normal")
        padding = "valid" if even else "same"
        return layers.Conv2D(
            width,
            size,
            stride,
            padding,
            use_bias=False,
            kernel_initializer="he_normal" if is_gardens else he,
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
        convolutions, y = bottleneck if has_bottlenecks else basic, x
        for number, convolution in enumerate(convolutions, 1):
            is_last = number == len(convolutions)
            y = conv(y, *convolution, f"{name}.conv{number}")
            # Each block starts as the identity (Goyal et al. 2017).
            y = norm(y, f"{name}.bn{number}", "zeros" if is_last and not is_gardens else "ones")
            y = y if is_last else layers.ReLU(name=f"{name}.act{number}")(y)
        if stride > 1 or x.shape[-1] != y.shape[-1]:
            x = norm(
                conv(x, y.shape[-1], 1, stride, f"{name}.downsample.0"), f"{name}.downsample.1"
            )
        return layers.ReLU(name=name)(layers.Add(name=f"{name}.add")([x, y]))

    is_small = options.stem == "small" or (options.stem == "auto" and max(shape[:2]) <= 64)
    images = layers.Input(shape, name="images")
    x = conv(images, options.stem_width, *((3, 1) if is_small else (7, 2)), "conv1")
    x = layers.ReLU(name="act1")(norm(x, "bn1"))
    if not is_small and options.padding == "torch":
        x = layers.ZeroPadding2D(1, name="maxpool.pad")(x)  # after a ReLU, zero never wins
        x = layers.MaxPooling2D(3, 2, name="maxpool")(x)
    elif not is_small:
        x = layers.MaxPooling2D(3, 2, "same", name="maxpool")(x)
    blocks = [x]
    for stage, count in enumerate(counts):
        for index in range(count):
            stride = 2 if (stage or options.stride_first_stage) and not index else 1
            width, scope = (options.widths or usual)[stage], f"layer{stage + 1}.{index}"
            blocks.append(block(blocks[-1], width, stride, scope))
    blocks[-1] = layers.GlobalAveragePooling2D(name="global_pool")(blocks[-1])
    x = layers.Dropout(options.dropout, name="dropout")(blocks[-1])
    first = tf_keras.initializers.RandomNormal(stddev=0.01) if is_gardens else "glorot_uniform"
    head = layers.Dense(
        outputs,
        kernel_initializer=first,
        kernel_regularizer=penalty,
        bias_regularizer=penalty,
        name="logits",
    )
    return Graph(images, blocks, head(x))


def read(repository: Repository, kind: str) -> Published:
    """From timm, or from transformers, which calls every size `resnet`."""
    weights = renamed(repository.tensors(), _LAYERS, r"bn\d|downsample\.1")
    if kind in _SIZES:
        timm_arguments(repository, ("zero_init_last",), pool="avg")
        return Published(kind, {"stem": "standard"}, timm_keys(repository), weights)
    config, data = repository.settings(), repository.settings("preprocessor_config.json")
    if (activation := config.get("hidden_act", "relu")) != "relu":
        raise UserError(f"{repository.name}: hidden_act: {activation} is not supported.")
    size = (tuple(config["depths"]), config["layer_type"] == "bottleneck")
    alike = [name for name in _SIZES if _SIZES[name][1] == size[1]]
    params = {
        "stem": "standard",
        "depths": config["depths"],
        "widths": config["hidden_sizes"],
        "stem_width": config["embedding_size"],
        "stride_first_stage": config.get("downsample_in_first_stage", False),
        "stride_first_layer": config.get("downsample_in_bottleneck", False),
    }
    name = next((name for name in alike if _SIZES[name] == size), alike[0])
    return Published(name, params, processor_keys(data, 224), weights)


FAMILY = Family(
    Options, build, published=(*_SIZES, "resnet"), read=read, example="timm/resnet50.a1_in1k"
)
