"""`auto` on tags and on a number, beside scikit-learn on the same frozen features.

    python benchmarks/tasks.py DATA WORK_DIR [--minutes 3] [--train 600]

DATA has split class folders. The tagged images are mosaics of one to four of its photos. The number
is the angle, up to 45 degrees, by which a photo is turned. It is cropped, so that no corner shows.
"""

import argparse
import csv
import json
import random
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from sklearn import linear_model, metrics, multiclass, pipeline, preprocessing
from trust import command, photos


def mosaic(pool: list[Path], chance: random.Random) -> tuple[Image.Image, str]:
    chosen, sheet = chance.sample(pool, chance.randint(1, 4)), Image.new("RGB", (320, 320), "gray")
    for place, path in zip(chance.sample(range(4), 4), chosen, strict=False):
        sheet.paste(Image.open(path).resize((160, 160)), (place % 2 * 160, place // 2 * 160))
    return sheet, ";".join(sorted({path.parent.name for path in chosen}))


def turned(pool: list[Path], chance: random.Random) -> tuple[Image.Image, str]:
    angle, image = chance.uniform(-45, 45), Image.open(pool.pop(chance.randrange(len(pool))))
    square = ImageOps.fit(image.convert("RGB"), (320, 320)).rotate(angle, Image.Resampling.BICUBIC)
    return ImageOps.crop(square, 48), f"{angle:.2f}"


def write(make, data: Path, folder: Path, counts: dict[str, int]) -> None:
    chance = random.Random(0)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    with open(folder / "labels.csv", "w") as file:
        (writer := csv.writer(file)).writerow(["path", "split", "label"])
        for split, count in counts.items():
            pool = photos(data / split)
            for number in range(count):
                image, label = make(pool, chance)
                image.save(folder / (name := f"images/{split}{number}.jpg"), quality=92)
                writer.writerow([name, split, label])


def with_scikit_learn(run: Path) -> str:
    """Each penalty, on raw and on standardised features. Validation chooses among them."""
    import classifier
    from classifier.runtime.startup import import_tensorflow

    import_tensorflow()
    from classifier.data.splits import load_splits
    from classifier.workflows.backbone import features_of

    keys = ["train_dataset={cross_validation_folds: null, fold: null}", "model.head=linear"]
    config = classifier.load_config(run / "params.yaml", keys)
    splits = load_splits(config.datasets)
    x = np.split(features_of(config, splits), np.cumsum(list(map(len, splits.values()))))
    y, is_tags = [each.labels for each in splits.values()], config.task == "multilabel"
    found = []
    for scales in (False, True):
        for penalty in 10.0 ** np.arange(-1, 5):
            logistic = linear_model.LogisticRegression(C=1 / penalty, max_iter=500)
            last = (
                multiclass.OneVsRestClassifier(logistic) if is_tags else linear_model.Ridge(penalty)
            )
            model = pipeline.make_pipeline(preprocessing.StandardScaler(with_std=scales), last)
            model.fit(x[0], y[0])
            found.append(
                [
                    metrics.average_precision_score(y[at], model.decision_function(x[at]))
                    if is_tags
                    else -metrics.mean_absolute_error(y[at], model.predict(x[at]))
                    for at in (1, 2)
                ]
            )
    return "validation {:.4f}, test {:.4f}".format(*np.abs(max(found)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--minutes", type=float, default=3)
    parser.add_argument("--train", type=int, default=600)
    flags = parser.parse_args()
    for make in (mosaic, turned):
        data, run = flags.work / make.__name__, flags.work / f"{make.__name__}-run"
        write(make, flags.data, data, {"train": flags.train, "validation": 150, "test": 250})
        print(command("auto", data, "--model_dir", run, "--minutes", flags.minutes))
        print(json.loads((run / "summary.json").read_text())["test"])
        print(f"scikit-learn on the head's features: {with_scikit_learn(run)}", flush=True)


if __name__ == "__main__":
    main()
