"""Changes process-wide settings temporarily, and restores the caller's settings afterwards."""

import contextlib
import random
import threading
from collections.abc import Iterator

import numpy as np
import tensorflow as tf
import tf_keras

from classifier.runtime import private
from classifier.runtime.threads import shared

_seeding_lock = threading.RLock()


@shared
def exact_float32() -> Iterator[None]:
    """Turns TF32 off inside the context.

    By default, GPUs from Ampere on multiply float32 numbers with only ten bits of precision.
    """
    previous = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(previous)


@contextlib.contextmanager
def for_training(*, deterministic: bool, xla: bool) -> Iterator[None]:
    """Applies a training run's settings inside the context: determinism, XLA and exact float32."""
    previous = tf.config.optimizer.get_jit()
    if xla:
        tf.config.optimizer.set_jit("autoclustering")
    try:
        with private.op_determinism(deterministic), exact_float32():
            yield
    finally:
        if xla:
            tf.config.optimizer.set_jit(previous or False)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seeds the global random generators and restarts automatic layer names, in the context."""
    with _seeding_lock, private.keras_seeds_and_names_kept():
        python_state = random.getstate()
        numpy_state = np.random.get_state()
        tf_keras.utils.set_random_seed(seed)
        tf_keras.backend.reset_uids()
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextlib.contextmanager
def layer_precision(precision: str) -> Iterator[None]:
    """Makes the layers that are created inside the context compute in this precision."""
    previous = tf_keras.mixed_precision.global_policy()
    policy = precision if precision == "float32" else f"mixed_{precision}"
    tf_keras.mixed_precision.set_global_policy(policy)
    try:
        yield
    finally:
        tf_keras.mixed_precision.set_global_policy(previous)
