"""Compares wrapped Keras 3 models with Keras 3 itself, and trains them."""

import csv
import logging
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import classifier
import keras3_code
import support
from classifier.config.model import ModelSection
from classifier.errors import UserError
from classifier.models import replay
from classifier.models.factory import build_network
from classifier.models.probe import probe_logits
from support import outcome, train, train_until


def own_model(name, *keys):
    return (f"model={{name: 'keras3_code:{name}', model_params: null}}", *keys)


def by_name(weights):
    """Keys weights by their layer's name and their own, without the names of models around."""
    return {"/".join(name.split("/")[-2:]): weight for name, weight in weights}


@pytest.mark.parametrize(
    ("name", "side"),
    [("sequence", 8), ("nested", 8), pytest.param("application", 64, marks=pytest.mark.slow)],
)
def test_outputs_gradients_and_statistics_are_those_of_keras_3(name, side):
    function, shape = getattr(keras3_code, name), (side, side, 3)
    network = build_network(ModelSection(name=function), shape, 3)
    replay.make_replayable(network.model)
    reference = function(shape, 3)
    ours, theirs = by_name(network.weights.items()), by_name((w.path, w) for w in reference.weights)
    assert list(ours) == list(theirs)
    for key, weight in theirs.items():
        weight.assign(ours[key].numpy())
    images = np.random.default_rng(0).normal(size=(8, *shape)).astype(np.float32)
    labels, keys = np.arange(8) % 3, tf.constant(np.arange(8), tf.uint32)

    def gradients(model, weights):
        with tf.GradientTape() as tape, replay.keyed(keys, keys[0]):
            losses = keras.losses.sparse_categorical_crossentropy(
                labels, model(images, training=True), from_logits=True
            )
            loss = tf.reduce_mean(losses) + sum(model.losses)
        return loss, tape.gradient(loss, weights)

    # The two draw their masks differently, so Keras 3 is given ours.
    for layer in reference.layers:
        if isinstance(layer, keras.layers.Dropout):
            with replay.keyed(keys, keys[0]):
                (dropout,) = network.model.layers[-1].dropouts
                mask = dropout(tf.ones((8, *layer.output.shape[1:])), training=True).numpy()
            assert set(mask.ravel().round(4)) == {0, np.float32(1 / (1 - layer.rate)).round(4)}
            layer.call = lambda x, training=False, mask=mask: x * mask if training else x
    trained = [key for key in theirs if theirs[key].trainable]
    loss, found = gradients(network.model, [ours[key] for key in trained])
    expected_loss, expected = gradients(reference, [theirs[key].value for key in trained])
    assert float(loss) == pytest.approx(float(expected_loss), abs=1e-4)
    for key, gradient, wanted in zip(trained, found, expected, strict=True):
        np.testing.assert_allclose(gradient, wanted, atol=1e-4, err_msg=key)
    for key, weight in theirs.items():
        np.testing.assert_allclose(ours[key].numpy(), weight.numpy(), atol=1e-5, err_msg=key)
    np.testing.assert_allclose(network.infer(images), reference(images), atol=1e-4)
    assert network.has_linear_head and network.feature_map is not None


@pytest.mark.slow
def test_on_two_replicas_it_resumes_exactly_and_exports_in_every_format():
    job = own_model("sequence", "runtime.num_cpu_devices=2", "model.model_params={noise: 0.1}")
    job += ("model.finetune.freeze_epochs=1", "decision.unfamiliar=0.3")
    train(*job, "model_dir=unbroken")
    train_until(8, *job)
    train(*job, exports=True)
    assert outcome() == outcome("unbroken")
    image = np.random.default_rng(0).integers(0, 256, (8, 8, 3), np.uint8)
    (expected,) = classifier.Predictor("run").predict([image])
    for kind in ("onnx", "tflite"):
        classifier.export("run", format=kind)
        (found,) = classifier.Predictor(f"run/{kind}").predict([image])
        assert found["probability"] == pytest.approx(expected["probability"], abs=1e-3)


@pytest.mark.slow
def test_two_replicas_with_synchronised_batch_norm_train_as_one_does():
    job = own_model("sequence", "model.sync_batch_norm=true", "train.epochs=1")
    train(*job, "model_dir=one")
    train(*job, "runtime.num_cpu_devices=2")
    for name, value in support.tensors("one").items():
        np.testing.assert_allclose(support.tensors()[name], value, atol=1e-5, err_msg=name)


