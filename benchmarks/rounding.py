"""Compares int8 and bfloat16 features with float32's, on the kinds of image that strain them.

    python benchmarks/rounding.py PHOTO_DIR WORK_DIR [--backbones NAME ...] [--precisions int8 ...]

Each kind is made from photos under PHOTO_DIR. A run's own check sees 24 of them, and decides
whether to round. The cosines are of 40 others, and are those of the features then in use. Exits
with status 1 if a mean is under 0.99, or any cosine under 0.97.
"""

import argparse
import functools
import io
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image
from timing import with_interval

import classifier
from classifier.runtime.startup import import_tensorflow

BACKBONES = (
    "facebook/dinov2-small",
    "facebook/dinov2-base",
    "timm/mobilenetv3_large_100.ra_in1k",
    "timm/mobilenetv3_small_100.lamb_in1k",
    "timm/resnet18.a1_in1k",
    "timm/convnext_tiny.fb_in22k_ft_in1k",
)
IMAGES, ROUNDS = 64, 7


def on_white(photo: Image.Image, number: int) -> Image.Image:
    side, canvas = (160, 112, 64)[number % 3], Image.new("RGB", (224, 224), "white")
    canvas.paste(photo.resize((side, side)), ((224 - side) // 2,) * 2)
    return canvas


KINDS: dict[str, Callable[[Image.Image, int], Image.Image]] = {
    "ordinary": lambda photo, _: photo,
    "plain background": on_white,
    "padded": lambda photo, _: photo.resize((448, 112)),
    "grey": lambda photo, _: photo.convert("L"),
    "tiny": lambda photo, _: photo.resize((28, 28)),
}


def write_images(photos: Path, folder: Path) -> None:
    paths = sorted(photos.rglob("*.jpg"))
    for number, path in enumerate(paths[:: len(paths) // IMAGES][:IMAGES]):
        for kind, change in KINDS.items():
            (target := folder / kind / str(number % 2)).mkdir(parents=True, exist_ok=True)
            change(Image.open(path).convert("RGB"), number).save(target / f"{number}.png")


def compare(name: str, precisions: list[str], folder: Path) -> bool:
    """Prints a line for each precision and kind. Returns whether all are close enough."""
    from classifier.data.samples import resized_batches
    from classifier.data.splits import load_splits
    from classifier.inference import rounding
    from classifier.inference.encoder import Encoder
    from classifier.models.family import family_of
    from classifier.planning import pretrained
    from classifier.workflows.backbone import backbone_for

    found, is_good = pretrained.fetch(name), True
    has_int8 = family_of(found.origin.model["name"]).is_mostly_dense
    for precision in (each for each in precisions if has_int8 or each != "int8"):
        for kind in KINDS:
            dataset = {"data_dir": str(folder / kind), "cache_dir": str(folder / "cache")}
            dataset |= {"resize": "pad" if kind == "padded" else "whole", "validation_fraction": 0}
            config = classifier.ExperimentConfig(model={"pretrained": name}, train_dataset=dataset)
            train = load_splits(config.datasets)["train"]
            network = backbone_for(config, found.origin, train)
            sample = rounding.sample_of(train)
            others = train.subset(~np.isin(train.facts["digest"], sample.facts["digest"]))
            agreement = functools.partial(rounding.agreement_on, network, precision)
            is_used, rest = agreement(sample).is_close, agreement(others)
            is_good &= not is_used or (rest.mean_cosine >= 0.99 and rest.lowest_cosine >= 0.97)
            print(
                f"{name}, {precision}, {kind}: {'used' if is_used else 'falls back to float32'}; "
                f"mean {rest.mean_cosine:.4f}, lowest {rest.lowest_cosine:.4f}, "
                f"error {rest.error_share:.1%} of the variance",
                flush=True,
            )
        pixels = next(resized_batches(train, network.preprocessing, 16))
        engines = [Encoder(network, each) for each in ("float32", precision)]
        rounds = [[seconds_for(each, pixels) for each in engines] for _ in range(ROUNDS + 1)]
        ratios = [exact / rounded for exact, rounded in rounds[1:]]
        print(f"{name}, {precision}: {with_interval(ratios)} times float32's speed", flush=True)
    return is_good


def compare_decoding(name: str, photos: Path) -> bool:
    """A large JPEG is decoded at a reduced size. A caller who passes pixels may decode it all."""
    from classifier.inference.rounding import Agreement

    paths, files = sorted(photos.rglob("*.jpg")), []
    for number in range(16):  # mosaics, which have fine detail at 2,560 pixels
        mosaic = Image.new("RGB", (2557, 2560))
        for place, path in enumerate(paths[number :: len(paths) // 100][:100]):
            mosaic.paste(Image.open(path), (place % 10 * 256, place // 10 * 256))
        mosaic.save(file := io.BytesIO(), "JPEG", quality=90)
        files.append(file.getvalue())
    predictor = classifier.Predictor(name)
    whole = [np.asarray(Image.open(io.BytesIO(file))) for file in files]
    found = Agreement.between(predictor.embed(files), predictor.embed(whole))
    print(
        f"{name}, reduced decoding: mean {found.mean_cosine:.4f}, lowest {found.lowest_cosine:.4f}",
        flush=True,
    )
    return found.mean_cosine >= 0.99 and found.lowest_cosine >= 0.97


def seconds_for(encoder: object, pixels: np.ndarray) -> float:
    began = time.perf_counter()
    encoder.encode_pixels(pixels)
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo_dir", type=Path)
    parser.add_argument("work_dir", type=Path)
    parser.add_argument("--backbones", nargs="+", default=BACKBONES)
    parser.add_argument("--precisions", nargs="+", default=["int8", "bfloat16"])
    flags = parser.parse_args()
    import_tensorflow()
    write_images(flags.photo_dir, flags.work_dir)
    results = [compare(name, flags.precisions, flags.work_dir) for name in flags.backbones]
    results += [compare_decoding(name, flags.photo_dir) for name in flags.backbones]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
