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
from classifier.runtime.startup import LazyModule, tf
from classifier.runtime.threads import shared

decoding = LazyModule("classifier.data.images.decode")
MAX_FILE_BYTES = 512 * 2**20
MAX_JPEG_PIXELS = 500_000_000  # a JPEG is decoded at a reduced size
MAX_OTHER_PIXELS = 250_000_000
_CONVERTED_SIDE = 2048
_NATIVE = ("JPEG", "MPO", "PNG", "GIF", "BMP", "WEBP")  # those that TensorFlow may decode
# Of the other formats, some have no signature, and any file would pass for a damaged one.
_KNOWN_BY_CONTENT = ("JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "AVIF", "HEIF")
# These are films or data, or are drawn by another program.
_NO_STILLS = ("BUFR", "EPS", "FLI", "GRIB", "HDF5", "IPTC", "MPEG", "WMF")
_FORMATS = {e[1:]: name for e, name in Image.registered_extensions().items() if name in Image.OPEN}
EXTENSIONS = {"heic", "heif", "hif", "dcm", "dicom", "ima"} | {
    extension for extension, name in _FORMATS.items() if name not in _NO_STILLS
}
_NO_OPTIONS = PixelOptions()


class NoImage(ValueError):
    """The bytes are no image at all, as opposed to a damaged one."""


class Checked(NamedTuple):
    """Holds what decoding an image has shown."""

    height: int  # as the image is shown, after its EXIF orientation
    width: int
    channels: int
    converted: bytes | None  # a PNG that stands in for it
    bits: int = 0  # that the largest value of a 16-bit image needs
    is_turned: bool = False  # whether the file stores its height and width the other way round
    traits: Trait = Trait.NONE
    patient: int = 0  # a hash of a DICOM file's patient id

    def facts(self, stamp: int, data: bytes) -> tuple[Any, ...]:
        """Returns its row of FACTS. The cache names a converted file by its content."""
        shape, is_converted = (self.height, self.width, self.channels), bool(self.converted)
        verified = 0 if is_converted else checksum(data)
        details = (self.bits, self.is_turned, self.traits, self.patient)
        return (stamp, digest(data), *shape, is_converted, 0, 0, 0, verified, *details)


def is_image_name(name: str) -> bool:
    return "." in name and name.rpartition(".")[2].lower() in EXTENSIONS


@shared
def decoders_prepared() -> Iterator[None]:
    """Around `check`: sets our pixel limits in place of Pillow's, and silences the decoders.

    `pydicom`'s warnings would quote a patient's details.
    """
    pillow_heif.register_heif_opener()
    Image.init()
    limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    loggers = [logging.getLogger(name) for name in ("pydicom", "tifffile", "imagecodecs")]
    were_propagating = [logger.propagate for logger in loggers]
    silence = logging.NullHandler()
    for logger in loggers:
        logger.propagate = False
        logger.addHandler(silence)
    # `catch_warnings` would also undo what another thread does meanwhile.
    warnings.filterwarnings("ignore", module=r"(PIL|pillow_heif|pydicom|tifffile)\.")
    ours = warnings.filters[0]
    try:
        yield
    finally:
        Image.MAX_IMAGE_PIXELS = limit
        for logger, propagates in zip(loggers, were_propagating, strict=True):
            logger.propagate = propagates
            logger.removeHandler(silence)
        with contextlib.suppress(ValueError):
            cast(list, warnings.filters).remove(ours)


def check(
    data: bytes,
    options: PixelOptions = _NO_OPTIONS,
    may_be_litter: bool = False,
    most_pixels: int = MAX_JPEG_PIXELS,
) -> Checked:
    """Decodes all of it. The decoders raise errors of many kinds."""
    most_values = min(4 * most_pixels, rasters.MAX_VALUES)
    if dicom.is_dicom(data) or (not may_be_litter and dicom.may_be_bare_dicom(data)):
        return _check_dicom(data, options, most_values)
    if not tiff.is_tiff(data):
        return _check_picture(data, options, may_be_litter, most_pixels)
    is_for_options = options.chosen_bands or options.value_range
    if options.bands == AS_SHOWN or tiff.is_picture(data):
        try:
            if not (is_for_options and tiff.has_plain_colours(data)):
                return _check_picture(data, options, may_be_litter, most_pixels)
        except (TooLarge, rasters.Unsettled):
            raise
        except Exception:  # `tifffile` knows more variants than Pillow
            if not tiff.has_plain_colours(data):
                raise
    return _of_raster(tiff.read(data, most_values), options, Trait.TIFF_VALUES)


def _check_dicom(data: bytes, options: PixelOptions, most_values: int) -> Checked:
    try:
        raster, patient = dicom.read(data, not options.value_range, most_values)
    except dicom.NoPixels as error:
        raise NoImage(str(error)) from None
    return _of_raster(raster, options, Trait.DICOM)._replace(patient=patient)


def _of_raster(raster: Raster, options: PixelOptions, traits: Trait) -> Checked:
    pixels = rasters.as_pixels(raster, options)
    if raster.values.shape[2] > 1:
        traits |= Trait.SEVERAL_BANDS
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    is_deep = raster.values.dtype == np.uint16 and not (options.value_range or raster.own_range)
    bits = max(int(raster.values.max()).bit_length(), 1) if is_deep else 0
    height, width, channels = pixels.shape
    return Checked(height, width, channels, as_png(image), bits, False, traits)


def _check_picture(
    data: bytes, options: PixelOptions, may_be_litter: bool, most_pixels: int
) -> Checked:
    rare = () if may_be_litter else [name for name in Image.ID if name not in _NO_STILLS]
    try:
        image = Image.open(io.BytesIO(data), formats=(*_KNOWN_BY_CONTENT, *rare))
    except UnidentifiedImageError:
        raise NoImage("is not an image" if data else "is empty") from None
    except OSError as error:
        raise ValueError(f"is cut off or damaged ({error})") from None
    width, height = image.size
    is_jpeg = image.format in ("JPEG", "MPO")
    limit = min(most_pixels, MAX_JPEG_PIXELS if is_jpeg else MAX_OTHER_PIXELS)
    if width * height > limit:
        raise TooLarge(f"is {width:,} x {height:,} pixels, over the limit of {limit:,}")
    channels = 1 if image.mode.split(";")[0] in ("1", "L", "LA", "I", "F") else 3
    is_deep, is_tiff = _has_16_bits(image), image.format == "TIFF"
    needs_options = _takes_options(image, options, is_deep)
    if needs_options and is_deep and image.format == "PNG":
        return _of_raster(_deep_png(data), options, Trait.PICTURE_VALUES)
    # A JPEG is checked at an eighth of its size.
    image.draft(image.mode, (_CONVERTED_SIDE,) * 2 if needs_options else (1, 1))
    try:
        image.load()
    except (OSError, ValueError, EOFError) as error:  # the last two are libheif's
        raise ValueError(f"is cut off or damaged ({str(error).strip()})") from None
    if needs_options:
        return _of_loaded(image, options)
    if is_turned := _is_on_its_side(image):
        height, width = width, height
    if is_jpeg and image.mode != "CMYK" and data.rstrip(b"\0").endswith(b"\xff\xd9"):
        return Checked(height, width, channels, None, 0, is_turned)
    traits = Trait.NONE
    if image.mode in ("RGBA", "LA") and options.bands != AS_SHOWN:
        alpha = np.asarray(image.getchannel("A"))
        traits = Trait.DATA_IN_ALPHA if rasters.alpha_holds_data(alpha) else traits
        if is_tiff and alpha.max() < 255:  # other formats define that band as transparency
            image.putalpha(255)
    is_huge = not is_jpeg and width * height > (2 * _CONVERTED_SIDE) ** 2
    is_native = image.format in _NATIVE and (_is_whole if image.format == "PNG" else _decodes)(data)
    bits = _bits_used(image) if is_deep else 0
    if is_native and not is_huge:
        return Checked(height, width, channels, None, bits, is_turned, traits)
    whole = Image.open(io.BytesIO(data)) if is_jpeg else image
    converted = as_png(whole, options.bit_depth if is_deep else None)
    return Checked(height, width, channels, converted, bits, is_turned, traits)


def convert(image: Image.Image, options: PixelOptions) -> bytes:
    """Returns the PNG that stands in for an image which Pillow has opened."""
    is_deep = image.mode.startswith("I;16")
    if _takes_options(image, options, is_deep):
        return cast(bytes, _of_loaded(image, options).converted)
    return as_png(image, options.bit_depth if is_deep else None)


def _takes_options(image: Image.Image, options: PixelOptions, is_deep: bool) -> bool:
    """`value_range` leaves an 8-bit picture alone, and 32-bit values always need one."""
    has_32_bits = image.mode in ("F", "I") and not is_deep
    return bool(options.chosen_bands or has_32_bits or (options.value_range and is_deep))


def _of_loaded(image: Image.Image, options: PixelOptions) -> Checked:
    image = ImageOps.exif_transpose(image)
    if image.mode.split(";")[0] in ("I", "F"):
        values = np.asarray(image, np.uint16 if image.mode.startswith("I;16") else None)
        return _of_raster(Raster(values[..., None], (1,)), options, Trait.PICTURE_VALUES)
    if image.mode not in ("L", "LA", "RGB", "RGBA"):
        image = image.convert("L" if image.mode == "1" else "RGB")
    raster = Raster(
        np.atleast_3d(np.asarray(image)), None if options.chosen_bands else (1, 2, 3), (0, 255)
    )
    return _of_raster(raster, options._replace(value_range=None), Trait.NONE)


def _deep_png(data: bytes) -> Raster:
    """Of colours, Pillow keeps only the high bytes."""
    import imagecodecs

    values = np.atleast_3d(imagecodecs.png_decode(data))
    return Raster(values, (1,) if values.shape[2] < 3 else (1, 2, 3))


def _is_on_its_side(loaded: Image.Image) -> bool:
    """Loading has already turned a TIFF or a HEIC, and removed its orientation."""
    try:
        return loaded.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
    except Exception:  # damaged EXIF is ignored, as in decoding
        return False


def _has_16_bits(image: Image.Image) -> bool:
    """Before it is loaded: of colours, Pillow keeps only the high bytes."""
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


def _is_whole(png: bytes) -> bool:
    """Pillow shows a PNG with a wrong checksum, or without its end. TensorFlow refuses it."""
    try:
        Image.open(io.BytesIO(png)).verify()
    except (OSError, SyntaxError):
        return False
    return b"IEND\xaeB`\x82" in png


def _decodes(data: bytes) -> bool:
    """Of some formats, TensorFlow takes fewer variants than Pillow."""
    if data.startswith(b"BM") and data[28:30] not in (b"\x08\0", b"\x18\0"):
        return False  # it would take the spare byte of a 32-bit BMP for alpha
    return tensorflow_decodes(data)


def tensorflow_decodes(data: bytes) -> bool:
    try:
        decoding.decode(tf.constant(data), (1, 1))
    except tf.errors.OpError:
        return False
    return True


def as_png(image: Image.Image, bit_depth: int | None = None) -> bytes:
    """`bit_depth` is that of a 16-bit image's values."""
    image, unused_bits = ImageOps.exif_transpose(image), 16 - (bit_depth or 16)
    if image.mode.startswith("I"):
        image = Image.fromarray(np.minimum(np.asarray(image) >> 8 - unused_bits, 255).astype("u1"))
    elif unused_bits:
        image = image.convert("RGB").point(lambda value: min(value << unused_bits, 255))
    image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    image.thumbnail((_CONVERTED_SIDE, _CONVERTED_SIDE), Image.Resampling.BILINEAR)
    image.info.clear()  # or the orientation would be applied twice
    image.save(png := io.BytesIO(), "PNG", compress_level=1)
    return png.getvalue()
