"""Checks `compare`: its false alarms in simulation, and its figures on real models.

    python benchmarks/comparing.py simulate
    python benchmarks/comparing.py real DATA

`simulate` compares 200 pairs of equally good models, for each task and number of groups. Each model
has its own luck with each group. `real` needs the clothing photos. For each task, it trains two
models with `auto`, and checks `compare` against SciPy and scikit-learn, given `predict`'s answers.
The second model for classes has one more class.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image
from scipy import stats
from sklearn import metrics

from classifier.evaluation.paired import Answered, paired_test
from classifier.tasks.base import make_task
from classifier.tasks.records import Outputs

PAIRS, IMAGES = 200, 400
BACKBONE = "--set=model.pretrained=timm/mobilenetv3_small_100.lamb_in1k"
ADDED_CLASS = "longsleeve"
TAGS = {
    "top": ("t-shirt", "shirt", "longsleeve", "outwear"),
    "long": ("pants", "longsleeve", "dress", "outwear"),
}


def false_alarms(task_name: str, group_count: int | None) -> int:
    random, alarms = np.random.default_rng(0), 0
    statistics = {name: [1.0] * 3 for name in ("mean", "deviation", "median")}
    task = make_task(task_name, "abc", statistics=statistics)
    for _ in range(PAIRS):
        groups = None
        if group_count:
            groups = random.choice(group_count, IMAGES, p=random.dirichlet([2] * group_count))
        if task_name == "multiclass":
            labels = random.integers(3, size=IMAGES)
            ideal = 1.5 * np.eye(3)[labels]
        elif task_name == "multilabel":
            labels = (random.random((IMAGES, 3)) < 0.3).astype(np.int8)
            ideal = 2.0 * labels - 1
        else:
            labels = random.normal(size=(IMAGES, 3))
            ideal = labels - 1
        shared, models = 0.5 * random.normal(size=ideal.shape), []
        for _ in range(2):
            luck = 1 if groups is None else random.lognormal(0, 0.5, group_count)[groups, None]
            logits = ideal + shared + 0.7 * luck * random.normal(size=ideal.shape)
            models.append(Answered(task, Outputs(labels, logits)))
        alarms += paired_test(*models, groups).verdict != "undecided"
    return alarms


def simulate() -> None:
    for task in ("multiclass", "multilabel", "regression"):
        rates = {groups: false_alarms(task, groups) / PAIRS for groups in (None, 5, 40)}
        print(task, *(f"{groups or 'no'} groups: {rate:.1%};" for groups, rate in rates.items()))


def classifier(*arguments: object) -> str:
    command = [Path(sys.executable).with_name("classifier"), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def answers(model: str, table: str) -> pd.DataFrame:
    classifier("predict", model, table, "--destination=answers.parquet", "--restart")
    return pd.read_parquet("answers.parquet")


def table_of(folder: Path) -> pd.DataFrame:
    paths = sorted(folder.glob("*/*.jpg"))
    return pd.DataFrame({"path": list(map(str, paths)), "label": [x.parent.name for x in paths]})


def show(old: str, new: str, table: str, metric: str, expected: list[float]) -> None:
    """Prints `compare`'s two scores and p-value beside the expected ones."""
    result = json.loads(classifier("compare", old, new, table, "--output_format=json"))
    found = [result["old"][metric], result["new"][metric], result["p_value"]]
    print(f"{metric} and p: {np.round(found, 6)}; expected {np.round(expected, 6)}.")
    print("  {verdict}, from {interval_low:.4g} to {interval_high:.4g}.".format(**result))


def check_classes(data: Path) -> None:
    shutil.copytree(data / "train", "photos", ignore=shutil.ignore_patterns(ADDED_CLASS))
    classifier("auto", "photos", "--minutes=1", "--model_dir=run", BACKBONE)
    shutil.copytree(data / "train" / ADDED_CLASS, f"photos/{ADDED_CLASS}")
    out = classifier("auto", "photos", "--minutes=1", "--model_dir=run", BACKBONE)
    print(out[out.index("Compared with") :])
    test = table_of(data / "test")
    test.to_csv("test.csv", index=False)
    is_shared = test["label"] != ADDED_CLASS
    before, after = (
        (answers(model, "test.csv")["class_name"] == test["label"])[is_shared]
        for model in ("run/earlier/1", "run")
    )
    p_value = stats.binomtest((after & ~before).sum(), (after != before).sum()).pvalue
    show("run/earlier/1", "run", "test.csv", "accuracy", [before.mean(), after.mean(), p_value])


def check_columns(data: Path, task: str) -> None:
    """Compares models from a twelfth and from a sixth of the photos, for tags or for numbers."""

    def labelled(table: pd.DataFrame) -> pd.DataFrame:
        if task == "multilabel":
            columns = {tag: table["label"].isin(names).astype(int) for tag, names in TAGS.items()}
        else:
            columns = {
                "light": [np.asarray(Image.open(x).convert("L")).mean() for x in table["path"]]
            }
        return table[["path"]].assign(**columns)

    models, test = [f"{task}-12", f"{task}-6"], labelled(table_of(data / "test"))
    test.to_csv("test.csv", index=False)
    for model, step in zip(models, (12, 6), strict=True):
        labelled(table_of(data / "train")[::step]).to_csv(f"{model}.csv", index=False)
        flags = ["--minutes=0.5", f"--model_dir={model}", f"--set=task={task}", BACKBONE]
        classifier("auto", f"{model}.csv", *flags)
    labels = test.drop(columns="path").to_numpy()
    if task == "multilabel":
        metric, score = "mean_average_precision", metrics.average_precision_score
        columns = [f"probability_{tag}" for tag in TAGS]
    else:
        metric, score, columns = "mean_absolute_error", metrics.mean_absolute_error, ["value"]
    before, after = (answers(model, "test.csv")[columns].to_numpy() for model in models)

    def difference(rows: np.ndarray) -> float:
        return score(labels[rows], after[rows]) - score(labels[rows], before[rows])

    rows = np.arange(len(labels))
    draws = stats.bootstrap([rows], difference, n_resamples=2000, method="percentile", rng=0)
    p_value = 2 * stats.norm.sf(abs(difference(rows)) / draws.standard_error)
    show(*models, "test.csv", metric, [score(labels, before), score(labels, after), p_value])
    print("  SciPy's interval is from {:.4g} to {:.4g}.".format(*draws.confidence_interval))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("simulate", "real"))
    parser.add_argument("data", type=Path, nargs="?", default=Path())
    flags = parser.parse_args()
    if flags.part == "simulate":
        simulate()
        return
    data = flags.data.resolve()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        check_classes(data)
        check_columns(data, "multilabel")
        check_columns(data, "regression")


if __name__ == "__main__":
    main()
