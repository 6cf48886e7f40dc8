import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_keras import layers

from classifier.config.model import ModelSection
from classifier.errors import UserError
from classifier.models import replay
from classifier.models.factory import build_network
from classifier.models.network import named_weights


def network_of(name, shape=(32, 32, 3), classes=10, seed=0, **params):
    return build_network(ModelSection(name=name, model_params=params), shape, classes, seed=seed)


def build(*arguments, **options):
    return network_of(*arguments, **options).model


def batch_norms(model):
    return [layer for layer in model.layers if isinstance(layer, layers.BatchNormalization)]


def trainable(network):
    return sum(int(np.prod(weight.shape)) for weight in network.trainable_weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "published"),  # torchvision's counts; its VGG is vgg16_bn
    [
        ("resnet18", 11_689_512),
        ("resnet34", 21_797_672),
        ("resnet50", 25_557_032),
        ("resnet101", 44_549_160),
        ("efficientnet", 5_288_548),
        ("vgg16", 138_365_992),
    ],
)
def test_each_model_has_its_published_size_and_ends_in_logits(name, published):
    network = build(name, (224, 224, 3), 1000)
    assert trainable(network) == published
    assert network.layers[-1].activation is tf_keras.activations.linear
    assert {layer.momentum for layer in batch_norms(network)} == {0.9}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "published"), [("convnext", 28_589_128), ("mobilenetv3_large", 5_483_032)]
)
def test_timms_families_have_their_published_sizes(name, published):
    assert trainable(build(name, (32, 32, 3), 1000)) == published


@pytest.mark.thorough
@pytest.mark.slow
def test_the_options_of_the_large_models_reach_their_layers():
    def rates(network):
        return [layer.rate for layer in network.layers if isinstance(layer, layers.Dropout)]

    net = build("efficientnet", model_name="efficientnet-b1", dropout=0.4, drop_connect=0, l2=0.1)
    assert trainable(net) == 7_794_184 - 990 * 1281
    assert rates(net) == [0.4] and float(sum(net.losses)) > 1
    vgg = build("vgg16", (32, 40, 1), dropout=0.1, bn_momentum=0.5)
    assert rates(vgg) == [0.1, 0.1] and batch_norms(vgg)[0].momentum == 0.5
    assert rates(build("resnet18", dropout=0.2)) == [0.2]


@pytest.mark.parametrize(("padding", "before"), [("torch", 1), ("same", 0)])
def test_a_strided_resnet_convolution_pads_as_asked(padding, before):
    network = build("resnet18", (8, 8, 1), padding=padding)
    convolution = network.get_layer("layer2.0.conv1")
    probe = tf_keras.Model(
        network.input, [network.get_layer("layer1.1").output, convolution.output]
    )
    x, y = probe(np.random.default_rng(0).normal(size=(1, 8, 8, 1)))
    assert x.shape[1] == 8  # the small stem keeps the size
    corner = np.pad(x[0], [(before, 1), (before, 1), (0, 0)])[:3, :3]
    np.testing.assert_allclose(y[0, 0, 0], np.tensordot(corner, convolution.kernel, 3), atol=1e-5)


def test_an_mlp_is_its_dense_layers():
    network = build("mlp", (2, 3, 1), 4, hidden_sizes=[5, 7], activation="tanh")
    x = np.random.default_rng(0).normal(size=(2, 2, 3, 1))
    w1, b1, w2, b2, w3, b3 = network.get_weights()
    expected = np.tanh(np.tanh(x.reshape(2, 6) @ w1 + b1) @ w2 + b2) @ w3 + b3
    assert w2.shape == (5, 7)
    np.testing.assert_allclose(network(x), expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(1, 1, 1), (28, 28, 1), (50, 200, 3)])
def test_the_convnet_takes_any_size_down_to_a_small_map(shape):
    assert max(build("convnet", shape).get_layer("flatten").input.shape[1:3]) <= 4


def test_the_seed_alone_decides_the_weights_and_their_names():
    first, again, other = (named_weights(build("user_code:linear", seed=s)) for s in (1, 1, 2))
    assert list(first) == list(again) == ["dense/kernel", "dense/bias"]
    assert (first["dense/kernel"] == again["dense/kernel"]).numpy().all()
    assert (first["dense/kernel"] != other["dense/kernel"]).numpy().all()


@pytest.mark.parametrize(
    ("name", "params", "expected"),
    [
        ("no_such_module:f", {}, "cannot import"),
        ("user_code:missing", {}, "has no function"),
        ("user_code:linear", {"depth": 1}, "unexpected keyword argument 'depth'"),
        ("user_code:linear", {"activation": "softmax"}, "ends in a softmax"),
        ("user_code:wrong_width", {}, r"logits \[batch, 10\]"),
        ("user_code:not_a_model", {}, "keras or tf_keras"),
    ],
)
def test_a_users_model_that_cannot_work_is_explained(name, params, expected):
    with pytest.raises(UserError, match=expected):
        build(name, **params)


