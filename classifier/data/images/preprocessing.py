"""Describes what is done to an image before the network sees it.

`tf_preprocessing.py` carries the description out in TensorFlow operations, and is the definition.
`numpy_preprocessing.py` gives the same pixels for usual files without TensorFlow.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np

from classifier.config.dataset import TrainDataset, takes_interpolation
from classifier.data.images.rasters import PixelOptions
from classifier.garden import resizing as garden

LUMA = (0.299, 0.587, 0.114)  # the weights of red, green and blue in a grey value
JPEG_RATIOS = (1, 2, 4, 8)  # the factors by which a JPEG can be reduced while it is decoded
FULL_SIZE = (2**20, 2**20)  # a needed size for which no JPEG is reduced
STANDARD_KERNELS = ("bilinear", "bicubic")


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Says how images are decoded, cropped, resized and normalised. Exports store these fields."""

    shape: tuple[int, int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_fraction: float | None = None  # None keeps the whole image
    interpolation: str = "bilinear"  # one of STANDARD_KERNELS, or "model_garden"
    is_squeezed: bool = False  # whether the crop has the image's aspect ratio, not that of `shape`
    bit_depth: int | None = None  # how many bits the values of 16-bit files use
    is_padded: bool = False
    # These two are applied during indexing, which converts the file to the 8-bit PNG that is
    # decoded.
    bands: tuple[int, ...] | Literal["as_shown"] | None = None
    value_range: tuple[float, ...] | None = None

    @classmethod
    def of(cls, resolved: TrainDataset) -> Self:
        """Returns the preprocessing of a dataset section whose defaults have been filled in."""
        size, channels = resolved.image_size, resolved.num_channels
        assert size and channels and resolved.mean and resolved.std
        height, width = (size, size) if isinstance(size, int) else size
        resize = resolved.resize or "whole"
        kernel = resolved.interpolation or "bilinear"
        return cls(
            shape=(height, width, channels),
            mean=resolved.mean,
            std=resolved.std,
            crop_fraction=resolved.crop_fraction,
            interpolation=kernel if takes_interpolation(resize) else resize,
            is_squeezed=resize == "squeezed_crop",
            bit_depth=resolved.bit_depth,
            is_padded=resize == "pad",
            bands=resolved.bands,
            value_range=resolved.value_range,
        )

    @classmethod
    def stored(cls, values: Mapping[str, Any]) -> Self:
        """Returns the preprocessing that an export's JSON describes."""
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in values.items()
        }
        return cls(**fields | PixelOptions.stored(values)._asdict())

    @property
    def pixel_options(self) -> PixelOptions:
        return PixelOptions(self.bit_depth, self.bands, self.value_range)

    @property
    def is_standard(self) -> bool:
        """Tells whether this is the package's own preprocessing, rather than Model Garden's.

        Standard preprocessing downscales large JPEGs while decoding, antialiases, and rounds to
        uint8.
        """
        return self.interpolation in STANDARD_KERNELS

    @property
    def dtype(self) -> np.dtype:
        """Returns the type of the resized pixels, which run from 0 to 255."""
        return np.dtype(np.uint8 if self.is_standard else np.float32)

    @property
    def needed_size(self) -> tuple[int, int]:
        """Returns the size that decides how far a JPEG may be reduced while it is decoded."""
        return self.shape[:2] if self.is_standard else FULL_SIZE

    @property
    def centre_fraction(self) -> float | None:
        """Returns the fraction of the image's side that evaluation keeps, or None for all."""
        return self.crop_fraction if self.is_standard else garden.centre_fraction(self.shape[0])
