"""The one state of a run: variables on the devices, and progress on the host. Saved together."""

import dataclasses
from typing import Any

import tensorflow as tf
import tf_keras

from classifier.config.experiment import ExperimentConfig
from classifier.methods.base import Context
from classifier.methods.factory import make_methods
from classifier.models.factory import batch_norms, build_network, named_weights, statistics_of
from classifier.models.parts import depths_below_head, head_names
from classifier.optim.hooks import Shadow, make_hooks
from classifier.optim.loss_scale import LossScale
from classifier.optim.optimizers import Optimizer
from classifier.optim.schedules import make_schedule
from classifier.runs.tensors import Tensors
from classifier.training.plan import Plan

METRICS = ("loss", "accuracy", "top_5")  # the means over examples, which training has too


def logged_metrics(config: ExperimentConfig) -> list[str]:
    wanted = ("loss", "accuracy", *config.train.metrics, config.evaluation.metric)
    return list(dict.fromkeys(wanted))


@dataclasses.dataclass
class Progress:
    step: int
    is_settled: bool = True  # false while this step's evaluation or end of epoch is still due
    ended_early: bool = False
    train: dict[str, float] | None = None  # the means of the last epoch
    validation: dict[str, Any] | None = None
    best: dict[str, Any] | None = None
    score_to_beat: float | None = None  # early stopping's, which moves only by over `min_delta`
    stale_evaluations: int = 0
    lines: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    tensorboard_files: int = 0
    epoch_seconds: list[float] = dataclasses.field(default_factory=list)
    training_seconds: float = 0.0
    evaluation_seconds: float = 0.0

    def is_finished(self, total_steps: int) -> bool:
        return self.is_settled and (self.ended_early or self.step >= total_steps)

    def note_evaluation(self, result: dict[str, Any], monitor: str, min_delta: float) -> None:
        sign = -1 if monitor.endswith("loss") else 1
        score = sign * result[monitor]
        if self.best is None or score >= sign * self.best[monitor]:  # the later wins a tie
            self.best = result
        if self.score_to_beat is None or score > self.score_to_beat + min_delta:
            self.score_to_beat, self.stale_evaluations = score, 0
        else:
            self.stale_evaluations += 1


class Variables:
    """Made in the strategy's scope. Every replica holds the same values between steps."""

    def __init__(self, network: tf_keras.Model, plan: Plan, precision: str) -> None:
        model, finetune = plan.config.model, plan.config.model.finetune
        self.weights = named_weights(network)
        self.head = head_names(network) if self.weights else []
        if finetune.freeze_backbone or finetune.freeze_batch_norm:
            for layer in batch_norms(network):
                layer.trainable = False
        trained = {id(weight) for weight in network.trainable_weights}
        self.trainable = {
            name: weight
            for name, weight in self.weights.items()
            if id(weight) in trained and (name in self.head or not finetune.freeze_backbone)
        }
        self.statistics = statistics_of(network)
        self.step = _variable(tf.constant(plan.record.first_step, tf.int64))
        # Each metric's sum over steps, then the count: since the last log line, and this epoch.
        self.sums = {span: _variable(tf.zeros(len(METRICS) + 1)) for span in ("line", "epoch")}
        self.diverged_at = _variable(tf.constant(0, tf.int64))  # a state with this set is not saved
        self.schedule = make_schedule(model.learning_rate, plan.timeline, plan.record.rate_batch)
        depths = depths_below_head(network)
        self.optimizer = Optimizer(
            model.optimizer,
            lambda: self.schedule(self.step),
            self.trainable,
            scales={name: finetune.layer_decay**depth for name, depth in depths.items()},
            head=self.head,
            late=set(self.trainable) - set(self.head) if finetune.freeze_epochs else (),
        )
        hooks = make_hooks(model.optimizer, self.weights, self.trainable)
        shape, classes = plan.preprocessing.shape, len(plan.record.class_names)
        context = Context(
            network=network,
            weights=self.weights,
            trainable=self.trainable,
            copies={hook.prefix: hook.copies for hook in hooks if isinstance(hook, Shadow)},
            preprocessing=plan.preprocessing,
            timeline=plan.timeline,
            replicas=plan.replicas,
            part_size=plan.part_size,
            another_network=lambda: build_network(model, shape, classes, precision=precision),
        )
        self.methods = make_methods(plan.config.train, context)
        self.hooks = [*self.methods, *hooks]
        stated = plan.config.runtime.loss_scale
        fixed = stated if isinstance(stated, float) else None
        self.loss_scale = LossScale(fixed) if precision == "float16" else None
        self.traced_graph: tf.Graph | None = None  # the one that holds the model's forward pass

    def named(self) -> dict[str, tf.Variable]:
        """By checkpoint name. These names are part of the stored format."""
        named = {f"model/{name}": weight for name, weight in self.weights.items()}
        named |= self.optimizer.variables() | {"step": self.step}
        named |= {f"sums/{span}": sums for span, sums in self.sums.items()}
        for hook in self.hooks:
            named |= hook.variables()
        return named | (self.loss_scale.variables() if self.loss_scale else {})

    def tensors(self, *prefixes: str) -> Tensors:
        named = self.named()
        return {name: v.numpy() for name, v in named.items() if name.startswith(prefixes or "")}

    def assign(self, tensors: Tensors) -> None:
        """Those without a value stay as they are: a run may turn to float16 on a resume."""
        for name, variable in self.named().items():
            if name in tensors:
                variable.assign(tensors[name])

    def figures(self) -> dict[str, float]:
        return {key: value for method in self.methods for key, value in method.figures().items()}

    @property
    def milestones(self) -> list[int]:
        return [step for method in self.methods for step in method.milestones]

    def means(self, span: str) -> dict[str, float]:
        *sums, steps = self.sums[span].numpy().tolist()
        return {name: total / max(steps, 1) for name, total in zip(METRICS, sums, strict=True)}


def _variable(value: tf.Tensor) -> tf.Variable:
    return tf.Variable(value, trainable=False)
