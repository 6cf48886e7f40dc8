"""Decodes an image file to upright RGB pixels, using only TensorFlow operations."""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from classifier.data.images.exif import orientation_of, upright
from classifier.data.images.preprocessing import JPEG_RATIOS
from classifier.runtime import private

_FILE = tf.TensorSpec([], tf.string)


@private.non_inlined_function(_FILE, tf.TensorSpec([2], tf.int32))
def decode(data: tf.Tensor, needed_size: tf.Tensor) -> tf.Tensor:
    """Decodes a file to uint8 [H, W, 3]. A JPEG far larger than `needed_size` is downscaled."""

    def not_jpeg() -> tf.Tensor:
        return tf.cond(
            _is_png_of_whole_bytes(data),
            lambda: _on_white(tf.io.decode_png(data, channels=4)),
            lambda: _decode_other(data),
        )

    image = tf.cond(_is_jpeg(data), lambda: _decode_jpeg(data, needed_size), not_jpeg)
    return tf.ensure_shape(upright(image, orientation_of(data)), [None, None, 3])


def decode_to_depth(
    data: tf.Tensor, needed_size: Sequence[int], bit_depth: int | None
) -> tf.Tensor:
    """Decodes as `decode` does, but scales a 16-bit PNG's colours from `bit_depth` bits.

    The alpha channel is always scaled from all 16 bits.
    """
    if not bit_depth:
        return decode(data, needed_size)

    def deep() -> tf.Tensor:
        values = tf.cast(tf.io.decode_png(data, channels=4, dtype=tf.uint16), tf.int32)
        pixels = tf.minimum(values // ([2 ** (bit_depth - 8)] * 3 + [256]), 255)
        return upright(_on_white(pixels), orientation_of(data))

    image = tf.cond(_is_16_bit_png(data), deep, lambda: decode(data, needed_size))
    return tf.ensure_shape(image, [None, None, 3])


def only_8_bits(data: tf.Tensor) -> tf.Tensor:
    """Returns the data, but fails on a 16-bit PNG, to which a graph can't apply `value_range`."""
    advice = "this model takes a 16-bit image as decoded pixels: see model_card.md"
    with tf.control_dependencies([tf.debugging.Assert(~_is_16_bit_png(data), [advice])]):
        return tf.identity(data)


def _is_16_bit_png(data: tf.Tensor) -> tf.Tensor:
    return _is_png_of_whole_bytes(data) & (_header(data, 25)[24] == 16)


def decode_crop(
    data: tf.Tensor,
    choose: Callable[[tf.Tensor], tf.Tensor],
    needed_size: tuple[int, int] | None,
    bit_depth: int | None = None,
) -> tf.Tensor:
    """Decodes the crop [top, left, height, width] that `choose` picks from [height, width].

    For an upright JPEG, only the crop is decoded. Without a `needed_size`, the JPEG is decoded at
    full size, with TensorFlow's default and less exact DCT.
    """

    def of_any() -> tf.Tensor:
        sides = [4 * side for side in needed_size] if needed_size else [2**20] * 2
        image = decode_to_depth(data, sides, bit_depth)
        return cropped(image, choose(tf.shape(image)[:2]))

    def of_jpeg() -> tf.Tensor:
        window = choose(tf.image.extract_jpeg_shape(data)[:2])
        if needed_size is None:
            return tf.image.decode_and_crop_jpeg(data, window, channels=3)

        def at_ratio(ratio: int) -> tf.Tensor:
            options = {"channels": 3, "ratio": ratio, "dct_method": "INTEGER_ACCURATE"}
            return tf.image.decode_and_crop_jpeg(data, window // ratio, **options)

        choice = _ratio_choice(window[2:], needed_size)
        return tf.switch_case(choice, [functools.partial(at_ratio, ratio) for ratio in JPEG_RATIOS])

    return tf.ensure_shape(tf.cond(_is_upright_jpeg(data), of_jpeg, of_any), [None, None, 3])


def cropped(images: tf.Tensor, window: tf.Tensor) -> tf.Tensor:
    top, left, height, width = tf.unstack(window, 4)
    return images[..., top : top + height, left : left + width, :]


def _is_jpeg(data: tf.Tensor) -> tf.Tensor:
    return tf.strings.substr(data, 0, 2) == b"\xff\xd8"


def _is_upright_jpeg(data: tf.Tensor) -> tf.Tensor:
    """Tells whether the data is a JPEG that needs no rotation.

    Searching for "Exif" comes first, because it is faster than walking the file's chunks.
    """
    pieces = tf.raw_ops.StringSplitV2(input=[data], sep="Exif", maxsplit=1).values
    is_upright = tf.cond(
        tf.size(pieces) == 1, lambda: tf.constant(True), lambda: orientation_of(data) == 1
    )
    return _is_jpeg(data) & is_upright


def _ratio_choice(sides: tf.Tensor, needed_size: tf.Tensor | tuple[int, int]) -> tf.Tensor:
    """Returns the index of the largest of JPEG_RATIOS that leaves twice the needed size.

    The spare pixels are for the antialiased resize to filter.
    """
    spare = tf.reduce_min(sides) // tf.reduce_max(needed_size)
    return tf.reduce_sum(tf.cast(spare >= 2 * tf.constant(JPEG_RATIOS[1:]), tf.int32))


def _header(data: tf.Tensor, length: int) -> tf.Tensor:
    return tf.io.decode_raw(tf.strings.substr(data, 0, length), tf.uint8, fixed_length=length)


def _is_png_of_whole_bytes(data: tf.Tensor) -> tf.Tensor:
    """Tells whether the data is a PNG of at least 8 bits a sample.

    When asked for an alpha channel, TensorFlow makes a PNG with fewer bits almost transparent.
    """
    return (tf.strings.substr(data, 0, 4) == b"\x89PNG") & (_header(data, 25)[24] >= 8)


def _decode_other(data: tf.Tensor) -> tf.Tensor:
    """Decodes a GIF, BMP, WebP or low-depth PNG to RGB."""
    header = _header(data, 1200)
    # On an animated WebP, TensorFlow 2.20 writes past its buffer and takes the process down.
    is_animated = tf.reduce_all(header[8:16] == list(b"WEBPVP8X")) & (header[20] // 2 % 2 == 1)
    check = tf.debugging.Assert(~is_animated, ["an animated WebP cannot be decoded"])
    with tf.control_dependencies([check]):
        image = tf.io.decode_image(tf.identity(data), expand_animations=False)

    def from_palette() -> tf.Tensor:
        # Each entry of a BMP's palette has a blue, a green, a red and a spare byte.
        palette = 14 + tf.cast(header[14], tf.int32)
        return tf.gather(header, palette + 4 * tf.cast(image, tf.int32) + [2, 1, 0])

    has_palette = tf.reduce_all(header[:2] == list(b"BM")) & (header[28] == 8)
    colours = tf.cond(has_palette, from_palette, lambda: image)
    opaque = tf.cond(tf.shape(colours)[2] % 2 == 0, lambda: _on_white(colours), lambda: colours)
    return tf.broadcast_to(opaque, tf.concat([tf.shape(opaque)[:2], [3]], 0))


def _decode_jpeg(data: tf.Tensor, needed_size: tf.Tensor) -> tf.Tensor:
    choice = _ratio_choice(tf.image.extract_jpeg_shape(data)[:2], needed_size)
    at_ratio = functools.partial(tf.io.decode_jpeg, data, channels=3, dct_method="INTEGER_ACCURATE")
    return tf.switch_case(choice, [functools.partial(at_ratio, ratio=r) for r in JPEG_RATIOS])


def _on_white(image: tf.Tensor) -> tf.Tensor:
    """Composites an image onto white. Dropping alpha would make a black drawing all black."""
    pixels = tf.cast(image, tf.float32)
    alpha = pixels[..., -1:] / 255
    return tf.cast(tf.round(pixels[..., :-1] * alpha + 255 * (1 - alpha)), tf.uint8)
