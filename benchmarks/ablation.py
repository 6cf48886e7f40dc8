"""What each setting of a Fashion-MNIST recipe is worth, on held-out training images.

    python benchmarks/ablation.py IDX_DIR WORK_DIR [--recipe fashion_mnist_fast] [--seeds 3]

The recipe is trained as it is, and then with each choice changed, once for each seed. Runs go
side by side, one to a core, and those already in WORK_DIR are not trained again. At the end, it
prints the mean and the standard deviation over the seeds.
"""

import argparse
import concurrent.futures
import dataclasses
import gzip
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from classifier.runtime.startup import import_tensorflow

TRAIN = Path(__file__).resolve().parents[1] / "classifier/train.py"
HELD_OUT = 6000  # images
SCORED_ONCE = ["evaluation.epochs_between_evals=1000", "train.callbacks.enable_report=false"]
WITHOUT = {
    "fashion_mnist_fast": {
        "the recipe": [],
        "AdamW": ["model={optimizer: adamw, learning_rate: {initial_lr: 6e-3}}"],
        "no label smoothing": ["model.loss.label_smoothing=0"],
    },
    "fashion_mnist_long": {
        "the recipe": [],
        "with erasing": ["train_dataset.augmenter.erase=0.5"],
    },
}


def held_out(recipe: str, overrides: list[str], data: Path, run: Path) -> dict[str, float]:
    command = [sys.executable, TRAIN, "--config", recipe, "--data_dir", data, "--model_dir", run]
    command += [f"--set={each}" for each in (*SCORED_ONCE, *overrides)]
    environment = os.environ | {"TF_NUM_INTRAOP_THREADS": "1"}
    job = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if job.returncode:
        sys.exit(f"{run} failed:\n{job.stderr[-2000:]}")
    summary = json.loads((run / "summary.json").read_text())
    accuracy = 100 * summary["validation"]["accuracy"]
    print(f"{run.name}: {accuracy:.2f}%", file=sys.stderr, flush=True)
    found = {"accuracy %": accuracy, "seconds of steps": summary["training_seconds"]}
    return found | (
        {"accuracy % without averaged flips": unflipped(run)} if "long" in recipe else {}
    )


def unflipped(run: Path) -> float:
    """Averaging changes no step, so the same weights serve."""
    from classifier.data.batching.pipeline import Pipeline
    from classifier.data.run_data import read_run_split
    from classifier.evaluation.evaluator import Evaluator
    from classifier.runs.directory import RunDirectory, open_saved
    from classifier.runtime.devices.strategy import one_device

    spec, checkpoint = open_saved(place := RunDirectory(run), "latest")
    pipeline = Pipeline(read_run_split(place, spec, "validation"), spec.config.train_dataset)
    plain = spec.config.replace(model=spec.config.model.replace(average_flips=False))
    evaluator = Evaluator(one_device(), dataclasses.replace(spec, config=plain), {"": pipeline})
    labels, logits = evaluator.outputs("", checkpoint.weights)
    return 100 * float((logits.argmax(1) == labels).mean())


def write_first(count: int, source: Path, target: Path) -> None:
    """The first so many training images, as IDX files."""
    target.mkdir(parents=True, exist_ok=True)
    for file in source.glob("train-*.gz"):
        data, (header, size) = (
            gzip.decompress(file.read_bytes()),
            (16, 784) if "images" in file.name else (8, 1),
        )
        (target / file.stem).write_bytes(
            data[:4] + count.to_bytes(4) + data[8 : header + count * size]
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("idx_dir", type=Path, help="the files of Fashion-MNIST")
    parser.add_argument("work_dir", type=Path, help="gets the runs")
    parser.add_argument("--recipe", choices=WITHOUT, default="fashion_mnist_fast")
    parser.add_argument("--seeds", type=int, default=3, help="runs of each variant (3)")
    parser.add_argument("--epochs", type=int, help="in place of the recipe's own")
    parser.add_argument("--images", type=int, default=54_000, help="to train on (54,000)")
    flags = parser.parse_args()
    if not list(flags.idx_dir.glob("train-images*")):
        parser.error(f"{flags.idx_dir}: has no train-images-idx3-ubyte.gz")
    shorter = [f"train.epochs={flags.epochs}"] if flags.epochs else []
    data, count = flags.work_dir / f"{flags.images} images", flags.images + HELD_OUT
    write_first(count, flags.idx_dir, data)
    share = f"train_dataset.validation_fraction={HELD_OUT / count}"
    import_tensorflow()
    runs: dict[str, list] = {name: [] for name in WITHOUT[flags.recipe]}
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for seed in range(flags.seeds):
            for name, overrides in WITHOUT[flags.recipe].items():
                run = flags.work_dir / " ".join(
                    [flags.recipe, *shorter, data.name, name, str(seed)]
                )
                settings = [*overrides, *shorter, share, f"seed={seed}"]
                runs[name].append(pool.submit(held_out, flags.recipe, settings, data, run))
    for name, futures in runs.items():
        for key in futures[0].result():
            values = [future.result()[key] for future in futures]
            spread = statistics.stdev(values) if values[1:] else 0
            each = " ".join(f"{value:.2f}" for value in values)
            print(f"{name}: {key} {statistics.mean(values):.2f} ± {spread:.2f} ({each})")


if __name__ == "__main__":
    main()
