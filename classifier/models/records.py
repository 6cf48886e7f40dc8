"""Describes a network to the code that runs it without TensorFlow."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

# These name what a backbone gives its heads. They are outputs of its ONNX graph too.
POOLED = "features"
STATISTICS = "statistics"  # of four blocks' tokens
TOKENS = "tokens"  # the last block's patch tokens
INPUT_OF_HEAD = {"linear": POOLED, "multi_block": STATISTICS, "attentive": TOKENS}
ATTENTIVE_QUERIES = 8
ATTENTIVE_DROPOUT = 0.3
SMALLEST_PROBABILITY = 1e-30  # keeps the logarithm of a mean of heads finite


class WeightsSource(NamedTuple):
    """Says where a network's weights come from, without reading them."""

    source: str  # a name for messages
    read: Callable[[], Mapping[str, np.ndarray]]
    digest: str | None = None  # with one, the network's conversion is cached
    is_pretrained: bool = False  # such weights may lack the head, or be for another image size


class NetworkFacts(NamedTuple):
    """Holds what building a network has shown."""

    backbone_digest: str  # a hash of every weight but the head's
    feature_shape: tuple[int, ...] | None  # None for a user's model that ends in no dense layer
    linear_head: tuple[str, ...] | None  # the kernel's and the bias's names, if the head is linear
    parameters: int
    is_convertible: bool  # whether `to_onnx` knows all of its layers
    other_shapes: dict[str, list[int]] | None = None  # of STATISTICS and TOKENS, if heads read them

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns one image's shape for POOLED, and for anything else that the heads read."""
        assert self.feature_shape is not None
        others = {name: tuple(shape) for name, shape in (self.other_shapes or {}).items()}
        return {POOLED: self.feature_shape, **others}

    @classmethod
    def stored(cls, values: list) -> "NetworkFacts":
        """Returns the facts from their JSON form."""
        return cls(*(tuple(value) if isinstance(value, list) else value for value in values))  # type: ignore[arg-type]


class OnnxGraph(NamedTuple):
    """Holds an ONNX model from resized `images` to `features` and `logits`, and its weights."""

    model: bytes
    weights: Mapping[str, np.ndarray]


class NetworkOutputs(NamedTuple):
    """Holds a network's outputs, with a row for each image."""

    logits: np.ndarray
    features: np.ndarray | None  # pooled to one vector an image

    @classmethod
    def joined(cls, batches: "list[NetworkOutputs]") -> "NetworkOutputs":
        features = [batch.features for batch in batches if batch.features is not None]
        logits = np.concatenate([batch.logits for batch in batches])
        return cls(logits, np.concatenate(features) if features else None)
