"""Every figure of `evaluate`, the summary, the report and the card describes `predict`'s answers.

Each seed draws decisions for one trained model of each task. The expected figures come from the
export's answers and scikit-learn alone.
"""

import csv
import json
import re
from pathlib import Path

import bs4
import numpy as np
import pytest
from PIL import Image
from scipy import stats
from sklearn import metrics
from sklearn.calibration import calibration_curve

import classifier
import support
from classifier.config.tasks import TASKS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
NAMES = ["blue", "cyan", "green", "grey", "pink", "red"]
COUNTS = {"train": 96, "val": 150, "test": 90}
COLUMNS = {"multiclass": "kind", "multilabel": "[blue, green, red]", "regression": "[x, y]"}


def write_data():
    """Flat colours, with noisy labels. Returns each split's files and table rows."""
    random, rows = np.random.default_rng(0), []
    centres = random.uniform(60, 200, (len(NAMES), 3))
    for split, count in COUNTS.items():
        for index in range(count):
            colour = np.clip(random.normal(centres[index % len(NAMES)], 22), 0, 255)
            path = f"{split}{index}.png"
            Image.new("RGB", (8, 8), tuple(map(int, colour))).save(path)
            red, green, blue = noisy = colour + random.normal(0, 15, 3)
            marks = dict(zip(("red", "green", "blue"), (noisy > 130).astype(int), strict=True))
            rows.append(
                {"path": path, "split": split, "kind": NAMES[index % len(NAMES)], **marks}
                | {"x": red + green, "y": blue / 100, "site": "ab"[index % 5 > 1]}
            )
    for name, some in (("all", rows), ("test", [x for x in rows if x["split"] == "test"])):
        with open(f"{name}.csv", "w") as file:
            (writer := csv.DictWriter(file, rows[0])).writeheader()
            writer.writerows(some)
    return {split: [row for row in rows if row["split"] == split] for split in COUNTS}


def draw_decision(task, seed):
    random = np.random.default_rng(seed)
    decision = {"unfamiliar": random.choice([0.05, 0.2]).item()} if seed % 2 == 0 else {}
    if task != "regression":
        targets = [["red"], ["green", "blue"], ["red|pink", "blue"]][seed % 3]
        targets = [name.partition("|")[0] if task == "multilabel" else name for name in targets]
        decision["recall"] = {name: round(random.uniform(0.7, 0.8), 2) for name in targets}
        decision["calibrate"] = seed != 1
        decision["precision"] = round(random.uniform(0.6, 0.7), 2) if seed else None
    return decision


def recall_outcome(truth, said):
    (negatives, false_positives), _ = metrics.confusion_matrix(truth, said)
    return {
        "value": metrics.recall_score(truth, said),
        "false_positives": false_positives,
        "false_positive_rate": false_positives / (negatives + false_positives),
    }


def of_classes(rows, results, decision, accepted):
    truth, said = np.array([x["kind"] for x in rows]), np.array([x["class_name"] for x in results])
    ranked = [{x["class_name"]: x["probability"] for x in each["top_k"]} for each in results]
    by_class = metrics.precision_recall_fscore_support(
        truth, said, labels=NAMES, zero_division=np.nan
    )
    targets = {
        f"recall/{key}": recall_outcome(*(np.isin(x, key.split("|")) for x in (truth, said)))
        for key in decision["recall"]
    }
    right, confidence = truth == said, [x["probability"] for x in results]
    if decision["precision"]:
        targets["precision"] = {"value": right[accepted].mean()}
    interval = stats.binomtest(right.sum(), len(right)).proportion_ci(method="wilson")
    bins = zip(*calibration_curve(right, confidence, n_bins=10), strict=True)
    return {
        "accuracy": metrics.accuracy_score(truth, said),
        "accuracy_interval": list(interval),
        "top_5": np.mean([name in list(x)[:5] for name, x in zip(truth, ranked, strict=True)]),
        "balanced_accuracy": metrics.balanced_accuracy_score(truth, said),
        "macro_f1": metrics.f1_score(truth, said, average="macro"),
        "baseline_accuracy": metrics.accuracy_score(truth, [NAMES[0]] * len(truth)),
        "loss": metrics.log_loss(truth, [[x[name] for name in NAMES] for x in ranked]),
        "classes": {
            name: dict(zip(("precision", "recall", "f1", "examples"), row, strict=True))
            for name, *row in zip(NAMES, *by_class, strict=True)
        },
        "decision": {"accuracy": right[accepted].mean(), "targets": targets},
        "confusions": [
            [*at, n] for at, n in np.ndenumerate(metrics.confusion_matrix(truth, said)) if n
        ],
        "calibration": [{"accuracy": a, "confidence": c} for a, c in bins],
    }, ~right


