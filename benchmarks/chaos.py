"""Stops the real command again and again, then compares each run with its unbroken twin.

    python benchmarks/chaos.py WORK_DIR [--seed 0] [--configs N] [--stops 6] [--only SETTING=VALUE]

Configs are drawn until every pair of values in `chaos_settings.py` has occurred. The twin makes one
step an execution. Exits with status 1 unless every stop ends as promised and every run is identical
to its twin.
"""

import argparse
import collections
import concurrent.futures
import dataclasses
import json
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import chaos_settings
from chaos_settings import Choice

HERE = Path(__file__).resolve().parent
KINDS = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "max_minutes")
_KILLS_MORE = ("SIGKILL", *KINDS[:5])  # it is the one that loses work


@dataclasses.dataclass(frozen=True)
class Stop:
    kind: str
    phase: str  # `start-up`, `step`, `evaluation`, `saving` or `export`
    step: int = 0  # of `step` and `evaluation`: the first such moment from here on
    place: str = ""  # the boundary that it is at, or next to

    @property
    def status(self) -> int:
        if self.kind == "max_minutes":
            return 75
        return -signal.SIGKILL if self.kind == "SIGKILL" else 128 + signal.Signals[self.kind]


def draw_stops(choice: Choice, count: int, chance: random.Random) -> list[Stop]:
    boundaries, stops = chaos_settings.boundaries(choice), []
    for _ in range(count):
        kind = chance.choice(_KILLS_MORE)
        phase = chance.choice(
            [*["step"] * 7, "evaluation", "start-up", "saving", "export", "clock"]
        )
        place = "evaluation" if phase == "evaluation" else chance.choice(list(boundaries))
        step = chance.choice(boundaries[place])
        if phase == "step":
            word, offset = chance.choice([("before", -1), ("at", 0), ("after", 1)])
            step = min(max(step + offset, 1), boundaries["last step"][0])
            stops.append(Stop(kind, phase, step, f"{word} {place}"))
        elif phase == "clock":
            stops.append(Stop("max_minutes", "step"))
        else:
            stops.append(Stop(kind, phase, {"evaluation": step, "export": 10**6}.get(phase, 0)))
    return sorted(stops, key=lambda stop: stop.step)


@dataclasses.dataclass(frozen=True)
class Run:
    checkout: Path
    folder: Path
    overrides: list[str]

    def start(self, *more: str, stop: str = "") -> subprocess.Popen:
        marks = self.folder.with_suffix(".marks")
        marks.write_text("")
        flags = [f"--set={item}" for item in (*self.overrides, *more)]
        script = self.checkout / "classifier/train.py"
        with self.folder.with_suffix(".log").open("a") as log:
            return subprocess.Popen(
                [sys.executable, script, "--model_dir", self.folder, *flags],
                stdout=log,
                stderr=log,
                env=os.environ | {"PYTHONPATH": str(HERE), "MARKS": str(marks), "STOP": stop},
                preexec_fn=_with_usual_signals,
            )

    def start_and_stop(self, stop: Stop, loop: str, chance: random.Random) -> int:
        length = f"train.steps_per_loop={loop}"
        if stop.kind == "max_minutes":
            process = self.start(length, "train.max_minutes=1e-9")
        elif stop.step and stop.phase != "export":
            process = self.start(length, stop=f"{stop.kind} {stop.phase} {stop.step}")
        else:
            process = self.start(length)
            self._wait_for(stop.phase, process, chance)
            process.send_signal(signal.Signals[stop.kind])
        return process.wait(timeout=600)

    def _wait_for(self, phase: str, process: subprocess.Popen, chance: random.Random) -> None:
        """Returns when the process is in that phase, or has ended."""
        start_up, delay = time.monotonic() + chance.uniform(0.3, 8), chance.uniform(0, 1.5)
        marks = self.folder.with_suffix(".marks").read_text
        is_there = {
            "start-up": lambda: time.monotonic() > start_up or "B" in marks(),
            "saving": lambda: "s" in marks() and any(self.folder.glob("checkpoints/.step-*")),
            "export": lambda: "E" in marks(),
        }[phase]
        while process.poll() is None and not is_there():
            time.sleep(0.0005 if phase == "saving" and "B" in marks() else 0.02)
        time.sleep(delay * (phase == "export"))


