"""Tests that every form of the data gives the same examples, and accounts for every image."""

import contextlib
import hashlib
import tempfile
import unicodedata
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import forms
from classifier.data.findings import findings
from classifier.data.stored import Stored
from classifier.errors import UserError
from forms import flat, png, put, save, table
from support import load

PHOTOS = forms.photos()
TRAIN = forms.of(PHOTOS, "train")
AWKWARD_CHARACTERS = [*"a7 é猫.,;'&%#+=@[]()<>-_", "e\u0301", "%20"]


def read(**keys):
    return load(validation_fraction=0, **keys)


def found(splits):
    return sorted(
        (split, examples.class_names[label], int(digest))
        for split, examples in splits.items()
        for label, digest in zip(examples.labels, examples.facts["digest"], strict=True)
    )


def expected(photos):
    def digest(data):
        return int(hashlib.blake2b(data, digest_size=8).hexdigest(), 16)

    return sorted((p.split, unicodedata.normalize("NFC", p.label), digest(p.data)) for p in photos)


def unused(splits):
    return {why: len(paths) for why, paths in splits.account.unused.items()}


@pytest.mark.parametrize("name", forms.FORMS)
def test_a_form_gives_its_photos_and_counts_all_others(name):
    keys, photos = forms.write(name, PHOTOS)
    others = [
        x for x in Path().rglob("[!.]*.png") if x.read_bytes() not in {p.data for p in photos}
    ]
    splits = read(**keys)
    assert found(splits) == expected(photos)
    assert sum(unused(splits).values()) == len(others)


def names(count):
    middle = st.lists(st.sampled_from(AWKWARD_CHARACTERS), max_size=4).map("".join)
    ends = st.sampled_from("bcdéж")
    name = st.tuples(st.sampled_from("=@-(bcж"), middle, ends).map("".join)
    key = lambda text: unicodedata.normalize("NFC", text)  # noqa: E731
    return st.lists(
        name.filter(lambda t: "  " not in t), min_size=count, max_size=count, unique_by=key
    )


@pytest.mark.slow
@settings(max_examples=6, phases=[Phase.generate])  # Shrinking would take minutes.
@given(labels=names(2), stems=names(10))
def test_all_forms_agree_whatever_the_names(labels, stems):
    for name in forms.FORMS:
        with tempfile.TemporaryDirectory(dir=".") as folder, contextlib.chdir(folder):
            keys, photos = forms.write(name, forms.photos(labels, stems))
            assert found(read(**keys)) == expected(photos), name


def folders(*places, count=4):
    for number, place in enumerate(places):
        for index in range(count):
            put(f"data/{place}/{index}.png", png(100 * number + index))


@pytest.mark.parametrize(
    ("places", "classes", "splits"),
    [
        ("bus car train/steam train/electric", "bus car train", "train"),
        ("bus car test train", "bus car test train", "train"),
        ("bullet_train steam_train", "bullet_train steam_train", "train"),
        ("test_tube train_station", "test_tube train_station", "train"),
        ("train/bus train/train val/train", "bus train", "train validation"),
        ("train/a train/b val/a/more", "a b", "train validation"),
        ("Training_Set_v2/a Training_Set_v2/b test1/a", "a b", "train test"),
        ("train/a train/b test/unknown unlabeled", "a b", "train"),
    ],
)
def test_a_splits_name_is_a_class_only_beside_other_names(places, classes, splits):
    folders(*places.split())
    read_splits = read(data_dir="data")
    assert (read_splits["train"].class_names, list(read_splits)) == (
        tuple(classes.split()),
        splits.split(),
    )


