"""Pins the private names of TensorFlow and Keras that the package relies on."""

import gc
import inspect
import os
import platform
import subprocess
import sys
import weakref

import pytest
import tensorflow as tf
import tf_keras
from tensorflow.python.eager import context

from classifier.runtime import private


def test_nested_layers_come_in_order_and_random_ones_have_a_generator():
    inner = tf_keras.Sequential([tf_keras.layers.Dropout(0.1, name="b")], name="inner")
    model = tf_keras.Sequential([tf_keras.layers.ReLU(name="a"), inner], name="outer")
    layers = private.all_layers(model)
    assert [layer.name for layer in layers] == ["outer", "a", "inner", "b"]
    assert [private.has_generator(layer) for layer in layers] == [False, False, False, True]


def test_a_called_function_is_not_inlined():
    def operations(inner):
        outer, zero = tf.function(lambda x: inner(x) + 1), tf.constant(0.0)
        with context.collect_graphs(optimized=True) as graphs:
            assert outer(zero).numpy() == 1
        return {node.op for node in graphs[-1].node}

    def sine(x):
        return tf.sin(x)

    called = private.non_inlined_function(tf.TensorSpec([]))(sine)
    assert "Sin" in operations(tf.function(sine)) and "Sin" not in operations(called)


def test_a_callback_can_ask_for_tensors():
    seen = []
    callback = tf_keras.callbacks.LambdaCallback(on_batch_end=lambda _, logs: seen.append(logs))
    private.pass_tensors_to(callback)
    tf_keras.callbacks.CallbackList([callback]).on_train_batch_end(0, {"loss": tf.constant(1.0)})
    assert tf.is_tensor(seen[0]["loss"])


def test_the_context_tells_that_it_has_started_and_takes_timeouts():
    assert private.devices_are_fixed()
    parameters = inspect.signature(context.context().configure_coordination_service).parameters
    assert {"cluster_register_timeout_in_ms", "heartbeat_timeout_in_ms"} <= set(parameters)


def test_the_default_strategy_is_told_from_others():
    assert private.is_default_strategy(tf.distribute.get_strategy())
    assert not private.is_default_strategy(tf.distribute.OneDeviceStrategy("CPU"))


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="elsewhere, TensorFlow chooses")
@pytest.mark.parametrize(("asked", "expected"), [(None, "True"), ("0", "False")])
def test_onednn_is_on_unless_the_user_turns_it_off(asked, expected):
    environment = {k: v for k, v in os.environ.items() if k != "TF_ENABLE_ONEDNN_OPTS"}
    environment |= {"TF_ENABLE_ONEDNN_OPTS": asked} if asked else {}
    code = (
        "from classifier.runtime import startup; startup.import_tensorflow();"
        "from classifier.runtime import private; print(private.uses_onednn())"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.strip() == expected


def test_a_custom_gradient_lasts_as_long_as_its_graph_and_no_longer():
    @tf.function
    def doubled(x):
        return private.custom_gradient(lambda x: (x + 0, lambda upstream: 2 * upstream))(x)

    graph = weakref.ref(doubled.get_concrete_function(x := tf.constant(1.0)).graph)
    gc.collect()
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = doubled(x)
    assert tape.gradient(y, x).numpy() == 2
    doubled = tape = y = None
    gc.collect()
    assert graph() is None


def test_add_n_starts_with_the_term_whose_buffer_is_free():
    @tf.function(autograph=False)
    def add(values, in_use):
        terms = [tf.floor(value) for value in values]
        return tf.add_n(terms), terms[:in_use]

    values = [tf.constant([value]) for value in (1.0, 1e8, -1e8)]
    assert [add(values, in_use)[0].numpy()[0] for in_use in (0, 2)] == [0, 1]


def test_op_determinism_is_restored_whichever_context_ends_first():
    from tensorflow.python.framework.config import is_op_determinism_enabled

    before = is_op_determinism_enabled()
    first, second = private.op_determinism(not before), private.op_determinism(not before)
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert is_op_determinism_enabled() != before
    second.__exit__(None, None, None)
    assert is_op_determinism_enabled() == before
