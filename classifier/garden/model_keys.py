"""Translates Model Garden's `model.name`, `model.model_params` and `model.loss`."""

import dataclasses
import logging
from typing import Literal

from classifier.config import values as v
from classifier.config.section import ConfigError
from classifier.garden.keys import Keys

log = logging.getLogger(__name__)
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
# This maps each EfficientNet variant to its image size.
EFFICIENTNET_SIDES = {
    f"efficientnet-{size}": side
    for size, side in zip(
        (*(f"b{number}" for number in range(9)), "l2"),
        (224, 240, 260, 300, 380, 456, 528, 600, 672, 800),
        strict=True,
    )
}
_PARAMS = "model.model_params"


@dataclasses.dataclass
class ModelInputs:
    """Holds the dataset settings that Model Garden keeps in its model.

    The model normalises its input x as (x - shift) / scale.
    """

    classes: int | None = None
    image_size: int | None = None
    shift: tuple[float, ...] | None = None
    scale: tuple[float, ...] | None = None


def translate(keys: Keys) -> ModelInputs:
    """Translates the model's keys, and returns the settings that belong to the dataset."""
    name = str(keys.get("model.name")).lower()
    inputs = ModelInputs()
    keys.pop(
        "model.loss.name", Literal["categorical_crossentropy", "sparse_categorical_crossentropy"]
    )
    if name in ("resnet", "vgg"):
        if not keys.uses_garden_defaults:
            log.warning(
                f"model.name: {name} selects Model Garden's version of the model, with its weight "
                "initialization and its L2 penalty."
            )
        _translate_resnet_or_vgg(keys, name, inputs)
    elif name == "efficientnet":
        _translate_efficientnet(keys, inputs)
    # Model Garden uses the variant's own image size only if the top-level model_name is set too.
    if keys.pop("model_name") == "efficientnet" == name:
        size = keys.get(f"{_PARAMS}.model_name", str, "efficientnet-b0")
        inputs.image_size = EFFICIENTNET_SIDES.get(size)
    if keys.get("model.num_classes", v.Count) in (1000, inputs.classes):
        keys.pop("model.num_classes")
    keys.drop("model.num_classes", "as in Model Garden, model_params has the number of classes")
    return inputs


def _translate_resnet_or_vgg(keys: Keys, name: str, inputs: ModelInputs) -> None:
    keys.put("model.name", {"resnet": "resnet50", "vgg": "vgg16"}[name])
    inputs.classes = keys.pop(f"{_PARAMS}.num_classes", v.Count)
    keys.drop(f"{_PARAMS}.batch_size", "the model takes batches of any size")
    keys.rename(f"{_PARAMS}.batch_norm_decay", f"{_PARAMS}.bn_momentum")
    uses_l2 = keys.pop(f"{_PARAMS}.use_l2_regularizer", bool, True)
    keys.set_default(f"{_PARAMS}.l2", 1e-4 if uses_l2 else 0.0)
    if name == "resnet":
        for key, value in (("stem", "standard"), ("padding", "same"), ("init", "model_garden")):
            keys.set_default(f"{_PARAMS}.{key}", value)
        if keys.pop(f"{_PARAMS}.rescale_inputs", bool):
            inputs.shift = tuple(mean / 255 for mean in (123.68, 116.78, 103.94))
            inputs.scale = (1 / 255,) * 3


def _translate_efficientnet(keys: Keys, inputs: ModelInputs) -> None:
    overrides = f"{_PARAMS}.overrides"
    keys.put("model.name", "efficientnet")
    inputs.classes = keys.pop(f"{overrides}.num_classes", v.Count)
    if keys.pop(f"{overrides}.rescale_input", bool):
        inputs.shift = tuple(255 * mean for mean in IMAGENET_MEAN)
        inputs.scale = tuple(255 * std for std in IMAGENET_STD)
    if keys.get(f"{overrides}.dtype") in ("float32", keys.get("runtime.precision")):
        keys.pop(f"{overrides}.dtype")
    keys.drop(f"{overrides}.dtype", "train_dataset.dtype sets the precision")
    keys.drop(
        f"{overrides}.batch_norm",
        "each replica computes its own batch norm statistics, as in Model Garden on up to 8 "
        "cores. To share them between replicas, set model.sync_batch_norm",
        "default",
    )
    keys.drop(f"{overrides}.data_format", "images are always channels_last", "channels_last")
    keys.drop(f"{overrides}.resolution", "train_dataset.image_size sets the size")
    keys.drop(f"{overrides}.model_name", "it only names the Keras model", "efficientnet")
    keys.rename(f"{overrides}.input_channels", "train_dataset.num_channels")
    native_names = {
        "bn_momentum": "bn_momentum",
        "dropout_rate": "dropout",
        "drop_connect_rate": "drop_connect",
        "weight_decay": "l2",
    }
    for garden_name, name in native_names.items():
        keys.rename(f"{overrides}.{garden_name}", f"{_PARAMS}.{name}")
    for name in keys.names(overrides):
        if name in ("blocks", "model_config"):
            raise ConfigError(f"{overrides}.{name}", "is not supported. Use a model of your own.")
        keys.rename(f"{overrides}.{name}", f"{_PARAMS}.{name}")
    keys.pop(overrides, dict)
    if keys.uses_garden_defaults:
        keys.set_default(f"{_PARAMS}.bn_momentum", 0.99)
        keys.set_default(f"{_PARAMS}.l2", 5e-6)
    keys.pop(f"{_PARAMS}.weights_format")  # The format is detected from the files.
    if path := keys.pop(f"{_PARAMS}.model_weights_path", str):
        keys.put("model.pretrained", path, f"{_PARAMS}.model_weights_path")
