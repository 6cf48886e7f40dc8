"""Finds and loads a job's starting state: a checkpoint, pretrained weights or random weights."""

import dataclasses
import logging
from typing import NamedTuple

from classifier.config import changes
from classifier.errors import UserError, argument, listing
from classifier.evaluation.evaluator import Evaluator
from classifier.inference.heads.fitting import FittedHead, HeadFitter
from classifier.inference.network import LazyNetwork
from classifier.inference.out_of_fold import OutOfFold
from classifier.models import weights
from classifier.planning.plan import Plan
from classifier.planning.pretrained import Pretrained, fetch
from classifier.reports.fitted_head import describe_fit
from classifier.runs import garden
from classifier.runs.checkpoints import Checkpoint
from classifier.runs.directory import find_checkpoint
from classifier.runs.metadata import HostState
from classifier.runs.recovery import recover
from classifier.runs.spec import Origin
from classifier.runs.tensors import decode, inference_weights
from classifier.runtime import hardware
from classifier.training.job import Job
from classifier.training.step import Learner

log = logging.getLogger(__name__)
_ALL_PREFIXES = ("",)
_OPTIMIZER_PREFIXES = ("optimizer/", "average/", "lookahead/", "loss_scale/")


class Resume(NamedTuple):
    """Says that the job resumes from the run's own newest checkpoint."""

    checkpoint: Checkpoint


class InitCheckpoint(NamedTuple):
    """Says that the run takes its weights, optimizer state and epoch from another run."""

    checkpoint: Checkpoint


class RandomInit:
    """Says that the run starts from random weights."""


Start = Resume | InitCheckpoint | Pretrained | RandomInit


def find_start(job: Job, plan: Plan, fetched: Pretrained | None) -> tuple[Plan, Start]:
    """Returns the job's starting point, with the plan adjusted to begin there.

    The order of preference is the run's own checkpoint, a Model Garden checkpoint in the run
    directory, `train.init_checkpoint`, `model.pretrained`, and random weights. `fetched` holds the
    pretrained weights if they have been read already.
    """
    run = job.run
    config = plan.config
    from_chief = job.workers.from_chief
    own_checkpoint = from_chief(
        lambda: recover(run, plan.spec) if run.is_run and not job.is_restart else None
    )
    if own_checkpoint:
        return plan, Resume(own_checkpoint)
    init = from_chief(lambda: None if job.is_restart else garden.newest(run.files, run.path))
    takes_over_garden_run = init is not None
    if not init and (path := config.train.init_checkpoint):
        try:
            init = from_chief(lambda: find_checkpoint(path))
        except UserError as error:
            raise UserError(f"train.init_checkpoint: {error}") from None
    if not init:
        if name := config.model.pretrained:
            return plan, fetched or from_chief(lambda: fetch(name))
        return plan, RandomInit()
    first_step = _first_step(plan, init)
    total_steps = plan.timeline.total_steps
    # A finished Model Garden run may be taken over with no step left, and is then only scored.
    max_first_step = total_steps if takes_over_garden_run else total_steps - 1
    if first_step > max_first_step:
        raise UserError(
            f"train.epochs: is {plan.timeline.epochs}, but {init.path} is already at epoch "
            f"{init.metadata.epoch:g}. Raise train.epochs, which includes that run's epochs."
        )
    label_statistics = init.metadata.label_statistics
    if bool(label_statistics) != bool(plan.spec.label_statistics):
        raise UserError(
            f"train.init_checkpoint: {init.path} was trained for another task. To take only its "
            "weights, use model.pretrained instead."
        )
    plan = plan.starting_from(first_step, _rate_batch(plan, init), label_statistics)
    return plan, InitCheckpoint(init)


class FittedStart(NamedTuple):
    """Holds pretrained weights with a fitted head, and what the fit has shown."""

    start: Pretrained
    feature_precision: str
    out_of_fold: OutOfFold | None


