"""Where a job starts: the run's own checkpoint, an init checkpoint, pretrained or fresh weights."""

import dataclasses
import logging
from typing import NamedTuple

from classifier.config import changes
from classifier.data.holdout import folds_of
from classifier.errors import UserError, listing
from classifier.evaluation.evaluator import Evaluator
from classifier.inference import heads
from classifier.inference.encoder import Encoder
from classifier.inference.network import LazyNetwork
from classifier.inference.rounding import checked_precision
from classifier.models import weights
from classifier.planning.plan import Plan
from classifier.planning.pretrained import Pretrained, fetch
from classifier.reports.fitted_head import describe_fit
from classifier.runs import garden
from classifier.runs.checkpoints import Checkpoint
from classifier.runs.directory import find_checkpoint
from classifier.runs.metadata import HostState
from classifier.runs.recovery import recover
from classifier.runs.tensors import decode, inference_weights
from classifier.runtime import hardware
from classifier.training.job import Job
from classifier.training.step import Learner

log = logging.getLogger(__name__)


class Resume(NamedTuple):
    """The job goes on from the run's own newest checkpoint."""

    checkpoint: Checkpoint


class Continue(NamedTuple):
    """The run takes another's weights, optimizer and epoch."""

    checkpoint: Checkpoint


class Fresh:
    """The run starts from random weights."""


Start = Resume | Continue | Pretrained | Fresh


def find_start(job: Job, plan: Plan, fetched: Pretrained | None) -> tuple[Plan, Start]:
    """The first of the four that there is."""
    run, config, from_chief = job.run, plan.config, job.workers.from_chief
    if own := from_chief(
        lambda: recover(run, plan.spec) if run.is_run and not job.is_restart else None
    ):
        return plan, Resume(own)
    init = from_chief(lambda: None if job.is_restart else garden.newest(run.files, run.path))
    is_left_here = init is not None
    if not init and (path := config.train.init_checkpoint):
        try:
            init = from_chief(lambda: find_checkpoint(path))
        except UserError as error:
            raise UserError(f"train.init_checkpoint: {error}") from None
    if not init:
        name = config.model.pretrained
        return plan, (fetched or from_chief(lambda: fetch(name))) if name else Fresh()
    step = _first_step(plan, init)
    if step >= plan.timeline.total_steps + is_left_here:  # Garden's finished run is only scored
        raise UserError(
            f"train.epochs: is {plan.timeline.epochs}, but {init.path} is already at epoch "
            f"{init.metadata.epoch:g}. Raise it: it counts that run's epochs too."
        )
    if bool(statistics := init.metadata.label_statistics) != bool(plan.spec.label_statistics):
        raise UserError(
            f"train.init_checkpoint: {init.path} is of another task. Take only its weights, with "
            "model.pretrained."
        )
    return plan.starting_from(step, _rate_batch(plan, init), statistics), Continue(init)


def with_fitted_head(start: Pretrained, plan: Plan, evaluator: Evaluator) -> tuple[Pretrained, str]:
    """Applies `model.finetune.fit_head`. Also returns the precision of the features it used."""
    network, examples = evaluator.local_network, evaluator.pipelines["train"].examples
    source = f"model.pretrained: {start.path}"
    weights.load_pretrained(network, start.weights, source, may_keep_head=False)
    backbone = LazyNetwork.of_keras(plan.config, network)
    precision = checked_precision(backbone, examples)
    features = Encoder(backbone, precision).encode(examples, "train")
    count = len(examples if examples.groups is None else set(examples.groups))
    folds = folds_of(examples, heads.FOLDS) if count >= heads.FOLDS else None
    head = heads.fit_head(plan.task.objective.head_problem(examples.labels), features, folds)
    fitted = start.weights | dict(zip(network.head, head, strict=True))
    return dataclasses.replace(start, weights=fitted, class_names=plan.spec.class_names), precision


def restore(learner: Learner, start: Start, machine: dict[str, object]) -> HostState:
    """Puts the start into the learner's state. `machine` describes this job's hardware."""
    match start:
        case Resume(checkpoint):
            return _resume(learner, checkpoint, machine)
        case Continue(checkpoint):
            _continue_from(learner, checkpoint)
        case _:
            if isinstance(start, Pretrained):
                _start_from(learner, start)
            for hook in learner.state.hooks:
                hook.start()
    step = learner.plan.spec.first_step
    for method in learner.state.methods:
        method.begin(step)
    return HostState(step, is_settled=step < learner.plan.timeline.total_steps)


