"""Compares our pretrained models with timm's and transformers' own, on real photos.

    python benchmarks/pretrained.py PHOTO_DIR --peer_python PEERS/bin/python

The peers have an environment of their own:

    python -m venv PEERS && PEERS/bin/pip install -r benchmarks/peers/requirements.txt

Both sides get the same normalised pixels. Exits with status 1 if a difference is over 1e-4.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

MODELS = (
    "timm/resnet18.a1_in1k",
    "timm/resnet50.a1_in1k",
    "microsoft/resnet-50",
    "timm/convnext_tiny.fb_in22k_ft_in1k",
    "timm/efficientnet_b0.ra_in1k",
    "timm/mobilenetv3_large_100.ra_in1k",
    "timm/mobilenetv3_small_100.lamb_in1k",
    "timm/vit_small_patch16_224.augreg_in21k_ft_in1k",
    "google/vit-base-patch16-224",
    "facebook/dinov2-small",
    "facebook/dinov2-base",
)
SIZES = ((224, 224), (112, 336))  # both divide into patches of 14 and of 16
PHOTOS = 4


def ours(name: str, size: tuple[int, int], photos: list[Path]) -> tuple[np.ndarray, np.ndarray]:
    """The pixels, and the logits; for DINOv2, which has no head, the features."""
    from classifier import ExperimentConfig
    from classifier.data.images.tf_preprocessing import in_tensorflow
    from classifier.models import factory, weights
    from classifier.planning import pretrained

    found = pretrained.fetch(name)
    config = ExperimentConfig(model={"pretrained": name}, train_dataset={"image_size": size})
    config = pretrained.adopt(config, found.origin)
    preprocessing = in_tensorflow(config.train_dataset)
    network = factory.build_network(config.model, preprocessing.shape, 1000)
    has_head = weights.load_pretrained(network, found.weights, name, may_keep_head=True)
    images = np.stack([preprocessing.from_bytes(photo.read_bytes()) for photo in photos])
    pixels = preprocessing.normalize(images).numpy()
    outputs = network.model(pixels) if has_head else network.backbone(pixels)["features"]
    return pixels, outputs.numpy()


def theirs(name: str, pixels: np.ndarray) -> np.ndarray:
    import timm
    import torch
    import transformers

    images = torch.from_numpy(pixels).permute(0, 3, 1, 2)
    with torch.no_grad():
        if name.startswith("timm/"):
            options = {"dynamic_img_size": True} if "/vit" in name else {}
            model = timm.create_model(f"hf_hub:{name}", pretrained=True, **options)
            return model.eval()(images).numpy()
        if "dinov2" in name:
            tokens = transformers.AutoModel.from_pretrained(name)(images).last_hidden_state
            return torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1).numpy()
        model = transformers.AutoModelForImageClassification.from_pretrained(name)
        options = {"interpolate_pos_encoding": True} if "/vit" in name else {}
        return model(images, **options).logits.numpy()


def main() -> None:
    if sys.argv[1:2] == ["--as_peer"]:
        for name, file in zip(sys.argv[2::2], sys.argv[3::2], strict=True):
            np.save(file, theirs(name, np.load(file)))
        return
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo_dir", type=Path, help="a folder with JPEG photos somewhere in it")
    parser.add_argument("--peer_python", required=True)
    flags = parser.parse_args()
    photos = sorted(flags.photo_dir.rglob("*.[jJ][pP][gG]"))
    photos, differences = photos[:: max(len(photos) // PHOTOS, 1)][:PHOTOS], []
    cases, found, arguments = list(itertools.product(MODELS, SIZES)), [], []
    with tempfile.TemporaryDirectory() as scratch:
        for number, (name, size) in enumerate(cases):
            pixels, outputs = ours(name, size, photos)
            np.save(file := f"{scratch}/{number}.npy", pixels)
            found.append(outputs)
            arguments += [name, file]
        subprocess.run([flags.peer_python, __file__, "--as_peer", *arguments], check=True)
        for (name, size), outputs, file in zip(cases, found, arguments[1::2], strict=True):
            differences.append(np.abs(outputs - np.load(file)).max())
            print(f"{name} at {size[0]}x{size[1]}: largest difference {differences[-1]:.1e}")
    sys.exit(not max(differences) <= 1e-4)


if __name__ == "__main__":
    from importlib.util import find_spec

    if find_spec("classifier"):
        from classifier.runtime.startup import import_tensorflow

        import_tensorflow()
    main()
