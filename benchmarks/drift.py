"""Counts how often `predict` warns of drift, on held-out photos and on altered ones.

    python benchmarks/drift.py MODEL HELD_OUT_DIR OTHER_DIR...

Each of 20 draws is 200 of the held-out photos. Then a fifth of a draw is blurred, or is replaced by
photos from each OTHER_DIR. All the draws share one destination, so that a photo is scored once.
"""

import argparse
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageFilter

DRAWS, PHOTOS, BLUR_RADIUS = 20, 200, 2


def warns(model: str, photos: list[Path], scratch: Path) -> bool:
    command = [Path(sys.executable).with_name("classifier"), "predict", model, *photos]
    command += ["--destination", scratch / "results.csv"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "was not checked" not in done.stdout, done.stdout
    return "have drifted" in done.stderr


def blurred(photo: Path, scratch: Path) -> Path:
    copy = scratch / f"{photo.parent.name}-{photo.name}"
    if not copy.exists():
        Image.open(photo).filter(ImageFilter.GaussianBlur(BLUR_RADIUS)).save(copy, quality=90)
    return copy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("held_out", type=Path)
    parser.add_argument("others", type=Path, nargs="+")
    flags = parser.parse_args()
    draws, fifth = random.Random(0), PHOTOS // 5
    held_out = sorted(flags.held_out.rglob("*.[jJ][pP][gG]"))
    others = {x.name: draws.sample(sorted(x.rglob("*.[jJ][pP][gG]")), PHOTOS) for x in flags.others}
    counts = dict.fromkeys(["held out", "blurred", *others], 0)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        for _ in range(DRAWS):
            photos = draws.sample(held_out, PHOTOS)
            fifths = {"held out": photos[:fifth]}
            fifths["blurred"] = [blurred(photo, scratch) for photo in photos[:fifth]]
            fifths |= {name: draws.sample(pool, fifth) for name, pool in others.items()}
            for name, replaced in fifths.items():
                counts[name] += warns(flags.model, replaced + photos[fifth:], scratch)
    for name, count in counts.items():
        print(f"{name}: the warning sounded in {count} of {DRAWS} draws.")


if __name__ == "__main__":
    main()
