"""Tests the choices of `auto`, and whole searches on a toy backbone and on the default one."""

import json
import shlex
import shutil
import signal
import sys
import time
import types
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import pytest
from PIL import Image, ImageOps
from published import write_vit
from sklearn.datasets import load_sample_image

import classifier
import support
from classifier import cli
from classifier.config.suggesting import command_for
from classifier.data.examples import Examples
from classifier.inference import rounding
from classifier.runs.directory import RunDirectory
from classifier.tasks.base import make_task
from classifier.tasks.records import Outputs
from classifier.training import finish
from classifier.workflows.auto import evidence, recipes, search
from classifier.workflows.auto.planner import Planner
from classifier.workflows.auto.record import Record, Stage
from classifier.workflows.auto.request import Request
from processes import Forked

KEYS = ["model.pretrained=vit", "train.epochs=12", "runtime.precision=float32"]
NO_REPORT = "train.callbacks.enable_report=false"
TOY_KEYS = ["model.pretrained=vit", "runtime.precision=float32", NO_REPORT]


def scored(name, accuracy, loss, cost=1.0, examples=400):
    scores = {"accuracy": accuracy, "calibrated_loss": loss, "examples": examples}
    return Stage(name, name, {}, 0, 0, cost, scores=scores)


@pytest.mark.parametrize(
    ("other", "wins"),  # against 90% and a loss of 0.3. The standard error is about 1.4 points
    [
        ((0.92, 0.5), True),
        ((0.91, 0.5), False),
        ((0.89, 0.2), True),
        ((0.88, 0.1), False),
        ((0.9, 0.31, 0.5), True),
        ((0.9, 0.32, 0.5), False),
        ((0.9, 0.29, 2.0), False),
    ],
)
def test_the_winner_is_chosen_by_accuracy_then_loss_then_cost(other, wins):
    stages = [scored("first", 0.9, 0.3), scored("other", *other)]
    assert (
        evidence.best_of(stages, "accuracy", make_task("multiclass", "ab")).name == "other"
    ) == wins


def test_timid_logits_have_the_calibrated_loss_of_the_true_odds():
    outputs = Outputs(np.array([0] * 9 + [1]), np.tile([np.log(9) / 2, 0], (10, 1)))
    entropy = -0.9 * np.log(0.9) - 0.1 * np.log(0.1)
    assert make_task("multiclass", "ab").scoring.calibrated_loss(outputs) == pytest.approx(entropy)


def examples_with(shapes, counts=(5, 5)):
    labels = np.repeat(np.arange(len(counts)), counts)
    pixels = np.arange(len(labels), dtype=np.uint32).view(np.uint8).reshape(-1, 2, 2, 1)
    examples = Examples.from_pixels("", pixels, labels)
    examples.facts["height"], examples.facts["width"] = np.resize(shapes, (len(labels), 2)).T
    return examples


@pytest.mark.parametrize(
    ("shapes", "size", "resize"),
    [
        ([(500, 500)], [224, 224], "whole"),
        ([(100, 400)], [112, 448], "whole"),
        ([(400, 300), (300, 400)], [224, 224], "whole"),
        ([(100, 400), (400, 100)], [224, 224], "pad"),
    ],
)
def test_size_and_padding_follow_the_images_shapes(shapes, size, resize):
    found = evidence.image_keys(examples_with(shapes), 224, 14)
    assert found == {"image_size": size, "resize": resize}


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


def fixed_speed(seconds_per_image):
    """Returns a substitute for `Speed` that measures nothing."""
    return types.SimpleNamespace(
        precision="float32",
        slowness=1,
        decoding=lambda config: 0,
        forward=lambda config, precision: seconds_per_image,
        scoring=lambda config: seconds_per_image,
        training=lambda config: 3 * seconds_per_image,
    )


@pytest.fixture
def head_only(monkeypatch):
    """Makes `auto` see a machine that is too slow for DINOv2-base and for any fine-tuning."""

    def forward(config, precision):
        is_base = config.model.pretrained == recipes.DINOV2_BASE.name
        return 1e6 if is_base else 1e-4

    speed = fixed_speed(1e6)
    speed.forward = forward
    monkeypatch.setattr(search, "Speed", lambda *arguments: speed)


@pytest.fixture
def no_saved_model(monkeypatch):
    """Skips the SavedModel export, which takes longer than the rest of a toy search."""
    monkeypatch.setattr(finish, "write_export", lambda *arguments: None)


