"""The `multi_block` and `attentive` heads, in Keras, ONNX Runtime and NumPy, and in a run."""

import concurrent.futures
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from published import write_vit
from scipy.special import expit, softmax

import classifier
import support
from classifier.config.model import HEADS, ModelSection
from classifier.config.tasks import TASKS
from classifier.data import holdout
from classifier.data.examples import Examples
from classifier.data.images.preprocessing import Preprocessing
from classifier.inference import encoder
from classifier.inference.heads import attentive, fitting, linear
from classifier.inference.onnx_session import Session
from classifier.inference.out_of_fold import OutOfFold
from classifier.models import to_onnx
from classifier.models.factory import build_network
from classifier.runs.directory import RunDirectory
from classifier.tasks.objective import HeadProblem
from classifier.workflows.auto import recipes

VIT = {"name": "vit", "model_params": {"depth": 8, "width": 12, "patch_size": 4}}
CONVNET = {"name": "convnet", "model_params": {"filters": [4, 4, 8]}}
PREPROCESSING = Preprocessing((16, 20, 3), (0.5,) * 3, (0.25,) * 3)
PIXELS = np.random.default_rng(0).integers(0, 256, (3, 16, 20, 3), np.uint8)
IMAGES = (PIXELS / 255 - 0.5) / 0.25
FITTED_HEADS = (
    *support.PHOTOS,
    *(f"{key}={value}" for key, value in recipes.head().items()),
    "model={name: null, model_params: null, pretrained: vit}",
    "model.head=[linear, multi_block, attentive]",
)


def randomised(model, heads=HEADS, task="multiclass"):
    section = ModelSection.parse(model | {"head": heads})
    network = build_network(section, PREPROCESSING.shape, 5, task=task)
    random = np.random.default_rng(1)
    for name, weight in network.weights.items():
        if weight.shape.rank == 1:
            weight.assign_add(random.uniform(0.05, 0.3, weight.shape).astype("f4"))
        elif name.startswith(("multi_block", "attentive")):
            weight.assign(random.normal(0, 0.3, weight.shape))
    return network, {name: weight.numpy() for name, weight in network.weights.items()}


def logits_by_definition(network, weights):
    """Returns the logits of each head of the 8-block ViT, from its blocks' outputs."""
    blocks = [network.model.get_layer(f"block{index}").output for index in (1, 3, 5, 7)]
    normed = []
    for x in map(np.asarray, tf_keras.Model(network.model.input, blocks)(IMAGES)):
        x = (x - x.mean(2, keepdims=True)) / np.sqrt(x.var(2, keepdims=True) + 1e-6)
        normed.append(x * weights["norm/gamma"] + weights["norm/beta"])

    def standardised(x, head):
        return (x - weights[f"{head}.standardise/mean"]) * weights[f"{head}.standardise/scale"]

    def dense(x, prefix):
        return x @ weights[f"{prefix}logits/kernel"] + weights[f"{prefix}logits/bias"]

    statistics = [(x[:, 0], x[:, 1:].mean(1), x[:, 1:].max(1), x[:, 1:].std(1)) for x in normed]
    statistics = np.hstack([part for block in statistics for part in block])
    patches = standardised(normed[-1][:, 1:], "attentive")
    attention = softmax(patches @ weights["attentive.pool/queries"], axis=1)
    means = np.einsum("ntq,ntw->nqw", attention, patches).reshape(3, -1)
    return [
        dense(normed[-1][:, 0], ""),
        dense(standardised(statistics, "multi_block"), "multi_block."),
        dense(means, "attentive."),
    ]


@pytest.mark.parametrize(
    ("task", "activate"),
    [("multiclass", lambda x: softmax(x, axis=1)), ("multilabel", expit), ("regression", np.array)],
)
def test_a_list_of_heads_answers_with_the_mean_of_their_definitions(task, activate):
    network, weights = randomised(VIT, task=task)
    expected = np.mean([activate(x) for x in logits_by_definition(network, weights)], axis=0)
    session = Session(to_onnx.convert(network, PREPROCESSING))
    names = ["features", "statistics", "tokens"]
    features = dict(zip(names, session.run(PIXELS, names), strict=True))
    found = {
        "Keras": network.model(IMAGES),
        "the head alone": network.logits_of_features(encoder.JoinedFeatures(features)[:]),
        "ONNX Runtime": session(PIXELS).logits,
        "NumPy": fitting.logits_from_weights(weights, HEADS, TASKS[task].link, features),
    }
    for name, logits in found.items():
        np.testing.assert_allclose(activate(logits), expected, atol=2e-3, err_msg=name)