def with_fitted_head(
    start: Pretrained | RandomInit,
    plan: Plan,
    evaluator: Evaluator,
    remembered: dict[str, FittedHead],
) -> FittedStart:
    """Fits `model.head` to the backbone's training features, for `model.finetune.fit_head`."""
    network = evaluator.local_network
    if isinstance(start, RandomInit):  # A user's function may have loaded weights of its own.
        own_weights = {name: weight.numpy() for name, weight in network.weights.items()}
        start = Pretrained(str(plan.config.model.name), Origin("", {}, {}), own_weights)
    source = f"model.pretrained: {start.path}"
    weights.load_pretrained(network, start.weights, source, may_keep_head=False)
    backbone = LazyNetwork.of_keras(plan.config, network)
    fitter = HeadFitter(backbone, plan.config, evaluator.pipelines["train"].examples, remembered)
    names = plan.config.model.head
    head = fitter.weights(names, plan.task)
    if network.has_linear_head:  # A user's own model has its own names for the two weights.
        head = dict(zip(network.head, head.values(), strict=True))
    fitted = dataclasses.replace(
        start, weights=start.weights | head, class_names=plan.spec.class_names
    )
    out_of_fold = fitter.out_of_fold(names, plan.task) if plan.spec.is_cross_validated else None
    return FittedStart(fitted, fitter.precision, out_of_fold)


def restore(learner: Learner, start: Start, job_hardware: dict[str, object]) -> HostState:
    """Loads `start` into the learner's variables, and returns the matching host state.

    A resume warns if `job_hardware` differs from the hardware that saved the checkpoint.
    """
    match start:
        case Resume(checkpoint):
            return _resume(learner, checkpoint, job_hardware)
        case InitCheckpoint(checkpoint):
            _load_init_checkpoint(learner, checkpoint)
        case _:
            if isinstance(start, Pretrained):
                _load_pretrained(learner, start)
            for hook in learner.state.hooks:
                hook.start()
    step = learner.plan.spec.first_step
    for method in learner.state.methods:
        method.begin(step)
    return HostState(step, is_settled=step < learner.plan.timeline.total_steps)


def _resume(learner: Learner, checkpoint: Checkpoint, job_hardware: dict[str, object]) -> HostState:
    """Loads the whole state from the run's own checkpoint, and returns the saved host state."""
    metadata = checkpoint.metadata
    _load_state(learner, checkpoint, checkpoint.path, _ALL_PREFIXES)
    if learner.plan.config.only_fits_head:
        log.info("Loaded the fitted head from its checkpoint.")
        consequence = "The head is unchanged, but its scores may differ slightly."
    else:
        log.info(f"Resuming at step {checkpoint.step:,} (epoch {metadata.epoch:g}).")
        consequence = "The result will be close to an uninterrupted run's, but not bit-identical."
    saved = metadata.versions | metadata.hardware
    saved["accumulation steps"] = metadata.accumulation_steps
    current = hardware.versions() | job_hardware
    current["accumulation steps"] = learner.plan.accumulation_steps
    if differences := changes.differences(saved, {key: current.get(key) for key in saved}):
        log.warning(
            f"this run was saved with other hardware or versions ({'; '.join(differences)}). "
            f"{consequence}"
        )
    if missed_updates := checkpoint.step - int(learner.state.step.numpy()):
        log.warning(
            f"this run has made {missed_updates:,} fewer updates than its log says, because an "
            "earlier release had a bug with train.steps_per_loop. To train again with all of the "
            f"updates, use {argument('restart', True)}."
        )
        learner.state.step.assign(checkpoint.step)
    return metadata.progress


def _load_pretrained(learner: Learner, pretrained: Pretrained) -> None:
    """Loads pretrained weights, and keeps as much of their head as suits this run's classes.

    Published weights name no classes, so their head is kept if it has the right size. A regression
    head is never kept, because each run standardises its own targets.
    """
    config = learner.plan.config
    class_names = learner.plan.spec.class_names
    suits_task = pretrained.task in (None, config.task) and pretrained.task != "regression"
    suits_classes = pretrained.class_names in (None, class_names)
    is_head_kept = weights.load_pretrained(
        learner.network,
        pretrained.weights,
        f"model.pretrained: {pretrained.path}",
        may_keep_head=config.model.finetune.fit_head or (suits_task and suits_classes),
    )
    # A random head's first gradients are noise, which harms the features, so a new head starts at
    # zero. But pruning would remove all of such a head, and a trust ratio would hardly move it.
    uses_magnitudes = config.train.pruning.rate or config.model.optimizer.name in ("lamb", "lars")
    if not (is_head_kept or uses_magnitudes):
        weights.zero_head(learner.network)
    if config.only_fits_head:
        log.info(f"The backbone is {pretrained.path}. {describe_fit(learner.plan.spec)}")
        return
    head = "its last layer" if is_head_kept else "a new last layer"
    if config.model.finetune.fit_head:
        head = "a fitted last layer"
    elif not is_head_kept and pretrained.class_names:
        shared_count = weights.copy_shared_classes(
            learner.network, pretrained.weights, pretrained.class_names, class_names
        )
        if shared_count:
            head = f"its last layer for {shared_count:,} of the {len(class_names):,} classes"
    log.info(f"Starting from {pretrained.path}, with {head}.")


