"""Reads the TIFFs that hold measurements: with many bands, or with signed or real values."""

import io
from typing import Any

import numpy as np

from classifier.data.images.rasters import Raster, check_size

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB = 0, 1, 2
_GDAL_NO_DATA_TAG = 42113
_MOST_BANDS = 1000


def is_tiff(data: bytes) -> bool:
    return data.startswith(_SIGNATURES)


def is_picture(data: bytes) -> bool:
    """Returns whether the header describes a usual picture, which Pillow reads as it is meant."""
    try:
        series = _first_series(data)
        page = series.keyframe
        has_alpha = page.samplesperpixel == 2 and any(page.extrasamples)
        is_grey = page.photometric in (_MIN_IS_WHITE, _MIN_IS_BLACK)
        has_other_bands = is_grey and _band_axis(series) is not None and not has_alpha
        return series.dtype in (bool, np.uint8, np.uint16) and not has_other_bands
    except Exception:  # Pillow may read it all the same, or else says what is wrong
        return True


def read(data: bytes, most_values: int) -> Raster:
    """Of a stack of slices or times, only the first is kept."""
    series = _first_series(data)
    page, band_axis = series.keyframe, _band_axis(series)
    others = [axis for axis in range(len(series.shape)) if axis != band_axis]
    *stacked, rows, columns = others
    height, width = series.shape[rows], series.shape[columns]
    count = series.size // (height * width)  # all of a stack is decoded
    check_size(height, width, count, most_values)
    check_size(page.tilelength, page.tilewidth, page.samplesperpixel, most_values)
    if series.dtype.kind not in "biuf":
        raise ValueError(f"has {series.dtype} values; save their magnitude")
    values = series.asarray(maxworkers=1).reshape(series.shape)
    values = values[..., None] if band_axis is None else np.moveaxis(values, band_axis, -1)
    values = values[(0,) * len(stacked)]
    own_bands = {1: (1,), 3: (1, 2, 3)}.get(values.shape[2])
    is_8_bit = values.dtype in (bool, np.uint8)
    return Raster(
        values,
        (1, 2, 3) if page.photometric == _RGB else own_bands,
        (0, 2**page.bitspersample - 1) if is_8_bit else None,
        is_inverted=page.photometric == _MIN_IS_WHITE,
        no_data=float(page.nodata) if _GDAL_NO_DATA_TAG in page.tags else None,
    )


def has_plain_colours(data: bytes) -> bool:
    """Returns False for a palette, CMYK or YCbCr, whose values Pillow has to turn into colours."""
    return _first_series(data).keyframe.photometric in (_MIN_IS_WHITE, _MIN_IS_BLACK, _RGB)


def _first_series(data: bytes) -> Any:
    import tifffile

    return tifffile.TiffFile(io.BytesIO(data)).series[0]


def _band_axis(series: Any) -> int | None:
    """Bands are the samples of a pixel, the channels of a microscope, or a saved array's axis."""
    for letter in "SC":
        if letter in series.axes:
            return int(series.axes.index(letter))
    if series.axes == "QYX" and min(series.shape) <= _MOST_BANDS:
        return 0 if series.shape[0] <= series.shape[2] else 2
    return None
