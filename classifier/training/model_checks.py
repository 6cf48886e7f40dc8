"""Refuses a model that cannot do what the config asks, and warns of surprising behaviour."""

import logging

import numpy as np

from classifier.errors import UserError, listing
from classifier.models import replay
from classifier.training.step import Learner

log = logging.getLogger(__name__)


def check_model(learner: Learner) -> None:
    """Raises a UserError if the built model does not fit the config, and logs any warnings."""
    plan = learner.plan
    config = plan.config
    finetune = config.model.finetune
    if not learner.state.trainable:
        raise UserError(
            f"model.name: {config.model.name} has no trainable weights. Make at least one layer "
            "trainable."
        )
    _check_pixel_scale(learner)
    batch_norms = [layer for layer in learner.network.batch_norms if layer.trainable]
    if config.model.sync_batch_norm and not batch_norms:
        raise UserError(
            "model.sync_batch_norm: this model has no batch norm layer that is trained. Remove "
            "the key."
        )
    backbone_blocks = len(learner.network.blocks) - 1  # The last block holds the head.
    if (finetune.train_blocks or 0) > backbone_blocks:
        raise UserError(
            f"model.finetune.train_blocks: is {finetune.train_blocks}, but this model has only "
            f"{backbone_blocks} blocks. Lower the value."
        )
    is_backbone_fixed = set(learner.state.trainable) <= set(learner.network.head)
    if is_backbone_fixed and (finetune.train_blocks or finetune.freeze_epochs):
        log.warning(
            "only the last layer is trained, whatever model.finetune says, since no other weight "
            "of those blocks is trainable. Leave `trainable` on in your model's function."
        )
    if finetune.fit_head and not (learner.network.has_linear_head or config.model.states("head")):
        raise UserError(
            "model.finetune.fit_head: needs a functional or Sequential model that ends in a dense "
            "layer. Change the model, or remove the key."
        )
    if config.decision.unfamiliar and learner.network.features is None:
        raise UserError(
            "decision.unfamiliar: needs a functional or Sequential model that ends in a dense "
            "layer. Change the model, or remove the key."
        )
    freezes_layers = finetune.freeze_backbone or finetune.freeze_epochs or finetune.train_blocks
    may_have_weights = (
        config.model.pretrained or config.train.init_checkpoint or config.model.import_path
    )
    if freezes_layers and not may_have_weights:
        log.warning("the frozen backbone has random weights. Set model.pretrained.")
    synchronised = [layer.name for layer in batch_norms if layer.synchronized]
    if synchronised and plan.accumulation_steps > 1 and plan.replicas > 1:
        raise UserError(
            f"train.accumulation_steps: the batch norm layer {synchronised[0]} is synchronised "
            "across replicas, so it needs the whole batch at once. Set the key to 1."
        )
    if batch_norms and not synchronised and plan.microbatch_size != plan.spec.microbatch_size:
        log.warning(
            f"batch norm now sees {plan.microbatch_size} examples at a time, not the "
            f"{plan.spec.microbatch_size} that this run began with, so the result will differ "
            "from an uninterrupted run's."
        )
    steps = plan.timeline.total_steps
    # After n steps, momentum**n of a moving statistic is still its initial value.
    slow_layers = [
        layer.name
        for layer in batch_norms
        if layer.momentum > 0.95 and layer.momentum**steps > 0.01
    ]
    if slow_layers and not config.model.pretrained:
        log.warning(
            f"the moving statistics of the batch norm in {listing(slow_layers, 3)} cannot converge "
            f"in {steps:,} steps, so evaluation scores will be poor. Give batch norm a momentum "
            "of 0.9. For a built-in model, set model.model_params.bn_momentum."
        )


def _check_pixel_scale(learner: Learner) -> None:
    """Refuses to give normalised images to a model that expects pixels in another range."""
    expected = learner.network.expected_pixels
    if expected is None:
        return
    mean, std = np.array(learner.plan.preprocessing.mean), np.array(learner.plan.preprocessing.std)
    black, white = (-mean / std).min(), ((1 - mean) / std).max()
    span = expected.high - expected.low
    if max(abs(black - expected.low), abs(white - expected.high)) > 0.1 * span:
        raise UserError(
            f"model.name: {learner.plan.config.model.name} {expected.reason}, so it expects pixels "
            f"from {expected.low:g} to {expected.high:g}. Set train_dataset.mean to "
            f"{0 - expected.low / span:g} and train_dataset.std to {1 / span:g}, or leave that "
            "step out of the model."
        )


def warn_of_stateful_randomness(learner: Learner) -> None:
    """Warns if a user's model draws random numbers that a resumed run cannot reproduce.

    This inspects the graph that was last traced, and then releases it, so that each graph is
    checked once. The built-in models have no such layers.
    """
    graph = learner.state.traced_graph
    learner.state.traced_graph = None
    if not learner.plan.config.model.import_path:
        return
    if layers := replay.unreplayable_layers(learner.keras_model, graph):
        log.warning(
            f"the layer {listing(layers)} draws random numbers that a resume cannot replay, so a "
            "resumed run will not be bit-identical. Keras's own Dropout and noise layers are safe."
        )
