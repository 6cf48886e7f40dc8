"""The gradient by matrix products, against TensorFlow's own."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from classifier.models.kernel_gradients import use_matrix_products


def gradients_and_operations(network, images, weights):
    @tf.function
    def gradients(images):
        with tf.GradientTape() as tape:
            tape.watch(images)
            loss = tf.reduce_sum(tf.square(network(images)))
        return tape.gradient(loss, [images, *weights])

    graph = gradients.get_concrete_function(images).graph
    return gradients(images), {operation.type for operation in graph.get_operations()}


@pytest.mark.parametrize("padding", ["same", "valid"])
@pytest.mark.parametrize("size", [1, 2, 3, (5, 2)])
def test_it_agrees_with_tensorflows(size, padding):
    for strides in (1, 2, (3, 2)):
        layer = tf_keras.layers.Conv2D(128, size, strides, padding)
        network = tf_keras.Sequential([tf_keras.Input((7, 6, 3)), layer])
        images = tf.constant(np.random.default_rng(0).normal(size=(2, 7, 6, 3)), tf.float32)
        expected, _ = gradients_and_operations(network, images, layer.weights)
        use_matrix_products(network)
        found, operations = gradients_and_operations(network, images, layer.weights)
        assert "Conv2DBackpropFilter" not in operations
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{"dilation_rate": 2}, {"groups": 2}])
def test_other_convolutions_are_left_alone(options):
    layer = tf_keras.layers.Conv2D(128, 3, padding="same", **options)
    network = tf_keras.Sequential([tf_keras.Input((6, 6, 4)), layer])
    use_matrix_products(network)
    assert "convolution_op" not in vars(layer)
