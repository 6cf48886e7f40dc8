"""Stops with suggested settings when `bands` or `value_range` is missing or has no effect."""

import collections
import math
from collections.abc import Collection, Mapping

import numpy as np

from classifier.config.dataset import AS_SHOWN
from classifier.data.examples import Examples, Trait
from classifier.data.images.rasters import NeedsPixelOptions, PixelOptions
from classifier.errors import UserError, listing


def proposal(unsettled: Mapping[str, NeedsPixelOptions]) -> UserError:
    """Returns an error that suggests `bands` and `value_range` from the images' own values."""
    (first_image, first_error), *others = unsettled.items()
    settings = []
    meanings = []
    band_counts = collections.Counter(error.bands for error in unsettled.values() if error.bands)
    if band_counts:
        settings.append(f"'train_dataset.bands={_as_list(band_counts.most_common()[0][0])}'")
        meanings.append("one band, or a red, a green and a blue one")
    ranges = [error.value_range for error in unsettled.values() if error.value_range]
    if ranges:
        settings.append(f"'train_dataset.value_range={_as_list(_typical_range(ranges))}'")
        meanings.append("the values of black and white")
    others_note = f" So do {len(others):,} more images." if others else ""
    return UserError(
        f"{first_image}: {first_error}.{others_note} Choose what the model sees: "
        f"{'; and '.join(meanings)}. The data suggests:\n  --set {' --set '.join(settings)}"
    )


def check_options(splits: Mapping[str, Examples], options: PixelOptions) -> None:
    """Refuses a key that would have no effect, and transparency that looks like a measurement."""
    train = splits["train"]
    if options.value_range and not train.have(Trait.SCALED).any():
        raise UserError(
            f"train_dataset.value_range: is for DICOM, TIFF and 16-bit image files, and "
            f"{train.origin} has none. Remove it."
        )
    if options.chosen_bands:
        for examples in splits.values():
            is_applied = examples.facts["is_converted"].all()
            if not (is_applied and train.have(Trait.SEVERAL_BANDS).any()):
                raise UserError(
                    f"train_dataset.bands: is for image files with several bands, and "
                    f"{examples.origin} has none. Remove it."
                )
    suspects = np.flatnonzero(train.have(Trait.DATA_IN_ALPHA))
    if 2 * len(suspects) > len(train):
        colours = [1, 2, 3] if train.facts["channels"][suspects].max() == 3 else [1]
        raise UserError(
            f"{train.origin}: the last band of {len(suspects):,} images is marked as "
            f"transparency, but is hardly ever opaque ({listing(train.names[suspects], 2)}). "
            "Say what it is:\n"
            f"  a measurement, as of infrared: --set 'train_dataset.bands={_as_list(colours)}'\n"
            f"  transparency: --set train_dataset.bands={AS_SHOWN}"
        )


def _typical_range(ranges: Collection[tuple[float, float]]) -> tuple[float, float]:
    """Returns a rounded range that covers the typical values of nine images in ten."""
    measured = [ends for ends in ranges if np.isfinite(ends).all()] or [(0.0, 1.0)]
    lows, highs = np.transpose(measured)
    low, high = np.percentile(lows, 5), np.percentile(highs, 95)
    span = high - low if 0 < high - low < math.inf else max(abs(low), 1)
    digits = 1 - math.floor(math.log10(span))
    step = 10.0**-digits
    low, high = math.floor(low / step) * step, math.ceil(high / step) * step
    return round(low, digits), round(max(high, low + step), digits)


def _as_list(numbers: Collection[float]) -> str:
    return f"[{','.join(np.format_float_positional(x, trim='-') for x in numbers)}]"
