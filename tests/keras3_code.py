"""Keras 3 models and callbacks as a user would write them."""

import os

import keras
from keras import layers, ops
from keras.applications import resnet


def sequence(input_shape, num_classes, noise=0.0):
    """Has batch norm, dropout and a penalty."""
    return keras.Sequential(
        [
            keras.Input(input_shape),
            layers.Normalization(mean=0.1, variance=2.0),  # which keeps tensors, and not weights
            layers.GaussianNoise(noise),
            layers.Conv2D(4, 3, kernel_regularizer=keras.regularizers.L2(0.1), name="conv"),
            layers.BatchNormalization(momentum=0.5, name="norm"),
            layers.ReLU(),
            layers.GlobalAveragePooling2D(),
            layers.Dropout(0.3, name="dropout"),
            layers.Dense(num_classes, name="head"),
        ]
    )


def application(input_shape, num_classes, **options):
    options = {"weights": None, "classes": num_classes, "classifier_activation": None} | options
    return keras.applications.MobileNetV2(input_shape, alpha=0.35, **options)


def nested(input_shape, num_classes):
    """Is the usual recipe for transfer learning."""
    inner = keras.Input((None, None, 3))
    maps = layers.BatchNormalization(name="norm")(layers.Conv2D(4, 3, name="conv")(inner))
    images = keras.Input(input_shape)
    pooled = layers.GlobalAveragePooling2D()(keras.Model(inner, ops.relu(maps))(images))
    return keras.Model(images, layers.Dense(num_classes, name="head")(layers.Dropout(0.1)(pooled)))


class Subclassed(keras.Model):
    """Draws from a generator of its own and from the global one, and adds a loss."""

    def __init__(self, num_classes):
        super().__init__()
        self.seeds = keras.random.SeedGenerator(1)
        self.hidden, self.head = layers.Dense(4), layers.Dense(num_classes)

    def call(self, images, training=False):
        x = self.hidden(ops.mean(images, (1, 2)))
        if training:
            x += keras.random.normal(ops.shape(x), dtype=x.dtype, seed=self.seeds)
            x *= keras.random.uniform(ops.shape(x), dtype=x.dtype)
        self.add_loss(0.1 * ops.mean(ops.square(x)))
        return self.head(x)


def faulty(num_classes, fault):
    first, last = {
        "softmax": (layers.Identity(), layers.Dense(num_classes, "softmax")),
        "rescaling": (layers.Rescaling(1 / 255), layers.Dense(num_classes)),
        "preprocess": (layers.Lambda(resnet.preprocess_input), layers.Dense(num_classes)),
        "contrast": (layers.RandomContrast(0.1), layers.Dense(num_classes)),
        "constraint": (layers.Dense(2, kernel_constraint="non_neg"), layers.Dense(num_classes)),
        "spectral": (layers.SpectralNormalization(layers.Dense(2)), layers.Dense(num_classes)),
        "size": (keras.Input((5, 5, 3)), layers.Dense(num_classes)),
        "width": (layers.Identity(), layers.Dense(99)),
    }[fault]
    return keras.Sequential([first, layers.Flatten(), last])


def being_edited(num_classes):
    hidden = layers.Dense(4, os.environ["ACTIVATION"])
    return keras.Sequential([layers.Flatten(), hidden, layers.Dense(num_classes)])


class CountBatches(keras.callbacks.Callback):
    count = 0

    def on_batch_end(self, batch, logs=None):
        self.count += "loss" in logs


class Act(keras.callbacks.Callback):
    def __init__(self, act):
        super().__init__()
        self.act = act

    def on_train_begin(self, logs=None):
        self.act(self.model)
