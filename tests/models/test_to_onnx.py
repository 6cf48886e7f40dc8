"""Compares the outputs of the ONNX graph with those of Keras."""

import numpy as np
import pytest

from classifier.config.model import ModelSection
from classifier.data.images.preprocessing import Preprocessing
from classifier.inference.onnx_session import Session
from classifier.models import to_onnx
from classifier.models.factory import build_network

VIT = {"depth": 2, "width": 24, "patch_size": 4}
CONVNEXT = {"depths": [1, 2], "widths": [8, 16]}
MODELS = [
    ("convnet", {"filters": [4, 4, 8], "activation": "swish", "pooling": "average"}),
    ("convnet", {"filters": [4, 8], "activation": "tanh", "batch_norm": False}),
    ("strided_convnet", {}),
    ("mlp", {"batch_norm": True, "activation": "gelu"}),
    ("resnet18", {"depths": [1, 1], "stem": "standard", "padding": "torch"}),
    ("resnet50", {"depths": [1, 1], "stem": "standard", "padding": "same"}),
    ("mobilenetv3_small", {"depth": 0.4, "width": 0.5}),
    ("timm_efficientnet", {"depth": 0.2, "width": 0.25, "padding": "same"}),
    ("vit", VIT),
    ("vit", VIT | {"layer_scale": True, "pooling": "token_and_mean"}),
    ("siglip", VIT),
    ("convnext", CONVNEXT),
]
MEAN, STD = np.array([0.4, 0.5, 0.6]), np.array([0.2, 0.3, 0.25])
PREPROCESSING = Preprocessing((21, 26, 3), tuple(MEAN), tuple(STD))
PIXELS = np.random.default_rng(0).integers(0, 256, (3, 21, 26, 3), np.uint8)


def randomised_network(name, params):
    """Builds a network with random weights, since values such as 0 or 1 would hide a mistake."""
    network = build_network(
        ModelSection.parse({"name": name, "model_params": params}), (21, 26, 3), 5
    )
    random = np.random.default_rng(1)
    for weight in network.model.weights:
        if weight.shape.rank == 1:
            weight.assign_add(random.uniform(0.05, 0.3, weight.shape).astype("f4"))
    for layer in network.batch_norms[:1]:  # Epsilon matters in published models' dead channels.
        layer.moving_variance.assign(0 * layer.moving_variance)
        layer.gamma.assign(layer.epsilon**0.5 * layer.gamma)
    return network, (PIXELS / 255 - MEAN) / STD


@pytest.mark.parametrize(("name", "params"), MODELS)
def test_features_and_logits_are_those_of_keras(name, params):
    network, images = randomised_network(name, params)
    assert to_onnx.can_convert(network)
    written = to_onnx.convert(network, PREPROCESSING)
    assert written.weights.keys() == network.weights.keys()
    found = Session(written)(PIXELS)._asdict()
    in_keras = {"features": network.backbone(images)["features"], "logits": network.model(images)}
    for key, expected in in_keras.items():
        np.testing.assert_allclose(found[key], expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize(("name", "params"), MODELS[-3:])
def test_int8_features_are_near_those_of_keras(name, params):
    network, images = randomised_network(name, params)
    session = Session(to_onnx.convert(network, PREPROCESSING, in_int8=True))
    found = np.concatenate([session(one[None]).features for one in PIXELS])
    assert 1e-5 < np.abs(found - network.backbone(images)["features"]).max() < 0.05
