"""Computes random numbers as a pure function of a key: the same on any device, and under XLA.

TensorFlow's stateless operations give different numbers under XLA. They also take one seed for each
call, whereas each example needs its own. Keys are uint32 tensors, and `fold` derives new keys from
them.
"""

import zlib
from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

T = TypeVar("T")


def scramble(x: tf.Tensor) -> tf.Tensor:
    """Applies MurmurHash3's 32-bit finaliser, a bijection in which each bit affects all others."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = _xor_shifted(x, shift) * tf.constant(factor, tf.uint32)
    return _xor_shifted(x, 16)


def fold(key: tf.Tensor | int, *salts: tf.Tensor | int | str) -> tf.Tensor:
    """Derives a new key by mixing each salt into `key` in turn.

    Shapes broadcast, so a salt that is a range gives one key for each element.
    """
    key = _as_uint32(key)
    for salt in salts:
        key = scramble(tf.bitwise.bitwise_xor(key, scramble(_as_uint32(salt) + _GOLDEN_RATIO)))
    return key


def step_key(seed: int, step: tf.Tensor) -> tf.Tensor:
    return fold(seed, "step", step)


def uniform(keys: tf.Tensor, low: float = 0.0, high: float = 1.0) -> tf.Tensor:
    """Returns one uniform float32 in [low, high) for each key."""
    top_bits = tf.bitwise.right_shift(keys, tf.constant(8, tf.uint32))
    return low + tf.cast(tf.bitcast(top_bits, tf.int32), tf.float32) * ((high - low) / 2**24)


def for_each_key(function: Callable[[tf.Tensor], T], keys: tf.Tensor) -> T:
    """Returns `function(keys)`, with bit-identical results for a key in a batch of any size.

    A CPU rounds `exp`, `sin` and the like differently for leftover elements that don't fill a SIMD
    vector, so the keys are padded to whole vectors.
    """
    count = keys.shape[0]
    padded = tf.concat([keys, tf.zeros([-count % _SIMD_MULTIPLE], keys.dtype)], 0)
    return tf.nest.map_structure(lambda values: values[:count], function(padded))


_SIMD_MULTIPLE = 64
_GOLDEN_RATIO = 0x9E3779B9  # keeps a salt of 0 from scrambling to 0


def _as_uint32(value: tf.Tensor | int | str) -> tf.Tensor:
    if isinstance(value, str):
        value = zlib.crc32(value.encode())
    return tf.constant(value, tf.uint32) if isinstance(value, int) else tf.cast(value, tf.uint32)


def _xor_shifted(x: tf.Tensor, shift: int) -> tf.Tensor:
    return tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, tf.constant(shift, tf.uint32)))
