"""Tests reading tags and numbers in the forms that people write them in."""

import csv
import dataclasses
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import classifier
from classifier.data.account import WrongLabelKind
from classifier.data.examples import Examples
from classifier.data.findings import findings
from classifier.data.holdout import folds_of, held_out
from classifier.data.sources.labels import cells
from classifier.data.splits import load_splits
from classifier.errors import UserError

NAMES = ("cat", "person", "sky")
SETS = [["cat"], ["cat", "person"], [], ["sky"], ["cat", "sky"], ["person", "sky"], list(NAMES)] * 2
SETS[-1] = ["person"]
HOT = np.array([[name in tags for name in NAMES] for tags in SETS], int)
PATHS = [f"images/{index:02}.png" for index in range(len(SETS))]
VALUES = [1234.5, -0.25, 3e-7, 12, *np.linspace(1.1, 9.7, 10).round(3).tolist()]


def png(index):
    Image.new("L", (4, 4), index).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


@pytest.fixture(autouse=True)
def _images():
    Path("data/images").mkdir(parents=True)
    for index, path in enumerate(PATHS):
        Path("data", path).write_bytes(png(index))


def load(task, given=None, **keys):
    keys = {"data_dir": "data", "validation_fraction": 0} | keys
    keys |= {"builder": "python"} if given is not None else {}
    return load_splits(
        classifier.ExperimentConfig(task=task, train_dataset=keys).datasets, given=given
    )


