"""Builds Model Garden's VGG-16, without its softmax."""

from classifier.config import values as v
from classifier.config.section import Section, option
from classifier.errors import UserError
from classifier.models.family import L2_DOC, MOMENTUM_DOC, Family, Graph, Shape


class Options(Section):
    """Holds the `model_params` of `vgg16`."""

    bn_momentum: v.Fraction = option(0.9, MOMENTUM_DOC)
    dropout: v.Fraction = option(0.5, "The dropout rate after the two hidden dense layers.")
    l2: v.NonNegative = option(0.0, L2_DOC)


def build(name: str, shape: Shape, outputs: int, options: Options) -> Graph:
    import tf_keras
    from official.legacy.image_classification.vgg import vgg_model

    if min(shape[:2]) < 32:
        raise UserError("train_dataset.image_size: vgg16 needs 32 pixels or more. Raise it.")
    # Model Garden's model is fixed at 224x224x3, so its layers are rebuilt for the given shape.
    template = vgg_model.vgg16(
        outputs, use_l2_regularizer=False, batch_norm_decay=options.bn_momentum
    )
    x = images = tf_keras.Input(shape, name="images")
    blocks = []
    for layer in template.layers[1:-1]:
        config = layer.get_config()
        if isinstance(layer, tf_keras.layers.Dropout):
            config["rate"] = options.dropout
        if options.l2 and "kernel_regularizer" in config:
            config["kernel_regularizer"] = tf_keras.regularizers.L2(options.l2)
        x = type(layer).from_config(config)(x)
        if isinstance(layer, tf_keras.layers.Activation):
            blocks.append(x)
    return Graph(images, blocks, x)


FAMILY = Family(Options, build, default_side_range=(32, 224))