def _with_usual_signals() -> None:
    """A shell has a background job ignore some, and the trainer would respect that."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def outcome(run: Path) -> dict[str, object]:
    """All that the promise covers, timings aside."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    summary = json.loads((run / "summary.json").read_text())
    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]

    def state(step: int) -> list[bytes]:
        return [f.read_bytes() for f in sorted(run.glob(f"checkpoints/step-{step:08d}/state.*"))]

    return {
        "summary": {key: value for key, value in summary.items() if "seconds" not in key},
        "last state": state(summary["step"]),
        "best state": summary["best"] and state(summary["best"]["step"]),
        "export": (run / "export/variables/variables.data-00000-of-00001").read_bytes(),
        "answers": (run / "answers.csv").read_bytes(),
        "log": [line | {"examples_per_second": None} for line in lines],
        "tensorboard": [
            (event.step, value.tag, value.simple_value)
            for file in sorted((run / "tensorboard").glob("events.*"))
            for event in LegacyEventFileLoader(str(file)).Load()
            for value in event.summary.value
            if "per_second" not in value.tag
        ],
    }


def trial(flags: argparse.Namespace, number: int, choice: Choice) -> tuple[list[Stop], bool]:
    """The stops that were made, and whether all went as promised."""
    chance, folder = random.Random(f"{flags.seed} {number}"), flags.work_dir.resolve()
    overrides = [f"seed={number}", *chaos_settings.overrides(choice, folder / "data")]
    twin, run = (Run(flags.checkout, folder / f"{n}{number}", overrides) for n in ("twin", "run"))
    made, faults = [], []
    if status := twin.start("train.steps_per_loop=1").wait():
        faults.append(f"the twin gave status {status}")
    for stop in [] if faults else draw_stops(choice, flags.stops, chance):
        # Only a job of single steps can stop beside a boundary, for a later one to start there.
        loop = chance.choice([choice["loop"], "1"])
        if (status := run.start_and_stop(stop, loop, chance)) == 0:  # it had finished by then
            break
        made.append(stop)
        if status != stop.status:
            faults.append(f"{stop} gave status {status}")
    if status := run.start(f"train.steps_per_loop={choice['loop']}").wait():
        faults.append(f"the last start gave status {status}")
    if not faults:
        expected, found = outcome(twin.folder), outcome(run.folder)
        faults += [f"{part} differs" for part in expected if expected[part] != found[part]]
    result = f"{'; '.join(faults)}\n  {choice}" if faults else "identical"
    print(f"config {number}: {len(made)} stops: {result}", flush=True)
    return made, not faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_dir", type=Path, help="a new folder for the runs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--configs", type=int, help="only the first so many; default: 40 or more")
    parser.add_argument("--stops", type=int, default=6, help="for each config")
    parser.add_argument("--only", action="append", default=[], help="give every config this value")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time")
    parser.add_argument("--checkout", type=Path, default=HERE.parent, help="the code to try")
    flags = parser.parse_args()
    flags.work_dir.mkdir(parents=True)
    for count in chaos_settings.TRAINING_IMAGES.values():
        chaos_settings.write_data(flags.work_dir / f"data/{count}", count)
    wanted = dict(item.split("=") for item in flags.only)
    drawn = (choice | wanted for choice in chaos_settings.draw_configs(flags.seed, 40))
    configs = list(enumerate(filter(chaos_settings.is_valid, drawn)))[: flags.configs]
    for _, choice in configs:
        data = chaos_settings.folder_of(choice, flags.work_dir.resolve() / "data")
        chaos_settings.write_runs(data, choice)
    with concurrent.futures.ThreadPoolExecutor(flags.jobs) as pool:
        results = list(pool.map(lambda each: trial(flags, *each), configs))
    stops = [stop for made, _ in results for stop in made]
    counts = collections.Counter((stop.place or stop.phase, stop.kind) for stop in stops)
    print(f"{'':20}" + "".join(f"{kind:>12}" for kind in KINDS))
    for place in sorted({place for place, _ in counts}, key=lambda text: text.split()[::-1]):
        print(f"{place:20}" + "".join(f"{counts[place, kind]:12}" for kind in KINDS))
    failed = sum(not is_good for _, is_good in results)
    verdict = f"{failed} went wrong" if failed else "every run is identical to its twin"
    print(f"{len(stops)} stops in {len(configs)} configs; {verdict}.")
    sys.exit(bool(failed or not configs))


if __name__ == "__main__":
    main()
