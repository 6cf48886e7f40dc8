"""Wraps every private TensorFlow or Keras name that this package uses.

`tests/runtime/test_private.py` pins their behaviour.
"""

import contextlib
import contextvars
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tensorflow as tf
import tf_keras
from tensorflow.core.framework.attr_value_pb2 import AttrValue
from tensorflow.core.protobuf.config_pb2 import ConfigProto
from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import backprop, context
from tensorflow.python.framework import config, kernels, ops
from tensorflow.python.lib.io import _pywrap_file_io
from tensorflow.python.util import _pywrap_util_port
from tf_keras.src import backend
from tf_keras.src.backend import RandomGenerator

__all__ = ["RandomGenerator"]

_sums_in_order = contextvars.ContextVar("sums_in_order", default=False)


def all_layers(model: tf_keras.Model) -> list[tf_keras.layers.Layer]:
    """Returns all layers, including nested ones, in creation order, unlike `submodules`."""
    return list(model._flatten_layers())


@contextlib.contextmanager
def keras3_default_seeds(generator: Any) -> Iterator[None]:
    """Makes Keras 3 draw from `generator` in this thread, wherever a call names no seed."""
    from keras.src.backend.common import global_state

    previous = global_state.get_global_attribute("global_seed_generator")
    global_state.set_global_attribute("global_seed_generator", generator)
    try:
        yield
    finally:
        global_state.set_global_attribute("global_seed_generator", previous)


@contextlib.contextmanager
def fresh_keras3_state() -> Iterator[None]:
    """Gives this thread new layer names, seeds and settings in Keras 3, inside the context."""
    from keras.src.backend.common import global_state

    state = vars(global_state.GLOBAL_STATE_TRACKER)
    previous = dict(state)
    state.clear()
    try:
        yield
    finally:
        state.clear()
        state.update(previous)


def keras3_children(layer: Any) -> list[Any]:
    """Returns the layers directly inside a Keras 3 layer. Its own recursion reverses them."""
    return list(layer._flatten_layers(include_self=False, recursive=False))


def generator_of(layer: tf_keras.layers.Layer) -> RandomGenerator:
    return layer._random_generator


def has_generator(layer: tf_keras.layers.Layer) -> bool:
    return isinstance(getattr(layer, "_random_generator", None), RandomGenerator)


def change_generator_class(layer: tf_keras.layers.Layer, subclass: type[RandomGenerator]) -> Any:
    """Changes the class of the layer's random generator in place, and returns the generator."""
    layer._random_generator.__class__ = subclass
    return layer._random_generator


def input_shape_of(layer: tf_keras.layers.Layer) -> Any:
    """Returns the layer's input shape, even in a subclassed model, or None if it is unbuilt."""
    return layer._build_input_shape


_determinism_lock = threading.Lock()
# The caller's own setting, and then that of each open context. The last entry applies.
_determinism_requests: dict[object, bool] = {}


@contextlib.contextmanager
def op_determinism(is_on: bool) -> Iterator[None]:
    """Turns TensorFlow's op determinism on or off inside the context.

    The contexts of several threads may end in any order.
    """
    switch = {True: config.enable_op_determinism, False: config.disable_op_determinism}
    requests, key = _determinism_requests, object()
    with _determinism_lock:
        if len(requests) <= 1:
            requests["caller"] = config.is_op_determinism_enabled()
        requests[key] = is_on
        switch[is_on]()
    try:
        yield
    finally:
        with _determinism_lock:
            del requests[key]
            switch[next(reversed(requests.values()))]()


def parallel_iterators() -> contextlib.AbstractContextManager[None]:
    """Turns op determinism off inside the context, which is only for creating dataset iterators.

    With op determinism on, `tf.data` removes all parallelism and prefetching from a dataset that
    reads files. This package's datasets keep their order and use no stateful randomness, so they
    are reproducible anyway.
    """
    return op_determinism(False)


@contextlib.contextmanager
def keras_seeds_and_names_kept() -> Iterator[None]:
    """Restores TensorFlow's and Keras's seeds and automatic layer names when the context ends.

    This undoes `reset_uids`, and the effect of `set_random_seed` on these two libraries.
    """
    eager = context.context()
    seed = eager._seed
    eager_generator = getattr(eager, "_rng", None)
    keras_generator = getattr(backend._SEED_GENERATOR, "generator", None)
    name_counts = dict(backend.PER_GRAPH_OBJECT_NAME_UIDS)
    names = set(backend.OBSERVED_NAMES)
    try:
        yield
    finally:
        eager._seed = seed
        eager._rng = eager_generator
        backend._SEED_GENERATOR.generator = keras_generator
        backend.PER_GRAPH_OBJECT_NAME_UIDS.update(name_counts)
        backend.OBSERVED_NAMES.update(names)


