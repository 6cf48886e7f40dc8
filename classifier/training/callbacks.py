"""Builds the user's Keras callbacks.

The whole run is one epoch of one `fit`, so `Loop` calls these callbacks itself, at the run's
real epoch boundaries.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import tf_keras

from classifier.config.user_code import import_named
from classifier.errors import UserError
from classifier.runtime import private
from classifier.training.step import Learner

_KEY = "train.callbacks.custom"


def make_user_callbacks(
    learner: Learner, python_callbacks: Sequence[tf_keras.callbacks.Callback]
) -> tf_keras.callbacks.CallbackList:
    """Returns the callbacks that the config names, followed by those passed from Python."""
    plan = learner.plan
    callbacks = [*map(_make_callback, plan.config.train.callbacks.custom), *python_callbacks]
    rate_setters = (tf_keras.callbacks.LearningRateScheduler, tf_keras.callbacks.ReduceLROnPlateau)
    for callback in callbacks:
        name = type(callback).__name__
        if not isinstance(callback, tf_keras.callbacks.Callback):
            raise UserError(f"{_KEY}: {name} should be a subclass of tf_keras.callbacks.Callback.")
        if isinstance(callback, rate_setters):
            raise UserError(
                f"{_KEY}: {name} sets the learning rate in a way that a resumed run could not "
                "restore. Remove the callback, and set a schedule in model.learning_rate."
            )
    callback_list = tf_keras.callbacks.CallbackList(
        callbacks,
        model=learner,
        verbose=0,
        epochs=plan.timeline.total_epochs,
        steps=plan.timeline.steps_per_epoch,
    )
    return private.without_timing_check(callback_list)


def _make_callback(options: dict[str, Any]) -> tf_keras.callbacks.Callback:
    """Imports the class or function at `options["name"]`, and calls it with the other options."""
    arguments = {key: value for key, value in options.items() if key != "name"}
    factory = import_named(options["name"], _KEY)
    try:
        inspect.signature(factory).bind(**arguments)
    except TypeError as error:
        raise UserError(
            f"{_KEY}: {options['name']} cannot be called with these arguments ({error}). Correct "
            "the keys next to its name."
        ) from None
    return factory(**arguments)