@pytest.mark.parametrize(
    ("places", "message", "classes"),
    [
        ("train valid test", "no table or file names", {"class_folders": "test train valid"}),
        (
            "bus train/a train/b",
            "more than one way",
            {"class_folders": "bus train", "split_folders": "a b"},
        ),
        ("train/a train/b val", "4 of its 12 images would go unused", {"split_folders": "a b"}),
        ("train/a train/b extra/a", "in a split that no dataset uses", {"split_folders": "a b"}),
        ("a b copy/a copy/b", "8 of its 16 images would go unused", {"class_folders": "a b"}),
        ("a b .", "4 outside the class folders", {"class_folders": "a b"}),
    ],
)
def test_a_doubt_stops_with_the_setting_for_each_reading(places, message, classes):
    folders(*places.split())
    with pytest.raises(UserError, match=message) as stop:
        read(data_dir="data")
    for layout, names in classes.items():
        assert f"train_dataset.layout={layout}" in str(stop.value)
        assert read(data_dir="data", layout=layout)["train"].class_names == tuple(names.split())


def test_a_folder_that_another_dataset_names_is_not_unused():
    folders("train/a", "train/b", "extra/a")
    for section in ({"split": "extra"}, {"data_dir": "data/extra"}):
        splits = load(section, data_dir="data")
        assert (len(splits["validation"]), unused(splits)) == (4, {})


def test_class_folders_and_a_table_that_differ_are_both_offered():
    forms.class_folders(TRAIN)
    rows = [[f"{p.label}/{p.name}", "ab"[n % 2]] for n, p in enumerate(TRAIN)]
    table("data/labels.csv", ["path", "label"], rows)
    with pytest.raises(UserError, match=r"(?s)ant, bee, fly.*=class_folders.*labels.csv.*=tables"):
        read(data_dir="data")
    assert read(data_dir="data", layout="tables")["train"].class_names == ("a", "b")
    assert found(read(data_dir="data", layout="class_folders")) == expected(TRAIN)
    assert found(read(data_dir="data", stored=Stored([]))) == expected(TRAIN)


def test_tables_that_are_not_the_labels_change_nothing():
    forms.class_folders(TRAIN)
    table("answers.csv", ["path", "class_name", "probability"], ([p.name, "ant", 1] for p in TRAIN))
    table("owners.csv", ["path", "owner"], ([p.name, n % 2] for n, p in enumerate(TRAIN)))
    table("data/sizes.csv", ["path", "width", "height"], ([p.name, 6, 6] for p in TRAIN))
    table("data/same.csv", ["path", "label"], ([p.name, ord(p.label[0])] for p in TRAIN))
    put("data/notes.json", "{broken")
    assert found(read(data_dir="data")) == expected(TRAIN)


def test_two_tables_that_differ_are_named():
    forms.table_above_one_folder(TRAIN)
    table("data/old.csv", ["filename", "label"], ([p.name, "ant"] for p in TRAIN))
    with pytest.raises(UserError, match=r"old\.csv:3: .* in labels\.csv:3.*one of the tables"):
        read(data_dir="data")


def test_numbered_images_go_to_their_own_splits_tables():
    for split in forms.SPLITS:
        mine = [p._replace(stem=str(n)) for n, p in enumerate(forms.of(PHOTOS, split))]
        flat(mine, f"data/{split}")
        table(f"data/{split}.csv", ["id", "label"], ([p.stem, p.label] for p in mine))
    table("data/classes.csv", ["id", "name"], enumerate(["ant", "bee", "fly"]))
    assert found(read(data_dir="data")) == expected(PHOTOS)
    assert found(read(data_dir="data/train")) == expected(TRAIN)
    for split in ("train", "validation"):
        Path(f"data/{split}/1.png").rename("aside")
        with pytest.raises(UserError, match=r"1: No such file"):
            read(data_dir="data")
        Path("aside").rename(f"data/{split}/1.png")


def test_a_list_of_paths_is_not_split_at_their_commas_and_spaces():
    photos = forms.photos(["a,b", "c; d"], [f"{n} x,y" for n in range(10)])
    assert found(read(data_dir=forms.class_folders_with_lists(photos))) == expected(photos)


