"""Builds the vision transformer (Dosovitskiy et al. 2021), optionally with DINOv2's layer scale."""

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
    count_layers,
    processor_preprocessing,
    timm_arguments,
    timm_preprocessing,
    to_keras_weights,
)

# These two tables rename the layers of `transformers` and of timm to the names that `build` uses.
_TRANSFORMERS_RENAMES = {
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
_TIMM_RENAMES = {
    r"patch_embed\.proj": "patches",
    r"blocks\.(\d+)": r"block\1",
    r"attn\.|mlp\.": "",
    r"\.ls(\d)": r".scale\1",
    r"^head$": "logits",
}
_HEADS_BY_SIZE = {"tiny": 3, "small": 6, "base": 12, "large": 16, "huge": 16}
_TIMM_NAMES = [
    f"{kind}_{size}_patch{patch}_{ending}"
    for kind in ("vit", "deit")
    for size in _HEADS_BY_SIZE
    for patch in (16, 32, 14, 8)
    for ending in (224, 384, "dinov2")
]
_PRETRAINING_ONLY = re.compile(r"embeddings\.mask_token$|pooler\.dense\.\w+$")


class Options(Section):
    """Holds the `model_params` of `vit`."""

    patch_size: v.Count = option(16, "The side of a patch, in pixels.")
    width: v.Count = option(384, "The embedding size of each token.")
    depth: v.Count = option(12, "The number of blocks.")
    heads: v.Count = option(6, "The number of attention heads in each block.")
    mlp_width: v.Count | None = option(
        None, "The hidden width of each block's MLP. Default: 4 x `width`."
    )
    norm_epsilon: v.Positive = option(1e-6, "The epsilon added to layer norm's variance.")
    layer_scale: bool = option(
        False, "Scale each residual branch by learnt factors, as DINOv2 does."
    )
    pooling: Literal["token", "token_and_mean"] = option(
        "token", "The last layer's input: the class token, alone or with the mean patch token."
    )
    dropout: v.Fraction = option(0.0, "The dropout rate before the last layer.")
    antialias_positions: bool = option(
        False, "Antialias pretrained position embeddings when they are resized, as timm does."
    )

    def check(self) -> None:
        if self.width % self.heads:
            raise ConfigError("heads", f"should divide the width of {self.width}.")


def build(name: str, shape: Shape, outputs: int, options: Options) -> Graph:
    from tf_keras import layers

    from classifier.models.layers import (
        Attention,
        LayerScale,
        TokenPooling,
        Tokens,
        dense,
        embed_patches,
    )

    width = options.width

    def norm(x: Any, name: str) -> Any:
        return layers.LayerNormalization(epsilon=options.norm_epsilon, name=name)(x)

    def add(x: Any, branch: Any, scale_name: str, name: str) -> Any:
        branch = LayerScale(name=scale_name)(branch) if options.layer_scale else branch
        return layers.Add(name=name)([x, branch])

    images = layers.Input(shape, name="images")
    tokens = Tokens(name="tokens")
    x = tokens(embed_patches(images, width, options.patch_size))
    blocks = [x]
    for block in (f"block{index}" for index in range(options.depth)):
        attended = norm(x, f"{block}.norm1")
        y = dense(attended, 3 * width, f"{block}.qkv")
        y = dense(Attention(options.heads, name=f"{block}.attention")(y), width, f"{block}.proj")
        x = add(x, y, f"{block}.scale1", f"{block}.add")
        y = dense(norm(x, f"{block}.norm2"), options.mlp_width or 4 * width, f"{block}.fc1", "gelu")
        x = add(x, dense(y, width, f"{block}.fc2"), f"{block}.scale2", block)
        blocks.append(x)

    token_sequences = blocks[1:]
    token_norm = layers.LayerNormalization(epsilon=options.norm_epsilon, name="norm")
    token_maps = [attended, token_norm(x)]
    blocks[-1] = TokenPooling(options.pooling != "token", name="pool")(token_maps[-1])
    x = layers.Dropout(options.dropout, name="dropout")(blocks[-1])
    return Graph(
        images,
        blocks,
        logits=dense(x, outputs, "logits"),
        position_grids=[tokens.position],
        antialiases_grids=options.antialias_positions,
        token_maps=token_maps,
        token_sequences=token_sequences,
        token_norm=token_norm,
    )


def read(repository: Repository, architecture: str) -> Published:
    """Converts a ViT or DINOv2 model from `transformers` or from timm."""
    if architecture in _TIMM_NAMES:
        return _read_timm(repository, architecture)
    config = repository.settings()
    for key, supported in (("hidden_act", "gelu"), ("use_swiglu_ffn", False), ("qkv_bias", True)):
        if config.get(key, supported) != supported:
            raise UserError(
                f"{repository.name}: {key}: {config[key]} is not supported. Choose a model whose "
                f"{key} is {supported}."
            )
    is_dino = architecture == "dinov2"
    width = config["hidden_size"]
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
    processor = repository.settings("preprocessor_config.json")
    if is_dino and not processor:
        raise UserError(
            f"{repository.name}: has no preprocessor_config.json. Add it to the model's folder."
        )
    tensors = {
        name: tensor
        for name, tensor in repository.tensors().items()
        if not _PRETRAINING_ONLY.search(name)
    }
    weights = fuse_qkv(to_keras_weights(tensors, _TRANSFORMERS_RENAMES, r"norm\d?|scale\d"))
    weights = _convert_token_weights(
        weights, "embeddings/cls_token", "embeddings/position_embeddings"
    )
    return Published(
        "vit", params, processor_preprocessing(processor, config["image_size"]), weights
    )


def _read_timm(repository: Repository, architecture: str) -> Published:
    read_from_tensors = (
        "patch_size",
        "embed_dim",
        "depth",
        "mlp_ratio",
        "init_values",
        "dynamic_img_size",
    )
    arguments = timm_arguments(repository, (*read_from_tensors, "num_heads"), pool="token")
    weights = to_keras_weights(repository.tensors(), _TIMM_RENAMES, r"norm\d?|scale\d")
    width, mlp_width = weights["block0.fc1/kernel"].shape
    params = {
        "patch_size": len(weights["patches/kernel"]),
        "width": width,
        "depth": count_layers(weights, "block"),
        "heads": arguments.get("num_heads", _HEADS_BY_SIZE[architecture.split("_")[1]]),
        "mlp_width": mlp_width,
        "layer_scale": "block0.scale1/gamma" in weights,
        "antialias_positions": True,
    }
    weights = _convert_token_weights(weights, "/cls_token", "/pos_embed")
    return Published("vit", params, timm_preprocessing(repository), weights)


def fuse_qkv(weights: dict[str, Any]) -> dict[str, Any]:
    """Concatenates each block's query, key and value layers into one `qkv` layer."""
    import numpy as np

    for name in [name for name in weights if ".query/" in name]:
        parts = [weights.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        weights[name.replace("query", "qkv")] = np.concatenate(parts, axis=-1)
    return weights


def _convert_token_weights(
    weights: dict[str, Any], class_token_name: str, positions_name: str
) -> dict[str, Any]:
    """Converts the class token and the position embeddings to the weights of `Tokens`.

    The class token absorbs its own position embedding, and the other embeddings become a grid.
    """
    positions = weights.pop(positions_name)[0]
    side = math.isqrt(len(positions) - 1)
    return weights | {
        "tokens/class_token": weights.pop(class_token_name)[0, 0] + positions[0],
        "tokens/position": positions[1:].reshape(side, side, -1),
    }


# A transformer's activations have outliers, which no fixed int8 range can represent.
FAMILY = Family(
    Options,
    build,
    has_int8_activations=False,
    is_mostly_dense=True,
    published=("vit", "dinov2", *_TIMM_NAMES),
    read=read,
    example="facebook/dinov2-small",
)
