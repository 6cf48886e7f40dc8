"""Us beside Model Garden and plain Keras, in turn, on the same data and cores.

    python benchmarks/garden_speed.py PHOTO_DIR IDX_DIR WORK_DIR --peer_python PEERS/bin/python

It prints each run's figures, and each row's medians and paired ratios. Model Garden is in the
project's environment. PyTorch has one of its own, and is left out without it:

    python -m venv PEERS && PEERS/bin/pip install -r benchmarks/peers/requirements.txt

On a machine with GPUs, each contender gets the first: raise --batch and --steps to suit it. With
--tpu, we and Model Garden run the `resnet50` row on its --tpu_replicas.
"""

import argparse
import functools
import json
import os
import shutil
import sys
from pathlib import Path
from typing import get_args

import speed_data
from timing import Contenders, Figures, Timed, compare, timed
from turns import warmed

from classifier.config.augmenter import Operation

HERE = Path(__file__).resolve().parent
OURS = (sys.executable, HERE.parent / "classifier/train.py")
GARDEN = (sys.executable, "-m", "official.legacy.image_classification.classifier_trainer")
ONEDNN = ("env", "TF_ENABLE_ONEDNN_OPTS=1")
EPOCH_ENDS = r"^Epoch \d+/\d+:|^\d+/\d+ - \d+s - loss.*val_"
FIRST_STEP = r"^Step \d|TimeHistory"
ROWS = ("resnet50", "fashion", "input")


