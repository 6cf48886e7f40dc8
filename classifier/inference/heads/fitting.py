"""Fits the heads of `model.head` to a backbone's features, and gives their out-of-fold logits."""

import functools
import hashlib
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import expit, softmax

from classifier.config.experiment import ExperimentConfig
from classifier.config.model import HeadName
from classifier.config.tasks import TASKS, Link
from classifier.data import holdout
from classifier.data.examples import Examples
from classifier.errors import UserError
from classifier.inference.encoder import MAX_TOKEN_BYTES, Encoder, max_images_with_tokens, pooled
from classifier.inference.heads import linear
from classifier.inference.heads.attentive import AttentiveHead, fit_attentive
from classifier.inference.network import LazyNetwork
from classifier.inference.out_of_fold import OutOfFold
from classifier.inference.rounding import checked_precision
from classifier.inference.unfamiliar import out_of_fold_distances
from classifier.models.records import INPUT_OF_HEAD, POOLED, SMALLEST_PROBABILITY
from classifier.runs.tensors import Tensors
from classifier.tasks.base import Task

log = logging.getLogger(__name__)


class Head(Protocol):
    """Turns one kind of features into logits."""

    def logits(self, features: np.ndarray, /) -> np.ndarray: ...

    def weights(self) -> Tensors:
        """Returns the head's weights, under the names that the network gives them."""


class FittedHead(NamedTuple):
    """Holds one kind of head, as fitted to all the examples and without each fold."""

    whole: Head
    without_fold: Sequence[Head]  # empty unless the run is cross-validated
    out_of_fold_logits: np.ndarray | None  # for the examples in the order of their digests


class HeadFitter:
    """Fits heads to the features of one backbone's training images.

    The examples are put in the order of their digests, so their names and order change nothing.
    `remembered` holds earlier fits, so that a later run in the process need not repeat them.
    """

    def __init__(
        self,
        network: LazyNetwork,
        config: ExperimentConfig,
        train: Examples,
        remembered: dict[str, FittedHead] | None = None,
    ) -> None:
        self._network = network
        self._dataset, self._seed = config.train_dataset, config.seed
        # A user's own model may change its code between runs, which no key would show.
        self._remembered = remembered if remembered is not None and network.cache_folder else {}
        self._given = train = _within_token_limit(network, config, train)
        self.is_scored = ~train.is_model_labelled
        self._order = np.argsort(train.facts["digest"], kind="stable")
        self._sorted = train.subset(self._order)
        self.precision = checked_precision(network, train)
        self._encoder = Encoder(network, self.precision)

    @functools.cached_property
    def features(self) -> dict[str, np.ndarray]:
        """Returns what each of the network's heads reads, in the order of the digests."""
        return self._encoder.encode_for_heads(self._sorted, "train")

    @functools.cached_property
    def folds(self) -> np.ndarray | None:
        """Returns each example's fold, or None if there are too few groups for folds."""
        linked = holdout.linked(self._given, self._dataset.duplicates, self._dataset.split_by)
        count = self._dataset.cross_validation_folds
        if not count and holdout.count_groups(linked) < linear.FOLDS:
            return None
        return holdout.folds_of(linked, count or linear.FOLDS)

    def fit(self, name: HeadName, task: Task) -> FittedHead:
        """Fits one kind of head, under the task's class weights."""
        key = self._key(name, task)
        if key not in self._remembered:
            self._remembered[key] = self._fit(name, task)
        return self._remembered[key]

    def weights(self, names: Sequence[HeadName], task: Task) -> Tensors:
        """Returns the weights of the named heads, as fitted to all the examples."""
        heads = [self.fit(name, task).whole for name in names]
        return {key: value for head in heads for key, value in head.weights().items()}

    def logits(
        self,
        names: Sequence[HeadName],
        task: Task,
        features: Mapping[str, np.ndarray],
        folds: np.ndarray | None = None,
    ) -> np.ndarray:
        """Returns the heads' mean logits for other images' features.

        With `folds`, each image is answered by the heads that were fitted without its fold.
        """
        by_head = []
        for name in names:
            fitted, inputs = self.fit(name, task), features[INPUT_OF_HEAD[name]]
            if folds is None:
                by_head.append(fitted.whole.logits(inputs))
            else:
                by_head.append(_logits_by_fold(fitted.without_fold, inputs, folds))
        return mean_of_heads(by_head, TASKS[task.name].link)

    def out_of_fold_logits(self, names: Sequence[HeadName], task: Task) -> np.ndarray:
        """Returns the heads' mean out-of-fold logits, for the given examples' `for_scoring`."""
        by_head = [np.asarray(self.fit(name, task).out_of_fold_logits) for name in names]
        logits = mean_of_heads(by_head, TASKS[task.name].link)[np.argsort(self._order)]
        return logits[self.is_scored]

    def out_of_fold(self, names: Sequence[HeadName], task: Task) -> OutOfFold:
        """Returns all that stands in for validation outputs in a cross-validated run."""
        train, folds = self._given, np.asarray(self.folds)
        features = pooled(self._encoder.encode(train, "train"))
        distances = out_of_fold_distances(train, features, folds, self._network.facts.parameters)
        logits = self.out_of_fold_logits(names, task)
        scored = self.is_scored
        return OutOfFold(train.facts["digest"][scored], folds[scored], logits, distances[scored])

    def _fit(self, name: HeadName, task: Task) -> FittedHead:
        problem = task.objective.head_problem(self._sorted.labels)
        inputs = self.features[INPUT_OF_HEAD[name]]
        folds = None if self.folds is None else self.folds[self._order]
        fold_count = self._dataset.cross_validation_folds or 0
        is_trained_on = np.ones((1 + fold_count, len(inputs)), bool)
        for fold in range(fold_count):
            is_trained_on[1 + fold] = folds != fold
        heads: Sequence[Head]
        if name == "attentive":
            heads = fit_attentive(problem, inputs, is_trained_on, self._seed)
        elif name == "multi_block":
            heads = linear.fit_multi_block(problem, inputs, folds, is_trained_on)
        else:
            heads = linear.fit_linear(problem, inputs, folds, is_trained_on)
        if not fold_count:
            return FittedHead(heads[0], (), None)
        assert folds is not None
        logits = _logits_by_fold(heads[1:], inputs, folds)
        if problem.loss == "softmax":
            _soften_unseen_classes(logits, problem.targets, folds)
        return FittedHead(heads[0], heads[1:], logits)

    def _key(self, name: HeadName, task: Task) -> str:
        settings = (name, task.name, task.class_weights, task.statistics, self._seed)
        return repr((self._data_digest, self._dataset.cross_validation_folds, *settings))

    @functools.cached_property
    def _data_digest(self) -> str:
        hasher = hashlib.sha256(self._encoder.key(self._sorted, POOLED).encode())
        folds = np.zeros(0) if self.folds is None else self.folds[self._order]
        for array in (self._sorted.facts["digest"], self._sorted.labels, folds):
            hasher.update(array.tobytes())
        return hasher.hexdigest()


