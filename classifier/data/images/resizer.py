"""`Preprocessing.from_bytes` outside of a graph, by the quicker way where there is one."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from classifier.data.images import direct
from classifier.runtime.startup import Later, tf

preprocess = Later("classifier.data.images.preprocess")


class Resizer:
    """Decodes and resizes files. `options` has the fields of a `Preprocessing`."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options: dict[str, Any] = {
            k: tuple(x) if isinstance(x, list) else x for k, x in options.items()
        }

    def __call__(self, data: bytes) -> np.ndarray:
        pixels = direct.from_bytes(data, self.options)
        return self._in_tensorflow(tf.constant(data)).numpy() if pixels is None else pixels

    @functools.cached_property
    def _in_tensorflow(self) -> Callable[[Any], Any]:
        from_bytes = preprocess.Preprocessing(**self.options).from_bytes
        return tf.function(from_bytes, [tf.TensorSpec([], tf.string)], autograph=False)
