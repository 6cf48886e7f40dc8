"""Every private TensorFlow or Keras name that we use. `tests/runtime/test_private.py` pins them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf
import tf_keras
from tensorflow.core.protobuf.config_pb2 import ConfigProto
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph
from tensorflow.python.eager import context
from tensorflow.python.framework import config
from tensorflow.python.util import _pywrap_util_port
from tf_keras.src.backend import RandomGenerator

__all__ = ["RandomGenerator"]


def all_layers(model: tf_keras.Model) -> list[tf_keras.layers.Layer]:
    """Nested ones too, in the order in which they were made; `submodules` has another."""
    return list(model._flatten_layers())


def has_generator(layer: tf_keras.layers.Layer) -> bool:
    return isinstance(getattr(layer, "_random_generator", None), RandomGenerator)


def change_generator_class(layer: tf_keras.layers.Layer, subclass: type[RandomGenerator]) -> Any:
    layer._random_generator.__class__ = subclass
    return layer._random_generator


def built_for(layer: tf_keras.layers.Layer) -> Any:
    """The shape of its input, in subclassed models too; None if it has never been called."""
    return layer._build_input_shape


@contextlib.contextmanager
def parallel_iterators() -> Iterator[None]:
    """Op determinism is off inside, for making iterators and nothing else.

    With it on, `tf.data` strips a dataset that reads files of all its threads and prefetching.
    Ours keep their order and draw nothing, so they repeat as they are.
    """
    was_on = config.is_op_determinism_enabled()
    config.disable_op_determinism()
    try:
        yield
    finally:
        if was_on:
            config.enable_op_determinism()


def called_function(*signature: tf.TensorSpec) -> Callable:
    """A `tf.function` that stays a call. Inlined, it takes time even in a branch not taken."""
    return tf.function(
        input_signature=signature, autograph=False, experimental_attributes={"_noinline": True}
    )


def uses_onednn() -> bool:
    """It is settled when TensorFlow is imported."""
    return _pywrap_util_port.IsMklEnabled()


def is_default_strategy(strategy: Any) -> bool:
    return type(strategy).__name__.startswith("_Default")


def compute_in_float32(layer: tf_keras.layers.Layer) -> None:
    layer._set_dtype_policy("float32")


def pass_tensors_to(callback: tf_keras.callbacks.Callback) -> None:
    """Otherwise Keras waits for the device after every step, to turn the logs into numbers."""
    callback._supports_tf_logs = True


def object_graph(reader: Any) -> Any:
    """Of an object-based checkpoint: each variable's name, and which is whose slot."""
    return TrackableObjectGraph.FromString(reader.get_tensor("_CHECKPOINTABLE_OBJECT_GRAPH"))


def devices_are_fixed() -> bool:
    """Whether TensorFlow has started, after which devices and threads can't be configured."""
    return context.context()._context_handle is not None


def configure_coordination(
    jobs: Mapping[str, int], *, startup_seconds: float, heartbeat_seconds: float
) -> None:
    """TensorFlow's defaults wait an hour for a worker that never comes."""
    job_type = type(ConfigProto().experimental.coordination_config.coordinated_job_list.add())
    context.context().configure_coordination_service(
        service_type="standalone",
        service_leader=f"/job:{next(iter(jobs))}/task:0",
        cluster_register_timeout_in_ms=round(startup_seconds * 1000),
        heartbeat_timeout_in_ms=round(heartbeat_seconds * 1000),
        coordinated_jobs=[job_type(name=name, num_tasks=count) for name, count in jobs.items()],
    )
