"""A save that fails at any point loses nothing."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest
import tensorflow as tf
import tf_keras

import classifier
import support
from classifier.errors import StorageError
from classifier.runs.directory import RunDirectory
from classifier.runtime.files import LocalFiles
from support import outcome, train, train_until

# With one checkpoint kept, nothing but the order of the writes protects the run.
JOB = ("train={epochs: 1, checkpoint: {every_steps: 2, keep: 1}}",)
REMOTE = "fake://bucket/run"


class FailingSave(tf_keras.callbacks.Callback):
    """In the save of step 4, fails one change and all after it: no cleaning up is possible."""

    def __init__(self, changes_allowed):
        super().__init__()
        self.allowed, self.is_saving, self.failed = changes_allowed, False, None

    def on_train_batch_end(self, batch, logs=None):
        self.is_saving = batch == 3

    def before_change(self, path):
        if self.is_saving and "lease" not in path:
            self.allowed -= 1
            self.failed = self.failed or (path if self.allowed < 0 else None)
        if self.failed:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def fail_on_disk(patch, before_change):
    for name in ("_create", "_rename", "_remove"):

        def failing(self, path, *arguments, real=getattr(LocalFiles, name), name=name):  # noqa: B008
            if name != "_remove" or os.path.lexists(path):
                try:
                    before_change(path)
                except OSError:
                    if name == "_create":
                        real(self, path, arguments[0][:5])  # a write fails half-way
                    raise
            real(self, path, *arguments)

        patch.setattr(LocalFiles, name, failing)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["run", REMOTE])
def test_each_write_rename_and_delete_of_a_save_may_fail(place, store):
    train(*JOB, "model_dir=unbroken")
    job = (*JOB, f"model_dir={place}")
    train_until(2, *job)
    objects, failed = dict(store.objects), []
    if place == "run":
        shutil.move("run", "start")
    for allowed in itertools.count():
        store.objects = dict(objects)
        shutil.rmtree("run", ignore_errors=True)
        if place == "run":
            shutil.copytree("start", "run")
        save = FailingSave(allowed)
        with pytest.MonkeyPatch.context() as patch:
            fail_on_disk(patch, save.before_change)
            patch.setattr(store, "before_change", save.before_change)
            try:
                train(*job, callbacks=[save])
                break
            except StorageError as error:
                assert "No space left" in str(error)
        failed.append(save.failed)
        assert RunDirectory(place).checkpoint("latest").step in (2, 4)
        train(*job)
        assert outcome(store.download(REMOTE, "run")) == outcome("unbroken"), save.failed
    print(f"{len(failed)} changes failed in turn")
    for touched in ("step-00000004", "step-00000002", "metadata.json", "run.json", "tfevents"):
        assert any(touched in path for path in failed)


@pytest.mark.slow
def test_a_whole_run_lives_on_an_object_store(store):
    job = (*support.EVERYTHING, f"model_dir={REMOTE}")
    train(*support.EVERYTHING, "model_dir=unbroken")
    train_until(8, *job)
    store.objects[f"{REMOTE}/checkpoints/step-00000008/state.index"] = b"damaged"
    train(*job)
    assert outcome(store.download(REMOTE, "copy")) == outcome("unbroken")
    assert classifier.evaluate(REMOTE)["loss"] == support.summary("unbroken")["best"]["loss"]
    assert not Path("fake:").exists()


def test_a_run_works_through_tensorflows_own_file_layer():
    train_until(3, "model_dir=ram://bucket/run")
    assert train("model_dir=ram://bucket/run")["step"] == 12
    with tf.io.gfile.GFile("ram://bucket/run/metrics.jsonl", "rb") as log:
        assert log.read().count(b'"train"') == 12


def test_a_restart_that_was_cut_short_is_finished_by_the_next_start(store):
    train_until(2, f"model_dir={REMOTE}")
    before = dict(store.objects)

    def fail_in_the_checkpoints(path):
        if path.endswith("state.index"):
            raise tf.errors.UnavailableError(None, None, "503")

    store.before_change = fail_in_the_checkpoints
    with pytest.raises(StorageError, match="503"), RunDirectory(REMOTE).held(restart=True):
        pass
    store.before_change = lambda path: None
    with RunDirectory(REMOTE).held() as run:
        assert not run.is_run
    kept = {key: data for key, data in store.objects.items() if "partial" not in key}
    assert kept == {
        key.replace(REMOTE, f"{REMOTE}/earlier/1"): data for key, data in before.items()
    }
