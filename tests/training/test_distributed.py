"""Only `runtime` changes between a laptop and a cluster; the result does not."""

import json
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import support
from classifier.errors import UserError
from processes import Forked
from support import EVERYTHING, UNSAVED, finish, outcome, saved_steps, tensors, train, train_until

SMOOTH = (
    "train_dataset={num_examples: 160, batch_size: 16, augmenter: {name: basic, flip: true}}",
    "validation_dataset.num_examples=103",
    "model={name: convnet, model_params: {filters: [4, 4], activation: swish, pooling: average}}",
    "model.model_params.dropout=0.3",
    "model.optimizer={name: momentum, weight_decay: 0.01, global_clipnorm: 1}",
    "model.learning_rate.initial_lr=0.01",
    "train={time_history: {log_steps: 5}, checkpoint: {every_steps: 9, keep: 9}}",
)
SYNCED = (*SMOOTH, "model.sync_batch_norm=true")


def assert_agree(run, other):
    found, expected = tensors(run), tensors(other)
    assert found.keys() == expected.keys() and found["step"] == 20
    worst = max(np.abs(found[name] - expected[name]).max() for name in expected)
    print(f"largest difference: {worst:.1e}")
    assert worst < 1e-5
    for line, twin in zip(support.lines(run), support.lines(other), strict=True):
        timeless = {"examples_per_second": 0}
        assert line | timeless == pytest.approx(twin | timeless, abs=1e-5)
    assert support.summary(run)["validation"]["examples"] == 103


@pytest.fixture(scope="session")
def one_replica(tmp_path_factory):
    run = tmp_path_factory.mktemp("one") / "run"
    train(*SYNCED, f"model_dir={run}", exports=True)
    return run


@pytest.mark.thorough(usual_cases=["steps_per_loop=7", "num_cpu_devices=4"])
@pytest.mark.parametrize(
    "override",
    [
        "runtime.distribution_strategy=one_device",
        "runtime={distribution_strategy: mirrored, num_cpu_devices: 2}",
        "runtime.num_cpu_devices=4",
        "train.steps_per_loop=7",
    ],
)
@pytest.mark.slow
def test_replicas_and_loops_agree_with_one_replica(override, one_replica):
    train(*SYNCED, override)
    assert_agree("run", one_replica)
    assert saved_steps() == saved_steps(one_replica)


@pytest.mark.slow
def test_accumulation_agrees_with_the_whole_batch():
    own = (*SMOOTH, "model.name=user_code:Subclassed")
    train(*own, "model_dir=whole")
    train(*own, "train={accumulation_steps: 2, steps_per_loop: 3}", "runtime.num_cpu_devices=2")
    assert_agree("run", "whole")


@pytest.mark.thorough
@pytest.mark.slow
def test_a_run_saved_on_four_replicas_ends_the_same_on_one(capsys):
    per_replica = (*SMOOTH, "train_dataset={batch_size: 4, use_per_replica_batch_size: true}")
    train(*per_replica, "runtime.num_cpu_devices=4", "model_dir=stayed")
    train_until(7, *per_replica, "runtime.num_cpu_devices=4")
    assert train(*per_replica)["global_batch"] == 16
    assert "global batch 16 in 4 microbatches" in capsys.readouterr().err
    assert_agree("run", "stayed")


@pytest.mark.slow
def test_a_strategy_from_python_is_used_and_exports_the_same_names(one_replica):
    strategy = tf.distribute.MirroredStrategy(
        ["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice()
    )
    assert train(*SYNCED, strategy=strategy, exports=True)["hardware"]["replicas"] == 2
    exported = [
        tf.train.list_variables(f"{run}/export/variables/variables") for run in ("run", one_replica)
    ]
    assert exported[0] == exported[1] and len(exported[0]) > 10


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.slow
def test_float16_skips_an_update_that_overflows(replicas):
    class Overflow(tf_keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            self.model.state.loss_scale.scale.assign(2.0**24)

    weights = support.Weights()
    runtime = f"runtime={{precision: float16, num_cpu_devices: {replicas}}}"
    train(UNSAVED, runtime, "train={epochs: 1, steps: 2}", callbacks=[Overflow(), weights])
    np.testing.assert_equal(weights.last, weights.first)
    assert weights.model.state.loss_scale.scale.numpy() == 2**22


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["runtime.num_gpus=1"], "num_gpus: is 1, but TensorFlow sees 0"),
        (["runtime.all_reduce_alg=nccl"], "needs GPUs"),
        (["runtime.distribution_strategy=tpu"], "this machine has no TPU"),
        (["runtime.tpu=pod"], "model_dir: the TPU pod cannot reach run"),
        (["runtime.distribution_strategy=multi_worker_mirrored"], "Set TF_CONFIG"),
        (["runtime.num_cpu_devices=3"], "8 cannot be shared evenly among 3 replicas. Use 9"),
        (["train.accumulation_steps=3"], "3 does not divide"),
        (["model.sync_batch_norm=true"], "has no batch norm"),
    ],
)
def test_what_the_devices_cannot_do_is_refused(overrides, expected):
    with pytest.raises(UserError, match=expected):
        train(*overrides)


