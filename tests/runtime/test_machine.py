import functools
import json
import os
from pathlib import Path

import pytest
import tensorflow as tf
from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended
from tensorflow.python.framework import config as tf_config

import classifier
import support
from classifier.config.runtime import Runtime
from classifier.errors import UserError
from classifier.runtime import cgroups, hardware, private
from classifier.runtime.console import show_logs
from classifier.runtime.devices import cards, strategy, tpu
from classifier.runtime.devices.cluster import expand_hosts, find_cluster
from classifier.runtime.hardware import choose_precision
from classifier.training.job import start_job


@pytest.mark.parametrize(
    ("device", "flags", "capability", "expected"),
    [
        ("CPU", {"avx512f"}, None, "float32"),
        ("CPU", {"avx512_bf16"}, None, "bfloat16"),
        ("CPU", {"amx_bf16"}, None, "bfloat16"),
        ("GPU", {"amx_bf16"}, (7, 5), "float32"),
        ("GPU", set(), (8, 0), "bfloat16"),
        ("TPU", set(), None, "bfloat16"),
    ],
)
def test_auto_precision_follows_the_instructions(device, flags, capability, expected, monkeypatch):
    monkeypatch.setattr(hardware, "cpu_flags", lambda: flags)
    monkeypatch.setattr(hardware, "gpu_details", lambda: [{"compute_capability": capability}])
    assert choose_precision("auto", device) == expected


@pytest.mark.parametrize(("quota", "cpus"), [("max 100000", 8), ("250000 100000", 3)])
def test_threads_follow_a_containers_quota(quota, cpus, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    Path("cpu.max").write_text(quota)
    monkeypatch.setattr(cgroups, "ROOT", Path().absolute())
    assert hardware.usable_cpus() == cpus


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/job",
            {
                "pod/cpu.max": "150000 100000",
                "pod/memory.max": "max",
                "pod/job/cpu.max": "400000 100000",
                "pod/job/memory.max": "1000",
                "other/cpu.max": "100000 100000",
            },
        ),
        (
            "4:memory:/job\n1:cpu,cpuacct:/job\n0::/",
            {
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100000",
                "cpu/job/cpu.cfs_quota_us": "200000",
                "cpu/job/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "1000",
                "memory/job/memory.limit_in_bytes": str(2**63),
            },
        ),
    ],
)
def test_the_tightest_of_nested_limits_counts(membership, files, monkeypatch):
    for name, text in {"membership": membership, **files}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(cgroups, "ROOT", Path().absolute())
    monkeypatch.setattr(cgroups, "MEMBERSHIP", Path("membership"))
    assert (hardware.usable_cpus(), hardware.memory_bytes()) == (2, 1000)


def test_wsl2_has_a_gpu_only_with_nvidias_library(monkeypatch):
    monkeypatch.setattr(hardware, "_WSL_CUDA", Path("libcuda.so.1"))
    Path("dxg").touch()
    assert not hardware.driver_offers_gpu({}, Path())
    Path("libcuda.so.1").touch()
    assert hardware.driver_offers_gpu({}, Path())


@pytest.mark.parametrize(
    ("setting", "device", "is_on"),
    [(True, "CPU", True), (False, "CPU", False), (True, "TPU", False)],
)
def test_op_determinism_is_on_unless_declined_or_on_a_tpu(setting, device, is_on, monkeypatch):
    monkeypatch.setattr(hardware, "device_type", lambda _: device)
    config = support.config(f"runtime={{deterministic: {setting}, precision: auto}}")
    with private.op_determinism(not is_on), start_job(config, None, restart=False) as job:
        assert tf_config.is_op_determinism_enabled() == is_on
        assert job.steps_per_loop == (100 if device == "TPU" else 1)


@pytest.mark.parametrize(
    ("algorithm", "kind"),
    [
        ("nccl", tf.distribute.NcclAllReduce),
        ("hierarchical_copy", tf.distribute.HierarchicalCopyAllReduce),
    ],
)
def test_gpus_sum_with_the_algorithm_that_was_asked_for(algorithm, kind):
    assert isinstance(
        strategy._cross_device_ops(Runtime(all_reduce_alg=algorithm), ["GPU:0"]), kind
    )


