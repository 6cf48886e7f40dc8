"""Tests loading models in Hugging Face's layout: tiny generated ones, and one from the hub."""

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
from PIL import Image
from published import vit_in_numpy, write_vit
from safetensors.numpy import save_file

import classifier
import support
from classifier.data.images.tf_preprocessing import in_tensorflow
from classifier.errors import RunError, UserError
from classifier.models import factory, weights
from classifier.planning import pretrained
from classifier.runs.spec import Origin

OWN = "model={name: null, pretrained: vit, model_params: null}"


def loaded(name, shape, classes):
    found = pretrained.fetch(name)
    config = classifier.ExperimentConfig(model={"pretrained": name})
    network = factory.build_network(pretrained.adopt(config, found.origin).model, shape, classes)
    weights.load_pretrained(network, found.weights, name, may_keep_head=True)
    return network


def preprocessing_of(name):
    config = classifier.ExperimentConfig(model={"pretrained": name})
    return in_tensorflow(pretrained.adopt(config, pretrained.fetch(name).origin).train_dataset)


def test_a_vit_gives_the_logits_of_its_definition():
    tensors, image = write_vit(), np.random.default_rng(1).normal(size=(8, 8, 3))
    found = loaded("vit", (8, 8, 3), 5).model(image[None])[0]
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


@pytest.mark.slow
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


@pytest.fixture
def hub(monkeypatch):
    """Serves the folder `vit` under any name. `failure` is a status and its code, or `cut`."""

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            file = Path("vit", self.path.rpartition("/")[2])
            usual = (200, "") if file.exists() else (404, "EntryNotFound")
            status, code = server.failure if isinstance(server.failure, tuple) else usual
            data = file.read_bytes() if status == 200 else b""
            self.send_response(status)
            headers = {"X-Error-Code": code, "X-Repo-Commit": "a" * 40, "Content-Length": len(data)}
            for name, value in (headers | {"ETag": hashlib.sha256(data).hexdigest()}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET" and not (server.failure == "cut" and len(data) > 999):
                self.wfile.write(data)

        do_GET = do_HEAD

    write_vit()
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the client's attempts
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        url = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", "hub")
        server.failure = None
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("failure", "kind", "words"),
    [
        ((404, "RepoNotFound"), UserError, "the hub has no such model"),
        ((403, "GatedRepo"), UserError, "is gated. Accept its terms"),
        ((404, "RevisionNotFound"), UserError, "has no revision v9"),
        ((503, ""), RunError, r"not available \(status 503\)"),
        ("cut", RunError, "download of model.safetensors was interrupted"),
    ],
)
def test_each_failure_of_the_hub_has_its_own_message(hub, failure, kind, words):
    hub.failure = failure
    with pytest.raises(kind, match=words):
        pretrained.fetch("google/vit@v9")
    hub.failure = None
    assert pretrained.fetch("google/vit@v9").origin.model["name"] == "vit"


def test_without_a_network_the_cache_serves_and_knows_what_the_hub_lacks(hub):
    Path("vit/preprocessor_config.json").unlink()
    Path("google/photos").mkdir(parents=True)  # This must not hide that owner's models.
    online = pretrained.fetch("google/vit").origin
    hub.shutdown()
    hub.server_close()
    assert pretrained.fetch("google/vit").origin == online
    with pytest.raises(UserError, match="the hub cannot be reached"):
        pretrained.fetch("nobody/nothing")
    with pytest.raises(UserError, match="runs/typo: does not exist"):
        pretrained.fetch("runs/typo")


@pytest.mark.parametrize(
    ("settings", "expected"),  # the normalised value of a pixel of 51
    [
        ({"do_normalize": False}, 0.2),
        ({"do_normalize": False, "do_rescale": False}, 51),
        ({"rescale_factor": 1 / 127.5, "image_mean": [1] * 3, "image_std": [2] * 3}, -0.3),
    ],
)
def test_pixels_are_scaled_as_the_preprocessor_says(settings, expected):
    write_vit()
    Path("vit/preprocessor_config.json").write_text(json.dumps(settings))
    found = preprocessing_of("vit").normalize(tf.fill([3], 51))
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_timms_squash_takes_the_same_share_of_both_sides():
    Path("net").mkdir()
    save_file({"fc.bias": np.zeros(1, "f4")}, "net/model.safetensors")
    data = {"input_size": [3, 8, 8], "crop_pct": 0.8, "crop_mode": "squash"}
    config = {
        "architecture": "resnet18",
        "pretrained_cfg": data | {"mean": [0] * 3, "std": [1] * 3},
    }
    Path("net/config.json").write_text(json.dumps(config))
    rows, columns = np.mgrid[:40, :100]
    photo = np.stack([rows * 6, columns * 2, rows + columns], -1).astype("u1")
    expected = Image.fromarray(photo).resize((10, 10), Image.Resampling.BILINEAR).crop((1, 1, 9, 9))
    found = preprocessing_of("net").from_pixels(tf.constant(photo[None]))[0].numpy()
    assert np.abs(found.astype(int) - expected).mean() < 1


