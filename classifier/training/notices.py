"""What a plan holds that is valid, but may not be what was meant."""

import logging
import shlex

from classifier.config.optimizer import Stepped
from classifier.data.examples import Examples
from classifier.data.findings import findings
from classifier.training.plan import Plan

log = logging.getLogger(__name__)
_FEW_PHOTOS = 10_000


def give_notices(plan: Plan, splits: dict[str, Examples], is_first_start: bool) -> None:
    config, epochs = plan.config, plan.timeline.total_epochs
    schedule, examples = config.model.learning_rate, len(splits["train"])
    for finding in findings(splits) if is_first_start else ():
        log.warning(finding)
    train = splits["train"]
    is_from_scratch = not (config.model.pretrained or config.train.init_checkpoint)
    is_small_folder = (
        train.is_encoded
        and not (train.shards or train.environment_names)
        and examples < _FEW_PHOTOS
    )
    if is_first_start and is_from_scratch and is_small_folder:
        log.info(
            "With this few images, pretrained weights usually do better: classifier train "
            f"--config finetune --data_dir {shlex.quote(config.train_dataset.data_dir or 'DIR')}"
        )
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
    steps, batch = plan.timeline.steps_per_epoch, plan.record.global_batch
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
    if examples < plan.record.global_batch:
        log.warning(f"a batch is more than the {examples} training examples, so it repeats some.")
