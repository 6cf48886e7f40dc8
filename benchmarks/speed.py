"""From photos to answers: us and each peer in turn, on the same data and cores.

    python benchmarks/speed.py DATA PHOTO_DIR WORK_DIR --peer_python PEERS/bin/python

Parts that can stay warm take turns of about a second, and whole commands are repeated. It prints
the median of the paired ratios, with its interval. The peers have an environment of their own:

    python -m venv PEERS && PEERS/bin/pip install -r benchmarks/peers/requirements.txt
"""

import argparse
import contextlib
import functools
import json
import os
import shutil
import statistics
import sys
from collections.abc import Sequence
from pathlib import Path

from timing import Figures, Timed, compare, timed
from turns import warmed

HERE = Path(__file__).resolve().parent
COMMAND = (sys.executable, "-c", "from classifier.cli import run; run()")
PART = (sys.executable, HERE / "components.py")
WEIGHTS = {
    "dinov2": "facebook/dinov2-small",
    "convnext": "timm/convnext_tiny.fb_in22k_ft_in1k",
    "mobilenet": "timm/mobilenetv3_large_100.ra_in1k",
}
MODELS = {
    "dinov2": "{name: vit, model_params: {patch_size: 14, layer_scale: true}}",
    "convnext": "{name: convnext}",
    "mobilenet": "{name: mobilenetv3_large}",
    "resnet50": "{name: resnet50}",
}
ROWS = ("features", "rounding", "step", "reach", "finetune", "loop", "predict", "memory")
REACH = {"mobilenet": 224, "dinov2": 140}  # the least that reach 90% and 93% on the clothing photos
HEAD = (  # only fitted: the one step changes nothing
    "train_dataset={resize: whole, augmenter: none}",
    "model={finetune: {fit_head: true, freeze_backbone: true}, optimizer: sgd}",
    "model.learning_rate={name: constant, initial_lr: 0}",
    "train={epochs: 1, steps: 1}",
)
BATCH = 8


