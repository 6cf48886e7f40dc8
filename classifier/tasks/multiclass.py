"""One class for each image: a softmax, and cross-entropy."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp

from classifier.config.tasks import TASKS, Decision
from classifier.errors import listing
from classifier.runtime.startup import tf
from classifier.tasks import arrays, linear, recall
from classifier.tasks.base import FEW_EXAMPLES, Decided, Outputs, Rule, Scores, Task
from classifier.tasks.thresholds import NEVER, Ranking, best_temperature, share

_UNEVEN = 5  # the commonest class over the median one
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
        if thresholds := self.rule.recall_thresholds:
            return {
                "probabilities": answers,
                "class_id": recall.answered_classes(answers, thresholds),
            }
        return {"probabilities": answers, "class_id": arrays.argmax(answers)}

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
        each = self.by_example(outputs)
        _, recalls, f1, _ = self._by_class(outputs.labels, each.answers)
        means = (
            each.losses.mean(),
            (each.ranks < 1).mean(),
            (each.ranks < 5).mean(),
            *np.nanmean([recalls, f1], 1),
        )
        return dict(zip(("loss", *TASKS[self.name].metrics), map(float, means), strict=True))

    @np.errstate(invalid="ignore")  # a diverged model is reported by its loss
    def by_example(self, outputs: Outputs) -> ByExample:
        pieces = []
        for start in range(0, len(outputs.labels), _ROWS_AT_ONCE):
            labels, logits = outputs.subset(slice(start, start + _ROWS_AT_ONCE))
            rows, answers = np.arange(len(labels)), logits.argmax(1)
            if self.rule.recall_thresholds:
                answers = self.decide(self.activate(logits.astype("f4")))["class_id"]
            own, is_earlier = logits[rows, labels, None], np.arange(self.width) < labels[:, None]
            is_ahead = (logits > own) | ((logits == own) & is_earlier)
            is_ahead[rows, answers] = True
            ranks = is_ahead.sum(1) * (answers != labels)
            scaled = logits.astype(float) / self.rule.temperature
            totals = logsumexp(scaled, axis=1)
            confidences = np.exp(scaled[rows, answers] - totals)
            pieces.append((totals - scaled[rows, labels], ranks, answers, confidences, totals))
        return ByExample(*map(np.concatenate, zip(*pieces, strict=True)))

    def differs(self, decided: Decided, others: Decided) -> np.ndarray:
        return decided["class_id"] != others["class_id"]

    def decided_from(self, marks: np.ndarray) -> dict[str, np.ndarray]:
        return {"class_id": marks.argmax(1)}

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
            found["balanced_accuracy"] = self.metrics(outputs)["balanced_accuracy"]
        return found

    def breakdown(self, outputs: Outputs) -> Scores:
        """Precision is None for a class that is never predicted, and recall for an absent one."""
        keys, answers = ("precision", "recall", "f1"), self.by_example(outputs).answers
        columns = self._by_class(outputs.labels, answers)
        classes = {
            name: {k: None if np.isnan(x) else float(x) for k, x in zip(keys, row, strict=True)}
            | {"examples": int(count)}
            for name, *row, count in zip(self.class_names, *columns, strict=True)
        }
        interval = wilson_interval(float(np.mean(answers == outputs.labels)), len(answers))
        return {"accuracy_interval": list(interval), "classes": classes}

    def figures(self, outputs: Outputs) -> Scores:
        """Of many classes, only those with the lowest F1 get curves."""
        labels, each = outputs.labels, self.by_example(outputs)
        present, f1 = np.unique(labels), self._by_class(labels, each.answers)[2]
        drawn = np.sort(present[np.argsort(f1[present], kind="stable")[:_MOST_CURVES]])

        def curves(index: int) -> Scores:
            scaled = outputs.logits[:, index] / self.rule.temperature
            return Ranking(np.exp(scaled - each.log_totals), labels == index).curves()

        return {
            "confusions": confusions(labels, each.answers),
            "calibration": calibration(each.confidences, each.ranks == 0),
            "coverage": Ranking(each.confidences, each.ranks == 0).coverage(),
            "curves": {self.class_names[index]: curves(index) for index in drawn},
        }

    def errors(self, outputs: Outputs) -> np.ndarray:
        each = self.by_example(outputs)
        return np.maximum(each.confidences, 1e-30) * (each.ranks > 0)

    def suspicion(self, outputs: Outputs) -> tuple[np.ndarray, np.ndarray]:
        """One less the label's probability, where another class is likelier."""
        each = self.by_example(outputs)
        return -np.expm1(-each.losses) * (each.ranks > 0), each.answers

    def fit_rule(self, outputs: Outputs, options: Decision) -> Rule:
        labels, rule = outputs.labels, Rule()

        def decided() -> Decided:
            task = dataclasses.replace(self, rule=rule)
            return task.decide(task.activate(np.asarray(outputs.logits, "f4")))

        def loss(temperature: float) -> float:
            return self.by_example(outputs.scaled(1 / temperature)).losses.mean()

        if options.calibrate:
            rule = Rule(best_temperature(loss, self.errors(outputs)))
        if targets := recall.targets_of(options.recall, self.class_names):
            thresholds, all_hold = recall.fit_together(decided()["probabilities"], labels, targets)
            counts = ((each, int(self.is_positive(labels, each).sum())) for each in targets)
            warned = [line for pair in counts for line in recall.too_few(*pair)]
            rule = rule._replace(recall_thresholds=thresholds, warnings=warned)
            if not all_hold:
                names = [each.name for each in targets]
                rule = rule._replace(
                    refusal=f"decision.recall: this model confuses {listing(names)} too often for "
                    "their targets to hold at once. Lower one, or give them one target together, "
                    f"as in {recall.SEPARATOR.join(names[:2])}."
                )
        if options.precision:
            found = decided()
            ranking = Ranking(self._confidence(found), found["class_id"] == labels)
            rule = rule._replace(least_confidence=ranking.for_precision(options.precision))
            if rule.least_confidence == NEVER:
                why = ranking.why_no_precision(options.precision)
                fix = "Add validation data, or lower the target."
                rule = rule._replace(refusal=rule.refusal or f"decision.precision: {why} {fix}")
        return rule

    def judge(self, labels: np.ndarray, decided: Decided, options: Decision) -> Scores:
        is_right = decided["class_id"] == labels
        scores: Scores = {"accuracy": share(is_right[decided["is_accepted"]])}
        targets = {}
        if options.precision:
            targets["precision"] = {"value": scores["accuracy"], "target": options.precision}
        for target in recall.targets_of(options.recall, self.class_names):
            is_answered = np.isin(decided["class_id"], target.classes)
            is_positive = self.is_positive(labels, target)
            targets[f"recall/{target.name}"] = recall.outcome(target, is_answered, is_positive)
        return scores | {"targets": targets}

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

    def describe_rule(self) -> Iterator[str]:
        for classes, value, _ in self.rule.recall_thresholds:
            names = [self.class_names[index] for index in classes]
            which = names[0] if len(names) == 1 else f"the likeliest of {', '.join(names)}"
            whose = "its" if len(names) == 1 else "their summed"
            yield (
                f"The answer is {which} wherever {whose} probability reaches {value:.4g}, even if "
                "another class is likelier."
            )
        if (least := self.rule.least_confidence) is not None:
            yield f"An answer whose probability is under {least:.4g} is unsure."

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

    def _by_class(self, labels: np.ndarray, answers: np.ndarray) -> Sequence[np.ndarray]:
        from sklearn.metrics import precision_recall_fscore_support  # slow to import

        with warnings.catch_warnings(action="ignore"):  # that nearly every example is a class
            return precision_recall_fscore_support(
                labels, answers, labels=range(self.width), zero_division=np.nan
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


TASK = Multiclass
