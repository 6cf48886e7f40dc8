"""Time and memory of the real command on folders of very many files.

    python benchmarks/indexing.py WORK_DIR [--files 100000 1000000]

The files are hard links to a thousand small JPEGs, so the disk's speed plays no part.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

TRAIN = Path(__file__).resolve().parents[1] / "classifier/train.py"
CLASSES = 1000


def make_folder(folder: Path, files: int) -> None:
    random = np.random.default_rng(0)
    for label in range(min(CLASSES, files // 2)):
        first = folder / f"class{label:04d}/photo_0000000.jpg"
        first.parent.mkdir(parents=True)
        Image.fromarray(random.integers(0, 256, (32, 32, 3), np.uint8)).save(first)
        for index in range(1, max(files // CLASSES, 2)):
            os.link(first, f"{first.parent}/photo_{index:07d}.jpg")


def one_step(data: Path, run: Path) -> tuple[float, float]:
    """Seconds and peak gigabytes of a job that makes one step, saves and exits."""
    options = ("train.max_minutes=1e-9", "train_dataset.cache=false", "train_dataset.batch_size=8")
    command = [sys.executable, TRAIN, "--data_dir", data, "--model_dir", run]
    began = time.monotonic()
    process = subprocess.Popen(
        [*command, *(f"--set={o}" for o in options)], stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert os.waitstatus_to_exitcode(status) == 75
    return time.monotonic() - began, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_dir", type=Path, help="a new folder for the files and runs")
    parser.add_argument("--files", type=int, nargs="+", default=[100_000, 1_000_000])
    flags = parser.parse_args()
    for files in (20, *flags.files):  # 20 files show what TensorFlow itself takes
        data, run = flags.work_dir / f"data{files}", flags.work_dir / f"run{files}"
        make_folder(data, files)
        results = [
            f"{s:.1f} s, {memory:.2f} GB" for s, memory in (one_step(data, run) for _ in range(2))
        ]
        print(f"{files:>9,} files: first start {results[0]}; resume {results[1]}", flush=True)


if __name__ == "__main__":
    main()
