"""Tests leaving out labels and images, merging classes, and grouping images."""

import collections
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import datasets
import forms
from classifier.data.examples import FACTS, Examples
from classifier.data.findings import findings
from classifier.data.holdout import held_out
from classifier.errors import UserError
from forms import png, put, table
from support import load

PHOTOS = forms.photos(("ant", "bee", "fly", "not sure"))


def counts(examples):
    return dict(collections.Counter(examples.class_names[label] for label in examples.labels))


def records(photos):
    forms.other_letter_case(photos)
    for split, named in (("train", True), ("validation", False)):
        datasets.write_records("data/train", f"shards/{split}", named=named)
    return "shards"


@pytest.mark.parametrize(
    "write", [forms.other_letter_case, forms.roboflow, forms.hub_shards, records]
)
def test_labels_are_ignored_and_merged_in_every_split(write):
    splits = load(data_dir=write(PHOTOS), ignore_labels="not sure", rename_labels={"fly": "bee"})
    assert counts(splits["train"]) == {"ant": 3, "bee": 6}
    assert counts(splits["validation"])["bee"] == 2 * counts(splits["validation"])["ant"]
    assert len(splits.account.unused["in ignore_labels"]) == sum(map(len, splits.values())) // 3


def test_a_misspelt_label_is_refused_and_an_absent_one_is_named(capsys):
    forms.class_folders(PHOTOS)
    with pytest.raises(UserError, match=r"ignore_labels: .*Did you mean 'not sure'"):
        load(data_dir="data", ignore_labels=["Not sure"])
    load(data_dir="data", rename_labels={"zebra": "ant"})
    assert "no image has the label 'zebra'" in capsys.readouterr().err


def test_excluded_images_are_not_even_read(capsys):
    forms.class_folders(PHOTOS)
    put("data/ant/broken.png", "<html>")
    lines = [
        "ant/broken.png",
        Path("data/ant/p000.png").resolve(),
        "p001",
        r"E:\old\data\fly\p002.png",
        "",
        "gone.png",
    ]
    put("exclude.txt", "\r\n".join(map(str, lines)).encode("utf-8-sig"))
    splits = load(data_dir="data", exclude="exclude.txt", validation_fraction=0)
    assert counts(splits["train"]) == {"ant": 4, "bee": 4, "fly": 4, "not sure": 5}
    assert len(splits.account.unused["in exclude"]) == 4
    assert "name no image: gone.png" in capsys.readouterr().err
    shutil.copy("data/ant/broken.png", "data/bee")
    with pytest.raises(UserError, match=r"exclude: broken\.png may be .*ant.*bee"):
        load(data_dir="data", exclude=["broken.png"])


def grouped(rows):
    labels, groups = np.array([label for label, _ in rows]), np.array([g for _, g in rows], object)
    return Examples("x", (), labels, groups, np.zeros(len(rows), FACTS), groups, groups=groups)


@given(
    st.lists(st.tuples(st.integers(0, 3), st.sampled_from("abcdefghij")), min_size=1),
    st.floats(0.01, 0.99),
)
def test_no_group_is_on_both_sides_and_every_class_is_trained(rows, fraction):
    examples = grouped(rows)
    try:
        held = held_out(examples, fraction)
    except UserError:
        assert len(set(examples.groups)) <= len(set(examples.labels))
        return
    assert held.any() and not set(examples.groups[held]) & set(examples.groups[~held])
    assert set(examples.labels[~held]) == set(examples.labels)


@given(st.randoms(use_true_random=True))
def test_adding_images_moves_no_group(draw: random.Random):
    rows = [(draw.randrange(3), f"patient {draw.randrange(200)}") for _ in range(900)]
    before, after = held_out(grouped(rows[:500]), 0.2), held_out(grouped(rows), 0.2)
    assert before.tolist() == after[:500].tolist() and 0.1 < after.mean() < 0.3


def test_groups_come_from_a_column_or_a_pattern_and_check_points_to_the_column():
    rows = [
        [f"s{n % 12}_{n}.png", "ab"[n // 12 % 2], n % 12, n // 12 % 2, n * 1.5] for n in range(96)
    ]
    for number, row in enumerate(rows):
        put(f"data/{row[1]}/{row[0]}", png(number))
    table("data/about.csv", ["file", "label", "sender_id", "class_id", "kg"], rows)
    for place in ("data", "data/about.csv"):
        (line,) = findings(load(data_dir=place))
        assert line.endswith("train_dataset.group_column: sender_id")
        for keys in ({"group_column": "sender_id"}, {"group_pattern": r"^s(\d+)"}):
            splits = load(data_dir=place, **keys)
            train, held = ({Path(n).name.split("_")[0] for n in s.names} for s in splits.values())
            assert held and not train & held and not list(findings(splits))
    with pytest.raises(UserError, match="finds no group in"):
        load(data_dir="data", group_pattern="^s1")
    splits = load(
        {"data_dir": "data/about.csv", "group_column": "sender_id"},
        data_dir="data",
        group_column="sender_id",
    )
    assert any("own validation split shares groups" in line for line in findings(splits))
