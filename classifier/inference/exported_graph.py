"""The file with which a SavedModel export runs in ONNX Runtime, without TensorFlow.

It holds the ONNX graph and the decisions. For the weights it holds only their offsets in the
SavedModel's own `variables/`, so that the export needs no second copy of them.
"""

import io
import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from classifier.inference.decisions import Decisions
from classifier.inference.model import Model, ModelSource
from classifier.inference.network import LazyNetwork
from classifier.models.records import NetworkFacts, OnnxGraph, WeightsSource
from classifier.runs.export_folder import VARIABLES
from classifier.runs.spec import RunSpec
from classifier.tasks.base import Task

GRAPH = "assets.extra/direct.npz"


class ExportedGraph(NamedTuple):
    """Holds what an export's graph file describes."""

    graph: OnnxGraph
    facts: NetworkFacts | None  # an earlier release's file has none
    decisions: Decisions

    def encode(self, variables: bytes) -> bytes:
        """Returns the file's contents. A weight's offset is any at which its bytes are found."""
        places, end = {}, 0
        for name, weight in self.graph.weights.items():  # mostly in the order of the file
            data = weight.tobytes()
            start = variables.find(data, end)
            if start < 0:
                start = variables.index(data)
            places[name], end = (start, weight.shape), start + len(data)
        about = {"places": places, "facts": self.facts, "decision": self.decisions.describe()}
        bank = self.decisions.bank
        arrays: dict[str, Any] = {} if bank is None else {"bank": bank}
        file, model = io.BytesIO(), np.frombuffer(self.graph.model, np.uint8)
        np.savez(file, graph=model, about=json.dumps(about), **arrays)
        return file.getvalue()

    @classmethod
    def decode(cls, files: Mapping[str, bytes], task: Task) -> "ExportedGraph":
        """`files` has the contents of GRAPH and VARIABLES."""
        with np.load(io.BytesIO(files[GRAPH])) as stored:
            model, bank = stored["graph"].tobytes(), stored.get("bank")
            about = json.loads(str(stored["about"]))
        weights = {
            name: np.frombuffer(files[VARIABLES], "<f4", math.prod(shape), start).reshape(shape)
            for name, (start, shape) in about["places"].items()
        }
        facts = NetworkFacts.stored(about["facts"]) if about.get("facts") else None
        decisions = Decisions.described(task, about["decision"], bank)
        return cls(OnnxGraph(model, weights), facts, decisions)

    def as_model(self, spec: RunSpec, source: ModelSource) -> Model:
        weights = WeightsSource(source.path, lambda: self.graph.weights)
        outputs = self.decisions.task.width
        network = LazyNetwork(spec.config, outputs, weights, graph=self.graph, facts=self.facts)
        return Model(spec, network, self.decisions, source)