@pytest.mark.parametrize("name", ["addresses", "roboflow"])
def test_a_class_is_not_the_image_of_its_name(name):
    keys, photos = forms.write(name, forms.photos(["0", "1"], list(map(str, range(10)))))
    assert found(read(**keys)) == expected(photos)


def test_splits_that_are_not_taken_get_a_warning(caplog):
    forms.one_table_over_split_folders(PHOTOS)
    assert len(read(data_dir="data/labels.csv")["train"]) == len(PHOTOS)
    assert "name the folder in place of the table" in caplog.text
    save(TRAIN, lambda p: f"more/{p.label}/{p.name}")
    table("more/test.csv", ["path", "label"], [[TRAIN[0].name, "ant", "a cell too many"]])
    read(data_dir="more")
    assert "test.csv is not used" in caplog.text


def test_a_test_table_without_labels_is_no_test_split():
    forms.kaggle(TRAIN)
    table("data/test.csv", ["id", "width"], ([n, 6] for n in range(9)))
    assert unused(read(data_dir="data")) == {"test images without labels": 9}


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("D:/x/1.png", "1.png may be a/1.png, b/1.png"),
        ("D:/x/a/9.png", "No such file"),
        ("a/9.png", "No such file"),
    ],
)
def test_a_path_is_never_matched_to_a_namesake(cell, message):
    folders("a", "b", count=2)
    put("data/b/9.png", png(9))
    table(
        "data/t.csv", ["path", "label"], [["D:/x/a/0.png", "a"], ["D:/x/b/0.png", "b"], [cell, "a"]]
    )
    with pytest.raises(UserError, match=message):
        read(data_dir="data/t.csv")


@pytest.mark.parametrize(
    "stems", ["IMG_{n} DSC_{n}", "{n} x{n}y", "PXL_20240101_{n} PXL_20240202_{n}"]
)
def test_a_cameras_names_are_no_labels(stems):
    for number in range(8):
        put(f"data/{stems.split()[number % 2].format(n=number)}.png", png(number))
    with pytest.raises(UserError, match="label_pattern"):
        read(data_dir="data")


def test_one_hot_rows_without_one_label():
    flat(TRAIN[:4])
    rows = [[p.name, *hot] for p, hot in zip(TRAIN, ["100", "010", "001", "000"], strict=False)]
    table("t.csv", ["file", "a", "b", "Unlabeled"], rows)
    assert unused(read(data_dir="t.csv")) == {"without a label": 2}
    table("t.csv", ["file", "a", "b", "blurred"], [[*row[:3], 1] for row in rows])
    with pytest.raises(UserError, match=r"t\.csv:2: has several labels: a, blurred"):
        read(data_dir="t.csv")
    assert read(data_dir="t.csv", label_column=["a", "b"])["train"].class_names == ("a", "b")


@pytest.mark.parametrize(("column", "other"), [("is_valid", "validation"), ("isTest", "test")])
def test_a_column_of_true_and_false_is_pointed_to_and_can_give_the_split(column, other):
    flat(TRAIN)
    rows = [[photo.name, photo.label, n == 1] for n, photo in enumerate(TRAIN)]
    table("t.csv", ["file", "label", column], rows)
    assert f"split_column: {column}" in " ".join(findings(read(data_dir="t.csv")))
    splits = read(data_dir="t.csv", split_column=column)
    assert (len(splits["train"]), list(splits[other].names)) == (len(TRAIN) - 1, [TRAIN[1].name])


def test_a_list_that_only_numbers_the_images_labels_none():
    save(TRAIN, lambda p: f"data/images/{p.label}/{p.name}")
    numbered = list(enumerate(TRAIN, 1))
    put("data/images.txt", "".join(f"{n} {p.label}/{p.name}\n" for n, p in numbered).encode())
    put("data/train_test_split.txt", "".join(f"{n} 1\n" for n, _ in numbered).encode())
    with pytest.raises(UserError, match=r"train_test_split\.txt may hold labels or splits"):
        read(data_dir="data")
    assert found(read(data_dir="data", layout="class_folders")) == expected(TRAIN)
