"""Settings of the whole process, which hold while we work and are then the caller's again."""

import contextlib
import random
import threading
from collections.abc import Iterator

import numpy as np
import tensorflow as tf
import tf_keras

from classifier.runtime import private
from classifier.runtime.threads import shared

_seeding = threading.RLock()


@shared
def exact_float32() -> Iterator[None]:
    """By default, a GPU from Ampere on multiplies float32 with ten bits of precision (TF32)."""
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)


@contextlib.contextmanager
def for_training(*, deterministic: bool, xla: bool) -> Iterator[None]:
    before = tf.config.optimizer.get_jit()
    if xla:
        tf.config.optimizer.set_jit("autoclustering")
    try:
        with private.op_determinism(deterministic), exact_float32():
            yield
    finally:
        if xla:
            tf.config.optimizer.set_jit(before or False)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Inside, the global generators start from the seed, and unnamed layers from `dense`."""
    with _seeding, private.keras_seeds_and_names_kept():
        python, numpy = random.getstate(), np.random.get_state()
        tf_keras.utils.set_random_seed(seed)
        tf_keras.backend.reset_uids()
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


@contextlib.contextmanager
def layers_in(precision: str) -> Iterator[None]:
    """Layers made inside compute in that precision. The caller's policy is put back."""
    before = tf_keras.mixed_precision.global_policy()
    policy = precision if precision == "float32" else f"mixed_{precision}"
    tf_keras.mixed_precision.set_global_policy(policy)
    try:
        yield
    finally:
        tf_keras.mixed_precision.set_global_policy(before)
