"""The `model` section, and the `model_params` of each built-in model."""

from typing import Any, Literal

from classifier.config import values as v
from classifier.config.optimizer import OPTIMIZERS, SCHEDULES, Optimizer, Schedule
from classifier.config.section import ConfigError, Section, not_one_of, option, part

Activation = Literal["relu", "swish", "gelu", "tanh"]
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


class ResNetParams(Section):
    stem: Literal["auto", "small", "standard"] = option(
        "auto",
        "`standard` shrinks the image four times at once; `small` is one 3x3 convolution. "
        "`auto` is `small` up to 64 pixels.",
    )
    padding: Literal["torch", "same"] = option(
        "torch", "How strided 3x3 layers pad: evenly as PyTorch does, or as TensorFlow does."
    )
    bn_momentum: v.Fraction = option(0.9, _MOMENTUM)
    dropout: v.Fraction = option(0.0, "Dropout before the last layer.")


class EfficientNetParams(Section):
    model_name: Literal[
        "efficientnet-b0",
        "efficientnet-b1",
        "efficientnet-b2",
        "efficientnet-b3",
        "efficientnet-b4",
        "efficientnet-b5",
        "efficientnet-b6",
        "efficientnet-b7",
    ] = option("efficientnet-b0", "The size.")
    bn_momentum: v.Fraction = option(0.9, _MOMENTUM)
    dropout: v.Fraction | None = option(None, "Before the last layer. Default: the size's own.")
    drop_connect: v.Fraction = option(0.2, "How often the deepest blocks are skipped.")
    l2: v.NonNegative = option(0.0, "Adds this x the kernels' sum of squares to the loss.")


class VGGParams(Section):
    bn_momentum: v.Fraction = option(0.9, _MOMENTUM)
    dropout: v.Fraction = option(0.5, "Dropout after the two hidden dense layers.")


MODEL_PARAMS: dict[str, type[Section]] = {
    "convnet": ConvNetParams,
    "mlp": MLPParams,
    "resnet18": ResNetParams,
    "resnet34": ResNetParams,
    "resnet50": ResNetParams,
    "resnet101": ResNetParams,
    "efficientnet": EfficientNetParams,
    "vgg16": VGGParams,
}


class Loss(Section):
    label_smoothing: v.Fraction = option(
        0.0, "The share of each training label that is spread over all classes."
    )
    class_weights: Literal["balanced"] | dict[str, v.NonNegative] | None = option(
        None,
        "Weights in the training loss, by class name (others get 1); or `balanced`, which is "
        "examples / (classes x the class's examples).",
    )


class Model(Section):
    name: str = option(
        "convnet",
        ", ".join(f"`{name}`" for name in MODEL_PARAMS) + ", or `package.module:function`.",
    )
    model_params: dict[str, Any] | None = option(
        None, "The model's own options, or your function's keyword arguments."
    )
    pretrained: v.Path | None = option(
        None, "A run or checkpoint whose weights to start from. Its last layer may differ."
    )
    sync_batch_norm: bool = option(
        False, "Normalise over the global batch, so that the number of replicas changes nothing."
    )
    loss: Loss = part(Loss, "The loss is cross-entropy, plus any that the model adds.")
    optimizer: Optimizer = part(OPTIMIZERS, "The optimizer.")
    learning_rate: Schedule = part(SCHEDULES, "The learning-rate schedule.")

    def check(self) -> None:
        params = self.model_params or {}
        if self.name in MODEL_PARAMS:
            try:
                params = MODEL_PARAMS[self.name].parse(params).to_dict()
            except ConfigError as error:
                raise error.under("model_params") from None
        elif not v.is_import_path(self.name):
            known = [*MODEL_PARAMS, "package.module:function"]
            raise ConfigError("name", not_one_of(self.name, known))
        object.__setattr__(self, "model_params", params)