def logits_from_weights(
    weights: Mapping[str, np.ndarray],
    names: Sequence[HeadName],
    link: Link,
    features: Mapping[str, np.ndarray],
) -> np.ndarray:
    """Returns what a network with these weights and heads gives, from its backbone's features."""
    kinds: dict[HeadName, Callable[[Mapping[str, np.ndarray]], Head]] = {
        "linear": linear.LinearHead.of,
        "multi_block": linear.MultiBlockHead.of,
        "attentive": AttentiveHead.of,
    }
    by_head = [kinds[name](weights).logits(features[INPUT_OF_HEAD[name]]) for name in names]
    return mean_of_heads(by_head, link)


def mean_of_heads(logits: Sequence[np.ndarray], link: Link) -> np.ndarray:
    """Does in NumPy what the layer `MeanOfHeads` does."""
    if len(logits) == 1:
        return logits[0]
    stacked = np.stack(logits)

    def log_mean(probabilities: np.ndarray) -> np.ndarray:
        return np.log(probabilities.mean(0) + SMALLEST_PROBABILITY)

    if link == "softmax":
        return log_mean(softmax(stacked, axis=2))
    if link == "sigmoid":
        return log_mean(expit(stacked)) - log_mean(expit(-stacked))
    return stacked.mean(0)


def _within_token_limit(
    network: LazyNetwork, config: ExperimentConfig, train: Examples
) -> Examples:
    most = max_images_with_tokens(network)
    if len(train) <= most:
        return train
    limit = f"{MAX_TOKEN_BYTES // 2**30} GiB holds the tokens of {most:,} images"
    if config.train_dataset.cross_validation_folds:
        raise UserError(
            f"model.head: an attentive head is cross-validated on every image's tokens, and "
            f"{limit}. Set train_dataset.max_examples to {most}, or use another head."
        )
    log.info(f"The head is fitted to a stratified sample, since {limit}.")
    return train.subset(holdout.sample_by_content(train, int(most)))


def _logits_by_fold(heads: Sequence[Head], inputs: np.ndarray, folds: np.ndarray) -> np.ndarray:
    present = np.unique(folds)
    with linear.single_threaded_fits() as pool:
        by_fold = list(pool.map(lambda fold: heads[fold].logits(inputs[folds == fold]), present))
    return np.concatenate(by_fold)[np.argsort(np.argsort(folds, kind="stable"))]


def _soften_unseen_classes(logits: np.ndarray, labels: np.ndarray, folds: np.ndarray) -> None:
    """Raises the logit of a class that a fold's head never saw to the lowest of the others.

    The answer stays wrong. But its loss would otherwise be so large as to set the temperature.
    """
    for fold in np.unique(folds):
        rows = np.flatnonzero(folds == fold)
        is_seen = np.isin(np.arange(logits.shape[1]), labels[folds != fold])
        floor = logits[rows][:, is_seen].min(1, keepdims=True) - 1
        logits[rows] = np.where(is_seen, logits[rows], floor)
