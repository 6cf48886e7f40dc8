"""Tests all methods in one run, on one and two replicas, and across stops and resumes."""

import numpy as np
import pytest

import support

# Six labelled steps an epoch for two epochs, then two stages of four steps.
ALL = (
    "model.model_params={hidden_sizes: [8, 6], dropout: 0.2, activation: swish}",
    "model.optimizer={name: momentum, moving_average_decay: 0.5}",
    "train_dataset.environments.upright={examples: [0, 16]}",
    "train_dataset.environments.turned={examples: [16, 48], rotate: [20, 30]}",
    "validation_dataset.environments={upright: {rotate: [0, 0]}, turned: {rotate: [40, 50]}}",
    "unlabelled_dataset={num_examples: 32, environments: {stage: {rotate: [30, 50], parts: 2}}}",
    "train={dynamics: true, manifold_mixup: {layers: auto}}",
    "train.self_training={epochs_per_stage: 2, drop_least_confident: 0.25}",
    "train.pruning={every_steps: 5, rate: {name: cubic, end_epoch: 2.5}}",
    "evaluation.monitor=worst/loss",
)
pytestmark = pytest.mark.slow


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    support.train(*ALL, f"model_dir={(run := tmp_path_factory.mktemp('all') / 'run')}")
    return run


def test_each_stage_ends_with_a_checkpoint_an_evaluation_and_a_new_teacher(unbroken):
    assert [line["step"] for line in support.lines(unbroken, "validation")] == [6, 12, 16, 18, 20]
    for end, teacher_from in ((12, 12), (16, 16), (20, 16)):
        teacher = support.tensors(unbroken, end)["teacher/logits/kernel"]
        np.testing.assert_array_equal(
            teacher, support.tensors(unbroken, teacher_from)["average/logits/kernel"]
        )


def test_stops_inside_a_stage_and_on_its_boundaries_change_nothing(unbroken):
    for steps in (5, 7, 2, 2):
        support.train_until(steps, *ALL)
    support.train(*ALL)
    assert support.outcome() == support.outcome(unbroken)


@pytest.mark.thorough
@pytest.mark.parametrize(
    "devices", ["runtime.num_cpu_devices=2", "train={accumulation_steps: 2, steps_per_loop: 7}"]
)
def test_other_devices_agree(unbroken, devices):
    support.train(*ALL, devices)
    found = support.tensors()
    for name, expected in support.tensors(unbroken).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-5, rtol=1e-6, err_msg=name)
