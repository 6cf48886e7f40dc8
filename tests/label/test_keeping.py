"""Tests that no label is lost, between the store, the table and the user's edits of the table."""

import csv
import re
import shlex
import shutil
import sqlite3
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import support
from classifier import cli
from classifier.data.prepared import PreparedData
from classifier.errors import UserError
from classifier.runtime.stores.disk import LocalFiles
from classifier.workflows.auto.request import Request
from classifier.workflows.label import edits, jobs

HOSTILE = ["=1+1", "<b>&\"x\", 'y'", "-5", "ねこ", "a;b|c", "@x", '{"choices": 1}']


def table():
    with open("labels.csv", encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def as_auto_reads(project):
    """Reads the data of the command that the page shows."""
    flags = cli.parse(shlex.split(project.auto_command())[1:])
    return Request(flags.data, 1, None, flags.set).read(PreparedData())


def texts(examples):
    return {Path(examples.path(i)).name: examples.label_text(i) for i in range(len(examples))}


def test_auto_reads_hostile_names_as_typed_and_no_cell_is_a_formula(labelling):
    support.write_pile(".", len(HOSTILE), prefix="=a, ")
    labels = {f"=a, {index}.png": name for index, name in enumerate(HOSTILE)}
    project = labelling.open(".")
    labelling.give(labels)
    assert table()[0] == ["path", "label", "source"]
    assert not any(cell.startswith(("=", "@")) for row in table() for cell in row)
    assert texts(as_auto_reads(project)["train"]) == labels
    labelling.open(".")
    assert labelling.labels() == labels and labelling.project.destination.news is None


def test_tags_from_an_archive_reach_auto(labelling):
    support.write_pile(count=4)
    shutil.make_archive("photos", "zip", "photos")
    project = labelling.open("photos.zip", None, "task=multilabel")
    labelling.give({"0.png": ["a b", "c"], "1.png": [], "2.png": ["c"], "3.png": "(unusable)"})
    assert texts(as_auto_reads(project)["train"]) == {"0.png": "a b;c", "1.png": "", "2.png": "c"}
    with pytest.raises(UserError, match="several tags, or none, on 2 images"):
        edits.allow_tags(labelling.store, False)
    with pytest.raises(UserError, match="labels of other data"):
        labelling.open("photos")


def test_the_datas_own_splits_and_groups_stay_in_the_table(labelling):
    for split in ("train", "test"):
        support.write_photos(f"photos/{split}", ("red", "blue"), count=2, seed=len(split))
    support.write_pile("photos/train/unlabelled", 1, prefix="7")
    project = labelling.open("photos", None, r"train_dataset.group_pattern=(\d)\w*\.")
    labelling.give({"train/unlabelled/70.png": "red", "test/red/0.jpg": "blue"})
    splits = as_auto_reads(project)
    assert sorted(splits["train"].groups) == ["0", "0", "1", "1", "7"]
    assert splits["test"].class_counts() == [3, 1]
    assert project.snapshot().label_count == 5  # The model never learns from the test split.


def test_every_step_can_be_undone_after_a_restart(labelling):
    support.write_pile(count=6)
    labelling.open()
    random, history = np.random.default_rng(0), []
    for _ in range(30):
        store = labelling.store
        state = (labelling.labels(), store.vocabulary.names)
        before = store.last_change()
        if store.vocabulary.names and random.random() < 0.3:
            old, new = random.choice(store.vocabulary.names), random.choice(list("abcde"))
            edits.rename_class(store, str(old), str(new))
            assert labelling.labels() == {k: new if v == old else v for k, v in state[0].items()}
        else:
            choices = ["a", "b", "c", "(skipped)", "(unusable)", "(unlabelled)"]
            labelling.give({f"{i}.png": str(random.choice(choices)) for i in random.choice(6, 2)})
        if store.last_change() != before:
            history.append(state)
    labelling.open()
    for state in reversed(history):
        labelling.store.undo(labelling.store.last_change().number)
        assert (labelling.labels(), labelling.store.vocabulary.names) == state
    assert labelling.store.last_change() is None


def test_another_tab_neither_revives_a_class_nor_repeats_a_change(labelling):
    support.write_pile()
    labelling.open("photos", "cat,dog")
    labelling.give({"0.png": "cat"}, key="first")
    first = labelling.store.last_change().number
    edits.rename_class(labelling.store, "cat", "lion")
    labelling.give({"0.png": "DOG", "1.png": "cat"})
    labelling.give({"0.png": "cat"}, key="first")
    with pytest.raises(UserError, match="Another tab"):
        labelling.store.undo(first)
    labelling.open("photos", "cat,dog")
    assert labelling.labels() == {"0.png": "dog", "1.png": "lion"}
    assert labelling.store.vocabulary.names == ("lion", "dog")


def test_a_request_with_one_wrong_name_saves_nothing(labelling):
    support.write_pile()
    labelling.open()
    for name in ("", "a\nb", "x" * 201, "unlabeled"):
        with pytest.raises(UserError):
            labelling.give({"0.png": "cat", "1.png": name})
    assert labelling.labels() == {} and labelling.store.vocabulary.names == ()


@pytest.mark.parametrize("is_running", [True, False])
def test_a_spreadsheets_edits_are_read_and_its_columns_kept(labelling, is_running):
    support.write_pile()
    labelling.open()
    labelling.give({"0.png": "cat", "1.png": "cat", "2.png": "dog", "3.png": "dog"})
    edited = (
        "note;path;label;source\r\nblurry;photos/2.png;dog;person\r\n;photos/0.png;niño;person\r\n"
        ";photos\\5.png;cat;\r\n;photos/3.png;dog;person\r\n"
    ).encode("utf-8-sig")
    Path("labels.csv").write_bytes(edited)
    labelling.project.destination.sync() if is_running else labelling.open()
    assert labelling.labels() == {"0.png": "niño", "2.png": "dog", "3.png": "dog", "5.png": "cat"}
    assert Path("labels.csv").read_bytes() == edited
    labelling.open()
    labelling.give({"6.png": "dog"})
    assert table()[:3] == [
        ["path", "label", "source", "note"],
        ["photos/2.png", "dog", "person", "blurry"],
        ["photos/0.png", "niño", "person", ""],
    ]
    assert len(table()) == 6


def test_saving_an_old_copy_of_the_table_again_and_again_loses_no_newer_change(labelling):
    support.write_pile()
    labelling.open()
    labelling.give({f"{index}.png": "cat" for index in range(5)})
    labelling.give({"5.png": "pup"})
    old = Path("labels.csv").read_text()
    labelling.give({"6.png": "dog", "7.png": "dog"})
    labelling.give({"2.png": "dog", "3.png": "(unusable)"})
    edits.rename_class(labelling.store, "pup", "dog")
    labelling.give({"4.png": "dog"})
    labelling.give({"4.png": "cat"})
    expected = labelling.labels()
    for name in ("0.png", "1.png"):
        old = old.replace(f"{name},cat", f"{name},bird")
        Path("labels.csv").write_text(old)
        labelling.project.destination.sync()
        expected[name] = "bird"
        assert labelling.labels() == expected and len(table()) == 8
        assert "saved from an old copy" in labelling.project.destination.news


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ('"photos/1.png', r"labels\.csv:3: a quote is not closed"),
        ('photos/1.png,"', r"labels\.csv:3: a quote is not closed"),
        ("photos/11111.png", r"there is no image photos/11111\.png"),
    ],
)
def test_a_slip_in_the_table_removes_no_label(labelling, row, words):
    support.write_pile()
    labelling.open()
    labelling.give({f"{index}.png": "cat" for index in range(5)})
    edited = Path("labels.csv").read_text().replace("photos/1.png", row)
    Path("labels.csv").write_text(edited)
    labelling.project.destination.sync()
    assert re.search(words, labelling.project.destination.problem)
    assert len(labelling.labels()) == 5 and Path("labels.csv").read_text() == edited


