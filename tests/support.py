"""Tiny experiments, and ways to look at what they leave."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from PIL import Image

import classifier
from classifier import loading
from classifier.config.files import reading
from classifier.data import manifest
from classifier.data.prepared import PreparedData
from classifier.data.splits import load_splits
from classifier.inference.model import Model
from classifier.planning.plan import make_plan
from classifier.runtime.console import show_logs
from classifier.training import finish as finishing
from classifier.training.trainer import compile_learner

ROOT = Path(__file__).parents[1]
TINY = [
    "model_dir=run",
    "train.callbacks.enable_report=false",
    "runtime.precision=float32",
    "train_dataset={builder: synthetic, num_examples: 48, num_classes: 3, image_size: 8}",
    "train_dataset={batch_size: 8, augmenter: none}",
    "validation_dataset.num_examples=21",
    "model={name: mlp, model_params: {hidden_sizes: [8]}, optimizer: sgd}",
    "model.learning_rate={name: constant, initial_lr: 0.05}",
    "train={epochs: 2, time_history: {log_steps: 1}}",
]
# Everything that a resume could forget. Six steps an epoch, as in TINY.
EVERYTHING = [
    "train_dataset.augmenter={name: basic, flip: true}",
    "model.model_params={hidden_sizes: [8], batch_norm: true, dropout: 0.3}",
    "model.optimizer={name: adamw, moving_average_decay: 0.9, lookahead: true, lookahead_steps: 4}",
    "model.learning_rate={name: cosine, initial_lr: 0.02, warmup_epochs: 0.5}",
    "train={epochs: 3, time_history: {log_steps: 4}}",
    "test_dataset.num_examples=10",
]
_DECODED = {}
UNSAVED = "train.callbacks.enable_checkpoint_and_export=false"


def config(*overrides):
    """TINY, with each override as a layer of its own."""
    return loading.load(None, *(reading.override_layer([item]) for item in (*TINY, *overrides)))


def load(validation=None, known=(), stored=None, task="multiclass", **train):
    """The splits of a `train_dataset` section."""
    show_logs()
    config = classifier.ExperimentConfig(
        task=task, train_dataset=train, validation_dataset=validation
    )
    return load_splits(config.datasets, manifest.known_facts(known), stored)


def train(*overrides, exports=False, **options):
    """The export and decoding take longer than all the rest: one is asked for, and one shared."""
    if "_prepared" not in options:
        options["_prepared"] = PreparedData()
        options["_prepared"].decoded = _DECODED
    with contextlib.nullcontext() if exports else mock.patch.object(finishing, "write_export"):
        return classifier.train_and_eval(config(*overrides), **options)


def train_until(steps, *overrides, number=signal.SIGTERM, **options):
    """Sends this process a real signal after that many steps."""
    with pytest.raises(SystemExit) as stop:
        train(*overrides, callbacks=[SignalAfter(steps, number)], **options)
    assert stop.value.code == 128 + number


class SignalAfter(tf_keras.callbacks.Callback):
    def __init__(self, steps, number):
        super().__init__()
        self.steps, self.number = steps, number

    def on_train_batch_end(self, batch, logs=None):
        self.steps -= 1
        if not self.steps:
            os.kill(os.getpid(), self.number)


class Weights(tf_keras.callbacks.Callback):
    """The model's weights before and after training."""

    def on_train_begin(self, logs=None):
        self.first = self.model.get_weights()

    def on_train_end(self, logs=None):
        self.last = self.model.get_weights()


def lines(run="run", split=None):
    text = (Path(run) / "metrics.jsonl").read_text()
    return [line for line in map(json.loads, text.splitlines()) if split in (None, line["split"])]


def summary(run="run"):
    return json.loads((Path(run) / "summary.json").read_text())


def saved_steps(run="run"):
    return sorted(int(path.name[5:]) for path in Path(run).glob("checkpoints/step-*"))


def tensors(run="run", step=None):
    """Read with TensorFlow's own reader."""
    reader = tf.train.load_checkpoint(f"{run}/checkpoints/step-{step or saved_steps(run)[-1]:08d}")
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


def plotted(run="run"):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    return [
        (event.step, value.tag, value.simple_value)
        for file in sorted(Path(run).glob("tensorboard/events.out.tfevents.0*"))
        for event in LegacyEventFileLoader(str(file)).Load()
        for value in event.summary.value
    ]


def outcome(run="run"):
    """All that the promise covers, timings aside."""
    done = summary(run)
    return {
        "summary": {key: value for key, value in done.items() if "seconds" not in key},
        "last": {name: value.tobytes() for name, value in tensors(run).items()},
        "best": {
            name: value.tobytes() for name, value in tensors(run, done["best"]["step"]).items()
        },
        "log": [line | {"examples_per_second": None} for line in lines(run)],
        "plots": [point for point in plotted(run) if "per_second" not in point[1]],
    }


def exported(run="run"):
    return Path(run, "export/variables/variables.data-00000-of-00001").read_bytes()


def learner_of(*overrides, examples, splits=("train",), precision="float32", **options):
    plan = make_plan(config(*overrides), dict.fromkeys(splits, examples), 1, None)
    return compile_learner(tf.distribute.get_strategy(), plan, precision, **options)


def model_of(spec, weights):
    return Model.of_checkpoint(spec, SimpleNamespace(weights=weights, path="", step=0))


def snapshot(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def write_files(folder, files):
    """Writes what `snapshot` returns."""
    for name, data in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    return folder


def write_photos(folder, classes=("blue", "green", "red"), count=8, seed=0):
    """Noisy photos of assorted sizes, each mostly the colour that names its class."""
    random = np.random.default_rng(seed)
    for name in classes:
        Path(folder, name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            pixels = random.integers(0, 150, (*random.integers(12, 30, 2), 3), np.uint8)
            pixels[..., {"red": 0, "green": 1}.get(name, 2)] += 100
            Image.fromarray(pixels).save(f"{folder}/{name}/{index}.{'png' if index % 2 else 'jpg'}")
    return Path(folder)


PHOTOS = (
    "train_dataset={builder: folder, data_dir: photos, num_examples: null, num_classes: null}",
    "validation_dataset=null",
)


def command(*overrides):
    """The real command for the same experiment as `config`."""
    path = Path(f"config{len(list(Path().glob('config*.yaml')))}.yaml")
    path.write_bytes(reading.dump_config(config(*overrides)))
    return [sys.executable, str(ROOT / "classifier/train.py"), "--config", str(path)]


def start(arguments, **environment):
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), **environment}
    environment.pop("TF_CPP_MIN_LOG_LEVEL")  # as in a user's shell
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(arguments, env=environment, text=True, **pipes)


def finish(process):
    try:
        out, err = process.communicate(timeout=400)
    finally:
        process.kill()
    return process.returncode, out, err


def write_pile(folder="photos", count=12, prefix="", seed=0):
    """Photos without labels, named 0.png and up. Returns the colour of each, by its name."""
    random, colours = np.random.default_rng(seed), {}
    Path(folder).mkdir(parents=True, exist_ok=True)
    for index in range(count):
        pixels = random.integers(0, 60, (16, 16, 3), np.uint8)
        pixels[..., index % 3] += 190
        Image.fromarray(pixels).save(f"{folder}/{prefix}{index}.png")
        colours[f"{prefix}{index}.png"] = ("red", "green", "blue")[index % 3]
    return colours
