"""`classifier.train_and_eval`."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from classifier.config.experiment import ExperimentConfig
from classifier.data.batching.order import DataStage
from classifier.data.batching.pipeline import Pipeline, make_pipelines
from classifier.data.prepared import PreparedData
from classifier.data.splits import Splits
from classifier.errors import UserError
from classifier.evaluation.evaluator import Evaluator
from classifier.evaluation.shipped import warnings_of
from classifier.garden.stats import with_stats
from classifier.loading import as_config
from classifier.methods.distillation import has_fixed_views, in_one_pool
from classifier.methods.self_training import in_stages
from classifier.models.kernels.choice import speed_up
from classifier.planning.notices import give_notices
from classifier.planning.plan import Plan, network_of
from classifier.planning.pretrained import Pretrained
from classifier.runs.metadata import HostState
from classifier.runs.tensors import inference_weights
from classifier.runtime import hardware
from classifier.runtime.failures import changed_image
from classifier.training import resume, teaching
from classifier.training.callbacks import user_callbacks
from classifier.training.display import Display, announce
from classifier.training.finish import (
    check_can_finish,
    check_new_targets,
    finish,
    leave_unfinished,
    summary_if_done,
)
from classifier.training.job import start_job
from classifier.training.loop import Loop
from classifier.training.model_checks import check_model
from classifier.training.start import Resume, find_start, restore, with_fitted_head
from classifier.training.step import Learner
from classifier.training.writer import RunWriter

log = logging.getLogger(__name__)


def train_and_eval(
    config: ExperimentConfig | Mapping[str, Any],
    strategy: tf.distribute.Strategy | None = None,
    callbacks: Sequence[tf_keras.callbacks.Callback] = (),
    *,
    restart: bool = False,
    data: Any = None,
    _prepared: PreparedData | None = None,  # which several of our own runs may share
    _finishes: bool = True,  # or it saves after the last step, and returns its validation scores
) -> dict[str, Any]:
    """Trains, or goes on training, then exports. Returns `summary.json` and Garden's `stats`.

    `data` is a DataFrame of paths and labels, a pair of arrays, or a dict of either by split.
    A mistake in the config, data or run directory is a ValueError. After a signal or at
    `train.max_minutes` the run is saved, and SystemExit is raised with the command's exit status.
    """
    config = as_config(config, has_data=data is not None)
    with start_job(config, strategy, restart) as job:
        prepared, workers = _prepared or PreparedData(), job.workers
        plan, splits, fetched = resume.plan_run(job, config, prepared, data)
        plan, start = find_start(job, plan, fetched)
        if summary := workers.from_chief(functools.partial(summary_if_done, job, plan, start)):
            log.info(f"{job.run.shown} has already finished: there is nothing to train.")
            return _result(plan, summary)
        with workers.together():
            check_can_finish(job, plan)
            learner = compile_learner(job.strategy, plan, job.precision, job.steps_per_loop)
            announce(job, plan, splits, learner.keras_model.count_params())
            give_notices(plan, splits, not isinstance(start, Resume), is_stage=not _finishes)
            check_model(learner)
            users = user_callbacks(learner, callbacks)
        pipelines = make_pipelines(plan.config.datasets, splits, prepared.decoded)
        evaluator = Evaluator(job.strategy, plan.spec, pipelines)
        if isinstance(start, Pretrained) and plan.config.model.finetune.fit_head:
            fit = functools.partial(with_fitted_head, start, plan, evaluator)
            start, feature_precision = workers.from_chief(fit)
            evaluator.spec = dataclasses.replace(plan.spec, feature_precision=feature_precision)
            plan = dataclasses.replace(plan, spec=evaluator.spec)
        if plan.spec.teacher and not isinstance(start, Resume):
            learner.state.assign(
                workers.from_chief(lambda: teaching.teachers_state(plan.spec, splits))
            )
        with workers.together():
            host = restore(learner, start, job.hardware)
        if host.is_finished(plan.timeline.total_steps):
            check_new_targets(job, evaluator)
        writer = RunWriter(job, plan, learner.state, host)
        with workers.together():
            writer.begin(splits, isinstance(start, Resume), job.is_restart)
        del start, fetched  # their bytes are as large as the whole state
        with writer.until_any_ending():
            display = Display(plan)
            loop = Loop(learner, evaluator, writer, display, users, workers, job.stop, job.deadline)
            with _naming_bad_data(loop, splits):
                with workers.together():
                    _keep_features(learner, evaluator, host, _finishes)
                with display:
                    loop.run(lambda: _batches(learner, evaluator, host))
                    if not _finishes:
                        return leave_unfinished(job, loop)
                    summary = finish(job, loop)
        return _result(plan, summary, loop.watch.line_times)


def compile_learner(
    strategy: tf.distribute.Strategy,
    plan: Plan,
    precision: str,
    steps_per_loop: int = 1,
    device: str | None = None,
) -> Learner:
    """`device` is the kind that the step is meant for, if that is not the strategy's own."""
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
    learner.distribute_reduction_method = "first"  # the step has already reduced its logs
    return learner


