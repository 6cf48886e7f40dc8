"""Models in Hugging Face's layout: tiny ones that the tests write, and one from the hub."""

import hashlib
import http.server
import json
import shutil
import threading
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
import scipy.special
import tensorflow as tf
from safetensors.numpy import save_file

import classifier
import support
from classifier.errors import UserError
from classifier.models import factory, parts, weights
from classifier.runs.tensors import inference_weights
from classifier.training import pretrained

OWN = "model={name: null, pretrained: vit, model_params: null}"


def write_vit(folder="vit", **changes):
    """As transformers saves a ViT: one block, of width 8, for 8x8 images and 5 classes."""
    block = "vit.encoder.layer.0"
    layers = {
        "vit.embeddings.patch_embeddings.projection": (8, 3, 4, 4),
        **{f"{block}.attention.attention.{part}": (8, 8) for part in ("query", "key", "value")},
        f"{block}.attention.output.dense": (8, 8),
        f"{block}.intermediate.dense": (12, 8),
        f"{block}.output.dense": (8, 12),
        **{f"{block}.layernorm_{when}": (8,) for when in ("before", "after")},
        "vit.layernorm": (8,),
        "classifier": (5, 8),
    }
    shapes = {
        **{f"{name}.weight": shape for name, shape in layers.items()},
        **{f"{name}.bias": shape[:1] for name, shape in layers.items()},
        "vit.embeddings.cls_token": (1, 1, 8),
        "vit.embeddings.position_embeddings": (1, 5, 8),
    } | changes
    random = np.random.default_rng(0)
    tensors = {k: random.normal(0, 0.5, s).astype("f4") for k, s in shapes.items() if s}
    Path(folder).mkdir(exist_ok=True)
    save_file(tensors, f"{folder}/model.safetensors")
    sizes = {"hidden_size": 8, "intermediate_size": 12, "patch_size": 4, "image_size": 8}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "layer_norm_eps": 1e-12}
    Path(folder, "config.json").write_text(json.dumps({"model_type": "vit"} | sizes | counts))
    Path(folder, "preprocessor_config.json").write_text('{"size": 8, "image_std": [1, 2, 3]}')
    return tensors


def vit_in_numpy(tensors, image):
    def part(name):
        return next(value for key, value in tensors.items() if key.endswith(name))

    def dense(x, name):
        return x @ part(f"{name}.weight").reshape(-1, x.shape[-1]).T + part(f"{name}.bias")

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return x * part(f"{name}.weight") + part(f"{name}.bias")

    patches = image.reshape(2, 4, 2, 4, 3).transpose(0, 2, 4, 1, 3).reshape(4, -1)
    x = np.vstack([part("cls_token")[0], dense(patches, "projection")])
    x = x + part("position_embeddings")[0]
    q, k, v = (dense(norm(x, "before"), name) for name in ("query", "key", "value"))
    heads = (slice(0, 4), slice(4, 8))
    mixed = [scipy.special.softmax(q[:, h] @ k[:, h].T / 2, axis=1) @ v[:, h] for h in heads]
    x = x + dense(np.hstack(mixed), "attention.output.dense")
    hidden = dense(norm(x, "after"), "intermediate.dense")
    x = x + dense(hidden * scipy.special.ndtr(hidden), "0.output.dense")
    return dense(norm(x, "vit.layernorm")[0], "classifier")


def loaded(name, shape, classes):
    found = pretrained.fetch(name)
    config = classifier.ExperimentConfig(model={"pretrained": name})
    network = factory.build_network(
        pretrained.adopt(config, found.metadata["origin"]).model, shape, classes
    )
    weights.load_pretrained(network, inference_weights(found.tensors()), name, may_keep_head=True)
    return network


def test_a_vit_gives_the_logits_of_its_definition():
    tensors, image = write_vit(), np.random.default_rng(1).normal(size=(8, 8, 3))
    found = loaded("vit", (8, 8, 3), 5)(image[None])[0]
    np.testing.assert_allclose(found, vit_in_numpy(tensors, image), atol=1e-5)


@pytest.mark.parametrize(
    ("override", "is_zero"),
    [
        ("model.optimizer=adamw", True),
        ("model.optimizer=lamb", False),
        ("train.pruning.rate=0.5", False),
    ],
)
def test_a_new_last_layer_starts_at_zero_unless_its_size_counts(override, is_zero):
    write_vit()
    watched = support.Weights()
    with pytest.raises(SystemExit):
        support.train(OWN, override, callbacks=[watched, support.SignalAfter(1, 15)])
    names = [weight.name for weight in watched.model.weights]
    assert (not watched.first[names.index("logits/kernel:0")].any()) == is_zero


