"""Fits an attentive head to patch tokens, by gradient descent.

Reading the tokens costs more than the arithmetic does. So the heads of all the folds are trained
side by side on the same batches, and each ignores the examples that it must not see.
"""

import concurrent.futures
import functools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from classifier.inference.encoder import allocate_rows
from classifier.inference.heads.linear import single_threaded_fits, standardiser
from classifier.models.records import ATTENTIVE_DROPOUT, ATTENTIVE_QUERIES
from classifier.runs.tensors import Tensors
from classifier.tasks.objective import HeadProblem

_BATCH_SIZE = 32
_EPOCHS = 12
_MIN_EXAMPLES_SEEN = 6000
_MAX_EPOCHS = 60
_PEAK_RATE = 3e-3
_WARMUP_FRACTION = 0.2
_WEIGHT_DECAY = 0.1
_LABEL_SMOOTHING = 0.05
# A thread takes this many images at once. The number is fixed, so the cores do not change the bits.
_CHUNK_SIZE = 8
# The standardised tokens are held as int16, which NumPy converts far faster than float16.
_STEPS_PER_DEVIATION = np.float32(256)
_IMAGES_FOR_STATISTICS = 256
_WEIGHT_NAMES = (
    "attentive.standardise/mean",
    "attentive.standardise/scale",
    "attentive.pool/queries",
    "attentive.logits/kernel",
    "attentive.logits/bias",
)


class AttentiveHead(NamedTuple):
    """Holds the weights of the layers that `models/heads.py` builds for `attentive`."""

    mean: np.ndarray
    scale: np.ndarray
    queries: np.ndarray  # [width, queries]
    kernel: np.ndarray  # [queries x width, outputs]
    bias: np.ndarray

    def logits(self, tokens: np.ndarray) -> np.ndarray:
        chunks = []
        for start in range(0, len(tokens), _CHUNK_SIZE):
            x = (tokens[start : start + _CHUNK_SIZE].astype(np.float32) - self.mean) * self.scale
            means = _attention(x, self.queries.T) @ x
            chunks.append(means.reshape(len(x), -1) @ self.kernel + self.bias)
        return np.concatenate(chunks)

    def weights(self) -> Tensors:
        return dict(zip(_WEIGHT_NAMES, self, strict=True))

    @classmethod
    def of(cls, weights: Mapping[str, np.ndarray]) -> "AttentiveHead":
        return cls(*(weights[name] for name in _WEIGHT_NAMES))


class Parameters(NamedTuple):
    """Holds the trained weights of several heads, or their gradients."""

    queries: np.ndarray  # [heads x queries, width]
    kernels: np.ndarray  # [heads, queries x width, outputs]
    biases: np.ndarray  # [heads, 1, outputs]


