"""Used as a library, classifier leaves the caller's process as it found it."""

import concurrent.futures
import random
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from PIL import Image
from tensorflow.python.framework import config as tf_config

import classifier
import support
from classifier.config.user_code import import_named
from classifier.data.images import formats
from classifier.evaluation.evaluator import Evaluator
from classifier.models.keras_engine import KerasEngine
from classifier.runtime import console


@pytest.mark.slow
def test_a_run_keeps_its_switches_to_itself_and_float32_is_exact(monkeypatch, caplog):
    def switches():
        is_tf32 = tf.config.experimental.tensor_float_32_execution_enabled()
        return bool(tf.config.optimizer.get_jit()), tf_config.is_op_determinism_enabled(), is_tf32

    seen, predict = [], Evaluator.outputs
    monkeypatch.setattr(
        Evaluator, "outputs", lambda *a, **k: seen.append(switches()) or predict(*a, **k)
    )
    slow = tf_keras.callbacks.LambdaCallback(on_batch_end=lambda batch, logs: time.sleep(0.02))
    monkeypatch.setattr(tf.get_logger(), "propagate", True)
    with caplog.at_level("WARNING", "tensorflow"):
        support.train("runtime.enable_xla=true", "train={epochs: 1, steps: 9}", callbacks=[slow])
    assert switches() == (False, False, True) and "slow" not in caplog.text

    def draws():
        name = tf_keras.layers.Dense(1).name
        return random.random(), np.random.random(), float(tf.random.uniform([])), name

    def reseed():
        tf_keras.utils.set_random_seed(7)
        tf_keras.backend.reset_uids()
        draws()

    reseed()
    expected = draws()
    reseed()
    classifier.evaluate("run")
    classifier.export("run", format="tflite")
    classifier.Predictor("run").predict(np.zeros((3, 3), np.uint8))
    assert draws() == expected
    # On a GPU, `predict` and `evaluate` run the network through this engine.
    model = classifier.Predictor("run").model
    engine = KerasEngine(model.network.keras, model.spec.config, "float32")
    network = engine._whole_network
    engine._whole_network = lambda images: seen.append(switches()) or network(images)
    engine.outputs(np.zeros((1, 8, 8, 3), np.uint8))
    assert seen == [(True, True, False), (False, False, False)]


def test_pillows_limit_and_the_warning_filters_survive_threads_that_overlap():
    before, steps = (
        (Image.MAX_IMAGE_PIXELS, list(warnings.filters)),
        threading.Barrier(2, timeout=30),
    )

    def first():
        with formats.decoders_prepared():
            steps.wait(), steps.wait()
        steps.wait()

    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(first)
        steps.wait()
        with formats.decoders_prepared():
            steps.wait(), steps.wait()
            assert Image.MAX_IMAGE_PIXELS is None
    assert (Image.MAX_IMAGE_PIXELS, warnings.filters) == before


def test_each_config_gets_the_model_that_lies_beside_it():
    for width in (2, 3):
        Path(f"w{width}").mkdir()
        Path(f"w{width}/beside.py").write_text(f"def net(): return {width}")
        Path(f"w{width}/x.yaml").write_text("model: {name: 'beside:net'}")
    for width in (2, 3, 2):
        config = classifier.load_config(f"w{width}/x.yaml")
        assert import_named(config.model.name, "")() == width


def test_long_work_shows_its_progress(capsys):
    console.show_logs()
    show = console.progress("Features", 100, "images", clock=iter([0, 29, 40]).__next__)
    show(5), show(20)
    assert capsys.readouterr().err == "Features: 20 of 100 images, 160 s left.\n"