def test_positions_are_resized_with_keys_kernel_at_three_quarters():
    grid = np.zeros((4, 1, 1))
    grid[1] = 1
    # At distances of 1.25, 0.75, 0.25, 0.25, 0.75, 1.25, 1.75 and 2.25, worked out by hand.
    expected = np.array([-27, 67, 225, 225, 67, -27, -9, 0]) / 256
    np.testing.assert_allclose(weights.resize_positions(grid, 8, 3)[:, 1, 0], expected, atol=1e-6)
    np.testing.assert_array_equal(weights.resize_positions(grid, 4, 1), grid)


def test_the_weights_choose_the_model_and_a_resume_does_not_need_them():
    write_vit()
    digest = hashlib.sha256(Path("vit/model.safetensors").read_bytes()).hexdigest()
    overrides = (OWN, "train_dataset.image_size=[12, 8]")
    support.train_until(3, *overrides)
    shutil.rmtree("vit")
    support.train(*overrides)
    config = classifier.load_config("run/params.yaml")
    assert (config.model.name, config.train_dataset.std) == ("vit", (1, 2, 3))
    assert json.loads(Path("run/run.json").read_text())["pretrained"]["sha256"] == digest
    assert support.tensors()["model/tokens/position"].shape == (3, 2, 8)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"vit.layernorm.bias": None}, "it has no norm/beta"),
        ({"vit.extra.bias": (2,)}, "it has extra/bias"),
        ({"vit.layernorm.bias": (9,)}, r"norm/beta has shape \(9,\)"),
    ],
)
def test_every_tensor_but_the_heads_is_accounted_for(changes, words):
    write_vit(**changes)
    with pytest.raises(UserError, match=words):
        loaded("vit", (8, 8, 3), 3)


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("config.json", '{"model_type": "swin"}', "its architecture, swin, is not supported"),
        ("config.json", '{"model_type": "vit"}', "is not laid out as a vit"),
        ("config.json", '{"model', "config.json is damaged"),
        ("model.safetensors", "half", "is cut off"),
        ("model.safetensors", None, "has no model.safetensors"),
    ],
)
def test_a_folder_that_cannot_be_used_says_why(file, content, words):
    write_vit()
    Path("vit", file).write_text(content) if content else Path("vit", file).unlink()
    with pytest.raises(UserError, match=f"model.pretrained: vit: .*{words}"):
        pretrained.fetch("vit")


def test_another_architecture_than_that_of_the_weights_is_refused():
    write_vit()
    with pytest.raises(UserError, match=r"model\.name: is mlp, but vit is vit"):
        support.train("model.pretrained=vit")


def test_an_unknown_name_and_no_network_are_told_apart(monkeypatch):
    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as hub:
        url = f"http://127.0.0.1:{hub.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", "hub")
        threading.Thread(target=hub.serve_forever).start()
        try:
            with pytest.raises(UserError, match="the hub gives no such model"):
                pretrained.fetch("nobody/nothing")
        finally:
            hub.shutdown()
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's attempts
    with pytest.raises(UserError, match="the hub cannot be reached"):
        pretrained.fetch("nobody/nothing")


@pytest.mark.slow
def test_timms_resnet_knows_a_real_photo():
    from sklearn.datasets import load_sample_image

    from classifier.data.preprocess import Preprocessing

    name = "timm/resnet18.a1_in1k"
    config = classifier.ExperimentConfig(model={"pretrained": name})
    dataset = pretrained.adopt(config, pretrained.fetch(name).metadata["origin"]).train_dataset
    preprocessing, network = Preprocessing.of(dataset), loaded(name, (224, 224, 3), 1000)
    pixels = preprocessing.from_pixels(tf.constant(load_sample_image("china.jpg")[None]))
    top = np.argsort(network(preprocessing.normalize(pixels))[0])[-5:]
    assert 698 in top  # ImageNet's palace; the photo is of the Summer Palace
    depths = parts.depths_below_head(network)
    layers = ("logits/bias", "layer4.1.conv1/kernel", "layer2.0.downsample.1/beta", "bn1/gamma")
    assert [depths[name] for name in layers] == [0, 1, 6, 9]


def test_a_stated_option_beats_the_pretrained_runs_even_at_its_default():
    origin = {"model": {"name": "mlp", "model_params": {"dropout": 0.5, "batch_norm": True}}}
    config = support.config("model={pretrained: run, model_params: {dropout: 0}}")
    adopted = pretrained.adopt(config, origin | {"dataset": {}})
    assert (adopted.model.model_params["dropout"], adopted.model.model_params["batch_norm"]) == (
        0,
        1,
    )
    assert pretrained.adopt(adopted, origin | {"dataset": {}}) == adopted
