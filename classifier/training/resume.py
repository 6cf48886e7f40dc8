"""Whether a job is the experiment that its run directory holds, and that its peers have."""

import json
from typing import Any

import numpy as np

from classifier.config import changes
from classifier.config.experiment import ExperimentConfig
from classifier.config.user_code import search_also
from classifier.data import manifest
from classifier.data.examples import Examples
from classifier.data.prepared import PreparedData
from classifier.data.sources.context import BadImages
from classifier.data.sources.packed import PackedShards
from classifier.data.splits import Splits, load_splits
from classifier.data.stored import Stored
from classifier.errors import UserError, listing
from classifier.planning import pretrained
from classifier.planning.plan import Plan, make_plan
from classifier.planning.pretrained import Pretrained
from classifier.runs.directory import RunDirectory
from classifier.runs.spec import RunSpec
from classifier.runtime.devices import tpu
from classifier.training.job import Job


class OtherExperiment(UserError):
    """The run directory holds a run with another config or other data."""


def plan_run(
    job: Job, config: ExperimentConfig, data: PreparedData, given: Any
) -> tuple[Plan, Splits, Pretrained | None]:
    """Reads the data and, on a first start, the pretrained weights.

    Refuses to go on with a run, or beside a worker, of another experiment.
    """
    workers, run = job.workers, job.run
    earlier = workers.from_chief(
        lambda: run.spec() if not job.is_restart and _has_state(run) else None
    )
    if earlier and earlier.import_root:
        search_also(earlier.import_root, is_last_resort=True)
    stored = workers.from_chief(lambda: Stored.of(run, earlier)) if earlier else None
    borrowed = origin = None
    if name := config.model.pretrained:
        if earlier and earlier.config.model.pretrained == name:
            origin = earlier.pretrained
        else:
            borrowed = workers.from_chief(lambda: pretrained.fetch(name))
            origin = borrowed.origin
    with workers.together():
        config = pretrained.adopt(config, origin) if origin else config
        manifests = run.manifests() if workers.is_chief else []
        splits = data.read(config.datasets, manifests, stored, given)
        replicas = job.strategy.num_replicas_in_sync
        plan = make_plan(config, splits, replicas, earlier, origin, splits.stored)
        for examples in splits.values() if job.tpu_name else ():
            if isinstance(examples.shards, PackedShards) and job.tpu_name != "local":
                raise UserError(
                    f"{examples.origin}: a TPU pod cannot read Parquet or WebDataset. Use files or "
                    "records."
                )
            tpu.check_reachable(str(job.tpu_name), "train_dataset.cache_dir", examples.local_file())
        if earlier and workers.is_chief:
            _check_same_experiment(run, earlier, plan.spec, splits)
    mine = json.loads(json.dumps(_shared_by_workers(job, plan), default=str))
    chiefs = workers.from_chief(lambda: mine)
    with workers.together():
        if found := changes.differences(chiefs, mine):
            raise UserError(
                f"worker {workers.index} differs from the chief in {listing(found, 5)}. Give every "
                "worker the same config and data."
            )
    return plan, splits, borrowed


def find_data_change(plan: Plan, splits: Splits) -> str | None:
    config, known = plan.config, np.concatenate([examples.facts for examples in splits.values()])
    try:
        now = load_splits(config.datasets, known, splits.stored, splits.given)
    except BadImages as bad:
        return listing(bad.problems)
    except UserError as error:
        return str(error)
    for name, examples in splits.items():
        if name in now and manifest.fingerprint(now[name]) != plan.spec.data[name]:
            return manifest.describe_change(manifest.encode(examples), now[name])
    return None


def _has_state(run: RunDirectory) -> bool:
    """A run that saved nothing has nothing to lose, and may start as another experiment."""
    if not run.is_run:
        return False
    is_finished = run.summary().get("status") == "finished"
    steps = run.checkpoints.steps()
    return (
        is_finished or bool(run.spec().saved_step) or any(map(run.checkpoints.is_committed, steps))
    )


def _check_same_experiment(
    run: RunDirectory, old: RunSpec, new: RunSpec, splits: dict[str, Examples]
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
        raise OtherExperiment(
            f"{run.shown}: holds another experiment. These differ:\n  "
            + "\n  ".join(found[:12])
            + "\n"
            "Choose a new model_dir; or use --restart, which sets the old run aside; or go on from "
            "its weights in a new model_dir with train.init_checkpoint."
        )


def _shared_by_workers(job: Job, plan: Plan) -> dict[str, object]:
    """The experiment, and what decides when the workers communicate."""
    also = (
        "evaluation.",
        "decision.",
        "train.checkpoint.",
        "train.time_history.",
        "train.tensorboard.profile",
    )
    timing = {
        key: value
        for key, value, _ in plan.config.leaves()
        if key.startswith(also) or key.endswith("batch_size") or key == "export.checkpoint"
    }
    devices = {
        "runtime.precision": job.precision,
        "the rounding of features, by runtime.precision": job.feature_rounding,
        "train.steps_per_loop": job.steps_per_loop,
        "train.accumulation_steps": plan.accumulation_steps,
    }
    data = {f"{name} data": fingerprint[:8] for name, fingerprint in plan.spec.data.items()}
    return data | changes.fixed_values(plan.config) | timing | devices
