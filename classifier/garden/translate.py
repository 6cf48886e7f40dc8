"""Translates Model Garden's config keys. Native keys and unknown keys pass through unchanged."""

from collections.abc import Sequence
from typing import Any, Literal

from classifier.config import values as v
from classifier.config.files.layers import Layer
from classifier.config.section import ConfigError
from classifier.errors import UserError
from classifier.garden import dataset_keys, model_keys, optimizer_keys
from classifier.garden.defaults import MODEL_TYPES, default_layer
from classifier.garden.keys import Keys

_UNREAD_REASON = "Model Garden's classifier never reads it either"
_PRECISIONS = {"fp32": "float32", "bf16": "bfloat16"}
_MAX_STEPS_PER_LOOP = 100  # short enough that a request to stop is handled promptly


def translate(
    layers: Sequence[Layer], model_type: str | None = None, is_quiet: bool = False
) -> Layer:
    """Merges `layers` as Model Garden does, and translates the result to native keys.

    Unlike `Layer.over`, this merge never drops an inherited key. A `model_type` puts Model Garden's
    defaults for that model below the layers. `is_quiet` hides the warnings about unused keys.
    """
    model_type = model_type or next(filter(None, map(_detect_model_type, layers)), None)
    merged = default_layer(model_type) if model_type else Layer()
    for layer in layers:
        values = _merged(merged.values, layer.values, as_garden=bool(model_type))
        merged = Layer(
            values,
            merged.places | layer.places,
            merged.blanks | layer.blanks,
            merged.ages | layer.ages,
        )
    keys = Keys(merged, uses_garden_defaults=bool(model_type))
    try:
        if model_type:
            keys.put("model.name", model_type)
        _translate_runtime(keys)
        _translate_train(keys)
        inputs = model_keys.translate(keys)
        dataset_keys.translate(keys, inputs)
        optimizer_keys.translate(keys)
    except ConfigError as error:
        place = keys.layer.place_of(error.key)
        raise UserError(f"{place}: {error}" if place else str(error)) from None
    if not is_quiet:
        keys.warn_about_unused()
    return keys.layer


def _detect_model_type(layer: Layer) -> str | None:
    """Returns the model type if `layer` is a `params.yaml` that Model Garden wrote, or else None.

    Such a file has a top-level `mode` or `model_name`, and the model type as its `model.name`.
    """
    model = layer.values.get("model")
    name = str(model.get("name")).lower() if isinstance(model, dict) else None
    is_garden_file = name in MODEL_TYPES and {"mode", "model_name"} & set(layer.values)
    return name if is_garden_file else None


def _merged(old: Any, new: Any, as_garden: bool) -> Any:
    """Merges `new` over `old` recursively.

    With `as_garden`, a null unsets a single key, but leaves a whole section as it was.
    """
    if not isinstance(new, dict):
        return old if new is None and as_garden and isinstance(old, dict) else new
    merged = dict(old) if isinstance(old, dict) else {}
    for name, value in new.items():
        merged[name] = _merged(merged.get(name), value, as_garden)
        if merged[name] is None and as_garden:
            del merged[name]
    return merged


def _translate_runtime(keys: Keys) -> None:
    strategy = "runtime.distribution_strategy"
    if str(keys.get(strategy)).lower() == "parameter_server":
        raise ConfigError(strategy, "parameter_server is not supported. Use multi_worker_mirrored.")
    if keys.get("runtime.task_index") in ("-1", -1):
        keys.pop("runtime.task_index")
    if keys.get("runtime.tpu") == "":
        keys.put("runtime.tpu", "local")
    if keys.uses_garden_defaults:
        implied = {"runtime.tpu": "tpu", "runtime.worker_hosts": "multi_worker_mirrored"}
        for key, name in implied.items():
            if keys.get(key) and not keys.is_stated(strategy):
                keys.put(strategy, name)
        keys.put(strategy, keys.get(strategy, str, "mirrored").lower())
        if keys.get(strategy) in ("off", "tpu", "multi_worker_mirrored"):
            keys.drop(
                "runtime.num_gpus",
                "as in Model Garden, this strategy finds the number of devices itself",
                0,
            )
        if keys.get(strategy) != "tpu":
            keys.drop("runtime.tpu", "as in Model Garden, only the tpu strategy reads it")
        if keys.get(strategy) not in ("mirrored", "multi_worker_mirrored", "auto"):
            keys.drop(
                "runtime.all_reduce_alg",
                "as in Model Garden, this strategy has no all-reduce to configure",
            )
    if keys.get(strategy) not in ("mirrored", "one_device") and not keys.is_stated(
        "runtime.num_gpus"
    ):
        # Model Garden's default of 0 GPUs is meant only for its default strategy.
        keys.pop("runtime.num_gpus")
    unread_defaults = {
        "mixed_precision_dtype": None,
        "dataset_num_private_threads": None,
        "tpu_enable_xla_dynamic_padder": None,
        "num_cores_per_replica": 1,
        "default_shard_dim": -1,
        "use_tpu_mp_strategy": False,
    }
    for name, default in unread_defaults.items():
        keys.drop(f"runtime.{name}", _UNREAD_REASON, default)
    _translate_precision(keys)


def _translate_precision(keys: Keys) -> None:
    names = Literal["float32", "bfloat16", "float16", "fp32", "bf16"]
    if dtype := keys.pop("train_dataset.dtype", names):
        precision = _PRECISIONS.get(dtype, dtype)
        keys.drop("runtime.precision", "train_dataset.dtype sets the precision", precision)
        keys.put("runtime.precision", precision, "train_dataset.dtype")
    if keys.get("validation_dataset.dtype") in (dtype, "float32"):
        keys.pop("validation_dataset.dtype")
    keys.drop("validation_dataset.dtype", "evaluation is always in float32")
    if keys.uses_garden_defaults and dtype == "float16":
        keys.set_default("runtime.loss_scale", 128)


def _translate_train(keys: Keys) -> None:
    keys.drop("mode", "only the --mode flag sets the mode", "train_and_eval")
    keys.drop(
        "train.callbacks.enable_backup_and_restore", "every run can be resumed without it", False
    )
    if keys.pop("train.set_epoch_loop", bool):
        steps = keys.get("train.steps", v.Count, _MAX_STEPS_PER_LOOP)
        keys.set_default("train.steps_per_loop", min(steps, _MAX_STEPS_PER_LOOP))
    metrics = keys.get("train.metrics")
    if isinstance(metrics, dict):
        metrics = [name for name in metrics if keys.get(f"train.metrics.{name}", bool)]
    if isinstance(metrics, list):
        keys.pop("train.metrics")
        keys.put(
            "train.metrics",
            ["accuracy" if metric in ("acc", "top_1") else metric for metric in metrics],
        )
    if keys.uses_garden_defaults:
        keys.set_default("export.checkpoint", "latest")
        if not keys.get("train.callbacks.enable_tensorboard", bool, True):
            for name, default in (("track_lr", True), ("write_model_weights", False)):
                keys.drop(f"train.tensorboard.{name}", "TensorBoard is off", default)