@pytest.mark.slow
def test_a_subclass_draws_new_numbers_at_each_step_and_the_same_after_a_resume(caplog):
    job = own_model("Subclassed", "train.accumulation_steps=2", "runtime.precision=bfloat16")
    logging.getLogger("classifier").addHandler(caplog.handler)
    train(*job, "model_dir=unbroken")
    train_until(4, *job)
    train(*job)
    logging.getLogger("classifier").removeHandler(caplog.handler)
    assert outcome() == outcome("unbroken") and "random numbers" not in caplog.text
    network = build_network(ModelSection(name=keras3_code.Subclassed), (8, 8, 3), 3)
    replay.make_replayable(network.model)
    outputs = []
    for key in (1, 2, 1):
        with replay.keyed(tf.constant([key], tf.uint32), tf.constant(key, tf.uint32)):
            outputs.append(network.model(tf.ones((1, 8, 8, 3)), training=True).numpy().tolist())
    assert outputs[0] == outputs[2] != outputs[1]


@pytest.mark.slow
def test_a_head_is_fitted_to_the_functions_own_frozen_backbone():
    support.write_photos("photos", count=12)
    model = {"name": keras3_code.nested, "finetune": {"freeze_backbone": True, "fit_head": True}}
    model["learning_rate"] = {"name": "constant", "initial_lr": 0}
    dataset = {"data_dir": "photos", "image_size": 8, "validation_fraction": 0.25}
    summary = classifier.train_and_eval(
        {"model_dir": "run", "model": model, "train_dataset": dataset, "train": {"epochs": 1}}
    )
    assert summary["best"]["accuracy"] == 1
    assert classifier.load_config("run/params.yaml").model.name == "keras3_code:nested"
    untrained = build_network(ModelSection(name=keras3_code.nested), (8, 8, 3), 3)
    for name in set(untrained.weights) - set(untrained.head):
        np.testing.assert_array_equal(support.tensors()[f"model/{name}"], untrained.weights[name])


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("softmax", "ends in a softmax"),
        ("rescaling", "expects pixels from 0 to 255"),
        ("preprocess", "rescales its own input"),
        ("contrast", "has a RandomContrast layer.*mean to 0 and train_dataset.std to 0.00392157"),
        ("constraint", "has a constraint on sequential/dense"),
        ("spectral", "changes .*kernel in its forward pass"),
        ("size", r"cannot take images of shape \(8, 8, 3\): .*Build the model from"),
        ("width", r"should return logits \[batch, 3\], not \[batch, 99\]"),
    ],
)
def test_what_cannot_work_is_refused_by_name(fault, words):
    with pytest.raises(UserError, match=f"model.name: keras3_code:faulty .*{words}"):
        train(*own_model("faulty", f"model.model_params={{fault: {fault}}}"))


@pytest.mark.slow
def test_a_run_refuses_its_function_once_that_computes_something_else(monkeypatch):
    job = own_model("being_edited")
    monkeypatch.setenv("ACTIVATION", "relu")
    train_until(3, *job)
    train_until(3, *job)
    monkeypatch.setenv("ACTIVATION", "gelu")
    for use in (
        classifier.evaluate,
        classifier.export,
        classifier.Predictor,
        lambda _: train(*job),
    ):
        with pytest.raises(UserError, match="being_edited has changed since run was trained"):
            use("run")
    monkeypatch.setenv("ACTIVATION", "relu")
    assert train(*job)["status"] == "finished"


def test_a_model_that_answers_at_random_is_never_taken_for_a_changed_one():
    config = support.config("model={name: 'user_code:unruly', model_params: null}")
    dataset = config.train_dataset.replace(num_channels=3, mean=0.5, std=0.5)
    assert probe_logits(config.replace(train_dataset=dataset), 3) is None


def test_a_function_that_no_later_job_could_import_is_refused():
    with pytest.raises(ValueError, match="defined at the top level"):
        ModelSection(name=lambda: None)


def test_callbacks_get_their_events_and_can_stop_the_run():
    counter, log = keras3_code.CountBatches(), keras.callbacks.CSVLogger("log.csv")
    stop = keras.callbacks.EarlyStopping("val_accuracy", min_delta=2, patience=1)
    train("train.epochs=5", callbacks=[counter, log, stop])
    rows = list(csv.DictReader(Path("log.csv").read_text().splitlines()))
    logged = [line["loss"] for line in support.lines(split="validation")]
    assert [float(row["val_loss"]) for row in rows] == pytest.approx(logged)
    assert (len(rows), counter.count) == (2, 12)
    for act, words in (
        (lambda model: model.save("mine.keras"), "cannot save this model"),
        (lambda model: setattr(model.optimizer, "learning_rate", 0), "sets the learning rate"),
    ):
        with pytest.raises(UserError, match=words):
            train("model_dir=other", callbacks=[keras3_code.Act(act)])
    with pytest.raises(UserError, match="ModelCheckpoint cannot save this model"):
        train("model_dir=other", callbacks=[keras.callbacks.ModelCheckpoint("x.keras")])
