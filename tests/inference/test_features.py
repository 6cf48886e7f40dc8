"""The feature cache, and the head that is fitted to what it holds."""

import concurrent.futures
import errno
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.special
import tensorflow as tf
from PIL import Image

import support
from classifier import cli
from classifier.data.images.tf_preprocessing import in_tensorflow
from classifier.inference import feature_cache
from classifier.inference.encoder import Encoder
from classifier.inference.heads import linear
from classifier.inference.network import LazyNetwork
from classifier.planning.plan import make_plan, network_of
from classifier.tasks.base import make_task

VIT = "model={name: vit, model_params: {depth: 2, width: 12, patch_size: 4}}"


def features_of(*overrides, precision="float32"):
    splits = support.load(data_dir="photos", validation_fraction=0)
    plan = make_plan(support.config(*support.PHOTOS, VIT, *overrides), splits, 1, None)
    return Encoder(LazyNetwork.of_keras(plan.config, network_of(plan.spec)), precision), splits[
        "train"
    ]


def computed(capsys):
    return sum(map(int, re.findall(r"Computed the features of (\d+)", capsys.readouterr().err)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "error"), [("float32", 1e-5), ("bfloat16", 0.1), ("int8", 0.1)]
)
def test_features_are_the_networks_whatever_the_cache_holds(precision, error, capsys):
    support.write_photos("photos", count=15)
    features, examples = features_of(precision=precision)
    whole = features.encode(examples, "train")
    preprocessing = in_tensorflow(features.network.preprocessing)
    pixels = np.stack(
        [preprocessing.from_bytes(Path(f.decode()).read_bytes()) for f in examples.images]
    )
    expected = features.network.keras().backbone(preprocessing.normalize(pixels))["features"]
    np.testing.assert_allclose(whole, expected, atol=error)
    assert computed(capsys) == 45
    np.testing.assert_array_equal(features.encode(examples, "train"), whole)
    assert computed(capsys) == 0

    shutil.rmtree(".cache")
    features.encode(examples.subset(np.arange(3, 45, 4)), "train")
    (damaged,) = Path(".cache").rglob("*.rows")
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"?")
    features.encode(examples.subset(np.arange(0, 45, 2)), "train")
    capsys.readouterr()
    np.testing.assert_array_equal(features.encode(examples, "train"), whole)
    assert computed(capsys) == 22

    shutil.rmtree(".cache")
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for rows in pool.map(features.encode, [examples] * 2, ["train"] * 2):
            np.testing.assert_array_equal(rows, whole)


def test_other_weights_or_preprocessing_get_features_of_their_own(capsys):
    support.write_photos("photos", count=2)
    for overrides in ([], ["seed=1"], ["train_dataset.mean=0.3"], ["train_dataset.resize=pad"]):
        features, examples = features_of(*overrides)
        features.encode(examples, "train")
        assert computed(capsys) == 6


@pytest.mark.slow
def test_after_relabelling_and_adding_photos_only_the_new_ones_are_computed(capsys):
    frozen = (*support.PHOTOS, "model.finetune.freeze_backbone=true", "train.epochs=1")
    support.write_photos("photos", count=12)
    support.train(*frozen)
    assert computed(capsys) == 36
    for path in sorted(Path("photos/red").iterdir())[:10]:
        path.rename(f"photos/blue/was red {path.name}")
    for index, pixels in enumerate(np.random.default_rng(9).integers(0, 255, (50, 9, 9, 3), "u1")):
        Image.fromarray(pixels).save(f"photos/red/new{index}.png")
    support.train(*frozen, restart=True)
    assert computed(capsys) == 50


