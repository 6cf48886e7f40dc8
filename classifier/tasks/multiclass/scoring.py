"""Computes the multiclass task's metrics and per-example errors."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.special import logsumexp

from classifier.tasks.records import Outputs, Scores
from classifier.tasks.scoring import Scoring, Suspicion, none_if_nan
from classifier.tasks.thresholds import Ranking

if TYPE_CHECKING:
    from classifier.tasks.multiclass import Multiclass

_MAX_CONFUSED_FRACTION = 0.3  # of one class's examples that are predicted as one other class
_MAX_CURVES = 16
_CHUNK_ROWS = 4096  # a second copy of all of a large split's logits may not fit in memory


class ByExample(NamedTuple):
    """Holds per-example statistics, each as an array [N]."""

    losses: np.ndarray  # the cross-entropies
    ranks: np.ndarray  # the label's position in `top_k`, where 0 is a correct prediction
    predictions: np.ndarray  # the predicted class indices
    confidences: np.ndarray  # the probabilities of the predicted classes
    log_totals: np.ndarray  # the logarithms of the softmax's denominators


class ByClass(NamedTuple):
    """Holds per-class statistics, each as an array [classes]. An undefined value is NaN."""

    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray
    examples: np.ndarray


class MulticlassScoring(Scoring):
    """Computes the multiclass metrics."""

    task: Multiclass
    class_metric = "recall"
    is_main_a_share = True

    def metrics(self, outputs: Outputs) -> Scores:
        """Returns the loss, top-1 and top-5 accuracy, balanced accuracy and macro F1.

        Balanced accuracy averages over the classes that occur in the labels. Macro F1 also
        includes the classes that are only predicted.
        """
        by_example = self.by_example(outputs)
        by_class = self._by_class(outputs.labels, by_example.predictions)
        balanced_accuracy, macro_f1 = np.nanmean([by_class.recall, by_class.f1], 1)
        return {
            "loss": float(by_example.losses.mean()),
            "accuracy": float((by_example.ranks < 1).mean()),
            "top_5": float((by_example.ranks < 5).mean()),
            "balanced_accuracy": float(balanced_accuracy),
            "macro_f1": float(macro_f1),
        }

    def by_example(self, outputs: Outputs) -> ByExample:
        """Returns each example's loss, rank, prediction and confidence under the task's rule."""
        chunks = [
            self._score_chunk(outputs.subset(slice(start, start + _CHUNK_ROWS)))
            for start in range(0, len(outputs.labels), _CHUNK_ROWS)
        ]
        return ByExample(*map(np.concatenate, zip(*chunks, strict=True)))

    def baselines(self, outputs: Outputs) -> Scores:
        """Returns the accuracy of always predicting the commonest class.

        Adds the model's balanced accuracy if one class has at least twice the examples of another.
        """
        counts = np.unique(outputs.labels, return_counts=True)[1]
        baselines = {"baseline_accuracy": float(counts.max() / counts.sum())}
        if counts.max() >= 2 * counts.min():
            baselines["balanced_accuracy"] = self.metrics(outputs)["balanced_accuracy"]
        return baselines

    def breakdown(self, outputs: Outputs) -> Scores:
        """Returns the accuracy's 95% interval, and each class's precision, recall and F1.

        Precision is None for a class that is never predicted. Recall is None for a class that has
        no examples.
        """
        predictions = self.by_example(outputs).predictions
        by_class = self._by_class(outputs.labels, predictions)
        classes = {
            name: {
                "precision": none_if_nan(by_class.precision[index]),
                "recall": none_if_nan(by_class.recall[index]),
                "f1": none_if_nan(by_class.f1[index]),
                "examples": int(by_class.examples[index]),
            }
            for index, name in enumerate(self.task.class_names)
        }
        interval = wilson_interval(float(np.mean(predictions == outputs.labels)), len(predictions))
        return {"accuracy_interval": list(interval), "classes": classes}

    def figures(self, outputs: Outputs) -> Scores:
        """Returns the confusions, calibration bins, coverage curve and one-vs-rest curves.

        If there are many classes, only the classes with the lowest F1 get one-vs-rest curves.
        """
        labels = outputs.labels
        by_example = self.by_example(outputs)
        present = np.unique(labels)
        f1 = self._by_class(labels, by_example.predictions).f1
        plotted = np.sort(present[np.argsort(f1[present], kind="stable")[:_MAX_CURVES]])
        is_correct = by_example.ranks == 0

        def curves(index: int) -> Scores:
            scaled = outputs.logits[:, index] / self.task.rule.temperature
            return Ranking(np.exp(scaled - by_example.log_totals), labels == index).curves()

        return {
            "confusions": confusions(labels, by_example.predictions),
            "calibration": calibration_bins(by_example.confidences, is_correct),
            "coverage": Ranking(by_example.confidences, is_correct).coverage(),
            "curves": {self.task.class_names[index]: curves(index) for index in plotted},
        }

    def errors(self, outputs: Outputs) -> np.ndarray:
        """Returns the confidence of each wrong prediction, and 0 for a correct prediction."""
        by_example = self.by_example(outputs)
        return np.maximum(by_example.confidences, 1e-30) * (by_example.ranks > 0)

    def suspicion(self, outputs: Outputs) -> Suspicion:
        """Scores a label as 1 minus its probability if another class is predicted, or else as 0."""
        by_example = self.by_example(outputs)
        scores = -np.expm1(-by_example.losses) * (by_example.ranks > 0)
        return Suspicion(scores, by_example.predictions)

    def example_losses(self, outputs: Outputs) -> np.ndarray:
        labels, logits = outputs
        return logsumexp(logits, axis=1) - logits[np.arange(len(labels)), labels]

    def best_logit_factor(self, outputs: Outputs) -> float:
        """Returns the best factor from 0.5 to 2.

        Without those limits, every model with 100% accuracy would get a loss of 0.
        """
        factors = np.geomspace(0.5, 2, 21).tolist()
        return float(min(factors, key=lambda x: self.example_losses(outputs.scaled(x)).mean()))

    def resampled_main_metric(self, outputs: Outputs, weights: np.ndarray) -> np.ndarray:
        return weights @ (self.by_example(outputs).ranks == 0) / weights.sum(1)

    def survives(self, before: Outputs, after: Outputs) -> bool:
        """Returns False if the transform often turns one class into one other class.

        For example, a flip turns `left` into `right`.
        """
        class_sizes = np.bincount(after.labels)
        return not any(
            label != predicted and count > _MAX_CONFUSED_FRACTION * class_sizes[label]
            for label, predicted, count in confusions(after.labels, after.logits.argmax(axis=1))
        )

    def interval(self, scores: Scores) -> tuple[float, float]:
        return wilson_interval(scores["accuracy"], scores["examples"])

    def standard_error(self, scores: Scores, metric: str) -> float:
        count = scores["examples"]
        # Laplace smoothing gives a score of 100% a non-zero error too.
        smoothed = (scores[metric] * count + 1) / (count + 2)
        return float(np.sqrt(smoothed * (1 - smoothed) / count))

    @np.errstate(invalid="ignore")  # a diverged model is reported by its loss
    def _score_chunk(self, chunk: Outputs) -> ByExample:
        task = self.task
        labels, logits = chunk
        rows = np.arange(len(labels))
        if task.rule.recall_thresholds:
            predictions = task.decide(task.activate(logits.astype("f4")))["class_id"]
        else:
            predictions = logits.argmax(1)
        label_logits = logits[rows, labels, None]
        has_lower_index = np.arange(task.width) < labels[:, None]
        is_ahead = (logits > label_logits) | ((logits == label_logits) & has_lower_index)
        is_ahead[rows, predictions] = True  # `top_k` always lists the predicted class first
        ranks = np.where(predictions == labels, 0, is_ahead.sum(1))
        scaled = logits.astype(float) / task.rule.temperature
        log_totals = logsumexp(scaled, axis=1)
        confidences = np.exp(scaled[rows, predictions] - log_totals)
        losses = log_totals - scaled[rows, labels]
        return ByExample(losses, ranks, predictions, confidences, log_totals)

    def _by_class(self, labels: np.ndarray, predictions: np.ndarray) -> ByClass:
        actual, predicted, correct = (
            np.bincount(classes, minlength=self.task.width)
            for classes in (labels, predictions, labels[labels == predictions])
        )
        with np.errstate(invalid="ignore"):  # 0 / 0 is an undefined value.
            f1 = 2 * correct / (actual + predicted)
            return ByClass(correct / predicted, correct / actual, f1, actual)


def confusions(labels: np.ndarray, predictions: np.ndarray) -> list[list[int]]:
    """Returns [true class, predicted class, count] for each pair that occurs."""
    return np.vstack(np.unique([labels, predictions], axis=1, return_counts=True)).T.tolist()


def calibration_bins(confidences: np.ndarray, is_correct: np.ndarray) -> list[dict[str, float]]:
    """Returns the mean confidence, accuracy and size of each non-empty bin, out of ten."""
    bin_ids = np.searchsorted(np.linspace(0, 1, 11)[1:-1], confidences)
    return [
        {
            "confidence": float(confidences[bin_ids == bin_id].mean()),
            "accuracy": float(is_correct[bin_ids == bin_id].mean()),
            "examples": int((bin_ids == bin_id).sum()),
        }
        for bin_id in np.unique(bin_ids)
    ]


def calibration_error(bins: list[dict[str, float]]) -> float:
    """Returns the expected calibration error (ECE) of the bins from `calibration_bins`."""
    gaps = [abs(row["accuracy"] - row["confidence"]) for row in bins]
    return float(np.average(gaps, weights=[row["examples"] for row in bins]))


def wilson_interval(accuracy: float, examples: int) -> tuple[float, float]:
    """Returns the ends of the 95% Wilson score interval for an accuracy."""
    from scipy.stats import binomtest  # slow to import

    low, high = binomtest(round(accuracy * examples), examples).proportion_ci(method="wilson")
    return float(low), float(high)
