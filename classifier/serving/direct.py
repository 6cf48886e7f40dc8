"""Answers on a CPU, from ONNX Runtime. An export of a built-in family needs no TensorFlow.

The export's `assets.extra/direct.npz` has the graph, and where each weight lies in `variables/`.
"""

import concurrent.futures
import dataclasses
import functools
import io
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from classifier.data.images.resizer import Resizer
from classifier.evaluation.decisions import Decisions
from classifier.models.inference.session import Session, Written
from classifier.runtime.hardware import usable_cpus

GRAPH = "assets.extra/direct.npz"
VARIABLES = "variables/variables.data-00000-of-00001"


@dataclasses.dataclass(frozen=True)
class Direct:
    """Takes each image by itself, so that its answer doesn't depend on the others."""

    written: Written  # with `features` and `logits`
    resize: Resizer
    average_flips: bool
    decisions: Decisions

    def outputs(self, files: list[bytes]) -> dict[str, np.ndarray]:
        """Those of the SavedModel's signatures."""
        logits, features = self._each(files, self.average_flips)
        found = self.decisions.outputs(logits, features)
        return found | {
            name: np.array([texts[index].encode(errors="replace") for index in found[key]], object)
            for key, (name, texts) in self.decisions.texts.items()
            if key in found
        }

    def features(self, files: list[bytes]) -> np.ndarray:
        return self._each(files, False)[1]

    def _each(self, files: list[bytes], flips: bool) -> tuple[np.ndarray, np.ndarray]:
        session = self._session

        def one(file: bytes) -> tuple[np.ndarray, np.ndarray]:
            pixels = self.resize(file)
            found = session(np.stack([pixels, pixels[:, ::-1]] if flips else [pixels]))
            return found["logits"].mean(0), found["features"][0]

        with concurrent.futures.ThreadPoolExecutor(usable_cpus()) as pool:
            logits, features = zip(*pool.map(one, files), strict=True)
        return np.stack(logits), np.stack(features)

    @functools.cached_property
    def _session(self) -> Session:
        return Session(self.written, usable_cpus())


def packed(written: Written, bank: np.ndarray | None, variables: bytes) -> bytes:
    """The contents of GRAPH. A weight's place is any that has its bytes."""
    places, end = {}, 0
    for name, weight in written.weights.items():  # mostly in the order of the file
        if (start := variables.find(data := weight.tobytes(), end)) < 0:
            start = variables.index(data)
        places[name], end = (start, weight.shape), start + len(data)
    arrays: dict[str, Any] = {} if bank is None else {"bank": bank}
    graph = np.frombuffer(written.graph, np.uint8)
    np.savez(file := io.BytesIO(), graph=graph, places=json.dumps(places), **arrays)
    return file.getvalue()


def unpacked(files: Mapping[str, bytes]) -> tuple[Written, np.ndarray | None]:
    """With the bank of familiar images."""
    with np.load(io.BytesIO(files[GRAPH])) as stored:
        weights = {
            name: np.frombuffer(files[VARIABLES], "<f4", math.prod(shape), start).reshape(shape)
            for name, (start, shape) in json.loads(str(stored["places"])).items()
        }
        return Written(stored["graph"].tobytes(), weights), stored.get("bank")