def test_the_cache_makes_room_and_is_cleared_of_our_files_alone(monkeypatch, capsys):
    home, rows = str(Path(".cache/classifier").absolute()), np.ones((4, 10))
    old, new = (feature_cache.FeatureCache(home, digit * 32) for digit in "12")
    for shelf in (old, new):
        shelf.add(np.arange(4), rows)
    assert list(feature_cache.sizes(home).values()) == [4 * (8 + 40)] * 2
    monkeypatch.setattr(feature_cache, "MOST_BYTES", 400)
    new.make_room(100)
    assert list(feature_cache.sizes(home)) == [new.folder]
    Path(new.folder, "notes.txt").write_text("mine")
    assert cli.execute(cli.parse(["cache", "--clear"])) == 0
    assert [path.name for path in Path(home).rglob("*") if path.is_file()] == ["notes.txt"]


@pytest.mark.parametrize("fault", ["a file in its place", "a full disk"])
def test_without_a_writable_cache_features_are_still_computed_only_once(fault, monkeypatch, capsys):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    support.write_photos("photos", count=2)
    features, examples = features_of()
    expected = features.encode(examples, "train")
    shutil.rmtree(".cache"), capsys.readouterr()
    if fault == "a full disk":
        monkeypatch.setattr(os, "fsync", fail)
    else:
        Path(".cache").write_text("mine")
    for _ in range(2):
        np.testing.assert_array_equal(features_of()[0].encode(examples, "train"), expected)
    said = capsys.readouterr().err
    assert said.count("Computed the features") == said.count("full, read-only") == 1
    assert not list(Path().rglob("*.rows*"))


@pytest.mark.parametrize("classes", [2, 4])
def test_a_fitted_head_is_close_to_the_true_posterior(classes):
    """Of normal clouds with a common spread, that is a softmax of a linear function."""
    random = np.random.default_rng(0)
    centres, labels = random.normal(size=(classes, 5)), np.arange(3000) % classes
    x = centres[labels] + random.normal(size=(3000, 5))
    true = scipy.special.softmax(x @ centres.T - (centres**2).sum(1) / 2, axis=1)
    features = 40 * x + 100
    problem = make_task("multiclass", "abcd"[:classes]).objective.head_problem(labels)
    (head,) = linear.fit_linear(
        problem, features, np.arange(3000) // 1000, np.ones((1, 3000), bool)
    )
    found = scipy.special.softmax(features @ head.kernel + head.bias, axis=1)
    assert np.abs(found - true).mean() < 0.015


def test_cross_validation_keeps_a_head_from_learning_noise():
    random = np.random.default_rng(0)
    features, labels = random.normal(size=(90, 200)), np.arange(90) % 2
    problem = make_task("multiclass", "ab").objective.head_problem(labels)
    (head,) = linear.fit_linear(problem, features, np.arange(90) // 30, np.ones((1, 90), bool))
    assert scipy.special.softmax(features @ head.kernel + head.bias, axis=1).max() < 0.6


def test_records_in_several_shards_have_the_features_of_their_files():
    files = sorted(support.write_photos("photos").glob("*/*"))
    for shard in range(3):
        with tf.io.TFRecordWriter(f"train-{shard}-of-3") as writer:
            for path in files[8 * shard : 8 * shard + 8]:
                found = (example := tf.train.Example()).features.feature
                found["image/encoded"].bytes_list.value.append(path.read_bytes())
                found["image/class/label"].int64_list.value.append(shard)
                writer.write(example.SerializeToString())
    features, photos = features_of()
    records = support.load(filenames="train-*", validation_fraction=0)["train"]
    expected = features.encode(photos, "train")
    shutil.rmtree(".cache")
    np.testing.assert_array_equal(features.encode(records, "train"), expected)


def test_padding_keeps_the_shape_on_a_field_that_normalises_to_zero():
    support.write_photos("photos", count=2)
    preprocessing = in_tensorflow(
        features_of("train_dataset={resize: pad, mean: 0.4}")[0].network.preprocessing
    )
    expected = np.full((8, 8, 3), 102)
    expected[2:6] = 200
    found = preprocessing.from_pixels(np.full((1, 20, 40, 3), 200, np.uint8))[0]
    np.testing.assert_array_equal(found, expected)
