"""Arrays in files, lists of attributes, WebDataset's seeking, and damage to any reader's files."""

import contextlib
import io
import random
import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pydicom
import pytest
import tifffile

import forms
from classifier.data import manifest, samples
from classifier.errors import UserError
from classifier.runtime.files import LocalFiles
from support import load

IMAGES = np.random.default_rng(0).integers(0, 256, (12, 4, 4, 1), np.uint8)
LABELS = np.arange(12) % 3
PARTS = {"train": slice(6), "validation": slice(6, 9), "test": slice(9, 12)}
ARRAYS = {}


def arrays(function):
    ARRAYS[function.__name__] = function
    return function


@arrays
def medmnist():
    pairs = zip(("train", "val", "test"), PARTS.values(), strict=True)
    stored = {}
    for name, part in pairs:
        stored |= {f"{name}_images": IMAGES[part, ..., 0], f"{name}_labels": LABELS[part, None]}
    np.savez_compressed("data.npz", **stored)
    return "data.npz"


@arrays
def keras_in_a_folder():
    stored = {f"x_{name}": IMAGES[part] for name, part in PARTS.items()}
    np.savez(
        forms.put("data/a.npz", b""), **stored, **{f"y_{k}": LABELS[x] for k, x in PARTS.items()}
    )
    return "data"


@arrays
def pixels_in_one_cell():
    usage = ["Training"] * 6 + ["PublicTest"] * 3 + ["PrivateTest"] * 3
    cells = [" ".join(map(str, image.ravel())) for image in IMAGES]
    return forms.table(
        "faces.csv", ["emotion", "pixels", "Usage"], zip(LABELS, cells, usage, strict=True)
    )


@arrays
def a_column_for_each_pixel():
    for name, part in PARTS.items():
        rows = ([label, *x.ravel()] for label, x in zip(LABELS[part], IMAGES[part], strict=True))
        forms.table(f"data/digits_{name}.csv", ["label", *(f"pixel{n}" for n in range(16))], rows)
    return "data"


@pytest.mark.parametrize("name", ARRAYS)
def test_arrays_in_a_file_give_their_pixels_labels_and_splits(name):
    splits = load(data_dir=ARRAYS[name]())
    for split, part in PARTS.items():
        np.testing.assert_array_equal(splits[split].images, IMAGES[part])
        np.testing.assert_array_equal(splits[split].labels, LABELS[part])


def test_a_competitions_test_pixels_have_no_labels():
    a_column_for_each_pixel()
    rows = ([number, *image.ravel()] for number, image in enumerate(IMAGES))
    forms.table("data/digits_test.csv", ["id", *(f"pixel{n}" for n in range(16))], rows)
    assert list(load(data_dir="data")) == ["train", "validation"]


def attributes(path="list_attr.txt", start="9\nred round\n", separator="  "):
    forms.flat(photos := forms.photos()[:9])
    signs = [[(-1, 1)[n % 2], (-1, 1)[n % 3 > 0]] for n in range(9)]
    rows = (separator.join(map(str, [p.name, *x])) for p, x in zip(photos, signs, strict=True))
    return forms.put(path, start + "\n".join(rows))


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


def of_form(name, pattern):
    return lambda: (forms.write(name, forms.photos())[0], pattern)


def of_images(data, ending):
    for number in range(4):
        forms.put(f"data/{'ab'[number % 2]}/{number}.{ending}", data)
    return {"data_dir": "data", "value_range": [0, 999], "bands": "as_shown"}, f"0.{ending}"


def of_dicom(name):
    data = (Path(pydicom.__file__).parent / f"data/test_files/{name}.dcm").read_bytes()
    return lambda: of_images(data, "dcm")


def of_tiff(**options):
    tifffile.imwrite(data := io.BytesIO(), IMAGES[..., 0].reshape(12, 16).astype("i2"), **options)
    return lambda: of_images(data.getvalue(), "tif")


DAMAGED = {
    "coco": of_form("coco_over_camera_sites", "*.json"),
    "cvat": of_form("cvat", "*.xml"),
    "fiftyone": of_form("fiftyone", "*.json"),
    "json-min": of_form("label_studio_json_min", "*.json"),
    "cls": of_form("class_files", "*.cls"),
    "webdataset": of_form("webdataset", "0.tar"),
    "webdataset with json": of_form("one_shard_with_json", "*.tar"),
    "npz": lambda: ({"data_dir": medmnist()}, "*.npz"),
    "plain npz": lambda: ({"data_dir": keras_in_a_folder()}, "*.npz"),
    "pixel cell": lambda: ({"data_dir": pixels_in_one_cell()}, "*.csv"),
    "pixel columns": lambda: ({"data_dir": a_column_for_each_pixel()}, "*train.csv"),
    "attributes": lambda: ({"data_dir": attributes(), "task": "multilabel"}, "*.txt"),
    **{
        name: of_dicom(name)
        for name in (
            "MR_small",
            "MR_small_RLE",
            "MR_small_jpeg_ls_lossless",
            "MR_small_jp2klossless",
            "SC_rgb_jpeg_gdcm",
            "image_dfl",
        )
    },
    "tiff": of_tiff(),
    "tiled tiff": of_tiff(tile=(16, 16), compression="lzw"),
}


def mutated(data, draw):
    """Cuts it off, or changes, repeats or drops a few bytes, most often near its start."""
    data = bytearray(data)
    for _ in range(draw.randint(1, 3)):
        at = draw.randrange(min(len(data), draw.choice([200, 2000, len(data)])) or 1)
        end = draw.choice([at + 1, at + 1, at + 2, at + 4, len(data)])
        fitting = bytes(draw.choice(b'\0\xff\x7f019-"[,') for _ in data[at:end][:4])
        data[at:end] = draw.choice(
            [fitting, fitting, draw.randbytes(len(fitting)), b"", data[at : end + 9]]
        )
    return bytes(data)


def damage(name, rounds, seed=0):
    """Yields after each damaged file has given examples, or else a short error."""
    keys, pattern = DAMAGED[name]()
    path, draw = min(Path().rglob(pattern)), random.Random(f"{name} {seed}")
    whole = path.read_bytes()
    assert len(load(**keys, validation_fraction=0)["train"])
    for _ in range(rounds):
        path.write_bytes(mutated(whole, draw))
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(".cache")
        try:
            assert len(load(**keys, validation_fraction=0)["train"])
        except UserError as error:
            assert len(str(error)) < 2000
        yield


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_file_gives_examples_or_a_short_error(name):
    tracemalloc.start()
    try:
        list(damage(name, rounds=12))
        assert tracemalloc.get_traced_memory()[1] < 2**31
    finally:
        tracemalloc.stop()
