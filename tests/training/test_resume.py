"""A run that is stopped at any moment and then resumed ends with the same model."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from PIL import Image
from tensorflow.python.eager import context

import classifier
import support
from classifier.config.model import HEADS, ModelSection
from classifier.config.optimizer import DEFAULT_LEARNING_RATES
from classifier.data.sources import embedded
from classifier.errors import RunError, UserError
from classifier.models.factory import build_network
from datasets import write_records
from processes import Forked
from support import EVERYTHING, PHOTOS, Weights, lines, outcome, saved_steps, train, train_until

OFTEN = "train.checkpoint={every_steps: 2, keep: 3}"


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """Makes an uninterrupted run, and one stopped at step 10 with checkpoints at 6, 8 and 10."""
    folder = tmp_path_factory.mktemp("runs")
    train(*EVERYTHING, f"model_dir={folder}/unbroken", exports=True)
    train_until(10, *EVERYTHING, OFTEN, f"model_dir={folder}/stopped")
    return folder


@pytest.fixture
def unbroken(runs):
    return outcome(runs / "unbroken")


@pytest.fixture
def stopped(runs):
    return shutil.copytree(runs / "stopped", Path("run"))


@pytest.mark.slow
def test_stops_in_an_epoch_at_its_end_and_in_evaluation_change_nothing(runs, unbroken):
    class InEvaluation(tf_keras.callbacks.Callback):
        def on_test_begin(self, logs=None):
            os.kill(os.getpid(), signal.SIGTERM)

    def callers(number, frame):
        raise AssertionError("the trainer should have taken this signal")

    before = signal.signal(signal.SIGUSR1, callers)
    train_until(3, *EVERYTHING, number=signal.SIGUSR1)
    assert signal.signal(signal.SIGUSR1, before) is callers
    assert (support.summary()["status"], saved_steps()) == ("stopped", [3])
    train_until(3, *EVERYTHING, number=signal.SIGINT)
    assert (saved_steps(), lines(split="validation")) == ([3, 6], [])
    train_until(1, *EVERYTHING)
    with pytest.raises(SystemExit):
        train(*EVERYTHING, callbacks=[InEvaluation()])
    train(*EVERYTHING, "train.steps_per_loop=1", exports=True)
    assert outcome() == unbroken and support.exported() == support.exported(runs / "unbroken")


@pytest.mark.slow
def test_max_minutes_saves_and_exits_with_75(stopped, unbroken):
    with pytest.raises(SystemExit) as stop:
        train(*EVERYTHING, "train.max_minutes=1e-9")
    assert (stop.value.code, saved_steps()[-1]) == (75, 11)
    train(*EVERYTHING)
    assert outcome() == unbroken


@pytest.mark.thorough(usual_cases=["own model"])
@pytest.mark.parametrize(
    "overrides",
    [
        (
            "model.name=user_code:Subclassed",
            "runtime.precision=bfloat16",
            *PHOTOS,
            "test_dataset=null",
        ),
        ("runtime={num_cpu_devices: 2, precision: float16}", "model.optimizer.lookahead_steps=3"),
        ("train={epochs: 30, early_stopping: {patience: 2, min_delta: 0.9}}",),
    ],
    ids=["own model on photos", "two replicas in float16", "patience"],
)
@pytest.mark.slow
def test_other_kinds_of_run_resume_bit_for_bit(overrides, capsys):
    support.write_photos("photos", count=18)
    train(*EVERYTHING, *overrides, "model_dir=unbroken")
    train_until(14, *EVERYTHING, *overrides)
    train(*EVERYTHING, *overrides)
    assert outcome() == outcome("unbroken")
    warnings = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    assert all("too few" in line or "commonest class" in line for line in warnings)


def cut_off(folder):
    data = folder / "state.data-00000-of-00001"
    data.write_bytes(data.read_bytes()[:100])


def alter(folder):
    metadata = folder / "metadata.json"
    metadata.write_text(
        metadata.read_text().replace('"stale_evaluations": 0', '"stale_evaluations": 1')
    )


def half_delete(folder):
    (folder / "metadata.json").unlink()


@pytest.mark.parametrize(("damage", "step"), [(cut_off, 10), (alter, 10), (half_delete, 10)])
@pytest.mark.slow
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(
    damage, step, stopped, unbroken, capsys
):
    damage(stopped / f"checkpoints/step-{step:08d}")
    (stopped / "metrics.jsonl").write_text('{"torn')
    train(*EVERYTHING)
    shown = capsys.readouterr().err
    assert "warning" in shown and "Resuming at step 8" in shown
    assert list(stopped.glob("checkpoints/set-aside/*step-00000010/state.index"))
    assert outcome() == unbroken


@pytest.mark.slow
def test_a_damaged_best_is_trained_again_from_before_it(unbroken, capsys):
    train_until(10, *EVERYTHING, "train.checkpoint.at_steps=[2]")
    cut_off(Path("run/checkpoints/step-00000006"))
    train(*EVERYTHING)
    assert "Resuming at step 2" in capsys.readouterr().err
    assert outcome() == unbroken


@pytest.mark.parametrize("damage", [cut_off, shutil.rmtree])
def test_a_run_with_no_whole_checkpoint_never_starts_again_in_silence(damage, stopped):
    for folder in list(stopped.glob("checkpoints/step-*")):
        damage(folder)
    before = support.snapshot("run")
    for _ in range(2):
        with pytest.raises(UserError, match=r"no checkpoint is whole.*restart=True"):
            train(*EVERYTHING)
    assert support.snapshot("run") == before


def test_a_newer_format_is_refused_and_left_alone(stopped):
    metadata = stopped / "checkpoints/step-00000010/metadata.json"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | {"format": 2}))
    with pytest.raises(UserError, match="newer classifier"):
        train(*EVERYTHING)
    assert saved_steps() == [6, 8, 10]


def test_another_config_is_refused_and_restart_deletes_nothing(stopped):
    before = support.snapshot("run")
    with pytest.raises(
        UserError, match=r"(?s)seed: 0 -> 1.*model_dir.*restart=True.*init_checkpoint"
    ):
        train(*EVERYTHING, "seed=1")
    assert support.snapshot("run") == before
    assert train("seed=1", restart=True)["step"] == 12
    assert support.snapshot("run/earlier/1") == before


@pytest.mark.slow
def test_moved_data_is_the_same_data_but_changed_data_is_not():
    photos = support.write_photos("photos")
    train_until(1, *PHOTOS)
    kept = (photos / "red/0.jpg").read_bytes()
    shutil.copy(photos / "blue/0.jpg", photos / "red/0.jpg")
    with pytest.raises(UserError, match=r"data: 1 changed \(red/0\.jpg\)"):
        train(*PHOTOS)
    (photos / "red/0.jpg").write_bytes(kept)
    assert (
        train(*PHOTOS, f"train_dataset.data_dir={photos.rename('moved')}")["status"] == "finished"
    )


@pytest.mark.thorough(usual_cases=["lambda"])
@pytest.mark.parametrize("spoil", [Path.unlink, lambda path: path.write_text("junk")])
@pytest.mark.slow
def test_a_photo_that_goes_bad_is_named_after_a_save(spoil):
    photos = support.write_photos("photos", count=60)
    kept = shutil.copytree(photos, "kept")

    class Spoil(tf_keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            for path in photos.glob("red/*"):
                spoil(path)

    job = (*EVERYTHING, *PHOTOS, "test_dataset=null", "train_dataset.cache=false", "train.epochs=1")
    with pytest.raises(UserError, match=r"red/\d+"):
        train(*job, callbacks=[Spoil()])
    assert saved_steps() == [support.summary()["step"]]
    shutil.copytree(kept, photos, dirs_exist_ok=True)
    train(*job)
    train(*job, "model_dir=unbroken")
    assert outcome() == outcome("unbroken")


@pytest.mark.parametrize("restart", [False, True])
def test_a_folder_that_is_no_run_is_left_alone(restart):
    Path("run/checkpoints").mkdir(parents=True)
    Path("run/checkpoints/thesis.tex").write_text("mine")
    with pytest.raises(UserError, match="not a run directory"):
        train(restart=restart)
    assert support.snapshot("run") == {"checkpoints/thesis.tex": b"mine"}


@pytest.mark.parametrize(
    ("path", "expected"), [("nope://b/r", "no file system"), ("file/r", "cannot write")]
)
def test_a_place_that_cannot_be_written_is_refused_at_the_start(path, expected):
    Path("file").touch()
    with pytest.raises(UserError, match=expected):
        train(f"model_dir={path}")


@pytest.mark.slow
def test_more_epochs_go_on_from_a_finished_run():
    train("test_dataset.num_examples=5", "train.epochs=1", exports=True)
    train("test_dataset.num_examples=5", exports=True)
    train("test_dataset.num_examples=5", "model_dir=unbroken", exports=True)
    assert outcome() == outcome("unbroken") and support.exported() == support.exported("unbroken")


def test_other_hardware_gets_a_warning(stopped, capsys):
    train_until(1, *EVERYTHING, "runtime.precision=bfloat16")
    assert 'precision: "float32" -> "bfloat16"' in capsys.readouterr().err


SWITCH = (
    "train_dataset={num_examples: 256, batch_size: 64}",
    "model.optimizer=momentum",
    "model.learning_rate={name: stepped, initial_lr: 0.01, scale_by_batch_size: 0.03125}",
    "model.learning_rate={warmup_epochs: 6, boundaries: [7], multipliers: [1, 0.1]}",
)


@pytest.mark.thorough(usual_cases=["True"])
@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.slow
def test_a_batch_switch_keeps_the_epoch_and_follows_or_freezes_the_rate(freeze):
    train(*SWITCH, "model_dir=large", "train.epochs=5")
    small = (
        *SWITCH,
        "train_dataset.batch_size=16",
        f"train={{epochs: 8, init_checkpoint: large, freeze_lr: {freeze}}}",
    )
    train_until(21, *small)
    shutil.rmtree("large")  # a resume no longer needs it
    train(*small)
    peak = 0.01 * (64 if freeze else 16) / 32
    expected = {t + 1: peak * (t / 96 if t < 96 else 1 if t < 112 else 0.1) for t in range(80, 128)}
    assert [line["step"] for line in lines(split="train")] == list(expected)
    assert {x["step"]: x["learning_rate"] for x in lines(split="train")} == pytest.approx(expected)


def test_an_init_checkpoint_brings_the_whole_optimizer(runs):
    train(*EVERYTHING, f"train.init_checkpoint={runs}/stopped/checkpoints/step-00000006")
    found, expected = support.tensors(), support.tensors(runs / "unbroken")
    np.testing.assert_equal(found, expected)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("train.init_checkpoint=nowhere", "init_checkpoint: nowhere: does not exist"),
        (
            "model.model_params.hidden_sizes=[9]",
            r"dense1/kernel has shape \(192, 8\) there and \(192, 9\)",
        ),
        ("model.optimizer=sgd", "trained with adamw, not sgd"),
        ("train.epochs=1", "already at epoch 1.66"),
    ],
)
def test_an_init_checkpoint_that_does_not_fit_is_explained(override, expected, runs):
    with pytest.raises(UserError, match=expected):
        train(*EVERYTHING, f"train.init_checkpoint={runs}/stopped", override)
    assert not Path("run").exists()


@pytest.mark.slow
def test_pretrained_weights_come_without_their_head_or_epoch(runs):
    weights, source = Weights(), runs / "unbroken"
    overrides = (f"model.pretrained={source}", "train_dataset.num_classes=5", support.UNSAVED)
    train(*EVERYTHING, *overrides, callbacks=[weights])
    best = support.tensors(source, support.summary(source)["best"]["step"])
    np.testing.assert_array_equal(weights.first[0], best["average/dense1/kernel"])
    assert (weights.first[-1].shape, lines()[0]["step"]) == ((5,), 4)


@pytest.mark.slow
def test_a_moved_run_is_evaluated_and_exported_from_its_own_folder(runs):
    shutil.copytree(runs / "unbroken", "elsewhere")
    shutil.rmtree("elsewhere/export")
    classifier.train_and_eval(classifier.load_config("elsewhere/params.yaml"))
    assert outcome("elsewhere") == outcome(runs / "unbroken")
    assert support.exported("elsewhere") == support.exported(runs / "unbroken")
    assert classifier.evaluate("elsewhere")["loss"] == pytest.approx(
        support.summary("elsewhere")["best"]["loss"], rel=1e-6
    )


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        "resnet18, model_params: {depths: [1, 1, 1, 1], l2: 1e-4, stem: standard, padding: same, "
        "init: model_garden}",
        "vit, model_params: {depth: 2, width: 24, patch_size: 4}",
    ],
    ids=["penalties on tiny feature maps", "many gradients to sum"],
)
def test_two_processes_with_several_threads_end_with_the_same_bits(model):
    overrides = (
        f"model={{name: {model}, optimizer: {{name: adamw, global_clipnorm: 1}}}}",
        "model.learning_rate.initial_lr=1e-3",
        "runtime.precision=bfloat16",
        "train_dataset.image_size=16",
        "train={epochs: 1, dynamics: true, manifold_mixup: {layers: auto}}",
    )
    for run, start in (("one", support.start), ("two", Forked)):
        command = support.command(*overrides, f"model_dir={run}")
        status, _, err = support.finish(start(command, TF_NUM_INTRAOP_THREADS="2"))
        assert status == 0, err
    assert support.outcome("one") == support.outcome("two")


@pytest.mark.slow
def test_executions_of_several_steps_make_every_update_whatever_their_first_length(unbroken):
    train_until(2, *EVERYTHING, "train={steps_per_loop: 4, checkpoint: {at_steps: [1]}}")
    train_until(1, *EVERYTHING)  # to step 5, one before the epoch's end
    train(*EVERYTHING, "train.steps_per_loop=5")
    assert outcome() == unbroken


def test_a_device_that_is_at_another_step_fails_the_run():
    skip = tf_keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: skip.model.state.step.assign_add(1)
    )
    with pytest.raises(RunError, match="the device is at step 2, but 1 were counted"):
        train(callbacks=[skip])
    assert saved_steps() == []


@pytest.mark.slow
@pytest.mark.parametrize("source", ["photos", "records"])
def test_images_that_are_replaced_during_a_run_are_never_trained_on(source):
    photos = support.write_photos("photos", count=60)
    write_records(photos, "records/train")

    def replace(batch, logs):
        if source == "records":  # the same records, each class at another's place
            for first, second in zip(
                *(sorted(photos.glob(f"{c}/*")) for c in ("red", "blue")), strict=True
            ):
                second.write_bytes(first.read_bytes())
            write_records(photos, "records/train")
        for path in photos.glob("red/*"):
            path.write_bytes((photos / "green/0.jpg").read_bytes())

    job = (*PHOTOS, f"train_dataset={{builder: auto, data_dir: {source}, cache: false}}")
    with pytest.raises(UserError, match="the data changed during the run"):
        train(
            *job,
            "train.epochs=9",
            callbacks=[tf_keras.callbacks.LambdaCallback(on_epoch_end=replace)],
        )


@pytest.mark.slow
def test_a_copy_that_keeps_a_files_size_and_time_is_still_seen():
    path = support.write_photos("photos") / "red/1.png"
    Image.new("RGB", (9, 9), "red").save(path, "BMP")
    train_until(1, *PHOTOS)
    before = path.stat()
    Image.new("RGB", (9, 9), "blue").save(path, "BMP")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(UserError, match=r"1 changed \(red/1\.png\)"):
        train(*PHOTOS)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ((*PHOTOS,), "photos does not exist"),
        (("model.name=user_code:wrong_width",), "should return logits"),
        (("export.checkpoint=step-00000007",), "export.checkpoint: step-00000007: does not exist"),
        (("train_dataset.batch_size=1e9",), "batch_size: .* over the limit of 1,048,576"),
        (("train_dataset={batch_size: 1e6, image_size: 4096}",), "more than this machine has"),
    ],
)
def test_a_restart_that_is_refused_leaves_the_run_where_it_was(stopped, overrides, words):
    before = support.snapshot("run")
    with pytest.raises(UserError, match=words):
        train(*overrides, restart=True)
    assert support.snapshot("run") == before


@pytest.mark.slow
def test_a_file_in_the_exports_way_is_refused_before_training_and_others_stay(stopped):
    Path("run/export").mkdir()
    for name in ("README", "saved_model.pb"):
        Path("run/export", name).write_text("mine")
    with pytest.raises(UserError, match=r"would replace saved_model\.pb"):
        train(*EVERYTHING)
    assert saved_steps()[-1] == 10
    Path("run/export/saved_model.pb").unlink()
    done = train(*EVERYTHING, "export.checkpoint=step-00000018", exports=True)
    assert done["export"]["step"] == 18 and support.exported()
    assert Path("run/export/README").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", DEFAULT_LEARNING_RATES)
def test_no_sum_in_the_step_depends_on_the_threads_timing(optimizer):
    """Grappler turns any chain of sums into an `AddN`, whose order matters beyond two terms."""
    examples = embedded.synthetic("", 8, 3, 3)
    model = "vit, model_params: {depth: 1, width: 12}" if "adam" in optimizer else "convnet"
    learner = support.learner_of(
        *EVERYTHING,
        f"model={{name: {model}, optimizer: {{name: {optimizer}, weight_decay: 0.1}}}}",
        "train_dataset.image_size=16",
        "train={dynamics: true, manifold_mixup: {layers: auto}}",
        examples=examples,
    )
    batch = {"images": examples.images, "labels": examples.labels, "keys": examples.labels}
    assert max(terms_of_each_sum(learner.train_step, batch)) == 2


@pytest.mark.parametrize("task", ["multiclass", "multilabel", "regression"])
def test_no_sum_in_a_mean_of_heads_depends_on_the_threads_timing(task):
    model = {"name": "convnet", "model_params": {"filters": [4]}, "head": list(HEADS)}
    network = build_network(ModelSection.parse(model), (8, 8, 3), 3, task=task)
    assert max(terms_of_each_sum(network.model, tf.ones((2, 8, 8, 3))), default=2) == 2


def terms_of_each_sum(function, argument):
    with context.collect_graphs(optimized=True) as graphs:
        tf.function(function)(argument)
    return [node.attr["N"].i for node in graphs[-1].node if "AddN" in node.op]
