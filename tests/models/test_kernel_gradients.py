"""Compares the faster gradients with TensorFlow's own."""

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

from classifier.config.model import ModelSection
from classifier.models.factory import build_network
from classifier.models.kernels import winograd
from classifier.models.kernels.choice import speed_up
from classifier.models.kernels.convolutions import use_matrix_products, use_winograd
from classifier.models.network import Network
from classifier.runtime import hardware
from classifier.runtime.settings import layer_precision


def users(model):
    return Network(model, [], [], (), (), None)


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
    use_winograd(network)
    assert "convolution_op" not in vars(layer)


@pytest.mark.parametrize(
    ("device", "flag", "side", "size", "is_used"),
    [
        ("CPU", "avx512_bf16", 5, 3, True),
        ("CPU", "avx512_bf16", 56, 1, False),
        ("CPU", "amx_bf16", 5, 3, True),
        ("CPU", "amx_bf16", 56, 1, True),
        ("CPU", "amx_bf16", 56, 3, False),
        ("TPU", "avx512_bf16", 5, 3, False),
    ],
)
def test_bfloat16_gets_it_where_it_is_faster(monkeypatch, device, flag, side, size, is_used):
    monkeypatch.setattr(hardware, "cpu_flags", lambda: {flag})
    images = tf.constant(np.random.default_rng(0).normal(size=(2, side, side, 16)), tf.float32)
    with layer_precision("bfloat16"):
        layer = tf_keras.layers.Conv2D(128, size, padding="same", use_bias=False)
        network = tf_keras.Sequential([tf_keras.Input((side, side, 16)), layer])
    speed_up(users(network), device, "bfloat16")
    (_, found), operations = gradients_and_operations(network, images, layer.weights)
    assert ("Conv2DBackpropFilter" not in operations) == is_used
    (_, expected), _ = gradients_and_operations(
        lambda images: tf.nn.conv2d(images, layer.kernel, 1, "SAME"), images, layer.weights
    )
    assert np.linalg.norm(found - expected) < 0.02 * np.linalg.norm(expected)


@pytest.mark.parametrize("size", [3, 4, 5])
def test_winograds_gradients_are_those_of_the_definition(size):
    random = np.random.default_rng(size)
    for height, width in [(1, 1), (size, 2 * size), *random.integers(1, 13, (6, 2))]:
        shapes = ((2, height, width, 3), (3, 3, 3, 4), (2, height, width, 4))
        images, kernel, upstream = (random.normal(size=shape) for shape in shapes)
        padded = np.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)])
        of_padded, of_kernel = np.zeros_like(padded), np.zeros_like(kernel)
        for i, j in np.ndindex(3, 3):
            seen = np.s_[:, i : i + height, j : j + width]
            of_padded[seen] += upstream @ kernel[i, j].T
            of_kernel[i, j] = np.einsum("nhwc,nhwk->ck", padded[seen], upstream)
        tensors = (tf.constant(each, tf.float32) for each in (images, kernel, upstream))
        found = winograd.gradients(*tensors, size)
        for ours, expected in zip(found, (of_padded[:, 1:-1, 1:-1], of_kernel), strict=True):
            assert np.linalg.norm(ours - expected) < 1e-5 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("flags", "channels", "strides", "is_used"),
    [
        ({"avx2"}, 128, 1, True),
        ({"avx2"}, 16, 1, False),
        ({"avx2"}, 128, 2, False),
        ({"avx2", "avx512f"}, 128, 1, False),
    ],
)
def test_float32_with_avx2_gets_winograds_where_it_pays(
    monkeypatch, flags, channels, strides, is_used
):
    monkeypatch.setattr(hardware, "cpu_flags", lambda: flags)
    images = tf.constant(np.random.default_rng(0).normal(size=(8, 12, 12, channels)), tf.float32)
    layer = tf_keras.layers.Conv2D(channels, 3, strides, "same")
    network = tf_keras.Sequential([tf_keras.Input(images.shape[1:]), layer])
    output = network(images)
    expected, _ = gradients_and_operations(network, images, layer.weights)
    speed_up(users(network), "CPU", "float32")
    found, operations = gradients_and_operations(network, images, layer.weights)
    assert ("Conv2DBackpropFilter" not in operations) == is_used
    np.testing.assert_array_equal(network(images), output)
    for ours, theirs in zip(found, expected, strict=True):
        assert np.linalg.norm(ours - theirs) < 1e-5 * np.linalg.norm(theirs)


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("vit", {"depth": 2, "width": 12, "heads": 2, "patch_size": 4, "layer_scale": True}),
        ("convnext", {"depths": [1, 1], "widths": [4, 8]}),
    ],
)
def test_layer_norm_gelu_and_attention_have_tensorflows_gradients(name, params):
    network = build_network(
        ModelSection.parse({"name": name, "model_params": params}), (16, 12, 3), 3
    )
    model, random = network.model, np.random.default_rng(0)
    model.set_weights([random.normal(0, 0.5, w.shape) for w in model.weights])
    images = tf.constant(random.normal(size=(3, 16, 12, 3)), tf.float32)
    expected, _ = gradients_and_operations(model, images, model.weights)
    speed_up(network, "CPU", "float32")
    found, operations = gradients_and_operations(model, images, model.weights)
    assert not {"RsqrtGrad", "SquaredDifference"} & set(operations)
    for ours, theirs in zip(found, expected, strict=True):
        assert np.linalg.norm(ours - theirs) < 1e-4 * np.linalg.norm(theirs)
