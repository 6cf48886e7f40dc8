"""Imports TensorFlow quietly, with the right Keras and kernels, and only when it is needed."""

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

from classifier.runtime.console import ErrorIgnoringStream
from classifier.runtime.packages import require_tensorflow

_M_ARENA_MAX = -8  # glibc's `mallopt` parameter for the maximum number of arenas
IMPORTING = threading.RLock()  # While this is held, output to stderr may be hidden.


class LazyModule:
    """Stands in for a module that needs TensorFlow, and imports the module on first use.

    Importing TensorFlow takes longer than a prediction on a CPU does.
    """

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # Introspection tools probe such names on every global.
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
    """Sets the environment variables that TensorFlow reads, unless it is already imported."""
    if "tensorflow" in sys.modules:
        return
    # This makes `tf.keras` in a user's model mean tf_keras.
    os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")
    # TensorFlow leaves oneDNN off on older CPUs, although it speeds them up too.
    if platform.machine() == "x86_64":
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    # By default, gs:// fills a 64 MiB buffer for any read, and reports sizes up to 5 s out of date.
    os.environ.setdefault("GCS_READ_CACHE_BLOCK_SIZE_MB", "0")
    os.environ.setdefault("GCS_STAT_CACHE_MAX_AGE", "0")


def import_tensorflow() -> None:
    """Imports TensorFlow with its log messages silenced.

    If `TF_CPP_MIN_LOG_LEVEL` is already set, this only prepares the environment, and TensorFlow's
    messages are shown.
    """
    require_tensorflow()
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
    """Limits the number of glibc's malloc arenas. Call this before any thread starts.

    With the default of eight arenas for each core, memory use grows as training goes on.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, max(len(os.sched_getaffinity(0)) // 2, 1))


@contextlib.contextmanager
def native_stderr_hidden(always: bool = False) -> Iterator[None]:
    """Hides the lines that TensorFlow's native code prints to stderr at any log level.

    A user who has set TensorFlow's log level sees the lines, except with `always`. If an import
    fails inside the context, the hidden lines are printed after all.
    """
    is_wanted = always or os.environ.get("TF_CPP_MIN_LOG_LEVEL") == "3"
    if not is_wanted or sys.stderr is None:
        yield
        return
    ErrorIgnoringStream(sys.stderr).flush()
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
