"""Where a job starts: the run's own checkpoint, an init checkpoint, pretrained or fresh weights."""

import json
import logging
from typing import Any

import numpy as np

from classifier.config import changes
from classifier.config.experiment import ExperimentConfig
from classifier.data import manifest
from classifier.data.examples import Examples
from classifier.data.reading import BadImages
from classifier.data.splits import load_splits
from classifier.errors import UserError, listing
from classifier.models import weights
from classifier.runs.checkpoints import Checkpoint
from classifier.runs.directory import RunDirectory, find_checkpoint
from classifier.runs.record import Record
from classifier.runs.recovery import recover
from classifier.runs.tensors import inference_weights
from classifier.training import pretrained
from classifier.training.job import Job
from classifier.training.plan import Plan, make_plan
from classifier.training.state import Progress
from classifier.training.step import Learner

log = logging.getLogger(__name__)


def plan_run(
    job: Job, config: ExperimentConfig
) -> tuple[Plan, dict[str, Examples], Checkpoint | None]:
    """Reads the data and, on a first start, the pretrained weights.

    Refuses to go on with a run, or beside a worker, of another experiment.
    """
    team, run = job.team, job.run
    stored = team.from_chief(lambda: run.record().encode().decode() if _has_state(run) else None)
    earlier = Record.decode(stored, run.path) if stored else None
    borrowed = origin = None
    if name := config.model.pretrained:
        if earlier and earlier.config.model.pretrained == name:
            origin = earlier.pretrained
        elif borrowed := job.checkpoint_from_chief(lambda: pretrained.fetch(name)):
            origin = borrowed.metadata["origin"]
    with team.together():
        config = pretrained.adopt(config, origin) if origin else config
        known = manifest.known_facts(run.manifests() if team.is_chief else [])
        datasets = (config.train_dataset, config.validation_dataset, config.test_dataset)
        splits = load_splits(*datasets, known)
        plan = make_plan(config, splits, job.strategy.num_replicas_in_sync, earlier, origin)
        if earlier and team.is_chief:
            _check_same_experiment(run, earlier, plan.record, splits)
    mine = json.loads(json.dumps(_shared_by_workers(job, plan), default=str))
    chiefs = team.from_chief(lambda: mine)
    with team.together():
        if found := changes.differences(chiefs, mine):
            raise UserError(
                f"worker {team.index} differs from the chief in {listing(found, 5)}. Give every "
                "worker the same config and data."
            )
    return plan, splits, borrowed


def find_data_change(plan: Plan, splits: dict[str, Examples]) -> str | None:
    config, known = plan.config, np.concatenate([examples.facts for examples in splits.values()])
    try:
        train = config.train_dataset
        if splits["train"].is_encoded and not splits["train"].shards:  # a whole class may be gone
            train = train.replace(num_classes=None)
        now = load_splits(train, config.validation_dataset, config.test_dataset, known)
    except BadImages as bad:
        return listing(bad.problems)
    except UserError as error:
        return str(error)
    for name, examples in splits.items():
        if name in now and manifest.fingerprint(now[name]) != plan.record.data[name]:
            return manifest.describe_change(manifest.encode(examples), now[name])
    return None


def find_start(
    job: Job, plan: Plan, borrowed: Checkpoint | None
) -> tuple[Plan, Checkpoint | None, Checkpoint | None]:
    """The run's own newest checkpoint, or else the one that it is to start from, if any."""
    run, config = job.run, plan.config
    own = job.checkpoint_from_chief(lambda: recover(run, plan.record) if run.is_run else None)
    if own:
        return plan, own, None
    if not (path := config.train.init_checkpoint):
        if (name := config.model.pretrained) and not borrowed:
            borrowed = job.checkpoint_from_chief(lambda: pretrained.fetch(name))
        return plan, None, borrowed
    try:
        init = job.checkpoint_from_chief(lambda: find_checkpoint(path))
    except UserError as error:
        raise UserError(f"train.init_checkpoint: {error}") from None
    assert init
    step = init.step * plan.timeline.steps_per_epoch // init.metadata["steps_per_epoch"]
    if step >= plan.timeline.total_steps:
        raise UserError(
            f"train.epochs: is {plan.timeline.epochs}, but {init.path} is already at epoch "
            f"{init.metadata['epoch']:g}. Raise it: it counts that run's epochs too."
        )
    rate_batch = init.metadata["rate_batch"] if config.train.freeze_lr else plan.record.global_batch
    return plan.starting_from(step, rate_batch), None, init


