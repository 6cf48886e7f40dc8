"""The one preprocessing, which training, evaluation and the exported model share."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import tensorflow as tf

from classifier.config.dataset import TrainDataset
from classifier.data.images.decode import cropped, decode_crop, decode_to_depth
from classifier.data.images.direct import LUMA
from classifier.data.images.rasters import PixelOptions

_GARDEN_PADDING = 32


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Decodes and resizes images. They stay from 0 to 255 until `normalize`, on the device."""

    shape: tuple[int, int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_fraction: float | None = None  # None keeps the whole image
    interpolation: str = "bilinear"  # or bicubic; `model_garden` brings its own crop too
    is_squeezed: bool = False  # whether the crop has the image's aspect, and not that of `shape`
    bit_depth: int | None = None  # of the values in 16-bit files
    is_padded: bool = False
    # These two are applied as a file is checked, which gives the 8-bit PNG that is decoded here.
    bands: tuple[int, ...] | Literal["as_shown"] | None = None
    value_range: tuple[float, ...] | None = None

    @classmethod
    def of(cls, resolved: TrainDataset) -> "Preprocessing":
        size, channels = resolved.image_size, resolved.num_channels
        assert size and channels and resolved.mean and resolved.std
        height, width = (size, size) if isinstance(size, int) else size
        is_gardens = resolved.resize == "model_garden"
        interpolation = "model_garden" if is_gardens else resolved.interpolation or "bilinear"
        shape = (height, width, channels)
        return cls(
            shape,
            resolved.mean,
            resolved.std,
            resolved.crop_fraction,
            interpolation,
            resolved.resize == "squeezed_crop",
            resolved.bit_depth,
            resolved.resize == "pad",
            resolved.bands,
            resolved.value_range,
        )

    @property
    def pixel_options(self) -> PixelOptions:
        return PixelOptions(self.bit_depth, self.bands, self.value_range)

    @property
    def is_gardens(self) -> bool:
        return self.interpolation == "model_garden"

    @property
    def dtype(self) -> tf.DType:
        """Model Garden doesn't round what it has resized."""
        return tf.float32 if self.is_gardens else tf.uint8

    @tf.autograph.experimental.do_not_convert
    def from_bytes(self, data: tf.Tensor) -> tf.Tensor:
        if self.is_gardens:
            return self.crop_of(data, self._centre)
        return self.from_pixels(decode_to_depth(data, self.shape[:2], self.bit_depth)[None])[0]

    def from_pixels(self, images: tf.Tensor) -> tf.Tensor:
        """uint8 [N, any, any, 1 or 3] to [N, *shape]."""
        if self.is_padded:
            return self._padded(images)
        if self.crop_fraction or self.is_gardens:
            images = cropped(images, self._centre(tf.shape(images)[1:3]))
        return self._resized(images)

    def crop_of(self, image: tf.Tensor, choose: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        """Of one image, encoded or not: the window that `choose` picks from its sides, resized.

        Down to about half of each side, bilinear sampling skips hardly a pixel, and is several
        times as quick as filtering. Only random crops, and Garden's resizing, come this way.
        """
        image = tf.convert_to_tensor(image)
        if image.dtype == tf.string:
            needed_size = None if self.is_gardens else self.shape[:2]
            crop = decode_crop(image, choose, needed_size, self.bit_depth)
        else:
            crop = cropped(image, choose(tf.shape(image)[:2]))
        if self.interpolation != "bilinear":
            return self._resized(crop[None])[0]
        return tf.cond(
            tf.reduce_all(tf.shape(crop)[:2] <= [7 * side // 3 for side in self.shape[:2]]),
            lambda: self._resized(crop[None], antialias=False),
            lambda: self._resized(crop[None]),
        )[0]

    def normalize(self, images: tf.Tensor) -> tf.Tensor:
        mean, std = (tf.constant([255.0 * v for v in values]) for values in (self.mean, self.std))
        return (tf.cast(images, tf.float32) - mean) / std

    def window(self, height: int, width: int) -> list[float]:
        """The top, left, height and width of what the model sees. Padding lies beyond the photo."""
        if self.is_padded:
            scale = max(height / self.shape[0], width / self.shape[1])
            rows, columns = scale * self.shape[0], scale * self.shape[1]
            return [(height - rows) / 2, (width - columns) / 2, rows, columns]
        if self.crop_fraction or self.is_gardens:
            return list(self._centre(tf.constant([height, width])).numpy().tolist())
        return [0, 0, height, width]

    def _centre(self, sides: tf.Tensor) -> tf.Tensor:
        scale = tf.cast(sides, tf.float32)
        if self.is_gardens:
            share = self.shape[0] / (self.shape[0] + _GARDEN_PADDING)
            kept = tf.maximum(tf.cast(share * tf.reduce_min(scale), tf.int32), [1, 1])
            return tf.concat([(sides - kept + 1) // 2, kept], 0)
        target = scale if self.is_squeezed else tf.constant(self.shape[:2], tf.float32)
        scale = self.crop_fraction * tf.reduce_min(scale / target)
        kept = tf.maximum(tf.cast(tf.round(scale * target), tf.int32), 1)
        return tf.concat([(sides - kept) // 2, kept], 0)

    def _padded(self, images: tf.Tensor) -> tf.Tensor:
        """In the middle of a field of `mean`, which `normalize` turns to zeros."""
        sides, target = tf.cast(tf.shape(images)[1:3], tf.float32), tf.constant(self.shape[:2])
        scale = tf.reduce_min(tf.cast(target, tf.float32) / sides)
        kept = tf.clip_by_value(tf.cast(tf.round(scale * sides), tf.int32), 1, target)
        pixels = tf.image.resize(images, kept, self.interpolation, antialias=True)
        field = 255 * tf.broadcast_to(tf.constant(self.mean, tf.float32), [3])
        before = (target - kept) // 2
        margins = tf.pad(tf.stack([before, target - kept - before], 1), [[1, 1], [0, 0]])
        pixels = tf.pad(pixels - field, margins) + field
        if self.shape[2] == 1:
            pixels = tf.reduce_sum(pixels * LUMA, axis=3, keepdims=True)
        return tf.ensure_shape(as_bytes(pixels), [None, *self.shape])

    def _resized(self, images: tf.Tensor, antialias: bool = True) -> tf.Tensor:
        if images.shape[1:].as_list() == list(self.shape):
            return tf.cast(images, self.dtype)
        if self.is_gardens:
            pixels = tf.compat.v1.image.resize_bilinear(images, self.shape[:2])
        else:
            pixels = images if antialias else tf.cast(images, tf.float32)  # which has a SIMD path
            pixels = tf.image.resize(
                pixels, self.shape[:2], self.interpolation, antialias=antialias
            )
        pixels = tf.broadcast_to(pixels, [tf.shape(pixels)[0], *self.shape[:2], 3])
        if self.shape[2] == 1:
            pixels = tf.reduce_sum(pixels * LUMA, axis=3, keepdims=True)
        if not self.is_gardens:
            # Only a filter can overshoot the range.
            pixels = as_bytes(pixels) if antialias else tf.cast(tf.math.rint(pixels), tf.uint8)
        return tf.ensure_shape(pixels, [None, *self.shape])


def as_bytes(pixels: tf.Tensor) -> tf.Tensor:
    if pixels.dtype == tf.uint8:
        return pixels
    return tf.saturate_cast(tf.math.rint(pixels), tf.uint8)
