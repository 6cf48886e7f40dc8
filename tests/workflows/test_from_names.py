"""Tests `auto` with a model's labels: from class names alone, and beside people's labels."""

import csv
import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from published import siglip_in_numpy, write_siglip, write_vit

import classifier
import support
from classifier import cli
from classifier.inference import zero_shot
from classifier.planning.pretrained import IMAGE_TEXT_MODEL
from classifier.runs.export_folder import CARD
from classifier.training import finish
from classifier.workflows.auto import from_names, policy

NAMES = ["blue", "green", "red"]
KEYS = ["model.pretrained=vit", "runtime.precision=float32", "train.callbacks.enable_report=false"]
FLAGS = [word for key in KEYS for word in ("--set", key)]


def test_a_prompt_that_suits_every_image_loses_half_of_its_lead_however_rare_its_class():
    logits = np.array([[4.0, 0]] * 9 + [[2, 6]])
    # The means of the two answers' images are (4, 0) and (2, 6), so the bias is (3, 3).
    np.testing.assert_allclose(zero_shot.without_prompt_bias(logits), logits - 1.5)
    logits[:, 1] += 1
    np.testing.assert_allclose(zero_shot.without_prompt_bias(logits)[0], [2.5, -1])


@pytest.mark.slow
def test_a_stopped_job_keeps_its_sample_and_says_that_the_accuracy_is_unknown(capsys, monkeypatch):
    tensors = write_siglip(IMAGE_TEXT_MODEL)
    write_vit()
    Path("photos").mkdir()
    random = np.random.default_rng(0)
    for index in range(80):
        pixels = np.kron(random.integers(0, 256, (2, 2, 3)), np.ones((4, 4, 1))).astype(np.uint8)
        Image.fromarray(pixels).save(f"photos/{index}.png")
    command = cli.parse(["auto", "photos", "--classes", "red,green,blue", *FLAGS])
    with (
        mock.patch.object(from_names, "_MAX_SAMPLE", 32),
        mock.patch.object(zero_shot.ZeroShot, "logits", side_effect=KeyboardInterrupt),
    ):
        assert cli.execute(command) == 130
    assert cli.execute(command) == 0
    out = capsys.readouterr().out
    assert "accuracy of this model is UNKNOWN" in out and "classifier label photos" in out
    assert "accuracy is unknown" in Path("runs/photos-auto/export", CARD).read_text()
    assert not any(support.summary("runs/photos-auto").get(x) for x in ("validation", "test"))

    with open("runs/photos-auto/auto/labels.csv") as file:
        rows = list(csv.DictReader(file))
    images = [np.asarray(Image.open(f"photos/{row['path']}")) for row in rows]
    logits = np.array([siglip_in_numpy(tensors, pixels, NAMES) for pixels in images])
    expected = [NAMES[index] for index in zero_shot.without_prompt_bias(logits).argmax(1)]
    assert len(rows) == 32 and {row["source"] for row in rows} == {"model"}
    assert [row["label"] for row in rows] == expected
    assert classifier.Predictor("runs/photos-auto").class_names == sorted(set(expected))
    assert cli.execute(cli.parse(["auto", "photos", "--classes", "red,blue", *FLAGS])) == 2
    assert "holds another experiment (classes" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--classes", "red,green"], "16 of these have one, from class folders"),
        (["--classes", "a,b", "--set", "decision.precision=0.9"], "decision: cannot be used with"),
        (["--classes", "a,b", "--set", "train.epochs=3"], "train.epochs: cannot be used with"),
        (["--classes", "a"], "--classes: should have from 2"),
    ],
)
def test_what_needs_peoples_labels_is_refused(flags, words, capsys):
    support.write_photos("photos")
    assert cli.execute(cli.parse(["auto", "photos", *flags])) == 2
    assert words in capsys.readouterr().err and not Path("runs").exists()


@pytest.mark.slow
def test_cross_validation_trains_on_a_models_labels_and_scores_only_peoples(monkeypatch):
    next_step = policy.next_step
    monkeypatch.setattr(policy, "next_step", lambda now: None if now.best else next_step(now))
    monkeypatch.setattr(finish, "write_export", lambda *arguments: None)
    write_vit()
    colours = support.write_pile(count=60)
    # Some of the model's labels are wrong, and would show in any score.
    rows = [
        (f"photos/{name}", colour, "person")
        if index % 4 == 1
        else (f"photos/{name}", "red" if index % 4 == 0 and index < 24 else colour, "model")
        for index, (name, colour) in enumerate(colours.items())
    ]
    with open("t.csv", "w") as file:
        csv.writer(file).writerows([("path", "label", "source"), *rows])
    classifier.auto("t.csv", model_dir="run", overrides=[*KEYS, "model.head=linear"])
    assert json.loads(Path("run/run.json").read_text())["examples"]["train"] == 60
    for scores in (
        support.summary()["validation"],
        classifier.evaluate("run"),
        classifier.evaluate("run", data_dir="t.csv"),
    ):
        assert (scores["examples"], scores["accuracy"], scores["out_of_fold"]) == (15, 1, True)
