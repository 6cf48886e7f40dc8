"""Tests `compare` on real runs, against what each model predicts for the same files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import stats
from sklearn import metrics
from sklearn.datasets import load_sample_image

import browsing
import classifier
import support
from classifier import cli
from classifier.data.examples import Examples
from classifier.evaluation.comparison import Comparison, Side
from classifier.evaluation.cost import Cost
from classifier.inference.model import AnsweredSplit
from classifier.reports import comparison_text
from classifier.tasks.base import make_task
from classifier.tasks.records import Outputs, Rule


def compare(capsys, *arguments):
    status = cli.execute(cli.parse(["compare", *map(str, arguments)]))
    return status, *capsys.readouterr()


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two runs. The new one has a third class, which looks just like `blue`."""
    folder = tmp_path_factory.mktemp("compared")
    for seed, (split, count) in enumerate([("train", 16), ("val", 30)]):
        support.write_photos(folder / "old" / split, ["blue", "red"], count, seed)
    scene = Image.fromarray(load_sample_image("china.jpg")[100:300, 100:300])
    scene.save(folder / "old/train/red/scene.png")
    shutil.copytree(folder / "old", folder / "new")
    support.write_photos(folder / "new/train", ["<i>navy"], 48, seed=2)
    support.write_photos(folder / "new/val", ["<i>navy"], 10, seed=3)
    for name in ("old", "new"):
        keys = (f"train_dataset={{data_dir: {folder / name}, image_size: 8}}", "train.epochs=3")
        support.train(
            *support.PHOTOS, *keys, f"model_dir={folder}/{name}-run", exports=name == "old"
        )
    return folder


def answers(run, folder):
    frame = pd.DataFrame(classifier.Predictor(run).predict(folder))
    return frame["class_name"], np.array([Path(path).parent.name for path in frame["path"]])


def test_an_added_class_cannot_hide_that_the_old_classes_got_worse(runs, capsys):
    old, new = runs / "old-run", runs / "new-run"
    (before, labels), (after, _) = (answers(run, runs / "old/val") for run in (old, new))
    fixed = int(((after == labels) & (before != labels)).sum())
    broken = int(((after != labels) & (before == labels)).sum())
    result = json.loads(compare(capsys, old, new, "--output_format=json")[1])
    assert [result[key] for key in ("verdict", "examples", "fixed", "broken")] == [
        "worse",
        60,
        fixed,
        broken,
    ]
    assert result["p_value"] == pytest.approx(stats.binomtest(fixed, fixed + broken).pvalue)
    for side, predicted in (("old", before), ("new", after)):
        assert result[side]["accuracy"] == pytest.approx(metrics.accuracy_score(labels, predicted))
    added = (answers(new, runs / "new/val/<i>navy")[0] == "<i>navy").mean()
    assert result["new"]["classes"]["<i>navy"] == pytest.approx(added)
    assert pd.DataFrame(result).loc["accuracy", "new"] == result["new"]["accuracy"]
    status, out, _ = compare(capsys, new, old, runs / "new/val")
    assert status == 0 and out.startswith("The new model is better: its accuracy is")
    assert f"Only the old model has <i>navy (recall {added:.2%} on 10 images)" in out


@pytest.mark.slow
def test_the_page_shows_the_changed_images(runs):
    result = classifier.compare(runs / "old-run", runs / "new-run", destination="out")
    with browsing.browser("out/compare.html") as tab:
        assert "is worse" in tab.inner_text("#verdict")
        assert tab.locator("#broken img").count() == result["broken"]
        assert "<i>navy" in tab.inner_text("#broken") and not tab.locator("i").count()
        assert browsing.cells(tab, "classes")[0][0] == "blue"
        browsing.assert_usable(tab)


def test_training_images_and_their_copies_are_never_scored(runs, capsys):
    support.write_photos("data", ["blue", "red"], 5, seed=9)
    shutil.copy(runs / "old/train/blue/1.png", "data/blue/renamed.png")
    shutil.copy(runs / "new/train/<i>navy/1.png", "data/blue/relabelled.png")
    Image.open(runs / "old/train/red/scene.png").save("data/red/resaved.jpg", quality=95)
    result = classifier.compare(runs / "old-run", runs / "new-run", "data")
    assert (result["examples"], result["left_out"]) == (10, 3)
    scores = classifier.evaluate(runs / "old-run", data_dir="data")
    assert (scores["trained_on"], scores["without_leaks"]["examples"]) == (1, 11)
    shutil.copytree(runs / "old-run/export", "shipped")
    _, out, _ = compare(capsys, "shipped", runs / "new-run", "data")
    assert "Left out: 3 images" in out and "shipped is not in its run, so it is not known" in out
    status, _, err = compare(capsys, "shipped", "shipped")
    assert status == 2 and "Name labelled images" in err
    assert "fairly scored" in compare(capsys, "shipped", runs / "old-run", runs / "old/train")[2]


