"""Describes a plan in words, and warns about settings that are valid but probably unintended."""

import copy
import logging

from classifier.config.dataset import PREPROCESSING_KEYS
from classifier.config.model import describe_heads
from classifier.config.optimizer import Stepped
from classifier.config.suggesting import command_for
from classifier.data.findings import findings
from classifier.data.splits import Splits
from classifier.errors import listing
from classifier.planning.plan import Plan

log = logging.getLogger(__name__)
_FEW_PHOTOS = 10_000  # With fewer images than this, pretrained weights are suggested.


def describe_plan(plan: Plan, splits: Splits, parameters: int) -> list[str]:
    """Returns the lines that describe the data and the model at the start of a run."""
    train = splits["train"]
    timeline = plan.timeline
    model = plan.config.model
    counts = ", ".join(f"{len(part):,} {name}" for name, part in _distinct(plan, splits).items())
    if folds := plan.config.train_dataset.cross_validation_folds:
        counts += f"; validated out of fold, in {folds} folds"
    shape = "x".join(map(str, plan.preprocessing.shape))
    if plan.config.only_fits_head:
        heads = describe_heads(model.head)
        training = f"{heads} on the frozen backbone's features of {len(train):,} images"
    else:
        epochs = _count_with_noun(timeline.epochs, "epoch")
        steps = _count_with_noun(timeline.steps_per_epoch, "step")
        training = f"{model.optimizer.name}, {model.learning_rate.name} rate; {epochs} of {steps}"
        if timeline.stage_steps:
            training += f", then {sum(timeline.stage_steps):,} steps of self-training"
    return [
        *splits.account.lines(),
        f"Data: {counts}; {shape}; {train.kind.describe(train.labels, train.class_names)}.",
        f"Model: {model.name}, {parameters:,} parameters; {training}.",
        *(
            f"Environments of the {name} data: {listing(examples.environment_names)}."
            for name, examples in splits.items()
            if examples.environment_names
        ),
    ]


def _distinct(plan: Plan, splits: Splits) -> Splits:
    """Returns the splits, without the validation split if that is the training data again."""
    if not plan.spec.is_cross_validated:
        return splits
    distinct = copy.copy(splits)
    del distinct["validation"]
    return distinct


def _count_with_noun(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def give_notices(plan: Plan, splits: Splits, is_first_start: bool) -> None:
    """Logs warnings about the data and about settings that are probably unintended.

    The advice about the data is given only at a run's first start.
    """
    if is_first_start:
        bit_depth = plan.config.train_dataset.bit_depth
        for finding in findings(_distinct(plan, splits), bit_depth, plan.spec.is_cross_validated):
            log.warning(finding)
        _suggest_pretrained_weights(plan, splits)
    if not plan.config.only_fits_head:
        _warn_about_schedule(plan)
        _warn_about_sizes(plan, len(splits["train"]))


def _suggest_pretrained_weights(plan: Plan, splits: Splits) -> None:
    config = plan.config
    train = splits["train"]
    model = config.model
    is_from_scratch = not (model.pretrained or model.import_path or config.train.init_checkpoint)
    is_small_folder = (
        train.is_encoded
        and not (train.shards or train.environment_names)
        and len(train) < _FEW_PHOTOS
    )
    if is_from_scratch and is_small_folder:
        command = command_for("auto", config, without=(*PREPROCESSING_KEYS, "num_classes"))
        log.info(f"With this few images, pretrained weights usually do better: {command}")


def _warn_about_schedule(plan: Plan) -> None:
    """Warns about scheduled events that the run never reaches, or reaches at another step."""
    epochs = plan.timeline.total_epochs
    schedule = plan.config.model.learning_rate
    if plan.config.model.finetune.freeze_epochs >= epochs:
        log.warning(
            f"the run ends at epoch {epochs}, before the backbone is unfrozen. Lower "
            "model.finetune.freeze_epochs, or raise train.epochs."
        )
    if schedule.warmup_epochs > epochs:
        log.warning(
            f"the warm-up of {schedule.warmup_epochs:g} epochs is longer than the run, which ends "
            f"at epoch {epochs}. Lower model.learning_rate.warmup_epochs, or raise train.epochs."
        )
    if not isinstance(schedule, Stepped):
        return
    unreached = [boundary for boundary in schedule.boundaries if boundary >= epochs]
    if unreached:
        log.warning(
            f"the run ends at epoch {epochs}, so the boundary at {unreached[0]:g} has no effect "
            "on the learning rate."
        )
    if schedule.examples_per_epoch:
        steps = plan.timeline.steps_per_epoch
        garden_steps = schedule.examples_per_epoch // plan.spec.global_batch
        if garden_steps != steps:
            log.warning(
                f"the learning rate's boundaries count this run's epochs of {steps:,} steps. Model "
                f"Garden would count epochs of {garden_steps:,} steps, from examples_per_epoch."
            )


def _warn_about_sizes(plan: Plan, examples: int) -> None:
    """Warns about epoch and batch settings that do not fit the data, or have no effect."""
    train = plan.config.train
    if train.examples_per_epoch and not train.steps and train.examples_per_epoch != examples:
        log.warning(
            f"an epoch counts {train.examples_per_epoch:,} examples (train.examples_per_epoch), "
            f"but the training data has {examples:,}."
        )
    if train.freeze_lr and not plan.config.model.learning_rate.scale_by_batch_size:
        log.warning(
            "freeze_lr changes nothing: without scale_by_batch_size, the learning rate does not "
            "depend on the batch size."
        )
    if examples < plan.spec.global_batch:
        log.warning(
            f"the batch size is larger than the {examples} training examples, so each batch "
            "repeats some of them."
        )