def of_tags(rows, results, decision, accepted):
    names = list(results[0]["probabilities"])
    truth = np.array([[row[name] for name in names] for row in rows])
    said = np.array([[name in x["class_names"] for name in names] for x in results])
    answers = np.array([list(x["probabilities"].values()) for x in results])
    columns = [
        *metrics.precision_recall_fscore_support(truth, said, zero_division=np.nan),
        metrics.average_precision_score(truth, answers, average=None),
    ]
    keys, targets = ("precision", "recall", "f1", "examples", "average_precision"), {}
    for name, marks, is_said in zip(names, truth.T, said.T, strict=True):
        if name in decision["recall"]:
            targets[f"recall/{name}"] = recall_outcome(marks, is_said)
        elif decision["precision"]:
            pair = (marks[accepted], is_said[accepted])
            targets[f"precision/{name}"] = {"value": metrics.precision_score(*pair)}
    of_accepted = metrics.average_precision_score(truth[accepted], answers[accepted])
    return {
        "mean_average_precision": metrics.average_precision_score(truth, answers),
        "baseline_mean_average_precision": truth.mean(),
        "roc_auc": metrics.roc_auc_score(truth, answers),
        "loss": metrics.log_loss(truth.ravel(), answers.ravel()),
        "macro_f1": metrics.f1_score(truth, said, average="macro"),
        "micro_f1": metrics.f1_score(truth, said, average="micro"),
        "classes": {
            name: dict(zip(keys, row, strict=True))
            for name, *row in zip(names, *columns, strict=True)
        },
        "decision": {"mean_average_precision": of_accepted, "targets": targets},
    }, (truth != said).any(1)


def of_numbers(rows, results, decision, accepted):
    def scores(truth, values):
        return {
            "mean_absolute_error": metrics.mean_absolute_error(truth, values),
            "r2": metrics.r2_score(truth, values),
            "root_mean_squared_error": metrics.root_mean_squared_error(truth, values),
        }

    truth, values = np.array([[x["x"], x["y"]] for x in rows]), [x["value"] for x in results]
    values = np.array(values)
    error = metrics.mean_absolute_error(truth[accepted], values[accepted])
    return scores(truth, values) | {
        "targets": {name: scores(truth[:, at], values[:, at]) for at, name in enumerate("xy")},
        "decision": {"mean_absolute_error": error},
    }, np.ones(len(rows), bool)


def expected_figures(task, rows, decision):
    """Returns the figures, the main one first, and the files that are answered wrongly."""
    top_k = len(NAMES) if task == "multiclass" else 1
    results = classifier.Predictor("run/export").predict([row["path"] for row in rows], top_k)
    verdicts = np.array([each["decision"] for each in results])
    work = {"multiclass": of_classes, "multilabel": of_tags, "regression": of_numbers}[task]
    figures, is_wrong = work(rows, results, decision, verdicts == "accepted")
    shares = {"answered": "accepted", "unsure": "unsure", "unfamiliar": "unfamiliar"}
    figures["decision"] |= {key: np.mean(verdicts == name) for key, name in shares.items()}
    wrong = {row["path"] for row, is_it in zip(rows, is_wrong, strict=True) if is_it}
    return figures | {"examples": len(rows)}, wrong


def assert_agree(found, expected, place=""):
    if isinstance(expected, dict):
        for key in expected:
            assert_agree(found[key], expected[key], f"{place}/{key}")
    elif isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_agree(*pair, place)
    else:
        assert found == (None if np.isnan(expected) else pytest.approx(expected, rel=1e-4)), place


def assert_says(text, figures, is_validation):
    """The words that the report and the card share."""
    outcome = figures["decision"]
    assert f"The model answers {outcome['answered']:.1%} of the images" in text
    for verdict in ("unsure", "unfamiliar"):
        assert (f"; {outcome[verdict]:.1%} are {verdict}" in text) == (outcome[verdict] > 0)
    for name, target in outcome.get("targets", {}).items():
        said = re.search(rf"for {re.escape(name)} (held|did not hold|was fitted)\D*([\d.]+%)", text)
        assert (said[1] == "was fitted", said[2]) == (is_validation, f"{target['value']:.2%}")
        if name.startswith("recall"):
            assert f"false-positive rate of {target['false_positive_rate']:.2%}" in text


