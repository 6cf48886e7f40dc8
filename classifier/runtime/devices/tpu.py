"""Finds and starts a TPU. Detection never queries a cloud's metadata server."""

import importlib.util
import os
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any

from classifier.config.dataset import Datasets
from classifier.config.runtime import Runtime
from classifier.errors import UserError
from classifier.runtime.files import is_remote

_GOOGLE_PCI_VENDOR = "0x1ae0"
_TPU_PCI_DEVICES = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}


def has_local_tpu(pci: Path = Path("/sys/bus/pci/devices")) -> bool:
    return any(
        vendor.read_text().strip() == _GOOGLE_PCI_VENDOR
        and vendor.with_name("device").read_text().strip() in _TPU_PCI_DEVICES
        for vendor in pci.glob("*/vendor")
    )


def wanted_tpu(runtime: Runtime) -> str | None:
    """Returns the TPU to use (`local`, a name or an address), or None if the run uses no TPU.

    A TPU is used if the config asks for one, or if the strategy is `auto` and this machine has one.
    """
    name = runtime.tpu or os.environ.get("TPU_NAME")
    if runtime.tpu or runtime.distribution_strategy == "tpu":
        return name or "local"
    wants_other_devices = (
        runtime.num_gpus is not None or runtime.num_cpu_devices > 1 or runtime.worker_hosts
    )
    if runtime.distribution_strategy != "auto" or wants_other_devices:
        return None
    return (name or "local") if has_local_tpu() and _libtpu() else None


def prepare_environment(name: str, environment: MutableMapping[str, str] = os.environ) -> None:
    """Sets the TPU environment variables that TensorFlow reads when it is imported."""
    if name != "local":
        environment.setdefault("TPU_LOAD_LIBRARY", "0")  # The pod's workers own the chips.
    elif library := _libtpu():
        environment.setdefault("NEXT_PLUGGABLE_DEVICE_USE_C_API", "true")
        environment.setdefault("TF_PLUGGABLE_DEVICE_LIBRARY_PATH", library)


def check_config_reachable(name: str, run_path: str, datasets: Datasets) -> None:
    """Raises an error if the config names a path that a remote TPU cannot reach.

    A pod's workers are other machines, which cannot see this machine's disk.
    """
    train = datasets.train
    paths = {"model_dir": run_path, "train_dataset.cache_dir": train.cache_dir}
    for split, section in datasets.sections.items():
        key = f"{split}_dataset"
        environments = section.environments if isinstance(section.environments, dict) else {}
        sources = {key: section}
        for environment, source in environments.items():
            sources[f"{key}.environments.{environment}"] = source
        for source_key, source in sources.items():
            folder = source.data_dir or (train.data_dir if source is section else None)
            if source.name and not folder:
                folder = os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
            paths |= {f"{source_key}.data_dir": folder, f"{source_key}.image_dir": source.image_dir}
            for number, file in enumerate(source.filenames or ()):
                full_path = file if is_remote(file) else os.path.join(folder or "", file)
                paths[f"{source_key}.filenames.{number}"] = full_path
    for key, path in paths.items():
        check_reachable(name, key, path)


def check_reachable(name: str, key: str, path: str | None) -> None:
    if name != "local" and path and not path.startswith("gs://"):
        raise UserError(f"{key}: the TPU {name} cannot reach {path}. Use a gs:// path.")


def connect(name: str) -> Any:
    """Initialises the TPU, and returns its strategy.

    The steps must run in this order, and before any dataset or variable is created.
    """
    import tensorflow as tf

    if name == "local" and not has_local_tpu():
        raise UserError(
            "runtime.tpu: this machine has no TPU. Name a remote TPU, or set "
            "runtime.distribution_strategy: auto."
        )
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=name)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
    except (ValueError, RuntimeError, ImportError, OSError, tf.errors.OpError) as error:
        raise UserError(
            f"runtime.tpu: cannot start the TPU {name}: {str(error).strip()[:200]} Check the name, "
            "and that ./run.sh install-tpu has been run."
        ) from None
    return tf.distribute.TPUStrategy(resolver)


def _libtpu() -> str | None:
    """Returns the path of `libtpu.so`, or None if it is not installed."""
    spec = importlib.util.find_spec("libtpu")
    return os.path.join(os.path.dirname(spec.origin), "libtpu.so") if spec and spec.origin else None
