"""Tests opening what earlier releases stored.

Add archives for each new format, and never change an archive. `released.json` has that release's
`evaluate` results, and `unbroken.npz` has the final state of the same run trained without a stop.
`format1-auto` and `format1-tasks` hold several runs of commit fd71dad, with each run's flags and
predictions in `released.json`. So does `format1-readings`, whose data that commit read differently
from the current rules.
"""

import dataclasses
import importlib
import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

import classifier
import forms
import support
from classifier import cli
from classifier.config import model
from classifier.config.section import option
from classifier.runs import lock
from classifier.runtime import hardware
from classifier.training import finish
from classifier.workflows.auto import finishing

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _without_bfloat16(monkeypatch):
    """The runs were stored on a CPU without bfloat16, and some leave the precision to the CPU."""
    flags = hardware.cpu_flags() - {"avx512_bf16", "amx_bf16"}
    monkeypatch.setattr(hardware, "cpu_flags", lambda: flags)


def unpack(name):
    with tarfile.open(next((support.ROOT / "tests/stored").glob(f"{name}.tar.*"))) as stored:
        stored.extractall(filter="data")
    return ["train_dataset.data_dir=photos"] * Path("photos").exists()


def go_on(*overrides, run="run"):
    return classifier.train_and_eval(classifier.load_config(f"{run}/params.yaml", overrides))


def assert_export_answers_as_the_run():
    pixels = np.full((9, 9, 3), 99, np.uint8)
    old, new = (classifier.Predictor(path).predict(pixels)[0] for path in ("run/export", "run"))
    assert old["probability"] == pytest.approx(new["probability"], abs=1e-5)


def assert_state_is(expected):
    found = support.tensors()
    assert set(found) == set(expected)
    for name in found:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-4, rtol=1e-4, err_msg=name)


def test_a_finished_run_is_scored_predicts_and_goes_on():
    unpack("format1")
    assert classifier.evaluate("run")["loss"] == pytest.approx(
        support.summary()["best"]["loss"], 1e-4
    )
    assert_export_answers_as_the_run()
    go_on("train.epochs=3", "model_dir=unbroken")
    go_on("train.epochs=3")
    assert_state_is(support.tensors("unbroken"))


@pytest.mark.thorough(usual_cases=["vit"])
@pytest.mark.parametrize("name", ["vit", "resnet", "pruned", "self-training"])
def test_a_stopped_run_ends_as_its_release_would_have_ended_it(name, monkeypatch):
    for family in set(model.FAMILIES.values()):  # A later release may add an option.
        module = importlib.import_module(f"classifier.models.families.{family}")

        class WithAnotherOption(module.Options):
            later: int = option(3, "")

        later = dataclasses.replace(module.FAMILY, options=WithAnotherOption)
        monkeypatch.setattr(module, "FAMILY", later)
    moved = unpack(f"format1-{name}")
    released = json.loads(Path("released.json").read_text())["evaluate"]
    scores = classifier.evaluate("run", data_dir="photos" if moved else None)
    assert (scores["examples"], scores["step"]) == (released["examples"], released["step"])
    assert scores["loss"] == pytest.approx(released["loss"], rel=1e-4)
    assert_export_answers_as_the_run()
    assert go_on(*moved)["status"] == "finished"
    assert_state_is(np.load("unbroken.npz"))
    if Path("run/tflite").exists():
        classifier.export("run", format="tflite", precision="float16")


def test_a_run_that_has_skipped_updates_says_so_and_goes_on(capsys):
    unpack("format1-skipped-updates")
    assert go_on()["step"] == support.tensors()["step"] == 12
    assert "3 fewer updates than its log says" in capsys.readouterr().err


def assert_answers_are(model, released):
    def flat(value):
        if isinstance(value, dict):
            return [x for key in value if key != "path" for x in flat(value[key])]
        return [x for each in value for x in flat(each)] if isinstance(value, list) else [value]

    found = classifier.Predictor(model).predict("photos/test")
    assert flat(found) == pytest.approx(flat(released), abs=1e-3)


def released_as(archive, name):
    unpack(archive)
    return json.loads(Path("released.json").read_text())[name]


