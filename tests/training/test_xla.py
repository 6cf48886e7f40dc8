"""Tests, without a TPU, that XLA and the TPU compiler can compile the steps."""

import itertools
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf
from tensorflow.python.framework import config

import support
from classifier.config.optimizer import DEFAULT_LEARNING_RATES
from classifier.data.batching.pipeline import Pipeline
from classifier.data.sources import embedded
from classifier.evaluation.evaluator import Evaluator
from classifier.planning.plan import make_plan
from classifier.training.trainer import compile_learner

HOOKS = "weight_decay: 0.1, global_clipnorm: 1, lookahead: true, moving_average_decay: 0.9"
SCHEDULES = (
    "constant",
    "exponential, decay_epochs: 1, staircase: true",
    "stepped",
    "cosine",
    "linear",
)


@pytest.fixture(autouse=True)
def _as_on_a_tpu():
    """Other tests turn op determinism on for the process. A TPU job leaves it off."""
    config.disable_op_determinism()


def compiled_steps(*overrides):
    strategy, splits = tf.distribute.get_strategy(), {"train": embedded.synthetic("", 16, 3, 3)}
    experiment = support.config(*overrides)
    splits |= {"unlabelled": splits["train"]} if experiment.unlabelled_dataset.is_stated else {}
    plan = make_plan(experiment, splits, 1, None)
    learner = compile_learner(strategy, plan, "bfloat16", device="TPU")
    learner.prepare_for(plan.timeline.total_steps - 1)
    pipeline = Pipeline(splits["train"], plan.config.train_dataset)
    context = tf.distribute.InputContext()
    steps = {
        learner.train_step: pipeline.for_training(context, seed=0, batch=8, first_step=0),
        (evaluator := Evaluator(strategy, plan.spec, {})).replica_logits: (
            pipeline.for_evaluation(context, batch=8)
        ),
    }
    assert evaluator.network.model.built
    for step, dataset in steps.items():
        assert all(spec.shape.is_fully_defined() for spec in dataset.element_spec.values())
        function = tf.function(step, jit_compile=True)
        yield function.experimental_get_compiler_ir(next(iter(dataset)))(stage="hlo")


def assert_static(program):
    assert "ENTRY" in program and not re.search(r"\[[\d,]*<=\d|\brng\b", program)


@pytest.mark.thorough(usual_cases=["adamw"])
@pytest.mark.parametrize(
    ("optimizer", "schedule"), list(zip(DEFAULT_LEARNING_RATES, itertools.cycle(SCHEDULES)))
)
@pytest.mark.slow
def test_each_optimizer_compiles_with_every_hook(optimizer, schedule):
    for program in compiled_steps(
        f"model={{optimizer: {{name: {optimizer}, {HOOKS}}}, learning_rate: {{name: {schedule}}}}}",
        "model.model_params={dropout: 0.1, batch_norm: true}",
        "train.accumulation_steps=2",
        "train_dataset.augmenter={name: basic, mixup: 1}",
        "model.loss.class_weights=balanced",
    ):
        assert_static(program)


@pytest.mark.slow
def test_the_methods_compile():
    for program in compiled_steps(
        "train={dynamics: true, pruning: {rate: 0.5}, manifold_mixup: {layers: auto}}",
        "unlabelled_dataset.num_examples=16",
    ):
        assert_static(program)


@pytest.mark.thorough(usual_cases=["convnet"])
@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        *("convnet", "vgg16", "user_code:Subclassed"),
        "resnet18, model_params: {depths: [1, 1, 1, 1]}",
        "efficientnet, model_params: {depth_coefficient: 0.1}",
        "vit, model_params: {depth: 2}",
    ],
)
def test_each_model_family_compiles(model):
    mixed = f"train.manifold_mixup.layers={'null' if 'user_code' in model else 'auto'}"
    for program in compiled_steps(f"model={{name: {model}}}", "train_dataset.image_size=32", mixed):
        if "Subclassed" not in model:
            assert "convolution" in program
        assert_static(program)


def check(*overrides):
    offline = ["unshare", "-n"]
    if not Path(sys.prefix, "tpu-check").exists():
        pytest.skip("needs ./run.sh install-tpu-check")
    if subprocess.run([*offline, "true"], check=False).returncode:
        offline = []
    flags = support.command("runtime.precision=auto", *overrides)[-2:]
    command = [Path(sys.executable).with_name("classifier"), "check", *flags]
    return support.finish(support.start([*offline, *command, "--tpu_topology", "v5e:2x2"]))


@pytest.mark.slow
def test_the_tpu_compiler_takes_the_real_step_and_no_data():
    status, out, err = check(
        *support.EVERYTHING, *support.PHOTOS, "train_dataset.num_classes=3", "test_dataset=null"
    )
    assert status == 0, err
    assert (
        "4 x TPU v5" in out
        and "bfloat16" in out
        and "2 a replica" in out
        and "fits in memory" in out
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (
            ["train_dataset.batch_size=32768", "model.model_params.hidden_sizes=[8, 2000000, 8]"],
            "do not fit",
        ),
        (["model.name=user_code:pythonic"], "does not compile"),
    ],
)
def test_what_would_fail_on_a_tpu_is_reported(overrides, expected):
    status, _, err = check(*overrides)
    assert status == 2 and expected in err, err
