"""Turns an image's stored values into 8-bit pixels, by `bands` and `value_range`."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from classifier.config.dataset import AS_SHOWN, TrainDataset
from classifier.data.examples import digest

MAX_VALUES = 250_000_000  # pixels x bands
_SAMPLED_VALUES = 100_000
_PIXELS_PER_CHUNK = 2**20  # scaled at a time, to limit memory
_SENTINEL_2_BAND_COUNTS = (12, 13)


class PixelOptions(NamedTuple):
    """Holds the keys of `train_dataset` that say how a file's values become pixels."""

    bit_depth: int | None = None
    bands: tuple[int, ...] | Literal["as_shown"] | None = None
    value_range: tuple[float, ...] | None = None

    @classmethod
    def of(cls, train: TrainDataset) -> "PixelOptions":
        return cls(train.bit_depth, train.bands, train.value_range)

    @classmethod
    def stored(cls, preprocessing: Mapping[str, Any]) -> "PixelOptions":
        """Returns an export's options. An export that records no `bands` uses `as_shown`."""
        values = {"bands": AS_SHOWN, **preprocessing}
        fields: list[Any] = [values.get(name) for name in cls._fields]
        return cls._make(tuple(value) if isinstance(value, list) else value for value in fields)

    @property
    def chosen_bands(self) -> tuple[int, ...] | None:
        """Returns the band numbers that the user listed, or None for `as_shown` or no setting."""
        return None if isinstance(self.bands, str) else self.bands

    @property
    def cache_key(self) -> str:
        """Returns a file name suffix that identifies the options. It is empty for the defaults."""
        return f".{digest(json.dumps(self).encode()):016x}" if any(self) else ""


class TooLarge(ValueError):
    """Signals that an image exceeds a size limit, and has not been decoded."""


class NeedsPixelOptions(ValueError):
    """Signals that neither the file nor the options say which bands or value range to use."""

    def __init__(
        self, reason: str, bands: tuple[int, ...] | None, value_range: tuple[float, float] | None
    ) -> None:
        super().__init__(reason)
        # These are the settings that this file suggests.
        self.bands = bands
        self.value_range = value_range


@dataclasses.dataclass(frozen=True)
class Raster:
    """Holds an image's values, and what its file says about showing them."""

    values: np.ndarray  # [H, W, bands]
    own_bands: tuple[int, ...] | None = None  # its grey band, or its red, green and blue ones
    own_range: tuple[float, float] | None = None  # the values of black and white
    is_inverted: bool = False  # whether low values are shown bright
    no_data: float | None = None  # the value of a pixel without a measurement


def check_size(height: int, width: int, bands: int, max_values: int) -> None:
    if height * width * bands > max_values:
        raise TooLarge(
            f"is {width:,} x {height:,} pixels of {bands:,} bands, over the limit of "
            f"{max_values:,} values"
        )


def as_pixels(raster: Raster, options: PixelOptions) -> np.ndarray:
    """Returns uint8 [H, W, 1 or 3]. Values past the range are clipped, and NaN is black."""
    count = raster.values.shape[2]
    bands = options.chosen_bands or raster.own_bands
    if bands and max(bands) > count:
        noun = "band" if count == 1 else "bands"
        raise ValueError(f"has {count} {noun}, but train_dataset.bands is {list(bands)}")
    value_range = options.value_range or raster.own_range
    if not value_range and options.bit_depth and raster.values.dtype == np.uint16:
        value_range = (0, 2**options.bit_depth - 1)
    if not (bands and value_range):
        raise _unsettled_error(raster, bands, has_range=bool(value_range))
    black, white = reversed(value_range) if raster.is_inverted else value_range
    pixels = np.empty((*raster.values.shape[:2], len(bands)), np.uint8)
    rows_per_chunk = _PIXELS_PER_CHUNK // pixels.shape[1] + 1
    for top in range(0, len(pixels), rows_per_chunk):
        rows = slice(top, top + rows_per_chunk)
        with np.errstate(all="ignore"):
            values = raster.values[rows][..., np.array(bands) - 1].astype(np.float64)
            scaled = np.nan_to_num((values - black) * (255 / (white - black)))
        pixels[rows] = np.rint(scaled.clip(0, 255))
    return pixels


def _unsettled_error(
    raster: Raster, bands: tuple[int, ...] | None, has_range: bool
) -> NeedsPixelOptions:
    count = raster.values.shape[2]
    problems = []
    suggested = bands or _suggested_bands(count)
    if not bands:
        problems.append(f"{count} bands (train_dataset.bands is not set)")
    if not has_range:
        problems.append("values of no known range (train_dataset.value_range is not set)")
    return NeedsPixelOptions(
        f"has {' and '.join(problems)}",
        None if bands else suggested,
        None if has_range else _suggested_range(raster, suggested),
    )


def _suggested_bands(count: int) -> tuple[int, ...]:
    if count in _SENTINEL_2_BAND_COUNTS:
        return (4, 3, 2)  # Sentinel-2's red, green and blue bands
    return (1, 2, 3) if count >= 3 else (1,)


def _suggested_range(raster: Raster, bands: tuple[int, ...]) -> tuple[float, float]:
    """Returns the 0.5th and 99.5th percentiles of the measured values."""
    pixels = raster.values.reshape(-1, raster.values.shape[2])
    sample = pixels[:: len(pixels) // _SAMPLED_VALUES + 1, np.array(bands) - 1]
    sample = sample[np.isfinite(sample) & (sample != raster.no_data)].astype(np.float64)
    low, high = np.percentile(sample, [0.5, 99.5]) if sample.size else (np.nan, np.nan)
    return float(low), float(high)


def alpha_holds_data(alpha: np.ndarray) -> bool:
    """Tells whether an alpha channel looks like a measurement, such as near infrared."""
    opaque = np.iinfo(alpha.dtype).max
    return not (alpha == opaque).any() or bool(((alpha > 0) & (alpha < opaque)).mean() > 0.5)
