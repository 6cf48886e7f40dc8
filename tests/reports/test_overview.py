"""Tests the sentences that open a report, on made-up answers whose scores are known."""

import dataclasses
import json
import tarfile
from pathlib import Path

import bs4
import numpy as np
import pytest

import support
from classifier.data.examples import Examples
from classifier.data.sources.labels.classes import with_labels
from classifier.evaluation.details import make_details
from classifier.evaluation.shipped import SeenImages
from classifier.inference.decisions import Decisions
from classifier.inference.model import AnsweredSplit
from classifier.planning.plan import make_plan
from classifier.reports import page
from classifier.reports.history import History
from classifier.runs.directory import RunDirectory
from classifier.tasks.records import Outputs

NAMES = ("<b>ant", "bee", "cat")
CLASSES = np.arange(120) % 3
FINISHED = {"status": "finished", "epoch": 1, "step": 1}


def plan_for(task, labels):
    pixels = np.random.default_rng(0).integers(0, 256, (len(labels), 8, 8, 3), np.uint8)
    examples = Examples.from_pixels("x", pixels, np.zeros(len(labels), int))
    examples = with_labels(examples, (NAMES[: labels.shape[1] if labels.ndim > 1 else 3], labels))
    config = support.config(f"task={task}", *support.PHOTOS, "train_dataset.batch_size=4")
    return make_plan(config, {"train": examples}, 1, None), examples


def overview(history, details):
    """Returns the text of each part of the overview, and checks that every term is explained."""
    report = bs4.BeautifulSoup(page.report(history, details), "html.parser")
    assert all(report.select_one(link["href"]) for link in report.select("a"))
    return {part["id"]: " ".join(part.text.split()) for part in report.select("#overview dd")}


def overview_for(task, labels, answers, scored=slice(None), summary=FINISHED):
    plan, examples = plan_for(task, labels)
    examples = examples.subset(np.arange(len(labels))[scored])
    logits = plan.task.logits_of(answers) if task == "regression" else 8.0 * answers - 4
    decisions, outputs = Decisions(plan.task), Outputs(labels, logits).subset(scored)
    answered = AnsweredSplit("test", examples, outputs, decisions.of_split(outputs.logits, None))
    details = make_details(plan.spec, decisions, answered, SeenImages(), 1)
    return overview(History("my run", plan.spec, [], summary, None), details)


def classes_overview(predicted, **options):
    return overview_for("multiclass", CLASSES.astype("i4"), np.eye(3)[predicted], **options)


def test_a_good_model_is_described_with_its_worst_class():
    predicted = CLASSES.copy()
    predicted[[0, 3, 6, 9, 1, 4]] = 2, 2, 2, 1, 0, 0
    said = classes_overview(predicted)
    assert said["quality"] == (
        "The model gives the right class for 95.00% of 120 test images. That is better than always "
        "predicting the commonest class (33.33%)."
    )
    assert said["weakest"] == (
        "Its worst class is <b>ant: it recognises 36 of 40 such images. The commonest wrong answer "
        "for that class is cat."
    )
    assert "training images of <b>ant" in said["next"] and "serve 'my run'" in said["next"]


def test_a_perfect_useless_or_barely_tested_model_is_called_so():
    perfect = classes_overview(CLASSES)
    assert "no mistake" in perfect["weakest"] and "copies" in perfect["next"]
    useless = classes_overview(np.zeros(120, int))
    assert "no better than" in useless["quality"] and "Do not rely" in useless["next"]
    assert "0 of 40" in useless["weakest"] and "just as badly on cat." in useless["weakest"]
    few = classes_overview(CLASSES, scored=slice(2))
    assert "not clearly better" in few["quality"] and "rough" in few["quality"]
    assert "No test image is labelled cat" in few["weakest"] and "at least 100" in few["next"]
    assert "says little" in classes_overview(CLASSES, scored=slice(0, None, 3))["quality"]
    unfinished = classes_overview(CLASSES, summary={})
    assert unfinished["quality"].startswith("Training has not finished.")
    assert unfinished["next"].startswith("Let training finish.")


def test_the_worst_tag_is_named():
    tags = np.eye(3, dtype=np.int8)[CLASSES]
    answers = tags.copy()
    answers[1:30:3, 1] = 0
    said = overview_for("multilabel", tags, answers)
    assert "That is better than" in said["quality"]
    assert "bee: it finds 30 of 40 such images, and is right 100.00%" in said["weakest"]


def test_the_worst_target_is_judged_in_its_own_units():
    values = np.arange(120.0)[:, None] * [1000, 1]
    said = overview_for("regression", values, values + np.array([100, 10]))
    assert "off by 55 on average" in said["quality"] and "is better than" in said["quality"]
    assert "bee: it is off by 10 on average" in said["weakest"]
    one = overview_for("regression", values[:, 1:], 3 * values[:, 1:])
    assert "no better than" in one["quality"] and "to 119: there it is off" in one["weakest"]


def test_a_run_without_held_out_data_says_that_its_accuracy_is_unknown():
    spec = plan_for("multiclass", CLASSES.astype("i4"))[0].spec
    history = History("run", spec, [], FINISHED, None)
    said = overview(history, None)
    assert said["quality"].startswith("The model's accuracy is unknown.")
    assert "classifier label" in said["next"] and "classifier evaluate run" in said["next"]
    moved = overview(dataclasses.replace(history, best={"accuracy": 0.5}), None)
    assert "validation accuracy was 50.00%" in moved["quality"]


@pytest.mark.parametrize(
    ("archive", "run"), [("format1.tar.gz", "run"), ("format1-tasks.tar.xz", "decisions")]
)
def test_the_details_of_an_earlier_release_are_described(archive, run):
    with tarfile.open(Path(__file__).parents[1] / "stored" / archive) as stored:
        stored.extractall(filter="data")
    details = json.loads(Path(run, "predictions.json").read_text())
    said = overview(History.read(RunDirectory(run)), details)
    assert f"{details['accuracy']:.2%} of {details['examples']} " in said["quality"]
