"""Damages a small file of each reader many times, and measures what reading it then costs.

Each file has to give examples or a short error, within 10 seconds and 2 GiB. A reader gets a
process of its own, so that a crash or a hang in a decoder is counted too.
"""

import argparse
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import damaged

MOST_SECONDS, MOST_BYTES, MOST_LETTERS = 10, 2**31, 2000


def try_reader(name: str, rounds: int, seed: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["XDG_CACHE_HOME"] = f"{folder}/.cache"
        refused, slowest, began = 0, 0.0, None
        signal.alarm(6 * MOST_SECONDS)  # the first round imports the libraries too
        for message in damaged.damage(name, rounds, seed):
            signal.alarm(MOST_SECONDS)
            assert len(message or "") < MOST_LETTERS, message
            refused += bool(message)
            slowest = max(slowest, time.monotonic() - began) if began else 0
            began = time.monotonic()
        signal.alarm(0)
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{name}: {refused} of {rounds} refused; slowest {slowest:.2f} s; {peak / 1e9:.2f} GB")
    assert peak < MOST_BYTES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=500, help="how many files for each reader")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("readers", nargs="*", default=list(damaged.DAMAGED))
    flags, failed = parser.parse_args(), []
    for name in flags.readers:
        arguments = (name, flags.rounds, flags.seed)
        process = multiprocessing.get_context("spawn").Process(target=try_reader, args=arguments)
        process.start()
        process.join()
        if process.exitcode:
            failed.append(f"{name} (exit status {process.exitcode})")
    sys.exit(f"These failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
