"""One class for each image: a softmax, and cross-entropy."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.special import logsumexp

from classifier.config.tasks import TASKS, Decision
from classifier.runtime.startup import tf
from classifier.tasks import arrays, linear
from classifier.tasks.base import FEW_EXAMPLES, Decided, Outputs, Rule, Scores, Task
from classifier.tasks.thresholds import NEVER, Ranking, best_temperature, share

_UNEVEN = 5  # the commonest class over the median one
_CONFUSED = 0.3  # of one class, taken for one other
_MOST_CURVES = 16
_ROWS_AT_ONCE = 4096  # the logits of a large set may not fit in memory twice


class Multiclass(Task):
    """A label is a class's index, and a target is each class's share of the image."""

    step_metrics = ("accuracy", "top_5")
    has_top_k = survives_reframing = True

    def targets(self, labels: tf.Tensor) -> tf.Tensor:
        return tf.one_hot(labels, self.width)

    def loss(self, logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        if self.class_weights:
            targets = targets * tf.constant(self.class_weights)
        if share := self.label_smoothing:
            targets = (1 - share) * targets + share * tf.reduce_mean(targets, 1, keepdims=True)
        return -tf.reduce_sum(targets * tf.nn.log_softmax(logits), axis=1)

    def measure(self, logits: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
        """Ties go as in argmax."""
        own = tf.reduce_sum(logits * tf.one_hot(labels, self.width), axis=1, keepdims=True)
        is_ahead = (logits > own) | ((logits == own) & (tf.range(self.width) < labels[:, None]))
        rank = tf.reduce_sum(tf.cast(is_ahead, tf.int32), axis=1)
        return [tf.cast(rank < top, tf.float32) for top in (1, 5)]

    def activate(self, logits: tf.Tensor) -> tf.Tensor:
        return arrays.softmax(logits / self.rule.temperature)

    def decide(self, answers: tf.Tensor) -> dict[str, tf.Tensor]:
        """A class that reaches its threshold comes before any that is merely the likeliest."""
        ranks = answers
        if self.rule.thresholds:
            ranks = ranks + arrays.cast(answers >= np.array(self.rule.thresholds, "f4"), "float32")
        return {"probabilities": answers, "class_id": arrays.argmax(ranks)}

    def is_sure(self, decided: Decided) -> tf.Tensor:
        return self._confidence(decided) >= (self.rule.least_confidence or 0.0)

    def labels_of(self, decided: Decided) -> tf.Tensor:
        return tf.cast(decided["class_id"], tf.int32)

    def evidence(self, logits: tf.Tensor) -> tf.Tensor:
        """The answered class's logit, less the mean one, which a softmax ignores."""
        answered = tf.gather(logits, self.decide(self.activate(logits))["class_id"], batch_dims=1)
        return answered - tf.reduce_mean(logits, axis=1)

    def divergence(self, logits: tf.Tensor, teachers: tf.Tensor, temperature: float) -> tf.Tensor:
        own, theirs = (tf.nn.log_softmax(each / temperature) for each in (logits, teachers))
        return temperature**2 * tf.reduce_sum(tf.exp(theirs) * (theirs - own), axis=1)

    def pseudo_labels(self, logits: tf.Tensor, temperature: float | None) -> Sequence[tf.Tensor]:
        labels = tf.argmax(logits, axis=1, output_type=tf.int32)
        targets = tf.nn.softmax(logits / temperature) if temperature else self.targets(labels)
        return labels, targets, tf.reduce_max(logits, 1) - tf.reduce_min(logits, 1)

    def metrics(self, outputs: Outputs) -> Scores:
        """Recall is averaged over the classes that are present; F1, over those predicted too."""
        losses, ranks, _ = by_example(outputs)
        _, recall, f1, _ = self._by_class(outputs)
        means = (
            losses.mean(),
            (ranks < 1).mean(),
            (ranks < 5).mean(),
            *np.nanmean([recall, f1], 1),
        )
        return dict(zip(("loss", *TASKS[self.name].metrics), map(float, means), strict=True))

    def logits_of(self, answers: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(answers, 1e-30)) * self.rule.temperature

    def balanced_weights(self, labels: np.ndarray) -> Sequence[float]:
        counts = np.bincount(labels, minlength=self.width).tolist()
        return tuple(len(labels) / self.width / max(count, 1) for count in counts)

    def suggested_keys(self, labels: np.ndarray) -> dict[str, Any]:
        counts = np.sort(np.bincount(labels, minlength=self.width))
        if counts[-1] < _UNEVEN * counts[(len(counts) - 1) // 2]:
            return {}
        return {"model.loss.class_weights": "balanced", "evaluation.monitor": "balanced_accuracy"}

    def head_problem(self, labels: np.ndarray) -> linear.Problem:
        weights = np.array(self.class_weights or [1.0] * self.width)
        return linear.Problem(linear.Softmax, labels, weights, labels)

    def baselines(self, outputs: Outputs) -> Scores:
        """Balanced accuracy too, if one class has at least twice the examples of another."""
        counts = np.unique(outputs.labels, return_counts=True)[1]
        found = {"baseline_accuracy": float(counts.max() / counts.sum())}
        if counts.max() >= 2 * counts.min():
            found["balanced_accuracy"] = float(np.nanmean(self._by_class(outputs)[1]))
        return found

    def breakdown(self, outputs: Outputs) -> Scores:
        """Precision is None for a class that is never predicted, and recall for an absent one."""
        keys, accuracy = ("precision", "recall", "f1"), self.metrics(outputs)["accuracy"]
        classes = {
            name: {k: None if np.isnan(x) else float(x) for k, x in zip(keys, row, strict=True)}
            | {"examples": int(count)}
            for name, *row, count in zip(self.class_names, *self._by_class(outputs), strict=True)
        }
        interval = wilson_interval(accuracy, len(outputs.labels))
        return {"accuracy_interval": list(interval), "classes": classes}

    def figures(self, outputs: Outputs) -> Scores:
        """Of many classes, only those with the lowest F1 get curves."""
        scaled = outputs.scaled(1 / self.rule.temperature)
        (_, ranks, confidence), f1 = by_example(scaled), self._by_class(outputs)[2]
        present, totals = np.unique(outputs.labels), np.log(confidence) - scaled.logits.max(1)
        drawn = np.sort(present[np.argsort(f1[present], kind="stable")[:_MOST_CURVES]])
        rankings = (
            Ranking(np.exp(scaled.logits[:, i] + totals), outputs.labels == i) for i in drawn
        )
        return {
            "confusions": confusions(outputs),
            "calibration": calibration(scaled),
            "coverage": Ranking(confidence, ranks == 0).coverage(),
            "curves": {
                self.class_names[i]: r.curves() for i, r in zip(drawn, rankings, strict=True)
            },
        }

    def errors(self, outputs: Outputs) -> np.ndarray:
        _, ranks, confidence = by_example(outputs.scaled(1 / self.rule.temperature))
        return confidence * (ranks > 0)

    def suspicion(self, outputs: Outputs) -> tuple[np.ndarray, np.ndarray]:
        """One less the label's probability, where another class is likelier."""
        losses, ranks, _ = by_example(outputs)
        return -np.expm1(-losses) * (ranks > 0), outputs.logits.argmax(axis=1)

    def fit_rule(self, outputs: Outputs, options: Decision) -> Rule:
        labels, rule = outputs.labels, Rule()

        def decided() -> Decided:
            task = dataclasses.replace(self, rule=rule)
            return task.decide(task.activate(tf.constant(outputs.logits, tf.float32)))

        def loss(temperature: float) -> float:
            return by_example(outputs.scaled(1 / temperature))[0].mean()

        if options.calibrate:
            rule = Rule(best_temperature(loss, self.errors(outputs)))
        if options.recall:
            answers, thresholds = decided()["probabilities"].numpy(), [NEVER] * self.width
            for name, target in options.recall.items():
                ranking = Ranking(answers[:, (at := self.class_names.index(name))], labels == at)
                thresholds[at] = ranking.for_recall(target, f"decision.recall.{name}")
            rule = rule._replace(thresholds=thresholds)
        if options.precision:
            found = decided()
            ranking = Ranking(self._confidence(found).numpy(), found["class_id"].numpy() == labels)
            least = ranking.for_precision(options.precision, "decision.precision")
            rule = rule._replace(least_confidence=least)
        return rule

    def judge(self, labels: np.ndarray, decided: Decided, options: Decision) -> Scores:
        is_right = decided["class_id"] == labels
        scores: Scores = {"accuracy": share(is_right[decided["is_accepted"]])}
        targets = (
            {"precision": (scores["accuracy"], options.precision)} if options.precision else {}
        )
        for name, target in (options.recall or {}).items():
            targets[f"recall/{name}"] = (
                share(is_right[labels == self.class_names.index(name)]),
                target,
            )
        return scores | {"targets": targets}

    def calibrated_loss(self, outputs: Outputs) -> float:
        """At the best temperature from 1/2 to 2. Without those bounds, 100% would give 0."""
        scaled = (outputs.scaled(x) for x in np.geomspace(0.5, 2, 21))
        return float(min(by_example(each)[0].mean() for each in scaled))

    def survives(self, before: Outputs, after: Outputs) -> bool:
        """False if one class is often taken for one other, as `left` is for `right`."""
        sizes = np.bincount(after.labels)
        return not any(a != b and n > _CONFUSED * sizes[a] for a, b, n in confusions(after))

    def interval(self, scores: Scores) -> tuple[float, float]:
        return wilson_interval(scores["accuracy"], scores["examples"])

    def standard_error(self, scores: Scores, metric: str) -> float:
        count = scores["examples"]
        right = (scores[metric] * count + 1) / (count + 2)  # so that 100% has an error too
        return float(np.sqrt(right * (1 - right) / count))

    def answer(self, row: Decided, top_k: int) -> dict[str, Any]:
        """The answered class comes first, even where `decision.recall` has put it there."""
        order, first = np.argsort(-row["probabilities"], kind="stable"), int(row["class_id"])
        top = [
            {
                "class_name": self.class_names[index],
                "probability": float(row["probabilities"][index]),
            }
            for index in [first, *order[order != first][: top_k - 1]]
        ]
        return {**top[0], "top_k": top}

    def cells(self, answer: dict[str, Any]) -> dict[str, str | float]:
        ranked = enumerate(answer["top_k"], 1)
        return {key + f"_{n}" * (n > 1): x for n, each in ranked for key, x in each.items()}

    def line(self, answer: dict[str, Any]) -> str:
        width = min(max(map(len, self.class_names)), 30)
        return "".join(
            f"{x['class_name']:{width}} {x['probability']:6.1%}   " for x in answer["top_k"]
        )

    def describe_baselines(self, scores: Scores) -> Iterator[str]:
        if "baseline_accuracy" in scores:
            text = f"Always answering the commonest class scores {scores['baseline_accuracy']:.2%}."
            balanced = scores.get("balanced_accuracy")
            yield text if balanced is None else f"{text} Balanced accuracy: {balanced:.2%}."

    def doubts(self, split: str, scores: Scores) -> Iterator[str]:
        accuracy, count = scores["accuracy"], scores["examples"]
        low, high = wilson_interval(accuracy, count)
        if (baseline := scores.get("baseline_accuracy", 0)) == 1:
            yield f"the {split} examples are all of one class, so their accuracy says little."
        elif low <= baseline:
            how = "no better" if accuracy <= baseline else "not clearly better"
            advice = (
                "For uneven classes, try model.loss.class_weights: balanced, with "
                "evaluation.monitor: balanced_accuracy."
                if "balanced_accuracy" in scores
                else "Check the labels; then try more data, more epochs or pretrained weights."
            )
            yield (
                f"the {split} accuracy of {accuracy:.2%} is {how} than always answering the "
                f"commonest class ({baseline:.2%}). {advice}"
            )
        if count < FEW_EXAMPLES:
            yield (
                f"{count} {split} examples are too few to rely on: the accuracy on more of the "
                f"same could be from {low:.0%} to {high:.0%}. Score {FEW_EXAMPLES} examples "
                "or more."
            )

    def _confidence(self, decided: Decided) -> tf.Tensor:
        is_answered = decided["class_id"][:, None] == np.arange(self.width)
        return arrays.total(decided["probabilities"] * arrays.cast(is_answered, "float32"))

    def _by_class(self, outputs: Outputs) -> Sequence[np.ndarray]:
        from sklearn.metrics import precision_recall_fscore_support  # slow to import

        pair = (outputs.labels, outputs.logits.argmax(axis=1))
        with warnings.catch_warnings(action="ignore"):  # that nearly every example is a class
            return precision_recall_fscore_support(
                *pair, labels=range(self.width), zero_division=np.nan
            )


@np.errstate(invalid="ignore")  # a diverged model is reported by its loss
def by_example(outputs: Outputs) -> np.ndarray:
    """Three rows: the cross-entropy, the label's rank from 0, and the largest probability."""
    columns = []
    for start in range(0, len(outputs.labels), _ROWS_AT_ONCE):
        labels, logits = (each[start : start + _ROWS_AT_ONCE] for each in outputs)
        own = np.take_along_axis(logits, labels[:, None], 1)
        is_earlier = np.arange(logits.shape[1]) < labels[:, None]
        ranks = np.sum((logits > own) | ((logits == own) & is_earlier), axis=1)
        total = logsumexp(logits.astype(float), axis=1)
        columns.append([total - own[:, 0], ranks, np.exp(logits.max(axis=1) - total)])
    return np.concatenate(columns, axis=1)


def confusions(outputs: Outputs) -> list[list[int]]:
    """[true class, predicted class, count] for each pair that occurs."""
    pairs = [outputs.labels, outputs.logits.argmax(axis=1)]
    return np.vstack(np.unique(pairs, axis=1, return_counts=True)).T.tolist()


def calibration(outputs: Outputs) -> list[dict[str, float]]:
    """For each tenth of confidence that occurs, how often the prediction is right."""
    _, ranks, confidence = by_example(outputs)
    bins = np.searchsorted(np.linspace(0, 1, 11)[1:-1], confidence)
    return [
        {
            "confidence": float(confidence[bins == each].mean()),
            "accuracy": float(np.mean(ranks[bins == each] == 0)),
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


TASK = Multiclass
