"""Reads the TIFFs that hold measurements: with many bands, or with signed or real values.

Only the pages of the first image are visited. `tifffile`'s own search for series of pages can take
without end in a damaged file.
"""

import io
import json
import re
from typing import Any, NamedTuple

import numpy as np

from classifier.data.images.rasters import Raster, check_size

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB = 0, 1, 2
_GDAL_NO_DATA_TAG = 42113
_MOST_PAGES = 20_000


class _Stack(NamedTuple):
    """Says which pages make up the first image of a file with one value in each pixel."""

    pages: range
    band_axis: int = 0  # of those pages, one after another


def is_tiff(data: bytes) -> bool:
    return data.startswith(_SIGNATURES)


def is_picture(data: bytes) -> bool:
    """Returns whether the header describes a usual picture, which Pillow reads as it is meant."""
    try:
        page = _pages(data).first
        has_alpha = page.samplesperpixel == 2 and any(page.extrasamples)
        has_bands = page.samplesperpixel > 1 + has_alpha or len(_stack(page).pages) > 1
        is_grey = page.photometric in (_MIN_IS_WHITE, _MIN_IS_BLACK)
        return page.dtype in (bool, np.uint8, np.uint16) and not (is_grey and has_bands)
    except Exception:  # Pillow may read it all the same, or else says what is wrong
        return True


def has_plain_colours(data: bytes) -> bool:
    """Returns False for a palette, CMYK or YCbCr, whose values Pillow has to turn into colours."""
    try:
        return _pages(data).first.photometric in (_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB)
    except Exception:
        return False


def read(data: bytes, most_values: int) -> Raster:
    """Of a stack of slices or times, only the first is read."""
    pages = _pages(data)
    page, stack = pages.first, _stack(pages.first)
    depth = page.imagedepth * page.samplesperpixel * len(stack.pages)
    check_size(page.imagelength, page.imagewidth, depth, most_values)
    check_size(page.tilelength, page.tilewidth, page.tiledepth * page.samplesperpixel, most_values)
    if page.dtype is None or page.dtype.kind not in "biuf":
        raise ValueError("has values that are no real numbers; save it with 8 to 64 bits")
    try:
        values = _values(pages, stack)
    except Exception as error:  # the codecs raise errors of many kinds
        raise ValueError(f"is cut off or damaged ({str(error)[:100]})") from None
    own_bands = {1: (1,), 3: (1, 2, 3)}.get(values.shape[2])
    is_8_bit = values.dtype in (bool, np.uint8)
    return Raster(
        values,
        (1, 2, 3) if page.photometric == _RGB else own_bands,
        (0, 2**page.bitspersample - 1) if is_8_bit else None,
        is_inverted=page.photometric == _MIN_IS_WHITE,
        no_data=float(page.nodata) if _GDAL_NO_DATA_TAG in page.tags else None,
    )


def _pages(data: bytes) -> Any:
    import tifffile

    # Without these, it would visit every page of some microscopes' files as it opens them.
    plain: dict[str, Any] = {"is_lsm": False, "is_ndpi": False, "is_scanimage": False}
    return tifffile.TiffFile(io.BytesIO(data), **plain).pages


def _values(pages: Any, stack: _Stack) -> np.ndarray:
    """Returns [H, W, bands]."""
    first = pages.first
    if len(stack.pages) == 1:
        # A page is [separate samples, depth, H, W, interleaved samples].
        samples = first.asarray(squeeze=False, maxworkers=1)[:, 0]
        values = np.moveaxis(samples, 0, -1).reshape(*samples.shape[1:3], -1)
    else:
        others = [pages[at] for at in stack.pages]
        if any((page.shape, page.dtype) != (first.shape, first.dtype) for page in others):
            raise ValueError("its pages differ")
        planes = [page.asarray(maxworkers=1) for page in others]
        values = np.moveaxis(np.stack(planes), stack.band_axis, -1)
    if values.ndim != 3 or not values.size:
        raise ValueError("it has no pixels")
    return values


def _stack(page: Any) -> _Stack:
    """Bands may be pages, as the channels of ImageJ and OME are, and those of a saved array."""
    text, count, step, band_axis = page.description, 1, 1, 0

    def number(pattern: str) -> int:
        match = re.search(rf"{pattern}(\d{{1,9}})", text)
        return int(match[1]) if match else 1

    if page.is_imagej:
        count = number("channels=")
    elif page.is_ome:
        count, order = number('SizeC="'), re.search(r'DimensionOrder="XY(\w*)C', text)
        for axis in order[1] if order else "":
            step *= number(f'Size{axis}="')
    elif match := re.match(r'\{"shape": (\[\d+, \d+, \d+\])', text):
        count, *sides = json.loads(match[1])
        count = count if tuple(sides) == page.shape else 1
        band_axis = 0 if count <= sides[1] else 2
    is_stack = page.samplesperpixel == 1 and 1 < count <= count * step <= _MOST_PAGES
    return _Stack(range(0, count * step, step), band_axis) if is_stack else _Stack(range(1))
