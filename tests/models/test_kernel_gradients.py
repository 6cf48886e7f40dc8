"""The gradient by matrix products, against TensorFlow's own."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from classifier.models.kernel_gradients import speed_up, use_matrix_products
from classifier.runtime import hardware
from classifier.runtime.precision import layers_in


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


@pytest.mark.parametrize(
    ("device", "flag", "is_used"),
    [("CPU", "avx512_bf16", True), ("CPU", "amx_bf16", False), ("TPU", "avx512_bf16", False)],
)
def test_bfloat16_gets_it_on_a_cpu_without_amx(monkeypatch, device, flag, is_used):
    monkeypatch.setattr(hardware, "cpu_flags", lambda: {flag})
    images = tf.constant(np.random.default_rng(0).normal(size=(2, 5, 5, 16)), tf.float32)
    with layers_in("bfloat16"):
        layer = tf_keras.layers.Conv2D(128, 3, padding="same", use_bias=False)
        network = tf_keras.Sequential([tf_keras.Input((5, 5, 16)), layer])
    speed_up(network, device, "bfloat16")
    (_, found), operations = gradients_and_operations(network, images, layer.weights)
    assert ("Conv2DBackpropFilter" not in operations) == is_used
    (_, expected), _ = gradients_and_operations(
        lambda images: tf.nn.conv2d(images, layer.kernel, 1, "SAME"), images, layer.weights
    )
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)
