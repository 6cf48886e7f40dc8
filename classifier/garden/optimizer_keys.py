"""Garden's `model.optimizer` and `model.learning_rate`, which hold the keys of every kind."""

from classifier.config import values as v
from classifier.config.optimizer import OPTIMIZERS, SCHEDULES
from classifier.config.section import Choice, ConfigError
from classifier.garden.keys import Keys

_OPTIMIZER, _RATE = "model.optimizer", "model.learning_rate"


def translate(keys: Keys) -> None:
    _optimizer(keys)
    _schedule(keys)


def _optimizer(keys: Keys) -> None:
    if keys.is_gardens:
        keys.put(f"{_OPTIMIZER}.name", keys.get(f"{_OPTIMIZER}.name", str, "momentum").lower())
    name = keys.get(f"{_OPTIMIZER}.name")
    if name == "rmsprop" and not keys.get(f"{_OPTIMIZER}.rho"):
        keys.rename(f"{_OPTIMIZER}.decay", f"{_OPTIMIZER}.rho")
    if not keys.is_gardens:
        return
    if name == "adamw":
        own = {"weight_decay": 0.01, "decay_all_weights": True, "global_clipnorm": 1.0}
        for key, value in own.items():
            keys.offer(f"{_OPTIMIZER}.{key}", value)
    _keep_own(keys, _OPTIMIZER, OPTIMIZERS, "decay")


def _schedule(keys: Keys) -> None:
    name, scale = keys.get(f"{_RATE}.name"), f"{_RATE}.scale_by_batch_size"
    is_theirs = name in ("stepwise", "piecewise_constant_with_warmup", "cosine_with_warmup")
    if not (is_theirs or keys.is_gardens):
        return
    if not keys.get(scale, v.NonNegative):
        keys.take(scale)
    if name == "cosine_with_warmup":
        for key in (f"{_RATE}.initial_lr", scale):
            keys.drop(key, "as in Model Garden, this schedule peaks at 0.1 x batch / 256")
        keys.put(_RATE, {"name": "cosine", "initial_lr": 0.1, "scale_by_batch_size": 1 / 256})
    elif is_theirs or name == "stepped":
        keys.put(f"{_RATE}.name", "stepped")
        # Those that `--model_type` brings are `stepwise`'s, under any name.
        if name == "stepwise" or not keys.is_stated(f"{_RATE}.multipliers"):
            _rates_to_multipliers(keys)
    _keep_own(keys, _RATE, SCHEDULES)


def _rates_to_multipliers(keys: Keys) -> None:
    """Garden's are rates an example, and its peak is only where the warm-up ends."""
    rates = keys.get(f"{_RATE}.multipliers", v.Amounts)
    if not rates:
        raise ConfigError(f"{_RATE}.multipliers", "is needed. List a rate for each stretch.")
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


def _keep_own(keys: Keys, section: str, choice: Choice, *others: str) -> None:
    """Drops the keys of the other kinds. Unknown ones stay, to be refused."""
    name = keys.get(f"{section}.name", str)
    if name in choice.kinds:
        known = {key for kind in choice.kinds.values() for key in kind.fields()} | set(others)
        for key in sorted(known - set(choice.kinds[name].fields())):
            keys.drop(f"{section}.{key}", f"as in Model Garden, {name} has no such option")