def test_workers_come_from_the_config_then_tf_config_then_slurm():
    slurm = {
        "SLURM_STEP_NUM_TASKS": "5",
        "SLURM_STEP_NODELIST": "gpu[09-10],big",
        "SLURM_STEP_TASKS_PER_NODE": "2(x2),1",
        "SLURM_PROCID": "3",
    }
    task = {"type": "worker", "index": 0}
    both = slurm | {
        "TF_CONFIG": json.dumps({"cluster": {"worker": ["w:2"], "chief": ["c:1"]}, "task": task})
    }
    assert find_cluster(Runtime(worker_hosts="a:1, b:2", task_index=1), both).address == "b:2"
    assert find_cluster(Runtime(), both).addresses == ["c:1", "w:2"]
    cluster = find_cluster(Runtime(), slurm)
    assert cluster.addresses == [
        "gpu09:20000",
        "gpu09:20001",
        "gpu10:20000",
        "gpu10:20001",
        "big:20000",
    ]
    assert cluster.address == "gpu10:20001"
    assert find_cluster(Runtime(), {"SLURM_NTASKS": "4"}) is None
    assert expand_hosts("r[1-2]n[7,9]") == ["r1n7", "r1n9", "r2n7", "r2n9"]


@pytest.mark.parametrize(
    "text",
    [
        "{oops",
        '{"cluster": {"worker": ["a:1"]}, "task": {"type": "worker", "index": 1}}',
        '{"cluster": {"worker": ["a:1"], "ps": ["b:1"]}, "task": {"type": "worker", "index": 0}}',
    ],
)
def test_a_wrong_tf_config_is_explained(text):
    with pytest.raises(UserError, match="TF_CONFIG"):
        find_cluster(Runtime(), {"TF_CONFIG": text})


@pytest.mark.parametrize("name", ["local", "my-pod"])
def test_a_tpu_is_set_up_in_order(name, monkeypatch):
    calls = []

    def stand_in(label):
        return lambda *given, **named: calls.append((label, *given, *named.values())) or label

    monkeypatch.setattr(tpu, "has_local_tpu", lambda: True)
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", stand_in("resolver"))
    monkeypatch.setattr(tf.config, "experimental_connect_to_cluster", stand_in("connect"))
    monkeypatch.setattr(tf.tpu.experimental, "initialize_tpu_system", stand_in("initialise"))
    monkeypatch.setattr(tf.distribute, "TPUStrategy", stand_in("strategy"))
    assert strategy.make_strategy(Runtime(tpu=name)) == "strategy"
    assert calls == [
        ("resolver", name),
        *[(c, "resolver") for c in ("connect", "initialise", "strategy")],
    ]


def test_auto_finds_a_tpu_on_the_bus_and_prepares_tensorflow_for_it(monkeypatch):
    Path("pci/0").mkdir(parents=True)
    Path("pci/0/vendor").write_text("0x1ae0\n")
    for chip, is_tpu in (("0x0042", False), ("0x0063", True)):  # a network card, and a v5e
        Path("pci/0/device").write_text(f"{chip}\n")
        assert tpu.has_local_tpu(Path("pci")) == is_tpu
    monkeypatch.setattr(tpu, "has_local_tpu", lambda: True)
    monkeypatch.setattr(tpu, "_libtpu", lambda: "libtpu.so")
    assert (tpu.wanted_tpu(Runtime()), tpu.wanted_tpu(Runtime(num_gpus=0))) == ("local", None)
    tpu.prepare_environment("local", vm := {})
    tpu.prepare_environment("pod", pod := {})
    assert vm["TF_PLUGGABLE_DEVICE_LIBRARY_PATH"] == "libtpu.so" and pod == {
        "TPU_LOAD_LIBRARY": "0"
    }


SLURM = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NODELIST": "a,b", "SLURM_PROCID": "3"}


