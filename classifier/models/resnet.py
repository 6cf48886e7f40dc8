"""ResNet v1.5 (He et al. 2016, with the stride on the 3x3 layer). Layers have timm's names."""

import tensorflow as tf
import tf_keras
from tf_keras import layers

from classifier.config.model import ResNetParams

_BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}


def resnet(
    depth: int, shape: tuple[int, int, int], classes: int, params: ResNetParams
) -> tf_keras.Model:
    is_gardens = params.init == "model_garden"
    penalty = tf_keras.regularizers.L2(params.l2) if params.l2 else None

    def conv(x: tf.Tensor, width: int, size: int, stride: int, name: str) -> tf.Tensor:
        # At stride 2, `same` pads only after the image. Model Garden's stem pads evenly too.
        even = stride > 1 and (size == 7 or (size == 3 and params.padding == "torch"))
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

    def norm(x: tf.Tensor, name: str, gamma: str = "ones") -> tf.Tensor:
        return layers.BatchNormalization(
            momentum=params.bn_momentum, epsilon=1e-5, gamma_initializer=gamma, name=name
        )(x)

    def block(x: tf.Tensor, width: int, stride: int, name: str) -> tf.Tensor:
        basic = [(width, 3, stride), (width, 3, 1)]
        bottleneck = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
        convolutions, y = basic if depth < 50 else bottleneck, x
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

    is_small = params.stem == "small" or (params.stem == "auto" and max(shape[:2]) <= 64)
    images = layers.Input(shape, name="images")
    x = conv(images, 64, 3, 1, "conv1") if is_small else conv(images, 64, 7, 2, "conv1")
    x = layers.ReLU(name="act1")(norm(x, "bn1"))
    if not is_small and params.padding == "torch":
        x = layers.ZeroPadding2D(1, name="maxpool.pad")(x)  # after a ReLU, zero never wins
        x = layers.MaxPooling2D(3, 2, name="maxpool")(x)
    elif not is_small:
        x = layers.MaxPooling2D(3, 2, "same", name="maxpool")(x)
    for stage, count in enumerate(_BLOCKS[depth]):
        for index in range(count):
            x = block(
                x, 64 * 2**stage, 2 if stage and not index else 1, f"layer{stage + 1}.{index}"
            )
    x = layers.GlobalAveragePooling2D(name="global_pool")(x)
    x = layers.Dropout(params.dropout, name="dropout")(x)
    first = tf_keras.initializers.RandomNormal(stddev=0.01) if is_gardens else "glorot_uniform"
    head = layers.Dense(
        classes,
        kernel_initializer=first,
        kernel_regularizer=penalty,
        bias_regularizer=penalty,
        name="logits",
    )
    return tf_keras.Model(images, head(x), name=f"resnet{depth}")
