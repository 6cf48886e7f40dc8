"""Compares models on the images that both have answered, by their paired losses."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from classifier.data.examples import Examples
from classifier.runs.array_files import DamagedArrays, read_arrays, write_arrays
from classifier.runs.directory import AUTO, RunDirectory
from classifier.runs.spec import RunSpec
from classifier.runs.tensors import Tensors
from classifier.tasks.base import Task
from classifier.tasks.records import Outputs, Scores

_MAX_LOSS = 5.0  # A larger loss is as likely to be a wrong label as a wrong answer.
# The augmented images' mean loss counts half as much as the plain images'. But one of them never
# counts as more than two plain images, or their noise would drown the evidence of thousands.
_AUGMENTED_WEIGHT = 0.5
_MAX_WEIGHT_OF_ONE_VIEW = 2
_HOPELESS_STANDARD_ERRORS = 4
_HOPELESS_MISTAKE_FACTOR = 3
_BOOTSTRAP_DRAWS = 200


class Answers(NamedTuple):
    """Holds a model's logits for some images that it was not trained on."""

    digests: np.ndarray
    labels: np.ndarray
    logits: np.ndarray

    @classmethod
    def of_examples(cls, examples: Examples, logits: np.ndarray) -> "Answers":
        return cls(examples.facts["digest"], examples.labels, np.asarray(logits))

    @property
    def outputs(self) -> Outputs:
        return Outputs(self.labels, self.logits)

    def of(self, digests: np.ndarray) -> "Answers":
        """Returns the answers for these sorted, distinct digests."""
        rows = np.intersect1d(self.digests, digests, return_indices=True)[1]
        return Answers(*(column[rows] for column in self))


class Evidence(NamedTuple):
    """Holds all that a model is judged on."""

    plain: Answers
    augmented: Answers  # for altered views of some of the same images, under the same digests
    # The logits for `plain` [heads, N, width] of the other heads that this model was chosen from.
    passed_over: np.ndarray = np.zeros(0)

    def without_augmented(self) -> "Evidence":
        return self._replace(augmented=self.augmented.of(np.zeros(0, np.uint64)))

    def store(self, run: RunDirectory, name: str) -> None:
        arrays = {"passed_over": self.passed_over}
        for part, answers in (("plain", self.plain), ("augmented", self.augmented)):
            arrays |= {f"{part}_{field}": column for field, column in answers._asdict().items()}
        write_arrays(run, f"{AUTO}/answers/{name}.npz", arrays)

    @classmethod
    def stored(cls, run: RunDirectory, name: str) -> "Evidence | None":
        """Returns a trial's stored evidence, or None if that is missing or damaged."""
        try:
            arrays = read_arrays(run, f"{AUTO}/answers/{name}.npz")
            plain, augmented = (
                Answers(*(arrays[f"{part}_{field}"] for field in Answers._fields))
                for part in ("plain", "augmented")
            )
            return cls(plain, augmented, arrays["passed_over"])
        except (FileNotFoundError, DamagedArrays):
            return None


class TrainedModel(NamedTuple):
    """Holds a trial's result. `head` has the weights of a head that was fitted outside a run."""

    evidence: Evidence
    spec: RunSpec
    head: Tensors | None


class Gain(NamedTuple):
    """Says how much lower one model's mean loss is than another's."""

    mean: float
    standard_error: float

    def exceeds(self, standard_errors: float) -> bool:
        if self == (0, 0):  # Nothing tells the two models apart.
            return standard_errors < 0
        return self.mean > standard_errors * self.standard_error


def scores_of(task: Task, evidence: Evidence) -> Scores:
    """Returns the task's metrics, with the `skill` and the `calibrated_loss` that the policy reads.

    The calibrated loss includes the augmented images.
    """
    scoring, outputs = task.scoring, evidence.plain.outputs
    scores = scoring.metrics(outputs) | {"examples": len(outputs.labels)}
    factor = scoring.best_logit_factor(outputs)
    plain, augmented = (
        float(scoring.example_losses(answers.outputs.scaled(factor)).mean())
        for answers in (evidence.plain, evidence.augmented)
    )
    loss = (plain + _AUGMENTED_WEIGHT * augmented) / (1 + _AUGMENTED_WEIGHT)
    return scores | {"skill": scoring.skill(scores), "calibrated_loss": loss}