@pytest.mark.parametrize(
    ("visible", "more", "expected"),
    [
        (4, {"SLURM_GPUS_ON_NODE": "4"}, [2, 3]),
        (2, {"SLURM_GPUS_PER_TASK": "2"}, [0, 1]),
        (1, {"SLURM_TRES_PER_TASK": "cpu=4,gres/gpu=1"}, [0]),
        (1, {"SLURM_GPUS_ON_NODE": "2"}, [0]),  # a wrapper has set CUDA_VISIBLE_DEVICES
        (0, {}, []),
    ],
)
def test_the_slurm_tasks_of_a_node_share_its_gpus(visible, more, expected):
    environment = SLURM | {"SLURM_STEP_TASKS_PER_NODE": "2(x2)"} | more
    cluster = find_cluster(Runtime(), environment)
    assert list(cluster.own_gpus(visible, environment)) == expected
    with pytest.raises(UserError, match="2 Slurm tasks cannot share this node's 3 GPUs"):
        cluster.own_gpus(3, {})


def test_a_workers_replicas_are_on_its_gpus():
    cluster = find_cluster(Runtime(worker_hosts="a:1,b:1", task_index=0), {})
    resolver = strategy.resolver_for(cluster, ["/device:GPU:0", "/device:GPU:1"])
    place = CollectiveAllReduceExtended._initialize_local_devices(None, resolver, "")
    assert place == (("/device:GPU:0", "/device:GPU:1"), "GPU")


@pytest.mark.parametrize(("visible", "is_told"), [(None, True), ("0", True), ("", False)])
def test_a_gpu_that_tensorflow_could_not_start_is_mentioned(visible, is_told, monkeypatch, capsys):
    Path("nvidia0").touch()
    environment = {} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}
    unused = functools.partial(hardware.driver_offers_gpu, environment, Path())
    monkeypatch.setattr(hardware, "driver_offers_gpu", lambda _: unused())
    monkeypatch.setattr(private, "devices_are_fixed", iter([False, True]).__next__)
    show_logs()
    strategy.make_strategy(Runtime())
    assert ("could not load the CUDA libraries" in capsys.readouterr().err) == is_told


@pytest.mark.parametrize(
    ("override", "key"),
    [
        ("train_dataset.cache_dir=cache", "train_dataset.cache_dir"),
        ("train_dataset={filenames: [a-*, /data/b-*]}", "train_dataset.filenames.1"),
        ("unlabelled_dataset.data_dir=later", "unlabelled_dataset.data_dir"),
        ("train_dataset={name: mnist, data_dir: null}", "train_dataset.data_dir"),
        ("train_dataset.image_dir=images", "train_dataset.image_dir"),
        ("test_dataset.environments.x.data_dir=x", "test_dataset.environments.x.data_dir"),
    ],
)
def test_a_pod_is_given_nothing_on_this_machines_disk(override, key):
    def check(*more):
        remote = ["model_dir=gs://b/run", "train_dataset.data_dir=gs://b/data"]
        config = classifier.load_config(None, [*remote, *more])
        tpu.check_config_reachable("pod", config.run_path, config.datasets)

    check()
    with pytest.raises(UserError, match=f"^{key}: the TPU pod cannot reach"):
        check(override)


@pytest.mark.parametrize(
    ("capability", "failure", "words"),
    [
        ((3, 7), None, "needs a P100"),
        ((12, 0), "{{function_node Cast}} CUDA_ERROR_INVALID_PTX", r"\(CUDA_ERROR_INV.*is newer"),
        ((7, 0), "CUDNN_STATUS_EXECUTION_FAILED", "install-gpu"),
        ((8, 0), "CUDA_ERROR_OUT_OF_MEMORY", "nvidia-smi"),
    ],
)
def test_a_card_that_cannot_compute_is_refused_by_name(capability, failure, words, monkeypatch):
    def fail(*_):
        raise tf.errors.InternalError(None, None, failure)

    cards.require_usable({"/device:CPU:0": {"compute_capability": (7, 5)}})
    if failure:
        monkeypatch.setattr(tf.nn, "conv2d", fail)
    with pytest.raises(UserError, match=f"cannot use the Card .*{words}"):
        details = {"device_name": "Card", "compute_capability": capability}
        cards.require_usable({"/device:CPU:0": details})
