"""The recipes of docs/methods.md through the real command, as mean and deviation over seeds.

    python benchmarks/methods.py IDX_DIR WORK_DIR [--seeds 3] [--jobs 2] [--only pruning]

Finished runs in WORK_DIR are not trained again.
"""

import argparse
import concurrent.futures
import gzip
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

from classifier.tasks.multiclass.scoring import calibration_error

TRAIN = Path(__file__).resolve().parents[1] / "classifier/train.py"
UNMIXED = "train.manifold_mixup=null"
EXPERIMENTS = {
    "pruning": {
        "0%": ["train.pruning=null"],
        **{f"{rate:.0%}": [f"train.pruning.rate.final={rate}"] for rate in (0.5, 0.8, 0.9, 0.95)},
    },
    "gradual_self_training": {
        "source": ["unlabelled_dataset=null", "train.self_training=null"],
        "direct": ["unlabelled_dataset.environments.stage.rotate=[55, 60]"],
        "gradual": [],
    },
    "manifold_mixup": {
        "none": [UNMIXED],
        "input": [
            UNMIXED,
            "train_dataset.augmenter={name: basic, crop: 1, shift: 0, rotate: 0, mixup: 1}",
        ],
        "manifold": [],
    },
    "mlp_mnist": {"mlp": []},
}


def exported_zeros(run: Path) -> float:
    import numpy as np
    import tensorflow as tf

    reader = tf.train.load_checkpoint(str(run / "export/variables/variables"))
    shapes = reader.get_variable_to_shape_map()
    kernels = [reader.get_tensor(name).ravel() for name, shape in shapes.items() if len(shape) > 1]
    return float(np.mean(np.concatenate(kernels) == 0))


def train(
    recipe: str, overrides: list[str], seed: int, run: Path, flags: argparse.Namespace
) -> dict:
    threads = str(max(len(os.sched_getaffinity(0)) // flags.jobs, 1))
    command = [sys.executable, TRAIN, "--config", recipe, "--data_dir", flags.idx_dir]
    command += ["--model_dir", run, *(f"--set={each}" for each in (*overrides, f"seed={seed}"))]
    with open(f"{run}.log", "a") as log:
        environment = os.environ | {"TF_NUM_INTRAOP_THREADS": threads}
        subprocess.run(command, stdout=log, stderr=log, env=environment, check=True)
    details = json.loads((run / "predictions.json").read_text())
    found = {
        "accuracy %": 100 * details["accuracy"],
        "loss": details["loss"],
        "calibration error %": 100 * calibration_error(details["calibration"]),
    }
    if recipe == "pruning":
        weights = (run / "export/variables/variables.data-00000-of-00001").read_bytes()
        found |= {
            "zeros %": 100 * exported_zeros(run),
            "gzip kB": len(gzip.compress(weights)) / 1e3,
        }
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("idx_dir", help="the four files of Fashion-MNIST or MNIST")
    parser.add_argument("work_dir", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    parser.add_argument("--only", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS))
    flags = parser.parse_args()
    flags.work_dir.mkdir(parents=True, exist_ok=True)
    with concurrent.futures.ThreadPoolExecutor(flags.jobs) as pool:
        futures = {
            f"{recipe} {name}": [
                pool.submit(
                    train, recipe, overrides, s, flags.work_dir / f"{recipe}-{name}-{s}", flags
                )
                for s in range(flags.seeds)
            ]
            for recipe in flags.only
            for name, overrides in EXPERIMENTS[recipe].items()
        }
        for title, runs in futures.items():
            results = [run.result() for run in runs]
            columns = {key: [result[key] for result in results] for key in results[0]}
            figures = (
                f"{key} {statistics.mean(v):.3f} ± {statistics.stdev(v) if v[1:] else 0:.3f}"
                for key, v in columns.items()
            )
            print(f"{title}: {'; '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
