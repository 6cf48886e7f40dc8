"""An encoded file to upright RGB pixels, in TensorFlow operations only."""

import functools

import tensorflow as tf

_RATIOS = (1, 2, 4, 8)


@tf.function(input_signature=[tf.TensorSpec([], tf.string), tf.TensorSpec([2], tf.int32)])
def decode(data: tf.Tensor, needed_size: tf.Tensor) -> tf.Tensor:
    """uint8 [H, W, 3]. A JPEG far larger than is needed is decoded at a reduced size."""
    if tf.strings.substr(data, 0, 2) == b"\xff\xd8":
        image = _upright(_decode_jpeg(data, needed_size), _orientation(data))
    elif _is_png_of_whole_bytes(data):
        image = _on_white(tf.io.decode_png(data, channels=4))
    else:
        image = tf.io.decode_image(data, expand_animations=False)
        if tf.shape(image)[2] % 2 == 0:
            image = _on_white(image)
        image = tf.broadcast_to(image, tf.concat([tf.shape(image)[:2], [3]], 0))
    return tf.ensure_shape(image, [None, None, 3])


def _is_png_of_whole_bytes(data: tf.Tensor) -> tf.Tensor:
    """Asked for alpha, TensorFlow makes a PNG of under 8 bits a pixel all but transparent."""
    header = tf.io.decode_raw(tf.strings.substr(data, 0, 25), tf.uint8, fixed_length=25)
    return (tf.strings.substr(data, 0, 4) == b"\x89PNG") & (header[24] >= 8)


def _decode_jpeg(data: tf.Tensor, needed_size: tf.Tensor) -> tf.Tensor:
    spare = tf.reduce_min(tf.image.extract_jpeg_shape(data)[:2]) // tf.reduce_max(needed_size)
    # Twice what is needed stays, for the resize to filter.
    choice = tf.reduce_sum(tf.cast(spare >= 2 * tf.constant(_RATIOS[1:]), tf.int32))
    at_ratio = functools.partial(tf.io.decode_jpeg, data, channels=3, dct_method="INTEGER_ACCURATE")
    return tf.switch_case(choice, [functools.partial(at_ratio, ratio=r) for r in _RATIOS])


def _on_white(image: tf.Tensor) -> tf.Tensor:
    """As a viewer shows it. Dropping the alpha turns a black drawing into a black square."""
    pixels = tf.cast(image, tf.float32)
    alpha = pixels[..., -1:] / 255
    return tf.cast(tf.round(pixels[..., :-1] * alpha + 255 * (1 - alpha)), tf.uint8)


def _upright(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    if orientation >= 5:
        image = tf.transpose(image, [1, 0, 2])
    if tf.reduce_any(orientation == [2, 3, 6, 7]):
        image = tf.reverse(image, [1])
    if tf.reduce_any(orientation == [3, 4, 7, 8]):
        image = tf.reverse(image, [0])
    return image


def _orientation(jpeg: tf.Tensor) -> tf.Tensor:
    """The EXIF orientation, from 1 to 8; 1 if the file has none, or a damaged one."""
    header = tf.io.decode_raw(tf.strings.substr(jpeg, 0, 2**18), tf.uint8)

    def byte(at: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.gather(header, tf.clip_by_value(at, 0, tf.size(header) - 1)), tf.int32)

    def short(at: tf.Tensor, little_endian: tf.Tensor | bool = False) -> tf.Tensor:
        first, second = byte(at), byte(at + 1)
        return tf.where(little_endian, first + 256 * second, 256 * first + second)

    def is_exif(at: tf.Tensor) -> tf.Tensor:
        return tf.reduce_all(byte(at + tf.constant([1, 4, 5, 6, 7])) == [0xE1, *b"Exif"])

    def is_other_header_segment(at: tf.Tensor) -> tf.Tensor:
        is_header = (at < tf.size(header)) & (byte(at) == 0xFF) & (byte(at + 1) != 0xDA)
        return is_header & ~is_exif(at)

    (at,) = tf.while_loop(is_other_header_segment, lambda at: [at + 2 + short(at + 2)], [2])
    tiff = at + 10
    little = byte(tiff) == ord("I")
    directory = tiff + short(tiff + tf.where(little, 4, 6), little)
    entries = directory + 2 + 12 * tf.range(tf.where(is_exif(at), short(directory, little), 0))
    values = tf.where(short(entries, little) == 0x0112, short(entries + 8, little), 1)
    return tf.reduce_max(tf.concat([tf.where(values <= 8, values, 1), [1]], 0))
