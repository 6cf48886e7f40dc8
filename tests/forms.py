"""Writes one set of photos in each form that people bring, such as class folders or a COCO file.

A form is a function that writes under the working folder. It returns the `data_dir` that names the
result, or a dict of `train_dataset` keys.
"""

import csv
import io
import itertools
import json
import os
import shutil
import tarfile
import urllib.parse
import zipfile
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

FORMS = {}
SPLITS = ("train", "validation", "test")


class Photo(NamedTuple):
    stem: str
    label: str
    split: str
    data: bytes

    @property
    def name(self):
        return f"{self.stem}.png"


def png(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    Image.fromarray(pixels).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def photos(labels=("ant", "bee", "fly"), stems=None):
    """Returns five photos of each class: three for training, and one for each other split."""
    cells = [(label, split) for split in ("train",) * 2 + SPLITS for label in labels]
    stems = stems or [f"p{number:03}" for number in range(len(cells))]
    return [Photo(stems[n], *cell, png(n)) for n, cell in enumerate(cells)]


def form(*splits):
    """Registers a form that can hold these splits, or by default only the training split."""

    def register(function):
        FORMS[function.__name__] = (function, splits or ("train",))
        return function

    return register


def write(name, photos):
    """Writes the named form, and returns its `train_dataset` keys and the photos that it holds."""
    function, splits = FORMS[name]
    held = [photo for photo in photos if photo.split in splits]
    keys = function(held)
    if isinstance(keys, str):
        keys = {"data_dir": keys}
    return keys, held


def put(path, data):
    """Writes bytes or text to a file, making its folders, and returns the path."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data if isinstance(data, bytes) else data.encode())
    return str(path)


def save(photos, place):
    """Writes each photo to the path that `place(photo)` returns."""
    for photo in photos:
        put(place(photo), photo.data)


def table(path, header, rows):
    csv.writer(text := io.StringIO()).writerows([header, *rows] if header else rows)
    return put(path, text.getvalue())


def of(photos, split):
    """Returns the photos of one split."""
    return [photo for photo in photos if photo.split == split]


def labels_of(photos):
    return sorted({photo.label for photo in photos})


def flat(photos, folder="images"):
    """Writes all the photos into one folder."""
    save(photos, lambda p: f"{folder}/{p.name}")


def unlabelled(folder):
    """Writes nine further images, which no table or class folder labels."""
    for number in range(9):
        put(f"{folder}/{number}.png", png(1000 + number))


def parquet(path, photos, names, rows=None):
    features = {"label": {"_type": "ClassLabel", "names": names}, "image": {"_type": "Image"}}
    columns = {
        "image": [{"bytes": p.data, "path": p.name} for p in photos],
        "label": [names.index(p.label) if p.label else -1 for p in photos],
    }
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(columns, metadata=about), put(path, b""), row_group_size=rows)


@form()
def class_folders(photos):
    save(photos, lambda p: f"data/{p.label}/{p.name}")
    return "data"


@form(*SPLITS)
def wrapped_split_folders(photos):
    save(photos, lambda p: f"data/v2/seg_{p.split}/seg_{p.split}/{p.label}/{p.name}")
    unlabelled("data/v2/seg_pred/seg_pred")
    return "data"


@form(*SPLITS)
def splits_within_classes(photos):
    save(photos, lambda p: f"data/{p.label}/{p.split}/{p.name}")
    return "data"


@form("train", "test")
def test_folder_among_the_classes(photos):
    save(of(photos, "train"), lambda p: f"data/{p.label}/{p.name}")
    save(of(photos, "test"), lambda p: f"data/test/{p.label}/{p.name}")
    return "data"


@form(*SPLITS)
def class_folders_with_lists(photos):
    class_folders(photos)
    for split in SPLITS:
        table(f"data/meta/{split}.txt", None, ([f"{p.label}/{p.name}"] for p in of(photos, split)))
    return "data"


@form("train", "validation")
def other_letter_case(photos):
    save(of(photos, "train"), lambda p: f"data/train/{p.label}/{p.name}")
    save(of(photos, "validation"), lambda p: f"data/val/{p.label.upper()}/{p.name}")
    return "data"


@form(*SPLITS)
def roboflow(photos):
    names = labels_of(photos)
    for split, folder in zip(SPLITS, ("train", "valid", "test"), strict=True):
        flat(of(photos, split), f"data/{folder}")
        rows = ([p.name, *(f" {int(p.label == n)}" for n in names)] for p in of(photos, split))
        table(f"data/{folder}/_classes.csv", ["filename", *names], rows)
    put("data/README.roboflow.txt", "Exported today.")
    return "data"


@form()
def one_hot_ids(photos):
    flat(photos)
    rows = ([p.stem, *(float(p.label == n) for n in labels_of(photos))] for p in photos)
    return table("truth.csv", ["image", *labels_of(photos)], rows)


@form()
def kaggle(photos):
    flat(photos, "data/train_images")
    unlabelled("data/test_images")
    table("data/train.csv", ["id", "species"], ([p.stem, p.label] for p in photos))
    table("data/test.csv", ["id"], ([n] for n in range(9)))
    table("data/sample_submission.csv", ["id", "species"], ([n, photos[0].label] for n in range(9)))
    return "data"


@form(*SPLITS)
def a_table_for_each_split(photos):
    flat(photos, "data/images")
    for split in SPLITS:
        rows = ([p.name, p.label] for p in of(photos, split))
        table(f"data/annotations/{split}_labels.csv", ["file", "class"], rows)
    return "data"


@form(*SPLITS)
def one_table_over_split_folders(photos):
    save(photos, lambda p: f"data/{p.split}/{p.name}")
    table("data/labels.csv", ["image_id", "label"], ([p.stem, p.label] for p in photos))
    return "data"


def in_parts(photos):
    paths = [f"part_{number % 2}/{photo.name}" for number, photo in enumerate(photos)]
    for path, photo in zip(paths, photos, strict=True):
        put(f"data/{path}", photo.data)
    return paths


@form()
def table_over_parts(photos):
    rows = zip(in_parts(photos), (p.label for p in photos), strict=True)
    table("data/labels.csv", ["path", "label"], rows)
    return "data"


@form()
def ids_over_parts(photos):
    in_parts(photos)
    return table("data/labels.csv", ["image_id", "dx"], ([p.stem, p.label] for p in photos))


@form()
def table_above_one_folder(photos):
    flat(photos, "data/images")
    table("data/labels.csv", ["filename", "label"], ([p.name, p.label] for p in photos))
    return "data"


@form()
def table_beside_the_folder(photos):
    return table_above_one_folder(photos) + "/images"


@form("train", "test")
def metadata_in_each_split(photos):
    for split in ("train", "test"):
        flat(of(photos, split), f"data/{split}")
    table(
        "data/train/metadata.csv",
        ["file_name", "label"],
        ([p.name, p.label] for p in of(photos, "train")),
    )
    lines = (json.dumps({"file_name": p.name, "label": p.label}) for p in of(photos, "test"))
    put("data/test/metadata.jsonl", "\n".join(lines))
    return "data"


@form("train", "validation")
def flat_validation_with_a_table(photos):
    save(of(photos, "train"), lambda p: f"data/train/{p.label}/images/{p.name}")
    flat(scored := of(photos, "validation"), "data/val/images")
    table("data/val/boxes.csv", None, ([p.name, p.label, 0, 63] for p in scored))
    return "data"


@form()
def labels_in_names(photos):
    for number, photo in enumerate(photos):
        put(f"data/train/{photo.label}{'._ '[number % 3]}{number}.png", photo.data)
    unlabelled("data/test1")
    return "data"


@form()
def label_pattern(photos):
    save(photos, lambda p: f"data/{p.stem}~{p.label}~.png")
    return {"data_dir": "data", "label_pattern": "~(.*)~"}


@form(*SPLITS)
def hub_shards(photos):
    names = labels_of(photos)[::-1]
    for split in SPLITS:
        for shard in range(2):
            path = f"data/data/{split}-0000{shard}-of-00002-1f2e.parquet"
            parquet(path, of(photos, split)[shard::2], names, rows=2)
    put("data/README.md", "# A card")
    return "data"


@form()
def one_shard_of_bytes(photos):
    columns = {"picture": [p.data for p in photos], "kind": [p.label for p in photos]}
    pq.write_table(pa.table(columns), "all.parquet")
    return "all.parquet"


@form(*SPLITS)
def parquet_of_paths(photos):
    flat(photos)
    rows = [{"path": f"images/{p.name}", "label": p.label, "split": p.split} for p in photos]
    pq.write_table(pa.Table.from_pylist(rows), "labels.parquet")
    return "labels.parquet"


@form(*SPLITS)
def workbook(photos):
    flat(photos)
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    for split in SPLITS:
        sheet = book.create_sheet(split)
        for row in [
            ["Photos, by hand"],
            [],
            ["File name", "Class"],
            *([p.name, p.label] for p in of(photos, split)),
        ]:
            sheet.append(row)
        for cell in (cell for row in sheet for cell in row if cell.value):
            cell.data_type = "s"  # Otherwise `=x` would be a formula.
    book.save("labels.xlsx")
    return "labels.xlsx"


@form()
def label_studio_json(photos):
    def answer(label, is_cancelled=False):
        result = [{"type": "choices", "from_name": "kind", "value": {"choices": [label]}}]
        return {"result": result, "was_cancelled": is_cancelled}

    save(photos, lambda p: f"upload/0a1b2c3d-{p.name}")
    put("upload/0a1b2c3d-later.png", png(999))
    done = [(p.name, [answer("wrong", True), answer(p.label)]) for p in photos]
    tasks = [
        {
            "id": n,
            "data": {"image": f"/data/upload/3/0a1b2c3d-{name}", "by": "x"},
            "annotations": its,
        }
        for n, (name, its) in enumerate([*done, ("later.png", [])])
    ]
    return put("project-3.json", json.dumps(tasks))


@form()
def label_studio_csv(photos):
    flat(photos)
    rows = (
        [
            n,
            1,
            "2024-01-01",
            n,
            f"/data/upload/3/0a1b2c3d-{urllib.parse.quote(p.name)}",
            1.5,
            p.label,
        ]
        for n, p in enumerate(photos)
    )
    header = ["annotation_id", "annotator", "created_at", "id", "image", "lead_time", "mood"]
    return table("project-3.csv", header, rows)


@form()
def json_of_labels(photos):
    flat(photos)
    return put("labels.json", json.dumps({p.name: p.label for p in photos}))


@form()
def spaced_list(photos):
    flat(photos)
    return put("train.txt", "".join(f"images/{p.name} {p.label}\n" for p in photos))


@form()
def aligned_columns(photos):
    flat(photos)
    rows = (f"images/{p.name}  {n / 7:<20}  {p.label}\n" for n, p in enumerate(photos))
    return {"data_dir": put("labels.csv", "".join(rows)), "label_column": "column 3"}


@form()
def another_machines_paths(photos):
    class_folders(photos)
    rows = ([f"C:\\Users\\me\\old\\{p.label}\\{p.name}", p.label] for p in photos)
    return table("labels.csv", ["path", "label"], rows)


@form()
def addresses(photos):
    flat(photos)
    rows = ([f"https://host.invalid/a/{urllib.parse.quote(p.name)}?key=1", p.label] for p in photos)
    return table("labels.csv", ["url", "label"], rows)


@form()
def mac_zip(photos):
    with zipfile.ZipFile("photos.zip", "w") as archive:
        archive.writestr("photos/.DS_Store", "x")
        for photo in photos:
            archive.writestr(f"photos/{photo.label}/{photo.name}", photo.data)
            archive.writestr(f"__MACOSX/photos/{photo.label}/._{photo.name}", "x")
    return "photos.zip"


@form()
def unzipped(photos):
    zipfile.ZipFile(mac_zip(photos)).extractall("data")
    return "data"


@form(*SPLITS)
def tar_of_tables(photos):
    with tarfile.open("export.tar.gz", "w:gz") as archive:
        archive.add(roboflow(photos))
    shutil.rmtree("data")
    return "export.tar.gz"


@form()
def table_beside_a_zip(photos):
    table_above_one_folder(photos)
    shutil.make_archive("data/train", "zip", "data", "images")
    shutil.rmtree("data/images")
    return os.path.join("data", "train.zip")


def mask(path, side=6):
    pixels = np.zeros((side, side), np.uint8)
    pixels[1:4, 2 : 3 + len(path) % 3] = 255
    Image.fromarray(pixels).save(put(path, b""), "PNG")


def shard(path, files):
    with tarfile.open(put(path, b""), "w") as archive:
        for name, data in files:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


@form()
def masks_beside_the_photos(photos):
    for photo in photos:
        mask(f"data/{photo.label}/{photo.stem}_mask.png")
    mask(f"data/{photos[0].label}/{photos[0].stem}_mask_1.png")
    return class_folders(photos)


@form(*SPLITS)
def masks_in_a_folder_of_their_own(photos):
    for photo in photos:
        put(f"data/{photo.split}/{photo.label}/images/{photo.name}", photo.data)
        mask(f"data/{photo.split}/{photo.label}/Ground Truth/{photo.name}")
    return "data"


@form()
def ids_that_fit_masks_too(photos):
    flat(photos, "data/images")
    for photo in photos:
        mask(f"data/masks/{photo.name}")
    table("data/labels.csv", ["id", "label"], ([p.stem, p.label] for p in photos))
    return "data"


@form()
def folder_without_labels(photos):
    unlabelled("data/No Label")
    return class_folders(photos)


def coco(path, photos, names):
    labels = labels_of(photos)
    content = {
        "images": [{"id": f"i{n}", "file_name": name, "width": 6} for n, name in enumerate(names)],
        "categories": [{"id": 5 + n, "name": name} for n, name in enumerate([*labels, "unseen"])],
        "annotations": [
            {"id": n, "image_id": f"i{n}", "category_id": 5 + labels.index(photo.label)}
            for n, photo in enumerate(photos)
        ],
    }
    return put(path, json.dumps(content))


@form()
def coco_over_camera_sites(photos):
    names = [f"{('north', 'south')[n // 2 % 2]}/{p.name}" for n, p in enumerate(photos)]
    for name, photo in zip(names, photos, strict=True):
        put(f"data/{name}", photo.data)
    coco("data/annotations.json", photos, names)
    return "data"


@form("train", "validation")
def coco_for_each_split(photos):
    for split, short in (("train", "train2017"), ("validation", "val2017")):
        flat(mine := of(photos, split), f"data/{short}")
        coco(f"data/annotations/instances_{short}.json", mine, [p.name for p in mine])
    return "data"


@form()
def cvat(photos):
    flat(photos, "data/images")
    root = ElementTree.Element("annotations")
    for photo in photos:
        image = ElementTree.SubElement(root, "image", name=photo.name, subset="default")
        ElementTree.SubElement(image, "tag", label=photo.label)
        ElementTree.SubElement(image, "box", label="something in it")
    put("data/annotations.xml", ElementTree.tostring(root, "utf-8"))
    return "data"


@form()
def fiftyone(photos):
    flat(photos, "export/data")
    put("export/data/later.png", png(999))
    names = labels_of(photos)[::-1]
    labels = {p.stem: names.index(p.label) for p in photos} | {"later": None}
    put("export/labels.json", json.dumps({"classes": names, "labels": labels}))
    return "export"


@form()
def label_studio_json_min(photos):
    flat(photos)
    tasks = [
        {"id": n, "annotator": 1, "annotation_id": n, "image": f"/data/upload/1/{p.name}"}
        | {"kind": {"choices": [p.label]} if n % 2 else p.label}
        for n, p in enumerate(photos)
    ]
    return put("export.json", json.dumps(tasks))


@form()
def class_files(photos):
    flat(photos, "data")
    for photo in photos:
        put(f"data/{photo.stem}.cls", photo.label + "\n")
    return "data"


@form("train", "test")
def webdataset(photos):
    names = labels_of(photos)
    put("data/classnames.txt", "\n".join(names))
    for split in ("train", "test"):
        for number in range(2):
            samples = enumerate(of(photos, split)[number::2])
            files = (
                ((f"{n}.cls", b"%d" % names.index(p.label)), (f"{n}.png", p.data))
                for n, p in samples
            )
            shard(f"data/{split}/{number}.tar", itertools.chain(*files))
    return "data"


@form()
def one_shard_with_json(photos):
    about = [
        json.dumps({"label": p.label, "caption": str(n)}).encode() for n, p in enumerate(photos)
    ]
    files = (((f"{n}.png", p.data), (f"{n}.json", about[n])) for n, p in enumerate(photos))
    shard("all.tar", itertools.chain(*files))
    return "all.tar"


@form()
def workbook_with_a_hidden_sheet(photos):
    unlabelled("images")
    book = openpyxl.load_workbook(workbook(photos))
    for name in ("validation", "test"):
        book[name].append(["1.png", "rejected"])
        book[name].sheet_state = "hidden"
    book.save("labels.xlsx")
    return "labels.xlsx"


@form()
def table_with_our_columns(photos):
    flat(photos, "data/images")
    rows = ([p.name, "sitting", p.label] for p in photos)
    table("data/labels.csv", ["path", "action", "label"], rows)
    return "data"


@form()
def table_with_confidences(photos):
    flat(photos, "data/images")
    rows = ([p.name, p.label, 0.9, "x"] for p in photos)
    table("data/labels.csv", ["path", "class_name", "probability", "rater"], rows)
    return "data"
