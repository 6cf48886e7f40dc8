"""`classifier.train_and_eval`."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf
import tf_keras

from classifier.config.experiment import ExperimentConfig
from classifier.data.examples import Examples
from classifier.data.order import Stage
from classifier.data.pipeline import Pipeline
from classifier.errors import Stopped, UserError
from classifier.garden.stats import with_stats
from classifier.methods.self_training import in_stages
from classifier.models import kernel_gradients
from classifier.models.factory import build_network
from classifier.runtime import hardware
from classifier.training import resume, start
from classifier.training.callbacks import user_callbacks
from classifier.training.display import Display, announce
from classifier.training.evaluator import Evaluator
from classifier.training.finish import finish, summary_if_done
from classifier.training.job import Job, start_job
from classifier.training.loop import Loop
from classifier.training.model_checks import check_model
from classifier.training.notices import give_notices
from classifier.training.plan import Plan
from classifier.training.recorder import Recorder
from classifier.training.step import Learner

log = logging.getLogger(__name__)


def train_and_eval(
    config: ExperimentConfig,
    strategy: tf.distribute.Strategy | None = None,
    callbacks: Sequence[tf_keras.callbacks.Callback] = (),
    *,
    restart: bool = False,
) -> dict[str, Any]:
    """Trains, or goes on training, then exports. Returns `summary.json` and Garden's `stats`.

    A mistake in the config, data or run directory is a ValueError. After a signal or at
    `train.max_minutes` the run is saved, and SystemExit is raised with the command's exit status.
    """
    with start_job(config, strategy, restart) as job:
        plan, splits, other = resume.plan_run(job, config)
        plan, own, other = start.find_start(job, plan, other)
        if summary := job.team.from_chief(lambda: summary_if_done(job, plan, own)):
            log.info(f"{job.run.shown} has already finished: there is nothing to train.")
            return with_stats(summary, plan.record.first_step)

        with job.team.together():
            learner = compile_learner(job.strategy, plan, job.precision, job.steps_per_loop)
            announce(job, plan, splits, learner.network.count_params())
            give_notices(plan, splits, is_first_start=own is None)
            check_model(learner)
            users = user_callbacks(learner, callbacks)
            progress = start.restore(job, learner, own, other)
        recorder = Recorder(job, plan, learner.state, progress)
        with job.team.together():
            recorder.begin(splits, is_resumed=own is not None)
        own = other = None  # their bytes are as large as the whole state

        with _summary_of_any_ending(recorder), Display(plan) as display:
            evaluator = Evaluator(job.strategy, plan.record, splits)
            loop = Loop(learner, evaluator, recorder, display, users)
            with _naming_bad_data(loop, splits):
                loop.run(_batches(job, loop))
                return with_stats(finish(job, loop), plan.record.first_step, loop.watch.line_times)


def compile_learner(
    strategy: tf.distribute.Strategy,
    plan: Plan,
    precision: str,
    steps_per_loop: int = 1,
    device: str | None = None,
) -> Learner:
    """`device` is the kind that the step is meant for, if that is not the strategy's own."""
    config, shape, classes = plan.config, plan.preprocessing.shape, len(plan.record.class_names)
    with strategy.scope():
        network = build_network(config.model, shape, classes, seed=config.seed, precision=precision)
        kernel_gradients.speed_up(network, device or hardware.device_type(strategy), precision)
        learner = Learner(network, plan, precision)
        learner.compile(
            learner.state.optimizer.for_keras,
            steps_per_execution=steps_per_loop,
            run_eagerly=config.runtime.run_eagerly,
        )
    learner.distribute_reduction_method = "first"  # the step has already reduced its logs
    return learner


def _batches(job: Job, loop: Loop) -> tf.distribute.DistributedDataset:
    evaluator, plan = loop.evaluator, loop.plan
    needs_images = any(method.needs_images for method in loop.learner.state.methods)
    is_finished = loop.progress.is_finished(plan.timeline.total_steps)
    if not (needs_images or is_finished) and evaluator.can_keep_features():
        log.info("The backbone is frozen: computing each image's features once.")
        evaluator.keep_features(loop.learner.state.tensors("model/"))
    pipeline, stages = evaluator.pipelines["train"], list[Stage]()
    if unlabelled := evaluator.pipelines.get("unlabelled"):
        examples, stages = in_stages(pipeline.examples, unlabelled.examples, plan.timeline)
        pipeline = Pipeline(examples, pipeline.options)
    make = functools.partial(
        pipeline.for_training,
        stages=stages,
        seed=plan.config.seed,
        batch=plan.record.global_batch,
        first_step=loop.progress.step,
    )
    return job.strategy.distribute_datasets_from_function(make)


@contextlib.contextmanager
def _naming_bad_data(loop: Loop, splits: dict[str, Examples]) -> Iterator[None]:
    """TensorFlow doesn't say which file it failed on, so the changed ones are read again."""
    try:
        yield
    except tf.errors.OpError:
        change = resume.find_data_change(loop.plan, splits)
        if change is None:
            raise
        if loop.is_between_steps:
            loop.recorder.save()
        raise UserError(
            f"the data changed during the run. Put it back, and run the same command: {change}"
        ) from None


@contextlib.contextmanager
def _summary_of_any_ending(recorder: Recorder) -> Iterator[None]:
    try:
        yield
    except Stopped:
        recorder.end_unfinished(recorder.summary("stopped"))
        if step := recorder.record.saved_step:
            log.info(f"Stopped, with step {step:,} saved. Run the same command to go on.")
        else:
            log.info(f"Stopped at step {recorder.progress.step:,}.")
        raise
    except Exception as error:
        recorder.end_unfinished(recorder.summary("failed", error=str(error)[:1000]))
        raise
    finally:
        recorder.writer.close()  # nothing is written once the lock is let go
