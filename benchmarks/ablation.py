"""What each setting of a Fashion-MNIST recipe is worth, on a held-out tenth of the training data.

    python benchmarks/ablation.py IDX_DIR WORK_DIR [--recipe fashion_mnist_fast] [--seeds 3]

Runs go side by side, one to a core. Finished runs in WORK_DIR are not trained again.
"""

import argparse
import concurrent.futures
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

TRAIN = Path(__file__).resolve().parents[1] / "classifier/train.py"
HELD_OUT = ["train_dataset.validation_fraction=0.1", "evaluation.epochs_between_evals=1000"]
WITHOUT = {
    "fashion_mnist_fast": {
        "the recipe": [],
        "AdamW": ["model={optimizer: adamw, learning_rate: {initial_lr: 6e-3}}"],
        "no label smoothing": ["model.loss.label_smoothing=0"],
    },
    "fashion_mnist_long": {
        "the recipe": [],
        "no erasing": ["train_dataset.augmenter.erase=0"],
        "no averaged flips": ["model.average_flips=false"],
    },
}


def held_out(recipe: str, overrides: list[str], data: Path, run: Path) -> dict[str, float]:
    command = [sys.executable, TRAIN, "--config", recipe, "--data_dir", data, "--model_dir", run]
    command += [f"--set={each}" for each in (*HELD_OUT, *overrides)]
    environment = os.environ | {"TF_NUM_INTRAOP_THREADS": "1"}
    subprocess.run(command, capture_output=True, env=environment, check=True)
    summary = json.loads((run / "summary.json").read_text())
    accuracy = 100 * summary["validation"]["accuracy"]
    return {"accuracy %": accuracy, "seconds of steps": summary["training_seconds"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("idx_dir", type=Path)
    parser.add_argument("work_dir", type=Path)
    parser.add_argument("--recipe", choices=WITHOUT, default="fashion_mnist_fast")
    parser.add_argument("--seeds", type=int, default=3)
    flags = parser.parse_args()
    (data := flags.work_dir / "no test set").mkdir(parents=True, exist_ok=True)
    for file in flags.idx_dir.resolve().glob("train-*"):
        (data / file.name).unlink(missing_ok=True)
        (data / file.name).symlink_to(file)
    runs: dict[str, list] = {name: [] for name in WITHOUT[flags.recipe]}
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for seed in range(flags.seeds):
            for name, overrides in WITHOUT[flags.recipe].items():
                run = flags.work_dir / f"{flags.recipe} {name} {seed}"
                settings = [*overrides, f"seed={seed}"]
                runs[name].append(pool.submit(held_out, flags.recipe, settings, data, run))
    for name, futures in runs.items():
        for key in futures[0].result():
            values = [future.result()[key] for future in futures]
            spread = statistics.stdev(values) if values[1:] else 0
            print(f"{name}: {key} {statistics.mean(values):.2f} ± {spread:.2f}")


if __name__ == "__main__":
    main()
