"""Measures `audit`, decisions and heatmaps on a folder of split class folders.

python benchmarks/trust.py labels DATA WORK_DIR [--cleanlab PYTHON]
python benchmarks/trust.py duplicates DATA WORK_DIR
python benchmarks/trust.py decisions DATA WORK_DIR --strangers OTHER_PHOTOS
python benchmarks/trust.py heatmaps DATA WORK_DIR --runs RUN...
python benchmarks/trust.py scale DATA WORK_DIR [--count 100000]
"""

import argparse
import csv
import io
import json
import os
import random
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

DINO = "facebook/dinov2-small"
HEAD = [
    "train_dataset={image_size: 224, resize: whole, augmenter: none}",
    "model={finetune: {fit_head: true, freeze_backbone: true}, optimizer: sgd}",
    "model.learning_rate={name: constant, initial_lr: 0}",
    "train={epochs: 1, steps: 1}",
]
CLEANLAB = """
import sys, numpy as np, cleanlab
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
data = np.load(sys.argv[1])
x, y, flipped = data["x"], data["y"], data["flipped"]
found = cross_val_predict(LogisticRegression(max_iter=1000), x, y, cv=5, method="predict_proba")
ranked = np.argsort(cleanlab.rank.get_label_quality_scores(y, found))
lab = cleanlab.filter.find_label_issues(y, found, return_indices_ranked_by="self_confidence")
for name, order in (("label quality", ranked), ("find_label_issues", lab)):
    order = [i for i in order if data["is_train"][i]][: flipped.sum()]
    print(f"cleanlab {cleanlab.__version__}, {name}: {flipped[order].sum()} of {flipped.sum()}")
"""


def command(*arguments: object) -> str:
    script = Path(sys.executable).with_name("classifier")
    done = subprocess.run(
        [script, *map(str, arguments)], stdout=subprocess.PIPE, text=True, check=True
    )
    return done.stdout


def head(data: Path, run: Path, *keys: str, backbone: str = DINO) -> dict:
    """Fits a head on frozen features, and returns the summary."""
    settings = (f"--set={key}" for key in (*HEAD, f"model.pretrained={backbone}", *keys))
    command("train", "--data_dir", data, "--model_dir", run, *settings)
    return json.loads((run / "summary.json").read_text())


