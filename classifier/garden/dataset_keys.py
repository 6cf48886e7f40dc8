"""Translates Model Garden's `train_dataset` and `validation_dataset` sections."""

from typing import Annotated

from classifier.config import values as v
from classifier.config.augmenter import PAPER_OPERATIONS
from classifier.config.section import ConfigError, nearest
from classifier.garden.keys import Keys
from classifier.garden.model_keys import IMAGENET_MEAN, IMAGENET_STD, ModelInputs
from classifier.runtime.files import absolute

_TRAIN, _VALIDATION = SECTIONS = ("train_dataset", "validation_dataset")
_AUGMENTER = f"{_TRAIN}.augmenter"
_POLICY_PARAMS = """num_layers magnitude magnitude_std prob_to_apply exclude_ops translate_const
cutout_const augmentation_name"""
_SHUFFLED = "each epoch's order is computed from the seed, so there is no shuffle buffer"
# For each unused key, this gives the reason why it is unused and Model Garden's default.
_UNUSED = {
    "shuffle_buffer_size": (_SHUFFLED, None),
    "file_shuffle_buffer_size": (_SHUFFLED, None),
    "skip_decoding": ("an image is decoded only when it is cropped", True),
    "num_devices": ("as in Model Garden, the strategy counts the devices", 1),
    "one_hot": ("as in Model Garden, the loss takes the labels in the form it needs", None),
}


def translate(keys: Keys, inputs: ModelInputs) -> None:
    for section in SECTIONS:
        if keys.pop(f"{section}.tf_data_service"):
            raise ConfigError(
                f"{section}.tf_data_service",
                "is not supported, because a resumed run could not replay the service's batches. "
                "Remove it.",
            )
        has_name_for_records = (
            keys.get(f"{section}.name") and keys.get(f"{section}.builder") == "records"
        )
        if has_name_for_records and not keys.uses_garden_defaults:
            raise ConfigError(
                f"{section}.name",
                "only the tfds builder uses it. If this is a Model Garden config, add "
                "--model_type.",
            )
        for name, (reason, default) in _UNUSED.items():
            keys.drop(f"{section}.{name}", reason, default)
        for name in ("image_size", "num_classes", "num_channels", "num_examples"):
            if keys.get(f"{section}.{name}") == "infer":
                keys.pop(f"{section}.{name}")
    _translate_normalisation(keys, inputs)
    _translate_augmenter(keys)
    if inputs.image_size:
        keys.pop(f"{_VALIDATION}.image_size")
        keys.put(f"{_TRAIN}.image_size", inputs.image_size)
    if keys.uses_garden_defaults:
        _translate_sources(keys)
        keys.set_default(f"{_TRAIN}.resize", "model_garden")
    _translate_num_classes(keys, inputs)
    _translate_epoch_length(keys)


def _translate_sources(keys: Keys) -> None:
    is_native_builder = keys.get(f"{_TRAIN}.builder") not in ("records", "tfds", "synthetic")
    if is_native_builder and not keys.is_stated(f"{_VALIDATION}.builder"):
        keys.put(f"{_VALIDATION}.builder", "auto")
    for section in SECTIONS:
        builder, split = keys.get(f"{section}.builder"), f"{section}.split"
        if builder != "tfds":
            keys.pop(f"{section}.name")  # Model Garden reads it only to infer sizes.
            keys.drop(f"{section}.download", "only the tfds builder downloads data", False)
        if builder == "records":
            listed = keys.pop(f"{section}.filenames", v.Paths)
            pattern = f"{keys.pop(split, str, '')}*"
            keys.put(f"{section}.filenames", list(map(absolute, listed)) if listed else [pattern])
            keys.set_default(f"{section}.first_label", 1)
        elif builder == "synthetic":
            keys.pop(split)
            keys.pop(f"{section}.data_dir")
        elif builder != "tfds" and not keys.is_stated(split):
            keys.pop(split)
    if keys.get(f"{_VALIDATION}.data_dir") == keys.get(f"{_TRAIN}.data_dir"):
        # Without its own data_dir, the validation data follows train_dataset.data_dir.
        keys.pop(f"{_VALIDATION}.data_dir")


def _translate_num_classes(keys: Keys, inputs: ModelInputs) -> None:
    """Takes the number of classes from the model, as Model Garden does, and not from the data."""
    is_numbered = keys.get(f"{_TRAIN}.builder") in ("records", "synthetic")
    classes = inputs.classes or (1000 if keys.uses_garden_defaults and is_numbered else None)
    if classes:
        reason = "as in Model Garden, model.model_params has the number of classes"
        keys.drop(f"{_TRAIN}.num_classes", reason, classes)
        keys.put(f"{_TRAIN}.num_classes", classes)
    for name in ("num_classes", "num_channels"):
        train_value = keys.get(f"{_TRAIN}.{name}", v.Count)
        keys.drop(
            f"{_VALIDATION}.{name}", "the value in train_dataset applies to all data", train_value
        )


