"""Compares decoding and resizing without TensorFlow to TensorFlow's kernels."""

import io

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from classifier.data import examples
from classifier.data.images import formats, numpy_preprocessing
from classifier.data.images.resizer import Resizer
from classifier.data.images.tf_preprocessing import TfPreprocessing

SIDES = st.integers(1, 150)
FRAMINGS = [{}, {"is_padded": True}, {"crop_fraction": 0.875}]
FRAMINGS += [{"crop_fraction": 0.9, "is_squeezed": True}]
FORMS = [("JPEG", "RGB"), ("JPEG", "L"), *(("PNG", m) for m in ("RGB", "RGBA", "L", "LA", "P"))]


def encoded(height, width, form, mode, orientation=1, **options):
    pixels = np.random.default_rng(height * width).integers(0, 256, (height, width, 4), np.uint8)
    (exif := Image.Exif())[0x0112] = orientation
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), form, exif=exif, **options)
    return file.getvalue()


def in_numpy(data, preprocessing):
    pixels = numpy_preprocessing.decode(data, max(preprocessing.needed_size))
    return numpy_preprocessing.resize(pixels, preprocessing)


@settings(max_examples=60)
@given(
    st.tuples(st.integers(7, 9), st.integers(7, 9), st.sampled_from([1, 3])),
    st.tuples(st.integers(7, 9), st.integers(7, 9), st.sampled_from([1, 3])),
    st.sampled_from(FRAMINGS),
    st.sampled_from(["bilinear", "bicubic"]),
)
def test_an_array_is_resized_as_tensorflow_does_it(stored_shape, shape, framing, kernel):
    mean = (0.485, 0.456, 0.406)[: shape[2]]
    preprocessing = TfPreprocessing(shape, mean, mean, interpolation=kernel, **framing)
    pixels = np.random.default_rng(0).integers(0, 256, stored_shape, np.uint8)
    expected = preprocessing.from_pixels(tf.constant(pixels[None]))[0]
    np.testing.assert_array_equal(Resizer(preprocessing).from_pixels(pixels), expected)


@given(st.binary(max_size=3000))
def test_the_checksum_is_the_one_that_the_input_pipeline_computes(data):
    expected = tf.strings.to_hash_bucket_fast(data, examples.CHECKSUM_BUCKETS)
    assert examples.checksum(data) == expected


@settings(max_examples=150)
@given(
    st.tuples(SIDES, SIDES),
    st.sampled_from(FORMS),
    st.integers(0, 9),
    st.tuples(st.integers(1, 40), st.integers(1, 40), st.sampled_from([1, 3])),
    st.sampled_from(FRAMINGS),
    st.sampled_from(["bilinear", "bicubic"]),
)
def test_every_pixel_is_tensorflows(sides, form, orientation, shape, framing, kernel):
    mean = (0.485, 0.456, 0.406)[: shape[2]]
    preprocessing = TfPreprocessing(shape, mean, mean, interpolation=kernel, **framing)
    data = encoded(*sides, *form, orientation)
    found = in_numpy(data, preprocessing)
    np.testing.assert_array_equal(found, preprocessing.from_bytes(data))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "mode", "options"),
    [
        *(("JPEG", "RGB", {"subsampling": n, "progressive": n == 1}) for n in range(3)),
        ("JPEG", "RGB", {"xmp": b'<x tiff:Orientation="6"/>', "orientation": 0}),
        ("JPEG", "CMYK", {}),
        ("PNG", "P", {"transparency": 3}),
        ("PNG", "L", {"transparency": 90}),
        ("PNG", "1", {}),
        ("PNG", "I;16", {}),
        ("WEBP", "RGBA", {}),
        ("GIF", "P", {}),
    ],
)
def test_any_file_at_any_reduction_is_resized_as_tensorflow_does_it(form, mode, options):
    data = encoded(203, 331, form, mode, **options)
    for side in (9, 20, 50, 203):
        preprocessing = TfPreprocessing((side, side, 3), (0.5,) * 3, (0.5,) * 3)
        found = Resizer(preprocessing).from_bytes(data)
        np.testing.assert_array_equal(found, preprocessing.from_bytes(data))


def test_odd_exif_is_read_alike():
    plain = encoded(24, 32, "JPEG", "RGB", 6)
    at, tag = plain.index(b"\xff\xe1"), b"\x01\x12\0\3\0\0\0\1\0\6\0\0"
    assert tag in plain
    preprocessing = TfPreprocessing((8, 8, 3), (0.5,) * 3, (0.5,) * 3)
    for data in (
        plain.replace(tag, b"\x01\x12\0\4\0\0\0\1\0\0\0\6"),
        plain.replace(tag, b"\x01\x12\0\3\0\0\0\2\0\6\0\3"),
        plain.replace(b"Exif\0\0", b"Exif\0\xff"),
        plain.replace(b"MM\0*\0\0\0\x08", b"MM\0*\x70\0\0\x08"),
        plain[:at] + b"\xff" + plain[at:],
        plain[:at] + b"\1\2" + plain[at:],
    ):
        found = in_numpy(data, preprocessing)
        np.testing.assert_array_equal(found, preprocessing.from_bytes(data))


def test_a_png_that_only_pillow_reads_is_converted():
    whole = encoded(9, 7, "PNG", "RGB")
    assert formats.check(whole).converted is None
    for data in (whole[:-12], whole[:-2], whole[:-16] + b"????" + whole[-12:]):
        found = Image.open(io.BytesIO(formats.check(data).converted))
        np.testing.assert_array_equal(found, Image.open(io.BytesIO(whole)))
