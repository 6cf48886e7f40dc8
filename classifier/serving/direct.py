"""Answers on a CPU, from ONNX Runtime. An export of a built-in family needs no TensorFlow.

The export's `assets.extra/direct.npz` has all but the weights, and where those lie in `variables/`.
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

from classifier.config.tasks import Decision
from classifier.data.images.resizer import Resizer
from classifier.evaluation.decisions import Decisions
from classifier.models.inference.session import Session, Written
from classifier.runtime.hardware import usable_cpus
from classifier.tasks.base import Rule, Task, make_task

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


def packed(model: Direct, variables: bytes) -> bytes:
    """The contents of GRAPH. A weight's place is any that has its bytes."""
    places, end, task = {}, 0, model.decisions.task
    for name, weight in model.written.weights.items():  # mostly in the order of the file
        if (start := variables.find(data := weight.tobytes(), end)) < 0:
            start = variables.index(data)
        places[name], end = (start, weight.shape), start + len(data)
    about = {
        "places": places,
        "preprocessing": model.resize.options,
        "average_flips": model.average_flips,
        "task": task.name,
        "class_names": task.class_names,
        "label_statistics": task.statistics,
        "decision": model.decisions.describe(),
    }
    arrays: dict[str, Any] = {} if model.decisions.bank is None else {"bank": model.decisions.bank}
    graph = np.frombuffer(model.written.graph, np.uint8)
    np.savez(file := io.BytesIO(), graph=graph, about=json.dumps(about), **arrays)
    return file.getvalue()


def unpacked(files: Mapping[str, bytes]) -> Direct:
    with np.load(io.BytesIO(files[GRAPH])) as stored:
        graph, bank = stored["graph"].tobytes(), stored.get("bank")
        about = json.loads(str(stored["about"]))
    weights = {
        name: np.frombuffer(files[VARIABLES], "<f4", math.prod(shape), start).reshape(shape)
        for name, (start, shape) in about["places"].items()
    }
    options, farthest = about["decision"]["options"], about["decision"].get("farthest", 0)
    decisions = Decisions(task_of_export(about), Decision.parse(options), bank, farthest)
    resize = Resizer(about["preprocessing"])
    return Direct(Written(graph, weights), resize, about["average_flips"], decisions)


def task_of_export(about: Mapping[str, Any]) -> Task:
    rule = Rule.from_dict(about["decision"], about["task"])
    statistics = about["label_statistics"]
    return make_task(about["task"], about["class_names"], statistics=statistics, rule=rule)
