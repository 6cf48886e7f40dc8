"""Tests what a run does and what it writes."""

import sys
from pathlib import Path

import numpy as np
import pytest
import tf_keras
from sklearn.metrics import log_loss, top_k_accuracy_score

import classifier
import support
from classifier.data.sources import embedded
from classifier.errors import RunError, UserError
from classifier.inference import encoder
from classifier.runs.metadata import HostState
from classifier.training.stopwatch import Stopwatch
from support import UNSAVED, Weights, lines, saved_steps, train


def linear_probabilities(kernel, bias, examples):
    x = (examples.images / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    odds = np.exp(x.reshape(len(x), -1) @ kernel + bias)
    return odds / odds.sum(axis=1, keepdims=True)


LINEAR = (
    "model={model_params: {hidden_sizes: []}, learning_rate: {initial_lr: 0.002}}",
    "train_dataset={image_size: 16, num_classes: 8}",
)


def test_evaluation_scores_every_example_once_with_the_averaged_weights(monkeypatch):
    done = train(
        *LINEAR,
        "validation_dataset={num_examples: 103, batch_size: 25}",
        "model.optimizer.moving_average_decay=0.9",
        "train.metrics=[accuracy, top_5]",
    )
    state, examples = support.tensors(), embedded.synthetic("validation", 103, 8, 3)
    assert np.abs(state["average/logits/kernel"] - state["model/logits/kernel"]).max() > 1e-4
    p = linear_probabilities(state["average/logits/kernel"], state["average/logits/bias"], examples)
    expected = {
        "loss": log_loss(examples.labels, p),
        "accuracy": top_k_accuracy_score(examples.labels, p, k=1),
        "top_5": top_k_accuracy_score(examples.labels, p, k=5),
        "examples": 103,
        "step": 12,
    }
    assert done["validation"].pop("warnings") == classifier.evaluate("run", "latest")["warnings"]
    assert done["validation"] == pytest.approx(
        expected | {"epoch": 2, "baseline_accuracy": 13 / 103}, rel=1e-5
    )
    monkeypatch.setattr(encoder, "_MOST_BYTES_IN_MEMORY", 0)  # the outputs go to a file
    again = classifier.evaluate("run", "latest")
    assert {key: again[key] for key in expected} == pytest.approx(expected, rel=1e-5)


def test_a_run_writes_its_log_plots_summary_and_config(capsys):
    overrides = (
        "train={epochs: 3, time_history: {log_steps: 4}, tensorboard: {write_model_weights: true}}",
        "model.learning_rate={name: linear, initial_lr: 0.09}",
        "evaluation.epochs_between_evals=2",
        "test_dataset.num_examples=10",
    )
    done = train(*overrides, exports=True)
    assert [(line["split"][:2], line["step"]) for line in lines()] == [
        *[("tr", 4), ("tr", 8), ("tr", 12), ("va", 12), ("tr", 16), ("va", 18), ("te", 18)]
    ]
    rates = [0.09 * (18 - (step - 1)) / 18 for step in (4, 8, 12, 16)]
    assert [line["learning_rate"] for line in lines(split="train")] == pytest.approx(rates)
    plots = support.plotted()
    assert [v for _, tag, v in plots if tag == "train/learning_rate"] == pytest.approx(rates)
    assert [step for step, tag, _ in plots if tag == "weights/logits/kernel"] == [6, 12, 18]
    stored = support.summary()
    assert stored.items() <= done.items()
    assert done["accuracy_top_1"] == stored["validation"]["accuracy"]
    assert done["avg_exp_per_second"] == pytest.approx(18 * 8 / stored["training_seconds"])
    assert [moment.batch_index for moment in done["step_timestamp_log"]] == [4, 8, 12, 16]
    assert (done["status"], done["step"], done["epoch"], done["test"]["examples"]) == (
        "finished",
        18,
        3,
        10,
    )
    assert len(done["epoch_seconds"]) == 3 and done["evaluation_seconds"] > 0
    assert sum(done["epoch_seconds"]) == pytest.approx(done["training_seconds"], abs=0.01)
    assert "\x1b" not in capsys.readouterr().err

    before = support.snapshot("run")
    again = classifier.train_and_eval(classifier.load_config("run/params.yaml"))
    assert stored.items() <= again.items()
    assert "already finished" in capsys.readouterr().err
    assert support.snapshot("run") == before


@pytest.mark.slow
def test_each_callback_has_a_switch():
    train(UNSAVED, "train.callbacks={enable_tensorboard: false, enable_metrics_log: false}")
    assert {path.name for path in Path("run").iterdir()} == {
        "run.json",
        "params.yaml",
        "summary.json",
        "data",
    }
    done = train(
        "model_dir=b",
        "train={callbacks: {enable_time_history: false, enable_keep_best: false}}",
        "train.tensorboard={track_lr: false, profile_steps: [2, 3]}",
        "evaluation.steps=2",
    )
    assert saved_steps("b") == [12]
    assert "examples_per_second" not in lines("b")[0] and "training_seconds" not in done
    assert not [tag for _, tag, _ in support.plotted("b") if "rate" in tag]
    assert list(Path("b/tensorboard").rglob("*.xplane.pb"))
    assert (done["validation"]["examples"], done["validation"]["partial"]) == (16, True)


@pytest.mark.slow
def test_skip_eval_scores_nothing_and_exports_the_latest():
    done = train(
        "evaluation.skip_eval=true", "test_dataset.num_examples=5", "train.steps=4", exports=True
    )
    assert {line["split"] for line in lines()} == {"train"}
    assert (done["validation"], done["export"]["step"]) == (None, 8)


class Spoil(tf_keras.callbacks.Callback):
    """Ruins the model in the second epoch."""

    def on_epoch_begin(self, epoch, logs=None):
        if epoch:
            self.model.set_weights([weight * 0 for weight in self.model.get_weights()])


@pytest.mark.slow
def test_the_best_model_outlives_pruning_and_is_the_one_tested_and_exported():
    done = train(
        "train={epochs: 9, early_stopping: {patience: 2}}",
        "train.checkpoint={every_steps: 4, at_steps: [3], keep: 2}",
        "test_dataset.num_examples=30",
        callbacks=[Spoil()],
        exports=True,
    )
    assert (done["step"], done["stopped_early"]) == (18, True)
    assert saved_steps() == [3, 6, 16, 18]
    assert done["best"]["step"] == done["export"]["step"] == done["test"]["checkpoint_step"] == 6
    assert done["test"]["accuracy"] > 0.5 > done["validation"]["accuracy"]


def test_a_tie_goes_to_the_later_model_but_is_no_improvement():
    host = HostState(0)
    for step, loss in enumerate([0.5, 0.3, 0.28, 0.28, 0.4]):
        host.note_evaluation({"step": step, "loss": loss}, "loss", -1, min_delta=0.05)
    assert (host.best["step"], host.stale_evaluations) == (3, 3)


def test_users_callbacks_see_ordinary_epochs_and_can_end_the_run():
    seen = []

    class Watch(tf_keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            seen.append(f"begin {epoch}")

        def on_train_batch_end(self, batch, logs=None):
            seen.append(batch)

        def on_epoch_end(self, epoch, logs=None):
            seen.append(logs)
            self.model.stop_training = epoch == 1

    custom = "train.callbacks.custom=[{name: 'user_code:Note', path: note.txt, loud: no}]"
    done = train(UNSAVED, custom, "train={epochs: 5, steps: 2}", callbacks=[Watch()])
    assert [item for item in seen if not isinstance(item, dict)] == [
        "begin 0",
        0,
        1,
        "begin 1",
        0,
        1,
    ]
    assert seen[-1]["loss"] == pytest.approx(np.mean([x["loss"] for x in lines(split="train")[2:]]))
    assert seen[-1]["val_accuracy"] == done["validation"]["accuracy"]
    assert (done["step"], done["stopped_early"]) == (4, True)
    assert Path("note.txt").read_text() == "False"


def test_a_callback_that_sets_the_rate_is_refused():
    with pytest.raises(UserError, match=r"ReduceLROnPlateau .* model\.learning_rate"):
        train(callbacks=[tf_keras.callbacks.ReduceLROnPlateau()])


@pytest.mark.slow
def test_batch_norm_statistics_are_usable_after_a_short_run():
    done = train(UNSAVED, "model.name=convnet", "train={epochs: 1, steps: 60, time_history: null}")
    assert done["validation"]["accuracy"] > 0.95


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.slow
def test_low_precision_trains_near_float32(precision):
    exact, rounded = Weights(), Weights()
    train(UNSAVED, *LINEAR, "model_dir=a", callbacks=[exact])
    train(UNSAVED, *LINEAR, f"runtime.precision={precision}", callbacks=[rounded])
    moved = np.abs(exact.last[0] - exact.first[0]).max()
    assert 0 < np.abs(rounded.last[0] - exact.last[0]).max() < 0.1 * moved
    assert tf_keras.mixed_precision.global_policy().name == "float32"


@pytest.mark.slow
def test_eager_execution_gives_the_same_weights():
    traced, eager = Weights(), Weights()
    train(UNSAVED, "model_dir=a", callbacks=[traced])
    train(UNSAVED, "runtime.run_eagerly=true", callbacks=[eager])
    assert eager.model.run_eagerly
    np.testing.assert_allclose(eager.last[0], traced.last[0], atol=1e-6)


def test_a_loss_that_is_not_finite_fails_the_run_and_saves_nothing_more():
    class Poison(tf_keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch:
                self.model.set_weights([weight * np.nan for weight in self.model.get_weights()])

    with pytest.raises(RunError, match=r"not finite at step 7.*initial_lr"):
        train("train={time_history: null, checkpoint: {every_minutes: 1e-9}}", callbacks=[Poison()])
    assert support.summary()["status"] == "failed"
    assert saved_steps() == [4, 5, 6]
    assert all(np.isfinite(value).all() for value in support.tensors().values())


def test_what_is_valid_but_surprising_gets_a_warning(capsys):
    train(
        UNSAVED,
        "model={name: 'user_code:unruly', learning_rate: {warmup_epochs: 5}}",
        "train_dataset.batch_size=64",
    )
    warnings = [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]
    warnings = [line for line in warnings if "commonest class" not in line]
    expected = ["warm-up of 5", "repeats some", "sluggish", "layer shaky draws random", "too few"]
    assert all(words in line for words, line in zip(expected, warnings, strict=True))


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    train(UNSAVED)
    shown = capsys.readouterr().err
    assert "━" in shown and "images/s" in shown and "left" in shown and "Step 1/12" not in shown


def test_speed_leaves_out_tracing_and_evaluation():
    host = HostState(0)
    watch = Stopwatch(host, batch_size=10, clock=iter([0, 5, 6, 16, 18]).__next__)
    watch.record_training(1, epoch=0)
    watch.record_training(2, epoch=0)
    watch.record_evaluation()
    watch.record_training(4, epoch=1)
    assert watch.examples_per_second == 6 * 10 / 3
    assert (host.epoch_seconds, host.evaluation_seconds) == ([6, 2], 10)


@pytest.mark.slow
def test_a_users_layer_may_branch_on_a_tensor():
    Path("branching.py").write_text(
        """
import tensorflow as tf, tf_keras

class Tamed(tf_keras.layers.Layer):
    def call(self, x):
        if tf.reduce_max(x) > 1e6:
            x = tf.tanh(x)
        return x

def net(input_shape, num_classes):
    layers = [Tamed(), tf_keras.layers.Flatten(), tf_keras.layers.Dense(num_classes)]
    return tf_keras.Sequential([tf_keras.Input(input_shape), *layers])
"""
    )
    summary = support.train("model={name: 'branching:net', model_params: null}", exports=True)
    assert summary["status"] == "finished" and Path("run/export/saved_model.pb").exists()
