import io
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import forms
from classifier.config.dataset import TrainDataset
from classifier.data import manifest, samples
from classifier.data.batching.pipeline import Pipeline
from classifier.data.images import formats
from classifier.data.sources import parquet
from classifier.errors import UserError
from support import load

NAMES = ["fly", "ant", "bee"]
PHOTOS = [forms.Photo(str(n), NAMES[n % 3], "train", forms.png(n)) for n in range(90)]


def pixels(data):
    return np.asarray(Image.open(io.BytesIO(data)))


@pytest.mark.slow
@pytest.mark.parametrize("is_regrouped", [False, True])
def test_streamed_batches_hold_each_rows_own_image_and_a_resume_is_a_seek(
    is_regrouped, monkeypatch
):
    Image.fromarray(pixels(PHOTOS[7].data)).save(tiff := io.BytesIO(), "TIFF")
    stored = [p._replace(data=tiff.getvalue()) if p.stem == "7" else p for p in PHOTOS]
    forms.parquet("data/train-00000-of-00002.parquet", stored[:70], NAMES, rows=50)
    forms.parquet("data/train-00001-of-00002.parquet", stored[70:], NAMES, rows=7)
    if is_regrouped:
        monkeypatch.setattr(parquet, "_MAX_GROUP_ROWS", 10)
        monkeypatch.setattr(parquet, "_MAX_GROUP_BYTES", 10)
    examples = load(data_dir="data", validation_fraction=0, cache_dir="cache")["train"]
    assert (examples.class_names, Path("cache").exists()) == (tuple(NAMES), is_regrouped)
    options = TrainDataset(
        image_size=6, num_channels=3, mean=0, std=1, cache=False, augmenter="none"
    )

    def batches(first):
        made = Pipeline(examples, options).for_training(
            tf.distribute.InputContext(), seed=0, batch=10, first_step=first
        )
        return [
            (image.tobytes(), NAMES[label])
            for batch in made.take(9 - first).as_numpy_iterator()
            for image, label in zip(batch["images"], batch["labels"], strict=True)
        ]

    assert sorted(whole := batches(0)) == sorted(
        (pixels(p.data).tobytes(), p.label) for p in PHOTOS
    )
    assert batches(6) == whole[60:]
    assert samples.files_of(examples, np.array([80, 3])) == [PHOTOS[80].data, PHOTOS[3].data]


def test_a_resume_reads_no_image_again(monkeypatch):
    forms.parquet("a.parquet", PHOTOS, NAMES)
    first = load(data_dir="a.parquet", ignore_labels="ant")
    monkeypatch.setattr(formats, "check", None)
    again = load(
        known=list(map(manifest.encode, first.values())), data_dir="a.parquet", ignore_labels="ant"
    )
    assert manifest.fingerprint(again["train"]) == manifest.fingerprint(first["train"])


def test_shards_without_labels_and_bad_rows_are_accounted_for():
    forms.parquet(
        "data/default/train/0000.parquet", [*PHOTOS, PHOTOS[0]._replace(data=b"?")], NAMES
    )
    forms.parquet("data/default/test/0000.parquet", [p._replace(label="") for p in PHOTOS], NAMES)
    with pytest.raises(UserError, match=r"0000\.parquet#90/0\.png: is not an image"):
        load(data_dir="data")
    unused = load(data_dir="data", on_bad_image="skip").account.unused
    assert {why: len(rows) for why, rows in unused.items()} == {
        "test images without labels": 90,
        "unreadable": 1,
    }


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["train-00000-of-00002"], "has 1 of the 2 shards"),
        (["small/train", "large/train"], "more than one data set"),
    ],
)
def test_a_wrong_set_of_shards_is_named(paths, message):
    for path in paths:
        forms.parquet(f"data/{path}.parquet", PHOTOS, NAMES)
    with pytest.raises(UserError, match=message):
        load(data_dir="data")


def test_shards_and_archives_may_be_in_a_bucket(store):
    forms.hub_shards(photos := forms.photos())
    forms.mac_zip(photos)
    store.upload(".", "all")
    for name in ("data", "photos.zip"):
        here, there = (load(data_dir=place)["train"] for place in (name, f"gs://bucket/all/{name}"))
        assert manifest.fingerprint(here) == manifest.fingerprint(there)
