"""The multilabel task's metrics and per-example errors."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from scipy.special import expit

from classifier.tasks.records import Outputs, Scores
from classifier.tasks.scoring import SUSPECT, Scoring
from classifier.tasks.thresholds import Ranking

if TYPE_CHECKING:
    from classifier.tasks.multilabel import Multilabel


class MultilabelScoring(Scoring):
    """Computes the multilabel metrics."""

    task: Multilabel

    def metrics(self, outputs: Outputs) -> Scores:
        """Each mean is over the tags that have a positive; that of ROC AUC, a negative too."""
        precisions, areas = self._areas(outputs, np.ones((1, len(outputs.labels))))
        losses = tag_losses(outputs.scaled(1 / self.task.rule.temperature))
        return {
            "loss": float(losses.sum() / max((outputs.labels >= 0).sum(), 1)),
            "mean_average_precision": float(_mean(precisions)[0]),
            "roc_auc": float(_mean(areas)[0]),
        }

    def resampled(self, outputs: Outputs, weights: np.ndarray) -> np.ndarray:
        return _mean(self._areas(outputs, weights)[0])

    def baselines(self, outputs: Outputs) -> Scores:
        alike = Outputs(outputs.labels, np.zeros_like(outputs.logits))
        return {f"baseline_{self.task.main}": self.metrics(alike)[self.task.main]}

    def breakdown(self, outputs: Outputs) -> Scores:
        """At the tags' thresholds. A figure that has no examples is None."""
        labels, said = outputs.labels, self.task.decide(self._probabilities(outputs))["is_present"]
        said &= labels >= 0
        hits, have, answered = (said & (labels > 0)).sum(0), (labels > 0).sum(0), said.sum(0)
        with np.errstate(invalid="ignore"):
            columns = {
                "precision": hits / answered,
                "recall": hits / have,
                "f1": 2 * hits / (have + answered),
                "average_precision": self._areas(outputs, np.ones((1, len(labels))))[0][0],
                "threshold": np.array(self.task.thresholds),
            }
        tags = {
            name: {key: None if np.isnan(x[at]) else float(x[at]) for key, x in columns.items()}
            | {"examples": int(have[at])}
            for at, name in enumerate(self.task.class_names)
        }
        return {
            "macro_f1": float(_mean(columns["f1"][None])[0]),
            "micro_f1": float(2 * hits.sum() / max(have.sum() + answered.sum(), 1)),
            "classes": tags,
        }

    def figures(self, outputs: Outputs) -> Scores:
        rankings = zip(self.task.class_names, self.rankings(outputs), strict=True)
        return {"curves": {name: ranking.curves() for name, ranking in rankings}}

    def errors(self, outputs: Outputs) -> np.ndarray:
        answers, labels = self._probabilities(outputs), outputs.labels
        is_wrong = (self.task.decide(answers)["is_present"] != labels) & (labels >= 0)
        return (np.abs(answers - labels) * is_wrong).max(1)

    def suspicion(self, outputs: Outputs) -> tuple[np.ndarray, np.ndarray]:
        """By the least likely cell. An image has many, so one counts from a probability of 2%."""
        scores = (-np.expm1(-tag_losses(outputs))) ** 5
        return scores.max(1), np.where(scores >= SUSPECT, 1 - outputs.labels, outputs.labels)

    def survives(self, before: Outputs, after: Outputs) -> bool:
        """False if any tag's loss rises by half, as that of `left` does in a mirror."""
        return bool((tag_losses(after).mean(0) <= 1.5 * tag_losses(before).mean(0) + 0.02).all())

    def _probabilities(self, outputs: Outputs) -> np.ndarray:
        return expit(outputs.logits / np.float32(self.task.rule.temperature))

    def rankings(self, outputs: Outputs) -> Iterator[Ranking]:
        for answers, marks in zip(self._probabilities(outputs).T, outputs.labels.T, strict=True):
            yield Ranking(answers[marks >= 0], marks[marks >= 0] > 0)

    def _areas(self, outputs: Outputs, weights: np.ndarray) -> np.ndarray:
        """Average precision and ROC AUC [rows of weights, tags]; NaN where they have no meaning.

        scikit-learn's take one tag and one row of weights a call: too slow for a bootstrap.
        """
        areas = np.full((2, len(weights), self.task.width), np.nan)
        columns = zip(self._probabilities(outputs).T, outputs.labels.T, strict=True)
        for at, (answers, marks) in enumerate(columns):
            order = np.argsort(-answers, kind="stable")
            order = order[marks[order] >= 0]
            if not marks[order].any():
                continue
            starts = np.flatnonzero(np.append(True, np.diff(answers[order]) != 0))
            new, others = (
                np.add.reduceat(weights[:, order] * (marks[order] == mark), starts, axis=1)
                for mark in (1, 0)
            )
            hits, alarms = new.cumsum(1), others.cumsum(1)
            with np.errstate(invalid="ignore"):
                areas[0, :, at] = (new * hits / np.maximum(hits + alarms, 1)).sum(1) / hits[:, -1]
                areas[1, :, at] = (others * (hits - new / 2)).sum(1) / (hits * alarms)[:, -1]
        return areas


@np.errstate(invalid="ignore")  # a diverged model is reported by its loss
def tag_losses(outputs: Outputs) -> np.ndarray:
    signs = np.where(outputs.labels > 0, -1.0, 1.0)
    return np.logaddexp(0, signs * outputs.logits) * (outputs.labels >= 0)


def _mean(rows: np.ndarray) -> np.ndarray:
    """Of each row, without its NaNs; 0 if it has nothing else."""
    return np.nansum(rows, 1) / np.maximum((~np.isnan(rows)).sum(1), 1)
