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


SIGLIP_WORDS = ["<pad>", "</s>", "<unk>", "a", "photo", "of", ".", "red", "green", "blue"]


def write_siglip(folder="siglip"):
    """Saves a SigLIP as `transformers` does: one block of width 8 in each encoder, for 8x8."""
    import tokenizers

    layers = {"text_model.head": (8, 8), "text_model.final_layer_norm": (8,)}
    for block in ("vision_model.encoder.layers.0", "text_model.encoder.layers.0"):
        layers |= {f"{block}.self_attn.{part}_proj": (8, 8) for part in ("q", "k", "v", "out")}
        layers |= {f"{block}.layer_norm{number}": (8,) for number in (1, 2)}
        layers |= {f"{block}.mlp.fc1": (12, 8), f"{block}.mlp.fc2": (8, 12)}
    head = "vision_model.head"
    layers |= {
        "vision_model.embeddings.patch_embedding": (8, 3, 4, 4),
        "vision_model.post_layernorm": (8,),
        f"{head}.attention.out_proj": (8, 8),
        f"{head}.layernorm": (8,),
        f"{head}.mlp.fc1": (12, 8),
        f"{head}.mlp.fc2": (8, 12),
    }
    shapes = {
        **{f"{name}.weight": shape for name, shape in layers.items()},
        **{f"{name}.bias": shape[:1] for name, shape in layers.items()},
        "vision_model.embeddings.position_embedding.weight": (4, 8),
        "text_model.embeddings.position_embedding.weight": (9, 8),
        "text_model.embeddings.token_embedding.weight": (len(SIGLIP_WORDS), 8),
        f"{head}.attention.in_proj_weight": (24, 8),
        f"{head}.attention.in_proj_bias": (24,),
        f"{head}.probe": (1, 1, 8),
    }
    random = np.random.default_rng(0)
    tensors = {name: random.normal(0, 0.5, shape).astype("f4") for name, shape in shapes.items()}
    for name in tensors:
        if "norm" in name:  # As in a trained model, the norms then keep their inputs apart.
            tensors[name] = tensors[name] / 5 + name.endswith("weight")
    tensors |= {"logit_scale": np.float32([3]), "logit_bias": np.float32([-2])}
    Path(folder).mkdir(exist_ok=True, parents=True)
    save_file(tensors, f"{folder}/model.safetensors")
    encoders = {name: {"num_attention_heads": 2} for name in ("vision_config", "text_config")}
    Path(folder, "config.json").write_text(json.dumps({"model_type": "siglip"} | encoders))
    Path(folder, "preprocessor_config.json").write_text('{"size": 8}')
    vocabulary = {word: index for index, word in enumerate(SIGLIP_WORDS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(f"{folder}/tokenizer.json")
    return tensors


def siglip_in_numpy(tensors, pixels, words):
    """Returns the logits of `write_siglip` for an 8x8 image and "a photo of a WORD." for each."""

    def dense(x, name):
        return x @ tensors[f"{name}.weight"].reshape(-1, x.shape[-1]).T + tensors[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return x * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    def attend(q, k, v):
        heads = (slice(0, 4), slice(4, 8))
        return np.hstack(
            [scipy.special.softmax(q[:, h] @ k[:, h].T / 2, 1) @ v[:, h] for h in heads]
        )

    def add_mlp(x, prefix, norm_name):
        h = dense(norm(x, f"{prefix}.{norm_name}"), f"{prefix}.mlp.fc1")
        h = 0.5 * h * (1 + np.tanh(np.sqrt(2 / np.pi) * (h + 0.044715 * h**3)))
        return x + dense(h, f"{prefix}.mlp.fc2")

    def encode(x, model):
        block = f"{model}.encoder.layers.0"
        x = x + tensors[f"{model}.embeddings.position_embedding.weight"]
        qkv = (dense(norm(x, f"{block}.layer_norm1"), f"{block}.self_attn.{p}_proj") for p in "qkv")
        return add_mlp(x + dense(attend(*qkv), f"{block}.self_attn.out_proj"), block, "layer_norm2")

    patches = (pixels / 127.5 - 1).reshape(2, 4, 2, 4, 3).transpose(0, 2, 4, 1, 3).reshape(4, -1)
    x = encode(dense(patches, "vision_model.embeddings.patch_embedding"), "vision_model")
    x, head = norm(x, "vision_model.post_layernorm"), "vision_model.head"
    kernels, biases = (
        np.split(tensors[f"{head}.attention.in_proj_{p}"], 3) for p in ("weight", "bias")
    )
    inputs = zip((tensors[f"{head}.probe"][0], x, x), kernels, biases, strict=True)
    x = dense(attend(*(a @ kernel.T + b for a, kernel, b in inputs)), f"{head}.attention.out_proj")
    image = add_mlp(x, head, "layernorm")[0]
    logits = []
    for word in words:
        tokens = ["a", "photo", "of", "a", word, ".", "</s>", "</s>", "</s>"]
        ids = [SIGLIP_WORDS.index(token) for token in tokens]
        x = encode(tensors["text_model.embeddings.token_embedding.weight"][ids], "text_model")
        text = dense(norm(x[-1], "text_model.final_layer_norm"), "text_model.head")
        logits.append(np.exp(3) * image @ text / np.linalg.norm(image) / np.linalg.norm(text) - 2)
    return np.array(logits)
