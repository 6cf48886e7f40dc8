"""Sets up the devices for commands that train several runs in one process."""

import os

import tensorflow as tf

from classifier.config.runtime import Runtime
from classifier.errors import UserError
from classifier.runtime.devices import tpu
from classifier.runtime.devices.cluster import find_cluster
from classifier.runtime.devices.strategy import make_strategy


def local_strategy(runtime: Runtime, command: str) -> tf.distribute.Strategy:
    """Returns a strategy for this machine's devices. Refuses a TPU or several workers."""
    may_join_cluster = runtime.distribution_strategy in ("auto", "multi_worker_mirrored")
    cluster = find_cluster(runtime, os.environ) if may_join_cluster else None
    if tpu.wanted_tpu(runtime) or (cluster and len(cluster.addresses) > 1):
        raise UserError(
            f"runtime: `{command}` uses one machine's CPU or GPUs, not a TPU or several workers. "
            "Use `classifier train`, or add --set runtime.distribution_strategy=mirrored."
        )
    return make_strategy(runtime)