def table(header, rows, delimiter=",", name="data/labels.csv"):
    with open(name, "w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([header, *rows])
    return {}


def in_one_cell(write, delimiter=","):
    rows = [[path, write(tags)] for path, tags in zip(PATHS, SETS, strict=True)]
    return lambda: table(["image", "tags"], rows, delimiter)


def in_columns(no, yes):
    rows = [[path, *np.where(hot, yes, no)] for path, hot in zip(PATHS, HOT, strict=True)]
    return lambda: table(["image", *NAMES], rows)


def in_pairs():
    pairs = zip(PATHS, SETS, strict=True)
    return table(["image", "tag"], [[path, tag] for path, tags in pairs for tag in tags or [""]])


def json_lines():
    rows = ({"file": path, "labels": tags} for path, tags in zip(PATHS, SETS, strict=True))
    Path("data/labels.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return {}


def label_studio():
    def result(tags):
        return [{"from_name": "x", "type": "choices", "value": {"choices": tags}}] * bool(tags)

    tasks = [
        {"id": 1, "data": {"image": path}, "annotations": [{"result": result(tags)}]}
        for path, tags in zip(PATHS, SETS, strict=True)
    ]
    Path("data/images/new.png").write_bytes(png(99))
    tasks.append({"id": 2, "data": {"image": "images/new.png"}, "annotations": []})
    Path("data/export.json").write_text(json.dumps(tasks))
    return {}


def label_studios_csv():
    texts = [json.dumps({"choices": tags}) if len(tags) > 1 else "".join(tags) for tags in SETS]
    rows = [[1, 1, text, path] for path, text in zip(PATHS, texts, strict=True)]
    return table(["annotation_id", "annotator", "choice", "image"], rows)


def hub_parquet():
    rows = [{"image": png(i), "labels": np.flatnonzero(hot).tolist()} for i, hot in enumerate(HOT)]
    about = {"info": {"features": {"labels": {"feature": {"names": NAMES}, "_type": "Sequence"}}}}
    found = pa.Table.from_pylist(rows).replace_schema_metadata({"huggingface": json.dumps(about)})
    pyarrow.parquet.write_table(found, "all.parquet")
    return {"data_dir": "all.parquet"}


def records(kind, rows, **keys):
    def write():
        with tf.io.TFRecordWriter("all.tfrecord") as shard:
            for index, row in enumerate(rows):
                features = (example := tf.train.Example()).features.feature
                features["image/encoded"].bytes_list.value.append(png(index))
                getattr(features["image/class/label"], kind).value.extend(row)
                shard.write(example.SerializeToString())
        return {"data_dir": "all.tfrecord", **keys}

    return write


def tfds_of(feature, labels):
    def write():
        import tensorflow_datasets as tfds

        features = {"image": tfds.features.Image(), "wanted": feature(tfds.features)}
        rows = [(i, {"image": io.BytesIO(png(i)), "wanted": x}) for i, x in enumerate(labels)]
        tfds.dataset_builders.store_as_tfds_dataset(
            "things",
            "1.0.0",
            tfds.features.FeaturesDict(features),
            {"train": rows},
            data_dir=Path("tfds").resolve(),
            disable_shuffling=True,
        )
        return {"data_dir": "tfds", "name": "things"}

    return write


def frame(**columns):
    return lambda: {"given": pd.DataFrame({"path": PATHS, **columns})}


def arrays(labels):
    return lambda: {"given": (np.zeros((len(SETS), 4, 4), np.uint8), labels), "data_dir": None}


IDS = [np.flatnonzero(hot).tolist() for hot in HOT]
TAGGED = {
    "semicolons": in_one_cell(";".join),
    "spaces": in_one_cell(" ".join),
    "commas": in_one_cell(", ".join),
    "commas between semicolons": in_one_cell(",".join, ";"),
    "bars": in_one_cell("|".join, "\t"),
    "python": in_one_cell(str),
    "numpy": in_one_cell(lambda tags: str(np.array(tags))),
    "json": in_one_cell(json.dumps),
    "0 and 1": in_columns("0", "1"),
    "true and false": in_columns("FALSE", "TRUE"),
    "yes and no": in_columns("no", "Yes"),
    "pairs": in_pairs,
    "json lines": json_lines,
    "label studio": label_studio,
    "label studio's csv": label_studios_csv,
    "parquet": hub_parquet,
    "multi-hot records": records("int64_list", HOT.tolist(), class_names=NAMES),
    "records of ids": records("int64_list", IDS, class_names=NAMES),
    "records of names": records("bytes_list", [[t.encode() for t in tags] for tags in SETS]),
    "tfds list": tfds_of(lambda f: f.Sequence(f.ClassLabel(names=NAMES)), SETS),
    "tfds dict": tfds_of(
        lambda f: dict.fromkeys(NAMES, np.bool_), [{n: n in tags for n in NAMES} for tags in SETS]
    ),
    "frame of lists": frame(tags=SETS),
    "frame of sets": frame(tags=list(map(set, SETS))),
    "frame of columns": frame(**dict(zip(NAMES, HOT.T > 0, strict=True))),
    "lists": arrays(SETS),
    "arrays": arrays(pd.DataFrame(HOT, columns=NAMES)),
}


@pytest.mark.parametrize("form", TAGGED)
def test_tags_are_the_same_in_every_form_and_are_recognised(form):
    keys = TAGGED[form]()
    train = load("multilabel", **keys)["train"]
    assert train.class_names == NAMES and train.labels.tolist() == HOT.tolist()
    assert hint_of("task: multilabel", keys).is_clear


def hint_of(words, keys):
    """Reads the labels as classes, expects `words` in a warning or error, and returns the hint."""
    try:
        splits = load("multiclass", **keys)
    except WrongLabelKind as error:
        assert words in str(error)
        return error.hint
    assert any(words in finding for finding in findings(splits))
    return splits.account.hint


def numbers_as(write, delimiter=","):
    rows = [[path, write(value)] for path, value in zip(PATHS, VALUES, strict=True)]
    return lambda: table(["image", "weight"], rows, delimiter)


def with_commas(value):
    return f"{value:,}".translate(str.maketrans(",.", ".,"))


MEASURED = {
    "plain": numbers_as(str),
    "grouped": numbers_as("{:,}".format),
    "decimal commas": numbers_as(with_commas, ";"),
    "quoted decimal commas": numbers_as(with_commas),
    "records": records("float_list", [[value] for value in VALUES]),
    "tfds": tfds_of(lambda f: np.float32, VALUES),
    "frame": frame(weight=VALUES),
    "arrays": arrays(np.array(VALUES)),
}


@pytest.mark.parametrize("form", MEASURED)
def test_numbers_are_the_same_in_every_form_and_are_recognised(form):
    keys = MEASURED[form]()
    np.testing.assert_allclose(load("regression", **keys)["train"].labels[:, 0], VALUES, rtol=1e-7)
    assert hint_of("task: regression", keys).is_clear


@pytest.mark.parametrize(
    "names",
    [
        ["golden retriever", "labrador retriever", "pug", "fox terrier", "bull terrier"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "shark"],
        ["0", "1", "2", "3", "4"],
    ],
)
def test_classes_that_only_resemble_tags_or_numbers_stay_classes(names):
    table(["image", "label"], [[path, names[i % 4 % len(names)]] for i, path in enumerate(PATHS)])
    account = load("multiclass").account
    assert account.hint is None
    assert any("task: regression" in line for line in account.lines()) == names[0].isdigit()


def test_several_targets_and_splits_whose_values_differ():
    for name, part in (("train", slice(9)), ("test", slice(9, None))):
        rows = [[path, "x", v, -v] for path, v in zip(PATHS[part], VALUES[part], strict=True)]
        table(["image", "note", "b", "a"], rows, name=f"data/{name}.csv")
    splits = load("regression", label_column=["a", "b"])
    assert splits["test"].class_names == ("a", "b")
    assert splits["test"].labels.tolist() == [[-value, value] for value in VALUES[9:]]


@pytest.mark.parametrize("cell", ["heavy", "inf", "NaN", "", "1e40", "1,2,3"])
def test_what_is_no_number_is_named_by_its_row(cell):
    table(["image", "kg"], zip(PATHS, [*VALUES[:5], cell, *VALUES[6:]], strict=True))
    with pytest.raises(UserError, match=r"labels.csv:7: kg is"):
        load("regression")
    assert len(load("regression", ignore_labels=[cell])["train"]) == len(PATHS) - 1


def test_a_comma_that_may_be_either_is_not_guessed():
    rows = [[path, f"{index + 1},250"] for index, path in enumerate(PATHS)]
    table(["image", "kg"], rows)
    with pytest.raises(UserError, match="whether that mark is decimal"):
        load("regression")
    table(["image", "kg"], rows, ";")
    assert load("regression")["train"].labels[0] == 1.25
    for mark in ".,":  # 49 and 2,272 may be prices, or 49.0 and 2.272
        table(["image", "price"], zip(PATHS, ["49", f"2{mark}272"] * 7, strict=True), ";")
        with pytest.raises(UserError, match="whether that mark is decimal"):
            load("regression")


@pytest.mark.parametrize(
    ("task", "column", "words"),
    [
        ("regression", [-9999, -9999, *range(12)], "value -9999, far from"),
        ("multilabel", ["a;b", "a, b", "b"] * 4 + ["a", "NA"], "look like several: 'a, b'"),
        ("multilabel", ["1"] * 6 + ["0"] + ["?"] * 7, "more often empty than 0"),
    ],
)
def test_labels_that_are_probably_misread_get_a_warning(task, column, words):
    table(["image", "x"], zip(PATHS, column, strict=True))
    assert words in " ".join(findings(splits := load(task)))
    assert "NA" not in splits["train"].class_names


@given(st.floats(-1e12, 1e12), st.sampled_from(["", ",", "e", ",.2f"]), st.booleans())
def test_a_number_is_read_as_python_wrote_it(value, style, swaps):
    text = format(value, style)
    shown = text.translate(str.maketrans(",.", ".,")) if swaps else text
    assert cells.number(shown, "," if swaps else ".") == float(text.replace(",", ""))


def test_empty_cells_are_unknown_and_rules_apply_to_tags():
    marks = [["1", "", "0"], ["0", "0", ""], ["", "1", "1"], ["0", "0", "0"], ["", "", ""]]
    table(["image", "a", "b", "c"], [[path, *row] for path, row in zip(PATHS, marks, strict=False)])
    keys = {"data_dir": "data/labels.csv"}
    expected = [[1, -1, 0], [0, 0, -1], [-1, 1, 1], [0, 0, 0]]
    assert load("multilabel", **keys)["train"].labels.tolist() == expected
    train = load("multilabel", rename_labels={"c": "a"}, ignore_labels=["b"], **keys)["train"]
    assert train.class_names == ("a",) and train.labels[:, 0].tolist() == [1, -1, 1, 0]


def test_columns_that_never_say_no_are_refused():
    in_columns("", "1")()
    with pytest.raises(UserError, match="write 0 where"):
        load("multilabel", label_column=NAMES)


def test_a_space_in_a_tag_is_kept_where_something_else_separates_them():
    table(["image", "tag"], [[PATHS[0], "red hat"], [PATHS[0], "t shirt"], [PATHS[1], "red hat"]])
    assert load("multilabel", data_dir="data/labels.csv")["train"].class_names == (
        "red hat",
        "t shirt",
    )
    table(["image", "tags"], [[PATHS[0], "red hat+t shirt"], [PATHS[1], "red hat"]])
    train = load("multilabel", data_dir="data/labels.csv", label_separator="+")["train"]
    assert train.labels.tolist() == [[1, 1], [1, 0]]


def examples_of(labels):
    found = Examples.from_pixels(
        "", np.zeros((len(labels), 1, 1, 1), np.uint8), np.zeros(len(labels))
    )
    return dataclasses.replace(found, labels=labels)


@given(st.integers(0, 1000))
def test_rare_tags_and_the_range_of_values_are_on_both_sides(seed):
    random = np.random.default_rng(seed)
    tags = (random.random((200, 6)) < 0.3).astype(np.int8)
    tags[:, :3] = 0
    tags[random.permutation(200)[:9], np.repeat(range(3), 3)] = 1
    held, folds = held_out(examples_of(tags), 0.05), folds_of(examples_of(tags), 3)
    assert all(tags[side].any(0).all() for side in (held, ~held, *(folds == [[0], [1], [2]])))
    values = random.exponential(size=(200, 1))
    held, folds = held_out(examples_of(values), 0.02), folds_of(examples_of(values), 5)
    for side in (held, ~held, folds == 0, folds == 4):
        assert len(set(np.argsort(np.argsort(values[:, 0]))[side] // 20)) == 10
