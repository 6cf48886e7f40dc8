"""Checks that one photo decodes to the same tensor in every supported format."""

import concurrent.futures
import io
import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
import tensorflow as tf
from PIL import Image

from classifier.config.dataset import TrainDataset
from classifier.data import cache, manifest
from classifier.data.batching.pipeline import Pipeline
from classifier.data.findings import findings
from classifier.data.images.decode import decode
from classifier.errors import UserError
from support import load, write_photos

pillow_heif.register_heif_opener()
ROWS, COLUMNS = np.mgrid[:96, :64]
PHOTO = Image.fromarray(np.stack([ROWS * 2.5, COLUMNS * 3.5, ROWS + COLUMNS * 2], -1).astype("u1"))
GREY = PHOTO.convert("L")
DEEP = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
T = Image.Transpose
# What a camera stores for each orientation: the inverse of what the tag asks for.
STORED = [
    None,
    T.FLIP_LEFT_RIGHT,
    T.ROTATE_180,
    T.FLIP_TOP_BOTTOM,
    T.TRANSPOSE,
    T.ROTATE_90,
    T.TRANSVERSE,
    T.ROTATE_270,
]


def tensors(folder, **keys):
    examples = load(data_dir=folder, validation_fraction=0, **keys)["train"]
    options = TrainDataset(image_size=(48, 32), num_channels=3, mean=0, std=1, **keys)
    batches = Pipeline(examples, options).for_evaluation(
        tf.distribute.InputContext(), batch=len(examples)
    )
    return dict(
        zip(examples.names, next(batches.as_numpy_iterator())["images"].astype(int), strict=True)
    )


def test_every_form_and_orientation_gives_the_same_tensor():
    Path("photos/colour").mkdir(parents=True)
    Path("photos/grey").mkdir()
    forms = [
        *[(PHOTO, form, {}) for form in ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "HEIF")],
        *[(PHOTO, form, {}) for form in ("AVIF", "PPM", "TGA", "JPEG2000", "PCX", "SGI", "QOI")],
        (PHOTO, "JPEG", {"progressive": True}),
        (PHOTO, "WEBP", {"lossless": True}),
        *[
            (PHOTO, form, {"save_all": True, "append_images": [GREY.convert("RGB")]})
            for form in ("GIF", "WEBP", "MPO")
        ],
        *[(PHOTO.convert("CMYK"), form, {}) for form in ("JPEG", "TIFF")],
        *[(PHOTO.quantize(256), form, {}) for form in ("PNG", "BMP")],
        *[(PHOTO.convert("RGBA"), form, {}) for form in ("PNG", "BMP", "WEBP", "TIFF")],
        *[(GREY, form, {}) for form in ("JPEG", "PNG", "BMP")],
        *[(DEEP, form, {}) for form in ("PNG", "TIFF", "PPM")],
    ]
    for form in ("JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"):
        for orientation, turn in enumerate(STORED[1:], 2):
            (exif := Image.Exif())[0x0112] = orientation
            forms.append((PHOTO.transpose(turn), form, {"exif": exif.tobytes()}))
    for index, (image, form, options) in enumerate(forms):
        kind = "grey" if image in (GREY, DEEP) else "colour"
        image.save(f"photos/{kind}/{index} {form} [é].JPG", form, **options)  # found by content
    found = tensors("photos")
    assert len(found) == len(forms)
    errors = {}
    for name, pixels in found.items():
        expected = (GREY.convert("RGB") if "grey" in name else PHOTO).resize(
            (32, 48), Image.Resampling.BILINEAR
        )
        errors[name] = np.abs(pixels - expected).mean()
    print(f"{len(errors)} forms; the largest mean error is {max(errors.values()):.2f} of 255")
    assert {name: error for name, error in errors.items() if error > 3} == {}


def test_a_converted_image_is_made_again_if_the_cache_is_lost():
    write_photos("photos", ["blue", "red"], count=1)
    PHOTO.save("photos/red/scan.tiff")
    first = load(data_dir="photos", cache_dir="cache", validation_fraction=0)["train"]
    shutil.rmtree("cache")
    again = load(
        known=[manifest.encode(first)], data_dir="photos", cache_dir="cache", validation_fraction=0
    )
    np.testing.assert_array_equal(Image.open(again["train"].images[-1]), PHOTO)
    assert Path(again["train"].images[-1].decode()).is_relative_to(Path("cache").resolve())


def test_a_cache_entry_is_whole_or_absent_whoever_writes_it():
    def interrupted():
        yield b"half"
        assert not Path("cache/entry").exists()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.put("cache/entry", interrupted())
    with concurrent.futures.ThreadPoolExecutor(8) as jobs:
        list(jobs.map(lambda _: cache.put("cache/entry", [b"ab" * 9999] * 9), range(32)))
    assert [path.read_bytes() for path in Path("cache").iterdir()] == [b"ab" * 9999 * 9]


def test_files_past_the_limits_are_refused_from_their_headers_in_all_splits_at_once(capsys):
    write_photos("data/train", count=1)
    write_photos("data/val", count=1)
    PHOTO.save(png := io.BytesIO(), "PNG")
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + png.getvalue()[24:29]
    huge = (
        png.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + png.getvalue()[33:]
    )
    Path("data/train/red/huge.png").write_bytes(huge)
    with open("data/val/red/long.jpg", "wb") as file:
        file.truncate(2**33)
    with pytest.raises(
        UserError, match=r"(?s)huge\.png: is 60,000 x 60,000.*long\.jpg: is over the limit"
    ):
        load(data_dir="data")
    assert [len(split) for split in load(data_dir="data", on_bad_image="skip").values()] == [3, 3]
    assert "huge.png" in capsys.readouterr().err


def test_findings_name_what_would_spoil_a_result():
    write_photos("data/train", ["Red ", "blue", "red"], count=5)
    write_photos("data/val", ["blue"], count=1, seed=1)
    shutil.copy("data/train/blue/0.jpg", "data/val/blue/copy.jpg")
    shutil.move("data/train/blue/1.png", "data/train/red/odd.png")
    shutil.copy("data/train/red/odd.png", "data/train/Red /odd.png")
    expected = [
        "blue (4)",
        "'Red ' and 'red'",
        "blue/0.jpg = blue/copy.jpg",
        "Red /odd.png = red/odd.png",
    ]
    assert all(
        words in line for words, line in zip(expected, findings(load(data_dir="data")), strict=True)
    )


def test_the_exported_decoder_refuses_the_webp_that_would_crash_tensorflow():
    PHOTO.save(webp := io.BytesIO(), "WEBP", save_all=True, append_images=[GREY.convert("RGB")])
    with pytest.raises(tf.errors.InvalidArgumentError, match="animated WebP"):
        decode(webp.getvalue(), (8, 8))


def test_twelve_bit_values_get_a_warning_and_with_the_setting_are_as_bright_as_eight():
    write_photos("photos", ["blue"], count=1)
    Path("photos/scans").mkdir()
    GREY.save("photos/scans/8.png")
    for ending in ("png", "tif", "pgm"):
        Image.fromarray(np.asarray(GREY).astype(np.uint16) * 16 + 7).save(
            f"photos/scans/12.{ending}"
        )
    assert "Set train_dataset.bit_depth: 12." in list(findings(load(data_dir="photos")))[-1]
    assert "turns parts of them white" in list(findings(load(data_dir="photos"), 10))[-1]
    found = tensors("photos", bit_depth=12)
    for ending in ("png", "tif", "pgm"):
        np.testing.assert_array_equal(found[f"scans/12.{ending}"], found["scans/8.png"])
