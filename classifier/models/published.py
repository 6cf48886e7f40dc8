"""Holds what the families share for converting published models.

This module imports neither TensorFlow nor NumPy.
"""

import logging
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from classifier.errors import UserError
from classifier.models.hub import Repository

log = logging.getLogger(__name__)

_NORM_WEIGHT_NAMES = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
    "lambda1": "gamma",
}
_PILLOW_BICUBIC = 3
# These timm arguments either don't affect inference, or can be read from the tensors' shapes.
_IGNORED_TIMM_ARGUMENTS = re.compile(r"\w*drop\w*_rate|num_classes|in_chans|img_size")


class Published(NamedTuple):
    """Holds a published model's options, preprocessing and weights, under this package's names."""

    name: str
    model_params: dict[str, Any]
    dataset: dict[str, Any]  # the preprocessing, as keys of `train_dataset`
    weights: dict[str, Any]


def to_keras_weights(
    tensors: dict[str, Any], layer_renames: dict[str, str], norm_suffix: str
) -> dict[str, Any]:
    """Converts PyTorch tensors to the names and axis order of Keras weights.

    `layer_renames` maps regular expressions to replacements, which are applied to each layer's name
    in order. `norm_suffix` is a regular expression for the end of a normalisation layer's name.
    """
    weights = {}
    for name, tensor in tensors.items():
        layer, _, role = name.rpartition(".")
        for pattern, replacement in layer_renames.items():
            layer = re.sub(pattern, replacement, layer)
        if re.search(f"({norm_suffix})$", layer):
            role = _NORM_WEIGHT_NAMES.get(role, role)
        elif role == "weight":  # PyTorch's axes are [outputs, inputs, ...].
            role = "kernel"
            tensor = tensor.transpose(*range(2, tensor.ndim), 1, 0)
            if layer.endswith("conv_dw"):
                role = "depthwise_kernel"
                tensor = tensor.swapaxes(2, 3)
        if role != "num_batches_tracked":
            weights[f"{layer}/{role}"] = tensor.astype("float32", order="C")
    return weights


def count_layers(weights: Collection[str], prefix: str) -> int:
    """Counts the numbered layers with this prefix, such as `blocks.0` and `blocks.1`."""
    matches = (re.match(rf"{re.escape(prefix)}(\d+)", name) for name in weights)
    return len({match[1] for match in matches if match})


def timm_arguments(repository: Repository, known: Collection[str], pool: str) -> dict[str, Any]:
    """Returns a timm model's `model_args`, and refuses any argument that is not supported.

    An unknown argument could change the outputs without changing any tensor's shape. `known` lists
    the arguments that the caller handles, and `pool` is the only `global_pool` that it supports.
    """
    config = repository.settings()
    arguments = {"global_pool": config.get("global_pool") or pool, **config.get("model_args", {})}
    for key, value in arguments.items():
        is_supported_pool = key == "global_pool" and value == pool
        if not (key in known or _IGNORED_TIMM_ARGUMENTS.fullmatch(key) or is_supported_pool):
            raise UserError(
                f"{repository.name}: {key}: {value} is not supported. Choose a model without "
                "this setting."
            )
    return arguments


def timm_preprocessing(repository: Repository) -> dict[str, Any]:
    """Translates timm's `pretrained_cfg` into the preprocessing keys of `train_dataset`."""
    config = repository.settings()["pretrained_cfg"]
    crop_mode = config.get("crop_mode", "center")
    if crop_mode not in ("center", "squash"):
        log.warning(
            f"{repository.name}: its crop_mode, {crop_mode}, is not supported, so a centre crop "
            "is used instead."
        )
    return {
        "image_size": config["input_size"][1:],
        "resize": "squeezed_crop" if crop_mode == "squash" else "center_crop",
        "crop_fraction": config.get("crop_pct", 0.875),
        "interpolation": "bicubic" if config.get("interpolation") == "bicubic" else "bilinear",
        "mean": config["mean"],
        "std": config["std"],
    }


def processor_preprocessing(processor: dict[str, Any], default_size: Any) -> dict[str, Any]:
    """Translates a `preprocessor_config.json` into the preprocessing keys of `train_dataset`."""
    size = _height_and_width(processor.get("size", default_size))
    dataset = {
        "image_size": size,
        "resize": "whole",
        "interpolation": "bicubic" if processor.get("resample") == _PILLOW_BICUBIC else "bilinear",
        "mean": processor.get("image_mean", [0.5] * 3),
        "std": processor.get("image_std", [0.5] * 3),
    }
    if not processor.get("do_normalize", True):
        dataset |= {"mean": [0.0] * 3, "std": [1.0] * 3}
    # The config's mean and std apply to pixels from 0 to 1, whatever the processor rescales to.
    rescale_factor = (
        processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    )
    scale = round(255 * rescale_factor, 9)
    dataset |= {key: [value / scale for value in dataset[key]] for key in ("mean", "std")}
    if "crop_pct" in processor and size[0] < 384:  # ConvNeXt's processor, which ResNets share
        dataset |= {"resize": "center_crop", "crop_fraction": processor["crop_pct"] or 0.875}
    if processor.get("do_center_crop"):
        crop = _height_and_width(processor["crop_size"])
        has_both_sides = isinstance(processor.get("size"), dict) and "height" in processor["size"]
        resize = "squeezed_crop" if has_both_sides else "center_crop"
        dataset |= {"image_size": crop, "resize": resize, "crop_fraction": crop[0] / size[0]}
    return dataset


def _height_and_width(size: Any) -> list[int]:
    if isinstance(size, int):
        return [size, size]
    return [size.get(side) or size["shortest_edge"] for side in ("height", "width")]
