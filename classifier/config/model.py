"""The `model` section, and the `model_params` of each built-in model."""

from typing import Any, Literal

from classifier.config import values as v
from classifier.config.optimizer import OPTIMIZERS, SCHEDULES, Optimizer, Schedule
from classifier.config.section import ConfigError, Section, not_one_of, option, part

Activation = Literal["relu", "swish", "gelu", "tanh"]
EFFICIENTNET_SIDES = {
    f"efficientnet-{size}": side
    for size, side in zip(
        (*(f"b{number}" for number in range(9)), "l2"),
        (224, 240, 260, 300, 380, 456, 528, 600, 672, 800),
        strict=True,
    )
}
_L2 = "Adds this x the kernels' sum of squares to the loss, as Model Garden does."
_MOMENTUM = "The share of its statistics that batch norm keeps at each step."


class MLPParams(Section):
    hidden_sizes: v.Counts = option((256, 128), "The width of each hidden layer; may be empty.")
    activation: Activation = option("relu", "Follows each hidden layer.")
    batch_norm: bool = option(False, "Batch norm before each activation.")
    dropout: v.Fraction = option(0.0, "Dropout after each hidden layer.")


class ConvNetParams(Section):
    filters: v.Counts | None = option(
        None,
        "The width of each 3x3 convolution. The first, third, fifth... halve the image while it "
        "is larger than 4 pixels. Default: five convolutions, and two more for each doubling of "
        "the image beyond 32 pixels.",
    )
    activation: Activation = option("relu", "Follows each convolution.")
    pooling: Literal["max", "average"] = option("max", "How the image is halved.")
    batch_norm: bool = option(True, "Batch norm before each activation.")
    dropout: v.Fraction = option(0.2, "Dropout before the last layer.")


class StridedConvNetParams(Section):
    filters: v.Counts = option((32, 32, 32), "The width of each 5x5 convolution, of stride 2.")
    dropout: v.Fraction = option(0.5, "After the last one; batch norm follows.")


class ResNetParams(Section):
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
    bn_momentum: v.Fraction = option(0.9, _MOMENTUM)
    dropout: v.Fraction = option(0.0, "Dropout before the last layer.")
    l2: v.NonNegative = option(0.0, _L2)


class EfficientNetParams(Section):
    model_name: str = option("efficientnet-b0", "The size: `efficientnet-b0` to `-b8`, or `-l2`.")
    bn_momentum: v.Fraction = option(0.9, _MOMENTUM)
    dropout: v.Fraction | None = option(None, "Before the last layer. Default: the size's own.")
    drop_connect: v.Fraction = option(0.2, "How often the deepest blocks are skipped.")
    l2: v.NonNegative = option(0.0, _L2)
    activation: Literal["swish", "simple_swish", "hard_swish", "relu", "relu6", "gelu"] = option(
        "swish", "Follows the convolutions."
    )
    bn_epsilon: v.Positive = option(1e-3, "Added to batch norm's variance.")
    width_coefficient: v.Positive | None = option(None, "Default: the size's own.")
    depth_coefficient: v.Positive | None = option(None, "Default: the size's own.")
    stem_base_filters: v.Count = option(32, "The first convolution's width, before scaling.")
    top_base_filters: v.Count = option(1280, "The last convolution's width, before scaling.")
    depth_divisor: v.Count = option(8, "Widths are rounded to a multiple of this.")
    min_depth: v.Count | None = option(None, "The least width. Default: `depth_divisor`.")
    use_se: bool = option(True, "Squeeze and excitation.")

    def check(self) -> None:
        if self.model_name not in EFFICIENTNET_SIDES:
            raise ConfigError("model_name", not_one_of(self.model_name, EFFICIENTNET_SIDES))


class VGGParams(Section):
    bn_momentum: v.Fraction = option(0.9, _MOMENTUM)
    dropout: v.Fraction = option(0.5, "Dropout after the two hidden dense layers.")
    l2: v.NonNegative = option(0.0, _L2)


