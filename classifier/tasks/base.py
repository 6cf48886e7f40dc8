"""`Task`: all that depends on what is predicted."""

from __future__ import annotations

import abc
import dataclasses
import importlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from classifier.config.tasks import TASKS, Decision
from classifier.errors import UserError
from classifier.runtime.startup import tf
from classifier.tasks import arrays
from classifier.tasks.linear import Problem
from classifier.tasks.recall import Target, Threshold, targets_of
from classifier.tasks.thresholds import fewest_for

Scores = dict[str, Any]  # by metric, as a line of `metrics.jsonl` has them
Decided = Mapping[str, Any]  # the export's outputs: tensors or arrays, of a batch or of one image
SUSPECT = 0.9  # from this `suspicion` on, a label is likely to be wrong
FEW_EXAMPLES = 100  # below this, the interval of a usual score is over ten points wide


class Outputs(NamedTuple):
    """Holds a split's labels and the network's logits, with a row for each example."""

    labels: np.ndarray
    logits: np.ndarray

    def subset(self, chosen: Any) -> Outputs:
        return Outputs(self.labels[chosen], self.logits[chosen])

    def scaled(self, factor: float) -> Outputs:
        return Outputs(self.labels, self.logits * factor)


class Rule(NamedTuple):
    """Holds what is fitted to the validation outputs, to turn logits into answers."""

    temperature: float = 1.0
    thresholds: Sequence[float] | None = None  # from which each tag is answered
    least_confidence: float | None = None  # of an answer that is not `unsure`
    recall_thresholds: Sequence[Threshold] = ()  # for classes
    warnings: Sequence[str] = ()  # about what could be fitted only in part
    refusal: str | None = None  # why a target cannot be met, so that nothing is to be exported

    def to_dict(self) -> dict[str, Any]:
        values = self._asdict() | {"warnings": list(self.warnings)}
        return values | {"recall_thresholds": [x._asdict() for x in self.recall_thresholds]}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any], task: str) -> Rule:
        rule = cls(**{field: values[field] for field in cls._fields if field in values})
        if task == "multiclass" and rule.thresholds:  # as format 1 first stored them
            each = enumerate(rule.thresholds)
            listed = [Threshold([index], value, 1.0) for index, value in each if value <= 1]
            return rule._replace(thresholds=None, recall_thresholds=listed)
        stored = values.get("recall_thresholds", ())
        return rule._replace(recall_thresholds=[Threshold(**each) for each in stored])