def draw(layer, keys, compiled=False, calls=1):
    network = tf_keras.Sequential([layer])
    replay.make_replayable(network)

    @tf.function(jit_compile=compiled)
    def run(keys):
        with replay.keyed(keys, tf.constant(0, tf.uint32)):
            return [network(tf.ones([len(keys), 5000]), training=True) for _ in range(calls)]

    return np.squeeze(run(tf.constant(keys, tf.uint32)))


def test_dropout_follows_each_examples_key_with_and_without_xla():
    masks = draw(layers.Dropout(0.25), [1, 2, 3, 4])
    np.testing.assert_allclose(np.unique(masks), [0, 1 / 0.75], rtol=1e-6)
    assert (masks == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert np.abs(np.corrcoef(masks) - np.eye(4)).max() < 0.05
    np.testing.assert_array_equal(draw(layers.Dropout(0.25), [4, 2], compiled=True), masks[[3, 1]])


def test_a_layer_that_is_called_twice_draws_twice():
    assert abs(np.corrcoef(draw(layers.Dropout(0.5), [1], calls=2))[0, 1]) < 0.05


def test_noise_that_is_shared_by_the_batch_ignores_the_examples():
    shared = draw(layers.Dropout(0.5, noise_shape=(1, None)), [1, 2])
    np.testing.assert_array_equal(shared, draw(layers.Dropout(0.5, noise_shape=(1, None)), [3, 4]))


def test_gaussian_noise_has_its_mean_and_deviation():
    noisy = draw(layers.GaussianNoise(2.0), [1, 2, 3, 4])
    assert (noisy.mean(), noisy.std()) == pytest.approx((1, 2), abs=0.05)


def test_a_kernel_that_is_wider_than_its_input_has_a_true_gradient_in_bfloat16():
    params = {"stem": "standard", "padding": "same", "init": "model_garden"}
    network = build_network(
        ModelSection(name="resnet18", model_params=params), (16, 16, 3), 3, precision="bfloat16"
    ).model
    kernel = network.get_layer("layer4.0.conv1").kernel  # 3x3, on one pixel
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(network(tf.random.stateless_normal([8, 16, 16, 3], (0, 0))) ** 2)
    is_used = tape.gradient(loss, kernel).numpy().any(axis=(2, 3))
    np.testing.assert_array_equal(is_used, [[0, 0, 0], [0, 1, 0], [0, 0, 0]])
    assert network.get_layer("layer1.0.conv1").compute_dtype == "bfloat16"


@pytest.mark.parametrize(
    ("name", "params", "width", "depths"),
    [
        ("mlp", {"batch_norm": True}, 128, {"dense2/kernel": 1, "bn1/moving_mean": 2}),
        ("convnet", {"filters": [4, 5]}, 5 * 16 * 16, {"bn2/beta": 1, "conv1/kernel": 2}),
        ("vit", {"depth": 2, "width": 24, "patch_size": 16}, 24, {"tokens/position": 3}),
        (
            "resnet18",
            {},
            512,
            {"layer4.1.conv1/kernel": 1, "layer2.0.downsample.1/beta": 6, "bn1/gamma": 9},
        ),
    ],
)
def test_a_network_states_what_it_is_made_of(name, params, width, depths):
    network = network_of(name, **params)
    assert network.head == ["logits/kernel", "logits/bias"]
    assert sorted(name for block in network.blocks for name in block) == sorted(network.weights)
    assert (depths | {"logits/bias": 0}).items() <= network.depths.items()
    assert network.kernels == [name for name in network.weights if name.endswith("/kernel")]
    images = np.random.default_rng(0).normal(size=(2, 32, 32, 3))
    features = network.backbone(images)["features"]
    assert features.shape == (2, width)
    logits = network.logits_of_features(features)
    np.testing.assert_allclose(logits, network.model(images), atol=1e-6)


def test_a_users_model_gets_a_head_and_features_if_it_is_a_graph():
    graph, subclassed = network_of("user_code:linear"), network_of("user_code:Subclassed")
    assert graph.head == ["dense/kernel", "dense/bias"] and graph.features.shape[1] == 32 * 32 * 3
    assert subclassed.weights[subclassed.head[0]].shape == (4, 10) and subclassed.features is None


def test_a_familys_options_are_read_without_tensorflow():
    code = (
        "import sys, classifier; from classifier.config.model import FAMILIES\n"
        "for name in FAMILIES: classifier.load_config(None, [f'model.name={name}'])\n"
        "print({'tensorflow', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code]) == b"set()\n"
