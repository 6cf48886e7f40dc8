"""Runs SigLIP's text encoder in NumPy. It embeds only a few prompts, and is never trained."""

from collections.abc import Mapping, Sequence

import numpy as np
import tokenizers
from scipy.special import softmax

from classifier.errors import UserError
from classifier.models.hub import Repository
from classifier.models.published import count_layers

_PADDING_TOKEN = "</s>"


class TextEncoder:
    """Embeds texts in the space of the image encoder's features."""

    def __init__(
        self, repository: Repository, weights: Mapping[str, np.ndarray], heads: int, epsilon: float
    ) -> None:
        """`weights` have the names and the axis order of the image encoder's."""
        self._weights, self._heads, self._epsilon = weights, heads, epsilon
        self._positions = weights["embeddings.position_embedding/kernel"].T
        self._tokenizer = _read_tokenizer(repository)
        self._padding_id = self._tokenizer.get_vocab()[_PADDING_TOKEN]

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """Returns an embedding of length 1 for each text."""
        embeddings = np.stack([self._embed_tokens(self.token_ids(text)) for text in texts])
        return embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)

    def token_ids(self, text: str) -> list[int]:
        """Returns the text's tokens, cut or padded to the one length that SigLIP was trained on."""
        length = len(self._positions)
        ids = list(self._tokenizer.encode(text).ids)[: length - 1]
        return ids + [self._padding_id] * (length - len(ids))

    def _embed_tokens(self, ids: list[int]) -> np.ndarray:
        x = self._weights["embeddings.token_embedding/kernel"][:, ids].T + self._positions
        for block in (f"block{index}" for index in range(count_layers(self._weights, "block"))):
            qkv = self._dense(self._norm(x, f"{block}.norm1"), f"{block}.qkv")
            x = x + self._dense(self._attention(qkv), f"{block}.proj")
            hidden = self._dense(self._norm(x, f"{block}.norm2"), f"{block}.fc1")
            x = x + self._dense(_gelu_tanh(hidden), f"{block}.fc2")
        return self._dense(self._norm(x[-1], "norm"), "head")

    def _attention(self, qkv: np.ndarray) -> np.ndarray:
        """Lets every token attend to all the others. The padding is not masked."""
        query, key, value = qkv.reshape(len(qkv), 3, self._heads, -1).transpose(1, 2, 0, 3)
        scores = query @ key.transpose(0, 2, 1) * query.shape[2] ** -0.5
        return (softmax(scores, axis=2) @ value).transpose(1, 0, 2).reshape(len(qkv), -1)

    def _dense(self, x: np.ndarray, name: str) -> np.ndarray:
        return x @ self._weights[f"{name}/kernel"] + self._weights[f"{name}/bias"]

    def _norm(self, x: np.ndarray, name: str) -> np.ndarray:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + self._epsilon)
        return x * self._weights[f"{name}/gamma"] + self._weights[f"{name}/beta"]


def _gelu_tanh(x: np.ndarray) -> np.ndarray:
    return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x * x * x)))


def _read_tokenizer(repository: Repository) -> tokenizers.Tokenizer:
    text = repository.read("tokenizer.json") or b""
    try:
        return tokenizers.Tokenizer.from_str(text.decode())
    except Exception:  # The library raises no type of its own.
        raise UserError(
            f"{repository.name}: tokenizer.json is missing or damaged. Download it again."
        ) from None