@pytest.mark.parametrize("model", [CONVNET, VIT | {"model_params": {"depth": 2, "patch_size": 4}}])
def test_other_heads_change_neither_the_backbone_nor_a_bit_of_its_features(model):
    """The feature cache relies on this, since its key leaves the head out."""
    network, weights = randomised(model, ["multi_block", "attentive"])
    plain, _ = randomised(model, ["linear"])
    assert network.blocks[:-1] == plain.blocks[:-1]
    assert all(name.startswith(("multi_block.", "attentive.")) for name in network.head)
    for name in set(plain.weights) - set(plain.head):
        plain.weights[name].assign(weights[name])
    ours, theirs = (Session(to_onnx.convert(n, PREPROCESSING))(PIXELS) for n in (network, plain))
    np.testing.assert_array_equal(ours.features, theirs.features)
    np.testing.assert_allclose(ours.logits, network.model(IMAGES), atol=1e-4)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ({"name": "mlp", "head": "attentive"}, "has no feature map"),
        ({"name": "nets:build", "head": "attentive"}, "needs a built-in model"),
        ({"head": "atentive"}, "Did you mean attentive"),
        ({"head": []}, "is empty"),
    ],
)
def test_a_head_that_cannot_be_built_is_refused(model, words):
    with pytest.raises(ValueError, match=words):
        build_network(ModelSection.parse(model), (8, 8, 3), 2)


@pytest.mark.parametrize("loss", ["softmax", "sigmoids", "squared_error"])
def test_the_attentive_heads_gradients_are_tensorflows(loss):
    random = np.random.default_rng(0)
    shapes = [(6, 5, 4), (16, 4), (2, 32, 3), (2, 1, 3), (6, 32), (2, 6)]
    tokens, *values, dropout, shares = (random.normal(size=s).astype("f4") for s in shapes)
    weights = np.array([1, 2, 3], "f4")
    targets = random.integers(3, size=6) if loss == "softmax" else random.integers(-1, 2, (6, 3))
    parameters = attentive.Parameters(*values)
    passes = [attentive.Pooling(part, parameters.queries) for part in (tokens[:4], tokens[4:])]
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        problem = HeadProblem(loss, targets, weights, np.zeros(6))
        arguments = (np.arange(6), shares, dropout, parameters, passes, pool)
        found = attentive.gradients_of(problem, *arguments)

    queries, kernels, biases = variables = list(map(tf.Variable, values))
    with tf.GradientTape() as tape:
        means = tf.nn.softmax(tf.einsum("qw,ntw->nqt", queries, tokens)) @ tokens
        inputs = tf.transpose(tf.reshape(means, (6, 2, 32)), (1, 0, 2)) * dropout
        logits = inputs @ kernels + biases
        if loss == "softmax":
            smoothed = 0.95 * np.eye(3)[targets] + 0.05 / 3
            losses = -tf.nn.log_softmax(logits) * smoothed * weights[targets, None]
        elif loss == "sigmoids":
            losses = tf.nn.softplus(-logits) * ((targets > 0) * weights)
            losses += tf.nn.softplus(logits) * (targets == 0).astype("f4")
        else:
            losses = tf.square(logits - targets) / 2
        total = tf.reduce_sum(tf.reduce_sum(losses, 2) * shares)
    for ours, expected in zip(found, tape.gradient(total, variables), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-3)


def test_an_attentive_head_finds_one_telling_patch_and_never_sees_its_held_out_fold():
    random = np.random.default_rng(0)
    labels = np.arange(900) % 2
    tokens = random.normal(size=(900, 40, 8))
    tokens[np.arange(900), random.integers(40, size=900), :2] = [[6, 3], [6, -3]] * 450
    is_trained_on = np.arange(900)[None] < 600

    def fit(labels):
        problem = HeadProblem("softmax", labels, np.ones(2), labels)
        return attentive.fit_attentive(problem, tokens.astype("f2"), is_trained_on, seed=0)[0]

    head = fit(labels)
    assert np.mean(head.logits(tokens[600:]).argmax(1) == labels[600:]) > 0.95
    problem = HeadProblem("softmax", labels, np.ones(2), labels)
    (of_means,) = linear.fit_linear(problem, tokens.mean(1), None, is_trained_on)
    assert np.mean(of_means.logits(tokens[600:].mean(1)).argmax(1) == labels[600:]) < 0.8
    np.testing.assert_array_equal(fit(np.where(is_trained_on[0], labels, 0)).kernel, head.kernel)


