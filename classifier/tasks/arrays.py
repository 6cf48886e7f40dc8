"""Provides the operations that turn logits into answers, for both tensors and NumPy arrays.

Each task therefore defines its answers once. That definition builds the exported graph, and also
lets `predict` run without TensorFlow. Every reduction here is over axis 1, the class axis.
"""

from typing import Any

import numpy as np
from scipy import special

from classifier.runtime.startup import tf

_MAX_ROWS_WITHOUT_BLAS = 64


def _is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray)


def cast(x: Any, dtype: str) -> Any:
    return x.astype(dtype) if _is_array(x) else tf.cast(x, dtype)


def softmax(x: Any) -> Any:
    return special.softmax(x, 1) if _is_array(x) else tf.nn.softmax(x)


def sigmoid(x: Any) -> Any:
    return special.expit(x) if _is_array(x) else tf.sigmoid(x)


def argmax(x: Any) -> Any:
    return x.argmax(1) if _is_array(x) else tf.argmax(x, axis=1)


def row_sum(x: Any) -> Any:
    return x.sum(1) if _is_array(x) else tf.reduce_sum(x, axis=1)


def row_max(x: Any) -> Any:
    return x.max(1) if _is_array(x) else tf.reduce_max(x, axis=1)


def maximum(x: Any, y: Any) -> Any:
    return np.maximum(x, y) if _is_array(x) else tf.maximum(x, y)


def all_true(x: Any) -> Any:
    """Returns a boolean vector that is True for each row of `x`."""
    return np.ones(len(x), bool) if _is_array(x) else tf.ones_like(x[:, 0], tf.bool)


def nth_cosine(rows: Any, bank: np.ndarray, n: int) -> Any:
    """Returns each row's n-th largest cosine similarity to the rows of `bank`.

    The rows of `bank` must already have unit length.
    """
    if _is_array(rows):
        lengths = np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-6)
        units = rows / lengths
        # After a small product, BLAS's threads would spin while the next batch needs the cores.
        is_small = len(rows) <= _MAX_ROWS_WITHOUT_BLAS
        products = np.einsum("id,jd->ij", units, bank) if is_small else units @ bank.T
        return np.partition(products, -n, axis=1)[:, -n]
    cosines = tf.matmul(tf.math.l2_normalize(rows, axis=1), tf.constant(bank), transpose_b=True)
    return tf.math.top_k(cosines, n).values[:, -1]
