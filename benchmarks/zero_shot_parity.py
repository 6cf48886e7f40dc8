"""Compares our SigLIP's logits with those of transformers, on real photos.

    python benchmarks/zero_shot_parity.py PHOTO_DIR --peer_python PEERS/bin/python

`pretrained.py` says how to install the peers. The logits are compared twice: from the same resized
pixels, and with each side resizing the files itself. Exits with status 1 if the first difference
is over 1e-3.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

MODEL = "google/siglip-base-patch16-224"
CLASSES = ["dress", "T-Shirt", "long_sleeve", "café crème", "hat, or cap", "very " * 36 + "long"]
PHOTOS = 8


def theirs(file: str) -> None:
    """Adds transformers' logits to the arrays in `file`. It tokenizes the prompts itself."""
    import torch
    import transformers
    from PIL import Image

    given = np.load(file)
    model = transformers.AutoModel.from_pretrained(MODEL)
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    sources = {
        "same_pixels": [Image.fromarray(pixels) for pixels in given["pixels"]],
        "own_resizing": [Image.open(path).convert("RGB") for path in given["paths"]],
    }
    options = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
    logits = {}
    for name, images in sources.items():
        inputs = processor(text=given["prompts"].tolist(), images=images, **options)
        with torch.no_grad():
            logits[name] = model(**inputs).logits_per_image.numpy()
    np.savez(file, **logits)


def main() -> None:
    if sys.argv[1:2] == ["--as_peer"]:
        theirs(sys.argv[2])
        return
    import classifier
    from classifier.data.images.resizer import Resizer
    from classifier.planning.pretrained import prompt

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo_dir", type=Path, help="a folder with JPEG photos somewhere in it")
    parser.add_argument("--peer_python", required=True)
    flags = parser.parse_args()
    photos = sorted(flags.photo_dir.rglob("*.[jJ][pP][gG]"))
    photos = photos[:: max(len(photos) // PHOTOS, 1)][:PHOTOS]
    model = classifier.Predictor(MODEL, classes=CLASSES).model
    files = [photo.read_bytes() for photo in photos]
    ours = model.head.logits(model.embed(files))
    pixels = np.stack([Resizer(model.preprocessing).from_bytes(file) for file in files])
    with tempfile.TemporaryDirectory() as scratch:
        file = f"{scratch}/arrays.npz"
        prompts = list(map(prompt, CLASSES))
        np.savez(file, pixels=pixels, paths=list(map(str, photos)), prompts=prompts)
        subprocess.run([flags.peer_python, __file__, "--as_peer", file], check=True)
        differences = {name: np.abs(ours - logits).max() for name, logits in np.load(file).items()}
    for name, difference in differences.items():
        print(f"{name}: the largest difference between logits is {difference:.1e}")
    sys.exit(not differences["same_pixels"] <= 1e-3)


if __name__ == "__main__":
    main()
