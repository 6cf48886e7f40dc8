"""Computes the regression task's metrics and per-example errors."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from classifier.tasks.records import Outputs, Scores
from classifier.tasks.scoring import SUSPICION_THRESHOLD, ClassScore, Scoring, Suspicion

if TYPE_CHECKING:
    from classifier.tasks.regression import Regression

_MAX_SCATTER_POINTS = 500
_MAX_PLOTTED_TARGETS = 8
_LABEL_RANGES = 5


class RegressionScoring(Scoring):
    """Computes the regression metrics."""

    task: Regression
    minimised = ("loss", "mean_absolute_error", "root_mean_squared_error")
    class_metric = "mean_absolute_error"

    def metrics(self, outputs: Outputs) -> Scores:
        """Returns each metric's unweighted mean over the targets.

        The loss is computed on standardised values, and the errors are in the labels' own units.
        """
        with np.errstate(invalid="ignore", over="ignore"):  # a diverged model shows in its loss
            loss = np.square(outputs.logits - self.task.logits_of(outputs.labels)).mean()
            by_target = self._by_target(outputs)
            means = {name: float(values.mean()) for name, values in by_target.items()}
        return {"loss": float(loss)} | means

    def weighted_main_metric(self, outputs: Outputs, weights: np.ndarray) -> np.ndarray:
        return weights @ self.mistakes(outputs) / weights.sum(1)

    def baselines(self, outputs: Outputs) -> Scores:
        """Returns the mean absolute error of always predicting the training labels' median."""
        errors = np.abs(outputs.labels - self.task.statistic("median"))
        return {f"baseline_{self.task.main}": float(errors.mean())}

    def breakdown(self, outputs: Outputs) -> Scores:
        """Returns the metrics and the baseline of each target."""
        columns = self._by_target(outputs)
        baseline_errors = np.abs(outputs.labels - self.task.statistic("median"))
        columns[f"baseline_{self.task.main}"] = baseline_errors.mean(0)
        targets = {
            name: {metric: float(values[index]) for metric, values in columns.items()}
            for index, name in enumerate(self.task.class_names)
        }
        return {"targets": targets}

    def figures(self, outputs: Outputs) -> Scores:
        """Returns a scatter plot, and the errors by label range, for the first few targets."""
        names = self.task.class_names[:_MAX_PLOTTED_TARGETS]
        columns = zip(names, outputs.labels.T, self._residuals(outputs).T, strict=False)
        plots = {
            name: {
                "points": _scatter_points(labels, residuals),
                "ranges": _errors_by_range(labels, residuals),
            }
            for name, labels, residuals in columns
        }
        return {"drawn": plots}

    def errors(self, outputs: Outputs) -> np.ndarray:
        return np.abs(outputs.logits - self.task.logits_of(outputs.labels)).mean(1)

    def mistakes(self, outputs: Outputs) -> np.ndarray:
        return np.abs(self._residuals(outputs)).mean(1)

    def class_scores(self, outputs: Outputs) -> dict[str, ClassScore]:
        errors = zip(
            self.task.class_names, self._by_target(outputs)[self.class_metric], strict=True
        )
        return {name: ClassScore(float(error), len(outputs.labels)) for name, error in errors}

    def suspicion(self, outputs: Outputs) -> Suspicion:
        """Scores each label. An error of six times the median reaches `SUSPICION_THRESHOLD`."""
        residuals = self._residuals(outputs)
        errors = np.abs(residuals)
        median_errors = np.maximum(np.median(errors, 0), 1e-6 * self.task.statistic("deviation"))
        ratios = errors / median_errors
        scores = ratios / (ratios + 6 * (1 / SUSPICION_THRESHOLD - 1))
        return Suspicion(
            scores.max(1), outputs.labels + residuals * (scores >= SUSPICION_THRESHOLD)
        )

    def example_losses(self, outputs: Outputs) -> np.ndarray:
        return np.square(outputs.logits - self.task.logits_of(outputs.labels)).mean(1)

    def survives(self, before: Outputs, after: Outputs) -> bool:
        """Returns True if every target is predicted well, and little worse after the transform.

        A model that predicts a target badly gives no evidence about that target.
        """
        r2_before = self._by_target(before)["r2"]
        r2_after = self._by_target(after)["r2"]
        return bool(((r2_before > 0.3) & (1 - r2_after <= 1.25 * (1 - r2_before) + 0.01)).all())

    def skill(self, scores: Scores) -> float:
        return float(scores["r2"])

    def bounds(self, metric: str) -> tuple[float, float]:
        return (-np.inf, 1) if metric == "r2" else (0, np.inf)

    def _residuals(self, outputs: Outputs) -> np.ndarray:
        """Returns each prediction minus its label, in the labels' own units."""
        task = self.task
        predictions = outputs.logits * task.statistic("deviation") + task.statistic("mean")
        return predictions - outputs.labels

    def _by_target(self, outputs: Outputs) -> dict[str, np.ndarray]:
        """Returns each metric as an array [targets].

        As in scikit-learn, the r2 of constant labels is 1 for exact predictions, and otherwise 0.
        """
        residuals = self._residuals(outputs)
        varies = np.ptp(outputs.labels, axis=0) > 0
        mean_squared_error = np.square(residuals).mean(0)
        explained = 1 - mean_squared_error / np.where(varies, outputs.labels.var(0), 1)
        return {
            "mean_absolute_error": np.abs(residuals).mean(0),
            "r2": np.where(varies, explained, mean_squared_error == 0),
            "root_mean_squared_error": np.sqrt(mean_squared_error),
        }


def _scatter_points(labels: np.ndarray, residuals: np.ndarray) -> list[list[float]]:
    """Returns [label, prediction] pairs of one target, sampled evenly across the sorted labels."""
    order = np.argsort(labels, kind="stable")
    sampled = order[np.unique(np.linspace(0, len(order) - 1, _MAX_SCATTER_POINTS).astype(int))]
    return np.stack([labels[sampled], (labels + residuals)[sampled]], 1).tolist()


def _errors_by_range(labels: np.ndarray, residuals: np.ndarray) -> list[dict[str, float]]:
    """Returns one target's mean absolute error and bias in each quantile range of its labels."""
    edges = np.quantile(labels, np.arange(1, _LABEL_RANGES) / _LABEL_RANGES, method="lower")
    range_ids = np.searchsorted(edges, labels)
    rows = []
    for range_id in np.unique(range_ids):
        in_range = range_ids == range_id
        rows.append(
            {
                "low": float(labels[in_range].min()),
                "high": float(labels[in_range].max()),
                "examples": int(in_range.sum()),
                "error": float(np.abs(residuals[in_range]).mean()),
                "bias": float(residuals[in_range].mean()),
            }
        )
    return rows
