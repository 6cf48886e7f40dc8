"""The vision transformer (Dosovitskiy et al. 2021), with DINOv2's layer scale as an option."""

import math
import re
from typing import Any, Literal

from classifier.config import values as v
from classifier.config.section import ConfigError, Section, option
from classifier.errors import UserError
from classifier.models.family import Family, Graph, Shape
from classifier.models.hub import Repository
from classifier.models.published import (
    Published,
    count_of,
    processor_keys,
    renamed,
    timm_arguments,
    timm_keys,
)

# Their layers' names, and ours.
_LAYERS = {
    r"^(vit|dinov2)\.": "",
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
_TIMM_LAYERS = {
    r"patch_embed\.proj": "patches",
    r"blocks\.(\d+)": r"block\1",
    r"attn\.|mlp\.": "",
    r"\.ls(\d)": r".scale\1",
    r"^head$": "logits",
}
_HEADS = {"tiny": 3, "small": 6, "base": 12, "large": 16, "huge": 16}
_TIMM_NAMES = [
    f"{kind}_{size}_patch{patch}_{ending}"
    for kind in ("vit", "deit")
    for size in _HEADS
    for patch in (16, 32, 14, 8)
    for ending in (224, 384, "dinov2")
]
_PRETRAINING_ONLY = re.compile(r"embeddings\.mask_token$|pooler\.dense\.\w+$")


class Options(Section):
    """Holds the `model_params` of `vit`."""

    patch_size: v.Count = option(16, "The side of a patch, in pixels.")
    width: v.Count = option(384, "The size of a token.")
    depth: v.Count = option(12, "The number of blocks.")
    heads: v.Count = option(6, "Attention heads in each block.")
    mlp_width: v.Count | None = option(None, "Of each block's hidden layer. Default: 4 x `width`.")
    norm_epsilon: v.Positive = option(1e-6, "Of layer norm.")
    layer_scale: bool = option(False, "Scale each branch by learnt factors, as DINOv2 does.")
    pooling: Literal["token", "token_and_mean"] = option(
        "token", "What the last layer sees: the class token, or the patches' mean too."
    )
    dropout: v.Fraction = option(0.0, "Dropout before the last layer.")
    antialias_positions: bool = option(
        False, "Filter pretrained positions when they are resized, as timm does."
    )

    def check(self) -> None:
        if self.width % self.heads:
            raise ConfigError("heads", f"should divide the width of {self.width}.")


def build(name: str, shape: Shape, outputs: int, options: Options) -> Graph:
    from tf_keras import layers

    from classifier.models.layers import Attention, LayerScale, TokenPooling, Tokens, small_values

    width, patch = options.width, options.patch_size
    if min(shape[:2]) < patch:
        raise UserError(f"train_dataset.image_size: is less than a patch of {patch}. Raise it.")

    def dense(x: Any, units: int, name: str, activation: str | None = None) -> Any:
        return layers.Dense(units, activation, kernel_initializer=small_values(), name=name)(x)

    def norm(x: Any, name: str) -> Any:
        return layers.LayerNormalization(epsilon=options.norm_epsilon, name=name)(x)

    def add(x: Any, branch: Any, scale_name: str, name: str) -> Any:
        branch = LayerScale(name=scale_name)(branch) if options.layer_scale else branch
        return layers.Add(name=name)([x, branch])

    images = layers.Input(shape, name="images")
    tokens, maps = Tokens(name="tokens"), []
    blocks = [x := tokens(layers.Conv2D(width, patch, patch, name="patches")(images))]
    for block in (f"block{index}" for index in range(options.depth)):
        maps.append(norm(x, f"{block}.norm1"))
        y = dense(maps[-1], 3 * width, f"{block}.qkv")
        y = dense(Attention(options.heads, name=f"{block}.attention")(y), width, f"{block}.proj")
        x = add(x, y, f"{block}.scale1", f"{block}.add")
        y = dense(norm(x, f"{block}.norm2"), options.mlp_width or 4 * width, f"{block}.fc1", "gelu")
        x = add(x, dense(y, width, f"{block}.fc2"), f"{block}.scale2", block)
        blocks.append(x)

    blocks[-1] = TokenPooling(options.pooling != "token", name="pool")(last := norm(x, "norm"))
    x = layers.Dropout(options.dropout, name="dropout")(blocks[-1])
    logits = dense(x, outputs, "logits")
    return Graph(
        images, blocks, logits, [tokens.position], options.antialias_positions, [*maps, last]
    )


def read(repository: Repository, kind: str) -> Published:
    """From transformers, or from timm."""
    if kind in _TIMM_NAMES:
        return _read_timm(repository, kind)
    config = repository.settings()
    for key, usual in (("hidden_act", "gelu"), ("use_swiglu_ffn", False), ("qkv_bias", True)):
        if config.get(key, usual) != usual:
            raise UserError(f"{repository.name}: {key}: {config[key]} is not supported.")
    is_dino, width = kind == "dinov2", config["hidden_size"]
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
    used = {k: x for k, x in repository.tensors().items() if not _PRETRAINING_ONLY.search(k)}
    weights = _fused(renamed(used, _LAYERS, r"norm\d?|scale\d"))
    return Published("vit", params, processor_keys(data, config["image_size"]), weights)


def _read_timm(repository: Repository, kind: str) -> Published:
    shown = ("patch_size", "embed_dim", "depth", "mlp_ratio", "init_values", "dynamic_img_size")
    stated = timm_arguments(repository, (*shown, "num_heads"), pool="token")
    weights = renamed(repository.tensors(), _TIMM_LAYERS, r"norm\d?|scale\d")
    width, mlp_width = weights["block0.fc1/kernel"].shape
    params = {
        "patch_size": len(weights["patches/kernel"]),
        "width": width,
        "depth": count_of(weights, "block"),
        "heads": stated.get("num_heads", _HEADS[kind.split("_")[1]]),
        "mlp_width": mlp_width,
        "layer_scale": "block0.scale1/gamma" in weights,
        "antialias_positions": True,
    }
    weights = _with_tokens(weights, "/cls_token", "/pos_embed")
    return Published("vit", params, timm_keys(repository), weights)


def _fused(weights: dict[str, Any]) -> dict[str, Any]:
    """Query, key and value are one layer here."""
    import numpy as np

    for name in [name for name in weights if ".query/" in name]:
        three = [weights.pop(name.replace("query", each)) for each in ("query", "key", "value")]
        weights[name.replace("query", "qkv")] = np.concatenate(three, axis=-1)
    return _with_tokens(weights, "embeddings/cls_token", "embeddings/position_embeddings")


def _with_tokens(weights: dict[str, Any], token: str, embeddings: str) -> dict[str, Any]:
    """The class token holds its position here."""
    positions = weights.pop(embeddings)[0]
    side = math.isqrt(len(positions) - 1)
    return weights | {
        "tokens/class_token": weights.pop(token)[0, 0] + positions[0],
        "tokens/position": positions[1:].reshape(side, side, -1),
    }


# A transformer's activations have outliers that no fixed range holds.
FAMILY = Family(
    Options,
    build,
    has_int8_activations=False,
    is_mostly_dense=True,
    published=("vit", "dinov2", *_TIMM_NAMES),
    read=read,
    example="facebook/dinov2-small",
)
