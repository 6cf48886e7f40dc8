"""Fits the `linear` and `multi_block` heads, with the L2 penalty that cross-validation chooses."""

import abc
import concurrent.futures
import contextlib
import importlib
import itertools
import warnings
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_softmax
from threadpoolctl import threadpool_limits

from classifier.runs.tensors import Tensors
from classifier.runtime.hardware import usable_cpus
from classifier.tasks.objective import HeadProblem

FOLDS = 3
# With more examples than these limits allow, a stratified sample is taken.
_MAX_FEATURE_VALUES = 2**27
_MAX_EXAMPLES_FOR_PENALTY = 3000
_MAX_EXAMPLES_PER_FOLD_FIT = 20_000
_MAX_DIRECTIONS = 768  # `multi_block` is fitted in the span of this many principal directions
_MAX_EXAMPLES_FOR_DIRECTIONS = 1536
_USUAL_STRENGTH = 10.0  # where there are too few examples for folds
_STRENGTHS = 10.0 ** np.arange(-1, 4.1, 0.5)  # scikit-learn's C, for features of length 1
_LINEAR_NAMES = ("logits/kernel", "logits/bias")
_MULTI_BLOCK_NAMES = [
    f"multi_block.{name}" for name in ("standardise/mean", "standardise/scale", *_LINEAR_NAMES)
]


class LinearHead(NamedTuple):
    """Holds a dense layer's weights."""

    kernel: np.ndarray
    bias: np.ndarray

    def logits(self, features: np.ndarray) -> np.ndarray:
        return features @ self.kernel + self.bias

    def weights(self) -> Tensors:
        return dict(zip(_LINEAR_NAMES, self, strict=True))

    @classmethod
    def of(cls, weights: Mapping[str, np.ndarray]) -> "LinearHead":
        return cls(*(weights[name] for name in _LINEAR_NAMES))


class MultiBlockHead(NamedTuple):
    """Holds the weights of the layers that `models/heads.py` builds for `multi_block`."""

    mean: np.ndarray
    scale: np.ndarray
    dense: LinearHead

    def logits(self, statistics: np.ndarray) -> np.ndarray:
        return self.dense.logits((statistics - self.mean) * self.scale)

    def weights(self) -> Tensors:
        return dict(zip(_MULTI_BLOCK_NAMES, (self.mean, self.scale, *self.dense), strict=True))

    @classmethod
    def of(cls, weights: Mapping[str, np.ndarray]) -> "MultiBlockHead":
        mean, scale, kernel, bias = (weights[name] for name in _MULTI_BLOCK_NAMES)
        return cls(mean, scale, LinearHead(kernel, bias))


class Fitter(abc.ABC):
    """Fits a head to one set of examples. Each fit starts from the solution of the one before."""

    def __init__(self, x: np.ndarray, y: np.ndarray, weights: np.ndarray, tolerance: float) -> None:
        self.x, self.y, self.weights, self.tolerance = x, y, weights, tolerance

    @abc.abstractmethod
    def fit(self, strength: float) -> LinearHead: ...

    @abc.abstractmethod
    def loss(self, logits: np.ndarray, y: np.ndarray) -> float:
        """Returns the summed loss of held-out logits against their targets."""


def fit_linear(
    problem: HeadProblem, features: np.ndarray, folds: np.ndarray | None, is_trained_on: np.ndarray
) -> list[LinearHead]:
    """Fits one head for each row of the mask `is_trained_on` [heads, examples].

    All get the penalty that has the lowest loss on the held-out `folds`.
    """
    strength = _USUAL_STRENGTH if folds is None else _choose_strength(problem, features, folds)

    def fit(is_used: np.ndarray) -> LinearHead:
        ids = np.flatnonzero(is_used)
        most = _MAX_FEATURE_VALUES // features.shape[1]
        if not is_used.all():
            most = min(most, _MAX_EXAMPLES_PER_FOLD_FIT)
        chosen = ids[stratified_sample(problem.strata[ids], most)]
        return fit_with_strength(problem, features, chosen, strength)

    with single_threaded_fits() as pool:
        return list(pool.map(fit, is_trained_on))