def test_folds_and_samples_by_content_ignore_names_and_order_and_keep_copies_together():
    pixels = (np.arange(90) % 80).astype("u1").reshape(-1, 1, 1, 1)  # The last ten are copies.
    examples = Examples.from_pixels("", pixels, pixels.ravel() % 4 // 3)
    order = np.random.default_rng(0).permutation(90)
    renamed = Examples.from_pixels("", pixels[order], examples.labels[order])
    folds, others = (
        holdout.folds_of(holdout.linked(each, None, "content"), 5) for each in (examples, renamed)
    )
    assert (folds[order] == others).all() and (folds[80:] == folds[:10]).all()
    assert np.ptp(np.bincount(folds[examples.labels == 1])) <= 1
    small, large = (holdout.sample_by_content(examples, count) for count in (20, 40))
    assert set(small) < set(large) and examples.labels[large].sum() in (9, 10)
    assert sorted(pixels[order][holdout.sample_by_content(renamed, 20)]) == sorted(pixels[small])


def test_cross_validation_is_dropped_for_a_later_key_and_refused_for_a_run_that_trains():
    folds = "train_dataset.cross_validation_folds=3"
    with pytest.raises(ValueError, match="needs a run that only fits a head"):
        support.config(*support.PHOTOS, folds)
    finetuning = support.config(*FITTED_HEADS, folds, "model.finetune.freeze_backbone=false")
    assert finetuning.train_dataset.cross_validation_folds is None


@pytest.mark.slow
def test_a_cross_validated_run_ships_every_head_and_is_scored_out_of_fold(capsys):
    write_vit()
    support.write_photos("photos", count=20)
    Path("photos/red/0.jpg").rename("photos/blue/mislabelled.jpg")
    keys = ("train_dataset.cross_validation_folds=4", "decision.unfamiliar=0.1")
    summary = support.train(*FITTED_HEADS, *keys, exports=True)
    assert "same images are in" not in capsys.readouterr().err
    stored = OutOfFold.stored(RunDirectory("run"))
    labels = support.load(data_dir="photos", validation_fraction=0)["train"].labels
    scores = summary["validation"]
    assert (scores["examples"], scores["out_of_fold"]) == (60, True) and "trained_on" not in scores
    assert 0.8 < scores["accuracy"] == np.mean(stored.logits.argmax(1) == labels) < 1
    assert (
        scores["decision"]["unfamiliar"]
        == np.mean(stored.distances > summary["decision"]["farthest"])
        > 0
    )

    shutil.copytree("photos", "moved")
    for model, data in (("run", None), ("run/export", None), ("run", "photos"), ("run", "moved")):
        found = classifier.evaluate(model, data_dir=data)
        assert found["out_of_fold"] and found["loss"] == pytest.approx(scores["loss"])
    assert "out-of-fold outputs are scored" in capsys.readouterr().err

    # A later change of `decision` is fitted to the stored outputs.
    changed = support.train(*FITTED_HEADS, *keys, "decision.calibrate=true", exports=True)
    temperatures = np.geomspace(0.05, 20, 2000)[:, None, None]
    losses = -np.log(softmax(stored.logits / temperatures, axis=2)[:, range(60), labels]).mean(1)
    expected = temperatures.ravel()[losses.argmin()]
    assert changed["decision"]["temperature"] == pytest.approx(expected, rel=0.01)

    # Each export is verified against the trained model before it is written.
    for name in ("onnx", "tflite"):
        classifier.export("run", format=name)
        assert json.loads(Path(f"run/{name}/classifier.json").read_text())["head"] == list(HEADS)
    (explained,) = classifier.Predictor("run/export").explain("photos/green/1.png")
    assert explained["class_name"] == "green" and explained["heatmap"].ndim == 2

    # `evaluate` reads tokens that the cache holds as float16, and `predict` does not.
    support.write_photos("new", count=4, seed=1)
    files = sorted(Path("new").glob("*/*"))
    answers = classifier.Predictor("run/export").predict(files)
    assert [each["class_name"] for each in answers] == [file.parent.name for file in files]
    chances = [each["probability"] for each in answers]
    loss = classifier.evaluate("run", data_dir="new")["loss"]
    assert loss == pytest.approx(-np.log(chances).mean(), abs=1e-3)

    Path("run/data/out_of_fold.npz").unlink()
    with pytest.raises(ValueError, match=r"out_of_fold\.npz: is missing"):
        classifier.evaluate("run")


@pytest.mark.slow
def test_tokens_stay_within_their_limit_on_disk(monkeypatch, capsys):
    write_vit()
    support.write_photos("photos", count=20)
    monkeypatch.setattr(encoder, "MAX_TOKEN_BYTES", 24 * 4 * 8 * 2)  # 24 images of 4 tokens
    summary = support.train(*FITTED_HEADS, "model.head=attentive")
    assert "fitted to a stratified sample" in capsys.readouterr().err
    cached = sum(int(path.name.split("-")[0]) for path in Path(".cache").rglob("*.rows"))
    assert cached == 2 * (24 + summary["validation"]["examples"])  # the features and the tokens
    with pytest.raises(ValueError, match=r"Set train_dataset\.max_examples to 24"):
        support.train(*FITTED_HEADS, "train_dataset.cross_validation_folds=3", restart=True)
