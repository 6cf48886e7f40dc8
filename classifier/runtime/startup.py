"""Importing TensorFlow: quietly, with the right Keras and kernels, and only when it is needed."""

import contextlib
import ctypes
import importlib
import logging
import os
import platform
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from classifier.runtime.console import Forgiving

_M_ARENA_MAX = -8
IMPORTING = threading.RLock()  # while it is held, what is printed to stderr may be hidden


class LazyModule:
    """Stands in for a module that needs TensorFlow, and imports it when it is first used.

    TensorFlow takes longer to import than a model takes to answer on a CPU.
    """

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # which tools look for in all that a module holds
            raise AttributeError(name)
        with IMPORTING:
            if "tensorflow" not in sys.modules:
                import_tensorflow()
                with native_stderr_hidden():
                    importlib.import_module("tensorflow").config.list_physical_devices()
        return getattr(importlib.import_module(self._module), name)


if TYPE_CHECKING:
    import tensorflow as tf
else:
    tf = LazyModule("tensorflow")


def prepare_environment() -> None:
    """For whoever imports TensorFlow next."""
    if "tensorflow" in sys.modules:
        return
    os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")  # `tf.keras` in a user's model is tf_keras
    if platform.machine() == "x86_64":  # TensorFlow leaves it off on older CPUs, which gain too
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    # Or gs:// fills a buffer of 64 MiB for the shortest read, and gives sizes that are 5 s old.
    os.environ.setdefault("GCS_READ_CACHE_BLOCK_SIZE_MB", "0")
    os.environ.setdefault("GCS_STAT_CACHE_MAX_AGE", "0")


def import_tensorflow() -> None:
    """Setting `TF_CPP_MIN_LOG_LEVEL` beforehand brings TensorFlow's own messages back."""
    prepare_environment()
    if "tensorflow" in sys.modules or "TF_CPP_MIN_LOG_LEVEL" in os.environ:
        return
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    with native_stderr_hidden():
        import tensorflow
    tensorflow.get_logger().setLevel(logging.ERROR)
    logging.getLogger("absl").setLevel(logging.ERROR)


def limit_heaps() -> None:
    """Before any thread starts. With glibc's eight heaps a core, memory grows with the steps."""
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, max(len(os.sched_getaffinity(0)) // 2, 1))


@contextlib.contextmanager
def native_stderr_hidden() -> Iterator[None]:
    """For the lines that TensorFlow prints whatever its log level. They are shown on a failure."""
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") != "3" or sys.stderr is None:
        yield
        return
    Forgiving(sys.stderr).flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as hidden:
        os.dup2(hidden.fileno(), 2)
        try:
            yield
        except ImportError:
            hidden.seek(0)
            os.write(original, hidden.read())
            raise
        finally:
            os.dup2(original, 2)
            os.close(original)
