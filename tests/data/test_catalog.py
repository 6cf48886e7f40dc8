"""Tests listing images that have few labels or none, and keeping a model's labels out of scores."""

import os
from pathlib import Path

import numpy as np
import pytest

import classifier
import support
from classifier.data import catalog, holdout
from classifier.errors import UserError


def listed(files, classes=(), data="d", **keys):
    """Returns each image's labels by its name, with None for no label. No image is a real one."""
    for path, text in (files if isinstance(files, dict) else dict.fromkeys(files, "")).items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)
    config = classifier.ExperimentConfig(train_dataset={"data_dir": data, **keys})
    images = catalog.list_images(config, classes)
    return {os.path.relpath(path, "d"): images.labels.get(path) for path in images.paths}


@pytest.mark.parametrize(
    ("expected", "classes"),
    [
        ({"1.jpg": None, "sub/2.jpg": None}, ()),
        ({"train/1.jpg": None, "test/1.jpg": None}, ()),
        ({"cat/1.jpg": ("cat",), "dog/1.jpg": ("dog",), "1.jpg": None, "to sort/1.jpg": None}, ()),
        ({"2023/1.jpg": None, "2024/1.jpg": None}, ("cat", "dog")),
        ({"Cat/1.jpg": ("cat",), "misc/1.jpg": None}, ("cat", "dog")),
    ],
)
def test_folders_are_labels_unless_the_classes_say_otherwise(expected, classes):
    assert listed([*(f"d/{name}" for name in expected), "d/notes.txt"], classes) == expected


def test_a_table_may_have_blanks_and_a_models_labels_are_not_taken():
    files = dict.fromkeys([f"d/{index}.jpg" for index in range(5)], "")
    files["d/t.csv"] = "path,label,source\n0.jpg,a,person\n1.jpg,,\n2.jpg,b,model\n"
    expected = {"0.jpg": ("a",), "1.jpg": None, "2.jpg": None}
    assert listed(files, data="d/t.csv") == expected
    assert listed(files, exclude=["4.jpg"]) == expected | {"3.jpg": None}


def test_added_images_leave_the_random_order_of_the_others_alone():
    before = list(listed([f"d/{index}.jpg" for index in range(20)]))
    after = list(listed([f"d/new/{index}.jpg" for index in range(20)]))
    assert [name for name in after if name in before] == before != sorted(before)


def write_sources(sources, extra=lambda index: ""):
    colours = support.write_pile(count=len(sources))
    rows = [f"photos/{i}.png,{colours[f'{i}.png']},{x}{extra(i)}\n" for i, x in enumerate(sources)]
    Path("t.csv").write_text("".join([f"path,label,source{extra('header')}\n", *rows]))


@pytest.mark.parametrize(
    "keys",
    [{"validation_fraction": 0.5}, {"fold": [1, 3]}, {"fold": [2, 3], "split_by": "content"}],
)
def test_only_peoples_labels_are_held_out_and_a_models_are_all_trained_on(keys):
    write_sources(["person"] * 9 + ["model"] * 30)
    splits = support.load(data_dir="t.csv", **keys)
    assert set(splits["validation"].columns["source"]) == {"person"}
    assert all(splits["validation"].class_counts())
    assert splits["train"].is_model_labelled.sum() == 30


def test_a_sample_takes_peoples_labels_first():
    write_sources(["model"] * 30 + ["person"] * 9)
    train = support.load(data_dir="t.csv", validation_fraction=0)["train"]
    assert np.sum(~train.is_model_labelled[holdout.sample_by_content(train, 12)]) == 9


def test_a_test_split_loses_a_models_labels_and_may_not_be_all_of_them():
    def split(index):
        return ",split" if index == "header" else (",train" if index < 6 else ",test")

    write_sources(["person"] * 8 + ["model"] * 4, split)
    assert len(support.load(data_dir="t.csv")["test"]) == 2
    write_sources(["person"] * 6 + ["model"] * 6, split)
    with pytest.raises(UserError, match="a model gave all of its test labels"):
        support.load(data_dir="t.csv")


def test_images_that_are_not_labelled_yet_get_no_warning():
    write_sources(["person"] * 6)
    support.write_pile(prefix="later")
    assert list(support.load(data_dir="t.csv").account.warnings()) == []


def test_a_column_of_other_sources_means_nothing():
    write_sources(["model", "mannequin"] * 6)
    assert not support.load(data_dir="t.csv")["train"].is_model_labelled.any()
