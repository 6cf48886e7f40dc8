"""Checks each method on a tiny model against its definition in NumPy."""

import numpy as np
import pytest
import scipy.spatial
import scipy.special
import scipy.stats
import tensorflow as tf

import support
from classifier.data.sources import embedded
from classifier.errors import UserError
from classifier.methods.base import Microbatch
from classifier.runtime.randomness import step_key

EXAMPLES = embedded.synthetic("", 20, 3, 3)
X = (EXAMPLES.images.reshape(20, -1) / 255 - 0.5) / 0.25
BATCH = {"images": EXAMPLES.images, "labels": EXAMPLES.labels, "keys": np.arange(20, dtype="i4")}
KERNELS = ("model/dense1/kernel", "model/logits/kernel")
EACH_STEP = "train.checkpoint={every_steps: 1, keep: 99}"


def learner_of(*overrides, splits=("train",)):
    dataset = "train_dataset={image_size: 16, mean: 0.5, std: 0.25, batch_size: 20}"
    learner = support.learner_of(dataset, *overrides, examples=EXAMPLES, splits=splits)
    for method in learner.state.methods:
        method.begin(0)
    return learner


def logits_of(weights, x, mix_input=lambda x: x, mix_hidden=lambda x: x):
    w1, b1, w2, b2 = weights
    return mix_hidden(np.maximum(mix_input(x) @ w1 + b1, 0)) @ w2 + b2


def cross_entropy(logits, targets):
    return -(targets * scipy.special.log_softmax(logits, axis=1)).sum(axis=1).mean()


def test_dynamics_follow_the_weights_of_plain_gradient_descent():
    watched, reported = support.Weights(), "train.callbacks.enable_report=true"
    result = support.train("train.dynamics=true", EACH_STEP, reported, callbacks=[watched])
    names = [f"model/{weight.name[:-2]}" for weight in watched.model.weights]
    saved = [[support.tensors(step=step)[name] for name in names] for step in range(1, 13)]
    w = np.array(
        [np.concatenate([*map(np.ravel, each)]) for each in [watched.first, *saved]], float
    )
    norms = np.linalg.norm(np.diff(w, axis=0), axis=1) / 0.05
    expected = {
        "gradient_norm": norms,
        "cumulative_gradient_norm": norms.cumsum(),
        "vector_difference_norm": np.linalg.norm(w[1:] - w[0], axis=1),
        "cosine_distance": [scipy.spatial.distance.cosine(each, w[0]) for each in w[1:]],
    }
    best = result["best"]
    for name, values in expected.items():
        np.testing.assert_allclose([s[name] for s in support.lines(split="train")], values, 1e-4)
        assert best[name] == pytest.approx(values[best["step"] - 1], rel=1e-4)
    train = embedded.synthetic("train", 48, 3, 3)
    pixels = np.round(tf.image.resize(train.images, (8, 8), antialias=True)) / 255
    x = ((pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)).reshape(48, -1)
    logits = logits_of(saved[best["step"] - 1], x)
    assert best["train_loss"] == pytest.approx(cross_entropy(logits, np.eye(3)[train.labels]), 1e-4)
    assert best["train_accuracy"] == np.mean(logits.argmax(axis=1) == train.labels)
    assert (best["step"], "best/train_loss", pytest.approx(best["train_loss"])) in support.plotted()
    assert "Gradient norm" in support.snapshot("run")["report.html"].decode()


def test_the_gradient_norm_is_taken_before_clipping():
    found = []
    for clip in ("null", 0.001):
        learner = learner_of("train.dynamics=true", f"model.optimizer.global_clipnorm={clip}")
        learner.train_step(BATCH)
        found.append(learner.state.figures()["gradient_norm"])
    assert found[0] == found[1] > 0.01


@pytest.mark.parametrize("scope", ["layer", "global"])
def test_pruning_removes_exactly_the_smallest_weights_even_with_ties(scope):
    rate = "{name: stepped, boundaries: 1, rates: [0, 0.37]}"
    learner = learner_of(f"train.pruning={{rate: {rate}, scope: {scope}}}")
    tied = [np.round(w * 20) / 20 + 0.01 for w in learner.get_weights()]
    learner.set_weights(tied)
    learner.state.methods[0].after_step(1)
    before, after = ([w.ravel() for w in each[::2]] for each in (tied, learner.get_weights()))
    if scope == "global":
        before, after = [np.concatenate(before)], [np.concatenate(after)]
    for old, new in zip(before, after, strict=True):
        assert (new == 0).sum() == round(0.37 * new.size)
        assert np.abs(old[new == 0]).max() <= np.abs(old[new != 0]).min()
    np.testing.assert_array_equal(learner.get_weights()[1], tied[1])


