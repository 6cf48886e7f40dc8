"""`classifier auto` beside the peers: seconds, and accuracy on the test data.

    python benchmarks/auto.py WORK_DIR DATA... [--minutes 1 3 10] [--peer_python PEERS/bin/python]

Each DATA has `train` and `test` folders, or is a table with the columns path, label and split, and
perhaps group. Each contender runs once, from its command to its exit, with the weights downloaded
and nothing else cached. With `--interim`, each head that `auto` announced on its way is scored too.
"""

import argparse
import csv
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from timing import timed

HERE = Path(__file__).resolve().parent
BACKBONES = {"mobilenet": "timm/mobilenetv3_large_100.ra_in1k", "dinov2": "facebook/dinov2-small"}
CLASSIFIER = [sys.executable, "-c", "import classifier.cli as c; c.run()"]
TEST_ACCURACY = r"Test accuracy: ([\d.]+)%"


def rows_of(data: Path) -> list[dict[str, str]]:
    if data.is_file():
        return list(csv.DictReader(data.read_text().splitlines()))
    files = sorted(data.glob("*/*/*"))
    return [{"path": str(f), "label": f.parent.name, "split": f.parents[1].name} for f in files]


def link_into_folders(data: Path, target: Path) -> Path:
    """Lays the images out as the peers read them."""
    for number, row in enumerate(rows_of(data)):
        path = Path(row["path"]).resolve()
        (folder := target / row["split"] / row["label"]).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}{path.suffix}").symlink_to(path)
    return target


def with_empty_cache(folder: Path) -> None:
    """Gives the commands that are started from now on a feature cache of their own."""
    os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    os.environ["XDG_CACHE_HOME"] = str(folder.resolve())


def auto_command(data: Path, run: Path, minutes: float) -> list[str]:
    groups = ["--set=train_dataset.group_column=group"] if "group" in rows_of(data)[0] else []
    return [*CLASSIFIER, "auto", str(data), f"--minutes={minutes}", f"--model_dir={run}", *groups]


def run_auto(data: Path, folder: Path, minutes: float, test: Path | None) -> None:
    """With `test`, each announced model is copied at once, and is scored after the exit."""
    run, log, models = folder / f"auto-{minutes:g}", [], []
    with_empty_cache(cache := folder / "cache")
    began = time.monotonic()
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(auto_command(data, run, minutes), text=True, **pipes) as process:
        for line in process.stdout:
            seconds = time.monotonic() - began
            log.append(f"{seconds:6.1f} {line}")
            if "New best model" in line and "fine-tuned" not in line:
                copy = folder / f"{run.name}-model{len(models)}"
                (copy / "auto").mkdir(parents=True)
                for name in ("auto/record.json", "auto/best.npz"):
                    shutil.copy(run / name, copy / name)
                models.append((seconds, copy))
    seconds = time.monotonic() - began
    Path(f"{run}.log").write_text("".join(log))
    if process.returncode:
        raise RuntimeError("".join(log[-20:]))
    report(data, f"auto {minutes:g}", float(re.findall(TEST_ACCURACY, "".join(log))[-1]), seconds)
    for seconds, copy in models if test else ():
        scored = timed(*CLASSIFIER, "evaluate", copy, "--data_dir", test)
        accuracy = re.search(r'"accuracy": ([\d.]+)', "".join(x for _, x in scored.lines))
        report(data, "  on its way", 100 * float(accuracy[1]), seconds)
    shutil.rmtree(cache)


def run_peers(data: Path, folders: Path, flags: argparse.Namespace) -> None:
    half = ["--bfloat16"] if "bf16" in Path("/proc/cpuinfo").read_text() else []
    commands = {
        name: [HERE / "peers/torch_features.py", folders, backbone]
        for name, backbone in BACKBONES.items()
    }
    for epochs in flags.fastai_epochs:
        commands[f"fastai {epochs}"] = [
            HERE / "peers/fastai_learner.py",
            folders,
            "--epochs",
            epochs,
        ]
    for name, command in commands.items():
        done = timed(flags.peer_python, *command, *half)
        report(data, name, done.last(TEST_ACCURACY), done.seconds)


def report(data: Path, name: str, accuracy: float, seconds: float) -> None:
    print(f"{data.stem:12} {name:14} {accuracy:6.2f}% in {seconds:4.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_dir", type=Path, help="a new folder for the runs")
    parser.add_argument("data", type=Path, nargs="+")
    parser.add_argument("--minutes", type=float, nargs="*", default=[10])
    parser.add_argument("--interim", action="store_true")
    parser.add_argument("--peer_python", help="with this, the peers run too")
    parser.add_argument("--fastai_epochs", type=int, nargs="*", default=[3])
    flags = parser.parse_args()
    for data in flags.data:
        folder = flags.work_dir / data.stem
        folders = link_into_folders(data, folder / "data")
        for minutes in flags.minutes:
            run_auto(data, folder, minutes, folders / "test" if flags.interim else None)
        if flags.peer_python:
            run_peers(data, folders, flags)


if __name__ == "__main__":
    main()