@pytest.mark.thorough(usual_cases=["head"])
@pytest.mark.parametrize("name", ["head", "finetune", "scratch", "student", "chosen"])
def test_an_auto_that_was_stopped_in_any_stage_finishes_with_its_releases_model(
    name, capsys, monkeypatch
):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1)  # The killed jobs left their leases behind.
    released = released_as("format1-auto", name)
    assert (
        cli.execute(cli.parse(["auto", "photos", f"--model_dir={name}", *released["flags"]])) == 0
    )
    has_int8_head = name in ("finetune", "chosen")
    assert ("Train it again" in capsys.readouterr().err) == has_int8_head
    found = classifier.Predictor(name).predict("photos/test")
    assert [x["class_name"] for x in found] == [x["class_name"] for x in released["predict"]]
    if name != "head":  # The head is fitted again, this time to float32 features.
        assert [x["probability"] for x in found] == pytest.approx(
            [x["probability"] for x in released["predict"]], abs=1e-3
        )


def test_a_head_on_unchecked_int8_features_opens_and_asks_to_be_trained_again(capsys):
    released = released_as("format1-auto", "finished")
    for path in ("finished", "finished/export"):
        assert_answers_are(path, released["predict"])
        assert "Train it again" in capsys.readouterr().err
    assert "Train it again" in classifier.evaluate("finished", data_dir="photos")["warnings"][0]
    assert cli.execute(cli.parse(["report", "finished"])) == 0
    classifier.export("finished", destination="again")
    for page in ("finished/report.html", "again/model_card.md"):
        assert "Train it again" in Path(page).read_text()


@pytest.mark.thorough(usual_cases=["tags"])
@pytest.mark.parametrize("name", ["tags", "numbers", "corrected", "upright"])
def test_a_stopped_run_of_any_task_goes_on_under_its_own_command(name):
    released = released_as("format1-tasks", name)
    if name in ("tags", "numbers"):
        assert_answers_are(f"{name}-export", released["unbroken"])
    assert cli.execute(cli.parse(["train", f"--model_dir={name}", *released["flags"]])) == 0
    assert_answers_are(f"{name}/export", released["unbroken"])


@pytest.mark.parametrize("name", ["decisions", "unreachable"])
def test_stored_decisions_answer_as_they_did_and_are_now_scored_so(name):
    released = released_as("format1-tasks", name)
    for path in (name, f"{name}/export"):
        assert_answers_are(path, released["predict"])
    right = [Path(x["path"]).parent.name == x["class_name"] for x in released["predict"]]
    assert classifier.evaluate(name, data_dir="photos/test")["accuracy"] == np.mean(right)
    if name == "decisions":  # This run's old scores ignored its recall targets.
        summary = go_on("train_dataset.data_dir=photos", run=name)
        assert summary["test"]["decision"]["targets"]["recall/red"]["false_positive_rate"] >= 0
        assert summary["best"]["accuracy"] == classifier.evaluate(name)["accuracy"]
        classifier.export(name, format="tflite")


MISREAD = "masks sites no_label sub_folders copies hidden_sheet two_columns infrared zip_names auto"


@pytest.mark.thorough(usual_cases=["masks", "two_columns"])
@pytest.mark.parametrize("name", MISREAD.split())
def test_a_run_keeps_the_examples_and_pixels_that_its_release_read(name, monkeypatch):
    released = released_as("format1-readings", name)
    monkeypatch.chdir(name)
    monkeypatch.setattr(finish, "write_export", lambda *arguments: None)  # Others test the export.
    monkeypatch.setattr(finishing, "describe_cost", str)
    command = cli.parse([*released["command"], "--model_dir=run"])
    assert cli.execute(command) == 0
    spec = json.loads(Path("run/run.json").read_text())
    assert (spec["class_names"], spec["examples"]) == (
        released["class_names"],
        released["examples"],
    )
    # That release's summary had the loss before calibration, which the log still has.
    logged = {line["step"]: line["loss"] for line in support.lines(split="validation")}
    assert logged[support.summary()["best"]["step"]] == pytest.approx(released["loss"], rel=1e-4)
    assert classifier.evaluate("run")["examples"] == released["examples"]["validation"]
    if name == "copies":  # a change by the user is still another experiment
        forms.put("data/ant/new.png", forms.png(99))
        assert cli.execute(command) == 2


@pytest.mark.parametrize(
    ("archive", "run", "folders"),
    [("format1-pruned", "run", ["tflite"]), ("format1-tasks", "decisions", ["onnx", "tflite"])],
)
def test_stored_onnx_and_litert_files_answer_as_their_runs(archive, run, folders):
    unpack(archive)
    pixels = np.full((9, 9, 3), 99, np.uint8)
    (expected,) = classifier.Predictor(run).predict(pixels)
    for folder in folders:
        (found,) = classifier.Predictor(f"{run}/{folder}").predict(pixels)
        assert found.keys() == expected.keys() and found["class_name"] == expected["class_name"]
        assert found["probability"] == pytest.approx(expected["probability"], abs=0.05)
