"""Translates Model Garden's `model.optimizer` and `model.learning_rate` sections.

In Model Garden, each section holds the keys of every optimizer or schedule at once.
"""

from classifier.config import values as v
from classifier.config.optimizer import OPTIMIZERS, SCHEDULES
from classifier.config.section import Choice, ConfigError
from classifier.garden.keys import Keys

_OPTIMIZER = "model.optimizer"
_RATE = "model.learning_rate"


def translate(keys: Keys) -> None:
    _translate_optimizer(keys)
    _translate_schedule(keys)


def _translate_optimizer(keys: Keys) -> None:
    if keys.uses_garden_defaults:
        keys.put(f"{_OPTIMIZER}.name", keys.get(f"{_OPTIMIZER}.name", str, "momentum").lower())
    name = keys.get(f"{_OPTIMIZER}.name")
    if name == "rmsprop" and not keys.get(f"{_OPTIMIZER}.rho"):
        keys.rename(f"{_OPTIMIZER}.decay", f"{_OPTIMIZER}.rho")
    if not keys.uses_garden_defaults:
        return
    if name == "adamw":
        garden_defaults = {"weight_decay": 0.01, "decay_all_weights": True, "global_clipnorm": 1.0}
        for key, value in garden_defaults.items():
            keys.set_default(f"{_OPTIMIZER}.{key}", value)
    _drop_keys_of_other_kinds(keys, _OPTIMIZER, OPTIMIZERS, "decay")


def _translate_schedule(keys: Keys) -> None:
    name = keys.get(f"{_RATE}.name")
    scale_key = f"{_RATE}.scale_by_batch_size"
    is_garden_name = name in ("stepwise", "piecewise_constant_with_warmup", "cosine_with_warmup")
    if not (is_garden_name or keys.uses_garden_defaults):
        return
    if not keys.get(scale_key, v.NonNegative):
        keys.pop(scale_key)
    if name == "cosine_with_warmup":
        for key in (f"{_RATE}.initial_lr", scale_key):
            keys.drop(key, "as in Model Garden, this schedule peaks at 0.1 x batch / 256")
        keys.put(_RATE, {"name": "cosine", "initial_lr": 0.1, "scale_by_batch_size": 1 / 256})
    elif is_garden_name or name == "stepped":
        keys.put(f"{_RATE}.name", "stepped")
        # The default multipliers from `--model_type` are per-example rates, as `stepwise` defines
        # them, even if the user has changed the schedule's name.
        if name == "stepwise" or not keys.is_stated(f"{_RATE}.multipliers"):
            _rates_to_multipliers(keys)
    _drop_keys_of_other_kinds(keys, _RATE, SCHEDULES)


def _rates_to_multipliers(keys: Keys) -> None:
    """Converts Model Garden's `multipliers` to multipliers of the peak learning rate.

    Model Garden's values are learning rates per example, and its `initial_lr` only sets where the
    warm-up ends.
    """
    rates = keys.get(f"{_RATE}.multipliers", v.Amounts)
    if not rates:
        raise ConfigError(
            f"{_RATE}.multipliers",
            "is missing. List a learning rate for each interval between the boundaries.",
        )
    initial = keys.get(f"{_RATE}.initial_lr", v.NonNegative)
    scale = keys.get(f"{_RATE}.scale_by_batch_size", v.Positive)
    if not (initial and scale):
        if keys.get(f"{_RATE}.warmup_epochs", v.NonNegative) and initial is not None:
            keys.put(f"{_RATE}.warmup_lr", initial)
        initial, scale = max(rates) or 1.0, 1.0
    multipliers = [float(f"{rate / (initial * scale):.12g}") for rate in rates]
    keys.put(
        _RATE, {"initial_lr": initial, "scale_by_batch_size": scale, "multipliers": multipliers}
    )


def _drop_keys_of_other_kinds(keys: Keys, section: str, choice: Choice, *others: str) -> None:
    """Drops the keys that only other optimizers or schedules have, and the keys in `others`.

    Unknown keys are kept, so that the config's validation refuses them.
    """
    name = keys.get(f"{section}.name", str)
    if name in choice.kinds:
        known = {key for kind in choice.kinds.values() for key in kind.fields()} | set(others)
        for key in sorted(known - set(choice.kinds[name].fields())):
            keys.drop(f"{section}.{key}", f"as in Model Garden, {name} has no such option")
