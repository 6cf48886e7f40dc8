"""Compares three train steps of a softmax regression with the papers' formulas in NumPy."""

import numpy as np
import pytest
import tensorflow as tf

import support
from classifier.data.sources import embedded
from classifier.optim.loss_scale import GROWTH_STEPS, LossScale
from classifier.optim.optimizers import Optimizer
from classifier.planning.plan import make_plan
from classifier.training.trainer import compile_learner

RATE, DECAY, SMOOTHING = 0.05, 0.1, 0.1
norm = np.linalg.norm


def sgd(w, g, decay, slots, t):
    return w - RATE * (g + decay * w)


def momentum(w, g, decay, slots, t):
    slots["m"] = 0.8 * slots.get("m", 0) + g + decay * w
    return w - RATE * slots["m"]


def nesterov(w, g, decay, slots, t):
    slots["m"] = 0.9 * slots.get("m", 0) + g + decay * w
    return w - RATE * (g + decay * w + 0.9 * slots["m"])


def rmsprop(w, g, decay, slots, t):
    g = g + decay * w
    slots["v"] = 0.8 * slots.get("v", 0) + 0.2 * g**2
    slots["m"] = 0.5 * slots.get("m", 0) + RATE * g / np.sqrt(slots["v"] + 1e-3)
    return w - slots["m"]


def moments(g, slots):
    slots["m"] = 0.8 * slots.get("m", 0) + 0.2 * g
    slots["v"] = 0.9 * slots.get("v", 0) + 0.1 * g**2
    return slots["m"], slots["v"]


def adam_direction(g, slots, t):
    m, v = moments(g, slots)  # the form at the end of the paper's section 2
    return np.sqrt(1 - 0.9**t) / (1 - 0.8**t) * m / (np.sqrt(v) + 1e-3)


def adam(w, g, decay, slots, t):
    return w - RATE * adam_direction(g + decay * w, slots, t)


def adamw(w, g, decay, slots, t):
    return w - RATE * (adam_direction(g, slots, t) + decay * w)


def lamb(w, g, decay, slots, t):
    m, v = moments(g, slots)
    direction = m / (1 - 0.8**t) / (np.sqrt(v / (1 - 0.9**t)) + 1e-3) + decay * w
    return w - RATE * (norm(w) / norm(direction) if w.ndim > 1 else 1) * direction


def lars(w, g, decay, slots, t):
    trust = 0.5 * norm(w) / (norm(g) + decay * norm(w)) if w.ndim > 1 else 1
    slots["m"] = 0.9 * slots.get("m", 0) + RATE * trust * (g + decay * w)
    return w - slots["m"]


BETAS = "beta_1: 0.8, beta_2: 0.9, epsilon: 1e-3"
OPTIMIZERS = {
    "name: sgd": sgd,
    "name: momentum, momentum: 0.8": momentum,
    "name: momentum, nesterov: true": nesterov,
    "name: rmsprop, rho: 0.8, momentum: 0.5, epsilon: 1e-3": rmsprop,
    f"name: adam, {BETAS}": adam,
    f"name: adamw, {BETAS}": adamw,
    f"name: lamb, {BETAS}": lamb,
    "name: lars, trust_coefficient: 0.5": lars,
}
HOOKS = (
    ", clipvalue: 0.1, global_clipnorm: 0.5, moving_average_decay: 0.22,"
    " lookahead: true, lookahead_steps: 2, lookahead_alpha: 0.4"
)