class Bench:
    def __init__(self, flags: argparse.Namespace, precision: str) -> None:
        self.flags, self.precision, self.data = flags, precision, flags.data.resolve()
        self.work = flags.work_dir.resolve() / "speed"
        self.out = self.work / "out"

    def peer(self, script: str, *arguments: object) -> tuple:
        return (self.flags.peer_python, HERE / f"peers/{script}.py", *arguments)

    def afresh(self, *command: object) -> Timed:
        """With no run, and nothing in the cache but weights."""
        for folder in (self.out, self.work / "cache"):
            shutil.rmtree(folder, ignore_errors=True)
        return timed("env", f"XDG_CACHE_HOME={self.work}/cache", *command)

    def train(self, *overrides: str, recipe: Sequence[str] = ()) -> Timed:
        keys = (f"--set={each}" for each in overrides)
        return self.afresh(*COMMAND, "train", *recipe, "--model_dir", self.out, *keys)

    def in_turns(
        self, title: str, commands: dict[str, tuple], network: str = "", passes: int = 1
    ) -> None:
        """With a `network`, the matrix product takes turns too, and gives our share of its peak."""
        commands |= {"peak": (*PART, "matmul", self.precision)} if network else {}
        with contextlib.ExitStack() as stack:
            turns = {
                name: stack.enter_context(
                    warmed(command, 0.4 if name == "peak" else self.flags.seconds)
                )
                for name, command in commands.items()
            }
            contenders = {
                name: lambda _, n=name: {"GFLOP/s" if n == "peak" else "images/s": turns[n]()}
                for name in turns
            }
            found = compare(title, contenders, self.flags.turns)
        if network:
            pairs = zip(found["images/s"]["ours"], found["GFLOP/s"]["peak"], strict=True)
            share = passes * self.gflop(network) * statistics.median(a / b for a, b in pairs)
            print(f"  Ours is {share:.0%} of the {self.precision} peak.", flush=True)

    def gflop(self, network: str) -> float:
        return timed(*self.peer("torch_step", network, "flops", 1)).last(r"GFLOP: (\S+)")

    def features(self) -> None:
        for name in filter(WEIGHTS.get, self.flags.networks):
            peer = functools.partial(self.peer, "backbones", name)
            ours, places = (
                (*PART, "features", self.data, WEIGHTS[name]),
                (self.data / "train", self.work),
            )
            commands = {
                "ours": ours,
                "PyTorch": peer("pytorch", *places),
                "ONNX Runtime": peer("float32", *places),
            }
            if name != "mobilenet":  # which int8 makes slower
                commands["ONNX Runtime, int8"] = peer("int8", *places)
                commands["ours, float32"] = (*ours, "runtime.precision=float32")
            self.in_turns(f"Features of {name}, from files", commands, name)

    def rounding(self) -> None:
        for name in filter(WEIGHTS.get, self.flags.networks):
            lines = timed(*PART, "scores", self.data, WEIGHTS[name]).lines
            print(f"\nAccuracy on the features of {name}")
            print("".join(f"  {x}" for _, x in lines if x.startswith("Head:")), end="", flush=True)

    def step(self) -> None:
        data = f"train_dataset={{data_dir: {self.data}/test, image_size: 224, batch_size: {BATCH}}}"
        for name in self.flags.networks:
            commands = {
                "ours": (*PART, "step", "", data, f"model={MODELS[name]}", "model.optimizer=adamw"),
                "PyTorch": self.peer("torch_step", name, "eager", BATCH),
                "torch.compile": self.peer("torch_step", name, "compiled", BATCH),
            }
            self.in_turns(f"A train step of {name}", commands, name, passes=3)

    def reach(self) -> None:
        def figures(command: tuple, _: int) -> Figures:
            run = self.afresh(*command)
            return {"seconds": run.seconds, "accuracy %": run.last(r"Test accuracy: ([\d.]+)")}

        half, out = ["--bfloat16"] * (self.precision == "bfloat16"), f"--model_dir={self.out}"
        for (name, size), minutes in zip(REACH.items(), self.flags.minutes, strict=True):
            keys = (*HEAD, f"model.pretrained={WEIGHTS[name]}", f"train_dataset.image_size={size}")
            sets = [f"--set={key}" for key in keys]
            options = (self.data, WEIGHTS[name], f"--size={size}", *half)
            commands = {
                "auto": (*COMMAND, "auto", self.data, f"--minutes={minutes}", out),
                "PyTorch": self.peer("torch_features", *options),
                "train": (*COMMAND, "train", "--data_dir", self.data, out, *sets),
            }
            contenders = {key: functools.partial(figures, x) for key, x in commands.items()}
            if name in self.flags.networks:
                title = f"auto --minutes {minutes:g}, and a head on {name} at {size}"
                compare(title, contenders, self.flags.repeats, against="PyTorch")

    def finetune(self) -> None:
        def ours(seed: int) -> Figures:
            keys = (f"train_dataset.data_dir={photos}", f"train.epochs={epochs}", f"seed={seed}")
            run = self.train(*keys, recipe=("--config", "finetune"))
            return {
                "seconds": run.seconds,
                "accuracy %": run.last(r"Last validation accuracy: ([\d.]+)"),
            }

        def theirs(seed: int) -> Figures:
            options = (f"--epochs={epochs}", "--batch=32", f"--seed={seed}")
            run = self.afresh(*self.peer("torch_loop", "finetune", photos, self.out, *options))
            return {"seconds": run.seconds, "accuracy %": run.last(r"accuracy ([\d.]+)")}

        photos, epochs = self.work / "photos", self.flags.epochs
        title = f"Fine-tuning ResNet-18 for {epochs} epochs, start to finish"
        compare(title, {"ours": ours, "PyTorch": theirs}, self.flags.repeats)

    def loop(self) -> None:
        common = (f"model_dir={self.out}", "train={epochs: 1, steps: 100000}")
        jobs = {
            "ResNet-50": (
                "resnet50_imagenet_gpu",
                f"train_dataset={{data_dir: {self.work}/records, first_label: 1}}",
                f"train_dataset.batch_size={BATCH}",
            ),
            "A small net": ("fashion_mnist_fast", f"train_dataset.data_dir={self.flags.idx_dir}"),
        }
        for title, job in jobs.items():
            commands = {"ours": (*PART, "loop", *job, *common), "bare step": (*PART, "step", *job)}
            self.in_turns(f"{title}: the whole loop", commands)

    def predict(self) -> None:
        def seconds(export: Path, _: int) -> Figures:
            return {"seconds": timed(*COMMAND, "predict", export, photo).seconds}

        photo = min((self.data / "test").glob("*/*"))
        data = f"train_dataset={{data_dir: {self.work}/large/train, batch_size: 2}}"
        for name in filter(WEIGHTS.get, self.flags.networks):
            model = f"model={{pretrained: {WEIGHTS[name]}, finetune: {{freeze_backbone: true}}}}"
            self.train(data, model, "train={epochs: 1, steps: 1}", "evaluation.steps=1")
            plain = shutil.copytree(self.out / "export", self.out / "plain")
            (plain / "assets.extra/direct.npz").unlink()
            exports = {"ours": self.out / "export", "through TensorFlow": plain}
            contenders = {key: functools.partial(seconds, x) for key, x in exports.items()}
            compare(f"predict of one photo from an export of {name}", contenders, 6)

    def memory(self) -> None:
        def peak(epochs: int, _: int) -> Figures:
            data = f"data_dir: {self.work}/streamed, first_label: 1, cache: false"
            run = self.train(
                f"train_dataset={{{data}, image_size: 32, batch_size: 16}}",
                f"train={{steps: 50, epochs: {epochs}, checkpoint: {{every_steps: 50}}}}",
                "evaluation.steps=2",
            )
            return {"peak GB": run.peak_gb}

        contenders = {"ours": functools.partial(peak, 20), "100 steps": functools.partial(peak, 2)}
        compare("A small net on streamed records, for 1,000 steps", contenders, self.flags.repeats)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("data", type=Path, help="has train, validation and test, each with a folder a class")
    add("photo_dir", type=Path, help="a folder of JPEGs for each class, to fine-tune on")
    add("work_dir", type=Path, help="gets a folder `speed`")
    add("--peer_python", required=True, help="the Python of the peers' environment")
    add("--idx_dir", default="/usr/share/datasets/fashion-mnist", help="Fashion-MNIST's files")
    add("--only", nargs="+", choices=ROWS, default=ROWS, help="the rows to run")
    add("--networks", nargs="+", choices=MODELS, default=list(MODELS))
    add("--turns", type=int, default=9, help="of each warm contender (9)")
    add("--seconds", type=float, default=1.5, help="that a turn lasts at least (1.5)")
    add("--repeats", type=int, default=6, help="of each whole command (6)")
    add("--epochs", type=int, default=3, help="of the `finetune` row (3)")
    add("--minutes", type=float, nargs=2, default=(1.3, 3), help="of the `reach` rows (1.3 3)")
    flags = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))
    # This process never imports TensorFlow: a child's peak memory starts from its parent's.
    print(machine := timed(*PART, "machine").lines[-1][1], end="", flush=True)
    bench = Bench(flags, json.loads(machine)["precision"])
    timed(sys.executable, HERE / "speed_data.py", flags.photo_dir, bench.work, 192, 16)
    for row in flags.only:
        getattr(bench, row)()


if __name__ == "__main__":
    main()