def _first_step(plan: Plan, init: Checkpoint) -> int:
    """Converts an init checkpoint's epoch into this run's steps, whose batch size may differ."""
    epoch = init.metadata.epoch
    if epoch is None:
        raise UserError(
            f"train.init_checkpoint: {init.path} has no epoch at the end of its name. Name it like "
            "model.ckpt-0050, or take only its weights with model.pretrained."
        )
    steps_per_epoch = plan.timeline.steps_per_epoch
    if init.metadata.steps_per_epoch:
        return init.step * steps_per_epoch // init.metadata.steps_per_epoch
    return int(epoch) * steps_per_epoch


def _rate_batch(plan: Plan, init: Checkpoint) -> int:
    """Returns the batch size that scales the learning rate.

    Under `train.freeze_lr` this is the init checkpoint's batch size, and otherwise this run's.
    """
    train = plan.config.train
    recorded_batch = init.metadata.global_batch
    if recorded_batch and train.init_batch_size not in (None, recorded_batch):
        raise UserError(
            f"train.init_batch_size: is {train.init_batch_size}, but {init.path} was trained with "
            f"a global batch of {recorded_batch}. Remove the key."
        )
    if not train.freeze_lr:
        return plan.spec.global_batch
    if earlier_batch := init.metadata.rate_batch or train.init_batch_size:
        return earlier_batch
    raise UserError(
        f"train.freeze_lr: {init.path} does not record its global batch size. Set "
        "train.init_batch_size to that size, or use Model Garden's flag --SWITCH_FROM."
    )


def _load_init_checkpoint(learner: Learner, init: Checkpoint) -> None:
    """Loads another run's weights and optimizer state, if its optimizer and classes match."""
    spec = learner.plan.spec
    source = init.path
    if spec.config.train.init_checkpoint:
        source = f"train.init_checkpoint: {init.path}"
    # The slots in a Model Garden checkpoint may fit several optimizers.
    recorded = init.metadata.optimizer
    saved_optimizers = [recorded] if isinstance(recorded, str) else recorded
    optimizer = spec.config.model.optimizer.name
    if optimizer not in saved_optimizers:
        raise UserError(
            f"{source} was trained with {' or '.join(saved_optimizers)}, not {optimizer}. Use that "
            "optimizer, or take only the weights with model.pretrained."
        )
    _load_state(learner, init, source, _OPTIMIZER_PREFIXES)
    if init.metadata.class_names not in (None, spec.class_names):
        raise UserError(
            f"{source} has other classes: {listing(init.metadata.class_names)}. Use "
            "model.pretrained instead, which keeps the last layer's weights for the shared classes."
        )
    log.info(f"Continuing from {init.path}, at epoch {init.metadata.epoch:g}.")


def _load_state(
    learner: Learner, checkpoint: Checkpoint, source: str, prefixes: tuple[str, ...]
) -> None:
    """Loads the model's weights, and the other variables whose names have one of `prefixes`.

    A hook whose variables the checkpoint lacks starts afresh. `source` begins any error message.
    """
    tensors = {
        name.removeprefix("resumed/"): value for name, value in decode(checkpoint.files).items()
    }
    model_tensors = {name: value for name, value in tensors.items() if name.startswith("model/")}
    weights.load_weights(learner.network, inference_weights(model_tensors), source)
    for hook in learner.state.hooks:
        hook.start()
    other_tensors = {
        name: value
        for name, value in tensors.items()
        if name.startswith(prefixes) and name not in model_tensors
    }
    learner.state.assign(other_tensors)
