"""Checks one encoded image, and converts it if TensorFlow cannot decode it."""

from __future__ import annotations

import contextlib
import io
import logging
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from classifier.config.dataset import AS_SHOWN
from classifier.data.examples import Trait, checksum, digest
from classifier.data.images import dicom, rasters, tiff
from classifier.data.images.rasters import PixelOptions, Raster, TooLarge
from classifier.runtime.packages import has_tensorflow
from classifier.runtime.startup import LazyModule, tf
from classifier.runtime.threads import shared

decoding = LazyModule("classifier.data.images.decode")
MAX_FILE_BYTES = 512 * 2**20
MAX_JPEG_PIXELS = 500_000_000  # higher, because a JPEG is downscaled while it is decoded
MAX_OTHER_PIXELS = 250_000_000
_MAX_CONVERTED_SIDE = 2048
_TENSORFLOW_FORMATS = ("JPEG", "MPO", "PNG", "GIF", "BMP", "WEBP")
# Some of Pillow's other formats have no signature, so any file would pass for a damaged one.
_FORMATS_WITH_SIGNATURE = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "AVIF", "HEIF")
# These formats hold video or data, or need another program to draw them.
_UNSUPPORTED_FORMATS = ("BUFR", "EPS", "FLI", "GRIB", "HDF5", "IPTC", "MPEG", "WMF")
_FORMAT_BY_EXTENSION = {
    extension[1:]: name
    for extension, name in Image.registered_extensions().items()
    if name in Image.OPEN
}
EXTENSIONS = {"heic", "heif", "hif", "dcm", "dicom", "ima"} | {
    extension
    for extension, name in _FORMAT_BY_EXTENSION.items()
    if name not in _UNSUPPORTED_FORMATS
}
_NO_OPTIONS = PixelOptions()
_DECODER_LOGGERS = ("PIL", "pydicom", "tifffile", "imagecodecs")


class NoImage(ValueError):
    """Signals bytes that are not an image at all, as opposed to a damaged image."""


class Checked(NamedTuple):
    """Holds what was learnt by decoding an image."""

    height: int  # as the image is shown, after its EXIF orientation
    width: int
    channels: int
    converted: bytes | None  # a PNG to decode in place of the file, if it needs one
    bits: int = 0  # how many bits the largest value of a 16-bit image needs
    is_turned: bool = False  # whether the EXIF orientation swaps the stored height and width
    traits: Trait = Trait.NONE
    patient: int = 0  # a hash of a DICOM file's patient id

    def facts(self, stamp: int, data: bytes) -> tuple[Any, ...]:
        """Returns the image's row of FACTS.

        A converted image gets no checksum, because the cache names its PNG by the content.
        """
        shape = (self.height, self.width, self.channels)
        is_converted = bool(self.converted)
        expected_checksum = 0 if is_converted else checksum(data)
        details = (self.bits, self.is_turned, self.traits, self.patient)
        return (stamp, digest(data), *shape, is_converted, 0, 0, 0, expected_checksum, *details)


def is_image_name(name: str) -> bool:
    return "." in name and name.rpartition(".")[2].lower() in EXTENSIONS


def ending_of(data: bytes) -> str:
    """Returns the usual ending of an encoded image's file name, or "" if it is not known."""
    try:
        with decoders_prepared():
            return f".{str(Image.open(io.BytesIO(data)).format).lower()}"
    except UnidentifiedImageError:
        return ""


@shared
def decoders_prepared() -> Iterator[None]:
    """Turns off Pillow's pixel limit and silences the decoders. Use it around `check`.

    `check` has its own limits and error messages. `pydicom`'s warnings would also quote a patient's
    details.
    """
    pillow_heif.register_heif_opener()
    Image.init()
    limit = Image.MAX_IMAGE_PIXELS
    Image.MAX_IMAGE_PIXELS = None
    loggers = [logging.getLogger(name) for name in _DECODER_LOGGERS]
    were_propagating = [logger.propagate for logger in loggers]
    silence = logging.NullHandler()
    for logger in loggers:
        logger.propagate = False
        logger.addHandler(silence)
    # `catch_warnings` would also undo what another thread does meanwhile.
    warnings.filterwarnings("ignore", module=r"(PIL|pillow_heif|pydicom|tifffile)\.")
    warning_filter = warnings.filters[0]
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = limit
        for logger, propagates in zip(loggers, were_propagating, strict=True):
            logger.propagate = propagates
            logger.removeHandler(silence)
        with contextlib.suppress(ValueError):
            cast(list, warnings.filters).remove(warning_filter)


