"""Tries each GPU before any work starts, so that an unusable card gets a clear message."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from classifier.errors import UserError
from classifier.runtime.startup import native_stderr_hidden

_OLDEST_CAPABILITY = (6, 0)  # TensorFlow's wheels have no code for a card older than the P100.
_NEWEST_CAPABILITY = (9, 0)  # For a newer card, the driver has to translate their code.


def require_usable(cards: Mapping[str, Mapping[str, Any]]) -> None:
    """Raises a UserError if a card fails. `cards` has TensorFlow's details for each device name."""
    for device, details in cards.items():
        capability = details.get("compute_capability") or _OLDEST_CAPABILITY
        # TensorFlow would leave out such an old card, and use the CPU in silence.
        failure = "it has no kernels" if capability < _OLDEST_CAPABILITY else _failure_of(device)
        if failure:
            name = details.get("device_name", device)
            raise UserError(
                f"TensorFlow {tf.version.VERSION} cannot use the {name} ({failure}). "
                f"{_advice(capability, failure)} To use the CPU instead, set the environment "
                "variable CUDA_VISIBLE_DEVICES to -1."
            )


def _failure_of(device: str) -> str | None:
    """Runs one of TensorFlow's own kernels, one of cuDNN and one of cuBLAS."""
    try:
        with native_stderr_hidden(), tf.device(device):
            images = tf.nn.relu(tf.cast(tf.ones([1, 4, 4, 4], tf.uint8), tf.float32))
            features = tf.nn.conv2d(images, tf.ones([3, 3, 4, 4]), 1, "VALID")[0, 0]
            tf.matmul(features, features, transpose_b=True).numpy()
    except tf.errors.OpError as error:
        return " ".join(error.message.rpartition("}}")[2].split())[:160]
    return None


def _advice(capability: tuple[int, int], failure: str) -> str:
    if "memory" in failure.lower():
        return "Another process may hold its memory; nvidia-smi shows which."
    if capability < _OLDEST_CAPABILITY:
        return "It needs a P100, a GTX 10 series or a newer card."
    if capability > _NEWEST_CAPABILITY:
        return "The card is newer than this TensorFlow, which supports cards up to the H200."
    return "Update the driver, and run ./run.sh install-gpu for CUDA libraries that support it."