def fit_attentive(
    problem: HeadProblem, tokens: np.ndarray, is_trained_on: np.ndarray, seed: int
) -> list[AttentiveHead]:
    """Fits one head for each row of the mask `is_trained_on` [heads, examples]."""
    count, _, width = tokens.shape
    head_count, outputs = len(is_trained_on), len(problem.output_weights)
    sample = tokens[:: max(count // _IMAGES_FOR_STATISTICS, 1)]
    mean, scale = standardiser(sample.reshape(-1, width))
    random = np.random.RandomState(seed)  # This generator's stream never changes with NumPy.
    parameters = Parameters(
        random.normal(0, 0.02, (head_count * ATTENTIVE_QUERIES, width)).astype(np.float32),
        np.zeros((head_count, ATTENTIVE_QUERIES * width, outputs), np.float32),
        np.zeros((head_count, 1, outputs), np.float32),
    )
    seen = max(_EPOCHS * count, min(_MIN_EXAMPLES_SEEN, _MAX_EPOCHS * count))
    steps = math.ceil(seen / _BATCH_SIZE)
    optimizer = _AdamW(parameters)
    with single_threaded_fits() as pool:
        rounded = _as_int16(tokens, mean, scale, pool)
        for step, batch in enumerate(_batches(count, steps, random)):
            is_kept = random.random_sample((len(batch), ATTENTIVE_QUERIES * width))
            dropout = (is_kept >= ATTENTIVE_DROPOUT) / np.float32(1 - ATTENTIVE_DROPOUT)
            chunks = [
                functools.partial(_from_int16, rounded, batch[start : start + _CHUNK_SIZE])
                for start in range(0, len(batch), _CHUNK_SIZE)
            ]
            passes = list(pool.map(lambda read: Pooling(read(), parameters.queries), chunks))
            shares = is_trained_on[:, batch] / np.float32(len(batch))
            gradients = gradients_of(problem, batch, shares, dropout, parameters, passes, pool)
            optimizer.update(gradients, _rate(step / steps))
    queries = parameters.queries.reshape(head_count, ATTENTIVE_QUERIES, width)
    return [
        AttentiveHead(mean, scale, queries[head].T.copy(), kernel, parameters.biases[head, 0])
        for head, kernel in enumerate(parameters.kernels)
    ]


class Pooling:
    """Pools some images' standardised tokens with every head's queries, and back-propagates."""

    def __init__(self, tokens: np.ndarray, queries: np.ndarray) -> None:
        self._tokens = tokens
        self._attention = _attention(tokens, queries)
        self.means = self._attention @ tokens  # [images, heads x queries, width]

    def query_gradients(self, mean_gradients: np.ndarray) -> np.ndarray:
        scores = mean_gradients @ self._tokens.transpose(0, 2, 1)
        scores -= np.einsum("nqw,nqw->nq", mean_gradients, self.means)[..., None]
        scores *= self._attention
        return (scores @ self._tokens).sum(0)


def gradients_of(
    problem: HeadProblem,
    batch: np.ndarray,
    shares: np.ndarray,
    dropout: np.ndarray,
    parameters: Parameters,
    passes: list[Pooling],
    pool: concurrent.futures.Executor,
) -> Parameters:
    """Returns the gradients of the losses, which are weighted by `shares` [heads, batch]."""
    means = np.concatenate([each.means for each in passes])
    inputs = means.reshape(len(batch), len(shares), -1).transpose(1, 0, 2) * dropout
    logits = inputs @ parameters.kernels + parameters.biases
    slopes = _loss_slopes(problem, logits, problem.targets[batch]) * shares[..., None]
    input_gradients = slopes @ parameters.kernels.transpose(0, 2, 1) * dropout
    mean_gradients = input_gradients.transpose(1, 0, 2).reshape(means.shape)
    by_pass = np.split(mean_gradients, np.cumsum([len(each.means) for each in passes])[:-1])
    return Parameters(
        queries=np.sum(list(pool.map(Pooling.query_gradients, passes, by_pass)), axis=0),
        kernels=inputs.transpose(0, 2, 1) @ slopes,
        biases=slopes.sum(1, keepdims=True),
    )


def _loss_slopes(problem: HeadProblem, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns the derivative of each example's loss by its logits."""
    weights = problem.output_weights.astype(np.float32)
    if problem.loss == "softmax":
        one_hot = np.arange(len(weights)) == targets[:, None]
        smoothed = (1 - _LABEL_SMOOTHING) * one_hot + _LABEL_SMOOTHING / len(weights)
        return (_softmax(logits) - smoothed.astype(np.float32)) * weights[targets, None]
    if problem.loss == "sigmoids":
        positives, negatives = (targets > 0) * weights, targets == 0
        return (positives + negatives) * expit(logits) - positives
    return logits - targets


class _AdamW:
    """Updates parameters in place."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._moments = [(np.zeros_like(each), np.zeros_like(each)) for each in parameters]
        self._steps = 0

    def update(self, gradients: Parameters, rate: float) -> None:
        self._steps += 1
        corrected_rate = rate * math.sqrt(1 - 0.999**self._steps) / (1 - 0.9**self._steps)
        for value, gradient, (first, second) in zip(
            self._parameters, gradients, self._moments, strict=True
        ):
            first += 0.1 * (gradient - first)
            second += 0.001 * (gradient * gradient - second)
            value *= 1 - rate * _WEIGHT_DECAY
            value -= corrected_rate * first / (np.sqrt(second) + 1e-8)


def _rate(progress: float) -> float:
    """Returns the one-cycle learning rate: a linear rise, and then a cosine to zero."""
    if progress < _WARMUP_FRACTION:
        return _PEAK_RATE * max(progress / _WARMUP_FRACTION, 0.04)
    decayed = (progress - _WARMUP_FRACTION) / (1 - _WARMUP_FRACTION)
    return _PEAK_RATE * (1 + math.cos(math.pi * decayed)) / 2


def _batches(count: int, steps: int, random: np.random.RandomState) -> Iterator[np.ndarray]:
    epochs = math.ceil(steps * _BATCH_SIZE / count)
    order = np.concatenate([random.permutation(count) for _ in range(epochs)])
    return iter(order[: steps * _BATCH_SIZE].reshape(steps, _BATCH_SIZE))


def _attention(tokens: np.ndarray, queries: np.ndarray) -> np.ndarray:
    """Returns each query's softmax over each image's tokens, as [images, queries, tokens]."""
    return _softmax(queries @ tokens.transpose(0, 2, 1))


def _softmax(scores: np.ndarray) -> np.ndarray:
    # The floor keeps out denormal numbers, with which a CPU multiplies many times more slowly.
    weights = np.exp(np.maximum(scores - scores.max(-1, keepdims=True), -30))
    weights /= weights.sum(-1, keepdims=True)
    return weights


def _as_int16(
    tokens: np.ndarray, mean: np.ndarray, scale: np.ndarray, pool: concurrent.futures.Executor
) -> np.ndarray:
    rounded = allocate_rows(len(tokens), tokens.shape[1:], np.int16)

    def convert(index: int) -> None:
        steps = (tokens[index].astype(np.float32) - mean) * (scale * _STEPS_PER_DEVIATION)
        rounded[index] = np.rint(steps).clip(-(2**15), 2**15 - 1)

    list(pool.map(convert, range(len(tokens))))
    return rounded


def _from_int16(rounded: np.ndarray, ids: np.ndarray) -> np.ndarray:
    tokens = np.empty((len(ids), *rounded.shape[1:]), np.float32)
    for row, index in zip(tokens, ids, strict=True):
        np.multiply(rounded[index], 1 / _STEPS_PER_DEVIATION, out=row)
    return tokens
