"""Runs an export in its own runtime: ONNX Runtime, LiteRT or TensorFlow.

Each runner takes encoded images, and returns the SavedModel's outputs. It loads its runtime on
first use, so it can be pickled.
"""

import abc
import concurrent.futures
import functools
import threading
from typing import Any

import numpy as np

from classifier.data.images import resizer
from classifier.data.images.preprocessing import Preprocessing
from classifier.inference.decisions import Decisions
from classifier.inference.network import keras_engine
from classifier.inference.onnx_session import onnx_runtime
from classifier.runtime.startup import native_stderr_hidden
from classifier.tasks.base import Task

Answers = dict[str, np.ndarray]  # named as the SavedModel's outputs, with a row for each image


class SavedModelRunner:
    """Calls a SavedModel's signature. A pickled copy loads the same folder again."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self._folder,)

    @functools.cached_property
    def loaded(self) -> Any:
        """Returns the `LoadedExport`, or None if the SavedModel cannot be loaded."""
        return keras_engine.load_export(self._folder)

    def __call__(self, files: list[bytes], threads: int) -> Answers:
        return dict(self.loaded.signature(files))


class FileRunner(abc.ABC):
    """Runs a model that is one file. Each image goes alone, on one thread."""

    def __init__(self, model: bytes, preprocessing: Preprocessing, decisions: Decisions) -> None:
        self.model, self._preprocessing, self._decisions = model, preprocessing, decisions

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), (self.model, self._preprocessing, self._decisions)

    def __call__(self, files: list[bytes], threads: int) -> Answers:
        with concurrent.futures.ThreadPoolExecutor(threads) as pool:
            rows = list(pool.map(self._run, files))
        outputs = {name: np.concatenate([row[name] for row in rows]) for name in rows[0]}
        return self._decisions.with_texts(outputs)

    @abc.abstractmethod
    def _run(self, file: bytes) -> Answers:
        """Returns the numeric outputs for one encoded image."""


class OnnxRunner(FileRunner):
    """Runs an ONNX export, which resizes the decoded image itself."""

    @functools.cached_property
    def _session(self) -> Any:
        options = onnx_runtime().SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        return onnx_runtime().InferenceSession(self.model, options, ["CPUExecutionProvider"])

    def _run(self, file: bytes) -> Answers:
        preprocessing = self._preprocessing
        pixels = resizer.decode(file, max(preprocessing.needed_size), preprocessing.bit_depth)
        outputs = self._session.get_outputs()
        names = [output.name for output in outputs if output.type != "tensor(string)"]
        return dict(zip(names, self._session.run(names, {"images": pixels[None]}), strict=True))


class LiteRtRunner(FileRunner):
    """Runs a LiteRT export, which takes an image that is already resized."""

    def __init__(self, model: bytes, preprocessing: Preprocessing, decisions: Decisions) -> None:
        super().__init__(model, preprocessing, decisions)
        self._resizer = resizer.Resizer(preprocessing)
        self._idle: list[LiteRtModel] = []  # An interpreter serves one thread at a time.
        self._lock = threading.Lock()

    def _run(self, file: bytes) -> Answers:
        task = self._decisions.task
        with self._lock:
            model = self._idle.pop() if self._idle else LiteRtModel(self.model, task, threads=1)
        outputs = model(self._resizer.from_bytes(file))
        self._idle.append(model)
        numeric = {name: outputs[name] for name in outputs if name not in ("answer", "decision")}
        return task.decide(outputs[task.answer_name]) | numeric


class LiteRtModel:
    """Runs a LiteRT file on one resized image, and decodes its one-hot outputs."""

    def __init__(self, model: bytes, task: Task, threads: int) -> None:
        from ai_edge_litert.interpreter import Interpreter

        self._task = task
        with native_stderr_hidden(always=True):  # LiteRT announces its delegate.
            interpreter = Interpreter(model_content=model, num_threads=threads)
            interpreter.allocate_tensors()
            self._signature = interpreter.get_signature_runner()
        self._shape = self._signature.get_input_details()["image"]["shape"]

    def __call__(self, pixels: np.ndarray) -> Answers:
        image = np.broadcast_to(np.rint(pixels).astype(np.uint8), self._shape).copy()
        outputs = dict(self._signature(image=image))
        if "answer" in outputs:
            outputs |= self._task.decode_litert_answer(outputs["answer"])
        if "decision" in outputs:
            outputs["decision_id"] = outputs["decision"].argmax(1).astype(np.int32)
        return outputs
