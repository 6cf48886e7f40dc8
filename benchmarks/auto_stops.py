"""Kills `auto` at random moments, and runs it beside a program that takes a core half-way.

    python benchmarks/auto_stops.py DATA WORK_DIR [--minutes 3] [--kills 10] [--seed 0]

DATA is as for `auto.py`. The killed job has to end with the bits of an unbroken job that is given
its record and an empty cache. The crowded job has to end within 1.1 times its minutes.
"""

import argparse
import contextlib
import json
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

from auto import auto_command, with_empty_cache
from chaos import outcome
from timing import timed

_STARTUP_SECONDS = 6


def killed(data: Path, folder: Path, flags: argparse.Namespace) -> bool:
    """Each job lives for a random time, and those times add up to most of the budget."""
    run, twin, chance = folder / "killed", folder / "unbroken", random.Random(flags.seed)
    with_empty_cache(folder / "cache of killed")
    kills = 0
    with (folder / "killed.log").open("w") as log:
        while True:
            process = subprocess.Popen(
                auto_command(data, run, flags.minutes), stdout=log, stderr=log
            )
            lifetime = _STARTUP_SECONDS + chance.uniform(0, 2) * 60 * flags.minutes / flags.kills
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(lifetime if kills < flags.kills else None)
                break
            process.kill()
            process.wait()
            kills += 1
            print("Killed.", file=log, flush=True)
    record = json.loads((run / "auto/record.json").read_text())
    (twin / "auto").mkdir(parents=True)
    shutil.copy(run / "auto/record.json", twin / "auto")
    with_empty_cache(folder / "cache of unbroken")
    timed(*auto_command(data, twin, flags.minutes))
    expected, found = outcome(twin), outcome(run)
    different = [part for part in expected if expected[part] != found[part]]
    verdict = f"these differ: {', '.join(different)}" if different else "identical"
    print(f"Killed {kills} times, with {record['winner']} as the winner: {verdict}.", flush=True)
    return not (different or process.returncode)


def crowded(data: Path, folder: Path, flags: argparse.Namespace) -> bool:
    with_empty_cache(folder / "cache of crowded")
    budget = 60 * flags.minutes
    busy_loop = f"import time\ntime.sleep({budget / 2})\nwhile True: pass"
    other = subprocess.Popen([sys.executable, "-c", busy_loop])
    began = time.monotonic()
    try:
        done = timed(*auto_command(data, folder / "crowded", flags.minutes))
    finally:
        other.kill()
    (folder / "crowded.log").write_text("".join(line for _, line in done.lines))
    seconds = time.monotonic() - began
    print(f"With a core taken half-way, it ended after {seconds:.0f} of {budget:.0f} s.")
    return seconds <= 1.1 * budget


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work_dir", type=Path, help="a new folder for the runs")
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=("killed", "crowded"))
    flags = parser.parse_args()
    flags.work_dir.mkdir(parents=True)
    parts = [part for part in (killed, crowded) if flags.only in (None, part.__name__)]
    results = [part(flags.data, flags.work_dir, flags) for part in parts]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
