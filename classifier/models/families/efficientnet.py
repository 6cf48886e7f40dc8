"""Builds Model Garden's EfficientNet, without its softmax."""

from typing import Literal

from classifier.config import values as v
from classifier.config.section import ConfigError, Section, option, unknown_value_message
from classifier.garden.model_keys import EFFICIENTNET_SIDES
from classifier.models.family import L2_DOC, MOMENTUM_DOC, Family, Graph, Shape


class Options(Section):
    """Holds the `model_params` of `efficientnet`."""

    model_name: str = option("efficientnet-b0", "The size: `efficientnet-b0` to `-b8`, or `-l2`.")
    bn_momentum: v.Fraction = option(0.9, MOMENTUM_DOC)
    dropout: v.Fraction | None = option(
        None, "The dropout rate before the last layer. Default: set by `model_name`."
    )
    drop_connect: v.Fraction = option(
        0.2, "Stochastic depth: the probability that the deepest blocks are skipped."
    )
    l2: v.NonNegative = option(0.0, L2_DOC)
    activation: Literal["swish", "simple_swish", "hard_swish", "relu", "relu6", "gelu"] = option(
        "swish", "The activation after the convolutions."
    )
    bn_epsilon: v.Positive = option(1e-3, "The epsilon added to batch norm's variance.")
    width_coefficient: v.Positive | None = option(
        None, "Multiplies the number of channels. Default: set by `model_name`."
    )
    depth_coefficient: v.Positive | None = option(
        None, "Multiplies the number of blocks. Default: set by `model_name`."
    )
    stem_base_filters: v.Count = option(32, "The first convolution's width, before scaling.")
    top_base_filters: v.Count = option(1280, "The last convolution's width, before scaling.")
    depth_divisor: v.Count = option(8, "Widths are rounded to a multiple of this.")
    min_depth: v.Count | None = option(None, "The minimum width. Default: `depth_divisor`.")
    use_se: bool = option(True, "Use squeeze-and-excitation in each block.")

    def check(self) -> None:
        if self.model_name not in EFFICIENTNET_SIDES:
            raise ConfigError(
                "model_name", unknown_value_message(self.model_name, EFFICIENTNET_SIDES)
            )


def build(name: str, shape: Shape, outputs: int, options: Options) -> Graph:
    import tf_keras
    from official.legacy.image_classification.efficientnet import efficientnet_model

    garden_keys = {
        "dropout": "dropout_rate",
        "drop_connect": "drop_connect_rate",
        "l2": "weight_decay",
    }
    overrides = {
        garden_keys.get(key, key): value
        for key, value in options.to_dict().items()
        if value is not None
    }
    config = efficientnet_model.MODEL_CONFIGS[options.model_name].replace(
        num_classes=outputs, input_channels=shape[2], rescale_input=False, **overrides
    )
    images = tf_keras.Input(shape, name="images")
    model = tf_keras.Model(images, efficientnet_model.efficientnet(images, config))
    # Model Garden scopes each block's layers as `stack_1/block_2/`. The input of a block's first
    # layer is the output of the block before.
    first_layers = {layer.name.rpartition("/")[0]: layer for layer in reversed(model.layers)}
    blocks = [layer.input for scope, layer in first_layers.items() if scope]
    blocks += [model.get_layer("top_conv2d").input, model.get_layer("top_pool").output]
    return Graph(images, blocks, model.get_layer("logits").output)


FAMILY = Family(Options, build)
