"""Compares our pretrained models with timm's and transformers' own, on real photos.

    python benchmarks/pretrained.py PHOTO_DIR --peer_python PEERS/bin/python

The peers have an environment of their own:

    python -m venv PEERS && PEERS/bin/pip install -r benchmarks/peers/requirements.txt

Both sides get the same normalised pixels. Exits with status 1 if a difference is over 1e-3.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

MODELS = (
    ("timm/resnet18.a1_in1k", (224, 224)),
    ("timm/resnet50.a1_in1k", (224, 224)),
    ("google/vit-base-patch16-224", (224, 224)),
    ("google/vit-base-patch16-224", (160, 288)),
    ("facebook/dinov2-small", (224, 224)),
    ("facebook/dinov2-small", (126, 182)),
)
PHOTOS = 8


def ours(name: str, size: tuple[int, int], photos: list[Path]) -> tuple[np.ndarray, np.ndarray]:
    """The pixels, and the logits; for DINOv2, which has no head, the features."""
    from classifier import ExperimentConfig
    from classifier.data.preprocess import Preprocessing
    from classifier.models import factory, parts, weights
    from classifier.runs.tensors import inference_weights
    from classifier.training import pretrained

    found = pretrained.fetch(name)
    config = ExperimentConfig(model={"pretrained": name}, train_dataset={"image_size": size})
    config = pretrained.adopt(config, found.metadata["origin"])
    preprocessing = Preprocessing.of(config.train_dataset)
    network = factory.build_network(config.model, preprocessing.shape, 1000)
    values = inference_weights(found.tensors())
    has_head = weights.load_pretrained(network, values, name, may_keep_head=True)
    images = np.stack([preprocessing.from_bytes(photo.read_bytes()) for photo in photos])
    pixels = preprocessing.normalize(images).numpy()
    return pixels, (network if has_head else parts.split(network)[0])(pixels).numpy()


def theirs(name: str, pixels: np.ndarray) -> np.ndarray:
    import timm
    import torch
    import transformers

    images = torch.from_numpy(pixels).permute(0, 3, 1, 2)
    with torch.no_grad():
        if name.startswith("timm/"):
            return timm.create_model(f"hf_hub:{name}", pretrained=True).eval()(images).numpy()
        if "dinov2" in name:
            tokens = transformers.AutoModel.from_pretrained(name)(images).last_hidden_state
            return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1).numpy()
        model = transformers.AutoModelForImageClassification.from_pretrained(name)
        return model(images, interpolate_pos_encoding=True).logits.numpy()


def main() -> None:
    if sys.argv[1:2] == ["--as_peer"]:
        np.save(sys.argv[3], theirs(sys.argv[2], np.load(sys.argv[3])))
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo_dir", type=Path, help="a folder with JPEG photos somewhere in it")
    parser.add_argument("--peer_python", required=True)
    flags = parser.parse_args()
    photos = sorted(flags.photo_dir.rglob("*.[jJ][pP][gG]"))
    photos, differences = photos[:: max(len(photos) // PHOTOS, 1)][:PHOTOS], []
    for name, size in MODELS:
        pixels, found = ours(name, size, photos)
        with tempfile.TemporaryDirectory() as scratch:
            np.save(file := f"{scratch}/exchange.npy", pixels)
            subprocess.run([flags.peer_python, __file__, "--as_peer", name, file], check=True)
            differences.append(np.abs(found - np.load(file)).max())
        print(
            f"{name} at {size[0]}x{size[1]}: largest difference {differences[-1]:.1e}", flush=True
        )
    sys.exit(not max(differences) <= 1e-3)


if __name__ == "__main__":
    from importlib.util import find_spec

    if find_spec("classifier"):
        from classifier.runtime.startup import import_tensorflow

        import_tensorflow()
    main()
