"""The regression task's metrics and per-example errors."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from classifier.tasks.records import Outputs, Scores
from classifier.tasks.scoring import SUSPECT, Scoring

if TYPE_CHECKING:
    from classifier.tasks.regression import Regression

_MOST_POINTS = 500
_MOST_DRAWN = 8  # targets
_RANGES = 5


class RegressionScoring(Scoring):
    """Computes the regression metrics."""

    task: Regression
    minimised = ("loss", "mean_absolute_error", "root_mean_squared_error")

    def metrics(self, outputs: Outputs) -> Scores:
        """Each is the plain mean over the targets. Only the loss is of standardised ones."""
        with np.errstate(invalid="ignore", over="ignore"):  # a diverged model shows in its loss
            loss = np.square(outputs.logits - self.task.logits_of(outputs.labels)).mean()
            means = {name: float(x.mean()) for name, x in self._by_target(outputs).items()}
        return {"loss": float(loss)} | means

    def resampled(self, outputs: Outputs, weights: np.ndarray) -> np.ndarray:
        return weights @ np.abs(self._residuals(outputs)).mean(1) / weights.sum(1)

    def baselines(self, outputs: Outputs) -> Scores:
        errors = np.abs(outputs.labels - self.task.statistic("median"))
        return {f"baseline_{self.task.main}": float(errors.mean())}

    def breakdown(self, outputs: Outputs) -> Scores:
        found = self._by_target(outputs)
        found[f"baseline_{self.task.main}"] = np.abs(
            outputs.labels - self.task.statistic("median")
        ).mean(0)
        rows = enumerate(self.task.class_names)
        return {"targets": {name: {k: float(x[at]) for k, x in found.items()} for at, name in rows}}

    def figures(self, outputs: Outputs) -> Scores:
        """Of the first targets: some [true, predicted] pairs, and the errors by range of truth."""
        drawn, columns = {}, (outputs.labels.T, self._residuals(outputs).T)
        for name, truth, residuals in zip(
            self.task.class_names[:_MOST_DRAWN], *columns, strict=False
        ):
            order = np.argsort(truth, kind="stable")
            some = order[np.unique(np.linspace(0, len(order) - 1, _MOST_POINTS).astype(int))]
            edges = np.quantile(truth, np.arange(1, _RANGES) / _RANGES, method="lower")
            ranges = [
                {
                    "low": float(truth[mine].min()),
                    "high": float(truth[mine].max()),
                    "examples": int(mine.sum()),
                    "error": float(np.abs(residuals[mine]).mean()),
                    "bias": float(residuals[mine].mean()),
                }
                for mine in np.searchsorted(edges, truth) == np.arange(_RANGES)[:, None]
                if mine.any()
            ]
            points = np.stack([truth[some], (truth + residuals)[some]], 1).tolist()
            drawn[name] = {"points": points, "ranges": ranges}
        return {"drawn": drawn}

    def errors(self, outputs: Outputs) -> np.ndarray:
        return np.abs(outputs.logits - self.task.logits_of(outputs.labels)).mean(1)

    def suspicion(self, outputs: Outputs) -> tuple[np.ndarray, np.ndarray]:
        """A label is suspect where its error is six times the median one."""
        errors = np.abs(residuals := self._residuals(outputs))
        times = errors / np.maximum(np.median(errors, 0), 1e-6 * self.task.statistic("deviation"))
        scores = times / (times + 6 * (1 / SUSPECT - 1))
        return scores.max(1), outputs.labels + residuals * (scores >= SUSPECT)

    def survives(self, before: Outputs, after: Outputs) -> bool:
        """Only a model that predicts each target well can show that a change keeps it."""
        plain, changed = (self._by_target(each)["r2"] for each in (before, after))
        return bool(((plain > 0.3) & (1 - changed <= 1.25 * (1 - plain) + 0.01)).all())

    def skill(self, scores: Scores) -> float:
        return float(scores["r2"])

    def bounds(self, metric: str) -> tuple[float, float]:
        return (-np.inf, 1) if metric == "r2" else (0, np.inf)

    def _residuals(self, outputs: Outputs) -> np.ndarray:
        return (
            outputs.logits * self.task.statistic("deviation")
            + self.task.statistic("mean")
            - outputs.labels
        )

    def _by_target(self, outputs: Outputs) -> dict[str, np.ndarray]:
        """As in scikit-learn, r2 is 1 or 0 where the truth doesn't vary."""
        residuals, varies = self._residuals(outputs), np.ptp(outputs.labels, axis=0) > 0
        squares = np.square(residuals).mean(0)
        explained = 1 - squares / np.where(varies, outputs.labels.var(0), 1)
        return {
            "mean_absolute_error": np.abs(residuals).mean(0),
            "r2": np.where(varies, explained, squares == 0),
            "root_mean_squared_error": np.sqrt(squares),
        }
