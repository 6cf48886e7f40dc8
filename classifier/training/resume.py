"""Whether a job is the experiment that its run directory holds, and that its peers have."""

import json

import numpy as np

from classifier.config import changes
from classifier.config.experiment import ExperimentConfig
from classifier.data import manifest
from classifier.data.examples import Examples
from classifier.data.reading import BadImages
from classifier.data.splits import load_splits
from classifier.errors import UserError, listing
from classifier.runs.checkpoints import Checkpoint
from classifier.runs.directory import RunDirectory
from classifier.runs.record import Record
from classifier.training import pretrained
from classifier.training.job import Job
from classifier.training.plan import Plan, make_plan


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
        splits = load_splits(*datasets, known, config.unlabelled_dataset)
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
        datasets = (train, config.validation_dataset, config.test_dataset)
        now = load_splits(*datasets, known, config.unlabelled_dataset)
    except BadImages as bad:
        return listing(bad.problems)
    except UserError as error:
        return str(error)
    for name, examples in splits.items():
        if name in now and manifest.fingerprint(now[name]) != plan.record.data[name]:
            return manifest.describe_change(manifest.encode(examples), now[name])
    return None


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