def fit_multi_block(
    problem: HeadProblem,
    statistics: np.ndarray,
    folds: np.ndarray | None,
    is_trained_on: np.ndarray,
) -> list[MultiBlockHead]:
    """Does as `fit_linear` does, with each of the many features standardised."""
    count = len(statistics)
    sample = statistics[:: -(-count // _MAX_EXAMPLES_FOR_DIRECTIONS)]
    mean, scale = standardiser(sample)
    with single_threaded_fits() as pool:
        directions = _principal_directions((sample - mean) * scale)
        chunks = (statistics[start : start + 512] for start in range(0, count, 512))
        projected = np.concatenate(
            list(pool.map(lambda x: (x - mean) * scale @ directions, chunks))
        )
        heads = fit_linear(problem, projected, folds, is_trained_on)
        dense = [LinearHead(directions @ head.kernel, head.bias) for head in heads]
    return [MultiBlockHead(mean, scale, each) for each in dense]


def out_of_fold_logits(problem: HeadProblem, features: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Returns each example's logits, from a head that was fitted without the example's fold."""
    is_trained_on = folds != np.unique(folds)[:, None]
    heads = fit_linear(problem, features, folds, is_trained_on)
    logits = np.zeros((len(features), len(problem.output_weights)), np.float32)
    for head, is_used in zip(heads, is_trained_on, strict=True):
        logits[~is_used] = head.logits(features[~is_used])
    return logits


def standardiser(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each column's mean, and the factor that gives the column a deviation of 1.

    A column that hardly varies gets a smaller factor, or its noise would dominate on new images.
    """
    rows = np.asarray(rows, np.float32)
    mean = rows.mean(0, dtype=float).astype(np.float32)
    variances = np.square(rows - mean).mean(0, dtype=float)
    return mean, ((variances + 1e-3 * np.median(variances) + 1e-8) ** -0.5).astype(np.float32)


def _principal_directions(centred: np.ndarray) -> np.ndarray:
    """Returns orthonormal directions [features, directions] in which the rows vary most."""
    variances, vectors = np.linalg.eigh(centred @ centred.T)
    variances, vectors = variances[-_MAX_DIRECTIONS:], vectors[:, -_MAX_DIRECTIONS:]
    is_kept = variances >= 1e-5 * variances[-1]  # The others are rounding errors.
    return centred.T @ (vectors[:, is_kept] / np.sqrt(variances[is_kept] + np.float32(1e-12)))


def fit_with_strength(
    problem: HeadProblem, features: np.ndarray, chosen: np.ndarray, strength: float
) -> LinearHead:
    """Fits a head to the `chosen` rows. `strength` is the inverse of the L2 penalty."""
    x, mean, scale = _normalised(features[chosen])
    fitter = _FITTERS[problem.loss](x, problem.targets[chosen], problem.output_weights, 1e-4)
    head = fitter.fit(strength)
    kernel = head.kernel / scale
    return LinearHead(kernel, head.bias - mean @ kernel)


def _choose_strength(problem: HeadProblem, features: np.ndarray, folds: np.ndarray) -> float:
    """Weakens the penalty step by step, for as long as the held-out loss falls."""
    sample = stratified_sample(problem.strata, _MAX_EXAMPLES_FOR_PENALTY)
    x, y, folds = _normalised(features[sample])[0], problem.targets[sample], folds[sample]
    held_out = [folds == fold for fold in np.unique(folds)[:FOLDS] if (folds != fold).any()]
    fitters = [
        _FITTERS[problem.loss](x[~is_held], y[~is_held], problem.output_weights, 3e-4)
        for is_held in held_out
    ]

    def held_out_loss(fitter: Fitter, is_held: np.ndarray, strength: float) -> float:
        return fitter.loss(fitter.fit(strength).logits(x[is_held]), y[is_held])

    best, lowest_loss = _USUAL_STRENGTH, np.inf
    with single_threaded_fits() as pool:
        for strength in _STRENGTHS:
            loss = sum(pool.map(held_out_loss, fitters, held_out, itertools.repeat(strength)))
            if not 0 < loss < lowest_loss:
                break
            best, lowest_loss = float(strength), loss
    return best


@contextlib.contextmanager
def single_threaded_fits() -> Iterator[concurrent.futures.Executor]:
    """Gives each fit one thread, since the libraries' own thread pools hinder each other."""
    importlib.import_module("sklearn.linear_model")  # or its libraries would miss the limit
    with (
        threadpool_limits(1),
        warnings.catch_warnings(action="ignore"),  # the solvers warn about the last digits
        concurrent.futures.ThreadPoolExecutor(usable_cpus()) as pool,
    ):
        yield pool


def _normalised(features: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the features centred and scaled to a mean length of 1, with the mean and scale."""
    x = np.array(features, np.float32)
    mean = x.mean(0)
    x -= mean
    scale = np.sqrt(np.einsum("ij,ij", x, x, dtype=float) / len(x)).astype("f4") or 1
    x /= scale
    return x, mean, np.asarray(scale)


def stratified_sample(strata: np.ndarray, most: int) -> np.ndarray:
    """Returns about `most` indices, taken evenly from the strata, with at least one from each."""
    order = np.argsort(strata, kind="stable")
    even = order[np.linspace(0, len(order) - 1, min(most, len(order))).round().astype(int)]
    return np.union1d(even, np.unique(strata, return_index=True)[1])


class Softmax(Fitter):
    """Fits a multinomial logistic regression. A class without examples is never answered."""

    def __init__(self, x: np.ndarray, y: np.ndarray, weights: np.ndarray, tolerance: float) -> None:
        from sklearn.linear_model import LogisticRegression  # slow to import

        super().__init__(x, y, weights, tolerance)
        self.model = LogisticRegression(tol=tolerance, max_iter=200, warm_start=True)

    def fit(self, strength: float) -> LinearHead:
        width, present = len(self.weights), np.unique(self.y)
        kernel, bias = np.zeros((self.x.shape[1], width), "f4"), np.full(width, -30, "f4")
        bias[present] = 0
        if len(present) > 1:
            model = self.model.set_params(C=strength)
            model.fit(self.x, self.y, self.weights[self.y])
            columns = present[-len(model.coef_) :]  # of two classes, the first has logit 0
            kernel[:, columns], bias[columns] = model.coef_.T, model.intercept_
        return LinearHead(kernel, bias)

    def loss(self, logits: np.ndarray, y: np.ndarray) -> float:
        own = log_softmax(logits, axis=1)[np.arange(len(y)), y]
        return -float((self.weights[y] * np.isin(y, self.y)) @ own)


class Sigmoids(Fitter):
    """Fits a logistic regression for each tag, all at once, ignoring the unknown labels."""

    _last: np.ndarray | None = None

    def fit(self, strength: float) -> LinearHead:
        from scipy.optimize import minimize

        positives, negatives = self._masses(self.y)
        count, size = self.x.shape
        prior = np.log((positives.sum(0) + 0.5) / (negatives.sum(0) + 0.5))
        unit = np.float32(size**-0.5)  # gives the bias the curvature of a feature

        def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
            weights = flat.reshape(size + 1, -1).astype("f4")
            logits = self.x @ weights[:-1] + unit * weights[-1]
            slopes = (positives + negatives) * expit(logits) - positives
            gradient = np.vstack(
                [self.x.T @ slopes + weights[:-1] / strength, unit * slopes.sum(0)]
            )
            penalty = np.square(weights[:-1], dtype=float).sum() / (2 * strength)
            loss = _cross_entropy(logits, positives, negatives) + penalty
            return loss / count, gradient.ravel().astype(float) / count

        if self._last is None:
            self._last = np.vstack([np.zeros((size, len(prior))), prior / unit]).ravel()
        options = {"maxiter": 200, "gtol": self.tolerance / 10}
        self._last = minimize(objective, self._last, jac=True, method="L-BFGS-B", options=options).x
        weights = self._last.reshape(size + 1, -1).astype("f4")
        return LinearHead(weights[:-1], unit * weights[-1])

    def loss(self, logits: np.ndarray, y: np.ndarray) -> float:
        return _cross_entropy(logits, *self._masses(y))

    def _masses(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the weight of each positive label, and of each negative one."""
        return ((y > 0) * self.weights).astype("f4"), (y == 0).astype("f4")


def _cross_entropy(logits: np.ndarray, positives: np.ndarray, negatives: np.ndarray) -> float:
    return float(
        np.sum((positives + negatives) * np.logaddexp(0, logits) - positives * logits, dtype=float)
    )


class Ridge(Fitter):
    """Fits a ridge regression."""

    def fit(self, strength: float) -> LinearHead:
        from sklearn.linear_model import ridge_regression  # slow to import

        x, y = self.x.mean(0), self.y.mean(0)
        coefficients = ridge_regression(self.x - x, self.y - y, 1 / strength, solver="cholesky")
        kernel = coefficients.reshape(len(y), -1).T.astype("f4")
        return LinearHead(kernel, (y - x @ kernel).astype("f4"))

    def loss(self, logits: np.ndarray, y: np.ndarray) -> float:
        return float(np.square(logits - y).sum())


_FITTERS: dict[str, type[Fitter]] = {
    "softmax": Softmax,
    "sigmoids": Sigmoids,
    "squared_error": Ridge,
}
