"""The multiclass task's metrics and per-example errors."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.special import logsumexp

from classifier.config.tasks import TASKS
from classifier.tasks.records import Outputs, Scores
from classifier.tasks.scoring import Scoring
from classifier.tasks.thresholds import Ranking

if TYPE_CHECKING:
    from classifier.tasks.multiclass import Multiclass

_CONFUSED = 0.3  # of one class, taken for one other
_MOST_CURVES = 16
_ROWS_AT_ONCE = 4096  # the logits of a large set may not fit in memory twice


class ByExample(NamedTuple):
    """Holds an array of each figure, with a value for each example."""

    losses: np.ndarray  # cross-entropies
    ranks: np.ndarray  # of the label in `top_k`, from 0
    answers: np.ndarray  # the classes that are answered
    confidences: np.ndarray  # their probabilities
    log_totals: np.ndarray  # the softmax's denominators


class MulticlassScoring(Scoring):
    """Computes the multiclass metrics."""

    task: Multiclass

    def metrics(self, outputs: Outputs) -> Scores:
        """Recall is averaged over the classes that are present; F1, over those predicted too."""
        each = self.by_example(outputs)
        _, recalls, f1, _ = self._by_class(outputs.labels, each.answers)
        means = (
            each.losses.mean(),
            (each.ranks < 1).mean(),
            (each.ranks < 5).mean(),
            *np.nanmean([recalls, f1], 1),
        )
        return dict(zip(("loss", *TASKS[self.task.name].metrics), map(float, means), strict=True))

    @np.errstate(invalid="ignore")  # a diverged model is reported by its loss
    def by_example(self, outputs: Outputs) -> ByExample:
        pieces = []
        for start in range(0, len(outputs.labels), _ROWS_AT_ONCE):
            labels, logits = outputs.subset(slice(start, start + _ROWS_AT_ONCE))
            rows, answers = np.arange(len(labels)), logits.argmax(1)
            if self.task.rule.recall_thresholds:
                answers = self.task.decide(self.task.activate(logits.astype("f4")))["class_id"]
            own, is_earlier = (
                logits[rows, labels, None],
                np.arange(self.task.width) < labels[:, None],
            )
            is_ahead = (logits > own) | ((logits == own) & is_earlier)
            is_ahead[rows, answers] = True
            ranks = is_ahead.sum(1) * (answers != labels)
            scaled = logits.astype(float) / self.task.rule.temperature
            totals = logsumexp(scaled, axis=1)
            confidences = np.exp(scaled[rows, answers] - totals)
            pieces.append((totals - scaled[rows, labels], ranks, answers, confidences, totals))
        return ByExample(*map(np.concatenate, zip(*pieces, strict=True)))

    def baselines(self, outputs: Outputs) -> Scores:
        """Balanced accuracy too, if one class has at least twice the examples of another."""
        counts = np.unique(outputs.labels, return_counts=True)[1]
        found = {"baseline_accuracy": float(counts.max() / counts.sum())}
        if counts.max() >= 2 * counts.min():
            found["balanced_accuracy"] = self.metrics(outputs)["balanced_accuracy"]
        return found

    def breakdown(self, outputs: Outputs) -> Scores:
        """Precision is None for a class that is never predicted, and recall for an absent one."""
        keys, answers = ("precision", "recall", "f1"), self.by_example(outputs).answers
        columns = self._by_class(outputs.labels, answers)
        classes = {
            name: {k: None if np.isnan(x) else float(x) for k, x in zip(keys, row, strict=True)}
            | {"examples": int(count)}
            for name, *row, count in zip(self.task.class_names, *columns, strict=True)
        }
        interval = wilson_interval(float(np.mean(answers == outputs.labels)), len(answers))
        return {"accuracy_interval": list(interval), "classes": classes}

    def figures(self, outputs: Outputs) -> Scores:
        """Of many classes, only those with the lowest F1 get curves."""
        labels, each = outputs.labels, self.by_example(outputs)
        present, f1 = np.unique(labels), self._by_class(labels, each.answers)[2]
        drawn = np.sort(present[np.argsort(f1[present], kind="stable")[:_MOST_CURVES]])

        def curves(index: int) -> Scores:
            scaled = outputs.logits[:, index] / self.task.rule.temperature
            return Ranking(np.exp(scaled - each.log_totals), labels == index).curves()

        return {
            "confusions": confusions(labels, each.answers),
            "calibration": calibration(each.confidences, each.ranks == 0),
            "coverage": Ranking(each.confidences, each.ranks == 0).coverage(),
            "curves": {self.task.class_names[index]: curves(index) for index in drawn},
        }

    def errors(self, outputs: Outputs) -> np.ndarray:
        each = self.by_example(outputs)
        return np.maximum(each.confidences, 1e-30) * (each.ranks > 0)

    def suspicion(self, outputs: Outputs) -> tuple[np.ndarray, np.ndarray]:
        """One less the label's probability, where another class is likelier."""
        each = self.by_example(outputs)
        return -np.expm1(-each.losses) * (each.ranks > 0), each.answers

    def calibrated_loss(self, outputs: Outputs) -> float:
        """At the best temperature from 1/2 to 2. Without those bounds, 100% would give 0."""
        scaled = (outputs.scaled(x) for x in np.geomspace(0.5, 2, 21))
        return float(min(self.by_example(each).losses.mean() for each in scaled))

    def survives(self, before: Outputs, after: Outputs) -> bool:
        """False if one class is often taken for one other, as `left` is for `right`."""
        sizes = np.bincount(after.labels)
        pairs = confusions(after.labels, after.logits.argmax(axis=1))
        return not any(a != b and n > _CONFUSED * sizes[a] for a, b, n in pairs)

    def interval(self, scores: Scores) -> tuple[float, float]:
        return wilson_interval(scores["accuracy"], scores["examples"])

    def standard_error(self, scores: Scores, metric: str) -> float:
        count = scores["examples"]
        right = (scores[metric] * count + 1) / (count + 2)  # so that 100% has an error too
        return float(np.sqrt(right * (1 - right) / count))

    def _by_class(self, labels: np.ndarray, answers: np.ndarray) -> Sequence[np.ndarray]:
        from sklearn.metrics import precision_recall_fscore_support  # slow to import

        with warnings.catch_warnings(action="ignore"):  # that nearly every example is a class
            return precision_recall_fscore_support(
                labels, answers, labels=range(self.task.width), zero_division=np.nan
            )


def confusions(labels: np.ndarray, answers: np.ndarray) -> list[list[int]]:
    """Returns [true class, answered class, count] for each pair that occurs."""
    return np.vstack(np.unique([labels, answers], axis=1, return_counts=True)).T.tolist()


def calibration(confidences: np.ndarray, is_right: np.ndarray) -> list[dict[str, float]]:
    """Returns how often the answer is right, for each tenth of confidence that occurs."""
    bins = np.searchsorted(np.linspace(0, 1, 11)[1:-1], confidences)
    return [
        {
            "confidence": float(confidences[bins == each].mean()),
            "accuracy": float(is_right[bins == each].mean()),
            "examples": int((bins == each).sum()),
        }
        for each in np.unique(bins)
    ]


def calibration_error(bins: list[dict[str, float]]) -> float:
    gaps = [abs(each["accuracy"] - each["confidence"]) for each in bins]
    return float(np.average(gaps, weights=[each["examples"] for each in bins]))


def wilson_interval(accuracy: float, examples: int) -> tuple[float, float]:
    from scipy.stats import binomtest  # slow to import

    low, high = binomtest(round(accuracy * examples), examples).proportion_ci(method="wilson")
    return float(low), float(high)
