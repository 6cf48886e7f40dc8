"""Measures `predict --destination`: kills, memory, throughput, and a Ray cluster.

    python benchmarks/bulk.py kills MODEL PHOTO_DIR [--files 100000]
    python benchmarks/bulk.py throughput MODEL PHOTO_DIR [--files 10000]
    python benchmarks/bulk.py ray MODEL PHOTO_DIR [--files 10000]

The photos are copied into one flat folder, as often as it takes. `kills` also compares the peak
memory with that of a job a tenth of the size. `ray` needs Linux, and the right to run `unshare -n`.
"""

import argparse
import filecmp
import itertools
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import ray_nodes

CLASSIFIER = str(Path(sys.executable).with_name("classifier"))
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
KILLS, ROUNDS = 10, 3


class Usage(NamedTuple):
    seconds: float
    megabytes: float


def copy_photos(photos: Path, count: int) -> str:
    folder = Path(f"photos-{count}")
    folder.mkdir()
    sources = itertools.cycle(sorted(photos.rglob("*.jpg")))
    for number in range(count):
        shutil.copyfile(next(sources), folder / f"IMG_{number:08d}.jpg")
    return str(folder)


def job(model: Path, folder: str, name: str) -> list[str]:
    return [CLASSIFIER, "predict", str(model), folder, "--destination", name]


def usage_of(command: list[str]) -> Usage:
    began = time.monotonic()
    _, status, usage = os.wait4(subprocess.Popen(command, **QUIET).pid, 0)
    assert status == 0, command
    return Usage(time.monotonic() - began, usage.ru_maxrss / 1000)


def parts_of(name: str) -> list[Path]:
    return sorted(Path(f"{name}.parts").glob("*.part"))


def measure_kills(model: Path, photos: Path, count: int) -> None:
    small = usage_of(job(model, copy_photos(photos, count // 10), "small.csv"))
    folder = copy_photos(photos, count)
    whole = usage_of(job(model, folder, "unbroken.csv"))
    print(f"{count // 10:,} files: {small.megabytes:.0f} MB, {small.seconds:.0f} s.")
    print(f"{count:,} files: {whole.megabytes:.0f} MB, {whole.seconds:.0f} s.", flush=True)
    draws, lost, starts = random.Random(0), [], []
    for _ in range(KILLS):
        began, earlier_parts = time.time(), len(parts_of("killed.csv"))
        process = subprocess.Popen(job(model, folder, "killed.csv"), **QUIET)
        time.sleep(draws.uniform(0.5, 1.3) * whole.seconds / (KILLS + 1))
        assert process.poll() is None
        process.kill()
        process.wait()
        parts = parts_of("killed.csv")
        lost.append(time.time() - parts[-1].stat().st_mtime)
        starts.append(parts[earlier_parts].stat().st_mtime - began)
    last = usage_of(job(model, folder, "killed.csv"))
    print(f"Identical after {KILLS} kills: {filecmp.cmp('unbroken.csv', 'killed.csv', False)}.")
    print(f"A kill lost at most {max(lost):.1f} s. The last job took {last.megabytes:.0f} MB.")
    print(f"A resume had saved new work after at most {max(starts):.1f} s.")
    idle = usage_of(job(model, folder, "killed.csv"))
    print(f"With nothing new, the job takes {idle.seconds:.1f} s and {idle.megabytes:.0f} MB.")


def measure_throughput(model: Path, photos: Path, count: int) -> None:
    folder, ratios = copy_photos(photos, count), []
    commands = {
        "plain": job(model, folder, "")[:-2],
        "job": [*job(model, folder, "r.csv"), "--restart"],
    }
    for number in range(ROUNDS):
        order = sorted(commands, reverse=bool(number % 2))
        rates = {name: count / usage_of(commands[name]).seconds for name in order}
        print(f"Images a second: plain {rates['plain']:.1f}, job {rates['job']:.1f}.", flush=True)
        ratios.append(rates["job"] / rates["plain"])
    print(f"The job has {statistics.median(ratios):.1%} of plain predict's throughput.")


def measure_ray(model: Path, photos: Path, count: int) -> None:
    folder = copy_photos(photos, count)
    local = usage_of(job(model, folder, "local.jsonl")).seconds
    with ray_nodes.Nodes() as cluster:
        cluster.add()
        cluster.add()
        for name in ("ray.jsonl", "one node killed.jsonl"):
            began = time.monotonic()
            process = cluster.start(
                [*job(model, folder, name), "--ray", ray_nodes.ADDRESS], **QUIET
            )
            if "killed" in name:
                time.sleep(0.7 * local)
                assert parts_of(name) and process.poll() is None
                cluster.kill(cluster.nodes[1])
            _, status, usage = os.wait4(process.pid, 0)
            assert status == 0
            seconds, is_same = time.monotonic() - began, filecmp.cmp("local.jsonl", name, False)
            print(
                f"{name}: {seconds:.1f} s, against {local:.1f} s locally, which is "
                f"{local / seconds:.0%} of the throughput. The driver took "
                f"{usage.ru_utime + usage.ru_stime:.1f} CPU seconds. Identical: {is_same}.",
                flush=True,
            )


def main() -> None:
    parts = {"kills": measure_kills, "throughput": measure_throughput, "ray": measure_ray}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("model", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--files", type=int)
    flags = parser.parse_args()
    model, photos = flags.model.resolve(), flags.photos.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        parts[flags.part](
            model, photos, flags.files or (100_000 if flags.part == "kills" else 10_000)
        )


if __name__ == "__main__":
    main()
