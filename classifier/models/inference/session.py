"""Runs a written graph. Imports neither TensorFlow nor the `onnx` package."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np


class Written(NamedTuple):
    """Holds a graph from resized `images` [N, H, W, C], and the weights that it names."""

    graph: bytes
    weights: Mapping[str, np.ndarray]


def onnx_runtime() -> Any:
    """The module. Left to itself, it would report on its use to its makers."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


class Session:
    """May be called by several threads at once. Up to `threads` work on each call."""

    def __init__(self, written: Written, threads: int = 1) -> None:
        runtime = onnx_runtime()
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        values = list(map(runtime.OrtValue.ortvalue_from_numpy, written.weights.values()))
        options.add_external_initializers(list(written.weights), values)  # which it copies
        self._session = runtime.InferenceSession(written.graph, options, ["CPUExecutionProvider"])
        self._names = [output.name for output in self._session.get_outputs()]

    def __call__(self, images: np.ndarray) -> dict[str, np.ndarray]:
        return dict(zip(self._names, self._session.run(None, {"images": images}), strict=True))