def restore(
    job: Job, learner: Learner, own: Checkpoint | None, other: Checkpoint | None
) -> Progress:
    plan, state = learner.plan, learner.state
    if own:
        _load_state(learner, own, own.path, ("",))
        log.info(f"Resuming at step {own.step:,} (epoch {own.metadata['epoch']:g}).")
        _warn_of_other_bits(job, plan, own.metadata)
        return Progress(**own.metadata["progress"])
    if other and plan.config.train.init_checkpoint:
        _continue_from(learner, other)
        log.info(f"Going on from {other.path}, at epoch {other.metadata['epoch']:g}.")
        return Progress(plan.record.first_step)
    if other:
        start_from(learner, other)
    for hook in state.hooks:
        hook.start()
    return Progress(0)


def start_from(learner: Learner, borrowed: Checkpoint) -> None:
    """Published weights name no classes, so their head is kept if it has the right size."""
    is_kept = weights.load_pretrained(
        learner.network,
        inference_weights(borrowed.tensors()),
        f"model.pretrained: {borrowed.path}",
        may_keep_head=borrowed.metadata["class_names"] in (None, learner.plan.record.class_names),
    )
    log.info(f"Starting from {borrowed.path}, with {'its' if is_kept else 'a new'} last layer.")


def _has_state(run: RunDirectory) -> bool:
    """A run that saved nothing has nothing to lose, and may start as another experiment."""
    if not run.is_run:
        return False
    is_finished = run.summary().get("status") == "finished"
    steps = run.checkpoints.steps()
    return (
        is_finished
        or bool(run.record().saved_step)
        or any(map(run.checkpoints.is_committed, steps))
    )


def _check_same_experiment(
    run: RunDirectory, old: Record, new: Record, splits: dict[str, Examples]
) -> None:
    found = []
    for name in old.data | new.data:
        if name not in old.data or name not in new.data:
            found.append(f"{name} data: {'added' if name in new.data else 'removed'}")
        elif old.data[name] != new.data[name]:
            found.append(
                f"{name} data: {manifest.describe_change(run.manifest(name), splits[name])}"
            )
    found += changes.experiment_changes(old.config, new.config)
    if found:
        raise UserError(
            f"{run.shown}: holds another experiment. These differ:\n  "
            + "\n  ".join(found[:12])
            + "\n"
            "Choose a new model_dir; or use --restart, which sets the old run aside; or go on from "
            "its weights in a new model_dir with train.init_checkpoint."
        )


def _shared_by_workers(job: Job, plan: Plan) -> dict[str, object]:
    """The experiment, and what decides when the workers communicate."""
    also = ("evaluation.", "train.checkpoint.", "train.time_history.", "train.tensorboard.profile")
    timing = {
        key: value
        for key, value, _ in plan.config.leaves()
        if key.startswith(also) or key.endswith("batch_size") or key == "export.checkpoint"
    }
    devices = {
        "runtime.precision": job.precision,
        "train.steps_per_loop": job.steps_per_loop,
        "train.accumulation_steps": plan.accumulation_steps,
    }
    data = {f"{name} data": fingerprint[:8] for name, fingerprint in plan.record.data.items()}
    return data | changes.fixed_values(plan.config) | timing | devices


def _continue_from(learner: Learner, init: Checkpoint) -> None:
    source, record = f"train.init_checkpoint: {init.path}", learner.plan.record
    theirs, ours = init.metadata["optimizer"], record.config.model.optimizer.name
    if theirs != ours:
        raise UserError(
            f"{source} was trained with {theirs}, not {ours}. Use that optimizer, or take only the "
            "weights with model.pretrained."
        )
    _load_state(learner, init, source, ("optimizer/", "average/", "lookahead/", "loss_scale/"))
    if init.metadata["class_names"] != record.class_names:
        raise UserError(
            f"{source} has other classes: {listing(init.metadata['class_names'])}. Use "
            "model.pretrained, which makes a new last layer."
        )


def _load_state(
    learner: Learner, checkpoint: Checkpoint, source: str, prefixes: tuple[str, ...]
) -> None:
    """The weights, and the rest of the state by prefix. Hooks that it lacks start afresh."""
    tensors = checkpoint.tensors()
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
