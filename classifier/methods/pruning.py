"""Implements magnitude pruning. The host chooses the masks, and every train step applies them."""

import bisect
import logging
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from classifier.config import methods as config
from classifier.config.timeline import Timeline
from classifier.errors import UserError, listing
from classifier.methods.base import Context, Method
from classifier.optim.hooks import Weights

log = logging.getLogger(__name__)
_STEP_AFTER_ANY_SCHEDULE = 2**62


def sparsity_at(rate: config.Rate, timeline: Timeline, step: int) -> float:
    """Returns the fraction of weights that the pruning schedule `rate` has removed by `step`."""
    if isinstance(rate, config.SteppedRate):
        boundaries = [timeline.first_step_at(epoch) for epoch in rate.boundaries]
        return rate.rates[bisect.bisect_right(boundaries, step)]
    if isinstance(rate, config.CubicRate):
        start = timeline.steps(rate.start_epoch)
        end = timeline.steps(rate.end_epoch)
        remaining = max(float((end - step) / (end - start)), 0.0)
        return 0.0 if step < start else rate.final + (rate.initial - rate.final) * remaining**3
    return rate


class _KernelGroup(NamedTuple):
    """Holds the kernels whose weights are ranked together by magnitude, and their schedule."""

    names: list[str]
    rate: config.Rate


class Pruning(Method):
    """Sets the kernel weights with the smallest magnitudes to zero, and keeps them at zero."""

    def __init__(self, options: config.Pruning, context: Context) -> None:
        self.timeline = context.timeline
        self.copies = context.copies
        self.period = options.every_steps or int(self.timeline.steps(options.every_epochs))
        kernel_names = context.network.kernels
        all_layers: dict[str, list[str]] = {}
        for name in kernel_names:
            all_layers.setdefault(name.rpartition("/")[0], []).append(name)
        rates = options.by_layer or dict.fromkeys(all_layers, options.rate)
        if unknown := [layer for layer in rates if layer not in all_layers]:
            raise UserError(
                f"train.pruning.rate: this model has no layer named {unknown[0]} that has a "
                f"kernel. Its layers are {listing(all_layers, 200)}."
            )
        self.kernels_by_layer = {
            layer: names for layer, names in all_layers.items() if layer in rates
        }
        if options.scope == "global":
            self.groups = [_KernelGroup(kernel_names, options.rate)]
        else:
            self.groups = [
                _KernelGroup([name], rates[layer])
                for layer, names in self.kernels_by_layer.items()
                for name in names
            ]
        self._warn_if_schedule_outlasts_run()
        weights = context.network.weights
        self.kernels = {name: weights[name] for group in self.groups for name in group.names}
        # A mask is True where its weight is kept.
        self.masks = {
            name: tf.Variable(tf.ones(kernel.shape, tf.bool), trainable=False)
            for name, kernel in self.kernels.items()
        }

    def variables(self) -> Weights:
        return {f"masks/{name}": mask for name, mask in self.masks.items()}

    def after_update(self, updates: tf.Tensor) -> None:
        for name, kernel in self.kernels.items():
            kernel.assign(tf.where(self.masks[name], kernel, 0.0))

    def begin(self, step: int) -> None:
        self._prune_to_schedule(step)

    def after_step(self, step: int) -> None:
        if step % (self.period or 1) == 0 or step == self.timeline.total_steps:
            self._prune_to_schedule(step)

    def may_be_best(self, step: int) -> bool:
        """Tells whether the model is already as sparse as it will be at the end of the run."""
        return all(
            np.count_nonzero(~_flatten(self.masks, group.names))
            >= self._target_zero_count(group, self.timeline.total_steps)
            for group in self.groups
        )

    def figures(self) -> dict[str, float]:
        """Returns the fraction of zeros in all the pruned kernels together, and in each layer."""
        names_by_key = {"sparsity": list(self.kernels)}
        for layer, names in self.kernels_by_layer.items():
            names_by_key[f"sparsity/{layer}"] = names
        return {
            key: float(np.mean(_flatten(self.kernels, names) == 0))
            for key, names in names_by_key.items()
        }

    def _warn_if_schedule_outlasts_run(self) -> None:
        for group in self.groups:
            reached = sparsity_at(group.rate, self.timeline, self.timeline.total_steps)
            if reached < sparsity_at(group.rate, self.timeline, _STEP_AFTER_ANY_SCHEDULE):
                log.warning(
                    f"the run ends before its pruning schedule does, at a rate of {reached:.3g}. "
                    "Train for more epochs, or shorten the schedule in train.pruning.rate."
                )
                return

    def _target_zero_count(self, group: _KernelGroup, step: int) -> int:
        """Returns how many of the group's weights should be pruned by `step`."""
        size = sum(self.kernels[name].shape.num_elements() for name in group.names)
        return round(sparsity_at(group.rate, self.timeline, step) * size)

    def _prune_to_schedule(self, step: int) -> None:
        for group in self.groups:
            self._prune(group.names, self._target_zero_count(group, step))

    def _prune(self, names: list[str], zero_count: int) -> None:
        """Masks the smallest weights of the named kernels until `zero_count` are masked.

        The same weights are zeroed in the optimizer's moving average and lookahead copies.
        """
        is_kept = _flatten(self.masks, names)
        if zero_count <= np.count_nonzero(~is_kept):
            return
        # Weights that are already pruned rank first, so none of them ever comes back.
        magnitudes = np.where(is_kept, np.abs(_flatten(self.kernels, names)), -1)
        is_kept[np.argsort(magnitudes, kind="stable")[:zero_count]] = False
        ends = np.cumsum([self.kernels[name].shape.num_elements() for name in names])
        for name, flat_mask in zip(names, np.split(is_kept, ends[:-1]), strict=True):
            mask = flat_mask.reshape(self.kernels[name].shape)
            self.masks[name].assign(mask)
            for weights in (self.kernels, *self.copies.values()):
                if name in weights:
                    weights[name].assign(np.where(mask, weights[name].numpy(), np.float32(0)))


def _flatten(variables: Weights, names: list[str]) -> np.ndarray:
    """Returns the values of the named variables, concatenated into one vector."""
    return np.concatenate([variables[name].numpy().ravel() for name in names])
