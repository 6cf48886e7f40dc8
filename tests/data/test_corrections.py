"""Tests which rows of `train_dataset.corrections` are applied, and which are refused."""

from pathlib import Path

import pytest

import support
from classifier.errors import UserError


def load(*rows, **keys):
    for split in ("train", "test"):
        support.write_photos(f"photos/{split}", ("shirt", "red"), count=4)
    Path("fix.csv").write_text("\n".join(["path,action,label", *rows]))
    return support.load(data_dir="photos", corrections="fix.csv", validation_fraction=0, **keys)


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (["train/red/1.png,delete,"], r"fix\.csv:2: should have"),
        (["train/red/1.png,relabel,Shirts"], r"fix\.csv:2: .*Did you mean 'shirt'.*new_labels"),
        (["train/red/0.jpg,exclude,", "train/red/1.png,relabel,hsrt"], r"fix\.csv:3: .*'hsrt'"),
        (["test/red/1.png,relabel,hat"], r"fix\.csv:2: .*'hat'"),
        (["train/red/1.png,relabel,"], r"fix\.csv:2: the label is empty"),
        (["red/1.png,relabel,shirt"], r"fix\.csv:2: red/1\.png may be"),
        (["/elsewhere/red/1.png,relabel,shirt"], "names none of these images"),
        (["train/red/1.png,relabel,shirt", "train/red/1.png,relabel,red"], r"csv:3: .*csv:2 "),
        (["train/red/1.png,exclude,", "photos/train/red/1.png,relabel,shirt"], r"csv:2: .*csv:3 "),
    ],
)
def test_a_row_that_cannot_be_meant_is_refused_by_its_line(rows, words):
    with pytest.raises(UserError, match=words):
        load(*rows)


def test_a_new_class_is_taken_once_it_is_listed_and_has_training_images():
    rows = ["train/red/1.png,relabel,skirt"] * 2 + ["test/red/1.png,relabel,skirt"]
    splits = load(
        *rows, "test/red/0.jpg,exclude,", "test/red/2.jpg,relabel,red", new_labels="skirt"
    )
    assert splits["train"].class_names == ("red", "shirt", "skirt")
    assert (splits["train"].class_counts(), splits["test"].class_counts()) == ([3, 4, 1], [2, 4, 1])
    assert list(splits["test"].names[splits["test"].is_corrected]) == ["red/1.png"]
    assert (splits["train"].left_out, splits["test"].left_out) == (0, 1)
    with pytest.raises(UserError, match=r"fix\.csv:2: .*not trained on"):
        load(rows[2], new_labels="skirt")
    with pytest.raises(UserError, match=r"new_labels: no row .* hat"):
        load(*rows, new_labels=["skirt", "hat"])