def _resume(learner: Learner, own: Checkpoint, machine: dict[str, object]) -> HostState:
    saved, accumulation = own.metadata, learner.plan.accumulation_steps
    _load_state(learner, own, own.path, ("",))
    if learner.plan.config.only_fits_head:
        log.info("Loaded the linear head that this run has already fitted.")
        consequence = "The head is unchanged, but its scores may differ slightly."
    else:
        log.info(f"Resuming at step {own.step:,} (epoch {saved.epoch:g}).")
        consequence = "It will end close to an unbroken run, but not bit-identical."
    then = saved.versions | saved.hardware | {"accumulation steps": saved.accumulation_steps}
    now = hardware.versions() | machine | {"accumulation steps": accumulation}
    if found := changes.differences(then, {key: now.get(key) for key in then}):
        log.warning(
            f"this run was saved with other hardware or versions ({'; '.join(found)}). "
            f"{consequence}"
        )
    if skipped := own.step - int(learner.state.step.numpy()):
        log.warning(
            f"this run has made {skipped:,} fewer updates than its log says, through a fault that "
            "an earlier classifier had under train.steps_per_loop. For all of them, use --restart."
        )
        learner.state.step.assign(own.step)
    return saved.progress


def _start_from(learner: Learner, borrowed: Pretrained) -> None:
    """Published weights name no classes, so their head is kept if it has the right size.

    One that was trained for numbers never is, since we learn those standardised.
    """
    config = learner.plan.config
    is_of_this_task = borrowed.task in {None, config.task} - {"regression"}
    has_our_classes = borrowed.class_names in (None, learner.plan.spec.class_names)
    is_kept = weights.load_pretrained(
        learner.network,
        borrowed.weights,
        f"model.pretrained: {borrowed.path}",
        may_keep_head=config.model.finetune.fit_head or (is_of_this_task and has_our_classes),
    )
    # A random head's first gradients are noise, which harms the features. But pruning would take
    # all of a head of zeros, and a trust ratio would hardly move it.
    goes_by_size = config.train.pruning.rate or config.model.optimizer.name in ("lamb", "lars")
    if not (is_kept or goes_by_size):
        weights.zero_head(learner.network)
    if config.only_fits_head:
        log.info(f"The backbone is {borrowed.path}. {describe_fit(learner.plan.spec)}")
        return
    head, ours = "its last layer" if is_kept else "a new last layer", learner.plan.spec.class_names
    if config.model.finetune.fit_head:
        head = "a fitted last layer"
    elif not is_kept and (theirs := borrowed.class_names):
        count = weights.keep_shared_rows(learner.network, borrowed.weights, theirs, ours)
        head = f"its last layer for {count:,} of the {len(ours):,} classes" if count else head
    log.info(f"Starting from {borrowed.path}, with {head}.")


def _first_step(plan: Plan, init: Checkpoint) -> int:
    steps, epoch = plan.timeline.steps_per_epoch, init.metadata.epoch
    if epoch is None:
        raise UserError(
            f"train.init_checkpoint: {init.path} has no epoch at the end of its name. Name it like "
            "model.ckpt-0050, or take only its weights with model.pretrained."
        )
    theirs = init.metadata.steps_per_epoch
    return init.step * steps // theirs if theirs else int(epoch) * steps


def _rate_batch(plan: Plan, init: Checkpoint) -> int:
    train, recorded = plan.config.train, init.metadata.global_batch
    if recorded and train.init_batch_size not in (None, recorded):
        raise UserError(
            f"train.init_batch_size: is {train.init_batch_size}, but {init.path} was trained with "
            f"{recorded}. Remove it."
        )
    if not train.freeze_lr:
        return plan.spec.global_batch
    if batch := init.metadata.rate_batch or train.init_batch_size:
        return batch
    raise UserError(
        f"train.freeze_lr: {init.path} does not record its global batch. State it with "
        "train.init_batch_size, or --SWITCH_FROM."
    )


def _continue_from(learner: Learner, init: Checkpoint) -> None:
    spec = learner.plan.spec
    source = f"{'train.init_checkpoint: ' * bool(spec.config.train.init_checkpoint)}{init.path}"
    theirs = [name] if isinstance(name := init.metadata.optimizer, str) else name
    if (ours := spec.config.model.optimizer.name) not in theirs:
        raise UserError(
            f"{source} was trained with {' or '.join(theirs)}, not {ours}. Use that optimizer, or "
            "take only the weights with model.pretrained."
        )
    _load_state(learner, init, source, ("optimizer/", "average/", "lookahead/", "loss_scale/"))
    if init.metadata.class_names not in (None, spec.class_names):
        raise UserError(
            f"{source} has other classes: {listing(init.metadata.class_names)}. Use "
            "model.pretrained, which keeps what it can of the last layer."
        )
    log.info(f"Going on from {init.path}, at epoch {init.metadata.epoch:g}.")


def _load_state(
    learner: Learner, checkpoint: Checkpoint, source: str, prefixes: tuple[str, ...]
) -> None:
    """The weights, and the rest of the state by prefix. Hooks that it lacks start afresh."""
    tensors = {name.removeprefix("resumed/"): v for name, v in decode(checkpoint.files).items()}
    raw = {name: value for name, value in tensors.items() if name.startswith("model/")}
    weights.load_weights(learner.network, inference_weights(raw), source)
    for hook in learner.state.hooks:
        hook.start()
    learner.state.assign(
        {k: v for k, v in tensors.items() if k.startswith(prefixes) and k not in raw}
    )
