"""`LazyNetwork`: a network that is built in Keras only if no conversion of it is at hand."""

from __future__ import annotations

import functools
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from classifier.config.experiment import ExperimentConfig
from classifier.data import cache
from classifier.data.images.preprocessing import Preprocessing
from classifier.inference.network_cache import NetworkCache
from classifier.models.records import NetworkFacts, OnnxGraph, WeightsSource
from classifier.runtime import hardware
from classifier.runtime.startup import LazyModule

keras_engine = LazyModule("classifier.models.keras_engine")
KerasNetwork = Any  # a `models.network.Network`, whose module imports TensorFlow

_SOURCES = ("inference", "models", "data/images", "garden/resizing.py")


class LazyNetwork:
    """Gives a network's facts and ONNX graph from an export or the cache, or else from Keras."""

    def __init__(
        self,
        config: ExperimentConfig,
        outputs: int,
        weights: WeightsSource,
        *,
        graph: OnnxGraph | None = None,
        facts: NetworkFacts | None = None,
    ) -> None:
        """`config` is resolved. An export passes its float32 `graph`, and its `facts`."""
        self.config, self.outputs, self.weights = config, outputs, weights
        self.preprocessing = Preprocessing.of(config.train_dataset)
        self._graphs = {"float32": graph} if graph else {}  # by precision
        self._facts = facts
        self._is_copy = False
        self._keras: KerasNetwork | None = None
        self.engines: dict[str, Any] = {}  # by precision; see `engines.choose_engine`

    @classmethod
    def of_keras(cls, config: ExperimentConfig, network: KerasNetwork) -> LazyNetwork:
        """Wraps a network that is already built, outside any strategy's scope."""
        lazy = cls(config, outputs=0, weights=WeightsSource("the network in memory", dict))
        lazy._keras = network
        return lazy

    def portable(self, precision: str = "float32") -> LazyNetwork:
        """Returns a copy that can be pickled, and that needs no file, cache or download.

        A copy of a convertible network runs at that precision without TensorFlow.
        """
        graph = self.graph(precision) if self.is_convertible else None
        tensors = graph.weights if graph else keras_engine.weights_of(self.keras())
        copy = self.with_weights(tensors, self.known_facts())
        copy._graphs = {precision: graph} if graph else {}
        return copy

    def with_weights(
        self, tensors: Mapping[str, np.ndarray], facts: NetworkFacts | None
    ) -> LazyNetwork:
        """Returns a copy that can be pickled, and that is built in Keras from these weights."""
        weights = WeightsSource(self.weights.source, functools.partial(dict, tensors))
        copy = LazyNetwork(self.config, self.outputs, weights, facts=facts)
        copy._is_copy = True
        return copy

    @property
    def cpus(self) -> int:
        """Returns how many CPUs to use. A pickled copy shares its machine with other tasks."""
        return hardware.allotted_cpus() if self._is_copy else hardware.usable_cpus()

    def keras(self) -> KerasNetwork:
        """Returns the Keras network with its weights loaded. This imports TensorFlow."""
        if self._keras is None:
            self._keras = keras_engine.load_network(self.config, self.outputs, self.weights)
        return self._keras

    def known_facts(self) -> NetworkFacts | None:
        """Returns the facts if it takes no building to know them."""
        if self._facts is None and self._cache:
            self._facts = self._cache.read_facts()
        return self._facts

    @property
    def facts(self) -> NetworkFacts:
        if known := self.known_facts():
            return known
        self._facts = facts = keras_engine.facts_of(self.keras())
        if self._cache:
            self._cache.write_facts(facts)
        return facts

    @property
    def is_convertible(self) -> bool:
        return bool(self._graphs) or self.facts.is_convertible

    @property
    def has_features(self) -> bool:
        return bool(self._graphs) or self.facts.feature_shape is not None

    def graph(self, precision: str = "float32") -> OnnxGraph:
        if precision in self._graphs:
            return self._graphs[precision]
        graph = self._cache.read_graph(precision) if self._cache else None
        if graph is None:
            graph = keras_engine.convert(self.keras(), self.preprocessing, precision)
            if self._cache:
                self._cache.write_graph(precision, graph)
        return graph

    def read_weights(self) -> Mapping[str, np.ndarray]:
        """Returns the weights by name. A graph has them all, and needs no TensorFlow to be read."""
        return self.graph().weights if self.is_convertible else self.weights.read()

    @property
    def cache_folder(self) -> str | None:
        """Returns None for a user's own model, whose code may change while its weights stay."""
        if self.config.model.import_path:
            return None
        return cache.folder(self.config.train_dataset.cache_dir)

    def describe_architecture(self) -> list[object]:
        """Lists all but the weights that decides the backbone's outputs, for cache keys."""
        model = self.config.model
        params = {k: v for k, v in (model.model_params or {}).items() if k != "dropout"}
        return [model.name, params, repr(self.preprocessing), _source_digest()]

    @functools.cached_property
    def _cache(self) -> NetworkCache | None:
        if not (self.weights.digest and self.cache_folder):
            return None
        head = [self.config.model.head, self.config.task, self.outputs]
        identity = [*self.describe_architecture(), *head, self.weights.digest]
        return NetworkCache(self.cache_folder, sha256_of(identity))


def sha256_of(values: list[object]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


@functools.cache
def _source_digest() -> str:
    """Hashes the code that computes features, so that no other version's results are ever read."""
    package, hasher = Path(__file__).parents[1], hashlib.sha256()
    for path in (package / name for name in _SOURCES):
        for source in sorted(path.rglob("*.py")) if path.is_dir() else [path]:
            hasher.update(source.read_bytes())
    return hasher.hexdigest()
