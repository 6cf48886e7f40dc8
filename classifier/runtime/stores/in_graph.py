"""Lets the input pipeline read from a store that TensorFlow has no client for."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import numpy as np

from classifier.errors import RunError, StorageError, UserError
from classifier.runtime.startup import tf

_MARK = "store failure"


def fetch(read: Callable[..., Sequence[bytes]], arguments: Sequence[tf.Tensor]) -> tf.Tensor:
    """Returns what `read` gives for the arguments' values, as a vector of strings."""
    is_in_graph = not tf.executing_eagerly()

    def call(*values: np.ndarray) -> np.ndarray:
        try:
            return np.array(read(*values), object)
        except (UserError, RunError, FileNotFoundError) as error:
            if not is_in_graph:
                raise
            # Only text gets out of a graph, and `failure_in` makes an exception of it again.
            message = str(error)
            if isinstance(error, FileNotFoundError):
                message = f"{error.filename}: was deleted while it was in use. Put it back."
            status = getattr(error, "exit_status", UserError.exit_status)
            encoded = message.encode(errors="surrogatepass").hex()
            raise RuntimeError(f"[{_MARK} {status} {encoded}]") from None

    return tf.ensure_shape(tf.numpy_function(call, arguments, tf.string, stateful=False), [None])


def failure_in(error: tf.errors.OpError) -> UserError | StorageError | None:
    """Returns the error that made a `fetch` fail, or None if no `fetch` caused this error."""
    match = re.search(rf"\[{_MARK} (\d) ([0-9a-f]+)\]", error.message)
    if not match:
        return None
    message = bytes.fromhex(match[2]).decode(errors="surrogatepass")
    return UserError(message) if int(match[1]) == UserError.exit_status else StorageError(message)
