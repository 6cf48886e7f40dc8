"""Tests the findings of `audit`, and the whole command with its page in a browser."""

import csv
import dataclasses
import io
import os
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter, ImageOps
from published import write_vit
from sklearn.datasets import load_sample_image

import support
from browsing import assert_fits, browser
from classifier import cli
from classifier.config.dataset import TrainDataset
from classifier.data.examples import Examples
from classifier.data.sources.labels.classes import with_labels
from classifier.evaluation.audit.findings import Audit


def scenes(count, side=96):
    """Returns `count` different crops of two photos."""
    photos = [Image.fromarray(load_sample_image(name)) for name in ("china.jpg", "flower.jpg")]
    corners = [(n % 2, 100 + n // 2 % 4 * 100, 110 + n // 8 * 70) for n in range(count)]
    return [photos[n].crop((x, y, x + side, y + side)) for n, x, y in corners]


def as_jpeg(image, quality):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return Image.open(file)


def audit_of(features=None, task="multiclass", **splits):
    return Audit(splits, task, TrainDataset(), features)


def examples(images, labels=None):
    labels = np.arange(len(images)) % 2 if labels is None else labels
    return Examples.from_pixels("x", np.stack([image.resize((96, 96)) for image in images]), labels)


def test_altered_copies_and_poor_images_are_found_and_nothing_else():
    crops = scenes(32)
    images = crops[:24]
    copies = [
        as_jpeg(images[0], 50),
        images[2].resize((60, 60)),
        ImageOps.mirror(images[4]),
        images[10].crop((6, 3, 90, 88)),
        images[6],
    ]
    dark = Image.eval(crops[26], lambda x: x // 12)
    blurred = crops[24].filter(ImageFilter.GaussianBlur(5))
    poor = [Image.new("RGB", (9, 9), "gray"), dark, blurred]
    features = np.random.default_rng(0).normal(size=(32, 16)).astype("f4")
    features[[24, 25, 26, 27, 31]] = features[[0, 2, 4, 10, 6]] + 0.1
    train = examples([*images, *copies[:4], *poor])
    found = audit_of(features, train=train, validation=examples(copies[4:]))
    pairs = {(x.kind, x.other, x.image, x.note) for x in found.findings if x.other is not None}
    assert pairs == {
        ("duplicate", 0, 24, ""),
        ("duplicate", 2, 25, "under two labels"),
        ("duplicate", 4, 26, ""),
        ("duplicate", 10, 27, "under two labels"),
        ("leak", 6, 31, ""),
    }
    faults = {x.image: x.note for x in found.findings if x.kind == "quality" and 28 <= x.image < 31}
    assert faults == {28: "blank", 29: "dark", 30: "blurred"}
    copied = [["0", "24"], ["2", "25"], ["4", "26"], ["10", "27"]]  # Identical files need no list.
    assert found.sets_to_keep_together() == copied


def test_a_near_copy_or_a_shared_group_in_the_test_data_is_a_leak():
    images = scenes(12)
    train = dataclasses.replace(examples(images[:8]), groups=np.array(list("aabbccdd"), object))
    test = examples([as_jpeg(images[3], 60), *images[8:]])
    test = dataclasses.replace(test, groups=np.array(list("efagh"), object))
    splits = {"train": train, "test": test}
    audit = audit_of(**splits)
    assert audit.leaks_into(splits) == sorted(test.facts["digest"][[0, 2]].tolist())


@pytest.mark.parametrize("task", ["multiclass", "multilabel", "regression"])
def test_wrong_labels_come_first_with_the_right_one_and_an_outlier_is_found(task):
    random = np.random.default_rng(0)
    truth = np.arange(300) % 3
    features = (np.eye(3, 12)[truth] + random.normal(0, 0.08, (300, 12))).astype("f4")
    features[7, 5] = 3
    given = truth.copy()
    given[[3, 40]] = 2
    labels = {"multilabel": np.eye(3, dtype=np.int8)[given], "regression": 10.0 * given[:, None]}
    train = Examples.from_pixels("x", random.integers(0, 256, (300, 8, 8, 1), np.uint8), given)
    if task in labels:
        train = with_labels(train, ("012"[: labels[task].shape[1]], labels[task]))
    findings = audit_of(features, task, train=train).findings
    first = {x.image: float(x.note) for x in findings[:3] if x.kind == "label" and x.image != 7}
    if task == "regression":
        assert first == pytest.approx({3: 0, 40: 10}, abs=3)
    else:
        assert first == {3: 0, 40: 1}
    assert next(x.image for x in findings if x.kind == "outlier") == 7


def test_duplicates_that_a_config_lists_are_held_out_together():
    support.write_photos("photos", count=20)
    plain = support.load(data_dir="photos", validation_fraction=0.3)
    pairs = [
        list(pair)
        for pair in zip(plain["train"].names[:5], plain["validation"].names, strict=False)
    ]
    for keys in ({"validation_fraction": 0.3}, {"fold": [1, 3]}):
        held = set(support.load(data_dir="photos", duplicates=pairs, **keys)["validation"].names)
        assert held and all((a in held) == (b in held) for a, b in pairs)


HOSTILE = [
    '<img src=x onerror=alert(1)>"',
    "=1+1,a;b\n'c",
    os.fsdecode(b"\xff</script>")[:2] + "&amp;",
]


@pytest.mark.slow
def test_what_is_ticked_in_a_browser_changes_what_is_read_and_no_image(capsys):
    write_vit()
    classes = ("=blue", "red")
    support.write_photos("photos", classes, count=25)
    for index, name in enumerate(HOSTILE):  # copies, under the wrong label
        Path(f"photos/=blue/{name}.jpg").write_bytes(
            Path(f"photos/red/{2 * index}.jpg").read_bytes()
        )
    Path("photos/=blue/0.jpg").rename("photos/red/was blue.jpg")
    Path("photos/red/broken.jpg").write_text("no image")
    before, command = support.snapshot("photos"), ["audit", "photos", "--set=model.pretrained=vit"]
    assert cli.execute(cli.parse([*command, "--set=train.epochs=3"])) == 2
    assert cli.execute(cli.parse(command)) == 0
    output = capsys.readouterr().out
    suggested = cli.parse(shlex.split(output.splitlines()[-1])[1:])
    assert "duplicates: 3" in output and suggested.set[0] == "model.pretrained=vit"
    rows = list(csv.DictReader(io.StringIO(Path("audit/findings.csv").read_text(), newline="")))
    moved = next(row for row in rows if row["path"].endswith("was blue.jpg"))
    assert (moved["kind"], moved["other"]) == ("label", "'=blue")
    with browser("audit/audit.html") as tab:
        assert tab.locator("figure img").count() == tab.locator("figure img[src^='data:']").count()
        tab.locator("#label figure", has_text="was blue").locator(".relabel").check()
        for pair in tab.locator("#duplicate .card").all():
            pair.locator("figure:has(.label:text-is('=blue'))").locator(".exclude").check()
        tab.locator("#quality figure", has_text="broken").locator(".exclude").check()
        tab.reload()
        assert tab.inner_text("#ticked") == "5 ticked"
        assert_fits(tab)
        with tab.expect_download() as saving:
            tab.click("#save")
        saving.value.save_as("first.csv")
        assert cli.execute(cli.parse([*command, "--set=train_dataset.corrections=first.csv"])) == 0
        tab.reload()  # A second round keeps the first round's corrections.
        assert tab.inner_text("#ticked") == "0 ticked"
        with tab.expect_download() as saving:
            tab.click("#save")
        saving.value.save_as("photos/corrections.csv")
    train = support.load(
        data_dir="photos", corrections="photos/corrections.csv", validation_fraction=0
    )["train"]
    assert train.class_names == classes and train.class_counts() == [25, 25]
    assert train.label_text(list(train.names).index("red/was blue.jpg")) == "=blue"
    assert before.items() <= support.snapshot("photos").items()
    Path("audit/findings.csv").write_text("mine")
    assert cli.execute(cli.parse(command)) == 2 and Path("audit/findings.csv").read_text() == "mine"
