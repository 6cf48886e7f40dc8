"""The precision of the train step. Weights, evaluation and the export are always float32."""

import contextlib
from collections.abc import Iterator

import tf_keras

from classifier.runtime import hardware


def choose_precision(asked: str, device_type: str) -> str:
    """Without instructions for it, bfloat16 is emulated, and slower than float32."""
    if asked != "auto":
        return asked
    if device_type == "GPU":
        native = all(gpu.get("compute_capability", (0,))[0] >= 8 for gpu in hardware.gpu_details())
    else:
        native = device_type == "TPU" or bool(hardware.cpu_flags() & {"avx512_bf16", "amx_bf16"})
    return "bfloat16" if native else "float32"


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
