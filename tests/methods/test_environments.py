import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage
import tensorflow as tf
from PIL import Image

import classifier
import datasets
import support
from classifier.config.dataset import TrainDataset
from classifier.data.batching.pipeline import Pipeline
from classifier.errors import UserError
from support import load, write_photos


@pytest.fixture(autouse=True)
def _hospitals(_in_empty_folder):
    write_photos("data/east", ["blue", "red"], count=2)
    write_photos("data/west", ["green", "red"], count=5, seed=1)
    rows = [f"{p},{p.parent.name},{p.parts[1]}" for p in sorted(Path("data").glob("*/*/*"))]
    Path("table.csv").write_text("\n".join(["path,label,site", *rows]))


def batches(examples, first_step=0):
    options = TrainDataset(image_size=4, num_channels=3, mean=0, std=1, augmenter="none")
    dataset = Pipeline(examples, options).for_training(
        tf.distribute.InputContext(), seed=0, batch=4, first_step=first_step
    )
    return [batch["labels"].tolist() for batch in dataset.take(5).as_numpy_iterator()]


@pytest.mark.thorough(usual_cases=["folders"])
@pytest.mark.parametrize(
    "source",
    [
        {"data_dir": "data", "environments": "auto"},
        {"data_dir": "table.csv", "environment_column": "site"},
        {"environments": {name: {"data_dir": f"data/{name}"} for name in ("east", "west")}},
        {"environments": {name: {"data_dir": name} for name in ("east", "west")}},
    ],
    ids=["folders", "column", "sources", "records"],
)
@pytest.mark.slow
def test_each_step_takes_an_equal_batch_from_each_environment(source):
    for name in ("east", "west"):
        datasets.write_records(f"data/{name}", f"{name}/train", named=True)
    examples = load(**source, validation_fraction=0)["train"]
    assert examples.class_names == ("blue", "green", "red")
    assert examples.environment_names == ("east", "west")
    labels = np.array(batches(examples))
    assert sorted(labels[:2, ::2].ravel()) == [0, 0, 2, 2]  # one pass over each
    assert sorted(labels[:, 1::2].ravel()) == [1] * 5 + [2] * 5
    assert batches(examples, 3)[:2] == labels[3:].tolist()


@pytest.mark.slow
def test_each_environment_is_scored_as_it_would_be_alone_and_the_worst_can_choose():
    shutil.copytree("data", "val")
    result = support.train(
        *support.PHOTOS,
        "train_dataset={data_dir: data, environments: [west, east]}",
        "validation_dataset={data_dir: val, environments: auto}",
        "evaluation.monitor=worst/accuracy",
    )
    alone = [classifier.evaluate("run", data_dir=f"val/{name}") for name in ("east", "west")]
    best, lines = result["best"], support.lines(split="validation")
    assert [best["east/loss"], best["west/loss"]] == pytest.approx([a["loss"] for a in alone], 1e-5)
    assert best["worst/loss"] == max(best["east/loss"], best["west/loss"])
    assert best["accuracy"] == pytest.approx(np.average([a["accuracy"] for a in alone], 0, (4, 10)))
    assert best["worst/accuracy"] == min(a["accuracy"] for a in alone)
    assert best["step"] == max(lines, key=lambda s: (s["worst/accuracy"], s["step"]))["step"]
    for scores in (classifier.evaluate("run"), classifier.evaluate("run", data_dir="val")):
        assert scores["worst/loss"] == pytest.approx(best["worst/loss"])


def test_rotations_sweep_their_range_in_parts():
    plain = load(builder="digits", validation_fraction=0)["train"].images[10:30, ..., 0]
    sweep = {"examples": [10, 30], "rotate": [0, 90], "parts": 2}
    turned = load(builder="digits", environments={"r": sweep}, validation_fraction=0)["train"]

    def angle(old, new):
        tried = [scipy.ndimage.rotate(old, a, reshape=False, order=1) for a in range(0, 91, 3)]
        return 3 * np.abs(np.array(tried, float) - new)[:, 2:-2, 2:-2].sum(axis=(1, 2)).argmin()

    angles = [angle(old, new) for old, new in zip(plain, turned.images[..., 0], strict=True)]
    assert turned.environment_names == ("r1", "r2")
    assert min(angles) < 15 and max(angles[:10]) <= 45 <= min(angles[10:]) and max(angles) > 75


def test_photos_are_turned_too():
    options = {"data_dir": "data/east", "validation_fraction": 0}
    turned = load(**options, environments={"over": {"rotate": [180, 180]}})["train"]
    expected = np.asarray(Image.open("data/east/blue/1.png"))[::-1, ::-1]
    np.testing.assert_array_equal(Image.open(turned.images[1]), expected)


@pytest.mark.slow
def test_unlabelled_environments_need_no_class_folders():
    shutil.copytree("data/west/red", "later/2025")
    shutil.copytree("data/east", "later/2024")
    unlabelled = "unlabelled_dataset={data_dir: later, environments: auto}"
    train = "train_dataset={data_dir: data/west, batch_size: 2, validation_fraction: 0}"
    stages = "train={epochs: 1, self_training: {epochs_per_stage: 1}}"
    assert support.train(*support.PHOTOS, train, unlabelled, stages)["step"] == 5 + 2 + 2
    assert support.saved_steps() == [5, 7, 9]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ({"data_dir": "data", "environments": ["north"]}, "there is east, west"),
        (
            {"data_dir": "table.csv", "environment_column": "site", "environments": ["x"]},
            "only east",
        ),
        ({"builder": "digits", "environments": {"a": {"examples": [0, 9999]}}}, "only 1,797"),
        (
            {
                "builder": "digits",
                "environments": {"a": {"parts": 2}, "b": {"data_dir": "data/east"}},
            },
            "alike",
        ),
        ({"data_dir": "data", "environments": ["worst"]}, "Rename it"),
    ],
)
def test_a_mistake_is_named(source, words):
    with pytest.raises(UserError, match=words):
        load(**source)


def test_a_split_beside_the_training_data_never_takes_in_training_images():
    write_photos("own/train/west", count=2)
    write_photos("own/val/west", count=1, seed=2)
    splits = load(data_dir="own", environments={"west": None, "east": {"data_dir": "data/east"}})
    assert splits["validation"].environment_names == ("west",) and len(splits["validation"]) == 3
    write_photos("plain/train", count=2)
    write_photos("plain/test", count=1, seed=2)
    ranges = {"a": {"examples": [0, 3], "split": "train"}, "b": {"examples": [3, 6]}}
    assert len(load(data_dir="plain", environments=ranges, validation_fraction=0)["test"]) == 3


def test_a_range_of_files_is_not_one_class():
    write_photos("many", ["blue", "red"], count=20)
    halves = load(data_dir="many", environments={"half": {"parts": 2}}, validation_fraction=0)[
        "train"
    ]
    assert [set(halves.labels[ids]) for ids in halves.members()] == [{0, 1}] * 2