def test_a_broken_table_is_left_alone_until_it_is_mended(labelling):
    support.write_pile()
    destination = labelling.open().destination
    labelling.give({"0.png": "cat"})
    good = Path("labels.csv").read_text()
    Path("labels.csv").write_text(good + "photos/0.png,dog,person\n")
    labelling.give({"1.png": "dog"})
    assert "labels.csv:3" in destination.problem and len(table()) == 3
    with pytest.raises(UserError, match=r"labels\.csv:3"):
        labelling.open()
    Path("labels.csv").unlink()
    labelling.open()
    assert [row[1] for row in table()[1:]] == ["cat", "dog"]


@pytest.mark.parametrize("was_written", [False, True])
def test_a_kill_around_the_tables_write_is_not_taken_for_an_edit(labelling, was_written):
    support.write_pile()
    labelling.open()
    labelling.give({"0.png": "cat"})
    write = LocalFiles.write

    def killed(*arguments):
        if was_written:
            write(*arguments)
        raise SystemExit

    with mock.patch.object(LocalFiles, "write", killed), pytest.raises(SystemExit):
        labelling.give({"0.png": "dog"})
    labelling.give({"0.png": "bird"}, syncs=False)
    labelling.open()
    assert table()[1:] == [["photos/0.png", "bird", "person"]]


def test_labels_outlive_added_moved_and_other_photos(labelling):
    def read_images():
        project = labelling.project
        rows = np.arange(len(project.pile))
        facts = (
            jobs.Files(project.request, rows, project.pile.paths, project.pile.facts).read().facts
        )
        project.pile.add(rows, facts, np.ones((len(rows), 2)))
        project.destination.sync()

    support.write_pile(count=3)
    labelling.open()
    read_images()
    labelling.give({"0.png": "cat", "1.png": "dog"})
    support.write_pile("other", 2, seed=1)
    labelling.open("other")
    labelling.give({"0.png": "bird"})
    Path("photos/1.png").rename("photos/moved.png")
    support.write_pile(count=2, prefix="new", seed=2)
    labelling.open()
    read_images()
    rows = {path: label for path, label, _ in table()[1:]}
    assert rows == {"photos/0.png": "cat", "other/0.png": "bird", "photos/moved.png": "dog"}


def test_corrections_of_class_folders_hold_until_the_data_itself_changes(labelling):
    support.write_pile(count=2)
    Path("given.csv").write_text("path,label\nphotos/0.png,cat\nphotos/1.png,dog\n")
    labelling.open("given.csv")
    labelling.give({"photos/0.png": "bird"})
    Path("given.csv").write_text("path,label\nphotos/0.png,cat\nphotos/1.png,fish\n")
    labelling.open("given.csv")
    assert labelling.labels() == {"0.png": "bird", "1.png": "fish"}


def test_other_peoples_files_and_a_second_server_are_refused(labelling):
    support.write_pile()
    Path("labels.csv").write_text("name,price\nhat,3\n")
    with pytest.raises(UserError, match="was not written by `classifier label`"):
        labelling.open()
    assert not Path("labels.csv.sqlite").exists()
    Path("labels.csv").unlink()
    with sqlite3.connect("labels.csv.sqlite") as connection:
        connection.execute("CREATE TABLE mine (x)")
    with pytest.raises(UserError, match="was not written by classifier"):
        labelling.open()
    Path("labels.csv.sqlite").unlink()
    labelling.open()
    with pytest.raises(UserError, match="in use by another"):
        type(labelling)().open()
