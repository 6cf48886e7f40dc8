"""Runs an `OnnxGraph` in ONNX Runtime."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from classifier.models.records import POOLED, NetworkOutputs, OnnxGraph


def onnx_runtime() -> Any:
    """Imports ONNX Runtime with its telemetry turned off."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime


class Session:
    """Runs one graph, with up to `threads` threads a call. Several threads may call it at once."""

    def __init__(self, graph: OnnxGraph, threads: int = 1) -> None:
        runtime = onnx_runtime()
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        values = list(map(runtime.OrtValue.ortvalue_from_numpy, graph.weights.values()))
        options.add_external_initializers(list(graph.weights), values)  # the session copies them
        self._session = runtime.InferenceSession(graph.model, options, ["CPUExecutionProvider"])

    def __call__(self, images: np.ndarray) -> NetworkOutputs:
        return NetworkOutputs(*self.run(images, ["logits", POOLED]))

    def run(self, images: np.ndarray, names: Sequence[str]) -> list[np.ndarray]:
        return list(self._session.run(list(names), {"images": images}))