@pytest.mark.thorough(usual_cases=["multiclass", "regression"])
@pytest.mark.parametrize("task", COLUMNS)
def test_every_figure_follows_from_the_answers_of_predict(task):
    rows = write_data()
    keys = (
        *support.PHOTOS,
        f"train_dataset={{builder: csv, data_dir: all.csv, label_column: {COLUMNS[task]}}}",
        f"task={task}",
        "model={optimizer: adam, learning_rate: {initial_lr: 0.003}}",
        "train={epochs: 5, callbacks: {enable_report: true}, time_history: {log_steps: 30}}",
        f"train.metrics={json.dumps(TASKS[task].metrics)}",
    )
    for seed in [0] if task == "regression" else range(3):
        decision = draw_decision(task, seed)
        support.train(*keys, f"decision={json.dumps(decision)}", exports=True)
        (validation, _), (test, wrong) = (
            expected_figures(task, rows[split], decision) for split in ("val", "test")
        )
        main, summary = next(iter(test)), support.summary()
        show = "{:.4g}".format if task == "regression" else "{:.2%}".format
        drawn = ("confusions", "calibration")
        for figures, data_dir, entry in ((validation, None, "best"), (test, "test.csv", "test")):
            scores = classifier.evaluate("run", data_dir=data_dir)
            assert_agree(scores, {key: x for key, x in figures.items() if key not in drawn})
            logged = ("examples", "decision", "loss", *TASKS[task].metrics)
            assert_agree(summary[entry], {key: figures[key] for key in logged if key in figures})
            assert summary[entry]["warnings"] == scores["warnings"]

        assert_agree(json.loads(Path("run/predictions.json").read_text()), test)
        report = bs4.BeautifulSoup(Path("run/report.html").read_text(), "html.parser")
        assert report.find(id=main).text == show(test[main])
        assert_says(report.text, test, is_validation=False)
        mistakes = {note.text for note in report.select("#mistakes .note")}
        assert mistakes <= wrong and len(mistakes) == min(len(wrong), 24)
        for site, count, score in (
            row.find_all(True) for row in report.select("#columns tbody tr")
        ):
            if site.text in "ab":
                some = [row for row in rows["test"] if row["site"] == site.text]
                assert int(count.text) == len(some)
                assert score.text == show(expected_figures(task, some, decision)[0][main])

        card = Path("run/export/model_card.md").read_text()
        for title, figures in (("Validation", validation), ("Test", test)):
            line = re.search(rf"- {title} {main}.*", card)[0]
            assert f": {show(figures[main])} ({figures['examples']} examples" in line
            assert_says(line, figures, is_validation=title == "Validation")
        assert "90 test examples are too few" in card and "90 test examples" in report.text
        assert task == "regression" or "probability reaches" in card


def test_leaks_and_corrected_labels_are_stated_beside_the_test_score():
    support.write_photos("photos/train"), support.write_photos("photos/test", count=4, seed=1)
    Path("photos/test/red/copy.png").write_bytes(Path("photos/train/red/3.png").read_bytes())
    kept = support.load(data_dir="photos")["train"].names
    assert "red/3.png" in kept
    Path("fix.csv").write_text("path,action,label\ntest/red/1.png,relabel,blue\n")
    keys = ("train_dataset.corrections=fix.csv", "train.callbacks.enable_report=true")
    test = support.train(*support.PHOTOS, *keys, exports=True)["test"]
    results = classifier.Predictor("run").predict("photos/test/*/[0-3].*")
    truth = [
        "blue" if x["path"].endswith("red/1.png") else Path(x["path"]).parent.name for x in results
    ]
    accuracy = metrics.accuracy_score(truth, [x["class_name"] for x in results])
    assert (test["examples"], test["trained_on"], test["corrected_labels"]) == (13, 1, 1)
    assert_agree(test["without_leaks"], {"examples": 12, "accuracy": accuracy})
    for page in ("run/report.html", "run/export/model_card.md", "run/summary.json"):
        text = Path(page).read_text()
        assert (
            f"On the other 12, the accuracy is {accuracy:.2%}" in text
            and "changed the labels of 1" in text
        )