def check(
    data: bytes,
    options: PixelOptions = _NO_OPTIONS,
    may_be_non_image: bool = False,
    max_pixels: int = MAX_JPEG_PIXELS,
) -> Checked:
    """Decodes a whole image to validate it, and converts it to PNG if TensorFlow needs that.

    A bad image raises whatever its decoder raises, which may be any exception. With
    `may_be_non_image`, only formats with a signature are tried.
    """
    max_values = min(4 * max_pixels, rasters.MAX_VALUES)
    if dicom.is_dicom(data) or (not may_be_non_image and dicom.may_be_bare_dicom(data)):
        return _check_dicom(data, options, max_values)
    if not tiff.is_tiff(data):
        return _check_picture(data, options, may_be_non_image, max_pixels)
    has_options = options.chosen_bands or options.value_range
    if options.bands == AS_SHOWN or tiff.is_picture(data):
        try:
            if not (has_options and tiff.has_plain_colours(data)):
                return _check_picture(data, options, may_be_non_image, max_pixels)
        except (TooLarge, rasters.NeedsPixelOptions):
            raise
        except Exception:  # `tifffile` reads more variants than Pillow.
            if not tiff.has_plain_colours(data):
                raise
    return _convert_raster(tiff.read(data, max_values), options, Trait.TIFF_VALUES)


def _check_dicom(data: bytes, options: PixelOptions, max_values: int) -> Checked:
    try:
        raster, patient = dicom.read(data, not options.value_range, max_values)
    except dicom.NoPixels as error:
        raise NoImage(str(error)) from None
    return _convert_raster(raster, options, Trait.DICOM)._replace(patient=patient)


def _convert_raster(raster: Raster, options: PixelOptions, traits: Trait) -> Checked:
    """Scales a raster to 8-bit pixels, and encodes them as a PNG."""
    pixels = rasters.as_pixels(raster, options)
    if raster.values.shape[2] > 1:
        traits |= Trait.SEVERAL_BANDS
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    is_16_bit = raster.values.dtype == np.uint16 and not (options.value_range or raster.own_range)
    bits = max(int(raster.values.max()).bit_length(), 1) if is_16_bit else 0
    height, width, channels = pixels.shape
    return Checked(height, width, channels, as_png(image), bits, False, traits)


def _check_picture(
    data: bytes, options: PixelOptions, may_be_non_image: bool, max_pixels: int
) -> Checked:
    """Does the work of `check` for the formats that Pillow reads."""
    other_formats = (
        () if may_be_non_image else [name for name in Image.ID if name not in _UNSUPPORTED_FORMATS]
    )
    try:
        image = Image.open(io.BytesIO(data), formats=(*_FORMATS_WITH_SIGNATURE, *other_formats))
    except UnidentifiedImageError:
        raise NoImage("is not an image" if data else "is empty") from None
    except OSError as error:
        raise ValueError(f"is cut off or damaged ({error})") from None
    width, height = image.size
    is_jpeg = image.format in ("JPEG", "MPO")
    limit = min(max_pixels, MAX_JPEG_PIXELS if is_jpeg else MAX_OTHER_PIXELS)
    if width * height > limit:
        raise TooLarge(f"is {width:,} x {height:,} pixels, over the limit of {limit:,}")
    channels = 1 if image.mode.split(";")[0] in ("1", "L", "LA", "I", "F") else 3
    is_16_bit = _has_16_bits(image)
    is_tiff = image.format == "TIFF"
    needs_options = _needs_options(image, options, is_16_bit)
    if needs_options and is_16_bit and image.format == "PNG":
        return _convert_raster(_read_16_bit_png(data), options, Trait.PICTURE_VALUES)
    # A JPEG is checked at an eighth of its size.
    image.draft(image.mode, (_MAX_CONVERTED_SIDE,) * 2 if needs_options else (1, 1))
    try:
        image.load()
    except (OSError, ValueError, EOFError) as error:  # libheif raises the last two.
        raise ValueError(f"is cut off or damaged ({str(error).strip()})") from None
    if needs_options:
        return _convert_loaded(image, options)
    is_turned = _has_swapped_sides(image)
    if is_turned:
        height, width = width, height
    if is_jpeg and image.mode != "CMYK" and data.rstrip(b"\0").endswith(b"\xff\xd9"):
        return Checked(height, width, channels, None, 0, is_turned)
    traits = Trait.NONE
    if image.mode in ("RGBA", "LA") and options.bands != AS_SHOWN:
        alpha = np.asarray(image.getchannel("A"))
        if rasters.alpha_holds_data(alpha):
            traits = Trait.DATA_IN_ALPHA
        # A TIFF's extra band may be data. Other formats define that band as transparency.
        if is_tiff and alpha.max() < 255:
            image.putalpha(255)
    is_huge = not is_jpeg and width * height > (2 * _MAX_CONVERTED_SIDE) ** 2
    if image.format == "PNG":
        is_native = _is_intact_png(data)
    else:
        is_native = image.format in _TENSORFLOW_FORMATS and _decodes_correctly(data)
    is_kept = is_native and not is_huge
    bits = _bits_used(image) if is_16_bit else 0
    is_8_bit_png = image.format == "PNG" and data[24] == 8  # which needs no TensorFlow
    if is_kept and (is_8_bit_png or has_tensorflow()):
        return Checked(height, width, channels, None, bits, is_turned, traits)
    full_size = Image.open(io.BytesIO(data)) if is_jpeg else image
    # A file that TensorFlow would have decoded keeps its size, so that it gets the same answer.
    converted = as_png(full_size, options.bit_depth if is_16_bit else None, keeps_size=is_kept)
    return Checked(height, width, channels, converted, bits, is_turned, traits)


