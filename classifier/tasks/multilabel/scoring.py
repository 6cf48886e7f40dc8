"""Computes the multilabel task's metrics and per-example errors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.special import expit

from classifier.tasks.records import Outputs, Scores
from classifier.tasks.scoring import SUSPICION_THRESHOLD, Scoring, Suspicion, none_if_nan
from classifier.tasks.thresholds import Ranking

if TYPE_CHECKING:
    from classifier.tasks.multilabel import Multilabel


class _Areas(NamedTuple):
    """Holds the areas under each tag's curves, as arrays [draws, tags]. Undefined ones are NaN."""

    average_precision: np.ndarray
    roc_auc: np.ndarray


class MultilabelScoring(Scoring):
    """Computes the multilabel metrics. A label of -1 is unknown, and is left out of them all."""

    task: Multilabel
    class_metric = "average_precision"

    def metrics(self, outputs: Outputs) -> Scores:
        """Returns the loss, mean average precision and mean ROC AUC.

        Both means skip the tags that have no positive. ROC AUC also skips tags with no negative.
        """
        areas = self._areas(outputs, np.ones((1, len(outputs.labels))))
        losses = tag_losses(outputs.scaled(1 / self.task.rule.temperature))
        return {
            "loss": float(losses.sum() / max((outputs.labels >= 0).sum(), 1)),
            "mean_average_precision": float(_row_means(areas.average_precision)[0]),
            "roc_auc": float(_row_means(areas.roc_auc)[0]),
        }

    def weighted_main_metric(self, outputs: Outputs, weights: np.ndarray) -> np.ndarray:
        return _row_means(self._areas(outputs, weights).average_precision)

    def baselines(self, outputs: Outputs) -> Scores:
        """Returns the main metric of a model that gives every image the same probabilities."""
        constant = Outputs(outputs.labels, np.zeros_like(outputs.logits))
        metric = self.task.main
        return {f"baseline_{metric}": self.metrics(constant)[metric]}

    def breakdown(self, outputs: Outputs) -> Scores:
        """Returns each tag's scores at its threshold, and the macro and micro F1.

        A score that has no examples to be computed from is None.
        """
        labels = outputs.labels
        is_predicted = self.task.decide(self._probabilities(outputs))["is_present"] & (labels >= 0)
        true_positives = (is_predicted & (labels > 0)).sum(0)
        positives = (labels > 0).sum(0)
        predicted = is_predicted.sum(0)
        with np.errstate(invalid="ignore"):
            areas = self._areas(outputs, np.ones((1, len(labels))))
            columns = {
                "precision": true_positives / predicted,
                "recall": true_positives / positives,
                "f1": 2 * true_positives / (positives + predicted),
                "average_precision": areas.average_precision[0],
                "threshold": np.array(self.task.thresholds),
            }
        tags = {}
        for index, name in enumerate(self.task.class_names):
            tags[name] = {key: none_if_nan(values[index]) for key, values in columns.items()}
            tags[name]["examples"] = int(positives[index])
        return {
            "macro_f1": float(_row_means(columns["f1"][None])[0]),
            "micro_f1": float(2 * true_positives.sum() / max(positives.sum() + predicted.sum(), 1)),
            "classes": tags,
        }

    def figures(self, outputs: Outputs) -> Scores:
        rankings = zip(self.task.class_names, self.rankings(outputs), strict=True)
        return {"curves": {name: ranking.curves() for name, ranking in rankings}}

    def errors(self, outputs: Outputs) -> np.ndarray:
        """Returns, for each image, the largest probability error among its mispredicted tags."""
        probabilities = self._probabilities(outputs)
        labels = outputs.labels
        is_wrong = (self.task.decide(probabilities)["is_present"] != labels) & (labels >= 0)
        return (np.abs(probabilities - labels) * is_wrong).max(1)

    def suspicion(self, outputs: Outputs) -> Suspicion:
        """Scores each image by its least probable tag label, and suggests flipping suspect tags.

        An image has many tags, and so many chances of a false alarm. The fifth power makes a tag
        label suspect only if its probability is below about 2%.
        """
        scores = (-np.expm1(-tag_losses(outputs))) ** 5
        suggested = np.where(scores >= SUSPICION_THRESHOLD, 1 - outputs.labels, outputs.labels)
        return Suspicion(scores.max(1), suggested)

    def example_losses(self, outputs: Outputs) -> np.ndarray:
        return tag_losses(outputs).mean(1)

    def survives(self, before: Outputs, after: Outputs) -> bool:
        """Returns False if the transform raises any tag's loss by more than half.

        For example, a flip does that to the tag `left`.
        """
        return bool((tag_losses(after).mean(0) <= 1.5 * tag_losses(before).mean(0) + 0.02).all())

    def rankings(self, outputs: Outputs) -> Iterator[Ranking]:
        """Yields a `Ranking` for each tag, over the examples in which that tag is known."""
        columns = zip(self._probabilities(outputs).T, outputs.labels.T, strict=True)
        for probabilities, labels in columns:
            is_known = labels >= 0
            yield Ranking(probabilities[is_known], labels[is_known] > 0)

    def _probabilities(self, outputs: Outputs) -> np.ndarray:
        return expit(outputs.logits / np.float32(self.task.rule.temperature))

    def _areas(self, outputs: Outputs, weights: np.ndarray) -> _Areas:
        """Computes each tag's average precision and ROC AUC under each row of example weights.

        scikit-learn takes one tag and one row of weights per call, which is too slow to bootstrap.
        """
        average_precision, roc_auc = np.full((2, len(weights), self.task.width), np.nan)
        columns = zip(self._probabilities(outputs).T, outputs.labels.T, strict=True)
        for tag, (probabilities, labels) in enumerate(columns):
            order = np.argsort(-probabilities, kind="stable")
            order = order[labels[order] >= 0]
            if not labels[order].any():
                continue
            # Examples with the same probability pass a threshold together, so they are summed.
            tie_starts = np.flatnonzero(np.append(True, np.diff(probabilities[order]) != 0))
            positives, negatives = (
                np.add.reduceat(weights[:, order] * (labels[order] == label), tie_starts, axis=1)
                for label in (1, 0)
            )
            true_positives = positives.cumsum(1)
            false_positives = negatives.cumsum(1)
            predicted = np.maximum(true_positives + false_positives, 1)
            with np.errstate(invalid="ignore"):
                summed_precision = (positives * true_positives / predicted).sum(1)
                average_precision[:, tag] = summed_precision / true_positives[:, -1]
                ordered_pairs = (negatives * (true_positives - positives / 2)).sum(1)
                roc_auc[:, tag] = ordered_pairs / (true_positives * false_positives)[:, -1]
        return _Areas(average_precision, roc_auc)


@np.errstate(invalid="ignore")  # a diverged model is reported by its loss
def tag_losses(outputs: Outputs) -> np.ndarray:
    """Returns the binary cross-entropy [N, tags], which is 0 where the label is unknown."""
    signs = np.where(outputs.labels > 0, -1.0, 1.0)
    return np.logaddexp(0, signs * outputs.logits) * (outputs.labels >= 0)


def _row_means(rows: np.ndarray) -> np.ndarray:
    """Returns each row's mean, ignoring NaNs. A row that has only NaNs gives 0."""
    return np.nansum(rows, 1) / np.maximum((~np.isnan(rows)).sum(1), 1)
