"""Implements `classifier.train_and_eval`, which takes a run from its config to its export."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from classifier.config.experiment import ExperimentConfig
from classifier.data.batching.order import DataStage
from classifier.data.batching.pipeline import Pipeline, make_pipelines
from classifier.data.prepared import PreparedData
from classifier.data.splits import Splits
from classifier.errors import UserError
from classifier.evaluation.evaluator import Evaluator
from classifier.evaluation.shipped import warnings_of
from classifier.garden.stats import with_stats
from classifier.inference.encoder import JoinedFeatures
from classifier.inference.out_of_fold import OutOfFold
from classifier.loading import as_config
from classifier.methods.distillation import has_fixed_views, pool_with_unlabelled
from classifier.methods.self_training import make_self_training_stages
from classifier.models.kernels.choice import speed_up
from classifier.planning.notices import give_notices
from classifier.planning.plan import Plan, network_of
from classifier.planning.pretrained import Pretrained
from classifier.runs import mlflow_sink
from classifier.runs.metadata import HostState
from classifier.runs.tensors import inference_weights
from classifier.runtime import hardware
from classifier.runtime.failures import changed_image
from classifier.training import resume, teaching
from classifier.training.callbacks import make_user_callbacks
from classifier.training.display import Display, announce
from classifier.training.finish import (
    check_can_export,
    check_new_targets,
    finish,
    leave_unfinished,
    summary_if_done,
)
from classifier.training.job import start_job
from classifier.training.loop import Loop
from classifier.training.model_checks import check_model
from classifier.training.start import RandomInit, Resume, find_start, restore, with_fitted_head
from classifier.training.step import Learner
from classifier.training.writer import RunWriter

log = logging.getLogger(__name__)


def train_and_eval(
    config: ExperimentConfig | Mapping[str, Any],
    strategy: tf.distribute.Strategy | None = None,
    callbacks: Sequence[Any] = (),  # of Keras 3 or of tf_keras
    *,
    restart: bool = False,
    data: Any = None,
    _prepared: PreparedData | None = None,  # data that several runs of one workflow share
    _finishes: bool = True,  # False: stop after the last step, and return the validation scores
    _for_auto: bool = False,  # True: `auto` has described the data, and may own the directory
) -> dict[str, Any]:
    """Trains a model, or resumes a stopped run, and then scores and exports the model.

    Returns the contents of `summary.json`, together with the keys of Model Garden's `stats`.
    `data` is a DataFrame of paths and labels, a pair of arrays, or a dict of either by split.
    A mistake in the config, data or run directory raises a ValueError. After a signal or at
    `train.max_minutes` the run is saved, and SystemExit is raised with the command's exit status.
    """
    config = as_config(config, has_data=data is not None)
    mlflow_sink.require_installed(config.tracking)
    with start_job(config, strategy, restart, _for_auto) as job:
        prepared = _prepared or PreparedData()
        workers = job.workers
        plan, splits, fetched = resume.plan_run(job, config, prepared, data)
        plan, start = find_start(job, plan, fetched)
        is_resumed = isinstance(start, Resume)
        if summary := workers.from_chief(functools.partial(summary_if_done, job, plan, start)):
            log.info(f"{job.run.shown} has already finished: there is nothing to train.")
            if workers.is_chief and isinstance(start, Resume):
                mlflow_sink.catch_up(job.run, plan.config, start.checkpoint.metadata.progress.lines)
            _log_final_warnings(plan, summary)
            return with_stats(summary, plan.spec.first_step, ())

        with workers.together():
            check_can_export(job, plan)
            learner = compile_learner(job.strategy, plan, job.precision, job.steps_per_loop)
            announce(job, plan, splits, learner.keras_model.count_params())
            give_notices(plan, splits, is_first_start=not (is_resumed or _for_auto))
            check_model(learner)
            user_callbacks = make_user_callbacks(learner, callbacks)
        pipelines = make_pipelines(plan.config.datasets, splits, prepared.decoded)
        evaluator = Evaluator(job.strategy, plan.spec, pipelines)

        if isinstance(start, Pretrained | RandomInit) and plan.config.model.finetune.fit_head:
            fit = functools.partial(with_fitted_head, start, plan, evaluator, prepared.fitted_heads)
            start, feature_precision, evaluator.out_of_fold = workers.from_chief(fit)
            evaluator.spec = dataclasses.replace(plan.spec, feature_precision=feature_precision)
            plan = dataclasses.replace(plan, spec=evaluator.spec)
        elif plan.spec.is_cross_validated:
            evaluator.out_of_fold = workers.from_chief(lambda: OutOfFold.stored(job.run))
        if plan.spec.teacher and not is_resumed:
            learner.state.assign(
                workers.from_chief(lambda: teaching.load_teacher_weights(plan.spec, splits))
            )
        with workers.together():
            host = restore(learner, start, job.hardware)
        if host.is_finished(plan.timeline.total_steps):
            check_new_targets(job, evaluator)

        writer = RunWriter(job, plan, learner.state, host)
        with workers.together():
            writer.begin(splits, is_resumed, job.is_restart, evaluator.out_of_fold, _finishes)
        del start, fetched  # Each may hold as many bytes as the whole training state.
        with writer.recording_interruptions():
            display = Display(plan)
            loop = Loop(
                learner, evaluator, writer, display, user_callbacks, workers, job.stop, job.deadline
            )
            with _explaining_changed_data(loop, splits):
                with workers.together():
                    _precompute_frozen_features(learner, evaluator, host, scores_test=_finishes)
                with display:
                    loop.run(lambda: _training_batches(learner, evaluator, host))
                    if not _finishes:
                        return leave_unfinished(job, loop)
                    summary = finish(job, loop)
        _log_final_warnings(plan, summary)
        return with_stats(summary, plan.spec.first_step, loop.stopwatch.log_timestamps)


def compile_learner(
    strategy: tf.distribute.Strategy,
    plan: Plan,
    precision: str,
    steps_per_loop: int = 1,
    device: str | None = None,
) -> Learner:
    """Builds the plan's network and training state under `strategy`, and compiles them for `fit`.

    `device` is the device type to build the step for, such as "TPU". The default is the strategy's.
    """
    device = device or hardware.device_type(strategy)
    with strategy.scope():
        network = network_of(plan.spec, precision)
        speed_up(network, device, precision)
        learner = Learner(network, plan, precision, device)
        learner.steps_per_loop = steps_per_loop
        learner.compile(
            learner.state.optimizer.for_keras,
            steps_per_execution=steps_per_loop,
            run_eagerly=plan.config.runtime.run_eagerly,
        )
    learner.distribute_reduction_method = "first"  # The step has already reduced its logs.
    return learner


def _log_final_warnings(plan: Plan, summary: dict[str, Any]) -> None:
    """Logs each warning about the finished model, its decision rules and its scores once."""
    entries = [entry for entry in (summary["best"], summary["validation"]) if entry]
    # Only an entry of the exported checkpoint has a `warnings` key, and that entry is preferred.
    entries = [entry for entry in entries if "warnings" in entry] or entries
    scores_by_split = {"validation": entries[0] if entries else None, "test": summary.get("test")}
    warnings = [*plan.spec.warnings, *summary.get("decision", {}).get("warnings", ())]
    for split, scores in scores_by_split.items():
        if scores:
            warnings += warnings_of(plan.spec, plan.task, split, scores)
    for warning in dict.fromkeys(warnings):
        log.warning(warning)


def _precompute_frozen_features(
    learner: Learner, evaluator: Evaluator, host: HostState, scores_test: bool
) -> None:
    """Replaces images with their features in the splits that this job uses, if those are fixed."""
    plan = learner.plan
    state = learner.state
    if any(method.needs_images for method in state.methods) or not evaluator.can_cache_features():
        return
    if not plan.config.only_fits_head:
        log.info("The backbone is frozen, so the run computes each image's features once.")
    evaluates = not plan.config.evaluation.skip_eval
    trains = not host.is_finished(plan.timeline.total_steps)
    is_needed = {
        "train": trains,
        "unlabelled": trains,
        "validation": evaluates,
        "test": evaluates and scores_test,
    }
    splits = [split for split in evaluator.pipelines if is_needed.get(split)]
    evaluator.cache_features(inference_weights(state.tensors("model/")), splits)


def _training_batches(
    learner: Learner, evaluator: Evaluator, host: HostState
) -> tf.distribute.DistributedDataset:
    """Returns the endless training dataset from the current step, with any unlabelled data."""
    plan = learner.plan
    pipeline = evaluator.pipelines["train"]
    stages: list[DataStage] = []
    if unlabelled := evaluator.pipelines.get("unlabelled"):
        labelled = pipeline
        if plan.config.self_trains:
            examples, stages = make_self_training_stages(
                labelled.examples, unlabelled.examples, plan.timeline
            )
        else:
            examples, stages = pool_with_unlabelled(labelled.examples, unlabelled.examples)
        pipeline = Pipeline(examples, labelled.options)
        parts = [labelled.features, unlabelled.features]
        features = [part for part in parts if isinstance(part, JoinedFeatures)]
        if len(features) == len(parts):
            pipeline.features = JoinedFeatures.concatenated(features)
    if plan.spec.teacher and has_fixed_views(pipeline.options):
        teacher_weights = learner.state.tensors(teaching.TEACHER_PREFIX)
        logits = teaching.compute_teacher_logits(
            evaluator.strategy, plan.spec, teacher_weights, pipeline.examples
        )
        pipeline.extras = {"teacher_logits": logits}
    make_dataset = functools.partial(
        pipeline.for_training,
        stages=stages,
        seed=plan.config.seed,
        batch=plan.spec.global_batch,
        first_step=host.step,
    )
    return evaluator.strategy.distribute_datasets_from_function(make_dataset)


@contextlib.contextmanager
def _explaining_changed_data(loop: Loop, splits: Splits) -> Iterator[None]:
    """Turns a TensorFlow error that changed data has caused into a UserError that names the files.

    TensorFlow does not say which file it failed on, so the changed files are read again. The state
    is saved first if no step was under way.
    """
    try:
        yield
    except tf.errors.OpError as error:
        change = resume.find_data_change(loop.plan, splits) or changed_image(error)
        if change is None:
            raise
        if loop.is_between_steps:
            loop.writer.save()
        raise UserError(
            "the data changed during the run. Restore the original data, and run the same command "
            f"again. The change: {change}"
        ) from None
