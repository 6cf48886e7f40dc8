"""Builds the user's callbacks, which may be from Keras 3 or from `tf_keras`.

The whole run is one epoch of one `fit`, so `Loop` calls these callbacks itself, at the run's
real epoch boundaries.
"""

import inspect
import logging
import sys
from collections.abc import Sequence
from typing import Any

import tf_keras

from classifier.config.user_code import import_named
from classifier.errors import UserError
from classifier.runtime import private
from classifier.training.step import Learner

log = logging.getLogger(__name__)
_KEY = "train.callbacks.custom"
_SETS_RATE = (
    "sets the learning rate in a way that a resumed run could not restore. Remove the callback, "
    "and set a schedule in model.learning_rate"
)
_SAVES = "cannot save this model. Remove it, since the run saves checkpoints and an export itself"
_REFUSED = {"LearningRateScheduler": _SETS_RATE, "ReduceLROnPlateau": _SETS_RATE}
_REFUSED_IN_KERAS_3 = {
    "ModelCheckpoint": _SAVES,
    "BackupAndRestore": _SAVES,
    "TensorBoard": "is not needed. Remove it, since the run writes TensorBoard's files itself",
    "SwapEMAWeights": "needs a Keras 3 optimizer. Set model.optimizer.moving_average_decay instead",
}
_EVENTS = (
    *("set_model", "set_params", "on_train_begin", "on_train_end", "on_epoch_begin"),
    *("on_epoch_end", "on_train_batch_begin", "on_train_batch_end", "on_test_begin", "on_test_end"),
    *("on_batch_begin", "on_batch_end"),
)


def make_user_callbacks(
    learner: Learner, python_callbacks: Sequence[Any]
) -> tf_keras.callbacks.CallbackList:
    """Returns the callbacks that the config names, followed by those passed from Python."""
    plan = learner.plan
    callbacks = [*map(_make_callback, plan.config.train.callbacks.custom), *python_callbacks]
    callback_list = tf_keras.callbacks.CallbackList(
        [_checked(callback, plan.task.scoring.minimised) for callback in callbacks],
        model=learner,
        verbose=0,
        epochs=plan.timeline.total_epochs,
        steps=plan.timeline.steps_per_epoch,
    )
    return private.without_timing_check(callback_list)


def _checked(callback: Any, minimised: Sequence[str]) -> tf_keras.callbacks.Callback:
    """Returns the callback as one of `tf_keras`, or refuses it."""
    if isinstance(callback, type):
        raise UserError(f"callbacks: {callback.__name__} is a class. Pass {callback.__name__}().")
    name = type(callback).__name__
    keras = sys.modules.get("keras")
    is_keras3 = keras is not None and isinstance(callback, keras.callbacks.Callback)
    if not (is_keras3 or isinstance(callback, tf_keras.callbacks.Callback)):
        raise UserError(f"{_KEY}: {name} should be a subclass of keras.callbacks.Callback.")
    refused = _REFUSED | _REFUSED_IN_KERAS_3 if is_keras3 else _REFUSED
    known = (keras if keras and is_keras3 else tf_keras).callbacks
    for kind, reason in refused.items():
        if isinstance(callback, getattr(known, kind)):
            raise UserError(f"{_KEY}: {name} {reason}.")
    if getattr(callback, "restore_best_weights", False):
        callback.restore_best_weights = False
        log.warning(
            f"{name} does not restore any weights. The run itself exports its best checkpoint, by "
            "evaluation.monitor."
        )
    return _Keras3Callback(callback, minimised) if is_keras3 else callback


class _Keras3Callback(tf_keras.callbacks.Callback):
    """Passes on each event that `Loop` sends."""

    def __init__(self, callback: Any, minimised: Sequence[str]) -> None:
        """`minimised` names the metrics for which lower is better."""
        super().__init__()
        for event in _EVENTS:
            setattr(self, event, getattr(callback, event))
        # Keras 3 finds a metric's direction in its own `compile`, which this model has not had.
        if getattr(callback, "mode", None) == "auto" and hasattr(callback, "monitor"):
            is_minimised = callback.monitor.removeprefix("val_") in minimised
            callback.mode = "min" if is_minimised else "max"


def _make_callback(options: dict[str, Any]) -> Any:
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