class Bench:
    def __init__(self, flags: argparse.Namespace, machine: dict) -> None:
        self.flags, self.work = flags, flags.work_dir.resolve() / "speed"
        self.gpus = len(machine["gpus"])
        self.has_bfloat16 = machine["precision"] == "bfloat16" or bool(flags.tpu)
        self.images, self.out = flags.batch * flags.steps, self.work / "out"
        self.tpu = (f"--tpu={flags.tpu}",) if flags.tpu else ()
        self.log_steps = flags.steps if flags.tpu else 1  # there, a step is a whole loop
        self.resnet = [
            "resnet50_imagenet_gpu",
            f"train_dataset={{data_dir: {self.work}/records, batch_size: {flags.batch}}}",
            "train_dataset={first_label: 1, use_per_replica_batch_size: false}",
            f"train={{epochs: 2, time_history: {{log_steps: {self.log_steps}}}}}",
        ]

    def ours(self, recipe: str, *overrides: str) -> tuple:
        settings = (f"--set={each}" for each in overrides)
        return (*OURS, "--config", recipe, "--model_dir", self.out, *self.tpu, *settings)

    def garden(self, dtype: str, epochs: int) -> tuple:
        def dataset(count: int) -> dict:
            batch = self.flags.batch // (self.flags.tpu_replicas if self.tpu else 1)
            return {"num_examples": count, "dtype": dtype, "batch_size": batch}

        strategy = "tpu" if self.tpu else "one_device"
        changes = {
            "runtime": {"num_gpus": self.gpus, "distribution_strategy": strategy},
            "train_dataset": dataset(self.images),
            "validation_dataset": dataset(self.flags.batch),
            "train": {"epochs": epochs, "set_epoch_loop": bool(self.tpu)},
        }
        flags = {
            "mode": "train_and_eval",
            "model_type": "resnet",
            "dataset": "imagenet",
            "data_dir": self.work / "records",
            "model_dir": self.out,
            "log_steps": self.log_steps,
            "params_override": json.dumps(changes),
        }
        return (*GARDEN, *self.tpu, *(f"--{name}={value}" for name, value in flags.items()))

    def torch(self, recipe: str, data: str, epochs: int, batch: int) -> tuple:
        script = (self.flags.peer_python, HERE / "peers/torch_loop.py", recipe, self.work / data)
        return (*script, self.out, f"--epochs={epochs}", f"--batch={batch}")

    def afresh(self, command: tuple) -> Timed:
        shutil.rmtree(self.out, ignore_errors=True)
        return timed(*command)

    def part(self, *arguments: object) -> float:
        with warmed([sys.executable, HERE / "components.py", *arguments], 4) as turn:
            return turn()

    def logged_speed(self) -> Figures:
        """Of the last epoch's steps, with their input and logging."""
        summary = json.loads((self.out / "summary.json").read_text())
        images = summary["step"] / summary["epoch"] * summary["global_batch"]
        return {"images/s, steps": images / summary["epoch_seconds"][-1]}

    def compare(self, title: str, contenders: Contenders) -> None:
        absent = ["PyTorch"] * (not self.flags.peer_python or bool(self.tpu))
        present = {name: each for name, each in contenders.items() if name not in absent}
        compare(title, present, self.flags.repeats)

    def resnet50(self) -> None:
        def epochs(command: tuple, longer: tuple | None = None) -> Figures:
            run = self.afresh(command)
            first, second = run.times(EPOCH_ENDS)[:2]
            found = {"images/s, epoch": self.images / (second - first), "peak GB": run.peak_gb}
            found |= self.logged_speed() if command[:2] == OURS else {}
            if longer:
                found["s to first step"] = run.times(FIRST_STEP)[0]
                found["s to resume"] = timed(*longer, until=FIRST_STEP).times(FIRST_STEP)[0]
            return found

        longer = self.ours(*self.resnet, "train.epochs=3")
        contenders: Contenders = {
            "ours": lambda _: epochs(self.ours(*self.resnet), longer),
            "PyTorch": lambda _: epochs(self.torch("imagenet", "large", 2, self.flags.batch)),
            "Garden": lambda _: epochs(self.garden("float32", 2), self.garden("float32", 3)),
        }
        if self.has_bfloat16:
            contenders["Garden, bfloat16"] = lambda _: epochs(self.garden("bfloat16", 2))
        else:
            contenders["Garden, oneDNN"] = lambda _: epochs((*ONEDNN, *self.garden("float32", 2)))
        self.compare("ResNet-50 at 224 px; an epoch has its evaluation and save", contenders)

    def fashion(self) -> None:
        def ours(recipe: str, seed: int) -> Figures:
            run = self.afresh(self.ours(recipe, data, f"seed={seed}"))
            return {"seconds": run.seconds, "accuracy %": run.last(r"Test accuracy: ([\d.]+)")}

        def plain(seed: int) -> Figures:
            run = timed(sys.executable, HERE / "peers/plain_keras.py", self.flags.idx_dir, seed)
            found = {"epochs": run.last(r"Epoch (\d+)"), "accuracy %": run.last(r"([\d.]+)%\n")}
            return {"seconds": run.seconds} | found

        data, fast = f"train_dataset.data_dir={self.flags.idx_dir}", "fashion_mnist_fast"
        contenders: Contenders = {
            "ours": lambda seed: ours(fast, seed) | self.logged_speed(),
            "plain Keras": plain,
            "ours, long": lambda seed: (
                ours("fashion_mnist_long", seed) if seed < self.flags.long_repeats else {}
            ),
        }
        self.compare("Fashion-MNIST, start to finish", contenders)

    def input(self) -> None:
        def speed(arguments: tuple, _: int) -> Figures:
            return {"images/s": self.part(*arguments)}

        gardens = {"magnitude": 10, "translate_pixels": 100, "operations": get_args(Operation)}
        augmenter = {"name": "randaugment", "resized_crop": 0.05, "flip": True} | gardens
        policy = f"train_dataset.augmenter={json.dumps(augmenter)}"
        for name, more in (("none", ()), ("randaugment", (policy,))):
            garden = ("garden_input", self.work / "records", name, self.flags.batch)
            contenders: Contenders = {
                "ours": functools.partial(speed, ("input", *self.resnet, *more)),
                "Garden": functools.partial(speed, garden),
            }
            self.compare(f"The input pipeline alone; policy: {name}", contenders)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    folders = {
        "photo_dir": "a folder of JPEGs for each class; some thousands in all",
        "idx_dir": "the four files of Fashion-MNIST",
        "work_dir": "gets a folder `speed`, of about 100 MB",
    }
    for name, text in folders.items():
        parser.add_argument(name, type=Path, help=text)
    parser.add_argument("--peer_python", help="the Python of PyTorch's environment")
    parser.add_argument("--tpu", metavar="NAME", help="`local` on a TPU VM")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS, help="the rows to run")
    counts = {
        "repeats": (3, "runs of each contender"),
        "long_repeats": (3, "runs of the long Fashion-MNIST recipe; 0 skips it"),
        "batch": (16, "ResNet-50's global batch"),
        "steps": (12, "ResNet-50's steps an epoch"),
        "tpu_replicas": (8, "the TPU's cores"),
    }
    for name, (default, text) in counts.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"{text} ({default})")
    flags = parser.parse_args()
    if not speed_data.photos_in(flags.photo_dir):
        parser.error(f"{flags.photo_dir}: has no folders of JPEGs")
    if "fashion" in flags.only and not list(flags.idx_dir.glob("train-images*.gz")):
        parser.error(f"{flags.idx_dir}: has no train-images-idx3-ubyte.gz")
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    # This process never imports TensorFlow: a child's peak memory starts from its parent's.
    machine = timed(sys.executable, HERE / "components.py", "machine").lines[-1][1]
    print(machine, end="")
    if flags.peer_python:
        peers = "import timm, torch; print('torch', torch.__version__, 'timm', timm.__version__)"
        print(timed(flags.peer_python, "-c", peers).lines[-1][1], end="", flush=True)
    bench = Bench(flags, json.loads(machine))
    if not bench.has_bfloat16:
        print("This hardware has no bfloat16 instructions: everything is in float32.")
    timed(
        sys.executable,
        HERE / "speed_data.py",
        flags.photo_dir,
        bench.work,
        bench.images,
        flags.batch,
    )
    for row in ["resnet50"] if flags.tpu else flags.only:
        getattr(bench, row)()


if __name__ == "__main__":
    main()
