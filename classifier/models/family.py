"""What a module in `families` declares. Never imports TensorFlow."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from classifier.config.model import FAMILIES, find_family
from classifier.config.section import Section
from classifier.models.hub import Repository
from classifier.models.published import Published

Shape = tuple[int, int, int]
Activation = Literal["relu", "swish", "gelu", "tanh"]
L2_DOC = "Adds this x the kernels' sum of squares to the loss, as Model Garden does."
MOMENTUM_DOC = "The share of its statistics that batch norm keeps at each step."
BN_MOMENTUM = 0.9  # at Keras's 0.99, the statistics are still wrong after hundreds of steps


class Graph(NamedTuple):
    """Holds the Keras tensors by which a builder states what its network is made of."""

    images: Any
    blocks: Sequence[Any]  # each block's output. The last is the features, and the rest the head
    logits: Any
    position_grids: Sequence[Any] = ()  # variables [rows, columns, width]
    antialiases_grids: bool = False  # when they are resized
    token_maps: Sequence[Any] = ()  # of a transformer, for heatmaps: the class token, then patches


@dataclasses.dataclass(frozen=True)
class Family:
    """Declares a kind of model: its options, its builder, and how published weights are read."""

    options: type[Section]  # its `model.model_params`
    build: Callable[[str, Shape, int, Any], Graph]  # of name, image shape, outputs and options
    usual_sides: tuple[int, int] = (1, 224)  # the least and the most that `image_size` defaults to
    has_int8_activations: bool = True  # whether fixed ranges can hold them
    is_mostly_dense: bool = False  # so that its features are quicker with int8 matrix products
    published: tuple[str, ...] = ()  # the architectures in a `config.json` that `read` knows
    read: Callable[[Repository, str], Published] | None = None
    example: str = ""  # a model on the hub that it reads


def family_of(name: str | None) -> Family | None:
    """Returns the built-in family of that name, or None for a user's own model."""
    return find_family(name) if name and name in FAMILIES else None
