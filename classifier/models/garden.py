"""Model Garden's EfficientNet and VGG-16, without their softmax. Garden is slow to import."""

import tf_keras

from classifier.config.model import EfficientNetParams, VGGParams
from classifier.errors import UserError

Shape = tuple[int, int, int]


def efficientnet(shape: Shape, classes: int, params: EfficientNetParams) -> tf_keras.Model:
    from official.legacy.image_classification.efficientnet import efficientnet_model

    theirs = {"dropout": "dropout_rate", "drop_connect": "drop_connect_rate", "l2": "weight_decay"}
    stated = {theirs.get(k, k): v for k, v in params.to_dict().items() if v is not None}
    config = efficientnet_model.MODEL_CONFIGS[params.model_name].replace(
        num_classes=classes, input_channels=shape[2], rescale_input=False, **stated
    )
    images = tf_keras.Input(shape, name="images")
    whole = tf_keras.Model(images, efficientnet_model.efficientnet(images, config))
    return tf_keras.Model(images, whole.get_layer("logits").output, name="efficientnet")


def vgg16(shape: Shape, classes: int, params: VGGParams) -> tf_keras.Model:
    from official.legacy.image_classification.vgg import vgg_model

    if min(shape[:2]) < 32:
        raise UserError("train_dataset.image_size: vgg16 needs 32 pixels or more. Raise it.")
    # Garden's is fixed at 224x224x3, so its layers are made again for our shape.
    fixed = vgg_model.vgg16(classes, use_l2_regularizer=False, batch_norm_decay=params.bn_momentum)
    x = images = tf_keras.Input(shape, name="images")
    for layer in fixed.layers[1:-1]:
        config = layer.get_config()
        if isinstance(layer, tf_keras.layers.Dropout):
            config["rate"] = params.dropout
        if params.l2 and "kernel_regularizer" in config:
            config["kernel_regularizer"] = tf_keras.regularizers.L2(params.l2)
        x = type(layer).from_config(config)(x)
    return tf_keras.Model(images, x, name="vgg16")
