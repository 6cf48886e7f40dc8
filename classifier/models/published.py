"""Published models under our names: timm's ResNets, and transformers' ViT and DINOv2."""

import dataclasses
import math
import re
from typing import Any

import numpy as np

from classifier.errors import UserError
from classifier.models.hub import Repository

Tensors = dict[str, np.ndarray]
_RESNETS = ("resnet18", "resnet34", "resnet50", "resnet101")
_NORM = {
    "weight": "gamma",
    "bias": "beta",
    "running_mean": "moving_mean",
    "running_var": "moving_variance",
    "lambda1": "gamma",
}
# What only pre-training uses. Any other tensor has to find a weight.
_UNUSED = re.compile(r".*(num_batches_tracked|embeddings\.mask_token)|pooler\.dense\.\w+")
_TRANSFORMER_LAYERS = {
    r"embeddings\.patch_embeddings\.projection": "patches",
    r"encoder\.layer\.(\d+)": r"block\1",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"attention\.attention\.": "",
    r"attention\.output\.dense": "proj",
    r"intermediate\.dense|mlp\.fc1": "fc1",
    r"output\.dense|mlp\.fc2": "fc2",
    r"layer_scale": "scale",
    r"^layernorm": "norm",
    r"^classifier": "logits",
}
_PILLOW_BICUBIC = 3


@dataclasses.dataclass(frozen=True)
class Published:
    model: dict[str, Any]  # its keys of the `model` section
    dataset: dict[str, Any]  # and of `train_dataset`
    weights: Tensors
    sha256: str


def read_published(name: str) -> Published:
    repository = Repository(name)
    config = repository.settings()
    kind = config.get("architecture") or config.get("model_type")
    if not config:
        raise UserError(f"{name}: is no folder here, and no model on the hub. Check the name.")
    if not (config.get("architecture") in _RESNETS or kind in ("vit", "dinov2")):
        raise UserError(
            f"{name}: its architecture, {kind}, is not supported. Use one of timm's "
            f"{', '.join(_RESNETS)}, or a ViT or DINOv2 of transformers, such as "
            "timm/resnet18.a1_in1k or facebook/dinov2-small."
        )
    try:
        describe = _resnet if kind in _RESNETS else _transformer
        model, dataset = describe(repository, config)
        tensors, sha256 = repository.tensors()
        weights = _renamed(tensors) if kind in _RESNETS else _fused(_renamed(tensors))
    except (LookupError, TypeError, ValueError) as error:
        if isinstance(error, UserError):
            raise
        raise UserError(f"{name}: is not laid out as a {kind} is ({error!r}).") from None
    return Published(model, dataset | {"num_channels": len(dataset["mean"])}, weights, sha256)


def _resnet(_: Repository, config: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    data = config["pretrained_cfg"]
    return {"name": config["architecture"], "model_params": {"stem": "standard"}}, {
        "image_size": data["input_size"][1:],
        "resize": "center_crop",
        "crop_fraction": data.get("crop_pct", 0.875),
        "interpolation": "bicubic" if data.get("interpolation") == "bicubic" else "bilinear",
        "mean": data["mean"],
        "std": data["std"],
    }


def _transformer(
    repository: Repository, config: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    for key, usual in (("hidden_act", "gelu"), ("use_swiglu_ffn", False), ("qkv_bias", True)):
        if config.get(key, usual) != usual:
            raise UserError(f"{repository.name}: {key}: {config[key]} is not supported.")
    is_dino, width = config["model_type"] == "dinov2", config["hidden_size"]
    params = {
        "patch_size": config["patch_size"],
        "width": width,
        "depth": config["num_hidden_layers"],
        "heads": config["num_attention_heads"],
        "mlp_width": int(width * config["mlp_ratio"]) if is_dino else config["intermediate_size"],
        "norm_epsilon": config["layer_norm_eps"],
        "layer_scale": is_dino,
        "pooling": "token_and_mean" if is_dino else "token",
    }
    data = repository.settings("preprocessor_config.json")
    if is_dino and not data:
        raise UserError(f"{repository.name}: has no preprocessor_config.json. Add it.")
    size = _sides(data.get("size", config["image_size"]))
    dataset = {
        "image_size": size,
        "resize": "whole",
        "interpolation": "bicubic" if data.get("resample") == _PILLOW_BICUBIC else "bilinear",
        "mean": data.get("image_mean", [0.5] * 3),
        "std": data.get("image_std", [0.5] * 3),
    }
    if data.get("do_center_crop"):
        crop = _sides(data["crop_size"])
        dataset |= {"image_size": crop, "resize": "center_crop", "crop_fraction": crop[0] / size[0]}
    return {"name": "vit", "model_params": params}, dataset


def _sides(size: Any) -> list[int]:
    if isinstance(size, int):
        return [size, size]
    return [size.get(side) or size["shortest_edge"] for side in ("height", "width")]


def _renamed(tensors: Tensors) -> Tensors:
    weights = {}
    for name, tensor in tensors.items():
        name = re.sub(r"^(vit|dinov2)\.", "", name)
        if _UNUSED.fullmatch(name):
            continue
        layer, _, kind = name.rpartition(".")
        for theirs, ours in {r"^fc$": "logits", **_TRANSFORMER_LAYERS}.items():
            layer = re.sub(theirs, ours, layer)
        if re.search(r"(bn\d|norm\d?|scale\d|downsample\.1)$", layer):
            kind = _NORM.get(kind, kind)
        elif kind == "weight":  # PyTorch has the outputs first, then the inputs
            kind, tensor = "kernel", tensor.transpose(*range(2, tensor.ndim), 1, 0)
        weights[f"{layer}/{kind}"] = np.ascontiguousarray(tensor, np.float32)
    return weights


def _fused(weights: Tensors) -> Tensors:
    """Query, key and value are one layer here, and the class token holds its position."""
    for name in [name for name in weights if ".query/" in name]:
        parts = [weights.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        weights[name.replace("query", "qkv")] = np.concatenate(parts, axis=-1)
    positions = weights.pop("embeddings/position_embeddings")[0]
    side = math.isqrt(len(positions) - 1)
    return weights | {
        "tokens/class_token": weights.pop("embeddings/cls_token")[0, 0] + positions[0],
        "tokens/position": positions[1:].reshape(side, side, -1),
    }
