"""Holds the part of a run's state that is on the devices. `HostState` holds the rest."""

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
from classifier.training.teaching import build_teacher


class Diverged(RunError):
    """Reports that the loss or a weight is no longer finite."""

    def __init__(self, quantity: str, step: int) -> None:
        super().__init__(
            f"{quantity} was not finite at step {step}, and nothing was saved after that. Lower "
            "model.learning_rate.initial_lr, add a warm-up, or avoid float16. Clipping the "
            "gradient with model.optimizer.global_clipnorm may help too."
        )


class TrainState:
    """Holds every variable that training changes, with the same values on each replica."""

    def __init__(self, network: Network, plan: Plan, precision: str) -> None:
        model = plan.config.model
        finetune = model.finetune
        self.weights = network.weights
        self.metrics = ("loss", *plan.task.objective.step_metrics)
        self.trainable = _freeze_for_finetuning(network, plan)
        self.statistics = network.statistics
        self.step = _variable(tf.constant(plan.spec.first_step, tf.int64))
        # Each vector holds every metric's sum over steps, followed by the number of steps. "line"
        # covers the steps since the last log line, and "epoch" those of the current epoch.
        self.sums = {span: _variable(tf.zeros(len(self.metrics) + 1)) for span in ("line", "epoch")}
        # This is the first step whose loss was not finite, or 0. A diverged state is never saved.
        self.diverged_at = _variable(tf.constant(0, tf.int64))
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
        optimizer_hooks = make_hooks(model.optimizer, self.weights, self.trainable)
        context = Context(
            network=network,
            task=plan.task,
            trainable=self.trainable,
            copies={
                hook.prefix: hook.copies for hook in optimizer_hooks if isinstance(hook, Shadow)
            },
            preprocessing=plan.preprocessing,
            timeline=plan.timeline,
            replicas=plan.replicas,
            microbatch_size=plan.microbatch_size,
            another_network=lambda: network_of(plan.spec, precision),
            teacher=build_teacher(plan.spec, precision) if plan.spec.teacher else None,
        )
        self.methods = make_methods(plan.config.train, model.distill, context)
        self.hooks = [*self.methods, *optimizer_hooks]
        configured_scale = plan.config.runtime.loss_scale
        fixed_scale = configured_scale if isinstance(configured_scale, float) else None
        self.loss_scale = LossScale(fixed_scale) if precision == "float16" else None
        self.traced_graph: tf.Graph | None = None  # the graph that holds the model's forward pass

    def named_variables(self) -> dict[str, tf.Variable]:
        """Returns all saved variables by checkpoint name. The names are part of the format."""
        variables = {f"model/{name}": weight for name, weight in self.weights.items()}
        variables |= self.optimizer.variables() | {"step": self.step}
        variables |= {f"sums/{span}": sums for span, sums in self.sums.items()}
        for hook in self.hooks:
            variables |= hook.variables()
        if self.loss_scale:
            variables |= self.loss_scale.variables()
        return variables

    def tensors(self, *prefixes: str) -> Tensors:
        """Returns the values of the variables whose names have one of `prefixes`, or of all."""
        return {
            name: variable.numpy()
            for name, variable in self.named_variables().items()
            if not prefixes or name.startswith(prefixes)
        }

    def inference_weights(self) -> Tensors:
        """Returns the weights to evaluate and export: the moving averages, where there are any."""
        return inference_weights(self.tensors(*WEIGHTS))

    def assign(self, tensors: Tensors) -> None:
        """Sets the variables that `tensors` names, and leaves the other variables unchanged.

        For example, a run that resumes in float16 may have no saved loss scale.
        """
        for name, variable in self.named_variables().items():
            if name in tensors:
                variable.assign(tensors[name])

    def check_step(self, host_step: int) -> None:
        """Waits for the device, and raises if it is not at `host_step` or the loss has diverged."""
        device_step = int(self.step.numpy())
        if device_step != host_step:
            raise RunError(
                f"the device is at step {device_step:,}, but {host_step:,} were counted by the "
                "training loop, so nothing more is saved. Check that no callback trains the model "
                "or changes steps_per_execution. If none does, this is a bug in classifier: set "
                "train.steps_per_loop to 1, and report the bug."
            )
        if diverged_step := int(self.diverged_at.numpy()):
            raise Diverged("the loss", diverged_step)

    def figures(self) -> dict[str, float]:
        """Returns the values that the training methods add to the log, such as sparsity."""
        return {key: value for method in self.methods for key, value in method.figures().items()}

    @property
    def milestones(self) -> list[int]:
        """Lists the steps at which a training method needs an evaluation and a kept checkpoint."""
        return [step for method in self.methods for step in method.milestones]

    def means(self, span: str) -> dict[str, float]:
        """Returns each training metric's mean over a span, which is "line" or "epoch"."""
        *sums, steps = self.sums[span].numpy().tolist()
        return {name: total / max(steps, 1) for name, total in zip(self.metrics, sums, strict=True)}


def _freeze_for_finetuning(network: Network, plan: Plan) -> dict[str, tf.Variable]:
    """Freezes the batch norm layers that `model.finetune` fixes. Returns the weights to train."""
    finetune = plan.config.model.finetune
    weights = network.weights
    max_depth = finetune.train_blocks or len(network.blocks)
    near_head = [name for name, depth in network.depths.items() if depth <= max_depth]
    unfrozen_names = network.head if finetune.freeze_backbone else near_head
    unfrozen_ids = {id(weights[name]) for name in unfrozen_names}
    for layer in network.batch_norms:
        is_in_frozen_block = unfrozen_ids.isdisjoint(map(id, layer.weights))
        if finetune.freeze_backbone or finetune.freeze_batch_norm or is_in_frozen_block:
            layer.trainable = False
    trainable_ids = unfrozen_ids & {id(weight) for weight in network.model.trainable_weights}
    return {name: weight for name, weight in weights.items() if id(weight) in trainable_ids}


def _variable(value: tf.Tensor) -> tf.Variable:
    return tf.Variable(value, trainable=False)
