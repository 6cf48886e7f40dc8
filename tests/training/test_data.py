"""Tests every data source, and the handling of class imbalance, in real runs."""

import json
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tf_keras
from sklearn.utils.class_weight import compute_class_weight
from tensorflow.python.framework import config as tf_config

import classifier
import forms
import support
from classifier.data.batching.pipeline import Pipeline
from classifier.data.prepared import PreparedData
from classifier.data.sources import embedded
from classifier.errors import UserError
from classifier.planning.plan import make_plan
from classifier.training.trainer import compile_learner
from datasets import write_records, write_table, write_tfds
from support import EVERYTHING, outcome, train, train_until, write_photos

SOURCES = ("photos", "labels.csv", "records", "tfds/photos/1.0.0", "hub")


@pytest.fixture
def _sources(monkeypatch):
    splits = {
        "train": write_photos("photos/train", count=16),
        "validation": write_photos("photos/val", ["blue", "red"], count=7, seed=1),
    }
    write_table(splits, "labels.csv")
    for name, folder in splits.items():
        photos = [
            forms.Photo(p.stem, p.parent.name, name, p.read_bytes()) for p in folder.glob("*/*")
        ]
        forms.parquet(f"hub/{name}.parquet", photos, ["blue", "green", "red"], rows=5)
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


@pytest.mark.thorough(usual_cases=["hub"])
@pytest.mark.slow
@pytest.mark.usefixtures("_sources")
@pytest.mark.parametrize(
    ("source", "options"),
    [
        (
            "labels.csv",
            "resize: center_crop, augmenter: {name: randaugment, resized_crop: 0.3, mixup: 0.4}",
        ),
        (
            "hub",
            "cache: no, sampling: balanced, augmenter: {erase: 0.5, cutmix: 1, color_jitter: 0.2}",
        ),
    ],
)
def test_files_and_shards_resume_bit_for_bit(source, options):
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


@pytest.mark.slow
def test_input_is_read_ahead_although_the_steps_are_deterministic(monkeypatch):
    """tf.data takes the threads from a dataset with a stateful operation, as reading a file is."""
    support.write_photos("photos")
    read, seen, encoded = threading.Semaphore(0), [], Pipeline._encoded

    def counted(self, item, checksum):
        path = tf.numpy_function(lambda p: read.release() or p, [item], tf.string)
        return encoded(self, tf.ensure_shape(path, []), checksum)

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


@pytest.mark.slow
def test_prepared_data_serves_several_runs_and_changes_no_bit(monkeypatch):
    write_photos("photos")
    data, job = PreparedData(), (*support.PHOTOS, "seed=1")
    train(*job, "model_dir=alone", _prepared=PreparedData())
    train(*support.PHOTOS, "model_dir=first", _prepared=data)
    monkeypatch.setattr(Pipeline, "_encoded", lambda *_: pytest.fail("read again"))
    train(*job, _prepared=data)
    assert outcome() == outcome("alone")


GIVEN = (
    "train_dataset={builder: auto, num_examples: null, num_classes: null}",
    "validation_dataset=null",
)


@pytest.mark.slow
def test_arrays_resume_exactly_and_other_data_is_refused():
    made = embedded.synthetic("", 40, 3, 3)
    data = (made.images, np.array([10, 2, 7])[made.labels])
    train(*GIVEN, "model_dir=unbroken", data=data)
    train_until(3, *GIVEN, data=data)
    with pytest.raises(UserError, match=r"train data: .* changed"):
        train(*GIVEN, data=(data[0], data[1][::-1]))
    with pytest.raises(UserError, match="another experiment"):
        train(*GIVEN)
    best = train(*GIVEN, data=[data[0].astype(int), list(data[1])])["best"]
    assert outcome() == outcome("unbroken")
    scores = classifier.evaluate("run", data=data)
    assert (list(scores["classes"]), scores["loss"]) == (
        ["2", "7", "10"],
        pytest.approx(best["loss"]),
    )
    assert classifier.evaluate("run", data=(data[0][:4] // 2, data[1][:4]))["examples"] == 4
    with pytest.raises(UserError, match="Pass it again as `data=`"):
        classifier.evaluate("run")


@pytest.mark.slow
def test_a_dataframe_and_a_dict_train_the_model_of_their_table():
    write_table({"train": write_photos("photos")}, "labels.csv")
    frame, config = pd.read_csv("labels.csv"), support.config(*GIVEN, support.UNSAVED).to_dict()
    expected = train(
        *GIVEN, support.UNSAVED, "train_dataset.data_dir=labels.csv", "model_dir=table"
    )
    found = classifier.train_and_eval(
        config, data=frame.sample(frac=1).astype({"label": "category"})
    )
    assert found["validation"]["loss"] == expected["validation"]["loss"]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ("photos", "should be a DataFrame"),
        ({"images": 1, "labels": 2}, "images, labels is not train"),
        ((np.zeros((2, 4, 4)), [0, 1]), "should be uint8, not float64"),
        ((np.zeros((2, 3, 4, 4), "u1"), [0, 1]), r"not \[2, 3, 4, 4\]"),
        ((np.zeros((2, 4, 4), "u1"), [0, 1, 1]), "has 2 images"),
        ((np.zeros((2, 4, 4), "u1"), [0, np.nan]), "image 1 has no label"),
        (pd.DataFrame({"path": ["a.jpg"], "label": ["x"]}), "a.jpg is not in"),
    ],
)
def test_wrong_data_from_python_is_explained(data, expected):
    with pytest.raises(UserError, match=expected):
        train(*GIVEN, data=data)


@pytest.mark.slow
def test_a_run_of_format_1_keeps_the_classes_that_it_took_the_splits_for():
    forms.roboflow(forms.photos())
    job = (*GIVEN, "train_dataset={data_dir: data, batch_size: 4}")
    train_until(2, *job, "train_dataset.layout=class_folders")
    stored = json.loads(Path("run/run.json").read_text())
    del stored["reading_rules"], stored["found_tables"], stored["config"]["train_dataset"]["layout"]
    Path("run/run.json").write_text(json.dumps(stored))
    assert train(*job)["status"] == "finished"
    assert list(classifier.evaluate("run")["classes"]) == ["test", "train", "valid"]
