"""`ZeroShotModel`: a published image-text model that answers with the user's class names."""

from __future__ import annotations

import functools

import numpy as np

from classifier.inference.decisions import Decisions
from classifier.inference.engines import Engine, choose_engine
from classifier.inference.heads.linear import LinearHead
from classifier.inference.model import Model, ModelSource
from classifier.inference.network import LazyNetwork
from classifier.models.records import NetworkOutputs
from classifier.runs.spec import RunSpec
from classifier.tasks.base import task_of


class ZeroShotModel(Model):
    """Answers with a head that was made from class names.

    The head is applied outside the graph, so the backbone is converted and cached only once,
    whatever the classes.
    """

    def __init__(
        self,
        spec: RunSpec,
        network: LazyNetwork,
        backbone: LazyNetwork,
        head: LinearHead,
        source: ModelSource,
    ) -> None:
        """`network` includes the head, and is built only for heatmaps."""
        super().__init__(spec, network, Decisions(task_of(spec)), source)
        self.backbone, self.head = backbone, head

    def _portable_networks(self) -> dict[str, LazyNetwork | None]:
        backbone = self.backbone.portable()
        weights = {**backbone.read_weights(), **self.head.weights()}
        whole = self._network.with_weights(weights, self.backbone.facts)
        return {"backbone": backbone, "_network": whole}

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.backbone.read_weights().values())

    @functools.cached_property
    def engine(self) -> Engine:
        return choose_engine(self.backbone)

    def _run(self, images: np.ndarray) -> NetworkOutputs:
        features = np.asarray(self.engine.outputs(images).features)
        return NetworkOutputs(np.stack([self.head.logits(row) for row in features]), features)