class ViTParams(Section):
    patch_size: v.Count = option(16, "The side of a patch, in pixels.")
    width: v.Count = option(384, "The size of a token.")
    depth: v.Count = option(12, "The number of blocks.")
    heads: v.Count = option(6, "Attention heads in each block.")
    mlp_width: v.Count | None = option(None, "Of each block's hidden layer. Default: 4 x `width`.")
    norm_epsilon: v.Positive = option(1e-6, "Of layer norm.")
    layer_scale: bool = option(False, "Scale each branch by learnt factors, as DINOv2 does.")
    pooling: Literal["token", "token_and_mean"] = option(
        "token", "What the last layer sees: the class token, or the patches' mean too."
    )
    dropout: v.Fraction = option(0.0, "Dropout before the last layer.")

    def check(self) -> None:
        if self.width % self.heads:
            raise ConfigError("heads", f"should divide the width of {self.width}.")


MODEL_PARAMS: dict[str, type[Section]] = {
    "convnet": ConvNetParams,
    "mlp": MLPParams,
    "strided_convnet": StridedConvNetParams,
    "resnet18": ResNetParams,
    "resnet34": ResNetParams,
    "resnet50": ResNetParams,
    "resnet101": ResNetParams,
    "efficientnet": EfficientNetParams,
    "vgg16": VGGParams,
    "vit": ViTParams,
}
USUAL_MODEL = "convnet"


class Loss(Section):
    label_smoothing: v.Fraction = option(
        0.0, "The share of each training label that is spread over all classes."
    )
    class_weights: Literal["balanced"] | dict[str, v.NonNegative] | None = option(
        None,
        "Weights in the training loss, by class name (others get 1); or `balanced`, which is "
        "examples / (classes x the class's examples).",
    )


class Finetune(Section):
    freeze_backbone: bool = option(
        False, "Train only the last layer. Without augmentation, features are then computed once."
    )
    freeze_epochs: v.Index = option(0, "Train only the last layer for the first epochs.")
    freeze_batch_norm: bool = option(False, "Keep batch norm's statistics and weights as they are.")
    layer_decay: v.Share = option(1.0, "Each block gets this share of the rate of the one above.")

    def check(self) -> None:
        for key in ("freeze_epochs", "layer_decay"):
            if self.freeze_backbone and self.states(key):
                default = self.default(key)
                raise ConfigError(key, f"contradicts freeze_backbone. Set it to {default:g}.")


class Model(Section):
    name: str | None = option(
        None,
        ", ".join(f"`{name}`" for name in MODEL_PARAMS)
        + f", or `package.module:function`. Default: that of `pretrained`, or `{USUAL_MODEL}`.",
    )
    model_params: dict[str, Any] | None = option(
        None, "The model's own options, or your function's keyword arguments."
    )
    pretrained: v.Path | None = option(
        None,
        "Weights to start from: a Hugging Face name (`owner/model`, perhaps with `@revision`), a "
        "folder of one, a run or a checkpoint. The last layer may differ.",
    )
    sync_batch_norm: bool = option(
        False, "Normalise over the global batch, so that the number of replicas changes nothing."
    )
    average_flips: bool = option(
        False,
        "Evaluate, predict and export the mean of the logits of an image and of its mirror image. "
        "That takes twice as long, and suits a model that is trained with `flip`. It is fixed at "
        "a run's first start.",
    )
    finetune: Finetune = part(Finetune, "Which weights are trained, and how fast.")
    loss: Loss = part(Loss, "The loss is cross-entropy, plus any that the model adds.")
    optimizer: Optimizer = part(OPTIMIZERS, "The optimizer.")
    learning_rate: Schedule = part(SCHEDULES, "The learning-rate schedule.")

    @property
    def import_path(self) -> str | None:
        return self.name if self.name and v.is_import_path(self.name) else None

    def check(self) -> None:
        params = self.model_params or {}
        if self.name is None and not self.pretrained:
            object.__setattr__(self, "name", USUAL_MODEL)
        if self.name in MODEL_PARAMS:
            try:
                parsed = MODEL_PARAMS[self.name].parse(params).to_dict()
            except ConfigError as error:
                raise error.under("model_params") from None
            # What is not stated is the pretrained model's to decide.
            params = {k: value for k, value in parsed.items() if k in params or not self.pretrained}
        elif self.name and not v.is_import_path(self.name):
            known = [*MODEL_PARAMS, "package.module:function"]
            raise ConfigError("name", not_one_of(self.name, known))
        object.__setattr__(self, "model_params", params)
