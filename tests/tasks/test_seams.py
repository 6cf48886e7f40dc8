"""A new family and a new task each need their module and a line in a table, and nothing else."""

import sys
import types

import numpy as np
import pytest
import tensorflow as tf
from tf_keras import layers

import classifier
import support
from classifier.config.model import FAMILIES
from classifier.config.section import Section, option
from classifier.config.tasks import TASKS, TaskKeys
from classifier.errors import UserError
from classifier.models.family import Family, Graph
from classifier.tasks.base import Task
from classifier.tasks.objective import Objective
from classifier.tasks.presentation import Presentation
from classifier.tasks.scoring import Scoring


class Options(Section):
    width: int = option(4, "")


def build(name, shape, outputs, options):
    images = layers.Input(shape)
    mixed = layers.Dense(options.width, "tanh", name="mix")(images)
    pooled = layers.GlobalAveragePooling2D()(mixed)
    return Graph(images, [pooled], layers.Dense(outputs, name="logits")(pooled))


class IndexObjective(Objective):
    step_metrics = ("distance",)

    def targets(self, labels):
        return tf.cast(labels[:, None], tf.float32)

    def loss(self, logits, targets):
        return tf.square(logits - targets)[:, 0]

    def measure(self, logits, labels):
        return [tf.abs(logits - self.targets(labels))[:, 0]]


class IndexScoring(Scoring):
    minimised = ("loss", "distance")

    def metrics(self, outputs):
        errors = outputs.logits[:, 0] - outputs.labels
        return {"loss": float(np.mean(errors**2)), "distance": float(np.abs(errors).mean())}


class IndexPresentation(Presentation):
    def answer(self, row, top_k):
        return {"value": float(row["value"][0])}


class Index(Task):
    """Predicts the index of the class, as a number."""

    width, answer_name = 1, "value"
    objective_class = IndexObjective
    scoring_class = IndexScoring
    presentation_class = IndexPresentation

    def activate(self, logits):
        return logits


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    family = types.SimpleNamespace(FAMILY=Family(Options, build))
    monkeypatch.setitem(sys.modules, "classifier.models.families.pointwise", family)
    monkeypatch.setitem(FAMILIES, "pointwise", "pointwise")
    monkeypatch.setitem(sys.modules, "classifier.tasks.index", types.SimpleNamespace(TASK=Index))
    monkeypatch.setitem(TASKS, "index", TaskKeys(("distance",)))


@pytest.mark.slow
def test_they_train_resume_are_scored_reported_exported_and_served():
    support.write_photos("photos/train"), support.write_photos("photos/val", seed=1)
    job = (
        *support.PHOTOS,
        "task=index",
        "model={name: pointwise, model_params: {width: 6}, finetune: {freeze_epochs: 1}}",
        "train={epochs: 4, callbacks: {enable_report: true}}",
    )
    support.train_until(5, *job)
    best = support.train(*job, exports=True)["best"]
    assert best["distance"] == min(line["distance"] for line in support.lines(split="validation"))
    assert support.tensors()["model/logits/kernel"].shape == (6, 1)
    values = [each["value"] for each in classifier.Predictor("run/export").predict("photos/val")]
    expected = np.abs(values - np.repeat(range(3), 8)).mean()
    assert classifier.evaluate("run")["distance"] == pytest.approx(expected, rel=1e-5)
    assert best["distance"] == pytest.approx(expected, rel=1e-5)
    assert b"istance" in support.snapshot("run")["report.html"]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["task=multiclas"], "multiclass"),
        (["task=index", "train.metrics=[top_5]"], "distance"),
        (["evaluation.monitor=distance"], "evaluation.monitor"),
        (["model={name: pointwise, model_params: {widht: 1}}"], "Did you mean width"),
    ],
)
def test_their_keys_are_checked(overrides, words):
    with pytest.raises(UserError, match=words):
        support.config(*overrides)
