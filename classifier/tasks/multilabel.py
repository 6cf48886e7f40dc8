"""Any number of tags for each image: a sigmoid and binary cross-entropy for each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy.special import expit, logit

from classifier.config.tasks import Decision
from classifier.data.labels import TAGS
from classifier.errors import UserError, listing
from classifier.runtime.startup import tf
from classifier.tasks import arrays, linear, recall
from classifier.tasks.base import SUSPECT, Decided, Outputs, Rule, Scores, Task
from classifier.tasks.thresholds import NEVER, Ranking, best_temperature, share

FEWEST_POSITIVES = 10  # of a tag in the validation data, for a threshold of its own


class Multilabel(Task):
    """A target has each tag's mass of yes, and then of no. An unknown one has neither."""

    needs_rule = True

    @property
    def thresholds(self) -> Sequence[float]:
        return self.rule.thresholds or [0.5] * self.width

    def balanced_weights(self, labels: np.ndarray) -> Sequence[float]:
        have, lack = (np.maximum((labels == mark).sum(0), 1) for mark in (1, 0))
        return tuple((lack / have).tolist())

    def head_problem(self, labels: np.ndarray) -> linear.Problem:
        weights = np.array(self.class_weights or [1.0] * self.width)
        return linear.Problem(linear.Sigmoids, labels, weights, TAGS.strata(labels))

    def targets(self, labels: tf.Tensor) -> tf.Tensor:
        return tf.cast(tf.concat([labels > 0, tf.equal(labels, 0)], 1), tf.float32)

    def loss(self, logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        have, lack = tf.split(targets, 2, axis=1)
        if self.label_smoothing:
            moved = self.label_smoothing / 2 * (have - lack)
            have, lack = have - moved, lack + moved
        if self.class_weights:
            have *= tf.constant(self.class_weights)
        return tf.reduce_mean(have * tf.nn.softplus(-logits) + lack * tf.nn.softplus(logits), 1)

    def activate(self, logits: tf.Tensor) -> tf.Tensor:
        return arrays.sigmoid(logits / self.rule.temperature)

    def decide(self, answers: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"probabilities": answers, "is_present": answers >= np.array(self.thresholds, "f4")}

    def labels_of(self, decided: Decided) -> tf.Tensor:
        return tf.cast(decided["is_present"], tf.float32)

    def divergence(self, logits: tf.Tensor, teachers: tf.Tensor, temperature: float) -> tf.Tensor:
        """The mean over the tags."""
        own, theirs = logits / temperature, teachers / temperature
        terms = tf.sigmoid(theirs) * (theirs - own) + tf.nn.softplus(own) - tf.nn.softplus(theirs)
        return temperature**2 * tf.reduce_mean(terms, axis=1)

    def metrics(self, outputs: Outputs) -> Scores:
        """Each mean is over the tags that have a positive; that of ROC AUC, a negative too."""
        precisions, areas = self._areas(outputs, np.ones((1, len(outputs.labels))))
        losses = _losses(outputs.scaled(1 / self.rule.temperature))
        return {
            "loss": float(losses.sum() / max((outputs.labels >= 0).sum(), 1)),
            "mean_average_precision": float(_mean(precisions)[0]),
            "roc_auc": float(_mean(areas)[0]),
        }

    def logits_of(self, answers: np.ndarray) -> np.ndarray:
        return logit(np.clip(answers.astype(float), 1e-30, 1 - 1e-9)) * self.rule.temperature

    def differs(self, decided: Decided, others: Decided) -> np.ndarray:
        return (decided["is_present"] != others["is_present"]).any(1)

    def decided_from(self, marks: np.ndarray) -> dict[str, np.ndarray]:
        return {"is_present": marks > 0.5}

    def resampled(self, outputs: Outputs, weights: np.ndarray) -> np.ndarray:
        return _mean(self._areas(outputs, weights)[0])

    def baselines(self, outputs: Outputs) -> Scores:
        alike = Outputs(outputs.labels, np.zeros_like(outputs.logits))
        return {f"baseline_{self.main}": self.metrics(alike)[self.main]}

    def breakdown(self, outputs: Outputs) -> Scores:
        """At the tags' thresholds. A figure that has no examples is None."""
        labels, said = outputs.labels, self.decide(self._probabilities(outputs))["is_present"]
        said &= labels >= 0
        hits, have, answered = (said & (labels > 0)).sum(0), (labels > 0).sum(0), said.sum(0)
        with np.errstate(invalid="ignore"):
            columns = {
                "precision": hits / answered,
                "recall": hits / have,
                "f1": 2 * hits / (have + answered),
                "average_precision": self._areas(outputs, np.ones((1, len(labels))))[0][0],
                "threshold": np.array(self.thresholds),
            }
        tags = {
            name: {key: None if np.isnan(x[at]) else float(x[at]) for key, x in columns.items()}
            | {"examples": int(have[at])}
            for at, name in enumerate(self.class_names)
        }
        return {
            "macro_f1": float(_mean(columns["f1"][None])[0]),
            "micro_f1": float(2 * hits.sum() / max(have.sum() + answered.sum(), 1)),
            "classes": tags,
        }

    def figures(self, outputs: Outputs) -> Scores:
        rankings = zip(self.class_names, self._rankings(outputs), strict=True)
        return {"curves": {name: ranking.curves() for name, ranking in rankings}}

    def errors(self, outputs: Outputs) -> np.ndarray:
        answers, labels = self._probabilities(outputs), outputs.labels
        is_wrong = (self.decide(answers)["is_present"] != labels) & (labels >= 0)
        return (np.abs(answers - labels) * is_wrong).max(1)

    def suspicion(self, outputs: Outputs) -> tuple[np.ndarray, np.ndarray]:
        """By the least likely cell. An image has many, so one counts from a probability of 2%."""
        scores = (-np.expm1(-_losses(outputs))) ** 5
        return scores.max(1), np.where(scores >= SUSPECT, 1 - outputs.labels, outputs.labels)

    def is_positive(self, labels: np.ndarray, target: recall.Target) -> np.ndarray:
        if len(target.classes) > 1:
            raise UserError(
                f"decision.recall: {target.name} names several tags, and each tag has a threshold "
                "of its own. Give each its own target."
            )
        return labels[:, target.classes[0]] > 0

    def fit_rule(self, outputs: Outputs, options: Decision) -> Rule:
        def loss(temperature: float) -> float:
            return _losses(outputs.scaled(1 / temperature)).sum()

        temperature = best_temperature(loss, self.errors(outputs)) if options.calibrate else 1.0
        targets = {each.name: each for each in recall.targets_of(options.recall, self.class_names)}
        rankings = self._rankings(outputs.scaled(1 / temperature))
        thresholds, warnings, unreached = [], list[str](), dict[str, str]()
        for name, ranking in zip(self.class_names, rankings, strict=True):
            if name in targets:
                thresholds.append(ranking.for_recall(targets[name].recall))
                warnings += recall.too_few(targets[name], ranking.all_hits)
            elif options.precision:
                thresholds.append(ranking.for_precision(options.precision))
                if thresholds[-1] == NEVER:
                    unreached[name] = ranking.why_no_precision(options.precision)
            else:
                thresholds.append(ranking.for_f1() if ranking.all_hits >= FEWEST_POSITIVES else 0.5)
        rule = Rule(temperature, thresholds, warnings=warnings)
        if not unreached:
            return rule
        first, why = next(iter(unreached.items()))
        reason = f"For {first}, {why} Add validation data, or lower the target."
        if len(unreached) + len(targets) == self.width:
            return rule._replace(refusal=f"decision.precision: no tag reaches it. {reason}")
        warning = f"decision.precision: these tags are never answered: {listing(unreached)}."
        return rule._replace(warnings=[*warnings, f"{warning} {reason}"])

    def judge(self, labels: np.ndarray, decided: Decided, options: Decision) -> Scores:
        said, is_accepted, targets = decided["is_present"], decided["is_accepted"], {}
        recalls = {each.name: each for each in recall.targets_of(options.recall, self.class_names)}
        for name, is_answered, marks in zip(self.class_names, said.T, labels.T, strict=True):
            is_known = marks >= 0
            if name in recalls:
                pair = (is_answered[is_known], marks[is_known] > 0)
                targets[f"recall/{name}"] = recall.outcome(recalls[name], *pair)
            elif options.precision:
                value = share(marks[is_answered & is_accepted & is_known])
                targets[f"precision/{name}"] = {"value": value, "target": options.precision}
        accepted = Outputs(labels, self.logits_of(decided["probabilities"])).subset(is_accepted)
        score = self.metrics(accepted)[self.main] if is_accepted.any() else None
        return {self.main: score, "targets": targets}

    def survives(self, before: Outputs, after: Outputs) -> bool:
        """False if any tag's loss rises by half, as that of `left` does in a mirror."""
        return bool((_losses(after).mean(0) <= 1.5 * _losses(before).mean(0) + 0.02).all())

    def answer(self, row: Decided, top_k: int) -> dict[str, Any]:
        return {
            "class_names": [
                self.class_names[at] for at in np.flatnonzero(row["is_present"]).tolist()
            ],
            "probabilities": dict(
                zip(self.class_names, row["probabilities"].tolist(), strict=True)
            ),
        }

    def cells(self, answer: dict[str, Any]) -> dict[str, str | float]:
        each = {f"probability_{name}": x for name, x in answer["probabilities"].items()}
        return {"class_names": ";".join(answer["class_names"])} | each

    def line(self, answer: dict[str, Any]) -> str:
        tags = [f"{name} {answer['probabilities'][name]:.0%}" for name in answer["class_names"]]
        return f"{', '.join(tags) or '(no tag)':40}   "

    def describe_rule(self) -> Iterator[str]:
        pairs = zip(self.class_names, self.thresholds, strict=True)
        each = (f"{name} {'never' if value > 1 else f'{value:.4g}'}" for name, value in pairs)
        yield f"A tag is answered where its probability reaches its threshold: {listing(each, 30)}."

    def describe_baselines(self, scores: Scores) -> Iterator[str]:
        if (baseline := scores.get(f"baseline_{self.main}")) is not None:
            yield f"One answer for all images scores {baseline:.2%}."

    def _probabilities(self, outputs: Outputs) -> np.ndarray:
        return expit(outputs.logits / np.float32(self.rule.temperature))

    def _rankings(self, outputs: Outputs) -> Iterator[Ranking]:
        for answers, marks in zip(self._probabilities(outputs).T, outputs.labels.T, strict=True):
            yield Ranking(answers[marks >= 0], marks[marks >= 0] > 0)

    def _areas(self, outputs: Outputs, weights: np.ndarray) -> np.ndarray:
        """Average precision and ROC AUC [rows of weights, tags]; NaN where they have no meaning.

        scikit-learn's take one tag and one row of weights a call: too slow for a bootstrap.
        """
        areas = np.full((2, len(weights), self.width), np.nan)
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
def _losses(outputs: Outputs) -> np.ndarray:
    signs = np.where(outputs.labels > 0, -1.0, 1.0)
    return np.logaddexp(0, signs * outputs.logits) * (outputs.labels >= 0)


def _mean(rows: np.ndarray) -> np.ndarray:
    """Of each row, without its NaNs; 0 if it has nothing else."""
    return np.nansum(rows, 1) / np.maximum((~np.isnan(rows)).sum(1), 1)


TASK = Multilabel