def read_range(path: str, start: int, length: int) -> bytes:
    """Reads only the requested bytes of a file. A `GFile` would fetch half a megabyte."""
    stream = _pywrap_file_io.BufferedInputStream(os.fsencode(path), max(length, 1))
    stream.seek(start)
    return stream.read(length)


def custom_gradient(function: Callable) -> Callable:
    """Works like `tf.custom_gradient`, but lets the graph and its model be garbage-collected.

    TensorFlow's global gradient registry would keep both alive forever. So the graph holds the
    gradient function, and the registry gets only a weak reference.
    """

    @tf.autograph.experimental.do_not_convert
    def call(*arguments: tf.Tensor) -> tf.Tensor:
        output = tf.custom_gradient(function)(*arguments)
        if not tf.executing_eagerly():
            name = output.op.get_attr("_gradient_op_type").decode()
            entry = ops._gradient_registry._registry[name]
            setattr(output.graph, name, entry["type"])
            entry["type"] = weakref.proxy(entry["type"])
        return output

    return call


def kernels_of(operation: str) -> list[Any]:
    """Returns the `KernelDef` of each of the operation's kernels, even for absent devices."""
    return list(kernels.get_registered_kernels_for_op(operation).kernel)


def keep_from_xla(operation: tf.Operation) -> None:
    """Excludes one operation from XLA's auto-clustering. Its neighbours are still compiled."""
    operation._set_attr("_XlaCompile", AttrValue(b=False))


def without_timing_check(
    callbacks: tf_keras.callbacks.CallbackList,
) -> tf_keras.callbacks.CallbackList:
    """Turns off Keras's warning about slow callbacks, which any evaluation would trigger."""
    callbacks._check_timing = False
    return callbacks


def non_inlined_function(*signature: tf.TensorSpec) -> Callable:
    """Returns a `tf.function` decorator whose function is never inlined.

    An inlined function costs time even in a branch that is not taken.
    """
    return tf.function(
        input_signature=signature, autograph=False, experimental_attributes={"_noinline": True}
    )


def uses_onednn() -> bool:
    """Tells whether TensorFlow uses oneDNN, which is decided when TensorFlow is imported."""
    return _pywrap_util_port.IsMklEnabled()


def is_default_strategy(strategy: Any) -> bool:
    return type(strategy).__name__.startswith("_Default")


def compute_in_float32(layer: tf_keras.layers.Layer) -> None:
    layer._set_dtype_policy("float32")


def pass_tensors_to(callback: tf_keras.callbacks.Callback) -> None:
    """Makes Keras pass the callback its logs as tensors.

    Otherwise, Keras waits for the device after every step to convert the logs to numbers.
    """
    callback._supports_tf_logs = True


def object_graph(reader: Any) -> Any:
    """Returns an object-based checkpoint's graph, which names its variables and optimizer slots."""
    return TrackableObjectGraph.FromString(reader.get_tensor("_CHECKPOINTABLE_OBJECT_GRAPH"))


def devices_are_fixed() -> bool:
    """Tells whether TensorFlow has started, after which devices and threads can't be configured."""
    return context.context()._context_handle is not None


def configure_coordination(
    jobs: Mapping[str, int], *, startup_seconds: float, heartbeat_seconds: float
) -> None:
    """Configures TensorFlow's coordination service with shorter timeouts.

    By default, TensorFlow waits an hour for a worker that never starts. `jobs` maps each job's name
    to its number of tasks.
    """
    job_type = type(ConfigProto().experimental.coordination_config.coordinated_job_list.add())
    context.context().configure_coordination_service(
        service_type="standalone",
        service_leader=f"/job:{next(iter(jobs))}/task:0",
        cluster_register_timeout_in_ms=round(startup_seconds * 1000),
        heartbeat_timeout_in_ms=round(heartbeat_seconds * 1000),
        coordinated_jobs=[job_type(name=name, num_tasks=count) for name, count in jobs.items()],
    )


def gradients(tape: tf.GradientTape, objective: tf.Tensor, weights: Any) -> Any:
    """Works like `tape.gradient`, but sums each gradient's terms in a fixed order.

    TensorFlow's `AddN` starts with whichever term's buffer is free, so its rounding varies.
    """
    token = _sums_in_order.set(True)
    try:
        return tape.gradient(objective, weights)
    finally:
        _sums_in_order.reset(token)


def _sum_gradient_terms(terms: list[Any]) -> Any:
    if _sums_in_order.get() and len(terms) > 2 and all(isinstance(t, tf.Tensor) for t in terms):
        return tf.reduce_sum(tf.stack(terms), 0)
    return backprop._aggregate_grads(terms)


# Register only once: this frees the previous VSpace, which another replica's thread may be using.
pywrap_tfe.TFE_Py_RegisterVSpace(
    backprop._default_vspace._replace(aggregate_fn=_sum_gradient_terms)
)
