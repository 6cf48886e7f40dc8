import struct
from pathlib import Path

import fsspec
import numpy as np
import pytest
import tensorflow as tf

from classifier.data import manifest
from classifier.data.sources import shards
from classifier.errors import UserError
from datasets import photos_in, write_records, write_tfds
from support import load, write_photos


@pytest.fixture(autouse=True)
def _photos(_in_empty_folder):
    write_photos("photos", count=25)


def classes(examples):
    return [examples.class_names[label] for label in examples.labels]


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_any_records_are_read_by_seeking(compression):
    write_records("photos", "data/train", keys=("x", "y"), compression=compression, shards=3)
    found = load(data_dir="data", image_key="x", label_key="y", validation_fraction=0.3)["train"]
    photos = [photos_in("photos")[0][int(name)] for name in found.names]
    assert found.labels.tolist() == [label for _, label in photos]
    ids = np.random.default_rng(0).integers(0, len(found), (5, 6))
    read = found.shards.images(*found.shards.read(tf.constant(found.images), ids)).numpy()
    assert read.tolist() == [[photos[index][0].read_bytes() for index in row] for row in ids]


def test_the_index_is_made_once(monkeypatch):
    write_records("photos", "data/train")
    first = load(data_dir="data")
    monkeypatch.delattr(shards, "_inspect")
    again = load(known=[manifest.encode(split) for split in first.values()], data_dir="data")
    np.testing.assert_array_equal(again["train"].images, first["train"].images)


def test_labels_that_start_at_1_are_announced_and_apply_to_the_other_splits(capsys):
    write_records("photos", "data/train", first=1)
    write_records(write_photos("few", ["a"], count=2), "data/validation", first=2)
    splits = load(data_dir="data", class_names=["blue", "green", "red"])
    assert "1 is taken for the first class" in capsys.readouterr().err
    assert classes(splits["train"])[::25] == ["blue", "green", "red"]
    assert classes(splits["validation"]) == ["green", "green"]
    assert load(data_dir="data", first_label=0)["validation"].labels.tolist() == [2, 2]


def test_names_in_the_records_are_the_classes():
    write_records("photos", "data/train", first=1, named=True)
    write_records(write_photos("few", ["red"], count=2), "data/val", named=True)
    assert load(data_dir="data")["validation"].labels.tolist() == [2, 2]


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip(path):
    data = bytearray(path.read_bytes())
    data[500] ^= 1
    path.write_bytes(data)


def lengthen(path):
    path.write_bytes(path.read_bytes() + struct.pack("<Q", 2**40) * 2)


@pytest.mark.parametrize(
    ("written", "damage", "options", "expected"),
    [
        ({}, cut, {}, "train-00001-of-00002: is cut off"),
        ({"compression": "GZIP"}, cut, {}, "train-00001-of-00002: is cut off"),
        ({}, flip, {}, "train-00001-of-00002: is cut off or damaged"),
        ({}, lengthen, {}, "limit of 512 MiB"),
        ({}, Path.unlink, {}, "has 1 of the 2 shards of train"),
        ({}, None, {"filenames": "eval-*"}, r"eval-\* matches nothing"),
        ({"keys": ("x", "y")}, None, {}, "Set image_key to one of x, y"),
        ({"first": 2}, None, {}, "may be 0 or 1. Set train_dataset.first_label"),
        ({}, None, {"first_label": 1}, "labels run from 0 to 2"),
    ],
)
def test_what_is_wrong_with_records_is_named(written, damage, options, expected):
    write_records("photos", "data/train", **written)
    if damage:
        damage(Path("data/train-00001-of-00002"))
    with pytest.raises(UserError, match=expected):
        load(data_dir="data", **options)


def test_a_tfds_set_is_read_by_name_or_folder_with_its_slices(monkeypatch):
    import tensorflow_datasets as tfds

    builder = write_tfds({"train": "photos"}, "tfds", monkeypatch)
    splits = load(
        {"split": "train[80%:]"}, name="photos:1.*.*", data_dir="tfds", split="train[:80%]"
    )
    assert (len(splits["train"]), splits["train"].class_names) == (60, ("blue", "green", "red"))
    theirs = builder.as_dataset(split="train[80%:]", decoders={"photo": tfds.decode.SkipDecoding()})
    ours = splits["validation"]
    images = ours.shards.images(*ours.shards.read(tf.constant(ours.images), tf.range(15))).numpy()
    assert set(zip(images, ours.labels, strict=True)) == {
        (e["photo"], e["kind"]) for e in tfds.as_numpy(theirs)
    }
    assert len(load(data_dir="tfds/photos/1.0.0", validation_fraction=0)["train"]) == 75
    fsspec.filesystem("memory").put("tfds", "/sets/tfds", recursive=True)
    in_store = load(name="photos", data_dir="memory://sets/tfds", split="train[:80%]")["train"]
    local = load(name="photos", data_dir="tfds", split="train[:80%]")["train"]
    assert manifest.fingerprint(in_store) == manifest.fingerprint(local)
    assert in_store.class_names == local.class_names
    with pytest.raises(UserError, match="no such split"):
        load(name="photos", data_dir="tfds", split="extra")
    with pytest.raises(UserError, match="Set download: true"):
        load(name="photos", data_dir="empty")

    monkeypatch.setattr(tfds, "builder", lambda name, data_dir: type(builder)(data_dir=data_dir))
    assert (
        len(load(name="photos", data_dir="empty", download=True, validation_fraction=0)["train"])
        == 75
    )
