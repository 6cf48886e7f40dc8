"""Implements in TensorFlow the preprocessing that training, evaluation and exports share."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from classifier.config.dataset import TrainDataset
from classifier.data.images.decode import cropped, decode_crop, decode_to_depth
from classifier.data.images.preprocessing import LUMA, Preprocessing
from classifier.garden import resizing as garden
from classifier.runtime.randomness import fold

ChooseWindow = Callable[[tf.Tensor], tf.Tensor]  # [height, width] to [top, left, height, width]


class RandomCrop(NamedTuple):
    """Holds the two functions that choose a training crop."""

    draw: Callable[[tf.Tensor], tf.Tensor]  # maps each example's key to its random numbers
    # `window` maps an image's sides, its random numbers and the minimum area to a crop.
    window: Callable[[tf.Tensor, tf.Tensor, float], tf.Tensor]


class TfPreprocessing(Preprocessing):
    """Decodes and resizes images. Values stay from 0 to 255 until `normalize` runs on device."""

    @tf.autograph.experimental.do_not_convert
    def from_bytes(self, data: tf.Tensor) -> tf.Tensor:
        return self.from_pixels(decode_to_depth(data, self.needed_size, self.bit_depth)[None])[0]

    def from_pixels(self, images: tf.Tensor) -> tf.Tensor:
        """Crops or pads uint8 images [N, H, W, 1 or 3], and resizes them to [N, *shape]."""
        if self.is_padded:
            return self._padded(images)
        if self.centre_fraction:
            images = cropped(images, self._centre(tf.shape(images)[1:3]))
        return self._resized(images)

    def crop_of(self, image: tf.Tensor, choose: ChooseWindow) -> tf.Tensor:
        """Resizes the window that `choose` picks from one image, which may be encoded or decoded.

        When a crop shrinks to no less than about half of each side, bilinear sampling skips hardly
        a pixel, and is several times as fast as antialiasing. Standard preprocessing uses this
        method only for random crops.
        """
        image = tf.convert_to_tensor(image)
        if image.dtype == tf.string:
            needed_size = self.needed_size if self.is_standard else None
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

    def random_crop(self) -> RandomCrop | None:
        """Returns this preprocessing's own random crop, or None to use the augmenter's."""
        return None

    def normalize(self, images: tf.Tensor) -> tf.Tensor:
        mean, std = (tf.constant([255.0 * v for v in values]) for values in (self.mean, self.std))
        return (tf.cast(images, tf.float32) - mean) / std

    def window(self, height: int, width: int) -> list[float]:
        """Returns the [top, left, height, width] of the region of an image that the model sees.

        With padding, the region extends beyond the image.
        """
        if self.is_padded:
            scale = max(height / self.shape[0], width / self.shape[1])
            rows, columns = scale * self.shape[0], scale * self.shape[1]
            return [(height - rows) / 2, (width - columns) / 2, rows, columns]
        if self.centre_fraction:
            return list(self._centre(tf.constant([height, width])).numpy().tolist())
        return [0, 0, height, width]

    def _centre(self, sides: tf.Tensor) -> tf.Tensor:
        """Returns the centre crop [top, left, height, width] of an image of size `sides`."""
        scale = tf.cast(sides, tf.float32)
        target = scale if self.is_squeezed else tf.constant(self.shape[:2], tf.float32)
        scale = self.crop_fraction * tf.reduce_min(scale / target)
        kept_sides = tf.maximum(tf.cast(tf.round(scale * target), tf.int32), 1)
        return tf.concat([(sides - kept_sides) // 2, kept_sides], 0)

    def _padded(self, images: tf.Tensor) -> tf.Tensor:
        """Resizes images to fit, and pads them with `mean`, which `normalize` turns into zeros."""
        sides = tf.cast(tf.shape(images)[1:3], tf.float32)
        target = tf.constant(self.shape[:2])
        scale = tf.reduce_min(tf.cast(target, tf.float32) / sides)
        kept_sides = tf.clip_by_value(tf.cast(tf.round(scale * sides), tf.int32), 1, target)
        pixels = tf.image.resize(images, kept_sides, self.interpolation, antialias=True)
        fill = 255 * tf.broadcast_to(tf.constant(self.mean, tf.float32), [3])
        before = (target - kept_sides) // 2
        margins = tf.pad(tf.stack([before, target - kept_sides - before], 1), [[1, 1], [0, 0]])
        pixels = tf.pad(pixels - fill, margins) + fill
        if self.shape[2] == 1:
            pixels = tf.reduce_sum(pixels * LUMA, axis=3, keepdims=True)
        return tf.ensure_shape(as_bytes(pixels), [None, *self.shape])

    def _resized(self, images: tf.Tensor, antialias: bool = True) -> tf.Tensor:
        if images.shape[1:].as_list() == list(self.shape):
            return tf.cast(images, self.dtype)
        # Without antialiasing, only float32 input takes the fast SIMD path.
        pixels = images if antialias else tf.cast(images, tf.float32)
        pixels = tf.image.resize(pixels, self.shape[:2], self.interpolation, antialias=antialias)
        pixels = self._with_model_channels(pixels)
        # Only the antialiasing filter can overshoot 0 to 255, and so needs a saturating cast.
        pixels = as_bytes(pixels) if antialias else tf.cast(tf.math.rint(pixels), tf.uint8)
        return tf.ensure_shape(pixels, [None, *self.shape])

    def _with_model_channels(self, pixels: tf.Tensor) -> tf.Tensor:
        pixels = tf.broadcast_to(pixels, [tf.shape(pixels)[0], *self.shape[:2], 3])
        return tf.reduce_sum(pixels * LUMA, axis=3, keepdims=True) if self.shape[2] == 1 else pixels


class _GardenPreprocessing(TfPreprocessing):
    """Replaces the crops and the resize with Model Garden's."""

    @tf.autograph.experimental.do_not_convert
    def from_bytes(self, data: tf.Tensor) -> tf.Tensor:
        return self.crop_of(data, self._centre)

    def random_crop(self) -> RandomCrop:
        def draw_seeds(keys: tf.Tensor) -> tf.Tensor:
            return tf.bitcast(fold(keys[..., None], "part", tf.range(2)), tf.int32)

        return RandomCrop(draw_seeds, garden.random_window)

    def _centre(self, sides: tf.Tensor) -> tf.Tensor:
        return garden.centre_window(sides, self.shape[0])

    def _resized(self, images: tf.Tensor, antialias: bool = True) -> tf.Tensor:
        if images.shape[1:].as_list() == list(self.shape):
            return tf.cast(images, self.dtype)
        pixels = self._with_model_channels(garden.resize(images, self.shape[:2]))
        return tf.ensure_shape(pixels, [None, *self.shape])


def in_tensorflow(preprocessing: Preprocessing | TrainDataset) -> TfPreprocessing:
    """Returns the TensorFlow implementation of a preprocessing, or of a resolved dataset's."""
    if isinstance(preprocessing, TrainDataset):
        preprocessing = Preprocessing.of(preprocessing)
    implementation = TfPreprocessing if preprocessing.is_standard else _GardenPreprocessing
    return implementation(**dataclasses.asdict(preprocessing))


def as_bytes(pixels: tf.Tensor) -> tf.Tensor:
    """Rounds and clips pixels to uint8."""
    if pixels.dtype == tf.uint8:
        return pixels
    return tf.saturate_cast(tf.math.rint(pixels), tf.uint8)