def convert(image: Image.Image, options: PixelOptions) -> bytes:
    """Converts a Pillow image to the PNG that the pipeline would decode for it."""
    is_16_bit = image.mode.startswith("I;16")
    if _needs_options(image, options, is_16_bit):
        return cast(bytes, _convert_loaded(image, options).converted)
    return as_png(image, options.bit_depth if is_16_bit else None)


def _needs_options(image: Image.Image, options: PixelOptions, is_16_bit: bool) -> bool:
    """Tells whether `bands` or `value_range` applies to the image.

    `value_range` leaves an 8-bit image alone, and 32-bit values always need a range.
    """
    has_32_bits = image.mode in ("F", "I") and not is_16_bit
    return bool(options.chosen_bands or has_32_bits or (options.value_range and is_16_bit))


def _convert_loaded(image: Image.Image, options: PixelOptions) -> Checked:
    """Applies `bands` and `value_range` to an image that Pillow has loaded."""
    image = ImageOps.exif_transpose(image)
    if image.mode.split(";")[0] in ("I", "F"):
        values = np.asarray(image, np.uint16 if image.mode.startswith("I;16") else None)
        return _convert_raster(Raster(values[..., None], (1,)), options, Trait.PICTURE_VALUES)
    if image.mode not in ("L", "LA", "RGB", "RGBA"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    raster = Raster(
        np.atleast_3d(np.asarray(image)), None if options.chosen_bands else (1, 2, 3), (0, 255)
    )
    return _convert_raster(raster, options._replace(value_range=None), Trait.NONE)


def _read_16_bit_png(data: bytes) -> Raster:
    """Reads a 16-bit PNG with `imagecodecs`, since Pillow keeps only a colour's high byte."""
    import imagecodecs

    values = np.atleast_3d(imagecodecs.png_decode(data))
    return Raster(values, (1,) if values.shape[2] < 3 else (1, 2, 3))


def _has_swapped_sides(loaded: Image.Image) -> bool:
    """Tells whether the EXIF orientation swaps the height and the width.

    Loading has already rotated a TIFF or a HEIC, and removed its orientation.
    """
    try:
        return loaded.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    except Exception:  # Damaged EXIF data is ignored, as it is in decoding.
        return False


def _has_16_bits(image: Image.Image) -> bool:
    """Tells whether an image has 16-bit values. Call it before `load` cuts colours to 8 bits."""
    is_netpbm = image.format == "PPM" and image.mode == "I"
    return (
        is_netpbm
        or image.mode.startswith("I;16")
        or any(
            re.search(r"(RGB|RGBA|LA);16[BLN]", str(tile[3])) for tile in getattr(image, "tile", ())
        )
    )


def _bits_used(image: Image.Image) -> int:
    if image.mode.startswith("I"):
        return max(int(np.asarray(image).max()).bit_length(), 1)
    return int(np.asarray(image.convert("RGB")).max()).bit_length() + 8


def _is_intact_png(png: bytes) -> bool:
    """Tells whether a PNG has valid checksums and its end, which only TensorFlow insists on."""
    try:
        Image.open(io.BytesIO(png)).verify()
    except (OSError, SyntaxError):
        return False
    return b"IEND\xaeB`\x82" in png


def _decodes_correctly(data: bytes) -> bool:
    """Tells whether TensorFlow decodes the file correctly. It reads fewer variants than Pillow."""
    if data.startswith(b"BM") and data[28:30] not in (b"\x08\0", b"\x18\0"):
        return False  # TensorFlow would take the spare byte of a 32-bit BMP for alpha.
    return not has_tensorflow() or tensorflow_decodes(data)


def tensorflow_decodes(data: bytes) -> bool:
    try:
        decoding.decode(tf.constant(data), (1, 1))
    except tf.errors.OpError:
        return False
    return True


def as_png(image: Image.Image, bit_depth: int | None = None, keeps_size: bool = False) -> bytes:
    """Encodes an image as an upright 8-bit PNG, downscaled if it is very large.

    `bit_depth` says how many bits the values of a 16-bit image use.
    """
    image = ImageOps.exif_transpose(image)
    unused_bits = 16 - (bit_depth or 16)
    if image.mode.startswith("I"):
        image = Image.fromarray(np.minimum(np.asarray(image) >> 8 - unused_bits, 255).astype("u1"))
    elif unused_bits:
        image = image.convert("RGB").point(lambda value: min(value << unused_bits, 255))
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    if not keeps_size:
        image.thumbnail((_MAX_CONVERTED_SIDE, _MAX_CONVERTED_SIDE), Image.Resampling.BILINEAR)
    image.info.clear()  # Otherwise the orientation would be applied twice.
    png = io.BytesIO()
    image.save(png, "PNG", compress_level=1)
    return png.getvalue()
