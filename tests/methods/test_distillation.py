"""Tests distillation's loss, the teacher's input, and a resume without the teacher's run."""

import shutil

import numpy as np
import pytest
from scipy.special import expit, log_softmax, softmax
from scipy.stats import entropy

import support
from classifier.data.sources import embedded
from classifier.errors import UserError
from classifier.tasks.base import make_task

STUDENT_LOGITS, TEACHER_LOGITS = np.random.default_rng(0).normal(0, 2, (2, 5, 3)).astype("f4")
TEACHER = (
    "train_dataset={image_size: 4, mean: 0.2, std: 0.5}",
    "model.model_params.hidden_sizes=[5]",
)


def test_each_tasks_divergence_is_its_definition():
    def found(name):
        return make_task(name, "abc").objective.divergence(STUDENT_LOGITS, TEACHER_LOGITS, 3.0)

    np.testing.assert_allclose(
        found("multiclass"),
        9 * entropy(softmax(TEACHER_LOGITS / 3, 1), softmax(STUDENT_LOGITS / 3, 1), axis=1),
        rtol=1e-4,
    )
    coins = [expit(np.stack([x, -x]) / 3) for x in (TEACHER_LOGITS, STUDENT_LOGITS)]
    np.testing.assert_allclose(found("multilabel"), 9 * entropy(*coins).mean(1), rtol=1e-4)
    np.testing.assert_allclose(
        found("regression"), np.square(STUDENT_LOGITS - TEACHER_LOGITS).mean(1), rtol=1e-5
    )


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    support.train(*TEACHER, f"model_dir={(run := tmp_path_factory.mktemp('teacher') / 'run')}")
    return run


def mlp(weights, prefix, images, side, mean, std):
    x = (images.reshape(-1, side, 16 // side, side, 16 // side, 3).mean((2, 4)) / 255 - mean) / std
    kernels = sorted(name for name in weights if name.startswith(prefix) and "kernel" in name)
    x = np.maximum(
        x.reshape(len(x), -1) @ weights[kernels[0]] + weights[kernels[0][:-6] + "bias"], 0
    )
    return x @ weights[kernels[1]] + weights[kernels[1][:-6] + "bias"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "augmenter", ["none", "{name: basic, crop: 1, rotate: 0, shift: 0, flip: true}"]
)
def test_the_loss_blends_both_terms_and_unlabelled_images_have_one(teacher, augmenter, monkeypatch):
    def flat(split, count, classes, channels):  # so that no resizing or flip changes an image
        found = synthetic(split, count, classes, channels)
        return found.from_pixels(
            "", found.images[:, :1, :1] * np.ones((16, 16, 1), "u1"), found.labels
        )

    synthetic = embedded.synthetic
    monkeypatch.setattr(embedded, "synthetic", flat)
    support.train(
        f"model.distill={{teacher: {teacher}, weight: 0.7, temperature: 3}}",
        "train_dataset={num_examples: 6, batch_size: 10, mean: 0.5, std: 1}",
        f"train_dataset.augmenter={augmenter}",
        "unlabelled_dataset.num_examples=4",
        "model.learning_rate.initial_lr=0",
        "train.epochs=1",
    )
    sets = flat("train", 6, 3, 3), flat("unlabelled", 4, 3, 3)
    images, weights = np.concatenate([each.images for each in sets]), support.tensors()
    student_logits = mlp(weights, "model/", images, 8, 0.5, 1)
    teacher_logits = mlp(
        support.tensors(teacher, support.summary(teacher)["export"]["step"]),
        "model/",
        images,
        4,
        0.2,
        0.5,
    )
    hard = -log_softmax(student_logits, 1)[np.arange(6), sets[0].labels].sum()
    soft = 9 * entropy(softmax(teacher_logits / 3, 1), softmax(student_logits / 3, 1), axis=1).sum()
    assert support.lines()[0]["loss"] == pytest.approx((0.3 * hard + 0.7 * soft) / 10, rel=1e-4)


@pytest.mark.thorough(usual_cases=["augmenter={"])
@pytest.mark.slow
@pytest.mark.parametrize(
    "view",
    ["model.finetune.freeze_backbone=true", "train_dataset.augmenter={name: basic, mixup: 0.4}"],
)
def test_it_resumes_exactly_on_two_replicas_without_the_teachers_folder(teacher, view):
    shutil.copytree(teacher, "big")
    job = (
        "model.distill.teacher=big",
        "unlabelled_dataset.num_examples=16",
        "runtime.num_cpu_devices=2",
        view,
    )
    support.train(*job, "model_dir=unbroken")
    support.train_until(5, *job)
    shutil.rmtree("big"), shutil.rmtree(".cache", ignore_errors=True)
    support.train(*job)
    assert support.outcome() == support.outcome("unbroken")


@pytest.mark.slow
def test_a_teacher_of_other_labels_is_refused(teacher):
    with pytest.raises(UserError, match=r"model\.distill\.teacher: .* Train the teacher on these"):
        support.train(f"model.distill.teacher={teacher}", "train_dataset.num_classes=4")
