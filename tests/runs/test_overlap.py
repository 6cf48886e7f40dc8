"""Tests that a large state is written in shards while training continues."""

import errno
import os
import threading
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import support
from classifier.errors import StorageError
from classifier.runs import tensors
from classifier.runs.checkpoints import Checkpoints
from classifier.runtime.stores.disk import LocalFiles
from classifier.training import writer
from support import EVERYTHING, outcome, saved_steps, train

JOB = (*EVERYTHING, "train={epochs: 2, checkpoint: {at_steps: [2]}}")


@pytest.fixture(scope="session")
def plain_run(tmp_path_factory):
    train(*JOB, f"model_dir={(run := tmp_path_factory.mktemp('overlap') / 'run')}")
    return run


@pytest.fixture
def unbroken(plain_run, monkeypatch):
    """Returns `plain_run`, and makes later saves overlap with training at any state size."""
    monkeypatch.setattr(writer, "OVERLAP_BYTES", 0)
    return plain_run


@pytest.mark.slow
def test_a_slow_save_holds_the_state_of_its_own_step(unbroken, monkeypatch):
    has_gone_on, save = threading.Event(), Checkpoints.save

    def slow_save(*arguments):
        assert has_gone_on.wait(60)
        save(*arguments)

    def after_step(batch, logs):
        if batch == 4:
            has_gone_on.set()

    monkeypatch.setattr(Checkpoints, "save", slow_save)
    callbacks = [tf_keras.callbacks.LambdaCallback(on_batch_end=after_step)]
    with pytest.raises(SystemExit):
        train(*JOB, callbacks=[*callbacks, support.SignalAfter(5, 15)])
    assert saved_steps() == [2, 5]
    for name, expected in support.tensors(unbroken, 2).items():
        assert support.tensors("run", 2)[name].tobytes() == expected.tobytes(), name
    os.remove("run/checkpoints/step-00000005/state.index")  # The run then resumes from step 2.
    train(*JOB)
    assert outcome() == outcome(unbroken)


@pytest.mark.slow
def test_a_failed_save_ends_the_job_with_its_cause(unbroken):
    def create(self, path, *arguments, real=LocalFiles._create):
        if "step-00000002" in path:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        real(self, path, *arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(StorageError, match="No space left"):
        patch.setattr(LocalFiles, "_create", create)
        train(*JOB)
    assert (support.summary()["status"], saved_steps()) == ("failed", [])
    train(*JOB)
    assert outcome() == outcome(unbroken)


def test_tensorflow_reads_a_state_of_many_shards(monkeypatch):
    monkeypatch.setattr(tensors, "SHARD_BYTES", 100)
    random = np.random.default_rng(0)
    state = {f"{n * 7 % 40}/w": random.normal(size=(n % 5, 9)).astype("f4") for n in range(40)}
    files = tensors.encode(state | {"step": np.array(3)})
    assert 12 < len(files) < 20
    for name, data in files.items():
        Path(name).write_bytes(data)
    reader, decoded = tf.train.load_checkpoint("."), tensors.decode(files)
    for name, value in state.items():
        np.testing.assert_array_equal(reader.get_tensor(name), value)
        np.testing.assert_array_equal(decoded[name], value)
    assert set(tensors.decode(files, "7/", "step")) == {"7/w", "step"}
