"""Stops where a data set's files and its `bands` and `value_range` don't settle its pixels."""

import collections
import math
from collections.abc import Collection, Mapping

import numpy as np

from classifier.config.dataset import AS_SHOWN
from classifier.data.examples import Examples, Trait
from classifier.data.images.rasters import PixelOptions, Unsettled
from classifier.errors import UserError, listing


def proposal(unsettled: Mapping[str, Unsettled]) -> UserError:
    """Returns the error for those images, with settings that are drawn from their values."""
    (first, why), *others = unsettled.items()
    settings, meanings = [], []
    if bands := collections.Counter(each.bands for each in unsettled.values() if each.bands):
        settings.append(f"'train_dataset.bands={_as_list(bands.most_common()[0][0])}'")
        meanings.append("one band, or a red, a green and a blue one")
    if ranges := [each.value_range for each in unsettled.values() if each.value_range]:
        settings.append(f"'train_dataset.value_range={_as_list(_range_of_most(ranges))}'")
        meanings.append("the values of black and white")
    more = f" So do {len(others):,} more images." if others else ""
    return UserError(
        f"{first}: {why}.{more} Choose what the model sees: {'; and '.join(meanings)}. The data "
        f"suggests:\n  --set {' --set '.join(settings)}"
    )


def check_options(splits: Mapping[str, Examples], options: PixelOptions) -> None:
    """Refuses a key that would have no effect, and transparency that looks like a measurement."""
    train = splits["train"]
    if options.value_range and not train.have(Trait.SCALED).any():
        raise UserError(
            f"train_dataset.value_range: is for DICOM, TIFF and 16-bit image files, and "
            f"{train.origin} has none. Remove it."
        )
    for examples in splits.values() if options.chosen_bands else ():
        is_applied = examples.facts["is_converted"].all()
        if not (is_applied and train.have(Trait.SEVERAL_BANDS).any()):
            raise UserError(
                f"train_dataset.bands: is for image files with several bands, and "
                f"{examples.origin} has none. Remove it."
            )
    odd = np.flatnonzero(train.have(Trait.DATA_IN_ALPHA))
    if 2 * len(odd) > len(train):
        colours = [1, 2, 3] if train.facts["channels"][odd].max() == 3 else [1]
        raise UserError(
            f"{train.origin}: the last band of {len(odd):,} images is marked as transparency, but "
            f"is hardly ever opaque ({listing(train.names[odd], 2)}). Say what it is:\n"
            f"  a measurement, as of infrared: --set 'train_dataset.bands={_as_list(colours)}'\n"
            f"  transparency: --set train_dataset.bands={AS_SHOWN}"
        )


def _range_of_most(ranges: Collection[tuple[float, float]]) -> tuple[float, float]:
    """Returns round ends that hold the usual values of nine images in ten."""
    measured = [each for each in ranges if np.isfinite(each).all()] or [(0.0, 1.0)]
    lows, highs = np.transpose(measured)
    low, high = np.percentile(lows, 5), np.percentile(highs, 95)
    span = high - low if 0 < high - low < math.inf else max(abs(low), 1)
    digits = 1 - math.floor(math.log10(span))
    step = 10.0**-digits
    low, high = math.floor(low / step) * step, math.ceil(high / step) * step
    return round(low, digits), round(max(high, low + step), digits)


def _as_list(numbers: Collection[float]) -> str:
    return f"[{','.join(np.format_float_positional(x, trim='-') for x in numbers)}]"
