"""Checks that the interval which `auto` reports for a few images holds the accuracy on many.

    python benchmarks/auto_intervals.py DATA WORK_DIR [--draws 20] [--images 200] [--minutes 1]

DATA is as for `auto.py`, and its splits are pooled. Each draw trains on random images with an empty
feature cache, and the model is then scored on all the others.
"""

import argparse
import csv
import json
import random
import re
import shutil
from pathlib import Path

from auto import CLASSIFIER, auto_command, rows_of, with_empty_cache
from scipy.stats import binomtest
from timing import timed


def write_table(path: Path, rows: list[dict[str, str]]) -> Path:
    with path.open("w", newline="") as file:
        cells = [(Path(row["path"]).resolve(), row["label"]) for row in rows]
        csv.writer(file).writerows([("path", "label"), *cells])
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work_dir", type=Path, help="a new folder for the runs")
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--minutes", type=float, default=1)
    flags = parser.parse_args()
    rows, held, widest = rows_of(flags.data), 0, 0.0
    for draw in range(flags.draws):
        (folder := flags.work_dir / str(draw)).mkdir(parents=True)
        order = random.Random(draw).sample(rows, len(rows))
        train = write_table(folder / "drawn.csv", order[: flags.images])
        rest = write_table(folder / "rest.csv", order[flags.images :])
        with_empty_cache(folder / "cache")
        done = timed(*auto_command(train, folder / "run", flags.minutes))
        shutil.rmtree(folder / "cache")
        output = "".join(line for _, line in done.lines)
        printed = re.search(r"alidation accuracy: .*interval ([\d.]+)% to ([\d.]+)%", output)
        low, high = (float(end) / 100 for end in printed.groups())
        reported = json.loads((folder / "run/summary.json").read_text())["validation"]["accuracy"]
        wilson = binomtest(round(reported * flags.images), flags.images).proportion_ci(
            method="wilson"
        )

        with_empty_cache(flags.work_dir / "cache")  # The draws share the other images' features.
        scored = timed(*CLASSIFIER, "evaluate", folder / "run", "--data_dir", rest)
        text = "".join(line for _, line in scored.lines)
        accuracy = float(re.search(r'"accuracy": ([\d.]+)', text)[1])
        held += low <= accuracy <= high
        widest = max(widest, (high - low) / (wilson.high - wilson.low))
        print(
            f"draw {draw}: {reported:.1%} ({low:.1%} to {high:.1%}) in {done.seconds:.0f} s; "
            f"{accuracy:.1%} on the rest",
            flush=True,
        )
    print(f"{held} of {flags.draws} intervals held. The widest was {widest:.2f} times Wilson's.")


if __name__ == "__main__":
    main()
