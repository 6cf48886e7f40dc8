"""A plan in words, and what it holds that is valid but may not be what was meant."""

import logging

from classifier.config.dataset import PREPROCESSING_KEYS
from classifier.config.optimizer import Stepped
from classifier.config.suggesting import command_for
from classifier.data.findings import findings
from classifier.data.splits import Splits
from classifier.errors import listing
from classifier.planning.plan import Plan

log = logging.getLogger(__name__)
_FEW_PHOTOS = 10_000


def describe_plan(plan: Plan, splits: Splits, parameters: int) -> list[str]:
    train, timeline, model = splits["train"], plan.timeline, plan.config.model
    counts = ", ".join(f"{len(examples):,} {name}" for name, examples in splits.items())
    shape = "x".join(map(str, plan.preprocessing.shape))
    if plan.config.only_fits_head:
        training = f"a linear head on the frozen backbone's features of {len(train):,} images"
    else:
        training = (
            f"{model.optimizer.name}, {model.learning_rate.name} rate; "
            f"{_counted(timeline.epochs, 'epoch')} of {_counted(timeline.steps_per_epoch, 'step')}"
        )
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


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def give_notices(plan: Plan, splits: Splits, is_first_start: bool, is_stage: bool = False) -> None:
    config, epochs = plan.config, plan.timeline.total_epochs
    schedule, examples = config.model.learning_rate, len(splits["train"])
    for finding in findings(splits, config.train_dataset.bit_depth) if is_first_start else ():
        log.warning(finding)
    train = splits["train"]
    is_from_scratch = not (config.model.pretrained or config.train.init_checkpoint)
    is_small_folder = (
        train.is_encoded
        and not (train.shards or train.environment_names)
        and examples < _FEW_PHOTOS
    )
    if is_first_start and is_from_scratch and is_small_folder and not is_stage:
        command = command_for("auto", config, without=(*PREPROCESSING_KEYS, "num_classes"))
        log.info(f"With this few images, pretrained weights usually do better: {command}")
    if config.model.finetune.freeze_epochs >= epochs:
        log.warning(f"the run ends at epoch {epochs}, before the backbone is unfrozen.")
    if schedule.warmup_epochs > epochs:
        log.warning(
            f"the warm-up of {schedule.warmup_epochs:g} epochs outlasts the run's {epochs}."
        )
    if isinstance(schedule, Stepped) and (late := [b for b in schedule.boundaries if b >= epochs]):
        log.warning(
            f"the run ends at epoch {epochs}, so the boundary at {late[0]:g} has no effect."
        )
    steps, batch = plan.timeline.steps_per_epoch, plan.spec.global_batch
    if (theirs := getattr(schedule, "examples_per_epoch", None)) and theirs // batch != steps:
        log.warning(
            f"the rate's boundaries count this run's epochs of {steps:,} steps. Model Garden would "
            f"count epochs of {theirs // batch:,}, from examples_per_epoch."
        )
    if (
        (stated := config.train.examples_per_epoch)
        and not config.train.steps
        and stated != examples
    ):
        log.warning(f"an epoch counts {stated:,} examples, but there are {examples:,}.")
    if config.train.freeze_lr and not schedule.scale_by_batch_size:
        log.warning(
            "freeze_lr changes nothing: without scale_by_batch_size, no batch sets the rate."
        )
    if examples < plan.spec.global_batch:
        log.warning(f"a batch is more than the {examples} training examples, so it repeats some.")
