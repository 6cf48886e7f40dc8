"""Writes a tiny ViT in Hugging Face's layout, and computes its reference output in NumPy."""

import json
from pathlib import Path

import numpy as np
import scipy.special
from safetensors.numpy import save_file


def write_vit(folder="vit", **changes):
    """Saves a ViT as `transformers` does: one block of width 8, for 8x8 images and 5 classes.

    `changes` overrides the shapes of tensors by name, and a shape of None leaves a tensor out.
    """
    block = "vit.encoder.layer.0"
    layers = {
        "vit.embeddings.patch_embeddings.projection": (8, 3, 4, 4),
        **{f"{block}.attention.attention.{part}": (8, 8) for part in ("query", "key", "value")},
        f"{block}.attention.output.dense": (8, 8),
        f"{block}.intermediate.dense": (12, 8),
        f"{block}.output.dense": (8, 12),
        **{f"{block}.layernorm_{when}": (8,) for when in ("before", "after")},
        "vit.layernorm": (8,),
        "classifier": (5, 8),
    }
    shapes = {
        **{f"{name}.weight": shape for name, shape in layers.items()},
        **{f"{name}.bias": shape[:1] for name, shape in layers.items()},
        "vit.embeddings.cls_token": (1, 1, 8),
        "vit.embeddings.position_embeddings": (1, 5, 8),
    } | changes
    random = np.random.default_rng(0)
    tensors = {k: random.normal(0, 0.5, s).astype("f4") for k, s in shapes.items() if s}
    Path(folder).mkdir(exist_ok=True)
    save_file(tensors, f"{folder}/model.safetensors")
    sizes = {"hidden_size": 8, "intermediate_size": 12, "patch_size": 4, "image_size": 8}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 2, "layer_norm_eps": 1e-12}
    Path(folder, "config.json").write_text(json.dumps({"model_type": "vit"} | sizes | counts))
    Path(folder, "preprocessor_config.json").write_text('{"size": 8, "image_std": [1, 2, 3]}')
    return tensors


def vit_in_numpy(tensors, image):
    """Returns the logits of the ViT from `write_vit` for one image, computed in NumPy."""

    def part(name):
        return next(value for key, value in tensors.items() if key.endswith(name))

    def dense(x, name):
        return x @ part(f"{name}.weight").reshape(-1, x.shape[-1]).T + part(f"{name}.bias")

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)
        return x * part(f"{name}.weight") + part(f"{name}.bias")

    patches = image.reshape(2, 4, 2, 4, 3).transpose(0, 2, 4, 1, 3).reshape(4, -1)
    x = np.vstack([part("cls_token")[0], dense(patches, "projection")])
    x = x + part("position_embeddings")[0]
    q, k, v = (dense(norm(x, "before"), name) for name in ("query", "key", "value"))
    heads = (slice(0, 4), slice(4, 8))
    mixed = [scipy.special.softmax(q[:, h] @ k[:, h].T / 2, axis=1) @ v[:, h] for h in heads]
    x = x + dense(np.hstack(mixed), "attention.output.dense")
    hidden = dense(norm(x, "after"), "intermediate.dense")
    x = x + dense(hidden * scipy.special.ndtr(hidden), "0.output.dense")
    return dense(norm(x, "vit.layernorm")[0], "classifier")