@dataclasses.dataclass(frozen=True)
class Task(abc.ABC):
    """A task turns labels into targets, and logits into a loss, scores and answers."""

    name: str
    class_names: Sequence[str]
    statistics: Mapping[str, Sequence[float]] | None = None  # see `statistics_of`
    label_smoothing: float = 0.0
    class_weights: Sequence[float] | None = None
    rule: Rule = Rule()  # noqa: RUF009 (it is immutable)

    step_metrics: ClassVar[
        tuple[str, ...]
    ] = ()  # the means that training logs and checkpoints hold
    minimised: ClassVar[tuple[str, ...]] = ("loss",)  # of any other metric, more is better
    answer_name: ClassVar[str] = "probabilities"  # the export's output that `activate` gives
    needs_rule: ClassVar[bool] = False  # even without a `decision` section
    has_top_k: ClassVar[bool] = False
    survives_reframing: ClassVar[bool] = False  # whether crops and small turns keep a label

    @property
    def main(self) -> str:
        return TASKS[self.name].metrics[0]

    @property
    def width(self) -> int:
        """The number of logits."""
        return len(self.class_names)

    # Of the training labels.

    def statistics_of(self, labels: np.ndarray) -> dict[str, list[float]] | None:
        """What has to be kept of them, as part of the model."""
        return None

    def balanced_weights(self, labels: np.ndarray) -> Sequence[float]:
        raise UserError(f"model.loss.class_weights: task: {self.name} has none. Remove the key.")

    def suggested_keys(self, labels: np.ndarray) -> dict[str, Any]:
        """For `auto`, where the defaults don't suit them."""
        return {}

    def head_problem(self, labels: np.ndarray) -> Problem:
        """How a last layer is fitted to features."""
        raise UserError(f"model.finetune.fit_head: task: {self.name} has none. Remove the key.")

    # In a graph. `activate`, `decide` and `is_sure` take NumPy's arrays too.

    @abc.abstractmethod
    def targets(self, labels: tf.Tensor) -> tf.Tensor:
        """float32, a row an example. Mixing blends rows, and a row of zeros has no loss."""

    @abc.abstractmethod
    def loss(self, logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """The training loss of each example."""

    def measure(self, logits: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
        """Each example's value of each of the `step_metrics`."""
        return []

    @abc.abstractmethod
    def activate(self, logits: tf.Tensor) -> tf.Tensor: ...

    def decide(self, answers: tf.Tensor) -> dict[str, tf.Tensor]:
        """The export's outputs that are numbers."""
        return {self.answer_name: answers}

    def is_sure(self, decided: Decided) -> tf.Tensor:
        return arrays.all_true(decided[self.answer_name])

    def labels_of(self, decided: Decided) -> tf.Tensor:
        """The labels that those answers would get right."""
        return decided[self.answer_name]

    def evidence(self, logits: tf.Tensor) -> tf.Tensor:
        """For each image, the number that its heatmap explains."""
        return tf.reduce_max(logits, axis=1)

    def divergence(self, logits: tf.Tensor, teachers: tf.Tensor, temperature: float) -> tf.Tensor:
        """Each example's distillation loss: T^2 x KL(teacher || student), both at temperature T."""
        raise UserError(f"model.distill: has no meaning for task: {self.name}. Remove it.")

    def pseudo_labels(self, logits: tf.Tensor, temperature: float | None) -> Sequence[tf.Tensor]:
        """A teacher's labels, its targets, and its confidence in each."""
        raise UserError(f"unlabelled_dataset: has no meaning for task: {self.name}. Remove it.")

    # In NumPy.

    @abc.abstractmethod
    def metrics(self, outputs: Outputs) -> Scores:
        """Scores the answers under `rule`: the plain `loss`, and each metric in `TASKS`."""

    def logits_of(self, answers: np.ndarray) -> np.ndarray:
        """The inverse of `activate`, for scoring an export."""
        return answers

    def distance(self, answers: np.ndarray, others: np.ndarray) -> float:
        """The largest between two models' answers, where 1 is a lot."""
        return float(np.abs(np.subtract(answers, others)).max())

    def differs(self, decided: Decided, others: Decided) -> np.ndarray:
        """Returns, for each image, whether two models' answers differ."""
        return np.zeros(len(decided[self.answer_name]), bool)

    def decided_from(self, marks: np.ndarray) -> dict[str, np.ndarray]:
        """Reads LiteRT's `answer`, which has 1 for what is answered, as `decide` would give it."""
        return {}

    def resampled(self, outputs: Outputs, weights: np.ndarray) -> np.ndarray | None:
        """The main metric under each row of example weights, if its interval is a bootstrap's."""
        return None

    def baselines(self, outputs: Outputs) -> Scores:
        """What is logged beside the metrics, to judge them by."""
        return {}

    def breakdown(self, outputs: Outputs) -> Scores:
        """What `evaluate` adds to the scores."""
        return {}

    def figures(self, outputs: Outputs) -> Scores:
        """What the report draws, beside the breakdown."""
        return {}

    def errors(self, outputs: Outputs) -> np.ndarray:
        """How badly each example is answered: 0 if rightly."""
        return np.zeros(len(outputs.labels))

    def suspicion(self, outputs: Outputs) -> tuple[np.ndarray, np.ndarray]:
        """Given held-out logits: a score up to 1 for each label, and the one to suggest for it."""
        return np.zeros(len(outputs.labels)), outputs.labels

    def check_targets(self, options: Decision, validation_labels: np.ndarray) -> None:
        """Refuses, before any training, targets that no model could meet on this data."""
        for target in targets_of(options.recall, self.class_names):
            if not self.is_positive(validation_labels, target).any():
                raise UserError(
                    f"decision.recall: the validation data has no image of {target.name}, so no "
                    "threshold can be fitted. Add some, or remove the target."
                )
        if not options.precision:
            return
        if (count := len(validation_labels)) < (fewest := fewest_for(options.precision)):
            raise UserError(
                f"decision.precision: {count:,} validation examples cannot assure "
                f"{options.precision:g}. That takes at least {fewest:,}. Add validation data, or "
                "lower the target."
            )

    def is_positive(self, labels: np.ndarray, target: Target) -> np.ndarray:
        """Returns whether each label is one that the recall target has to catch."""
        return np.isin(labels, target.classes)

    def fit_rule(self, outputs: Outputs, options: Decision) -> Rule:
        """To the validation outputs."""
        return Rule()

    def judge(self, labels: np.ndarray, decided: Decided, options: Decision) -> Scores:
        """Scores the answers where `decided["is_accepted"]`, and gives each target's value."""
        return {}

    def calibrated_loss(self, outputs: Outputs) -> float:
        """The loss, less what is due to too much or too little confidence throughout."""
        return float(self.metrics(outputs)["loss"])

    def survives(self, before: Outputs, after: Outputs) -> bool:
        """Whether a model's outputs give evidence that a change of the images keeps each label."""
        return False

    def skill(self, scores: Scores) -> float:
        """1 for a perfect model."""
        return float(scores[self.main])

    def bounds(self, metric: str) -> tuple[float, float]:
        return 0, 1

    def interval(self, scores: Scores) -> Sequence[float] | None:
        """The 95% interval of the main metric."""
        return scores.get(f"{self.main}_interval")

    def standard_error(self, scores: Scores, metric: str) -> float:
        low, high = (self.interval(scores) if metric == self.main else None) or (0, 0)
        return (high - low) / 3.92

    # In words.

    @abc.abstractmethod
    def answer(self, row: Decided, top_k: int) -> dict[str, Any]:
        """What `predict` says of one image."""

    def cells(self, answer: dict[str, Any]) -> dict[str, str | float]:
        """An answer as the cells of a CSV file."""
        return answer

    def line(self, answer: dict[str, Any]) -> str:
        """An answer for people, before the image's path."""
        return "".join(f"{value:<12.6g} " for value in self.cells(answer).values())

    def show(self, value: float) -> str:
        """A metric's value."""
        return f"{value:.2%}"

    def describe_sample(self, scores: Scores) -> str:
        text = f"{scores['examples']:,} examples{', partial' * ('partial' in scores)}"
        if not (ends := self.interval(scores)):
            return text
        return "{}; 95% interval {} to {}".format(text, *map(self.show_roughly, ends))

    def show_roughly(self, value: float) -> str:
        return f"{value:.1%}"

    def describe_rule(self) -> Iterable[str]:
        """States the thresholds in `rule`, for the model card."""
        return ()

    def describe_baselines(self, scores: Scores) -> Iterable[str]:
        return ()

    def doubts(self, split: str, scores: Scores) -> Iterable[str]:
        """The reasons not to rely on these scores."""
        baseline, ends = scores.get(f"baseline_{self.main}"), self.interval(scores)
        is_less = self.main in self.minimised
        if (
            baseline is not None
            and ends
            and (ends[1] >= baseline if is_less else ends[0] <= baseline)
        ):
            yield (
                f"the {split} {self.main} of {self.show(scores[self.main])} is not clearly better "
                f"than that of one answer for all images ({self.show(baseline)}). Check the "
                "labels; then try more data, more epochs or pretrained weights."
            )
        if (count := scores["examples"]) < FEW_EXAMPLES:
            yield f"{count} {split} examples are too few to rely on. Score {FEW_EXAMPLES} or more."


def make_task(name: str, class_names: Sequence[str], **options: Any) -> Task:
    return importlib.import_module(f"classifier.tasks.{name}").TASK(name, class_names, **options)