def test_without_labels_it_lists_the_disagreements(runs, capsys):
    support.write_pile("pile", 12)
    old, new = runs / "old-run", runs / "new-run"
    status, out, _ = compare(capsys, old, new, "pile")
    before, after = (pd.DataFrame(classifier.Predictor(x).predict("pile")) for x in (old, new))
    differs = before["class_name"] != after["class_name"]
    table = pd.read_csv("comparison/disagreements.csv")
    assert status == 0 and f"disagree on {differs.sum()} of 12" in out and differs.any()
    found = {
        Path(path).name: name for path, name in zip(table["path"], table["new_class"], strict=True)
    }
    assert found == {Path(x.path).name: x.class_name for x in after[differs].itertuples()}
    Path("comparison/disagreements.csv").write_text("mine")
    assert "left alone" in compare(capsys, old, new, "pile")[2]


def test_a_models_answers_and_folders_of_years_are_not_labels(runs, capsys):
    support.write_pile("pile/2023", 3)
    support.write_pile("pile/2024", 3, seed=1)
    Path("pile/cut.png").write_text("cut")
    old, new = (classifier.Predictor(runs / name) for name in ("old-run", "new-run"))
    cli.execute(cli.parse(["predict", old.path, "pile", "--destination=pile/2023/r.csv"]))
    cli.execute(cli.parse(["predict", old.path, "pile", "--destination=r.csv"]))
    Path("pile/cut.png").unlink()
    for data, count in (("r.csv", 6), ("pile", 6), ("pile/2023", 3)):
        result = classifier.compare(old, new, data)
        assert (result["examples"], result["p_value"]) == (count, None)
    with pytest.raises(ValueError, match="has a model's answers, and not labels"):
        old.evaluate("r.csv")
    assert cli.execute(cli.parse(["check", "--data_dir=r.csv"])) == 2
    assert "and not labels" in capsys.readouterr().err


def test_groups_are_resampled_whole(runs):
    paths = sorted((runs / "old/val").glob("*/*"))
    labels = [path.parent.name for path in paths]
    frame = pd.DataFrame({"path": map(str, paths), "label": labels, "shop": labels})
    arguments = (runs / "old-run", runs / "new-run", frame)
    assert classifier.compare(*arguments)["verdict"] == "worse"
    grouped = classifier.compare(*arguments, overrides=["train_dataset.group_column=shop"])
    assert grouped["verdict"] == "undecided"  # Only one of two shops got worse.


def side(task, logits):
    answered = AnsweredSplit("", None, Outputs(None, logits), task.decide(task.activate(logits)))
    return Side("model", task, answered, Cost(1, 1), True)


def examples_of(names, labels):
    blank = Examples.from_pixels("", np.zeros((len(labels), 1, 1, 1), "u1"), np.zeros(len(labels)))
    return Examples(**vars(blank) | {"class_names": tuple(names), "labels": labels})


def test_reordered_added_and_removed_tags_are_matched_by_name():
    random = np.random.default_rng(0)
    labels = (random.random((80, 4)) < 0.5).astype(np.int8)  # the tags a, b, c and d
    old, new = (gain * labels + random.normal(size=(80, 4)).astype("f4") for gain in (3, 1))
    old_task = make_task("multilabel", list("dba"), rule=Rule(thresholds=[0.1, 0.5, 0.9]))
    sides = (
        side(old_task, old[:, [3, 1, 0]]),
        side(make_task("multilabel", list("abc")), new[:, :3]),
    )
    result = Comparison(*sides, examples_of("abcd", labels), True, 0, []).record()
    for name, logits in (("old", old), ("new", new)):
        expected = metrics.average_precision_score(labels[:, :2], logits[:, :2])
        assert result[name]["mean_average_precision"] == pytest.approx(expected)
    assert result["old"]["classes"]["d"] == pytest.approx(
        metrics.average_precision_score(labels[:, 3], old[:, 3])
    )
    was_right = ((old[:, :2] >= [np.log(9), 0]) == labels[:, :2]).all(1)
    is_right = ((new[:, :2] >= 0) == labels[:, :2]).all(1)
    assert (result["verdict"], result["broken"]) == ("worse", (was_right & ~is_right).sum())


def test_reordered_targets_are_compared_in_their_own_units():
    random = np.random.default_rng(0)
    labels = random.normal([0, 100], [1, 10], (50, 2))
    old, new = (labels + noise * random.normal(size=(50, 2)) for noise in (3, 1))

    def model(names, values, mean, deviation):
        statistics = {"mean": mean, "deviation": deviation, "median": mean}
        task = make_task("regression", names, statistics=statistics)
        return side(task, ((values - mean) / deviation).astype("f4"))

    sides = (
        model(["y", "x"], old[:, ::-1], [90, 1], [9, 2]),
        model(["x", "y"], new, [0, 100], [1, 10]),
    )
    comparison = Comparison(*sides, examples_of("xy", labels), True, 0, [])
    result = comparison.record()
    for name, values in (("old", old), ("new", new)):
        expected = metrics.mean_absolute_error(labels, values)
        assert result[name]["mean_absolute_error"] == pytest.approx(expected, rel=1e-4)
    assert result["verdict"] == "better" and not comparison.worse_classes
    assert "Its error is smaller on" in "".join(comparison_text.lines(comparison))
