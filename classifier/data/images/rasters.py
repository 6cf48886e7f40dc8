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
_SCALED_AT_ONCE = 2**20  # pixels
_SENTINEL_2_BAND_COUNTS = (12, 13)


class PixelOptions(NamedTuple):
    """Holds the keys of `train_dataset` that say which pixels a file stands for."""

    bit_depth: int | None = None
    bands: tuple[int, ...] | Literal["as_shown"] | None = None
    value_range: tuple[float, ...] | None = None

    @classmethod
    def of(cls, train: TrainDataset) -> "PixelOptions":
        return cls(train.bit_depth, train.bands, train.value_range)

    @classmethod
    def stored(cls, preprocessing: Mapping[str, Any]) -> "PixelOptions":
        """Returns those of an export. One that records no `bands` took every file as shown."""
        values = {"bands": AS_SHOWN, **preprocessing}
        found: list[Any] = [values.get(name) for name in cls._fields]
        return cls._make(tuple(each) if isinstance(each, list) else each for each in found)

    @property
    def chosen_bands(self) -> tuple[int, ...] | None:
        return None if isinstance(self.bands, str) else self.bands

    @property
    def cache_key(self) -> str:
        """Returns a part of a file's name, which is empty for the default options."""
        return f".{digest(json.dumps(self).encode()):016x}" if any(self) else ""


class TooLarge(ValueError):
    """The image is past a limit. It has not been decoded."""


class Unsettled(ValueError):
    """The file does not say what the model should see, and the options do not either."""

    def __init__(
        self, why: str, bands: tuple[int, ...] | None, value_range: tuple[float, float] | None
    ) -> None:
        super().__init__(why)
        self.bands, self.value_range = bands, value_range  # what this file suggests


@dataclasses.dataclass(frozen=True)
class Raster:
    """Holds an image's values, and what its file says about showing them."""

    values: np.ndarray  # [H, W, bands]
    own_bands: tuple[int, ...] | None = None  # its grey band, or its red, green and blue ones
    own_range: tuple[float, float] | None = None  # the values of black and white
    is_inverted: bool = False  # whether low values are shown bright
    no_data: float | None = None  # marks a pixel without a measurement, which suggests no range


def check_size(height: int, width: int, bands: int, most_values: int) -> None:
    if height * width * bands > most_values:
        raise TooLarge(
            f"is {width:,} x {height:,} pixels of {bands:,} bands, over the limit of "
            f"{most_values:,} values"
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
        raise _unsettled(raster, bands, has_range=bool(value_range))
    black, white = reversed(value_range) if raster.is_inverted else value_range
    pixels = np.empty((*raster.values.shape[:2], len(bands)), np.uint8)
    rows_at_once = _SCALED_AT_ONCE // pixels.shape[1] + 1
    for top in range(0, len(pixels), rows_at_once):
        rows = slice(top, top + rows_at_once)
        with np.errstate(all="ignore"):
            values = raster.values[rows][..., np.array(bands) - 1].astype(np.float64)
            scaled = np.nan_to_num((values - black) * (255 / (white - black)))
        pixels[rows] = np.rint(scaled.clip(0, 255))
    return pixels


def _unsettled(raster: Raster, bands: tuple[int, ...] | None, has_range: bool) -> Unsettled:
    count, problems = raster.values.shape[2], []
    suggested = bands or _usual_bands(count)
    if not bands:
        problems.append(f"{count} bands (train_dataset.bands is not set)")
    if not has_range:
        problems.append("values of no known range (train_dataset.value_range is not set)")
    return Unsettled(
        f"has {' and '.join(problems)}",
        None if bands else suggested,
        None if has_range else _usual_values(raster, suggested),
    )


def _usual_bands(count: int) -> tuple[int, ...]:
    if count in _SENTINEL_2_BAND_COUNTS:
        return (4, 3, 2)  # its red, green and blue
    return (1, 2, 3) if count >= 3 else (1,)


def _usual_values(raster: Raster, bands: tuple[int, ...]) -> tuple[float, float]:
    """Returns the 0.5th and 99.5th percentiles of the measured values."""
    pixels = raster.values.reshape(-1, raster.values.shape[2])
    sample = pixels[:: len(pixels) // _SAMPLED_VALUES + 1, np.array(bands) - 1]
    sample = sample[np.isfinite(sample) & (sample != raster.no_data)].astype(np.float64)
    low, high = np.percentile(sample, [0.5, 99.5]) if sample.size else (np.nan, np.nan)
    return float(low), float(high)


def alpha_holds_data(alpha: np.ndarray) -> bool:
    """Tells a measured band, such as near infrared, from the transparency of a cut-out."""
    opaque = np.iinfo(alpha.dtype).max
    return not (alpha == opaque).any() or bool(((alpha > 0) & (alpha < opaque)).mean() > 0.5)
