"""Builds SigLIP's image encoder (Zhai et al. 2023), a vision transformer without a class token."""

import math
from collections.abc import Sequence
from typing import Any

from classifier.config import values as v
from classifier.config.section import ConfigError, Section, option
from classifier.errors import UserError
from classifier.models.families.vit import fuse_qkv
from classifier.models.family import Family, Graph, Shape
from classifier.models.hub import Repository
from classifier.models.published import (
    Published,
    count_layers,
    processor_preprocessing,
    to_keras_weights,
)

# This table renames the layers of both of the `transformers` encoders to the names used here.
_RENAMES = {
    r"^(vision|text)_model\.": "",
    r"embeddings\.patch_embedding": "patches",
    r"encoder\.layers\.(\d+)": r"block\1",
    r"self_attn\.q_proj": "query",
    r"self_attn\.k_proj": "key",
    r"self_attn\.v_proj": "value",
    r"(self_attn|attention)\.out_proj": "proj",
    r"post_layernorm|final_layer_norm": "norm",
    r"layer_?norm": "norm",
    r"mlp\.": "",
    r"^head\.": "pool.",
}
# A config lists only the settings that differ from these.
_DEFAULT_SETTINGS = {
    "num_attention_heads": 12,
    "layer_norm_eps": 1e-6,
    "image_size": 224,
    "hidden_act": "gelu_pytorch_tanh",
}


class Options(Section):
    """Holds the `model_params` of `siglip`."""

    patch_size: v.Count = option(16, "The side of a patch, in pixels.")
    width: v.Count = option(768, "The embedding size of each token.")
    depth: v.Count = option(12, "The number of blocks.")
    heads: v.Count = option(12, "The number of attention heads in each block.")
    mlp_width: v.Count | None = option(
        None, "The hidden width of each block's MLP. Default: 4 x `width`."
    )
    norm_epsilon: v.Positive = option(1e-6, "The epsilon added to layer norm's variance.")
    dropout: v.Fraction = option(0.0, "The dropout rate before the last layer.")

    def check(self) -> None:
        if self.width % self.heads:
            raise ConfigError("heads", f"should divide the width of {self.width}.")


def build(name: str, shape: Shape, outputs: int, options: Options) -> Graph:
    """Builds the encoder. Its tokens keep their rows and columns, as a feature map does.

    The features have a fixed length, so a dense layer can compute their cosines to texts.
    """
    from tf_keras import layers

    from classifier.models.layers import (
        Attention,
        LearnedQueryPooling,
        Positions,
        RmsNorm,
        dense,
        embed_patches,
        gelu_tanh,
    )

    width = options.width

    def norm(name: str) -> Any:
        return layers.LayerNormalization(epsilon=options.norm_epsilon, name=name)

    def add_mlp(x: Any, block: str, norm_name: str) -> Any:
        y = dense(norm(norm_name)(x), options.mlp_width or 4 * width, f"{block}.fc1", gelu_tanh)
        return layers.Add(name=block)([x, dense(y, width, f"{block}.fc2")])

    images = layers.Input(shape, name="images")
    positions = Positions(name="tokens")
    x = positions(embed_patches(images, width, options.patch_size))
    blocks = [x]
    for block in (f"block{index}" for index in range(options.depth)):
        y = dense(norm(f"{block}.norm1")(x), 3 * width, f"{block}.qkv")
        y = dense(Attention(options.heads, name=f"{block}.attention")(y), width, f"{block}.proj")
        x = add_mlp(layers.Add(name=f"{block}.add")([x, y]), block, f"{block}.norm2")
        blocks.append(x)

    token_sequences = blocks[1:]
    token_norm = norm("norm")
    tokens = token_norm(x)
    pooling = LearnedQueryPooling(options.heads, name="pool.attention")
    x = dense(pooling(dense(tokens, 2 * width, "pool.key_value")), width, "pool.proj")
    blocks[-1] = RmsNorm(name="features")(add_mlp(x, "pool", "pool.norm"))
    x = layers.Dropout(options.dropout, name="dropout")(blocks[-1])
    return Graph(
        images,
        blocks,
        logits=dense(x, outputs, "logits"),
        position_grids=[positions.position],
        token_maps=[tokens],
        token_sequences=token_sequences,
        token_norm=token_norm,
    )


def read(repository: Repository, architecture: str) -> Published:
    """Converts the image encoder of a SigLIP model from `transformers`."""
    settings = _settings(repository, "vision_config")
    weights = _encoder_weights(repository, "vision_model")
    positions = weights.pop("embeddings.position_embedding/kernel").T
    side = math.isqrt(len(positions))
    weights["tokens/position"] = positions.reshape(side, side, -1)

    # The pooling layer's query is the same for every image, so it is projected here, once.
    width, mlp_width = weights["block0.fc1/kernel"].shape
    kernel = weights.pop("pool.attention/in_proj_weight").T
    bias = weights.pop("pool.attention/in_proj_bias")
    probe = weights.pop("head/probe").ravel()
    weights["pool.attention/query"] = probe @ kernel[:, :width] + bias[:width]
    weights["pool.key_value/kernel"] = kernel[:, width:].copy()
    weights["pool.key_value/bias"] = bias[width:]

    params = {
        "patch_size": len(weights["patches/kernel"]),
        "width": width,
        "depth": count_layers(weights, "block"),
        "heads": settings["num_attention_heads"],
        "mlp_width": mlp_width,
        "norm_epsilon": settings["layer_norm_eps"],
    }
    processor = repository.settings("preprocessor_config.json")
    dataset = processor_preprocessing(processor, settings["image_size"])
    return Published("siglip", params, dataset, weights)


def head_from_texts(repository: Repository, texts: Sequence[str]) -> dict[str, Any]:
    """Returns the last layer whose outputs are SigLIP's logits for an image and each text."""
    import numpy as np

    from classifier.models.text_encoder import TextEncoder

    settings = _settings(repository, "text_config")
    encoder = TextEncoder(
        repository,
        _encoder_weights(repository, "text_model"),
        settings["num_attention_heads"],
        settings["layer_norm_eps"],
    )
    embeddings = encoder.embed(texts)
    tensors = repository.tensors()
    feature_length = math.sqrt(embeddings.shape[1])
    scale = math.exp(tensors["logit_scale"].item()) / feature_length
    return {
        "logits/kernel": np.ascontiguousarray(scale * embeddings.T, np.float32),
        "logits/bias": np.full(len(texts), tensors["logit_bias"].item(), np.float32),
    }


def _settings(repository: Repository, encoder: str) -> dict[str, Any]:
    settings = _DEFAULT_SETTINGS | repository.settings().get(encoder, {})
    supported = _DEFAULT_SETTINGS["hidden_act"]
    if settings["hidden_act"] != supported:
        raise UserError(
            f"{repository.name}: hidden_act: {settings['hidden_act']} is not supported. Choose a "
            f"model whose hidden_act is {supported}."
        )
    return settings


def _encoder_weights(repository: Repository, encoder: str) -> dict[str, Any]:
    tensors = {name: x for name, x in repository.tensors().items() if name.startswith(encoder)}
    return fuse_qkv(to_keras_weights(tensors, _RENAMES, r"norm\d?"))


FAMILY = Family(
    Options,
    build,
    has_int8_activations=False,
    is_mostly_dense=True,
    published=("siglip",),
    read=read,
    head_from_texts=head_from_texts,
    example="google/siglip-base-patch16-224",
)
