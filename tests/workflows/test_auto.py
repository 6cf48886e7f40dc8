"""Tests the choices of `auto`, and whole searches on a toy backbone and on the default one."""

import itertools
import json
import shlex
import shutil
import signal
import sys
import time
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps
from published import write_vit
from sklearn.datasets import load_sample_image

import classifier
import support
from classifier import cli
from classifier.config.suggesting import command_for
from classifier.data import manifest
from classifier.data.examples import Examples
from classifier.inference import rounding
from classifier.runs.directory import RunDirectory
from classifier.tasks.base import make_task
from classifier.tasks.records import Outputs
from classifier.training import finish
from classifier.workflows.auto import evidence, finishing, policy
from classifier.workflows.auto.clock import Pace, RanLate
from classifier.workflows.auto.judging import Judge
from classifier.workflows.auto.record import Record
from classifier.workflows.auto.request import Request
from processes import Forked

KEYS = ["model.pretrained=vit", "train.epochs=12", "runtime.precision=float32"]
NO_REPORT = "train.callbacks.enable_report=false"
TOY_KEYS = ["model.pretrained=vit", "runtime.precision=float32", NO_REPORT]


def test_timid_logits_are_calibrated_to_the_true_odds():
    outputs = Outputs(np.array([0] * 9 + [1]), np.tile([np.log(9) / 2, 0], (10, 1)))
    assert make_task("multiclass", "ab").scoring.best_logit_factor(outputs) == pytest.approx(2)


def examples_with(shapes, counts=(5, 5)):
    labels = np.repeat(np.arange(len(counts)), counts)
    pixels = np.arange(len(labels), dtype=np.uint32).view(np.uint8).reshape(-1, 2, 2, 1)
    examples = Examples.from_pixels("", pixels, labels)
    examples.facts["height"], examples.facts["width"] = np.resize(shapes, (len(labels), 2)).T
    return examples


@pytest.mark.parametrize(
    ("shapes", "size", "may_pad"),
    [
        ([(500, 500)], [224, 224], False),
        ([(100, 400)], [112, 448], False),
        ([(400, 300), (300, 400)], [224, 224], False),
        ([(100, 400), (400, 100)], [224, 224], True),
    ],
)
def test_size_and_padding_follow_the_images_shapes(shapes, size, may_pad):
    assert evidence.image_size(examples_with(shapes), 224, 14) == size
    assert evidence.have_varied_shapes(examples_with(shapes)) == may_pad


def test_flips_need_classes_that_a_mirror_keeps_apart():
    labels = np.repeat([0, 1, 2], 20)
    scattered = np.where(np.arange(60) % 5, labels, (labels + 1) % 3)
    before, *after = (Outputs(labels, np.eye(3)[x]) for x in (labels, scattered, (1 - labels) % 3))
    assert [make_task("multiclass", "abc").scoring.survives(before, x) for x in after] == [
        True,
        False,
    ]


def test_the_light_is_left_alone_where_it_tells_the_classes_apart():
    labels = np.arange(200) % 4
    pixels = np.random.default_rng(0).integers(0, 100, (200, 8, 8, 3))
    assert not evidence.labels_depend_on_lighting(labels, pixels)
    assert evidence.labels_depend_on_lighting(
        labels, pixels + 50 * (labels == 0)[:, None, None, None]
    )


@pytest.fixture
def head_only(monkeypatch):
    """Ends the search after its first model."""
    next_step = policy.next_step
    monkeypatch.setattr(policy, "next_step", lambda now: None if now.best else next_step(now))


