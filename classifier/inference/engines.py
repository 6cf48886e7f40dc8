"""The `Engine` protocol, ONNX Runtime's engine, and the rule that picks an engine and precision."""

import concurrent.futures
import contextlib
import threading
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from classifier.config.experiment import ExperimentConfig
from classifier.data.images.preprocessing import Preprocessing
from classifier.inference.network import LazyNetwork, keras_engine
from classifier.inference.onnx_session import Session, onnx_runtime
from classifier.models.family import family_of
from classifier.models.records import NetworkOutputs
from classifier.runtime import hardware

_SMALL_AREA, _MEDIUM_AREA = 64**2, 150**2  # pixels


class Engine(Protocol):
    """Runs one network, at one precision, on resized images."""

    parallel_batches: int  # how many calls of `features` should be under way at once

    def describe(self) -> dict[str, object]:
        """Returns all about the engine and the machine that could change a bit of the features."""

    def encoding(self) -> contextlib.AbstractContextManager[object]:
        """Returns the context in which to call `features`."""

    def features(
        self, images: np.ndarray, is_wanted: np.ndarray, names: Sequence[str]
    ) -> dict[str, np.ndarray]:
        """Returns the named features of a batch's wanted images, at the highest throughput."""

    def outputs(self, images: np.ndarray) -> NetworkOutputs:
        """Returns the logits and features of any number of images, at the lowest latency."""


def choose_engine(network: LazyNetwork, precision: str = "float32") -> Engine:
    """Picks ONNX Runtime on a CPU, unless the network or bfloat16 needs Keras."""
    if precision not in network.engines:
        if precision != "bfloat16" and not hardware.has_gpu() and network.is_convertible:
            network.engines[precision] = OnnxEngine(network, precision)
        else:
            keras = keras_engine.KerasEngine(network.keras, network.config, precision)
            network.engines[precision] = keras
    engine: Engine = network.engines[precision]
    return engine


def quickest_precision(config: ExperimentConfig) -> str:
    """Returns the precision to try for training features. Only `fit_head` rounds them."""
    stated = config.runtime.precision
    if stated == "float32" or not config.model.finetune.fit_head:
        return "float32"
    family, has_gpu = family_of(config.model.name), hardware.has_gpu()
    if not has_gpu and family:  # In float32, ONNX Runtime is quicker than Keras is in bfloat16.
        return "int8" if family.is_mostly_dense else "float32"
    training = hardware.choose_precision(stated, "GPU" if has_gpu else "CPU")
    return "bfloat16" if training == "bfloat16" else "float32"


def batch_size_for(preprocessing: Preprocessing) -> int:
    area = preprocessing.shape[0] * preprocessing.shape[1]
    if hardware.has_gpu() or area <= _SMALL_AREA:
        return 32
    return 8 if area <= _MEDIUM_AREA else 4


class OnnxEngine:
    """Implements `Engine` on the CPU. It loads the graph only once it has work to do."""

    def __init__(self, network: LazyNetwork, precision: str = "float32") -> None:
        self._network, self._precision = network, precision
        self.parallel_batches = network.cpus
        self._sessions, self._loading = dict[int, Session](), threading.Lock()

    def describe(self) -> dict[str, object]:
        runtime = {"onnxruntime": onnx_runtime().__version__, "precision": self._precision}
        return {**hardware.describe_cpu(), **runtime}

    def encoding(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def features(
        self, images: np.ndarray, is_wanted: np.ndarray, names: Sequence[str]
    ) -> dict[str, np.ndarray]:
        """Uses one thread, so that a core keeps its activations in its own cache.

        A large image goes alone for the same reason. In int8 each image goes alone, since the
        range of the quantized activations is taken from the whole batch.
        """
        session = self._session(threads=1)
        height, width, _ = self._network.preprocessing.shape
        if self._precision == "int8" or height * width > _MEDIUM_AREA:
            by_image = [session.run(image[None], names) for image in images[is_wanted]]
            values = [np.concatenate(column) for column in zip(*by_image, strict=True)]
        else:
            values = [column[is_wanted] for column in session.run(images, names)]
        return dict(zip(names, values, strict=True))

    def outputs(self, images: np.ndarray) -> NetworkOutputs:
        """Runs each image alone, so that its answer does not depend on the others."""
        session = self._session(threads=self.parallel_batches)
        with concurrent.futures.ThreadPoolExecutor(self.parallel_batches) as pool:
            return NetworkOutputs.joined(list(pool.map(session, images[:, None])))

    def _session(self, threads: int) -> Session:
        with self._loading:
            if threads not in self._sessions:
                self._sessions[threads] = Session(self._network.graph(self._precision), threads)
            return self._sessions[threads]
