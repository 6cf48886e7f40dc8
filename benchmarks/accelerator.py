"""Checks this machine's GPUs or TPU in about ten minutes, and prints a table for an issue report.

    .venv/bin/python benchmarks/accelerator.py /tmp/accelerator

It checks exact resume, agreement with the CPU, the exports and the speed, all through the real
command. It downloads nothing. Without an accelerator it checks the CPU, with a smaller speed test.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

HERE = Path(__file__).resolve().parent
MAX_SECONDS = 300  # for one command
ON_CPU = {"CUDA_VISIBLE_DEVICES": "-1"}
SHORT = ["train={epochs: 2, steps_per_loop: 5, checkpoint: {every_steps: 20}}"]
KERAS_3 = ["model={name: 'keras3_models:small', model_params: null}"]
# A TPU multiplies float32 numbers with the precision of bfloat16.
TOLERANCES = {"CPU": 1e-4, "GPU": 1e-4, "TPU": 1e-2}
SAVE_WEIGHTS = """
import sys, numpy, tensorflow
reader = tensorflow.train.load_checkpoint(sys.argv[1])
names = [name for name in reader.get_variable_to_shape_map() if name.startswith("model/")]
numpy.savez(sys.argv[2], **{name: reader.get_tensor(name) for name in names})
"""
Verdict = tuple[bool, str]  # whether the check has passed, and what was measured


class CommandFailed(Exception):
    """Holds the last line that a failed command has printed."""


class Bench:
    """Runs the checks in one folder. Later checks use the runs of the first."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def run(self, *arguments: str, expected_status: int = 0, **environment: str) -> str:
        command = [sys.executable, "-c", "from classifier.cli import run; run()", *arguments]
        paths = os.pathsep.join([str(HERE), str(HERE.parent)])
        job = subprocess.run(
            command,
            cwd=self.folder,
            env=os.environ | {"PYTHONPATH": paths, "MARKS": "marks"} | environment,
            capture_output=True,
            text=True,
            timeout=MAX_SECONDS,
        )
        with (self.folder / "log.txt").open("a") as log:
            log.write(f"$ classifier {' '.join(arguments)}\n{job.stderr}\n")
        if job.returncode != expected_status:
            last_line = job.stderr.strip().rpartition("\n")[2]
            raise CommandFailed(f"`{arguments[0]}` gave status {job.returncode}: {last_line}")
        return job.stdout

    def train(self, name: str, keys: list[str], **options: Any) -> None:
        keys = [*keys, "train.callbacks={custom: 'marks:Marks', enable_report: false}"]
        flags = [f"--set={key}" for key in keys]
        self.run("train", "--config=digits", f"--model_dir={name}", *flags, **options)

    def last_checkpoint(self, name: str) -> Path:
        return max((self.folder / name).glob("checkpoints/step-*"))

    def machine(self) -> dict[str, Any]:
        """Returns the hardware and the versions that the first run has recorded."""
        metadata = json.loads((self.last_checkpoint("convnet") / "metadata.json").read_text())
        return metadata["hardware"] | metadata["versions"]

    def exact_resume(self, name: str, keys: list[str]) -> Verdict:
        self.train(name, keys)
        self.train(f"{name}-stopped", keys, expected_status=-signal.SIGKILL, STOP="SIGKILL step 30")
        self.train(f"{name}-stopped", keys)
        unbroken, resumed = (
            [file.read_bytes() for file in sorted(self.last_checkpoint(run).glob("state.*"))]
            for run in (name, f"{name}-stopped")
        )
        is_identical = unbroken == resumed
        word = "identical" if is_identical else "different"
        return is_identical, f"the state after a kill is {word}"

    def agreement_with_cpu(self) -> Verdict:
        """Compares all weights after three steps in float32, before rounding errors can grow."""
        keys = ["runtime.precision=float32", "train={epochs: 1, steps: 3}", "model.optimizer=sgd"]
        keys += ["model.learning_rate={name: constant, initial_lr: 0.01}"]
        keys += ["model.sync_batch_norm=true"]
        self.train("three-steps", keys)
        self.train("three-steps-cpu", [*keys, "runtime.distribution_strategy=off"], **ON_CPU)
        found, expected = (self.weights(run) for run in ("three-steps", "three-steps-cpu"))
        gap = max(float(np.abs(found[name] - expected[name]).max()) for name in expected)
        limit = TOLERANCES[self.machine()["device"]]
        return gap <= limit, f"weights differ by at most {gap:.1e} (limit {limit:.0e})"

    def weights(self, name: str) -> dict[str, np.ndarray]:
        """Reads them in another process, so that this one never holds the accelerator."""
        target = self.folder / f"{name}.npz"
        command = [sys.executable, "-c", SAVE_WEIGHTS, self.last_checkpoint(name), target]
        subprocess.run(command, env=os.environ | ON_CPU, check=True, capture_output=True)
        return dict(np.load(target))

    def exports(self) -> Verdict:
        """Compares each export's probabilities on the CPU with the run's on the accelerator."""
        (self.folder / "images").mkdir()
        for index, pixels in enumerate(load_digits().images[:32]):
            image = Image.fromarray((pixels * 255 / 16).astype(np.uint8))
            image.save(self.folder / f"images/{index}.png")
        expected = self.probabilities("convnet")
        gaps = {}
        for kind in ("onnx", "tflite"):
            self.run("export", "convnet", f"--format={kind}")
        for kind, shown in {"export": "SavedModel", "onnx": "ONNX", "tflite": "LiteRT"}.items():
            gaps[shown] = np.abs(self.probabilities(f"convnet/{kind}", **ON_CPU) - expected).max()
        listed = ", ".join(f"{kind} {gap:.1e}" for kind, gap in gaps.items())
        return max(gaps.values()) <= 1e-3, f"probabilities differ by {listed} (limit 1e-03)"

    def probabilities(self, model: str, **environment: str) -> np.ndarray:
        lines = self.run("predict", model, "images", "--output_format=jsonl", **environment)
        return np.array([json.loads(line)["probability"] for line in lines.splitlines()])

    def speed(self) -> Verdict:
        machine = self.machine()
        is_cpu = machine["device"] == "CPU"
        model, side, steps = ("resnet18", 32, 20) if is_cpu else ("resnet50", 224, 200)
        batch = 32 * machine["replicas"]
        keys = [f"model.name={model}", f"train={{epochs: 1, steps: {steps}}}"]
        keys += [f"train.time_history.log_steps={steps // 5}", f"train.steps_per_loop={steps // 5}"]
        keys += ["train_dataset={builder: synthetic, num_examples: 1024, augmenter: none}"]
        keys += [f"train_dataset={{image_size: {side}, batch_size: {batch}, num_channels: 3}}"]
        keys += ["train_dataset.num_classes=10"]
        keys += ["train.callbacks={enable_checkpoint_and_export: false, enable_report: false}"]
        self.run("train", "--model_dir=speed", *(f"--set={key}" for key in keys))
        lines = map(json.loads, (self.folder / "speed/metrics.jsonl").read_text().splitlines())
        rates = [line["examples_per_second"] for line in lines if line.get("examples_per_second")]
        rate = statistics.median(rates[1:])  # The first line includes compilation.
        return True, f"{rate:,.0f} images/s: {model}, {side} px, batch {batch}, synthetic data"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("work_dir", type=Path, help="a new folder for the runs")
    folder = parser.parse_args().work_dir.resolve()
    if folder.exists() and any(folder.iterdir()):
        parser.error(f"{folder} is not empty. Name a new folder.")
    folder.mkdir(parents=True, exist_ok=True)
    bench = Bench(folder)
    checks: dict[str, Callable[[], Verdict]] = {
        "Exact resume": lambda: bench.exact_resume("convnet", SHORT),
        "Exact resume, Keras 3": lambda: bench.exact_resume("keras3", [*SHORT, *KERAS_3]),
        "Agreement with the CPU": bench.agreement_with_cpu,
        "Exports": bench.exports,
        "Speed": bench.speed,
    }
    print("| Check | Result | Measured | Seconds |\n|---|---|---|---|", flush=True)
    results = []
    for name, check in checks.items():
        start = time.monotonic()
        try:
            has_passed, measured = check()
        except (CommandFailed, subprocess.TimeoutExpired) as error:
            has_passed, measured = False, str(error).replace("|", "/")[:300]
        results.append(has_passed)
        verdict, seconds = "passed" if has_passed else "FAILED", time.monotonic() - start
        print(f"| {name} | {verdict} | {measured} | {seconds:.0f} |", flush=True)
        if not (folder / "convnet/export").exists():
            break  # The other checks need this first run.
    else:
        print("\n| Machine | |\n|---|---|")
        for name, value in bench.machine().items():
            shown = ", ".join(map(str, value)) if isinstance(value, list) else value
            print(f"| {name} | {shown if shown != '' else 'none'} |")
    print(f"\nEach command's output is in {folder / 'log.txt'}.", file=sys.stderr)
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
