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
from classifier.data.pipeline import Pipeline
from classifier.errors import Stopped, UserError
from classifier.models.factory import build_network
from classifier.runs.checkpoints import Checkpoint
from classifier.runs.saved import open_saved
from classifier.serving.export import is_exported, write_export
from classifier.training import resume
from classifier.training.callbacks import user_callbacks
from classifier.training.display import Display, announce
from classifier.training.evaluator import Evaluator
from classifier.training.job import Job, start_job
from classifier.training.loop import Loop
from classifier.training.model_checks import check_model
from classifier.training.plan import Plan, give_notices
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
    """Trains, or goes on training, then exports. Returns what `summary.json` holds.

    A mistake in the config, data or run directory is a ValueError. After a signal or at
    `train.max_minutes` the run is saved, and SystemExit is raised with the command's exit status.
    """
    with start_job(config, strategy, restart) as job:
        plan, splits = resume.plan_run(job, config)
        plan, own, other = resume.find_start(job, plan)
        if summary := job.team.from_chief(lambda: _summary_if_done(job, plan, own)):
            log.info(f"{job.run.shown} has already finished: there is nothing to train.")
            return summary

        with job.team.together():
            learner = compile_learner(job.strategy, plan, job.precision, job.steps_per_loop)
            announce(job, plan, splits, learner.network.count_params())
            give_notices(plan, splits, is_first_start=own is None)
            check_model(learner)
            users = user_callbacks(learner, callbacks)
            progress = resume.restore(job, learner, own, other)
        recorder = Recorder(job, plan, learner.state, progress)
        with job.team.together():
            recorder.begin(splits, is_resumed=own is not None)
        own = other = None  # their bytes are as large as the whole state

        with _summary_of_any_ending(recorder), Display(plan) as display:
            evaluator = Evaluator(job.strategy, plan.record, splits)
            loop = Loop(learner, evaluator, recorder, display, users)
            with _naming_bad_data(loop, splits):
                loop.run(_batches(job, plan, splits["train"], progress.step))
                return _test_and_export(job, loop)


def compile_learner(
    strategy: tf.distribute.Strategy, plan: Plan, precision: str, steps_per_loop: int = 1
) -> Learner:
    config, shape, classes = plan.config, plan.preprocessing.shape, len(plan.record.class_names)
    with strategy.scope():
        network = build_network(config.model, shape, classes, seed=config.seed, precision=precision)
        learner = Learner(network, plan, precision)
        learner.compile(
            learner.state.optimizer,
            steps_per_execution=steps_per_loop,
            run_eagerly=config.runtime.run_eagerly,
        )
    learner.distribute_reduction_method = "first"  # the step has already reduced its logs
    return learner


def _batches(
    job: Job, plan: Plan, examples: Examples, step: int
) -> tf.distribute.DistributedDataset:
    make = functools.partial(
        Pipeline(examples, plan.config.train_dataset).for_training,
        seed=plan.config.seed,
        batch=plan.record.global_batch,
        first_step=step,
    )
    return job.strategy.distribute_datasets_from_function(make)


def _test_and_export(job: Job, loop: Loop) -> dict[str, Any]:
    """Nothing here changes the state, so a job that is stopped just does all of it again."""
    config, recorder = loop.config, loop.recorder
    chosen = None
    if config.train.callbacks.enable_checkpoint_and_export:
        recorder.save()
        chosen = job.checkpoint_from_chief(lambda: open_saved(job.run)[1])
    tensors = chosen.tensors() if chosen else loop.learner.state.tensors()
    step = chosen.step if chosen else loop.progress.step
    results: dict[str, Any] = {}
    if "test" in loop.evaluator.pipelines and not config.evaluation.skip_eval:
        results["test"] = loop.score("test", tensors) | {"checkpoint_step": step}
        recorder.log({"split": "test", **results["test"]})
    if chosen:
        results["export"] = {"checkpoint": config.export.checkpoint, "step": step}
        with job.team.alone():
            if job.team.is_chief:
                write_export(recorder.record, chosen, job.run / "export")
    if status := job.team.vote(job.stop.exit_status):
        raise Stopped(status)
    summary = recorder.summary("finished", **results)
    with job.team.together():
        recorder.end(summary)
    return summary


def _summary_if_done(job: Job, plan: Plan, own: Checkpoint | None) -> dict[str, Any] | None:
    summary, config = job.run.summary(), plan.config
    has_ended = summary.get("stopped_early") or summary.get("step") == plan.timeline.total_steps
    if summary.get("status") != "finished" or not has_ended:
        return None
    if not config.train.callbacks.enable_checkpoint_and_export:
        return summary
    is_exported_as_asked = summary["export"]["checkpoint"] == config.export.checkpoint
    is_whole = own and own.step == summary["step"] and is_exported(job.run / "export")
    return summary if is_whole and is_exported_as_asked else None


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
