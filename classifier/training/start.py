"""Where a job starts: the run's own checkpoint, an init checkpoint, pretrained or fresh weights."""

import logging
from typing import Any

from classifier.config import changes
from classifier.errors import UserError, listing
from classifier.garden import checkpoints as garden_checkpoints
from classifier.models import weights
from classifier.runs.checkpoints import Checkpoint
from classifier.runs.directory import find_checkpoint
from classifier.runs.recovery import recover
from classifier.runs.tensors import inference_weights
from classifier.training import pretrained
from classifier.training.job import Job
from classifier.training.plan import Plan
from classifier.training.state import Progress
from classifier.training.step import Learner

log = logging.getLogger(__name__)


def find_start(
    job: Job, plan: Plan, borrowed: Checkpoint | None
) -> tuple[Plan, Checkpoint | None, Checkpoint | None]:
    """The run's own newest checkpoint, or else the one that it is to start from, if any."""
    run, config = job.run, plan.config
    own = job.checkpoint_from_chief(lambda: recover(run, plan.record) if run.is_run else None)
    if own:
        return plan, own, None
    init = job.checkpoint_from_chief(
        lambda: None if job.is_restart else garden_checkpoints.newest(run.files, run.path)
    )
    is_left_here = init is not None
    if not init and (path := config.train.init_checkpoint):
        try:
            init = job.checkpoint_from_chief(lambda: find_checkpoint(path))
        except UserError as error:
            raise UserError(f"train.init_checkpoint: {error}") from None
    if not init:
        if (name := config.model.pretrained) and not borrowed:
            borrowed = job.checkpoint_from_chief(lambda: pretrained.fetch(name))
        return plan, None, borrowed
    step = _first_step(plan, init)
    if step >= plan.timeline.total_steps + is_left_here:  # Garden's finished run is only scored
        raise UserError(
            f"train.epochs: is {plan.timeline.epochs}, but {init.path} is already at epoch "
            f"{init.metadata['epoch']:g}. Raise it: it counts that run's epochs too."
        )
    return plan.starting_from(step, _rate_batch(plan, init)), None, init


def restore(
    job: Job, learner: Learner, own: Checkpoint | None, other: Checkpoint | None
) -> Progress:
    plan, state = learner.plan, learner.state
    if own:
        _load_state(learner, own, own.path, ("",))
        log.info(f"Resuming at step {own.step:,} (epoch {own.metadata['epoch']:g}).")
        _warn_of_other_bits(job, plan, own.metadata)
        return Progress(**own.metadata["progress"])
    if other and "origin" not in other.metadata:
        _continue_from(learner, other)
        log.info(f"Going on from {other.path}, at epoch {other.metadata['epoch']:g}.")
    else:
        if other:
            start_from(learner, other)
        for hook in state.hooks:
            hook.start()
    step = plan.record.first_step
    for method in state.methods:
        method.begin(step)
    return Progress(step, is_settled=step < plan.timeline.total_steps)


def start_from(learner: Learner, borrowed: Checkpoint) -> None:
    """Published weights name no classes, so their head is kept if it has the right size."""
    is_kept = weights.load_pretrained(
        learner.network,
        inference_weights(borrowed.weights),
        f"model.pretrained: {borrowed.path}",
        may_keep_head=borrowed.metadata["class_names"] in (None, learner.plan.record.class_names),
    )
    config = learner.plan.config
    # A random head's first gradients are noise, which harms the features. But pruning would take
    # all of a head of zeros, and a trust ratio would hardly move it.
    goes_by_size = config.train.pruning.rate or config.model.optimizer.name in ("lamb", "lars")
    if not (is_kept or goes_by_size):
        weights.zero_head(learner.network)
    log.info(f"Starting from {borrowed.path}, with {'its' if is_kept else 'a new'} last layer.")


def _first_step(plan: Plan, init: Checkpoint) -> int:
    steps, epoch = plan.timeline.steps_per_epoch, init.metadata["epoch"]
    if epoch is None:
        raise UserError(
            f"train.init_checkpoint: {init.path} has no epoch at the end of its name. Name it like "
            "model.ckpt-0050, or take only its weights with model.pretrained."
        )
    if init.metadata.get("is_gardens"):
        return epoch * steps
    return init.step * steps // init.metadata["steps_per_epoch"]


def _rate_batch(plan: Plan, init: Checkpoint) -> int:
    train, recorded = plan.config.train, init.metadata.get("global_batch")
    if recorded and train.init_batch_size not in (None, recorded):
        raise UserError(
            f"train.init_batch_size: is {train.init_batch_size}, but {init.path} was trained with "
            f"{recorded}. Remove it."
        )
    if not train.freeze_lr:
        return plan.record.global_batch
    if batch := init.metadata.get("rate_batch") or train.init_batch_size:
        return batch
    raise UserError(
        f"train.freeze_lr: {init.path} does not record its global batch. State it with "
        "train.init_batch_size, or --SWITCH_FROM."
    )


def _continue_from(learner: Learner, init: Checkpoint) -> None:
    record = learner.plan.record
    source = f"{'train.init_checkpoint: ' * bool(record.config.train.init_checkpoint)}{init.path}"
    theirs = init.metadata.get("optimizers") or [init.metadata["optimizer"]]
    if (ours := record.config.model.optimizer.name) not in theirs:
        raise UserError(
            f"{source} was trained with {' or '.join(theirs)}, not {ours}. Use that optimizer, or "
            "take only the weights with model.pretrained."
        )
    _load_state(learner, init, source, ("optimizer/", "average/", "lookahead/", "loss_scale/"))
    if init.metadata["class_names"] not in (None, record.class_names):
        raise UserError(
            f"{source} has other classes: {listing(init.metadata['class_names'])}. Use "
            "model.pretrained, which makes a new last layer."
        )


def _load_state(
    learner: Learner, checkpoint: Checkpoint, source: str, prefixes: tuple[str, ...]
) -> None:
    """The weights, and the rest of the state by prefix. Hooks that it lacks start afresh."""
    tensors = {name.removeprefix("resumed/"): v for name, v in checkpoint.tensors().items()}
    raw = {name: value for name, value in tensors.items() if name.startswith("model/")}
    weights.load_weights(learner.network, inference_weights(raw), source)
    for hook in learner.state.hooks:
        hook.start()
    learner.state.assign(
        {k: v for k, v in tensors.items() if k.startswith(prefixes) and k not in raw}
    )


def _warn_of_other_bits(job: Job, plan: Plan, saved: dict[str, Any]) -> None:
    now = job.environment()
    found = [line for name in now for line in changes.differences(saved[name], now[name])]
    if saved["accumulation_steps"] != plan.accumulation_steps:
        found.append(
            f"accumulation steps: {saved['accumulation_steps']} -> {plan.accumulation_steps}"
        )
    if found:
        log.warning(
            f"this run was saved with other hardware or versions ({'; '.join(found)}). It will end "
            "close to an unbroken run, but not bit-identical."
        )