@pytest.mark.parametrize("hooks", ["", HOOKS], ids=["plain", "hooks"])
@pytest.mark.parametrize("options", OPTIMIZERS)
def test_three_steps_agree_with_numpy(options, hooks):
    config = support.config(
        "model={name: 'user_code:linear', model_params: {l2: 0.01}}",
        f"model.optimizer={{{options}, weight_decay: {DECAY}{hooks}}}",
        f"model.loss.label_smoothing={SMOOTHING}",
        "train_dataset={image_size: 16, mean: 0.5, std: 0.25}",
    )
    examples = embedded.synthetic("train", 8, 3, 3)
    plan = make_plan(config, {"train": examples}, 1, None)
    learner = compile_learner(tf.distribute.get_strategy(), plan, "float32")
    learner.set_weights([learner.get_weights()[0], np.array([0.3, -0.2, 0.1])])
    for hook in learner.state.hooks:
        hook.start()
    weights = [w.astype(np.float64) for w in learner.get_weights()]
    slow, average, slots = list(weights), list(weights), [{}, {}]
    x = (examples.images.reshape(8, -1) / 255 - 0.5) / 0.25
    targets = np.eye(3)[examples.labels] * (1 - SMOOTHING) + SMOOTHING / 3
    batch = {"images": examples.images, "labels": examples.labels, "keys": np.zeros(8, np.int32)}

    for t in (1, 2, 3):
        odds = np.exp(x @ weights[0] + weights[1])
        p = odds / odds.sum(axis=1, keepdims=True)
        loss = -(targets * np.log(p)).sum() / 8 + 0.01 * (weights[0] ** 2).sum()
        gradients = [x.T @ (p - targets) / 8 + 0.02 * weights[0], (p - targets).mean(axis=0)]
        if hooks:
            gradients = [g.clip(-0.1, 0.1) for g in gradients]
            gradients = [g * min(1, 0.5 / np.hypot(*map(norm, gradients))) for g in gradients]
        parts = zip(weights, gradients, (DECAY, 0), slots, strict=True)
        weights = [OPTIMIZERS[options](*part, t) for part in parts]
        if hooks and t == 2:
            weights = slow = [s + 0.4 * (w - s) for s, w in zip(slow, weights, strict=True)]
        keep = min(0.22, (1 + t) / (10 + t))
        average = [keep * a + (1 - keep) * w for a, w in zip(average, weights, strict=True)]

        learner.train_step(batch)
        assert learner.state.means("line")["loss"] == pytest.approx(loss, rel=1e-4)
        for found, expected in zip(learner.get_weights(), weights, strict=True):
            np.testing.assert_allclose(found, expected, atol=2e-5)
    if hooks:
        np.testing.assert_allclose(
            learner.state.tensors()["average/dense/kernel"], average[0], atol=2e-5
        )


def test_the_loss_scale_halves_at_an_overflow_and_doubles_after_a_calm():
    scale = LossScale()
    scale.adjust(False)
    assert scale.scale.numpy() == 2**14
    scale.good_steps.assign(GROWTH_STEPS - 2)
    scale.adjust(True)
    assert scale.scale.numpy() == 2**14
    scale.adjust(True)
    assert (scale.scale.numpy(), scale.good_steps.numpy()) == (2**15, 0)


@pytest.mark.parametrize("shape", [(3, 3, 2, 5), (4, 9), (6, 6)])
def test_muon_agrees_with_its_polynomial_on_the_singular_values(shape):
    rng = np.random.default_rng(0)
    shapes = {"hidden/kernel": shape, "hidden/bias": shape[-1:], "head/kernel": (5, 3)}
    expected = {name: rng.normal(size=size) for name, size in shapes.items()}
    weights = {name: tf.Variable(w, dtype=tf.float32) for name, w in expected.items()}
    options = support.config(
        f"model.optimizer={{name: muon, momentum: 0.7, weight_decay: {DECAY}, {BETAS}}}"
    ).model.optimizer
    optimizer = Optimizer(
        options, lambda: tf.constant(RATE), weights, {}, ["head/kernel"], ["hidden/bias"]
    )

    def muon(w, g, decay, slots, t):
        slots["m"] = 0.7 * slots.get("m", 0) + g
        matrix = (g + 0.7 * slots["m"]).reshape(-1, shape[-1])
        u, s, v = np.linalg.svd(matrix / norm(matrix), full_matrices=False)
        for _ in range(5):
            s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
        direction = 0.2 * np.sqrt(max(matrix.shape)) * ((u * s) @ v).reshape(shape)
        return w - RATE * (direction + decay * w)

    rules = {
        "hidden/kernel": (muon, DECAY),
        "hidden/bias": (adamw, 0),
        "head/kernel": (adamw, DECAY),
    }
    slots = {name: {} for name in shapes}
    for t in (1, 2, 3):
        gradients = {
            name: rng.normal(size=size).astype(np.float32) for name, size in shapes.items()
        }
        optimizer.apply({name: tf.constant(g) for name, g in gradients.items()})
        for name, (rule, decay) in rules.items():
            expected[name] = rule(expected[name], gradients[name], decay, slots[name], t)
            np.testing.assert_allclose(weights[name], expected[name], atol=2e-5)


def test_muon_only_decays_a_kernel_without_a_gradient():
    weights = {"kernel": tf.Variable(tf.ones((4, 3)))}
    options = support.config(
        f"model.optimizer={{name: muon, weight_decay: {DECAY}}}"
    ).model.optimizer
    Optimizer(options, lambda: tf.constant(RATE), weights, {}, [], []).apply(
        {"kernel": tf.zeros((4, 3))}
    )
    np.testing.assert_allclose(weights["kernel"], 1 - RATE * DECAY, rtol=1e-6)
