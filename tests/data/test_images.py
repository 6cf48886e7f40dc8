import io

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageOps

from classifier.config.augmenter import BasicAugmentation
from classifier.data.augment.transforms import augment
from classifier.data.images import formats
from classifier.data.images.tf_preprocessing import TfPreprocessing

ROWS, COLUMNS = np.mgrid[:48, :32]
PHOTO = Image.fromarray(np.stack([ROWS * 5, COLUMNS * 7, ROWS * 2 + COLUMNS * 3], -1).astype("u1"))
KEYS = tf.cast(tf.range(300), tf.uint32)


def encoded(image, form, **options):
    buffer = io.BytesIO()
    image.save(buffer, form, **options)
    return buffer.getvalue()


def preprocessed(data, shape=(48, 32, 3)):
    return TfPreprocessing(shape, (0,), (1,)).from_bytes(tf.constant(data)).numpy().astype(int)


@pytest.mark.parametrize(
    ("form", "mode"),
    [
        *[("JPEG", mode) for mode in ("RGB", "L", "CMYK")],
        *[("PNG", mode) for mode in ("RGB", "RGBA", "P", "L", "LA", "1")],
        ("GIF", "P"),
        ("BMP", "RGB"),
        ("WEBP", "RGB"),
    ],
)
def test_each_format_decodes_as_pillow_decodes_it(form, mode):
    data = encoded(PHOTO.convert(mode), form)
    assert np.abs(preprocessed(data) - Image.open(io.BytesIO(data)).convert("RGB")).mean() < 1.5


@pytest.mark.parametrize("endian", "<>")
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright(orientation, endian):
    exif = Image.Exif()
    exif.endian, exif[0x010F], exif[0x0112] = endian, "camera", orientation
    data = encoded(PHOTO, "JPEG", exif=exif, quality=95)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
    assert np.abs(preprocessed(data, expected.shape) - expected).mean() < 1


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
def test_an_images_recorded_shape_is_the_upright_one(orientation, kind):
    (exif := Image.Exif())[0x0112] = orientation
    with formats.decoders_prepared():
        data = encoded(Image.new("RGB", (48, 16)), kind, exif=exif.tobytes())
        assert formats.check(data)[:2] == ((48, 16) if orientation > 4 else (16, 48))


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "L", "RGB"])
def test_transparency_is_white(mode):
    options = {} if "A" in mode else {"transparency": (0, 0, 0) if mode == "RGB" else 0}
    assert preprocessed(encoded(Image.new(mode, (4, 4), 0), "PNG", **options)).min() == 255


def test_a_png_of_few_or_many_bits_keeps_its_values():
    few = PHOTO.quantize(4)
    np.testing.assert_array_equal(preprocessed(encoded(few, "PNG", bits=2)), few.convert("RGB"))
    many = Image.fromarray((ROWS * 5 * 257).astype(np.uint16))
    np.testing.assert_array_equal(preprocessed(encoded(many, "PNG"))[..., 0], ROWS * 5)


def test_a_large_photo_is_resized_and_greyed_as_pillow_does():
    large = PHOTO.resize((640, 960), Image.Resampling.BICUBIC)
    expected = large.resize((12, 16), Image.Resampling.BILINEAR).convert("L")
    found = preprocessed(encoded(large, "JPEG", quality=95), (16, 12, 1))[..., 0]
    assert np.abs(found - expected).max() <= 2


def augmented(image, **options):
    options = BasicAugmentation(**{"crop": 1, "shift": 0, "rotate": 0} | options)
    return augment(tf.constant(np.stack([image] * len(KEYS))), KEYS, options).numpy()


def test_a_shift_moves_by_every_whole_number_of_pixels_in_range():
    image = np.random.default_rng(0).integers(0, 256, (10, 20, 1), np.uint8)
    padded = np.pad(image, [(1, 1), (2, 2), (0, 0)], "edge")
    expected = {padded[y : y + 10, x : x + 20].tobytes() for y in range(3) for x in range(5)}
    assert {result.tobytes() for result in augmented(image, shift=0.1)} == expected


def test_a_flip_mirrors_about_half():
    results = augmented(np.asarray(PHOTO), flip=True)
    mirrored = [(result == ImageOps.mirror(PHOTO)).all() for result in results]
    assert all(m or (result == PHOTO).all() for m, result in zip(mirrored, results, strict=True))
    assert 0.4 < np.mean(mirrored) < 0.6


def test_a_crop_keeps_its_share_of_the_area():
    results = augmented(np.asarray(PHOTO), crop=0.5).astype(int)
    heights = (results[:, 40, 0, 0] - results[:, 8, 0, 0]) / (32 * 5)
    widths = (results[:, 0, 28, 1] - results[:, 0, 4, 1]) / (24 * 7)
    assert (heights * widths).min() == pytest.approx(0.5, abs=0.02)
    assert (heights * widths).max() == pytest.approx(1, abs=0.02)


def test_a_rotation_stays_within_its_degrees():
    ramp = augmented(np.asarray(PHOTO), rotate=20)[..., 0].astype(int)
    angles = np.degrees(
        np.arctan2(ramp[:, 24, 26] - ramp[:, 24, 6], ramp[:, 34, 16] - ramp[:, 14, 16])
    )
    assert (angles.min(), angles.max()) == pytest.approx((-20, 20), abs=1.5)


def test_the_default_never_mirrors_or_recolours():
    image = np.asarray(PHOTO).copy()
    image[..., 2] = 77
    results = augment(tf.constant(np.stack([image] * len(KEYS))), KEYS, BasicAugmentation()).numpy()
    assert (results[..., 2] == 77).all()
    assert (results[:, 24, -1, 1] > results[:, 24, 0, 1]).all()
