"""Every source, and what is done about uneven classes, in real runs."""

import threading

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from sklearn.utils.class_weight import compute_class_weight
from tensorflow.python.framework import config as tf_config

import classifier
import support
from classifier.data import embedded
from classifier.data.pipeline import Pipeline
from classifier.errors import UserError
from classifier.training.plan import make_plan
from classifier.training.trainer import compile_learner
from datasets import write_records, write_table, write_tfds
from support import EVERYTHING, outcome, train, train_until, write_photos

SOURCES = ("photos", "labels.csv", "records", "tfds/photos/1.0.0")


@pytest.fixture
def _sources(monkeypatch):
    splits = {
        "train": write_photos("photos/train", count=16),
        "validation": write_photos("photos/val", ["blue", "red"], count=7, seed=1),
    }
    write_table(splits, "labels.csv")
    write_tfds(splits, "tfds", monkeypatch)
    for name, folder in splits.items():
        write_records(folder, f"records/{name}", named=True, compression="GZIP")


def on(source):
    return (
        *EVERYTHING,
        *support.PHOTOS,
        "test_dataset=null",
        f"train_dataset={{builder: auto, data_dir: {source}}}",
    )


@pytest.mark.slow
@pytest.mark.usefixtures("_sources")
def test_the_same_images_get_the_same_scores_from_every_source():
    expected = train(*on("photos"))["best"]
    for source in SOURCES:
        found = classifier.evaluate("run", data_dir=source)
        assert (found["examples"], found["accuracy"]) == (14, expected["accuracy"])
        assert found["loss"] == pytest.approx(expected["loss"], rel=1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("_sources")
@pytest.mark.parametrize(
    ("source", "options"),
    list(
        zip(
            SOURCES,
            [
                "resize: center_crop, augmenter: {name: randaugment, resized_crop: 0.3}",
                "augmenter: {mixup: 0.4, cutmix: 1, color_jitter: 0.2}",
                "cache: false, sampling: balanced",
                "augmenter: {erase: 0.5}",
            ],
            strict=True,
        )
    ),
)
def test_each_source_resumes_bit_for_bit(source, options):
    job = (*on(source), f"train_dataset={{{options}}}", "evaluation.monitor=macro_f1")
    train(*job, "model_dir=unbroken")
    train_until(8, *job)
    train(*job)
    assert outcome() == outcome("unbroken")
    assert classifier.evaluate("run")["macro_f1"] == support.summary()["best"]["macro_f1"]


@pytest.mark.parametrize("stated", ["balanced", "{0: 3, 2: 0.5}"])
def test_the_loss_weighs_classes_and_mixed_labels(stated):
    examples = embedded.synthetic("", 8, 3, 3)
    config = support.config(f"model.loss.class_weights={stated}", "train_dataset.image_size=16")
    learner = compile_learner(
        tf.distribute.get_strategy(), make_plan(config, {"train": examples}, 1, None), "float32"
    )
    own, labels, others = np.linspace(0, 1, 8, dtype="f4"), examples.labels, examples.labels[::-1]
    weights = compute_class_weight("balanced", classes=np.arange(3), y=labels)
    weights = weights if stated == "balanced" else np.array([3, 1, 0.5])
    odds = np.exp(learner(examples.images))
    targets = (np.eye(3)[labels].T * own + np.eye(3)[others].T * (1 - own)).T
    expected = -(weights * targets * np.log(odds / odds.sum(1, keepdims=True))).sum() / 8
    batch = {
        "images": examples.images,
        "labels": labels,
        "keys": labels,
        "other_labels": others,
        "own_shares": own,
    }
    loss = float(learner.train_step(tf.nest.map_structure(tf.constant, batch))["loss"])
    assert loss == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("model.loss.class_weights={cat: 2}", "class_weights: the class 'cat' is not known"),
        ("train_dataset={batch_size: 7, augmenter: {name: basic, mixup: 1}}", "Make that even"),
    ],
)
def test_what_does_not_fit_the_data_is_refused(override, expected):
    with pytest.raises(UserError, match=expected):
        train(override)


def test_input_is_read_ahead_although_the_steps_are_deterministic(monkeypatch):
    """tf.data takes the threads from a dataset with a stateful operation, as reading a file is."""
    support.write_photos("photos")
    read, seen, encoded = threading.Semaphore(0), [], Pipeline._encoded

    def counted(self, item):
        return encoded(self, tf.numpy_function(lambda p: read.release() or p, [item], tf.string))

    def after_step(batch, logs):
        seen.append(tf_config.is_op_determinism_enabled())
        if len(seen) == 1:  # the next batch of 8 comes while nothing asks for it
            assert all(read.acquire(timeout=30) for _ in range(16))

    monkeypatch.setattr(Pipeline, "_encoded", lambda *a: tf.ensure_shape(counted(*a), []))
    callbacks = [tf_keras.callbacks.LambdaCallback(on_batch_end=after_step)]
    support.train(
        *support.PHOTOS, support.UNSAVED, "train_dataset.cache=false", callbacks=callbacks
    )
    assert seen == [True] * 4
