"""Tests that a text table gives the same labels however it was saved, or a clear error."""

import re
from pathlib import Path

import pytest

from classifier.errors import UserError
from support import load, write_photos

ROWS = [
    ("blue/0.jpg", "007"),
    ("blue/1.png", "NA"),
    ("red/0.jpg", "café, noir"),
    ("red/1.png", "007"),
]


def table(header="path,label", separator=",", path=lambda p: p, rows=ROWS):
    lines = [separator.join([path(p), f'"{label}"']) for p, label in rows]
    if header:
        lines.insert(0, header.replace(",", separator))
    return "\n".join(lines) + "\n"


def labels(content, **options):
    Path("labels.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    found = load(data_dir="labels.csv", validation_fraction=0, **options)["train"]
    return [
        (name, found.class_names[label])
        for name, label in zip(found.names, found.labels, strict=True)
    ]


@pytest.fixture(autouse=True)
def _photos(_in_empty_folder):
    write_photos("images", ["blue", "red"], count=2)


FORMS = {
    "clean": table(),
    "semicolons": table(separator=";"),
    "tabs in UTF-16": table(separator="\t").encode("utf-16"),
    "big-endian": ("\ufeff" + table()).encode("utf-16-be"),
    "BOM and CRLF": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "Windows-1252": table().encode("cp1252"),
    "separator line": "sep=;\n" + table(separator=";"),
    "title": "My photos, 2024\nexported today,\n\n" + table(),
    "empty rows and cells": table().replace("\n", ",,\n,,\n\n"),
    "spaces": table(" Path , Label ", ", ", lambda p: f" {p} "),
    "usual names": table("Image ID,Class"),
    "other names": table("Datei,Tierart"),
    "no header": table(""),
    "ids": table("id,breed", path=lambda p: p[:-4]),
    "backslashes and case": table(path=lambda p: ".\\" + p.upper().replace("/", "\\")),
    "shuffled and doubled": table(rows=ROWS[::-1] * 2),
    "index column": ",path,label\n" + "".join(f'{i},{p},"{c}"\n' for i, (p, c) in enumerate(ROWS)),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_gives_the_same_examples_however_it_was_saved(form):
    assert labels(FORMS[form]) == ROWS


def test_columns_and_the_image_folder_can_be_stated():
    text = "a,b,c\n" + "".join(f'"{label}",{path},x\n' for path, label in ROWS)
    Path("far").mkdir()
    Path("images").rename("far/away")
    assert labels(text, image_dir="far/away", path_column="b", label_column="a") == ROWS


def test_a_split_column_makes_the_splits():
    Path("x.csv").write_text(
        "file,label,fold\nblue/0.jpg,b,Train\nred/0.jpg,r,training\nred/1.png,r,val\nblue/1.png,,test\n"
    )
    splits = load(data_dir="x.csv", split_column="fold")
    assert {name: s.labels.tolist() for name, s in splits.items()} == {
        "train": [0, 1],
        "validation": [1],
    }


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("path,age,colour\nblue/0.jpg,1,b\n", "which column holds the label"),
        (
            table() + "red/1.png,other\n",
            "labels.csv:6: red/1.png is 'other' here and '007' on line 5",
        ),
        (table() + "red/2.jpg,\n", "labels.csv:6: has no label"),
        (table() + "red/2.jpg,a,b\n", "labels.csv:6: has 3 cells"),
        (table() + "red/9.jpg,a\n", "red/9.jpg: No such file"),
        ("path,label\nnowhere.jpg,a\n", "nowhere.jpg is not in .* Set image_dir"),
        ("path,label,split\nblue/0.jpg,a,holdout\n", "labels.csv:2: the split 'holdout'"),
        ("path,label,split\nblue/0.jpg,a,train\nred/0.jpg,b,\n", "labels.csv:3: the split ''"),
        ("foto,art\nblue/9,a\nblue/0,a\n", "labels.csv:2: is this the header"),
        ('path,label\nblue/0.jpg,"a\nred/0.jpg,b\n', "Check its quotes"),
        ("PK\x03\x04", "Save it as CSV"),
        ("", "is empty"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(text, expected):
    with pytest.raises(UserError, match=expected):
        labels(text)


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1251", ["кошка", "собака"]),
        ("cp1252", ["niño", "naïve"]),
        ("shift_jis", ["ねこ", "柴犬です"]),
        ("utf-8", ["猫", "Ñandú"]),
        ("utf-16", ["猫", "café"]),
        ("gbk", ["猫头鹰", "狗"]),  # the first is valid UTF-8 too
    ],
)
def test_labels_are_read_in_the_encoding_that_they_were_saved_in(encoding, names, capsys):
    rows = [(path, name) for (path, _), name in zip(ROWS, names * 2, strict=True)]
    assert labels(table(rows=rows).encode(encoding)) == rows
    assert ("encoding" in capsys.readouterr().err) != encoding.startswith("utf")


def test_a_stated_encoding_is_used(capsys):
    rows = [(path, "да" if "red" in path else "нет") for path, _ in ROWS]
    assert labels(table(rows=rows).encode("koi8-r"), encoding="koi8-r") == rows
    assert not capsys.readouterr().err


@pytest.mark.parametrize("name", ["café", "кошка", "σκύλος", "猫", "고양이", "แมว", "قطة"])
def test_a_damaged_utf_8_table_is_never_garbled_in_silence(name, capsys):
    data = table(rows=[(path, name) for path, _ in ROWS[:3]] + ROWS[3:]).encode()
    at = data.rindex(name.encode()) + len(name.encode()) - 1
    try:
        first_label = labels(data[:at] + b"\xff" + data[at + 1 :])[0][1]
    except UserError as error:
        assert "Save it as UTF-8" in str(error)
    else:
        assert re.search(
            r"labels\.csv:2: is read as .*encoding", warning := capsys.readouterr().err
        )
        assert repr(first_label)[1:-1] in warning