def test_a_model_that_cannot_be_read_is_refused_with_the_nearest_that_can():
    write_vit()
    Path("vit/config.json").write_text('{"architecture": "convnextv2_tiny"}')
    with pytest.raises(UserError, match="The nearest that is: convnext_tiny"):
        pretrained.fetch("vit")


def test_a_published_model_predicts_as_it_is_with_the_names_that_it_lists():
    tensors = write_vit()
    settings = json.loads(Path("vit/config.json").read_text())
    names = {str(index): name for index, name in reversed(list(enumerate("abcde")))}
    Path("vit/config.json").write_text(json.dumps(settings | {"id2label": names}))
    photo = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    expected = scipy.special.softmax(vit_in_numpy(tensors, (photo / 255 - 0.5) / [1, 2, 3]))
    (found,) = classifier.Predictor("vit").predict(photo)
    assert found["class_name"] == "abcde"[expected.argmax()]
    assert found["probability"] == pytest.approx(expected.max(), abs=1e-5)


@pytest.mark.parametrize(
    ("problem_type", "outputs"), [("multi_label_classification", 5), ("regression", 5), (None, 1)]
)
def test_a_published_model_answers_as_its_problem_type_says(problem_type, outputs):
    tensors = write_vit(**{"classifier.weight": (outputs, 8), "classifier.bias": (outputs,)})
    settings = json.loads(Path("vit/config.json").read_text())
    Path("vit/config.json").write_text(json.dumps(settings | {"problem_type": problem_type}))
    photo = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    logits = vit_in_numpy(tensors, (photo / 255 - 0.5) / [1, 2, 3])
    (found,) = classifier.Predictor("vit").predict(photo)
    if problem_type == "multi_label_classification":
        answers = list(found["probabilities"].values())
        np.testing.assert_allclose(answers, scipy.special.expit(logits), atol=1e-5)
        assert found["class_names"] == list(map(str, np.flatnonzero(logits > 0)))
    else:
        np.testing.assert_allclose(found["value"], logits.squeeze(), atol=1e-5)


@pytest.mark.thorough(usual_cases=["multiclass"])
@pytest.mark.slow
@pytest.mark.parametrize("task", ["multiclass", "multilabel", "regression"])
def test_a_fitted_head_ships_whatever_task_the_published_one_had(task):
    write_vit()
    random, rows = np.random.default_rng(0), ["path,label"]
    for number in range(40):
        pixels = random.integers(0, 40, (8, 8, 3), np.uint8) + np.uint8(200 * (number % 2))
        Image.fromarray(pixels).save(f"{number}.png")
        rows.append(f"{number}.png,{['3', '7'][number % 2]}")
    Path("labels.csv").write_text("\n".join(rows))
    keys = {"pretrained": "vit", "finetune": {"fit_head": True}}
    classifier.train_and_eval(
        {
            "task": task,
            "model_dir": "run",
            "model": keys,
            "train_dataset": {"data_dir": "labels.csv"},
            "train": {"callbacks": {"enable_report": False}},
        }
    )
    found = classifier.Predictor("run/export").predict(["0.png", "1.png"])
    if task == "regression":
        assert [each["value"] for each in found] == pytest.approx([3, 7], abs=1)
    else:
        assert [x.get("class_names") or [x["class_name"]] for x in found] == [["3"], ["7"]]


@pytest.mark.parametrize("architecture", ["resnet18", "mobilenetv3_small_100", "convnext_tiny"])
@pytest.mark.parametrize("stated", [{"global_pool": "max"}, {"model_args": {"act_layer": "silu"}}])
def test_a_timm_argument_that_would_change_the_outputs_is_refused(architecture, stated):
    Path("net").mkdir()
    save_file({"fc.bias": np.zeros(1, "f4")}, "net/model.safetensors")
    Path("net/config.json").write_text(json.dumps({"architecture": architecture} | stated))
    with pytest.raises(UserError, match=r"(max|silu) is not supported"):
        pretrained.fetch("net")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "timm/resnet18.a1_in1k",
        "timm/mobilenetv3_small_100.lamb_in1k",
        "timm/efficientnet_b0.ra_in1k",
    ],
)
def test_timms_models_know_a_real_photo(name):
    from sklearn.datasets import load_sample_image

    preprocessing, network = preprocessing_of(name), loaded(name, (224, 224, 3), 1000)
    pixels = preprocessing.from_pixels(tf.constant(load_sample_image("china.jpg")[None]))
    top = np.argsort(network.model(preprocessing.normalize(pixels))[0])[-5:]
    assert 698 in top  # ImageNet's palace; the photo is of the Summer Palace


def test_a_stated_option_beats_the_pretrained_runs_even_at_its_default():
    origin = Origin("", {"name": "mlp", "model_params": {"dropout": 0.5, "batch_norm": True}}, {})
    config = support.config("model={pretrained: run, model_params: {dropout: 0}}")
    adopted = pretrained.adopt(config, origin)
    assert (adopted.model.model_params["dropout"], adopted.model.model_params["batch_norm"]) == (
        0,
        1,
    )
    assert pretrained.adopt(adopted, origin) == adopted
