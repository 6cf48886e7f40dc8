"""Corrupts a file of each supported format at random, from a seed."""

import contextlib
import io
import random
import shutil
from pathlib import Path

import pydicom
import tifffile

import forms
from classifier.errors import UserError
from packed_forms import (
    IMAGES,
    a_column_for_each_pixel,
    attributes,
    keras_in_a_folder,
    medmnist,
    pixels_in_one_cell,
)
from support import load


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


# Each function writes a data set, and returns its config keys and a glob of the file to corrupt.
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


def mutated(data, rng):
    """Truncates the data, or changes, repeats or drops a few bytes, most often near the start."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(min(len(data), rng.choice([200, 2000, len(data)])) or 1)
        end = rng.choice([start + 1, start + 1, start + 2, start + 4, len(data)])
        plausible = bytes(rng.choice(b'\0\xff\x7f019-"[,') for _ in data[start:end][:4])
        data[start:end] = rng.choice(
            [plausible, plausible, rng.randbytes(len(plausible)), b"", data[start : end + 9]]
        )
    return bytes(data)


def damage(name, rounds, seed=0):
    """Yields, for each damaged file, the message that refused it, or None if it was read."""
    keys, pattern = DAMAGED[name]()
    path = min(Path().rglob(pattern))
    rng = random.Random(f"{name} {seed}")
    original = path.read_bytes()
    assert len(load(**keys, validation_fraction=0)["train"])
    for _ in range(rounds):
        path.write_bytes(mutated(original, rng))
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(".cache")
        try:
            assert len(load(**keys, validation_fraction=0)["train"])
        except UserError as error:
            yield str(error)
        else:
            yield None