def _result(
    plan: Plan, summary: dict[str, Any], times: Sequence[tuple[int, float]] = ()
) -> dict[str, Any]:
    entries = [each for each in (summary["best"], summary["validation"]) if each]
    exported = [each for each in entries if "warnings" in each] or entries
    scores = {"validation": exported[0] if exported else None, "test": summary.get("test")}
    warnings = [*plan.spec.warnings, *summary.get("decision", {}).get("warnings", ())]
    for split, found in scores.items():
        warnings += warnings_of(plan.spec, plan.task, split, found) if found else ()
    for warning in dict.fromkeys(warnings):
        log.warning(warning)
    return with_stats(summary, plan.spec.first_step, times)


def _keep_features(
    learner: Learner, evaluator: Evaluator, host: HostState, scores_test: bool
) -> None:
    plan, state = learner.plan, learner.state
    if any(method.needs_images for method in state.methods) or not evaluator.can_keep_features():
        return
    if not plan.config.only_fits_head:
        log.info("The backbone is frozen, so each image needs its features once.")
    scores = not plan.config.evaluation.skip_eval
    trains = not host.is_finished(plan.timeline.total_steps)
    is_needed = {
        "train": trains,
        "unlabelled": trains,
        "validation": scores,
        "test": scores and scores_test,
    }
    splits = filter(is_needed.get, evaluator.pipelines)
    evaluator.keep_features(inference_weights(state.tensors("model/")), splits)


def _batches(
    learner: Learner, evaluator: Evaluator, host: HostState
) -> tf.distribute.DistributedDataset:
    plan = learner.plan
    pipeline, stages = evaluator.pipelines["train"], list[DataStage]()
    if unlabelled := evaluator.pipelines.get("unlabelled"):
        pair, features = (
            (pipeline.examples, unlabelled.examples),
            [pipeline.features, unlabelled.features],
        )
        examples, stages = (
            in_stages(*pair, plan.timeline) if plan.config.self_trains else in_one_pool(*pair)
        )
        pipeline = Pipeline(examples, pipeline.options)
        if kept := [each for each in features if each is not None]:
            pipeline.features = np.concatenate(kept)
    if plan.spec.teacher and has_fixed_views(pipeline.options):
        state = learner.state.tensors(teaching.PREFIX)
        logits = teaching.teachers_logits(evaluator.strategy, plan.spec, state, pipeline.examples)
        pipeline.extras = {"teacher_logits": logits}
    make = functools.partial(
        pipeline.for_training,
        stages=stages,
        seed=plan.config.seed,
        batch=plan.spec.global_batch,
        first_step=host.step,
    )
    return evaluator.strategy.distribute_datasets_from_function(make)


@contextlib.contextmanager
def _naming_bad_data(loop: Loop, splits: Splits) -> Iterator[None]:
    """TensorFlow doesn't say which file it failed on, so the changed ones are read again."""
    try:
        yield
    except tf.errors.OpError as error:
        change = resume.find_data_change(loop.plan, splits) or changed_image(error)
        if change is None:
            raise
        if loop.is_between_steps:
            loop.writer.save()
        raise UserError(
            f"the data changed during the run. Put it back, and run the same command: {change}"
        ) from None