def planner_for(count, side, seconds_per_image, counts=None, **options):
    """Returns a planner for a machine with a fixed speed, on which every download succeeds."""
    train = examples_with([(side, side)], counts or (count // 2, count // 2))
    speed = fixed_speed(seconds_per_image)
    splits = {"train": train, "validation": train.subset(np.arange(0, len(train), 10))}
    planner = Planner(Request("photos", 10, None, [], **options), splits, speed)
    planner.candidates.try_download = lambda candidate: True
    return planner


def stages_of(planner, seconds, accuracy=0.8):
    stages = []

    def left():
        return seconds - sum(stage.seconds for stage in stages)

    while stage := planner.next_stage(stages, left, evidence.SafeAugmentations):
        stage.scores = {"accuracy": accuracy}
        stages.append(stage)
    assert left() >= max(stage.finishing_seconds for stage in stages)
    return stages


@pytest.mark.slow
def test_more_minutes_buy_a_stronger_backbone_and_then_fine_tuning():
    plans = [stages_of(planner_for(3000, 500, 0.005), seconds) for seconds in (80, 200, 9000)]
    names = [plan[0].keys["model"]["pretrained"].rpartition("/")[2][:11] for plan in plans]
    assert names == ["mobilenetv3", "dinov2-smal", "dinov2-base"]
    assert [[stage.kind for stage in plan] for plan in plans[::2]] == [
        ["head"],
        ["head", "finetune"],
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("accuracy", "kinds"), [(0.8, ["head", "finetune"]), (0.99, ["head"])])
def test_a_resnet_is_not_fine_tuned_after_an_accurate_dinov2_head(accuracy, kinds):
    planner = planner_for(3000, 500, 0.005)
    planner.speed.training = lambda config: 0.005 if config.model.name == "resnet18" else 1e6
    stages = stages_of(planner, 2000, accuracy)
    assert "dinov2" in stages[0].keys["model"]["pretrained"]
    assert [stage.kind for stage in stages] == kinds


@pytest.mark.parametrize(
    ("count", "side", "size"), [(1000, 500, 224), (30_000, 500, 128), (1000, 32, 128)]
)
def test_without_time_photos_are_shrunk_only_if_that_saves_much(count, side, size):
    stage = planner_for(count, side, 0.005).next_stage([], lambda: 1, evidence.SafeAugmentations)
    assert stage.title.endswith(f"mobilenetv3_large_100.ra_in1k at {size}x{size}")


@pytest.mark.parametrize(
    ("most", "names"),
    [
        (2.5, ["dinov2", "mobilenetv3_small"]),
        (5, ["dinov2", "mobilenetv3_large"]),
        (30, ["dinov2-small"] * 2),
    ],
)
def test_a_limit_on_size_makes_a_student_of_what_fits(most, names):
    stages = stages_of(planner_for(3000, 500, 0.005, max_megabytes=most), 3000)
    for stage, name in zip(stages, names, strict=True):
        assert name in stage.keys["model"]["pretrained"]
    assert [stage.is_too_large for stage in stages] == [most < 30, False]
    assert ("distill" in stages[1].keys["model"]) == (most < 30)


def test_a_limit_below_the_smallest_backbone_is_refused():
    with pytest.raises(ValueError, match=r"^max_megabytes: 1 MB is less than the smallest"):
        stages_of(planner_for(100, 500, 0.005, max_megabytes=1), 600)


def test_a_student_with_less_time_has_less_trained():
    plans = [stages_of(planner_for(3000, 500, 0.005, max_megabytes=5), s) for s in (250, 600, 5000)]
    assert [plan[1].title[:6] for plan in plans] == ["a head", "the la", "all of"]


def test_tiny_images_get_a_network_from_scratch_and_uneven_classes_get_weights():
    stages = stages_of(planner_for(0, 28, 0.001, counts=(4000, 700, 300)), 600)
    assert [stage.kind for stage in stages[:2]] == ["head", "scratch"]
    assert {stage.keys["model"]["loss"]["class_weights"] for stage in stages} == {"balanced"}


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
        (["--set", "train_dataset.validation_fraction=0"], "needs validation data"),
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
    planner = planner_for(100, 500, 0.005)
    del planner.candidates.try_download
    with pytest.raises(
        ValueError, match=r"(?s)HF_HOME.*model\.pretrained=DIR.*model\.name=convnet"
    ):
        stages_of(planner, 600)


@pytest.mark.slow
def test_identical_images_get_one_message_with_advice_that_auto_accepts(head_only, capsys):
    write_vit()
    for path in support.write_photos("photos").glob("*/*"):
        Image.new("RGB", (8, 8), "red").save(path, "PNG")
    assert cli.execute(cli.parse(["auto", "photos", "--set=model.pretrained=vit"])) == 2
    message = capsys.readouterr().err
    assert "Copies of a photo count as one" in message and "validation_fraction" not in message


@pytest.mark.parametrize(("count", "share"), [(99, None), (100, 0.05)])
def test_the_guard_needs_enough_validation_images(count, share):
    (request := Request("photos", 10, None, [])).guard_against_unfamiliar(count)
    assert request.config({}).decision.unfamiliar == share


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
    return [stage.title for stage in Record.read(RunDirectory(run)).stages]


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
    assert recorded_titles() == ["a head on facebook/dinov2-small at 112x112"]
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
    assert recorded_titles() == ["a head on vit at 8x8"]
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


@pytest.mark.slow
def test_max_megabytes_ends_with_an_int8_export_whose_size_is_checked(
    head_only, no_saved_model, capsys
):
    write_vit()
    support.write_photos("photos")
    flags = ["--model_dir=run", "--max_megabytes=0.5", *(f"--set={key}" for key in TOY_KEYS)]
    command = cli.parse(["auto", "photos", *flags])
    assert cli.execute(command) == 0
    assert recorded_titles() == ["a head on vit at 8x8"]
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
    assert "--max_megabytes: the int8 export of a head on vit at 8x8 is 0.60 MB" in message


def job(folder):
    script = Path(sys.executable).with_name("classifier")
    flags = ["--model_dir", folder, *(f"--set={key}" for key in KEYS)]
    return Forked([sys.executable, script, "auto", "photos", *flags])


@pytest.mark.slow
def test_killed_in_each_stage_it_ends_like_an_unbroken_job_with_its_record():
    write_vit()
    support.write_photos("photos/train", count=12)
    support.write_photos("photos/test", count=3, seed=1)
    held = support.load(data_dir="photos")["validation"].names
    for number in range(4):  # The hash split would put some of these copies in the training data.
        shutil.copy(f"photos/train/{held[0]}", f"photos/train/{held[0]}-copy{number}.png")
    scene = Image.fromarray(load_sample_image("china.jpg")[150:250, 100:200])
    for split, quality in (("train", 95), ("test", 70)):
        scene.save(f"photos/{split}/red/scene.jpg", quality=quality)
    assert "red/scene.jpg" in support.load(data_dir="photos")["train"].names
    for moment in ("auto/1-head/run.json", "auto/2-finetune/metrics.jsonl", "checkpoints"):
        process = job("run")
        while not Path("run", moment).exists():
            assert process.poll() is None, process.communicate(1)
            time.sleep(0.002)
        process.send_signal(signal.SIGKILL)
        assert support.finish(process)[0] == -signal.SIGKILL
        for file in sorted(Path(".cache").rglob("*.rows"))[::2]:
            file.unlink()
    status, out, err = support.finish(job("run"))
    assert status == 0, err
    assert "a head on vit at 8x8" in out and "fine-tuned, 12 epochs" in out
    assert "95% interval" in out and "commonest class" in out and "run/params.yaml" in out
    rows = Path("run/answers.csv").read_text()
    assert rows.count(held[0]) in (0, 5) and "no guard against unfamiliar" in err
    assert support.summary()["test"]["without_leaks"]["examples"] == 9
    assert [line["split"] for line in support.lines()].count("test") == 1
    assert not any("test" in support.summary(stage) for stage in Path("run/auto").glob("?-*"))

    record = json.loads(Path("run/auto/record.json").read_text())
    for stage in record["stages"]:
        stage |= {"outcome": None, "scores": {}}
    record["stages"] = [stage for stage in record["stages"] if stage["name"] == record["winner"]]
    Path("unbroken/auto").mkdir(parents=True)
    Path("unbroken/auto/record.json").write_text(
        json.dumps(record | {"winner": None, "spent": 600})
    )
    shutil.rmtree(".cache")
    model = classifier.auto("photos", model_dir="unbroken", overrides=KEYS)
    assert support.exported() == support.exported("unbroken")
    assert support.outcome() == support.outcome("unbroken")
    assert model.class_names == ["blue", "green", "red"]
    assert "<iframe sandbox" in model._repr_html_() and "<h1>" not in model._repr_html_()

    again = classifier.load_config("run/params.yaml", ["model_dir=again", NO_REPORT])
    classifier.train_and_eval(again)
    assert support.exported() == support.exported("again")

    with pytest.raises(ValueError, match="minutes: 10 -> 5"):
        classifier.auto("photos", 5, "run", KEYS)
    next(Path("photos/train/red").iterdir()).unlink()
    with pytest.raises(ValueError, match="data: changed"):
        classifier.auto("photos", 10, "run", KEYS)
