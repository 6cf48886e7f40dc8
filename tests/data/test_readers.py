"""Tests arrays in files, lists of attributes, seeking in WebDataset, and damaged files."""

from pathlib import Path

import numpy as np
import pytest

import forms
from classifier.data import manifest, samples
from classifier.errors import UserError
from classifier.runtime.stores.disk import LocalFiles
from damaged import DAMAGED, damage
from packed_forms import ARRAYS, IMAGES, LABELS, PARTS, a_column_for_each_pixel, attributes
from support import load


@pytest.mark.parametrize("name", ARRAYS)
def test_arrays_in_a_file_give_their_pixels_labels_and_splits(name):
    splits = load(data_dir=ARRAYS[name]())
    for split, part in PARTS.items():
        np.testing.assert_array_equal(splits[split].images, IMAGES[part])
        np.testing.assert_array_equal(splits[split].labels, LABELS[part])


def test_a_row_of_pixels_in_an_unknown_split_is_not_dropped():
    path = Path(ARRAYS["pixels_in_one_cell"]())
    path.write_text(path.read_text().replace("Training", "Trainig", 1))
    with pytest.raises(UserError, match=r"faces\.csv:2: the split 'Trainig'"):
        load(data_dir=path)


def test_a_competitions_test_pixels_have_no_labels():
    a_column_for_each_pixel()
    rows = ([number, *image.ravel()] for number, image in enumerate(IMAGES))
    forms.table("data/digits_test.csv", ["id", *(f"pixel{n}" for n in range(16))], rows)
    assert list(load(data_dir="data")) == ["train", "validation"]


@pytest.mark.parametrize(
    "form", [(), ("a.txt", "file red round\n", " "), ("a.csv", "id,red,round\n", ",")]
)
def test_minus_one_beside_one_means_that_a_tag_is_absent(form):
    keys = {"data_dir": attributes(*form), "validation_fraction": 0}
    train = load(task="multilabel", **keys)["train"]
    assert train.class_names == ("red", "round")
    assert train.labels.tolist() == [[n % 2, int(n % 3 > 0)] for n in range(9)]


def test_minus_one_beside_zero_is_refused():
    forms.flat(photos := forms.photos()[:3])
    forms.table("t.csv", ["file", "a", "b"], ([p.name, n - 1, 1] for n, p in enumerate(photos)))
    with pytest.raises(UserError, match="a is '-1'"):
        load(task="multilabel", data_dir="t.csv", label_column=["a", "b"])


def test_a_resume_of_webdataset_seeks_to_an_image_and_reads_no_more(monkeypatch):
    keys, photos = forms.write("webdataset", forms.photos())
    first = load(**keys, validation_fraction=0)
    again = load(**keys, validation_fraction=0, known=list(map(manifest.encode, first.values())))
    assert manifest.fingerprint(again["train"]) == manifest.fingerprint(first["train"])
    assert not list(Path(".cache").rglob("*.png"))
    lengths, read_range = [], LocalFiles.read_range
    monkeypatch.setattr(LocalFiles, "read_range", lambda *x: lengths.append(x[3]) or read_range(*x))
    (file,) = samples.files_of(again["train"], np.array([4]))
    assert (file, lengths) == (photos[8].data, [len(file)])


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("encoding", ["utf-8", "UTF-8", "utf8"])
def test_a_row_of_pixels_that_is_not_utf8_gives_an_error_and_no_traceback(encoding):
    header = ",".join(["label", *(f"pixel{number}" for number in range(784))])
    Path("train.csv").write_bytes(f"{header}\n1{',0' * 784}\n".encode() + b"1,\x8e,3\n")
    with pytest.raises(UserError, match="can't decode byte 0x8e"):
        load(data_dir="train.csv", encoding=encoding)


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_file_gives_examples_or_a_short_error(name):
    for message in damage(name, rounds=12):
        assert message is None or 20 < len(message) < 2000
