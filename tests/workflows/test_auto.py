"""`auto`: its choices by themselves, and whole jobs on a tiny published model."""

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
from PIL import Image
from published import write_vit
from sklearn.datasets import load_sample_image

import classifier
import support
from classifier import cli
from classifier.config.suggesting import command_for
from classifier.data.examples import Examples
from classifier.tasks.base import make_task
from classifier.tasks.records import Outputs
from classifier.workflows.auto import evidence
from classifier.workflows.auto.planner import Planner
from classifier.workflows.auto.record import Stage
from classifier.workflows.auto.request import Request
from processes import Forked

KEYS = ["model.pretrained=vit", "train.epochs=12", "runtime.precision=float32"]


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
    assert not evidence.goes_by_light(labels, pixels)
    assert evidence.goes_by_light(labels, pixels + 50 * (labels == 0)[:, None, None, None])


def planner_for(count, side, seconds_an_image, counts=None, **options):
    """With a machine whose speed is given, and weights that are all there."""
    train = examples_with([(side, side)], counts or (count // 2, count // 2))
    speed = types.SimpleNamespace(
        precision="float32",
        slowness=1,
        decoding=lambda config: 0,
        forward=lambda config, precision: seconds_an_image,
        scoring=lambda config: seconds_an_image,
        training=lambda config: 3 * seconds_an_image,
    )
    splits = {"train": train, "validation": train.subset(np.arange(0, len(train), 10))}
    planner = Planner(Request("photos", 10, None, [], **options), splits, speed)
    planner.rungs.is_there = lambda rung: True
    return planner


def stages_of(planner, seconds):
    stages = []

    def left():
        return seconds - sum(stage.seconds for stage in stages)

    while stage := planner.next_stage(stages, left, evidence.Harmless):
        stage.scores = {"accuracy": 0.8}
        stages.append(stage)
    assert left() >= max(stage.finishing_seconds for stage in stages)
    return stages


def test_more_minutes_buy_a_stronger_backbone_and_then_fine_tuning():
    plans = [stages_of(planner_for(3000, 500, 0.005), seconds) for seconds in (80, 200, 9000)]
    names = [plan[0].keys["model"]["pretrained"].rpartition("/")[2][:11] for plan in plans]
    assert names == ["mobilenetv3", "dinov2-smal", "dinov2-base"]
    assert [[stage.kind for stage in plan] for plan in plans[::2]] == [
        ["head"],
        ["head", "finetune"],
    ]


@pytest.mark.parametrize(
    ("count", "side", "size"), [(1000, 500, 224), (30_000, 500, 128), (1000, 32, 128)]
)
def test_without_time_photos_are_shrunk_only_if_that_saves_much(count, side, size):
    stage = planner_for(count, side, 0.005).next_stage([], lambda: 1, evidence.Harmless)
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
        (["--set", "train.max_minutes=3"], "train.max_minutes: is not for `auto`: use --minutes"),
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


@pytest.mark.slow
def test_without_a_network_or_cached_weights_it_gives_the_ways_on(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", "hub")
    planner = planner_for(100, 500, 0.005)
    del planner.rungs.is_there
    with pytest.raises(
        ValueError, match=r"(?s)HF_HOME.*model\.pretrained=DIR.*model\.name=convnet"
    ):
        stages_of(planner, 600)


@pytest.mark.slow
def test_identical_images_get_one_message_with_advice_that_auto_accepts(capsys):
    write_vit()
    for path in support.write_photos("photos").glob("*/*"):
        Image.new("RGB", (8, 8), "red").save(path, "PNG")
    assert cli.execute(cli.parse(["auto", "photos", "--set=model.pretrained=vit"])) == 2
    said = capsys.readouterr().err
    assert "Copies of a photo count as one" in said and "validation_fraction" not in said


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
    for number in range(4):  # some of which the hash would put on the other side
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

    again = classifier.load_config("run/params.yaml", ["model_dir=again"])
    classifier.train_and_eval(again)
    assert support.exported() == support.exported("again")

    with pytest.raises(ValueError, match="minutes: 10 -> 5"):
        classifier.auto("photos", 5, "run", KEYS)
    next(Path("photos/train/red").iterdir()).unlink()
    with pytest.raises(ValueError, match="data: changed"):
        classifier.auto("photos", 10, "run", KEYS)