def photos(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpg", ".png"))


def copied(data: Path, target: Path) -> Path:
    shutil.rmtree(target, ignore_errors=True)
    return Path(shutil.copytree(data, target, copy_function=shutil.copyfile))


def audited(data: Path) -> list[dict[str, str]]:
    print(command("audit", data, "--destination", place := data.with_name(f"{data.name}-audit")))
    with open(place / "findings.csv") as file:
        return list(csv.DictReader(file))


def cached_features(data: Path) -> tuple[dict, np.ndarray]:
    """The splits, and the features that `audit` has left in the cache."""
    import classifier
    from classifier.runtime.startup import import_tensorflow

    import_tensorflow()
    from classifier.data.splits import load_splits
    from classifier.workflows.backbone import features_of

    keys = [*HEAD, f"model.pretrained={DINO}", f"train_dataset.data_dir={data}"]
    splits = load_splits((config := classifier.load_config(None, keys)).datasets)
    return splits, features_of(config, splits)


def labels(flags: argparse.Namespace) -> None:
    data, chance = copied(flags.data, flags.work / "flipped"), random.Random(flags.seed)
    train, names = photos(data / "train"), sorted(os.listdir(data / "train"))
    flipped = set()
    for path in chance.sample(train, len(train) // 20):
        other = chance.choice([name for name in names if name != path.parent.name])
        flipped.add(str(path.rename(data / "train" / other / path.name)))
    suspects = [row for row in audited(data) if row["kind"] == "label"]
    own = [row for row in suspects if row["path"].startswith(f"{data}/train/")]
    for what, rows in (("training images", own), ("images of all splits", suspects)):
        hits = len(flipped & {row["path"] for row in rows[: len(flipped)]})
        print(f"Among as many top suspects, of {what}: {hits} of {len(flipped)}")
    if flags.cleanlab:
        splits, x = cached_features(data)
        paths = np.concatenate([each.paths for each in splits.values()])
        y = np.concatenate([each.labels for each in splits.values()])
        marks = {
            "flipped": np.isin(paths, list(flipped)),
            "is_train": np.arange(len(y)) < len(train),
        }
        np.savez(file := flags.work / "features.npz", x=x, y=y, **marks)
        subprocess.run([flags.cleanlab, "-c", CLEANLAB, file], check=True)
    with open(corrections := flags.work / "corrections.csv", "w") as file:
        rows = ([row["path"], "relabel", row["other"]] for row in own)
        csv.writer(file).writerows([["path", "action", "label"], *rows])
    unsaved = "train.callbacks={enable_checkpoint_and_export: false, enable_report: false}"
    for name, where, keys in (
        ("clean", flags.data, []),
        ("flipped", data, []),
        ("corrected", data, [f"train_dataset.corrections={corrections}"]),
    ):
        shutil.rmtree(run := flags.work / f"{name}-run", ignore_errors=True)
        found = head(where, run, unsaved, *keys)
        scores = (
            f"{s} {found[s]['accuracy']:.2%}, loss {found[s]['loss']:.3f}"
            for s in ("validation", "test")
        )
        print(f"{name}: {'; '.join(scores)}")


def altered(image: Image.Image, kind: str, chance: random.Random) -> bytes:
    width, height = image.size
    if "cropped" in kind:  # up to a tenth off each edge
        cuts = [chance.uniform(0, 0.1) for _ in range(4)]
        image = image.crop(
            (cuts[0] * width, cuts[1] * height, (1 - cuts[2]) * width, (1 - cuts[3]) * height)
        )
    if "resized" in kind:
        scale = chance.uniform(0.4, 0.8)
        image = image.resize((round(image.width * scale), round(image.height * scale)))
    if "mirrored" in kind:
        image = ImageOps.mirror(image)
    image.save(
        file := io.BytesIO(), "JPEG", quality=chance.randint(30, 70) if "saved" in kind else 90
    )
    return file.getvalue()


KINDS = ("re-saved", "resized", "mirrored", "cropped", "cropped, resized, mirrored and re-saved")


def duplicates(flags: argparse.Namespace) -> None:
    data, chance = copied(flags.data, flags.work / "planted"), random.Random(flags.seed)
    folders, planted = sorted(data.glob("*/*")), {}
    for number, path in enumerate(chance.sample(photos(data), 100)):
        home = chance.choice([path.parent, path.parent, chance.choice(folders)])
        kind, copy = KINDS[number % len(KINDS)], home / f"{chance.getrandbits(64):016x}.jpg"
        copy.write_bytes(altered(Image.open(path).convert("RGB"), kind, chance))
        planted[frozenset(map(str, (path, copy)))] = kind
    rows = [row for row in audited(data) if row["kind"] in ("duplicate", "leak")]
    pairs = [frozenset((row["path"], row["other"])) for row in rows]
    for kind in KINDS:
        print(f"{kind}: {sum(planted.get(pair) == kind for pair in pairs)} of 20")
    others = [sorted(pair) for pair in pairs if pair not in planted]
    sheet = Image.new("RGB", (5 * 330, 170 * -(-len(others[:50]) // 5) + 1), "white")
    for number, pair in enumerate(others[:50]):
        for side, path in enumerate(pair):
            place = (number % 5 * 330 + side * 160, number // 5 * 170)
            sheet.paste(ImageOps.contain(Image.open(path), (160, 160)), place)
    sheet.save(flags.work / "other-pairs.png")
    print(f"{len(others)} other pairs; the first 50 are in {flags.work}/other-pairs.png")


def decisions(flags: argparse.Namespace) -> None:
    keys = "decision={calibrate: true, precision: 0.95, unfamiliar: 0.05}"
    print("test:", head(flags.data, run := flags.work / "decided", keys)["test"]["decision"])
    strangers = random.Random(flags.seed).sample(photos(flags.strangers), 300)
    lines = command("predict", run / "export", *strangers, "--output_format=jsonl").splitlines()
    refused = np.mean([json.loads(line)["decision"] == "unfamiliar" for line in lines])
    print(f"Of {len(lines)} photos of {flags.strangers.name}, {refused:.1%} are unfamiliar.")

    splits, x = cached_features(flags.data)
    from classifier.config.tasks import Decision
    from classifier.inference.decisions import Decisions
    from classifier.runs.directory import RunDirectory, open_saved
    from classifier.tasks.base import make_task
    from classifier.tasks.records import Outputs

    spec, checkpoint = open_saved(RunDirectory(run))
    logits = x @ checkpoint.weights["logits/kernel"] + checkpoint.weights["logits/bias"]
    everything = Outputs(np.concatenate([each.labels for each in splits.values()]), logits)
    task, options, found = (
        make_task("multiclass", spec.class_names),
        Decision(calibrate=True, precision=0.95),
        [],
    )
    for seed in range(20):
        order = len(splits["train"]) + np.random.default_rng(seed).permutation(
            len(x) - len(splits["train"])
        )
        fitting, test = map(everything.subset, np.split(order, [len(splits["validation"])]))
        fitted = Decisions.fit(task, options, fitting, guard=None)
        scores = fitted.scores(
            test.labels, fitted.of_split(test.logits, None), was_fitted_to_these=False
        )["decision"]
        found.append((scores["answered"], scores["accuracy"] or 0))
    answered, right = np.array(found).T
    print(
        f"Held in {np.sum(right >= 0.95)} of 20 re-splits; answered {answered.mean():.1%} ", end=""
    )
    print(f"({answered.min():.1%} to {answered.max():.1%}); right {right.mean():.1%}")

    left_out = random.Random(flags.seed).sample(spec.class_names, 2)
    more = ("decision.unfamiliar=0.05", f"train_dataset.ignore_labels={json.dumps(left_out)}")
    known = head(flags.data, run := flags.work / "eight", *more)["test"]["decision"]["unfamiliar"]
    for name in left_out:
        lines = command(
            "predict", run, flags.data / "test" / name, "--output_format=jsonl"
        ).splitlines()
        refused = sum(json.loads(line)["decision"] == "unfamiliar" for line in lines)
        print(f"Left out {name}: {refused} of {len(lines)} unfamiliar; of the known, {known:.1%}")


def heatmaps(flags: argparse.Namespace) -> None:
    """Blanks a fifth: the hottest, or that of the same map moved at random, which is as compact."""
    import classifier

    generator = np.random.default_rng(flags.seed)
    files = random.Random(flags.seed).sample(photos(flags.data / flags.split), flags.images)
    for run in flags.runs:
        predictor, drops = classifier.Predictor(run), []
        for file, said in zip(files, predictor.explain(files), strict=True):
            pixels, heat = (
                np.asarray(ImageOps.exif_transpose(Image.open(file)).convert("RGB")),
                said["heatmap"],
            )
            cells = Image.fromarray(generator.random((7, 7), np.float32)).resize(
                heat.shape[::-1], 0
            )
            moved = np.roll(heat, generator.integers(heat.shape), (0, 1))
            masks = [x + 1e-6 * generator.random(x.shape) for x in (heat, moved, np.asarray(cells))]
            blanked = [
                np.where((x > np.quantile(x, 0.8))[..., None], 116, pixels).astype("u1")
                for x in masks
            ]
            tops = [x["top_k"] for x in predictor.predict(blanked, len(predictor.class_names))]
            after = [
                x["probability"]
                for top in tops
                for x in top
                if x["class_name"] == said["class_name"]
            ]
            drops.append(said["probability"] - np.array(after))
        hottest, *others = np.array(drops).T
        print(f"{run}: the hottest fifth lowers the probability by {hottest.mean():.3f}")
        for name, other in zip(("the map moved", "random cells of 7x7"), others, strict=True):
            error = 1.96 * np.std(hottest - other) / len(other) ** 0.5
            print(
                f"  {name}: {other.mean():.3f}; gap {np.mean(hottest - other):.3f} +- {error:.3f}"
            )


def scale(flags: argparse.Namespace) -> None:
    """Mosaics of four photos, with a mean of their features in place of computing any."""
    import cv2

    splits, x = cached_features(flags.data)
    from classifier.inference.encoder import Encoder

    paths = np.concatenate([each.paths for each in splits.values()])
    classes = np.concatenate([each.labels for each in splits.values()])
    tiles = np.stack(
        [cv2.resize(cv2.imread(path), (128, 128), interpolation=cv2.INTER_AREA) for path in paths]
    )
    picks = np.random.default_rng(0).integers(len(paths), size=(flags.count, 4))
    shutil.rmtree(data := flags.work / "many", ignore_errors=True)
    for number, four in enumerate(picks):
        (folder := data / f"class{classes[four[0]]}").mkdir(parents=True, exist_ok=True)
        cv2.imwrite(
            f"{folder}/{number}.jpg",
            np.vstack([np.hstack(tiles[two]) for two in four.reshape(2, 2)]),
        )
    del tiles

    def stand_ins(self: object, examples: object, split: str) -> np.ndarray:
        rows = picks[[int(Path(name).stem) for name in examples.names]]
        return np.stack([np.float32([0.7, 0.1, 0.1, 0.1]) @ x[four] for four in rows])

    from classifier.workflows.audit import audit

    Encoder.encode, began = stand_ins, time.monotonic()
    print(*audit(str(data), str(flags.work / "many-audit"), []), sep="\n")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    size = (flags.work / "many-audit/audit.html").stat().st_size / 1e6
    print(f"{flags.count:,} images: {time.monotonic() - began:.0f} s, {peak:.2f} GB, {size:.1f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {part.__name__: part for part in (labels, duplicates, decisions, heatmaps, scale)}
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("work", type=lambda path: Path(path).resolve())
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cleanlab", metavar="PYTHON", help="an interpreter that has it")
    parser.add_argument("--strangers", type=Path, help="photos of something else")
    parser.add_argument("--runs", nargs="+", default=[], help="whose heatmaps are tested")
    parser.add_argument("--split", default="test")
    parser.add_argument("--images", type=int, default=40)
    parser.add_argument("--count", type=int, default=100_000)
    flags = parser.parse_args()
    flags.work.mkdir(parents=True, exist_ok=True)
    parts[flags.part](flags)


if __name__ == "__main__":
    main()
