"""The half of a run's state that is on the devices. `HostState` is saved with it."""

import tensorflow as tf

from classifier.errors import RunError
from classifier.methods.base import Context
from classifier.methods.factory import make_methods
from classifier.models.network import Network
from classifier.optim.hooks import Shadow, make_hooks
from classifier.optim.loss_scale import LossScale
from classifier.optim.optimizers import Optimizer
from classifier.optim.schedules import make_schedule
from classifier.planning.plan import Plan, network_of
from classifier.runs.tensors import WEIGHTS, Tensors, inference_weights
from classifier.training.teaching import teacher_of


class Diverged(RunError):
    """The loss or a weight is no longer finite."""

    def __init__(self, what: str, step: int) -> None:
        super().__init__(
            f"{what} not finite at step {step}, and nothing was saved after that. Likely causes: a "
            "model.learning_rate.initial_lr that is too high or has no warm-up, or float16. "
            "model.optimizer.global_clipnorm may help too."
        )


class TrainState:
    """Holds every variable that training changes, with the same values on each replica."""

    def __init__(self, network: Network, plan: Plan, precision: str) -> None:
        model, finetune = plan.config.model, plan.config.model.finetune
        self.weights, self.metrics = network.weights, ("loss", *plan.task.objective.step_metrics)
        deepest = finetune.train_blocks or len(network.blocks)
        names = [name for name, depth in network.depths.items() if depth <= deepest]
        thawed = {
            id(self.weights[n]) for n in (network.head if finetune.freeze_backbone else names)
        }
        for layer in network.batch_norms:
            is_below = thawed.isdisjoint(map(id, layer.weights))
            if finetune.freeze_backbone or finetune.freeze_batch_norm or is_below:
                layer.trainable = False
        trained = {id(weight) for weight in network.model.trainable_weights}
        self.trainable = {
            name: weight
            for name, weight in self.weights.items()
            if id(weight) in trained and id(weight) in thawed
        }
        self.statistics = network.statistics
        self.step = _variable(tf.constant(plan.spec.first_step, tf.int64))
        # Each metric's sum over steps, then the count: since the last log line, and this epoch.
        self.sums = {span: _variable(tf.zeros(len(self.metrics) + 1)) for span in ("line", "epoch")}
        self.diverged_at = _variable(tf.constant(0, tf.int64))  # a state with this set is not saved
        self.schedule = make_schedule(model.learning_rate, plan.timeline, plan.spec.rate_batch)
        self.optimizer = Optimizer(
            model.optimizer,
            lambda: self.schedule(self.step),
            self.trainable,
            scales={name: finetune.layer_decay**depth for name, depth in network.depths.items()},
            head=network.head,
            no_decay=network.no_decay,
            late=set(self.trainable) - set(network.head) if finetune.freeze_epochs else (),
        )
        hooks = make_hooks(model.optimizer, self.weights, self.trainable)
        context = Context(
            network=network,
            task=plan.task,
            trainable=self.trainable,
            copies={hook.prefix: hook.copies for hook in hooks if isinstance(hook, Shadow)},
            preprocessing=plan.preprocessing,
            timeline=plan.timeline,
            replicas=plan.replicas,
            microbatch_size=plan.microbatch_size,
            another_network=lambda: network_of(plan.spec, precision),
            teacher=teacher_of(plan.spec, precision) if plan.spec.teacher else None,
        )
        self.methods = make_methods(plan.config.train, model.distill, context)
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

    def inference_weights(self) -> Tensors:
        return inference_weights(self.tensors(*WEIGHTS))

    def assign(self, tensors: Tensors) -> None:
        """Those without a value stay as they are: a run may turn to float16 on a resume."""
        for name, variable in self.named().items():
            if name in tensors:
                variable.assign(tensors[name])

    def check_step(self, expected: int) -> None:
        """Waits for the device. Raises unless it has made as many steps as the host has counted."""
        if (found := int(self.step.numpy())) != expected:
            raise RunError(
                f"the device is at step {found:,}, but {expected:,} were counted, so nothing more "
                "is saved. Does a callback train the model, or change steps_per_execution? If not, "
                "this is a fault in classifier: set train.steps_per_loop to 1, and report it."
            )
        if step := int(self.diverged_at.numpy()):
            raise Diverged("the loss was", step)

    def figures(self) -> dict[str, float]:
        return {key: value for method in self.methods for key, value in method.figures().items()}

    @property
    def milestones(self) -> list[int]:
        return [step for method in self.methods for step in method.milestones]

    def means(self, span: str) -> dict[str, float]:
        *sums, steps = self.sums[span].numpy().tolist()
        return {name: total / max(steps, 1) for name, total in zip(self.metrics, sums, strict=True)}


def _variable(value: tf.Tensor) -> tf.Variable:
    return tf.Variable(value, trainable=False)
