"""Tests the digits, IDX files and class folders, and the validation split that is held out."""

import gzip
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from sklearn.datasets import load_digits

from classifier.data import manifest
from classifier.data.sources import probe
from classifier.errors import UserError
from support import load, write_photos


def write_idx(path, array, zipped=False):
    data = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
    Path(path).write_bytes(gzip.compress(data) if zipped else data)


def test_digits_are_scikit_learns_at_full_range():
    found, source = load(validation_fraction=0)["train"], load_digits()
    np.testing.assert_allclose(found.images[..., 0] / 255, source.images / 16, atol=0.002)
    assert [found.class_names[label] for label in found.labels] == [str(t) for t in source.target]


@pytest.mark.parametrize(("zipped", "ending"), [(False, ""), (True, ".gz"), (False, ".gz")])
def test_idx_files_are_found_and_read(zipped, ending):
    pixels = np.random.default_rng(0).integers(0, 256, (12, 5, 4), np.uint8)
    for prefix, part in (("train", slice(0, 9)), ("t10k", slice(9, 12))):
        write_idx(f"{prefix}-images-idx3-ubyte{ending}", pixels[part], zipped)
        write_idx(
            f"{prefix}-labels.idx1-ubyte{ending}", np.arange(12, dtype="u1")[part] % 3, zipped
        )
    splits = load(data_dir=".", validation_fraction=0)
    np.testing.assert_array_equal(splits["train"].images[..., 0], pixels[:9])
    np.testing.assert_array_equal(splits["test"].images[..., 0], pixels[9:])
    assert splits["test"].labels.tolist() == [0, 1, 2]
    assert set(load({"split": "test"}, data_dir=".")) == {"train", "validation"}


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (struct.pack(">HBBI", 0, 8, 1, 4) + b"\0\1", "cut off"),
        (struct.pack(">HBBI", 0, 8, 1, 2) + b"\0\1", "2 labels for the 4 images"),
        (struct.pack(">HBB3I", 0, 8, 3, *[2**20] * 3), "8 GiB"),
        (b"<html>Not found", "not an IDX file"),
    ],
)
def test_a_bad_idx_file_is_named(labels, expected):
    write_idx("train-images-idx3-ubyte", np.zeros((4, 2, 2), np.uint8))
    Path("train-labels-idx1-ubyte").write_bytes(labels)
    with pytest.raises(UserError, match=f"train-labels-idx1-ubyte: .*{expected}"):
        load(data_dir=".")


def test_split_folders_are_found_and_labels_go_by_name():
    write_photos("data/Train", count=3)
    write_photos("data/valid", ["red"], count=2)
    write_photos("data/test", ["green"], count=1)
    splits = load(data_dir="data")
    assert {name: s.labels.tolist() for name, s in splits.items()} == {
        "train": [0, 0, 0, 1, 1, 1, 2, 2, 2],
        "validation": [2, 2],
        "test": [1],
    }
    write_photos("data/valid", ["purple"], count=1)
    with pytest.raises(UserError, match=r"valid: has classes .* lacks: purple"):
        load(data_dir="data")


def test_a_class_may_be_called_train():
    write_photos("data", ["bus", "train"], count=2)
    assert load(data_dir="data")["train"].class_names == ("bus", "train")


def test_litter_changes_nothing():
    photos = write_photos("photos", count=2)
    clean = manifest.fingerprint(load(data_dir="photos", validation_fraction=0)["train"])
    for name in ("red/Thumbs.db", "red/._0.jpg", "red/notes.txt", "__MACOSX/red/0.jpg", "README"):
        (photos / name).parent.mkdir(parents=True, exist_ok=True)
        (photos / name).write_text("litter")
    (photos / "red/loop").symlink_to("..")
    assert manifest.fingerprint(load(data_dir="photos", validation_fraction=0)["train"]) == clean


def test_all_bad_images_are_named_at_once():
    photos = write_photos("photos", count=2)
    (photos / "red/0.jpg").write_bytes((photos / "red/0.jpg").read_bytes()[:-80])
    (photos / "blue/1.png").write_text("<html>")
    (photos / "green/gone.jpg").symlink_to("nowhere")
    with pytest.raises(UserError, match=r"(?s)blue/1\.png.*green/gone\.jpg.*red/0\.jpg"):
        load(data_dir="photos")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"data_dir": "nowhere"}, "data_dir: .*nowhere does not exist"),
        ({"data_dir": "photos/red"}, "has no images in class folders"),
        ({"data_dir": "photos", "num_classes": 5}, "num_classes: is 5, but .* has 3"),
        ({"builder": "folder"}, "data_dir: the folder builder needs it"),
    ],
)
def test_a_wrong_folder_is_explained(options, expected):
    write_photos("photos", count=1)
    with pytest.raises(UserError, match=expected):
        load(**options)


def test_adding_photos_moves_none_across_the_split():
    write_photos("photos", count=30)
    before = load(data_dir="photos", validation_fraction=0.3)
    write_photos("photos", count=60)
    after = load(data_dir=shutil.move("photos", "moved"), validation_fraction=0.3)
    assert all(set(before[name].names) < set(after[name].names) for name in ("train", "validation"))
    assert 0.2 < len(after["validation"]) / 180 < 0.4


@pytest.mark.parametrize("fraction", [0.0001, 0.9999])
def test_every_class_is_trained_and_one_of_two_or_more_is_validated(fraction):
    write_photos("photos", ["blue", "green"], count=2)
    write_photos("photos", ["red"], count=1)
    splits = load(data_dir="photos", validation_fraction=fraction)
    assert (splits["train"].labels.tolist(), splits["validation"].labels.tolist()) == (
        [0, 1, 2],
        [0, 1],
    )


def test_a_manifest_spares_reading_unchanged_files_and_names_changed_ones(monkeypatch):
    photos = write_photos("photos", count=2)
    stored = manifest.encode(load(data_dir="photos", validation_fraction=0)["train"])
    shutil.copy(photos / "blue/0.jpg", photos / "red/0.jpg")
    (photos / "green/1.png").rename(photos / "green/2.png")
    read, inspect = [], probe._inspect
    monkeypatch.setattr(
        probe, "_inspect", lambda p, *c: read.append(Path(p).name) or inspect(p, *c)
    )
    now = load(known=[stored], data_dir="photos", validation_fraction=0)["train"]
    assert sorted(read) == ["0.jpg", "2.png"]
    assert manifest.describe_change(stored, now) == (
        "1 added (green/2.png), 1 removed (green/1.png), 1 changed (red/0.jpg)"
    )