def _translate_epoch_length(keys: Keys) -> None:
    is_generated = keys.get(f"{_TRAIN}.builder") == "synthetic"
    if keys.uses_garden_defaults or (keys.get(f"{_TRAIN}.builder") in ("records", "tfds")):
        if keys.get("train.steps"):
            keys.drop(f"{_TRAIN}.num_examples", "train.steps sets the length of an epoch")
        keys.rename(f"{_TRAIN}.num_examples", "train.examples_per_epoch")
        if not is_generated and keys.get(f"{_VALIDATION}.builder") != "synthetic":
            keys.drop(f"{_VALIDATION}.num_examples", "every validation example is always evaluated")


def _translate_normalisation(keys: Keys, inputs: ModelInputs) -> None:
    """Combines the dataset's and the model's normalisation into one `mean` and `std`.

    Model Garden normalises in the dataset, and may normalise again in the model. The combined
    values apply to pixels in the range 0 to 1.
    """
    subtracts_mean = _pop_normalisation_switch(keys, "mean_subtract")
    standardizes = _pop_normalisation_switch(keys, "standardize")
    if subtracts_mean is None and standardizes is None and not inputs.shift:
        return
    mean = list(IMAGENET_MEAN) if subtracts_mean else [0.0] * 3
    std = list(IMAGENET_STD) if standardizes else [1 / 255] * 3
    if inputs.shift and inputs.scale:
        mean = [m + s * shift for m, s, shift in zip(mean, std, inputs.shift, strict=True)]
        std = [s * scale for s, scale in zip(std, inputs.scale, strict=True)]
    for name, values in (("mean", mean), ("std", std)):
        keys.set_default(f"{_TRAIN}.{name}", [float(f"{value:.12g}") for value in values])


def _pop_normalisation_switch(keys: Keys, name: str) -> bool | None:
    """Removes the switch `name` from both datasets, and returns its value in `train_dataset`."""
    train = keys.pop(f"{_TRAIN}.{name}", bool)
    validation = keys.pop(f"{_VALIDATION}.{name}", bool)
    if validation is not None and bool(train) != validation:
        raise ConfigError(
            f"{_VALIDATION}.{name}",
            f"differs from {_TRAIN}.{name}, but a model has one preprocessing for all data. "
            "Set both alike.",
        )
    if train is not None and not keys.uses_garden_defaults and keys.get(f"{_TRAIN}.mean"):
        raise ConfigError(
            f"{_TRAIN}.{name}",
            f"contradicts {_TRAIN}.mean, which is already set. Remove one of the two keys. With "
            "--model_type, use --params_override for this key instead of --set.",
        )
    return train


def _translate_augmenter(keys: Keys) -> None:
    for name in keys.names(f"{_VALIDATION}.augmenter"):
        keys.drop(
            f"{_VALIDATION}.augmenter.{name}", "as in Model Garden, evaluation never augments"
        )
    keys.pop(f"{_VALIDATION}.augmenter")
    name = keys.get(f"{_AUGMENTER}.name", str, "none")
    params = f"{_AUGMENTER}.params"
    if name in ("randaugment", "autoaugment") and (keys.uses_garden_defaults or keys.names(params)):
        _translate_policy(keys, name)
    for unknown in keys.names(params):
        guess = nearest(unknown, _POLICY_PARAMS.split())
        fix = f"Did you mean {guess}?" if guess and guess != unknown else "Remove it."
        raise ConfigError(f"{params}.{unknown}", f"is not supported with {name}. {fix}")
    keys.pop(params)
    if keys.uses_garden_defaults:
        if name == "none":
            keys.put(_AUGMENTER, {"name": "basic", "crop": 1, "shift": 0, "rotate": 0})
        keys.set_default(f"{_AUGMENTER}.resized_crop", 0.05)
        keys.set_default(f"{_AUGMENTER}.flip", True)


def _translate_policy(keys: Keys, name: str) -> None:
    """Translates the `params` of RandAugment or AutoAugment, with Model Garden's defaults."""

    def move_param(garden_name: str, native_name: str, default: object) -> None:
        keys.rename(f"{_AUGMENTER}.params.{garden_name}", f"{_AUGMENTER}.{native_name}")
        keys.set_default(f"{_AUGMENTER}.{native_name}", default)

    is_randaugment = name == "randaugment"
    move_param("translate_const", "translate_pixels", 100 if is_randaugment else 250)
    move_param("cutout_const", "cutout_pixels", 40 if is_randaugment else 100)
    if not is_randaugment:
        move_param("augmentation_name", "policy", None)
        return
    move_param("num_layers", "num_layers", None)
    move_param("magnitude", "magnitude", 10)
    move_param("prob_to_apply", "probability", None)
    if keys.pop(f"{_AUGMENTER}.params.magnitude_std", v.NonNegative):
        # Model Garden uses a standard deviation of 1 for any value other than 0.
        keys.put(f"{_AUGMENTER}.magnitude_std", 1)
    excluded = keys.pop(f"{_AUGMENTER}.params.exclude_ops", Annotated[list[str], v.Listed], [])
    operations = (*PAPER_OPERATIONS, "Invert", "SolarizeAdd", "Cutout")
    keys.set_default(
        f"{_AUGMENTER}.operations",
        [operation for operation in operations if operation not in excluded],
    )
