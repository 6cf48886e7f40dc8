"""Defines what each module in `families` declares. This module never imports TensorFlow."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from classifier.config.model import FAMILIES, find_family
from classifier.config.section import Section
from classifier.models.hub import Repository
from classifier.models.published import Published

Shape = tuple[int, int, int]
Activation = Literal["relu", "swish", "gelu", "tanh"]
L2_DOC = (
    "Model Garden's L2 penalty: this factor times the sum of the squared kernel weights is added "
    "to the loss."
)
MOMENTUM_DOC = "Batch norm's momentum: the fraction of its running statistics kept at each step."
BN_MOMENTUM = 0.9  # At Keras's 0.99, the statistics are still wrong after hundreds of steps.


class Graph(NamedTuple):
    """Holds the Keras tensors with which a family's builder declares its network's structure."""

    images: Any
    # Each block's output. The last output is the features, and all later layers are the head.
    blocks: Sequence[Any]
    logits: Any
    position_grids: Sequence[Any] = ()  # position embeddings, as variables [rows, columns, width]
    antialiases_grids: bool = False  # True if resizing the position embeddings antialiases them
    # A transformer's token sequences, for heatmaps. Each has the class token, then the patches.
    # Without a class token, each is a map [rows, columns, width] instead.
    # A family lists the output of `token_norm` last, and `models/heads.py` may add to the list.
    token_maps: Sequence[Any] = ()
    token_sequences: Sequence[Any] = ()  # a transformer's tokens after each block
    token_norm: Any = None  # a transformer's final layer norm
    # `models/heads.py` adds what its heads read besides the features, and their layers.
    head_inputs: Mapping[str, Any] = {}
    head_layers: Sequence[Any] = ()


@dataclasses.dataclass(frozen=True)
class Family:
    """Declares a kind of model: its options, its builder, and how published weights are read."""

    options: type[Section]  # the schema of `model.model_params`
    build: Callable[[str, Shape, int, Any], Graph]  # (name, image shape, outputs, options)
    default_side_range: tuple[int, int] = (1, 224)  # the limits of the default `image_size`
    has_int8_activations: bool = True  # True if activations can be quantized with fixed ranges
    is_mostly_dense: bool = False  # True if int8 matrix products speed up feature extraction
    published: tuple[str, ...] = ()  # the architectures in a `config.json` that `read` supports
    read: Callable[[Repository, str], Published] | None = None  # (repository, architecture)
    # An image-text model makes the weights of a last layer that scores an image against texts.
    head_from_texts: Callable[[Repository, Sequence[str]], dict[str, Any]] | None = None
    example: str = ""  # a model on the Hugging Face hub that `read` supports


def family_of(name: str | None) -> Family | None:
    """Returns the built-in family of that name, or None for a user's own model."""
    return find_family(name) if name and name in FAMILIES else None