def gain_over(task: Task, new: Evidence, old: Evidence, balances_classes: bool = False) -> Gain:
    """Returns the gain of `new`, on plain and augmented images, with each model calibrated.

    Cross-validation alone can prefer a model that relies on the exact framing or lighting of the
    training photos. The augmented images expose that.
    """
    old_factor, new_factor = (task.scoring.best_logit_factor(x.plain.outputs) for x in (old, new))

    def losses(outputs: Outputs, factor: float) -> np.ndarray:
        return np.minimum(task.scoring.example_losses(outputs.scaled(factor)), _MAX_LOSS)

    def paired_gain(before: Answers, after: Answers) -> tuple[Gain, int]:
        shared = np.intersect1d(before.digests, after.digests)
        if len(shared) < 2:
            return Gain(0, 0), 0
        before, after = before.of(shared), after.of(shared)
        differences = losses(before.outputs, old_factor) - losses(after.outputs, new_factor)
        if balances_classes:
            labels = before.labels
            differences *= len(labels) / len(set(labels)) / np.bincount(labels)[labels]
        error = differences.std(ddof=1) / len(shared) ** 0.5
        return Gain(float(differences.mean()), float(error)), len(shared)

    plain, plain_count = paired_gain(old.plain, new.plain)
    augmented, view_count = paired_gain(old.augmented, new.augmented)
    weight = min(_AUGMENTED_WEIGHT, _MAX_WEIGHT_OF_ONE_VIEW * view_count / max(plain_count, 1))
    return Gain(
        plain.mean + weight * augmented.mean,
        math.hypot(plain.standard_error, weight * augmented.standard_error),
    )


def metric_gain(task: Task, new: Evidence, old: Evidence, metric: str) -> Gain:
    """Returns by how much `new` is better on a metric, with the standard error of one score."""
    shared = np.intersect1d(new.plain.digests, old.plain.digests)
    if not len(shared):
        return Gain(0, 0)
    scores = [task.scoring.metrics(each.plain.of(shared).outputs) for each in (new, old)]
    sign = -1 if metric in task.scoring.minimised else 1
    error = task.scoring.standard_error(scores[1] | {"examples": len(shared)}, metric)
    return Gain(sign * (scores[0][metric] - scores[1][metric]), error)


def are_class_weights_better(task: Task, weighted: Evidence, unweighted: Evidence) -> bool:
    """Tells whether weights clearly raise the balanced accuracy, and hardly lower the accuracy."""
    balanced, accuracy = (
        metric_gain(task, weighted, unweighted, metric)
        for metric in ("balanced_accuracy", "accuracy")
    )
    return balanced.exceeds(1) and accuracy.exceeds(-0.25)


def is_hopeless(task: Task, half_way: Scores, best: Scores, examples: int) -> bool:
    """Tells whether a run's half-way scores, on that many images, are too far behind to catch up.

    The learning rate is still high then, and the rest of a run can halve its mistakes.
    """
    scoring = task.scoring
    error = scoring.standard_error(best | {"examples": examples}, task.main)
    is_clear = abs(best[task.main] - half_way[task.main]) > _HOPELESS_STANDARD_ERRORS * error
    mistakes, best_mistakes = (1 - scoring.skill(scores) for scores in (half_way, best))
    return bool(is_clear and mistakes > _HOPELESS_MISTAKE_FACTOR * best_mistakes)


def optimism(task: Task, winner: Evidence, others: Sequence[Evidence]) -> tuple[int, float]:
    """Returns how many models were scored on the winner's images, and the bias of choosing one.

    The choice is repeated on bootstrap samples. The bias is how much better the chosen model's main
    metric looks on its sample than on all the images, beyond what any model's does by chance.
    """
    digests = np.unique(winner.plain.digests)
    labels = winner.plain.of(digests).labels
    logits = [
        each.plain._replace(logits=values).of(digests).logits
        for each in (winner, *others)
        if np.isin(digests, each.plain.digests).all()
        for values in (each.plain.logits, *each.passed_over)
    ]
    count = len(digests)
    draws = np.random.RandomState(0).multinomial(count, [1 / count] * count, _BOOTSTRAP_DRAWS)
    weights = np.vstack([np.ones(count), draws]).astype(np.float32)
    scoring = task.scoring
    scores = np.array([scoring.resampled_main_metric(Outputs(labels, x), weights) for x in logits])
    if task.main in scoring.minimised:
        scores = -scores
    luck = scores[:, 1:] - scores[:, :1]
    luck -= luck.mean(0)
    chosen = scores[:, 1:].argmax(0)
    bias = max(float(luck[chosen, np.arange(_BOOTSTRAP_DRAWS)].mean()), 0.0)
    # A bootstrap sample has the real sample's luck on top of its own. Between equally good models,
    # that makes the bias look smaller by this factor.
    return len(logits), 2**0.5 * bias
