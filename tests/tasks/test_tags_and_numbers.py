"""Checks the `multilabel` and `regression` tasks against scikit-learn and NumPy."""

import csv
import dataclasses
import io
import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import stats
from scipy.special import expit
from sklearn import linear_model, metrics

import classifier
import support
from browsing import assert_usable, browser, cells
from classifier import cli
from classifier.config.tasks import Decision
from classifier.errors import UserError
from classifier.evaluation.spread import bootstrap_interval
from classifier.inference.heads import linear
from classifier.tasks.base import make_task
from classifier.tasks.records import Outputs

TAGS = make_task("multilabel", "abcd")


def tagged(seed, count=60):
    """With ties, unknown cells, and a tag that no image has."""
    random = np.random.default_rng(seed)
    labels = random.choice([1, 0, -1], (count, 4), p=[0.4, 0.5, 0.1]).astype(np.int8)
    labels[:, 3] = np.minimum(labels[:, 3], 0)
    return Outputs(labels, (random.normal(size=(count, 4)) + labels).round(1).astype("f4"))


def tag_scores(labels, answers):
    known = [
        (y[y >= 0], p[y >= 0]) for y, p in zip(labels.T, answers.T, strict=True) if (y > 0).any()
    ]
    return {
        "loss": metrics.log_loss(labels[labels >= 0], answers[labels >= 0]),
        "mean_average_precision": np.mean([metrics.average_precision_score(*x) for x in known]),
        "roc_auc": np.mean([metrics.roc_auc_score(*x) for x in known]),
    }


def number_scores(labels, values):
    return {
        "mean_absolute_error": metrics.mean_absolute_error(labels, values),
        "r2": metrics.r2_score(labels, values),
        "root_mean_squared_error": metrics.root_mean_squared_error(labels, values),
    }


@given(st.integers(0, 1000))
def test_the_tags_scores_and_thresholds_are_scikit_learns(seed):
    outputs = tagged(seed)
    answers = expit(outputs.logits.astype(float))
    assert TAGS.scoring.metrics(outputs) == pytest.approx(
        tag_scores(outputs.labels, answers), abs=1e-9
    )
    task = dataclasses.replace(TAGS, rule=TAGS.calibration.fit_rule(outputs, Decision()))
    rows = task.scoring.breakdown(outputs)["classes"]
    for name, y, p in zip("abc", outputs.labels.T, answers.T, strict=False):
        y, p = y[y >= 0], p[y >= 0]
        precision, recall, _ = metrics.precision_recall_curve(y, p)
        best = np.max(2 * precision * recall / np.maximum(precision + recall, 1e-9))
        found = metrics.precision_recall_fscore_support(
            y, p >= rows[name]["threshold"], average="binary"
        )
        assert [rows[name][key] for key in ("precision", "recall", "f1")] == pytest.approx(
            found[:3]
        )
        assert found[2] == pytest.approx(best)
    assert rows["d"]["threshold"] == 0.5


def test_the_tags_loss_has_weights_smoothing_and_nothing_of_an_unknown_cell():
    labels, logits = tagged(0, 6)
    task = dataclasses.replace(TAGS, label_smoothing=0.2, class_weights=(3, 1, 1, 1.0))
    y, p = 0.8 * labels + 0.1, expit(logits)
    expected = -([3, 1, 1, 1] * y * np.log(p) + (1 - y) * np.log(1 - p)) * (labels >= 0)
    found = task.objective.loss(logits, task.objective.targets(tf.constant(labels, tf.float32)))
    np.testing.assert_allclose(found, expected.mean(1), rtol=1e-5)
    assert TAGS.objective.balanced_weights(np.array([[1], [0], [0], [-1]])) == (2,)


