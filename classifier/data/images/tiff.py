"""Reads the TIFFs that hold measurements: many bands, or signed or floating-point values.

Only the pages of the first image are visited, because `tifffile`'s own search for series of pages
may never end in a damaged file.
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
_MAX_PAGES = 20_000


class _Stack(NamedTuple):
    """Says which pages make up the first image of a file with one value in each pixel."""

    pages: range
    band_axis: int = 0  # the axis of the stacked pages that holds the bands


def is_tiff(data: bytes) -> bool:
    return data.startswith(_SIGNATURES)


def is_picture(data: bytes) -> bool:
    """Tells whether the header describes an ordinary picture, which Pillow reads correctly."""
    try:
        page = _pages(data).first
        has_alpha = page.samplesperpixel == 2 and any(page.extrasamples)
        picture_samples = 2 if has_alpha else 1
        has_bands = page.samplesperpixel > picture_samples or len(_stack(page).pages) > 1
        is_grey = page.photometric in (_MIN_IS_WHITE, _MIN_IS_BLACK)
        return page.dtype in (bool, np.uint8, np.uint16) and not (is_grey and has_bands)
    except Exception:  # Pillow may still read the file, or else will say what is wrong.
        return True


def has_plain_colours(data: bytes) -> bool:
    """Tells whether the values are grey or RGB. A palette, CMYK or YCbCr needs Pillow."""
    try:
        return _pages(data).first.photometric in (_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB)
    except Exception:
        return False


def read(data: bytes, max_values: int) -> Raster:
    """Reads a TIFF's values. From a stack of slices or time points, it reads only the first."""
    pages = _pages(data)
    page = pages.first
    stack = _stack(page)
    depth = page.imagedepth * page.samplesperpixel * len(stack.pages)
    check_size(page.imagelength, page.imagewidth, depth, max_values)
    check_size(page.tilelength, page.tilewidth, page.tiledepth * page.samplesperpixel, max_values)
    if page.dtype is None or page.dtype.kind not in "biuf":
        raise ValueError("has values that are not real numbers; save it with 8 to 64 bits")
    try:
        values = _values(pages, stack)
    except Exception as error:  # The codecs raise errors of many kinds.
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

    # Without these options, `tifffile` would visit every page of some microscope files on opening.
    options: dict[str, Any] = {"is_lsm": False, "is_ndpi": False, "is_scanimage": False}
    return tifffile.TiffFile(io.BytesIO(data), **options).pages


def _values(pages: Any, stack: _Stack) -> np.ndarray:
    """Decodes the stack's pages to an array [H, W, bands]."""
    first = pages.first
    if len(stack.pages) == 1:
        # A page is [separate samples, depth, H, W, interleaved samples].
        samples = first.asarray(squeeze=False, maxworkers=1)[:, 0]
        values = np.moveaxis(samples, 0, -1).reshape(*samples.shape[1:3], -1)
    else:
        stack_pages = [pages[index] for index in stack.pages]
        if any((page.shape, page.dtype) != (first.shape, first.dtype) for page in stack_pages):
            raise ValueError("its pages differ")
        planes = [page.asarray(maxworkers=1) for page in stack_pages]
        values = np.moveaxis(np.stack(planes), stack.band_axis, -1)
    if values.ndim != 3 or not values.size:
        raise ValueError("it has no pixels")
    return values


def _stack(page: Any) -> _Stack:
    """Finds the pages that hold the first image's bands, from the first page's description.

    ImageJ files, OME files and arrays saved by `tifffile` may store each band as a page.
    """
    text = page.description
    count = step = 1
    band_axis = 0

    def number(pattern: str) -> int:
        match = re.search(rf"{pattern}(\d{{1,9}})", text)
        return int(match[1]) if match else 1

    if page.is_imagej:
        count = number("channels=")
    elif page.is_ome:
        count = number('SizeC="')
        order = re.search(r'DimensionOrder="XY(\w*)C', text)
        for axis in order[1] if order else "":
            step *= number(f'Size{axis}="')
    elif match := re.match(r'\{"shape": (\[\d+, \d+, \d+\])', text):
        count, *sides = json.loads(match[1])
        count = count if tuple(sides) == page.shape else 1
        band_axis = 0 if count <= sides[1] else 2
    is_stack = page.samplesperpixel == 1 and 1 < count <= count * step <= _MAX_PAGES
    return _Stack(range(0, count * step, step), band_axis) if is_stack else _Stack(range(1))
