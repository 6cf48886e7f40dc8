"""Describes this machine's hardware and library versions.

Runs record both, because results are bit-identical only with the same hardware and versions.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.metadata
import math
import os
import platform
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from classifier.runtime import cgroups
from classifier.runtime.packages import has_tensorflow
from classifier.runtime.startup import LazyModule, tf

private = LazyModule("classifier.runtime.private")
_WSL_CUDA = Path("/usr/lib/wsl/lib/libcuda.so.1")


def usable_cpus() -> int:
    """Returns the number of CPUs that the process may use, limited by its container's quota."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cpus, *map(math.ceil, cgroups.cpu_quotas())])


def allotted_cpus() -> int:
    """Returns the CPUs of one task of Ray, Spark or Dask, which all set `OMP_NUM_THREADS`."""
    stated = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(stated), usable_cpus()) if stated.isdecimal() and int(stated) else usable_cpus()


@functools.cache
def _cpu_info() -> dict[str, str]:
    try:
        first_cpu = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    except OSError:
        return {}
    pairs = (line.partition(":") for line in first_cpu.splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def cpu_flags() -> set[str]:
    return set(_cpu_info().get("flags", "").split())


def memory_bytes() -> int:
    """Returns the machine's memory, or its container's limit if that is lower."""
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *cgroups.memory_limits()])


def return_free_memory() -> None:
    """Returns freed heap memory to the operating system.

    glibc keeps the memory that a thread frees for that thread, even if another thread allocates
    next.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def local_cpu() -> str:
    """Returns the device name of this process's CPU.

    With a TPU pod, operations that are not placed on this device run on the pod's hosts.
    """
    names = [cpu.name for cpu in tf.config.list_logical_devices("CPU")]
    return next((name for name in names if "/job:localhost/" in name), "/device:CPU:0")


def local_gpus() -> list[str]:
    """Returns the device names of this process's GPUs, whatever the distribution strategy."""
    return [f"/device:GPU:{index}" for index in range(len(tf.config.get_visible_devices("GPU")))]


def has_gpu() -> bool:
    """Tells whether TensorFlow can use a GPU, without importing it if the driver offers none."""
    is_imported = sys.modules.get("tensorflow") is not None
    may_have_one = is_imported or (has_tensorflow() and driver_offers_gpu(os.environ))
    return may_have_one and bool(local_gpus())


def gpu_details() -> list[dict]:
    gpus = tf.config.get_visible_devices("GPU")
    return [tf.config.experimental.get_device_details(gpu) for gpu in gpus]


def driver_offers_gpu(environment: Mapping[str, str], devices: Path = Path("/dev")) -> bool:
    """Tells whether the NVIDIA driver offers a GPU that `CUDA_VISIBLE_DEVICES` does not hide.

    This does not ask TensorFlow, so it also finds a GPU that TensorFlow cannot use.
    """
    is_hidden = environment.get("CUDA_VISIBLE_DEVICES", "0").strip() in ("", "-1", "NoDevFiles")
    # WSL2 has one device for GPUs of any make, and NVIDIA's driver adds a library beside it.
    has_gpu_in_wsl = (devices / "dxg").exists() and _WSL_CUDA.exists()
    return not is_hidden and (has_gpu_in_wsl or any(devices.glob("nvidia[0-9]*")))


def choose_precision(requested: str, device_type: str) -> str:
    """Resolves `auto` to bfloat16 if the device supports it natively, and otherwise to float32.

    Emulated bfloat16 is slower than float32.
    """
    if requested != "auto":
        return requested
    if device_type == "GPU":
        has_native_bfloat16 = all(
            gpu.get("compute_capability", (0,))[0] >= 8 for gpu in gpu_details()
        )
    else:
        has_native_bfloat16 = device_type == "TPU" or bool(
            cpu_flags() & {"avx512_bf16", "amx_bf16"}
        )
    return "bfloat16" if has_native_bfloat16 else "float32"


def device_type(strategy: tf.distribute.Strategy) -> str:
    """Returns the type of device that the strategy computes on: "CPU", "GPU" or "TPU"."""
    if isinstance(strategy, tf.distribute.TPUStrategy):
        return "TPU"
    if private.is_default_strategy(strategy):
        return "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
    return tf.DeviceSpec.from_string(strategy.extended.worker_devices[0]).device_type


def describe_cpu() -> dict[str, object]:
    vector_units = cpu_flags() & {"avx2", "avx512f", "avx512_bf16", "amx_bf16"}
    return {
        "cpu": _cpu_info().get("model name") or platform.machine(),
        "cpu_instructions": sorted(vector_units),
    }


def describe(strategy: tf.distribute.Strategy, precision: str) -> dict[str, object]:
    """Returns the facts about the hardware and its settings that a run records."""
    return {
        **describe_cpu(),
        "onednn": private.uses_onednn(),
        "threads": tf.config.threading.get_intra_op_parallelism_threads() or usable_cpus(),
        "gpus": [details.get("device_name") for details in gpu_details()],
        "device": device_type(strategy),
        "replicas": strategy.num_replicas_in_sync,
        "precision": precision,
    }


@functools.cache
def version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def decoder_versions() -> dict[str, str]:
    """Returns the versions of the libraries that decode and resize, without importing them."""
    return {name: version_of(name) for name in ("numpy", "scipy", "pillow", "tensorflow")}


def versions() -> dict[str, object]:
    return {
        "classifier": version_of("classifier"),
        "python": platform.python_version(),
        "tensorflow": tf.version.VERSION,
        "tf_keras": version_of("tf_keras"),
        "numpy": np.__version__,
        **{name: version_of(name) for name in ("scipy", "pillow", "onnxruntime")},
    }