@pytest.fixture
def no_saved_model(monkeypatch):
    """Skips the SavedModel export, which takes longer than the rest of a toy search."""
    monkeypatch.setattr(finish, "write_export", lambda *arguments: None)
    monkeypatch.setattr(finishing, "describe_cost", str)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--minutes", "nan"], "--minutes: should be a number above 0"),
        (
            ["--set", "train.max_minutes=3"],
            "train.max_minutes: cannot be used with `auto`. Use --minutes",
        ),
        (["--max_megabytes", "0"], "--max_megabytes: should be a number above 0"),
        (["--set", "train.epocs=3"], "Did you mean epochs?"),
        (["--set", "train.epochs=many"], "train.epochs: should be a whole number"),
        (["--set", "train_dataset.max_examples=5"], "uses as many images as it can"),
        (["--max_megabytes", "1"], "--max_megabytes: 1 MB is less than the smallest"),
        (["--model_dir", "photos"], "photos is not a run directory"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(flags, words, capsys):
    before = support.snapshot(support.write_photos("photos", count=3))
    assert cli.execute(cli.parse(["auto", "photos", *flags])) == 2
    assert words in capsys.readouterr().err
    assert support.snapshot("photos") == before and not list(Path().glob("runs/*"))


def test_a_python_caller_is_told_of_arguments_and_not_flags():
    with pytest.raises(ValueError, match=r"^minutes: should be a number above 0"):
        classifier.auto("photos", minutes=0)
    with pytest.raises(ValueError, match="use restart=True"):
        classifier.auto("photos", overrides="train.resume_checkpoint=false")


@pytest.mark.slow
def test_without_a_network_or_cached_weights_it_gives_the_ways_on(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", "hub")
    support.write_photos("photos", count=2)
    ways_on = r"(?s)HF_HOME.*model\.pretrained=DIR.*model\.name=convnet"
    with pytest.raises(ValueError, match=ways_on):
        classifier.auto("photos")


@pytest.mark.slow
def test_identical_images_get_one_message_with_advice_that_auto_accepts(head_only, capsys):
    write_vit()
    for path in support.write_photos("photos").glob("*/*"):
        Image.new("RGB", (8, 8), "red").save(path, "PNG")
    assert cli.execute(cli.parse(["auto", "photos", "--set=model.pretrained=vit"])) == 2
    message = capsys.readouterr().err
    assert "Copies of a photo count as one" in message and "validation_fraction" not in message


def test_the_suggested_audit_reads_the_data_as_auto_does():
    keys = [
        "train_dataset={group_column: 'seller id', batch_size: 4, rename_labels: {'007': 'null'}}",
        r"train_dataset.label_pattern=^(\w+)_",
        "train.epochs=3",
    ]
    asked = Request("my photos", 10, None, keys).base
    flags = cli.parse(shlex.split(command_for("audit", asked))[1:])
    suggested = Request(flags.data, 10, None, flags.set).base
    assert suggested.train_dataset == asked.train_dataset.replace(batch_size=None)


def recorded_titles(run="run"):
    return [trial.title for trial in Record.read(RunDirectory(run)).trials]


def write_rotated_views(folder, angles):
    """Writes views of three subjects, in equalized greyscale so that colour gives nothing away."""
    subjects = {
        "flower": ("flower.jpg", 310, 215),
        "pagoda": ("china.jpg", 200, 200),
        "trees": ("china.jpg", 510, 300),
    }
    for name, (file, x, y) in subjects.items():
        Path(folder, name).mkdir(parents=True)
        photo = Image.fromarray(load_sample_image(file)).convert("L")
        for angle in angles:
            rotated = photo.rotate(angle, Image.BICUBIC, center=(x, y))
            view = rotated.crop((x - 88, y - 88, x + 88, y + 88))
            ImageOps.equalize(view).convert("RGB").save(f"{folder}/{name}/{angle}.png")


@pytest.mark.slow
def test_the_default_backbone_learns_from_int8_features_and_predicts_new_images(
    head_only, monkeypatch
):
    monkeypatch.setattr(rounding, "FEWEST_IMAGES", rounding.SAMPLE_SIZE)
    write_rotated_views("photos", range(0, 360, 30))
    write_rotated_views("new", range(15, 360, 90))
    classifier.auto(
        "photos", model_dir="run", overrides=["train_dataset.image_size=112", NO_REPORT]
    )
    assert recorded_titles()[0].endswith("on dinov2-small at 112x112, from 36 images")
    assert RunDirectory("run").spec().feature_precision == "int8"
    results = classifier.Predictor("run/export").predict("new")
    assert len(results) == 12
    assert [x["class_name"] for x in results] == [Path(x["path"]).parent.name for x in results]


def write_table(label_of):
    """Writes 60 flat colours, labelled by a function of the colour. Returns 12 new colours."""
    colours = np.random.default_rng(0).integers(0, 60, (72, 3), np.uint8)
    colours[np.arange(72) % 2 == 1, 0] += 180  # Half are red, and a third are blue.
    colours[np.arange(72) % 3 == 1, 2] += 180
    Path("photos").mkdir()
    rows = ["path,label"]
    for index, colour in enumerate(colours[:60]):
        Image.new("RGB", (8, 8), tuple(colour)).save(f"photos/{index}.png")
        rows.append(f"{index}.png,{label_of(colour)}")
    Path("photos/labels.csv").write_text("\n".join(rows))
    return colours[60:]


def auto_on_table(colours):
    """Runs `auto` on the table with the toy backbone, and returns its predictions of `colours`."""
    write_vit()
    model = classifier.auto("photos/labels.csv", model_dir="run", overrides=TOY_KEYS)
    assert recorded_titles()[0].endswith("on vit at 8x8, from 60 images")
    return model.predict([Image.new("RGB", (8, 8), tuple(colour)) for colour in colours])


@pytest.mark.slow
def test_a_table_of_tags_is_recognised_and_learnt(head_only, no_saved_model):
    def tags_of(colour):
        return ["blue" if colour[2] > 128 else "matt", "red" if colour[0] > 128 else "plain"]

    colours = write_table(lambda colour: ";".join(tags_of(colour)))
    results = auto_on_table(colours)
    assert RunDirectory("run").spec().config.task == "multilabel"
    assert [set(x["class_names"]) for x in results] == [set(tags_of(x)) for x in colours]


@pytest.mark.slow
def test_a_table_of_numbers_is_recognised_and_learnt(head_only, no_saved_model):
    colours = write_table(lambda colour: colour[0] / 10)
    results = auto_on_table(colours)
    assert RunDirectory("run").spec().config.task == "regression"
    targets = colours[:, 0] / 10
    errors = np.abs([x["value"] for x in results] - targets)
    assert errors.mean() < targets.std() / 3


@pytest.mark.thorough
@pytest.mark.slow
def test_max_megabytes_ends_with_an_int8_export_whose_size_is_checked(
    head_only, no_saved_model, capsys
):
    write_vit()
    support.write_photos("photos")
    flags = ["--model_dir=run", "--max_megabytes=0.5", *(f"--set={key}" for key in TOY_KEYS)]
    command = cli.parse(["auto", "photos", *flags])
    assert cli.execute(command) == 0
    assert "The int8 model is run/tflite/model.tflite" in capsys.readouterr().err
    about_file = Path("run/tflite/classifier.json")
    about = json.loads(about_file.read_text())
    assert about["precision"] == "int8" and about["check"]["is_real_data"]
    assert about["check"]["bytes"] == Path("run/tflite/model.tflite").stat().st_size < 500_000

    # A second job keeps the export, which is up to date, but still checks its size.
    about["check"]["bytes"] = 600_000
    about_file.write_text(json.dumps(about))
    assert cli.execute(command) == 2
    message = capsys.readouterr().err
    assert f"--max_megabytes: the int8 export of {recorded_titles()[0]} is 0.60 MB" in message


@pytest.mark.thorough
@pytest.mark.slow
def test_a_folder_and_a_shuffled_dataframe_give_the_same_model(head_only, no_saved_model):
    write_vit()
    paths = sorted(support.write_photos("photos", count=34).glob("*/*"))
    Path("flat").mkdir()
    copies = [shutil.copy(path, f"flat/{999 - n}{path.suffix}") for n, path in enumerate(paths)]
    frame = pd.DataFrame({"path": copies, "label": [path.parent.name for path in paths]})
    runs = {"folder": "photos", "frame": frame.sample(frac=1, random_state=0)}
    for run, data in runs.items():
        classifier.auto(data, model_dir=run, overrides=TOY_KEYS)
    scores, others = (support.summary(run)["validation"] for run in runs)
    assert scores["examples"] == 102 and scores["loss"] == pytest.approx(others["loss"])
    weights, other_weights = (RunDirectory(run).checkpoint("best").weights for run in runs)
    np.testing.assert_equal(weights, other_weights)
    assert RunDirectory("folder").spec().config.decision.unfamiliar == 0.05


@pytest.mark.slow
def test_more_minutes_continue_the_search_and_new_photos_start_a_round(
    no_saved_model, monkeypatch, capsys
):
    def one_trial_a_minute(now):
        if not now.best:
            return next_step(now)
        more_images = now.best.candidate._replace(examples=now.data.train)
        return more_images if 60 * len(now.trials) < now.budget_seconds else None

    next_step = policy.next_step
    monkeypatch.setattr(policy, "next_step", one_trial_a_minute)
    monkeypatch.setattr(policy, "first_sample", lambda data: 12)
    write_vit()
    support.write_photos("photos", count=10)
    watcher = support.Weights()
    first = classifier.auto("photos", 1, "run", TOY_KEYS, callbacks=[watcher])
    assert watcher.last and "Compared" not in repr(first)
    assert (first.path, first.summary) == (str(Path("run").absolute()), support.summary())
    second = classifier.auto("photos", 2, "run", TOY_KEYS)
    assert "Compared with the model before it" in repr(second) and "on 12 images" in repr(second)
    assert Path("run/comparison/compare.html").exists()
    assert [title.rpartition("from ")[2] for title in recorded_titles()] == [
        "12 images",
        "30 images",
    ]
    assert support.summary()["validation"]["examples"] == 30
    assert support.summary("run/earlier/1")["validation"]["examples"] == 12

    cached = set(Path(".cache").rglob("*.rows"))
    Path("photos/red/0.jpg").rename("photos/blue/was red.jpg")
    capsys.readouterr()
    classifier.auto("photos", 1, "run", TOY_KEYS)
    log = capsys.readouterr().err
    assert "a new round starts" in log and "1 removed (red/0.jpg)" in log and "gets no check" in log
    assert len(recorded_titles()) == 1 and len(recorded_titles("run/earlier/2")) == 2
    assert cached <= set(Path(".cache").rglob("*.rows"))
    (answer,) = classifier.Predictor("run/earlier/2").predict("photos/green/1.png")
    assert answer["class_name"] == "green"
    with pytest.raises(ValueError, match=r"another experiment \(seed: unset -> 1"):
        classifier.auto("photos", 1, "run", [*TOY_KEYS, "seed=1"])


@pytest.mark.thorough
@pytest.mark.slow
def test_a_run_whose_fold_is_too_small_for_the_targets_is_skipped(no_saved_model, capsys):
    write_vit()
    for site in "abc":  # No usual batch size can be shared among three environments.
        support.write_photos(f"photos/{site}", count=4, seed=ord(site))
    keys = ["decision.precision=0.8", "train_dataset.environments=auto", "evaluation.steps=1"]
    classifier.auto("photos", model_dir="run", overrides=[*TOY_KEYS, *keys])
    finetune = Record.read(RunDirectory("run")).trials[-1]
    assert "too few images for the `decision` targets" in finetune.outcome
    assert support.summary()["validation"]["examples"] == 36

    capsys.readouterr()
    classifier.auto("photos", model_dir="run", overrides=[*TOY_KEYS, *keys[1:]])
    assert "exported with decision.precision, which this command" in capsys.readouterr().err


@pytest.mark.thorough
@pytest.mark.slow
def test_a_late_run_is_cut_short_and_its_config_trains_the_same_model(no_saved_model, monkeypatch):
    def late_after_five_steps(pace, units_left):
        if pace._waits_for_last_chance and next(steps) == 5:
            raise RanLate

    steps = itertools.count(1)
    monkeypatch.setattr(Pace, "note", late_after_five_steps)
    monkeypatch.setattr(Judge, "_beats", lambda self, trial, *_: "finetune" in trial.name)
    write_vit()
    support.write_photos("photos")
    classifier.auto("photos", model_dir="run", overrides=[*KEYS, NO_REPORT])
    assert "cut short at step 6 of 12" in recorded_titles()[-1] and support.summary()["step"] == 6
    classifier.train_and_eval(classifier.load_config("run/params.yaml", ["model_dir=again"]))
    assert support.outcome() == support.outcome("again")


def job(folder):
    script = Path(sys.executable).with_name("classifier")
    flags = ["--model_dir", folder, *(f"--set={key}" for key in KEYS)]
    return Forked([sys.executable, script, "auto", "photos", *flags])


def kill_at(moment):
    process = job("run")
    while not list(Path("run").glob(moment)):
        assert process.poll() is None, process.communicate(1)
        time.sleep(0.002)
    process.send_signal(signal.SIGKILL)
    assert support.finish(process)[0] == -signal.SIGKILL


@pytest.mark.slow
def test_killed_in_each_stage_it_predicts_and_ends_like_an_unbroken_job_with_its_record():
    write_vit()
    support.write_photos("photos/train", count=12)
    support.write_photos("photos/test", count=3, seed=1)
    scene = Image.fromarray(load_sample_image("china.jpg")[150:250, 100:200])
    for name, quality in (("train/red/scene", 95), ("train/red/copy", 80), ("test/red/scene", 70)):
        scene.save(f"photos/{name}.jpg", quality=quality)
    flower = Image.fromarray(load_sample_image("flower.jpg")[150:250, 250:350])
    for split, quality in (("train", 95), ("test", 70)):
        flower.save(f"photos/{split}/red/flower.jpg", quality=quality)
    for moment in ("auto/best.npz", "auto/*-finetune/metrics.jsonl", "checkpoints"):
        kill_at(moment)
        (answer,) = classifier.Predictor("run").predict("photos/test/green/1.png")
        assert answer["class_name"] == "green"
        assert classifier.evaluate("run", data_dir="photos/train")["trained_on"] == 39
        for file in sorted(Path(".cache").rglob("*.rows"))[::2]:
            file.unlink()
        shutil.rmtree("run/auto/answers")
    status, out, err = support.finish(job("run"))
    assert status == 0, err
    assert "on vit at 8x8, from 39 images" in out and "fine-tuned for 12 epochs" in out
    assert "95% interval" in out and "commonest class" in out and "run/params.yaml" in out
    assert "answers one image in" in out
    duplicates = RunDirectory("run").spec().config.train_dataset.duplicates
    assert duplicates == (("red/copy.jpg", "red/scene.jpg"),)
    trained = manifest.decode(RunDirectory("run").manifest("train")).names
    leaks = len({"red/scene.jpg", "red/flower.jpg"} & set(trained))  # One may be held out.
    assert support.summary()["test"]["without_leaks"]["examples"] == 11 - leaks
    assert [line["split"] for line in support.lines()].count("test") == 1
    assert not any("test" in support.summary(run) for run in Path("run/auto").glob("?-*"))
    assert not Path("run/auto/best.npz").exists()

    Path("unbroken/auto").mkdir(parents=True)
    shutil.copy("run/auto/record.json", "unbroken/auto")
    shutil.rmtree(".cache")
    model = classifier.auto("photos", model_dir="unbroken", overrides=KEYS)
    assert support.exported() == support.exported("unbroken")
    assert support.outcome() == support.outcome("unbroken")
    assert model.class_names == ["blue", "green", "red"]
    assert "<iframe sandbox" in model._repr_html_() and "<h1>" not in model._repr_html_()

    again = classifier.load_config("run/params.yaml", ["model_dir=again", NO_REPORT])
    classifier.train_and_eval(again)
    assert support.exported() == support.exported("again")