def test_running_out_of_memory_suggests_accumulation():
    class Exhaust(tf_keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            raise tf.errors.ResourceExhaustedError(None, None, "OOM")

    with pytest.raises(UserError, match="accumulation_steps"):
        train(callbacks=[Exhaust()])


@pytest.fixture
def workers():
    """Starts worker processes. They listen on every interface, so they get their own network."""
    holder, network, started = None, None, []
    if (
        shutil.which("ip")
        and subprocess.run(["unshare", "-n", "true"], check=False).returncode == 0
    ):
        script = "ip link set lo up && echo up && exec sleep 900"
        holder = subprocess.Popen(["unshare", "-n", "sh", "-c", script], stdout=subprocess.PIPE)
        assert holder.stdout.readline() == b"up\n"
        network = f"/proc/{holder.pid}/ns/net"
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        addresses = [f"127.0.0.1:{server.getsockname()[1]}" for server in (a, b)]

    def start(index, *overrides, **environment):
        cluster = {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": index}}
        # The second worker's model_dir stays empty: it needs none.
        arguments = support.command(*overrides, *["model_dir=unused"] * index)
        started.append(Forked(arguments, network, TF_CONFIG=json.dumps(cluster), **environment))
        return started[-1]

    yield start
    for process in filter(None, [*started, holder]):
        process.kill()
    assert not Path("unused").exists()


def finish_all(*processes):
    results = [finish(process) for process in processes]
    assert not any("Traceback" in err for _, _, err in results), results
    return [status for status, _, _ in results], [err for _, _, err in results]


@pytest.mark.slow
def test_two_workers_agree_with_one_replica(workers, one_replica):
    statuses, errors = finish_all(workers(0, *SYNCED), workers(1, *SYNCED))
    assert statuses == [0, 0], errors
    assert_agree("run", one_replica)


@pytest.mark.thorough
@pytest.mark.slow
def test_two_workers_survive_sigterm_to_one_and_sigkill_to_either(workers):
    job = (
        *EVERYTHING,
        "decision={calibrate: true, unfamiliar: 0.2}",
        "train={checkpoint: {every_steps: 5}, callbacks: {custom: 'user_code:Interrupt'}}",
    )
    assert finish_all(workers(0, *job, "model_dir=unbroken"), workers(1, *job))[0] == [0, 0]

    stopped = finish_all(workers(0, *job), workers(1, *job, STEP="3", SIGNAL="SIGTERM"))
    assert (stopped[0], saved_steps()) == ([143, 143], [3])
    for victim, step in ((0, "8"), (1, "14")):
        kill = {"STEP": step, "SIGNAL": "SIGKILL"}
        statuses, errors = finish_all(
            *(workers(i, *job, **(kill if i == victim else {})) for i in (0, 1))
        )
        assert (statuses[victim], statuses[1 - victim]) == (-signal.SIGKILL, 1), errors
        assert "another worker has died" in errors[1 - victim]
    assert finish_all(workers(0, *job), workers(1, *job))[0] == [0, 0]
    assert outcome() == outcome("unbroken") and support.exported() == support.exported("unbroken")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chief", "other", "expected"),
    [
        (
            "seed=0",
            "validation_dataset.num_examples=5",
            "worker 1 differs from the chief in validation data",
        ),
        ("model_dir=taken", "seed=0", "taken is not a run directory"),
    ],
)
def test_a_mistake_on_one_worker_is_told_to_all(chief, other, expected, workers):
    Path("taken/notes").mkdir(parents=True)
    statuses, errors = finish_all(workers(0, chief), workers(1, other))
    assert statuses == [2, 2] and all(expected in error for error in errors), errors


@pytest.mark.slow
@pytest.mark.parametrize("index", [0, 1])
def test_a_worker_does_not_wait_for_ever(index, workers):
    statuses, errors = finish_all(workers(index, "runtime.worker_wait_seconds=2"))
    assert statuses == [1] and "came within 2 s" in errors[0], errors
