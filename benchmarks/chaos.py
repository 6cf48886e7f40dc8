"""Stops the real command again and again, then compares each run with its unbroken twin.

    python benchmarks/chaos.py WORK_DIR [--stops 100] [--stops_per_run 20] [--jobs 2]

Exits with status 1 unless every stop ends as promised and every run is identical to its twin.
"""

import argparse
import collections
import concurrent.futures
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT)
PHASES = ("start-up", "steps", "evaluation", "saving", "export")
CONFIG = """
train_dataset: {builder: digits, batch_size: 16, validation_fraction: 0.2, augmenter: basic}
validation_dataset: {batch_size: 8}
test_dataset: {builder: synthetic, num_examples: 50}
model:
  name: convnet
  model_params: {filters: [16, 64, 128], dropout: 0.3}
  optimizer: {name: adamw, moving_average_decay: 0.9, lookahead: true}
  learning_rate: {name: cosine, initial_lr: 0.01, warmup_epochs: 1}
train:
  epochs: 60
  steps: 12
  time_history: {log_steps: 5}
  checkpoint: {every_steps: 7, keep: 2}
  early_stopping: {patience: 4, min_delta: 0.005}
  callbacks: {custom: ["marks:Marks"]}
"""


def start(run: Path, seed: int) -> subprocess.Popen:
    config = run.with_suffix(".yaml")
    config.write_text(f"seed: {seed}\n{CONFIG}")
    marks = run.with_suffix(".marks")
    marks.write_text("")
    script = HERE.parent / "classifier/train.py"
    with run.with_suffix(".log").open("a") as log:
        return subprocess.Popen(
            [sys.executable, script, "--config", config, "--model_dir", run],
            stdout=log,
            stderr=log,
            env=os.environ | {"PYTHONPATH": str(HERE), "MARKS": str(marks)},
        )


def wait_for(phase: str, run: Path, process: subprocess.Popen, chance: random.Random) -> None:
    """Returns when the process is in that phase, or has ended."""
    steps, began = chance.randint(2, 12), time.monotonic()
    start_up, delay = chance.uniform(0.3, 8), chance.random()

    def marks() -> str:
        return run.with_suffix(".marks").read_text()

    is_there = {
        "start-up": lambda: time.monotonic() - began > start_up or "B" in marks(),
        "steps": lambda: marks().count("s") >= steps,
        "evaluation": lambda: marks().endswith("e"),
        "saving": lambda: "s" in marks() and any((run / "checkpoints").glob(".step-*")),
        "export": lambda: "E" in marks() and '"test"' in (run / "metrics.jsonl").read_text(),
    }[phase]
    while process.poll() is None and not is_there():
        time.sleep(0.0005 if phase == "saving" else 0.005)
    time.sleep(delay * {"steps": 0.005, "evaluation": 0.02, "export": 0.8}.get(phase, 0))


def break_and_finish(run: Path, seed: int, stops: int) -> tuple[list[tuple[str, str]], list[str]]:
    """The stops that were made, and what went wrong."""
    chance = random.Random(seed)
    phases = [PHASES[index % len(PHASES)] for index in range(stops)]
    chance.shuffle(phases)
    made, faults = [], []
    for index, phase in enumerate(sorted(phases, key=lambda phase: phase == "export")):
        number, process = SIGNALS[(seed + index) % len(SIGNALS)], start(run, seed)
        wait_for(phase, run, process, chance)
        process.send_signal(number)
        status = process.wait(timeout=120)
        if status == 0:  # it had finished before the signal came
            break
        made.append((phase, number.name))
        if status != (-number if number == signal.SIGKILL else 128 + number):
            faults.append(f"{number.name} in {phase} gave status {status}")
    if status := start(run, seed).wait():
        faults.append(f"the last start gave status {status}")
    return made, faults


def outcome(run: Path) -> dict[str, object]:
    """All that the promise covers, timings aside."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    summary = json.loads((run / "summary.json").read_text())
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]

    def state(step: int) -> bytes:
        return (run / f"checkpoints/step-{step:08d}/state.data-00000-of-00001").read_bytes()

    return {
        "summary": {key: value for key, value in summary.items() if "seconds" not in key},
        "last state": state(summary["step"]),
        "best state": state(summary["best"]["step"]),
        "export": (run / "export/variables/variables.data-00000-of-00001").read_bytes(),
        "log": [line | {"examples_per_second": None} for line in lines],
        "tensorboard": [
            (event.step, value.tag, value.simple_value)
            for file in sorted((run / "tensorboard").glob("events.*"))
            for event in LegacyEventFileLoader(str(file)).Load()
            for value in event.summary.value
            if "per_second" not in value.tag
        ],
    }


def trial(folder: Path, seed: int, stops: int) -> list[tuple[str, str]] | None:
    """The stops that the run survived; None if it didn't."""
    twin, run = folder / f"twin{seed}", folder / f"broken{seed}"
    start(twin, seed).wait()
    made, faults = break_and_finish(run, seed, stops)
    expected, found = outcome(twin), outcome(run)
    faults += [f"{part} differs" for part in expected if expected[part] != found[part]]
    ending = f"{found['summary']['step']} steps, stopped early: {found['summary']['stopped_early']}"
    print(
        f"seed {seed}: {len(made)} stops, {ending}: {'; '.join(faults) or 'identical'}", flush=True
    )
    return None if faults else made


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_dir", type=Path, help="a new folder for the runs")
    parser.add_argument("--stops", type=int, default=100)
    parser.add_argument("--stops_per_run", type=int, default=20)
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    flags = parser.parse_args()
    folder = flags.work_dir.resolve()
    folder.mkdir(parents=True)
    made, seed = [], 0
    with concurrent.futures.ThreadPoolExecutor(flags.jobs) as pool:
        while (left := flags.stops - len(made)) > 0:
            sizes = [
                min(flags.stops_per_run, rest) for rest in range(left, 0, -flags.stops_per_run)
            ]
            futures = [pool.submit(trial, folder, seed + n, size) for n, size in enumerate(sizes)]
            seed += len(sizes)
            results = [future.result() for future in futures]
            if None in results:
                sys.exit(1)
            made += [stop for result in results for stop in result]
    counts = collections.Counter(made)
    print(f"{'':12}" + "".join(f"{number.name:>9}" for number in SIGNALS))
    for phase in PHASES:
        print(f"{phase:12}" + "".join(f"{counts[phase, number.name]:9}" for number in SIGNALS))
    print(f"{len(made)} stops in {seed} runs; every run is identical to its twin.")


if __name__ == "__main__":
    main()