def test_heads_are_scikit_learns():
    labels, logits = tagged(1, 200)
    x = np.hstack([logits, np.random.default_rng(0).normal(size=(200, 5))]).astype("f4")
    head = linear.Sigmoids(x, labels, np.array([2.0, 1, 1, 1]), 1e-6).fit(0.1)
    known = labels[:, 0] >= 0
    model = linear_model.LogisticRegression(C=0.1, class_weight={1: 2, 0: 1}, tol=1e-8)
    model.fit(x[known], labels[known, 0])
    np.testing.assert_allclose(head.logits(x)[:, 0], model.decision_function(x), atol=0.01)
    head = linear.Ridge(x[:, 1:], logits[:, :2], np.ones(2), 0).fit(0.1)
    expected = linear_model.Ridge(10).fit(x[:, 1:], logits[:, :2]).predict(x[:, 1:])
    np.testing.assert_allclose(head.logits(x[:, 1:]), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "size"), [(900, 1), (900, 9), (300_000, 1)])
def test_the_bootstrap_gives_the_interval_of_a_mean_and_draws_whole_groups(count, size):
    errors = np.random.default_rng(0).uniform(0, 1, count // size)
    task = make_task("regression", "a", statistics={"mean": [0], "deviation": [1]})
    outputs = Outputs(errors.repeat(size)[:, None], np.zeros((count, 1), "f4"))
    low, high = bootstrap_interval(task, outputs, np.arange(count) // size if size > 1 else None)
    assert low < errors.mean() < high and high - low == pytest.approx(
        3.92 * stats.sem(errors), 0.15
    )


def test_a_mirror_that_changes_a_number_or_a_tag_is_noticed():
    truth = np.linspace(-1, 1, 50)[:, None]
    task = make_task("regression", "a", statistics={"mean": [0], "deviation": [1]})
    same, flipped, blind = (Outputs(truth, truth * x) for x in (0.9, -0.9, 0))
    assert task.scoring.survives(same, same) and not task.scoring.survives(same, flipped)
    assert not task.scoring.survives(blind, blind)
    before = Outputs(labels := tagged(0).labels, 4.0 * labels - 2)
    assert TAGS.scoring.survives(before, before)
    assert not TAGS.scoring.survives(before, Outputs(before.labels, before.logits * [-1, 1, 1, 1]))


@pytest.mark.parametrize(
    ("task", "key"),
    [
        ("regression", "model.loss.label_smoothing=0.1"),
        ("regression", "model.loss.class_weights=balanced"),
        ("regression", "train_dataset.sampling=balanced"),
        ("regression", "decision.precision=0.9"),
        ("multiclass", "train_dataset.label_separator=+"),
        ("multilabel", "train.metrics=top_5"),
        ("multilabel", "evaluation.monitor=accuracy"),
    ],
)
def test_a_key_that_means_nothing_for_the_task_is_refused_by_name(task, key):
    with pytest.raises(UserError, match=key.partition("=")[0]):
        support.config(f"task={task}", key)


def test_one_target_or_tag_is_enough():
    assert support.config(
        "task=regression", "train_dataset.num_classes=1"
    ).train_dataset.num_classes
    with pytest.raises(UserError, match="one class is no choice"):
        support.config("train_dataset.num_classes=1")


def write_colours(header, csv_cells):
    """Flat colours, labelled by a function of them. 48 train, and 37 validate."""
    colours = np.random.default_rng(0).integers(0, 256, (85, 3))
    Path("photos").mkdir(exist_ok=True)
    with open("photos/labels.csv", "w") as file:
        (writer := csv.writer(file)).writerow(["path", "split", "seller", *header])
        for index, colour in enumerate(colours):
            Image.new("RGB", (8, 8), tuple(colour)).save(f"photos/{index:02}.png")
            split = "val" if index < 37 else "train"
            writer.writerow([f"{index:02}.png", split, "xyz"[index % 3], *csv_cells(index, colour)])
    keys = (*support.PHOTOS, f"train_dataset.label_column={json.dumps(header)}")
    return colours[:37], keys, [f"photos/{index:02}.png" for index in range(37)]


MIXED = (
    "train_dataset.augmenter={name: basic, crop: 1, rotate: 0, shift: 0, mixup: 0.2, cutmix: 0.2}",
    "model.optimizer=adam",
    "model.learning_rate={name: cosine, initial_lr: 0.004}",
    "train={epochs: 20, callbacks: {enable_report: true}}",
)


@pytest.mark.thorough
@pytest.mark.slow
def test_tags_go_all_the_way_on_two_replicas(capsys):
    names = ["<b>red", "green", "=blue"]

    def marks(index, colour):
        return ["" if (index + at) % 11 == 0 else int(x > 128) for at, x in enumerate(colour)]

    colours, keys, files = write_colours(names, marks)
    labels = np.array([[-1 if x == "" else x for x in marks(*each)] for each in enumerate(colours)])
    job = (*keys, *MIXED, "task=multilabel", "runtime.num_cpu_devices=2", "train.metrics=roc_auc")
    job += ("model.loss.class_weights=balanced", "train_dataset.sampling=balanced")
    support.train_until(8, *job)
    best = support.train(*job, exports=True)["best"]
    results = classifier.Predictor("run/export").predict(files)
    answers = np.array([list(each["probabilities"].values()) for each in results])
    expected, scores = tag_scores(labels, answers), classifier.evaluate("run")
    for found in (best, scores):
        assert {key: found[key] for key in expected} == pytest.approx(expected, abs=1e-6)
    assert best["mean_average_precision"] > 0.9 and best["examples"] == 37
    thresholds = [scores["classes"][name]["threshold"] for name in names]
    said = [
        [n for n, is_on in zip(names, row, strict=True) if is_on] for row in answers >= thresholds
    ]
    assert [each["class_names"] for each in results] == said and 0.5 not in thresholds
    listed = list(csv.DictReader(io.StringIO(Path("run/answers.csv").read_text())))
    assert [row["class_names"].lstrip("'") for row in listed] == list(map(";".join, said))
    with browser("run/report.html") as tab:
        assert (
            tab.inner_text("#mean_average_precision") == f"{expected['mean_average_precision']:.2%}"
        )
        assert [row[0] for row in cells(tab, "classes")] == names
        assert tab.locator("#classes polyline").count() == 3
        assert_usable(tab)
    assert cli.execute(cli.parse(["predict", "run", files[0], "--top_k=2"])) == 2
    assert "top_k: has no meaning" in capsys.readouterr().err


@pytest.mark.thorough
@pytest.mark.slow
def test_numbers_of_any_size_train_alike_and_are_answered_in_their_units(capsys):
    def job(scale):
        colours, keys, files = write_colours(["red", "blue"], lambda _, c: scale * c[::2] / 128)
        more = ("task=regression", "runtime={precision: bfloat16, num_cpu_devices: 2}")
        metric = "train.metrics=root_mean_squared_error"
        return (
            scale * colours[:, ::2] / 128,
            (*keys, *MIXED, *more, metric, f"model_dir={scale}"),
            files,
        )

    large = support.train(*job(2**20)[1], support.UNSAVED)["best"]
    labels, keys, files = job(2**-20)
    support.train_until(8, *keys)
    best, run = support.train(*keys, exports=True)["best"], str(2**-20)
    assert best["r2"] == pytest.approx(large["r2"], abs=1e-6) and best["r2"] > 0.8
    assert best["mean_absolute_error"] == min(
        x["mean_absolute_error"] for x in support.lines(run, "validation")
    )
    values = np.array([x["value"] for x in classifier.Predictor(f"{run}/export").predict(files)])
    expected = number_scores(labels, values)
    for found in (best, classifier.evaluate(run)):
        assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-6, abs=0)
    capsys.readouterr()
    assert cli.execute(cli.parse(["predict", run, *files, "--output_format=csv"])) == 0
    printed = [
        float(row["value_blue"]) for row in csv.DictReader(io.StringIO(capsys.readouterr().out))
    ]
    np.testing.assert_allclose(printed, values[:, 1], rtol=1e-5)
    with browser(f"{run}/report.html") as tab:
        assert tab.inner_text("#r2") == f"{expected['r2']:.3f}"
        assert tab.locator(".ranges").count() == 2 and tab.locator("#mistakes img").count() == 24
        sellers = {row[0]: row[2] for row in cells(tab, "columns")}
        assert sellers["x"] == f"{metrics.mean_absolute_error(labels[::3], values[::3]):.4g}"
        assert_usable(tab)
