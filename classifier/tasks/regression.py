"""Numbers for each image. The network learns them standardised, by their squared error."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from classifier.config.tasks import Decision
from classifier.data.labels import NUMBERS
from classifier.runtime.startup import tf
from classifier.tasks import linear
from classifier.tasks.base import SUSPECT, Decided, Outputs, Scores, Task

_MOST_POINTS = 500
_MOST_DRAWN = 8  # targets
_RANGES = 5


class Regression(Task):
    """A target has each standardised number times its mass, and then the masses."""

    step_metrics = ("mean_absolute_error",)
    minimised = ("loss", "mean_absolute_error", "root_mean_squared_error")
    answer_name = "value"

    def statistics_of(self, labels: np.ndarray) -> dict[str, list[float]]:
        deviations = np.where(np.ptp(labels, axis=0) > 0, labels.std(0), 1)
        found = {"mean": labels.mean(0), "deviation": deviations, "median": np.median(labels, 0)}
        return {name: values.tolist() for name, values in found.items()}

    def suggested_keys(self, labels: np.ndarray) -> dict[str, Any]:
        """Of errors in different units, the largest would decide alone."""
        return {"evaluation.monitor": "r2"} if self.width > 1 else {}

    def head_problem(self, labels: np.ndarray) -> linear.Problem:
        y, strata = self.logits_of(labels).astype("f4"), NUMBERS.strata(labels)
        return linear.Problem(linear.Ridge, y, np.ones(self.width), strata)

    def targets(self, labels: tf.Tensor) -> tf.Tensor:
        is_known = tf.math.is_finite(labels)
        values = (labels - self._constant("mean")) / self._constant("deviation")
        return tf.concat([tf.where(is_known, values, 0.0), tf.cast(is_known, tf.float32)], 1)

    def loss(self, logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        values, masses = tf.split(targets, 2, axis=1)
        return tf.reduce_mean(masses * tf.square(logits - values / tf.maximum(masses, 1e-12)), 1)

    def measure(self, logits: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
        return [tf.reduce_mean(tf.abs(self.activate(logits) - labels), 1)]

    def activate(self, logits: tf.Tensor) -> tf.Tensor:
        return logits * self._constant("deviation") + self._constant("mean")

    def evidence(self, logits: tf.Tensor) -> tf.Tensor:
        """The distance from the mean, of the target that is farthest from it."""
        return tf.reduce_max(tf.abs(logits), axis=1)

    def divergence(self, logits: tf.Tensor, teachers: tf.Tensor, temperature: float) -> tf.Tensor:
        """The squared difference, which is that of two normal distributions of variance 1/2."""
        return tf.reduce_mean(tf.square(logits - teachers), axis=1)

    def metrics(self, outputs: Outputs) -> Scores:
        """Each is the plain mean over the targets. Only the loss is of standardised ones."""
        with np.errstate(invalid="ignore", over="ignore"):  # a diverged model shows in its loss
            loss = np.square(outputs.logits - self.logits_of(outputs.labels)).mean()
            means = {name: float(x.mean()) for name, x in self._by_target(outputs).items()}
        return {"loss": float(loss)} | means

    def logits_of(self, answers: np.ndarray) -> np.ndarray:
        return (answers - self._statistic("mean")) / self._statistic("deviation")

    def distance(self, answers: np.ndarray, others: np.ndarray) -> float:
        """In deviations, beyond the last digit of float32."""
        gaps = np.abs(np.subtract(answers, others)) - np.abs(np.spacing(others))
        return float(np.maximum(gaps / self._statistic("deviation"), 0).max())

    def differs(self, decided: Decided, others: Decided) -> np.ndarray:
        """Numbers count as different if they are a tenth of the labels' deviation apart."""
        gaps = np.abs(decided["value"] - others["value"]) / self._statistic("deviation")
        return gaps.max(1) > 0.1

    def resampled(self, outputs: Outputs, weights: np.ndarray) -> np.ndarray:
        return weights @ np.abs(self._residuals(outputs)).mean(1) / weights.sum(1)

    def baselines(self, outputs: Outputs) -> Scores:
        errors = np.abs(outputs.labels - self._statistic("median"))
        return {f"baseline_{self.main}": float(errors.mean())}

    def breakdown(self, outputs: Outputs) -> Scores:
        found = self._by_target(outputs)
        found[f"baseline_{self.main}"] = np.abs(outputs.labels - self._statistic("median")).mean(0)
        rows = enumerate(self.class_names)
        return {"targets": {name: {k: float(x[at]) for k, x in found.items()} for at, name in rows}}

    def figures(self, outputs: Outputs) -> Scores:
        """Of the first targets: some [true, predicted] pairs, and the errors by range of truth."""
        drawn, columns = {}, (outputs.labels.T, self._residuals(outputs).T)
        for name, truth, residuals in zip(self.class_names[:_MOST_DRAWN], *columns, strict=False):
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
        return np.abs(outputs.logits - self.logits_of(outputs.labels)).mean(1)

    def suspicion(self, outputs: Outputs) -> tuple[np.ndarray, np.ndarray]:
        """A label is suspect where its error is six times the median one."""
        errors = np.abs(residuals := self._residuals(outputs))
        times = errors / np.maximum(np.median(errors, 0), 1e-6 * self._statistic("deviation"))
        scores = times / (times + 6 * (1 / SUSPECT - 1))
        return scores.max(1), outputs.labels + residuals * (scores >= SUSPECT)

    def judge(self, labels: np.ndarray, decided: Decided, options: Decision) -> Scores:
        errors = np.abs(decided["value"] - labels)[decided["is_accepted"]]
        return {self.main: float(errors.mean()) if errors.size else None}

    def survives(self, before: Outputs, after: Outputs) -> bool:
        """Only a model that predicts each target well can show that a change keeps it."""
        plain, changed = (self._by_target(each)["r2"] for each in (before, after))
        return bool(((plain > 0.3) & (1 - changed <= 1.25 * (1 - plain) + 0.01)).all())

    def skill(self, scores: Scores) -> float:
        return float(scores["r2"])

    def bounds(self, metric: str) -> tuple[float, float]:
        return (-np.inf, 1) if metric == "r2" else (0, np.inf)

    def answer(self, row: Decided, top_k: int) -> dict[str, Any]:
        values = row["value"].tolist()
        return {"value": values if self.width > 1 else values[0]}

    def cells(self, answer: dict[str, Any]) -> dict[str, str | float]:
        if self.width == 1:
            return {"value": answer["value"]}
        return {f"value_{n}": x for n, x in zip(self.class_names, answer["value"], strict=True)}

    def line(self, answer: dict[str, Any]) -> str:
        names = [f"{name} " for name in self.class_names] if self.width > 1 else [""]
        return "".join(
            f"{n}{x:<11.6g} " for n, x in zip(names, self.cells(answer).values(), strict=True)
        )

    def show(self, value: float) -> str:
        return f"{value:,.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"

    def show_roughly(self, value: float) -> str:
        return self.show(value)

    def describe_baselines(self, scores: Scores) -> Iterator[str]:
        if (baseline := scores.get(f"baseline_{self.main}")) is not None:
            yield f"Always the median scores {self.show(baseline)}. r2: {scores['r2']:.3f}."

    def _statistic(self, name: str) -> np.ndarray:
        assert self.statistics
        return np.array(self.statistics[name])

    def _constant(self, name: str) -> np.ndarray:
        return np.array(self._statistic(name), "f4")

    def _residuals(self, outputs: Outputs) -> np.ndarray:
        return (
            outputs.logits * self._statistic("deviation") + self._statistic("mean") - outputs.labels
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


TASK = Regression
