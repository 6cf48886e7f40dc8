"""Tests that a save that fails at any point loses nothing."""

import dataclasses
import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest
import tensorflow as tf
import tf_keras

import support
from classifier.errors import StorageError
from classifier.runs.directory import RunDirectory
from classifier.runtime.stores.disk import LocalFiles
from support import outcome, train, train_until

# With one checkpoint kept, nothing but the order of the writes protects the run.
JOB = ("train={epochs: 1, checkpoint: {every_steps: 2, keep: 1}}",)
REMOTE = "gs://bucket/run"


class FailingSave(tf_keras.callbacks.Callback):
    """Fails one change in the save of step 4, and all later ones, so that no cleanup can run."""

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

    def refuse(self, method, key):
        try:
            return self.before_change(key) if method in ("PUT", "COPY", "DELETE") else None
        except OSError:
            return 400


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


@pytest.mark.thorough(usual_cases=["[run]"])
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
            patch.setattr(store, "refuse", save.refuse)
            try:
                train(*job, callbacks=[save])
                break
            except StorageError as error:
                assert "No space left" in str(error) or "400" in str(error)
        failed.append(save.failed)
        assert RunDirectory(place).checkpoint("latest").step in (2, 4)
        train(*job)
        assert outcome(store.download("run", "run")) == outcome("unbroken"), save.failed
    print(f"{len(failed)} changes failed in turn")
    for touched in ("step-00000004", "step-00000002", "metadata.json", "run.json", "tfevents"):
        assert any(touched in path for path in failed)


def test_a_run_works_through_tensorflows_own_file_layer():
    train_until(3, "model_dir=ram://bucket/run")
    assert train("model_dir=ram://bucket/run")["step"] == 12
    with tf.io.gfile.GFile("ram://bucket/run/metrics.jsonl", "rb") as log:
        assert log.read().count(b'"train"') == 12


def test_a_restart_that_was_cut_short_is_finished_by_the_next_start(store):
    train_until(2, f"model_dir={REMOTE}")
    before = dict(store.objects)

    store.refuse = lambda method, key: 503 * (method == "COPY" and key.endswith("state.index"))
    with pytest.raises(StorageError, match="503"), RunDirectory(REMOTE).held() as run:
        run.set_aside()
    store.refuse = lambda method, key: None
    with RunDirectory(REMOTE).held() as run:
        assert not run.is_run
    assert store.objects == {key.replace("run/", "run/earlier/1/"): v for key, v in before.items()}


def test_a_checkpoint_that_holds_somebodys_file_is_not_pruned():
    train_until(2, *JOB)
    Path("run/checkpoints/step-00000002/notes.txt").write_text("mine")
    train_until(2, *JOB)
    train_until(1, *JOB)
    assert support.saved_steps() == [2, 5]


@pytest.mark.parametrize("which", ["best", "latest"])
def test_a_reader_follows_a_job_that_replaces_its_only_checkpoint(which, monkeypatch):
    train_until(2, *JOB)
    run, read = RunDirectory("run"), LocalFiles.read
    old = run.checkpoint("latest")

    def read_after_a_save(self, path):
        if "step-00000002/state" in path:
            run.checkpoints.save(old.files, dataclasses.replace(old.metadata, step=4))
            run.checkpoints.prune(1, ())
        return read(self, path)

    monkeypatch.setattr(LocalFiles, "read", read_after_a_save)
    assert run.checkpoint(which).step == 4
