"""Plans a job, and checks that it is the same experiment as its stored run and its peer workers."""

import json
from typing import Any, NamedTuple

import numpy as np

from classifier.config import changes
from classifier.config.experiment import ExperimentConfig
from classifier.config.user_code import add_import_folder
from classifier.data import manifest
from classifier.data.examples import Examples
from classifier.data.prepared import PreparedData
from classifier.data.sources.context import BadImages
from classifier.data.sources.packed import PackedShards
from classifier.data.splits import Splits, load_splits
from classifier.data.stored import Stored
from classifier.errors import UserError, argument, listing
from classifier.models.probe import require_same_model
from classifier.planning import pretrained
from classifier.planning.plan import Plan, make_plan
from classifier.planning.pretrained import Pretrained
from classifier.runs.directory import RunDirectory
from classifier.runs.spec import RunSpec
from classifier.runtime.devices import tpu
from classifier.training.job import Job

_MAX_LISTED_DIFFERENCES = 12
# The keys with these prefixes may change on a resume, but they decide when workers communicate.
_SYNCHRONISING_PREFIXES = (
    "evaluation.",
    "decision.",
    "train.checkpoint.",
    "train.time_history.",
    "train.tensorboard.profile",
)


class OtherExperiment(UserError):
    """Reports that the run directory holds a run with another config or other data."""


class PlannedRun(NamedTuple):
    """Holds a job's plan, and the data and weights that were read to make the plan."""

    plan: Plan
    splits: Splits
    pretrained: Pretrained | None  # None if the config names none, or a resume needs none


def plan_run(
    job: Job, config: ExperimentConfig, prepared: PreparedData, python_data: Any
) -> PlannedRun:
    """Reads the data and, on a run's first start, the pretrained weights, and makes the plan.

    `python_data` is the `data` argument of `train_and_eval`. Raises a UserError if the stored run
    or another worker has a different config or different data.
    """
    workers = job.workers
    run = job.run
    stored_spec = workers.from_chief(
        lambda: run.spec() if not job.is_restart and _has_saved_progress(run) else None
    )
    if stored_spec and stored_spec.import_root:
        add_import_folder(stored_spec.import_root, is_last_resort=True)
    stored_data = workers.from_chief(lambda: Stored.of(run, stored_spec)) if stored_spec else None
    fetched = origin = None
    if name := config.model.pretrained:
        if stored_spec and stored_spec.config.model.pretrained == name:
            origin = stored_spec.pretrained
        else:
            fetched = workers.from_chief(lambda: pretrained.fetch(name))
            origin = fetched.origin
    with workers.together():
        if origin:
            config = pretrained.adopt(config, origin)
        manifests = run.manifests() if workers.is_chief else []
        splits = prepared.read(config.datasets, manifests, stored_data, python_data)
        replicas = job.strategy.num_replicas_in_sync
        plan = make_plan(config, splits, replicas, stored_spec, origin, splits.stored)
        if job.tpu_name:
            _check_tpu_can_read(job.tpu_name, splits)
        if stored_spec and workers.is_chief:
            _check_same_experiment(run, stored_spec, plan.spec, splits)
            require_same_model(stored_spec, run.shown)
        if plan.spec.teacher:
            require_same_model(plan.spec.teacher_spec, "the teacher")
    _check_same_as_chief(job, plan)
    return PlannedRun(plan, splits, fetched)


def find_data_change(plan: Plan, splits: Splits) -> str | None:
    """Reads the data again, and describes how it differs from `splits`, or returns None."""
    known_facts = np.concatenate([examples.facts for examples in splits.values()])
    try:
        current = load_splits(plan.config.datasets, known_facts, splits.stored, splits.given)
    except BadImages as error:
        return listing(error.problems)
    except UserError as error:
        return str(error)
    for name, examples in splits.items():
        if name in current and manifest.fingerprint(current[name]) != plan.spec.data[name]:
            return manifest.describe_change(manifest.encode(examples), current[name])
    return None


def _has_saved_progress(run: RunDirectory) -> bool:
    """Tells whether the run has finished or has ever saved a checkpoint.

    A run that saved nothing has nothing to lose, so another experiment may take its directory.
    """
    if not run.is_run:
        return False
    is_finished = run.summary().get("status") == "finished"
    steps = run.checkpoints.steps()
    return (
        is_finished or bool(run.spec().saved_step) or any(map(run.checkpoints.is_committed, steps))
    )


def _check_tpu_can_read(tpu_name: str, splits: Splits) -> None:
    for examples in splits.values():
        if isinstance(examples.shards, PackedShards) and tpu_name != "local":
            raise UserError(
                f"{examples.origin}: a TPU pod cannot read Parquet or WebDataset. Convert the data "
                "to image files or TFRecords."
            )
        tpu.check_reachable(tpu_name, "train_dataset.cache_dir", examples.local_file())


def _check_same_experiment(
    run: RunDirectory, old: RunSpec, new: RunSpec, splits: dict[str, Examples]
) -> None:
    """Raises OtherExperiment if the data, or a key that a resume must keep, has changed."""
    differences = []
    for name in old.data | new.data:
        if name not in old.data:
            differences.append(f"{name} data: added")
        elif name not in new.data:
            differences.append(f"{name} data: removed")
        elif old.data[name] != new.data[name]:
            change = manifest.describe_change(run.manifest(name), splits[name])
            differences.append(f"{name} data: {change}")
    differences += changes.experiment_changes(old.config, new.config)
    if differences:
        listed = "\n  ".join(differences[:_MAX_LISTED_DIFFERENCES])
        raise OtherExperiment(
            f"{run.shown}: holds another experiment. These differ:\n  {listed}\n"
            f"Choose a new model_dir, or use {argument('restart', True)}, which sets the old run "
            "aside. To continue from the old run's weights, set train.init_checkpoint in a new "
            "model_dir."
        )


def _check_same_as_chief(job: Job, plan: Plan) -> None:
    """Raises on every worker if any worker's settings differ from the chief's."""
    workers = job.workers
    settings = json.loads(json.dumps(_shared_settings(job, plan), default=str))
    chief_settings = workers.from_chief(lambda: settings)
    with workers.together():
        if differences := changes.differences(chief_settings, settings):
            raise UserError(
                f"worker {workers.index} differs from the chief in {listing(differences, 5)}. Give "
                "every worker the same config and data."
            )


def _shared_settings(job: Job, plan: Plan) -> dict[str, object]:
    """Returns what all workers must agree on: the experiment, and when they communicate."""
    timing = {
        key: value
        for key, value, _ in plan.config.leaves()
        if key.startswith(_SYNCHRONISING_PREFIXES)
        or key.endswith("batch_size")
        or key == "export.checkpoint"
    }
    devices = {
        "runtime.precision": job.precision,
        "the rounding of features, by runtime.precision": job.feature_rounding,
        "train.steps_per_loop": job.steps_per_loop,
        "train.accumulation_steps": plan.accumulation_steps,
    }
    data = {f"{name} data": fingerprint[:8] for name, fingerprint in plan.spec.data.items()}
    return data | changes.fixed_values(plan.config) | timing | devices
