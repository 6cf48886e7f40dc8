"""Keras 3 models for the chaos and accelerator benchmarks."""

import keras
from keras import layers


def small(input_shape: tuple[int, ...], num_classes: int) -> keras.Model:
    """Has batch norm, dropout, noise that draws from its own seeds, and a penalty."""
    return keras.Sequential(
        [
            keras.Input(input_shape),
            layers.GaussianNoise(0.1),
            layers.Conv2D(8, 3, kernel_regularizer=keras.regularizers.L2(0.01)),
            layers.BatchNormalization(momentum=0.9),
            layers.ReLU(),
            layers.GlobalAveragePooling2D(),
            layers.Dropout(0.2),
            layers.Dense(num_classes),
        ]
    )


def mobilenet(input_shape: tuple[int, ...], num_classes: int) -> keras.Model:
    """Puts a new head on a backbone from `keras.applications`, which takes 32 pixels or more."""
    backbone = keras.applications.MobileNet(
        (32, 32, 3), alpha=0.25, include_top=False, weights=None
    )
    images = keras.Input(input_shape)
    pooled = layers.GlobalAveragePooling2D()(backbone(layers.Resizing(32, 32)(images)))
    return keras.Model(images, layers.Dense(num_classes)(layers.Dropout(0.2)(pooled)))