@pytest.mark.slow
def test_zeros_follow_the_ramp_and_stay_zeros_in_every_copy():
    cubic = "{name: cubic, initial: 0.1, final: 0.8, start_epoch: 0.5, end_epoch: 2.5}"
    pruning = f"train.pruning={{every_steps: 2, rate: {{dense1: {cubic}}}}}"
    result = support.train(*support.EVERYTHING, EACH_STEP, pruning, exports=True)
    gone = np.zeros((192, 8), bool)
    for step in range(1, 19):
        saved, epoch = support.tensors(step=step), step // 2 * 2 / 6
        rate = 0.8 - 0.7 * max(1 - (epoch - 0.5) / 2, 0) ** 3 if epoch >= 0.5 else 0
        assert not saved[KERNELS[0]][gone].any() and saved[KERNELS[1]].all()
        gone = saved[KERNELS[0]] == 0
        assert gone.sum() == round(rate * gone.size)
        assert not any(saved[f"{c}/dense1/kernel"][gone].any() for c in ("average", "lookahead"))
    assert (result["best"]["step"], result["best"]["sparsity/dense1"]) == (18, gone.mean())
    exported = tf.saved_model.load("run/export").weights["dense1/kernel"]
    np.testing.assert_array_equal(exported.numpy() == 0, gone)


@pytest.mark.parametrize("layer", ["input", "act1"])
def test_manifold_mixup_adds_the_loss_of_the_mixed_pass(layer):
    options = f"train.manifold_mixup={{layers: {layer}, alpha: 2, beta: 5, clean_weight: 0.3}}"
    learner = learner_of(options)
    weights, targets = learner.get_weights(), np.eye(3)[EXAMPLES.labels]
    own = learner.state.methods[0].draw(Microbatch(BATCH, step_key(0, 0)))[1].numpy()[:, None]

    def mix(values):
        return own * values + (1 - own) * values[np.arange(20) ^ 1]

    clean = logits_of(weights, X)
    mixed = logits_of(weights, X, **{"mix_input" if layer == "input" else "mix_hidden": mix})
    found = learner.train_step(BATCH)
    expected = 0.3 * cross_entropy(clean, targets) + cross_entropy(mixed, mix(targets))
    assert float(found["loss"]) == pytest.approx(expected, rel=1e-5)
    assert float(found["accuracy"]) == pytest.approx(np.mean(clean.argmax(1) == EXAMPLES.labels))


def test_manifold_mixup_draws_its_layers_evenly_and_its_shares_from_the_beta():
    deep = "model.model_params.hidden_sizes=[4, 4, 4]"
    (method,) = learner_of(
        deep, "train.manifold_mixup={layers: auto, alpha: 2, beta: 5}"
    ).state.methods
    layers, own = method.draw(
        Microbatch({"keys": np.arange(90_000, dtype="i4")}, step_key(0, tf.range(90_000)))
    )
    assert method.layers == ["input", "dropout1", "dropout2"]
    assert scipy.stats.chisquare(np.bincount(layers, minlength=3)).pvalue > 0.01
    assert scipy.stats.kstest(own, "beta", (2, 5)).pvalue > 0.01


@pytest.mark.parametrize("temperature", [None, 2])
def test_the_teacher_labels_all_but_the_least_confident(temperature):
    options = f"train.self_training={{temperature: {temperature}, drop_least_confident: 0.15}}"
    learner = learner_of(
        "unlabelled_dataset.num_examples=20", options, splits=("train", "unlabelled")
    )
    taught = logits_of(learner.get_weights(), X)
    learner.set_weights(student := [w + 0.01 for w in learner.get_weights()])
    learner.prepare_for(2)
    targets = scipy.special.softmax(taught / 2, 1) if temperature else np.eye(3)[taught.argmax(1)]
    targets[np.argsort(np.ptp(taught, axis=1))[:3]] = 0
    loss = float(learner.train_step(BATCH)["loss"])
    assert loss == pytest.approx(cross_entropy(logits_of(student, X), targets), rel=1e-4)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["train.pruning.rate={dense: 0.5}"], "Its layers are dense1, logits"),
        (["train.pruning.rate=1"], "less than 1"),
        (["train.pruning.rate={name: stepped, boundaries: 1, rates: [0.5, 0.2]}"], "never returns"),
        (["train.pruning={rate: {dense1: 0.5}, scope: global}"], "Give one rate"),
        (["train.manifold_mixup.layers=act9"], "Use input, flatten, dense1, act1"),
        (["train.manifold_mixup.layers=layer1.0.act1", "model.name=resnet18"], "whole image"),
        (["train.manifold_mixup.layers=auto", "model.name=user_code:Subclassed"], "functional"),
        (["train.manifold_mixup.layers=auto", "train.accumulation_steps=4"], "Make that even"),
        (["train.self_training.temperature=2"], "needs unlabelled_dataset"),
        (["evaluation.monitor=worst/accuracy"], "has no environments"),
    ],
)
def test_what_cannot_work_is_refused_by_name(overrides, words):
    with pytest.raises(UserError, match=words):
        learner_of(*overrides)
