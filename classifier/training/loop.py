"""Does the work between train steps: logging, evaluation, saving and stopping.

The whole run is one `fit` on an endless dataset, so the input pipeline never drains. An
"execution" is Keras's term for one call of the train function, which may make several steps.
`Loop` shortens an execution so that it ends on the next step at which some work is due.
"""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tf_keras

from classifier.errors import Stopped
from classifier.evaluation.evaluator import Evaluator
from classifier.evaluation.scores import score
from classifier.runs.tensors import Tensors
from classifier.runtime import private
from classifier.runtime.devices.workers import Workers
from classifier.runtime.signals import StopRequest
from classifier.tasks.records import Outputs, Scores
from classifier.training import model_checks
from classifier.training.display import Display
from classifier.training.state import Diverged
from classifier.training.step import Learner
from classifier.training.stopwatch import Stopwatch
from classifier.training.writer import RunWriter

log = logging.getLogger(__name__)
OUT_OF_TIME = 75  # the exit status EX_TEMPFAIL, which asks a scheduler to run the job again
# Workers also vote with these values. The largest vote wins, and a signal's status is above 128.
_KEEP_TRAINING = 0
_END_EARLY = 1


class Loop(tf_keras.callbacks.Callback):
    """Drives `fit`, and does on the host whatever work is due after each execution."""

    def __init__(
        self,
        learner: Learner,
        evaluator: Evaluator,
        writer: RunWriter,
        display: Display,
        user_callbacks: tf_keras.callbacks.CallbackList,
        workers: Workers,
        stop: StopRequest,
        deadline: float,
    ) -> None:
        super().__init__()
        private.pass_tensors_to(self)
        self.learner = learner
        self.evaluator = evaluator
        self.writer = writer
        self.display = display
        self.user_callbacks = user_callbacks
        self.workers = workers
        self.stop = stop
        self.deadline = deadline
        self.plan = learner.plan
        self.state = learner.state
        self.host = writer.host
        self.config = self.plan.config
        self.timeline = self.plan.timeline
        self.stopwatch = Stopwatch(self.host, self.plan.spec.global_batch)
        evaluation = self.config.evaluation
        self.validates = "validation" in evaluator.pipelines and not evaluation.skip_eval
        self.evaluation_period = evaluation.every_steps or int(
            self.timeline.steps(evaluation.epochs_between_evals)
        )
        self._iterator_setup = contextlib.ExitStack()  # open until `fit` has made its iterator
        self.execution_steps = 0  # the length of the execution that is under way
        self.current_epoch: int | None = None  # None between `on_epoch_end` and `on_epoch_begin`
        self.last_epoch_logs: dict[str, float] = {}
        # The model's outputs by split and step, kept for the best and the latest evaluation.
        self.outputs: dict[tuple[str, int], Outputs] = {}

    def run(self, make_batches: Callable[[], tf.distribute.DistributedDataset]) -> None:
        """Trains to the end of the run, or saves a checkpoint and raises Stopped."""
        batches = None if self._is_finished else make_batches()
        self.learner.stop_training = False
        self.user_callbacks.on_train_begin()
        if not self.host.is_settled:  # The previous job stopped during this step's evaluation.
            if self.host.step > self.plan.spec.first_step:
                self._begin_epoch(self.host.step - 1)
            with self.learner.distribute_strategy.scope():
                self._do_due_work()
            self._save_or_stop_if_due()
        if not self._is_finished:
            steps_left = self.timeline.total_steps - self.host.step
            with self._iterator_setup:
                self._iterator_setup.enter_context(private.parallel_iterators())
                callbacks = tf_keras.callbacks.CallbackList([self], model=self.learner)
                callbacks = private.without_timing_check(callbacks)
                self.learner.fit(
                    batches, steps_per_epoch=steps_left, callbacks=callbacks, verbose=0
                )
            if not self._is_finished:
                # Keras mistakes a truncated file for the end of the data, and returns normally.
                raise tf.errors.DataLossError(None, None, "the input ended before the run did")
        self.writer.set_profiling(False)
        self.user_callbacks.on_train_end(self.last_epoch_logs)

    def score(self, split: str, weights: Tensors, step: int) -> Scores:
        """Evaluates `weights` on a split, and keeps the outputs in `outputs[split, step]`.

        A signal interrupts the evaluation between two batches. `train.max_minutes` does not,
        because an evaluation that is longer than the limit would then never finish.
        """

        def stop_if_signalled(batches_done: int) -> None:
            if status := self.workers.vote(self.stop.exit_status):
                self._save_and_stop(status)

        self.stopwatch.discard_elapsed()
        outputs = self.evaluator.outputs(split, weights, before_batch=stop_if_signalled)
        examples = self.evaluator.pipelines[split].examples
        scores = score(self.plan.task, outputs, examples, self.config.logged_metrics)
        best_step = (self.host.best or {}).get("step")
        self.outputs = {key: kept for key, kept in self.outputs.items() if key[1] == best_step}
        self.outputs[split, step] = outputs
        self.stopwatch.record_evaluation()
        if not math.isfinite(scores["loss"]):
            raise Diverged(f"the {split} loss", self.host.step)
        return self._step_and_epoch() | scores

    @property
    def is_between_steps(self) -> bool:
        """Tells whether the state is consistent enough to save after the input pipeline failed.

        A single step on a single replica changes nothing until it has its batch. With several
        replicas, or several steps in an execution, some of the work may be half done.
        """
        is_single_step = self.plan.replicas == 1 and self.learner.steps_per_loop == 1
        return is_single_step and 0 < self.host.step == self.state.step.numpy()

    def on_train_begin(self, logs: Any = None) -> None:
        self._choose_execution_steps()
        self.stopwatch.discard_elapsed()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._iterator_setup.close()
        step = self.host.step
        first_profiled, last_profiled = self.config.train.tensorboard.profile_steps or (0, 0)
        self.writer.set_profiling(first_profiled <= step + 1 <= last_profiled)
        self._begin_epoch(step)
        self.learner.prepare_for(step)
        with self.workers.alone():
            self.user_callbacks.on_train_batch_begin(step % self.timeline.steps_per_epoch)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        host = self.host
        state = self.state
        host.step += self.execution_steps
        host.is_settled = False
        self.stop.deferred = True  # There is now progress to save before a signal ends the job.
        if state.traced_graph:
            model_checks.warn_of_stateful_randomness(self.learner)
        is_due = host.step == self._next_due_step(host.step - 1)
        if host.step == self.learner.last_step and host.step < self.timeline.total_steps:
            host.ended_early = True
        if is_due:
            state.check_step(host.step)
            for method in state.methods:
                method.after_step(host.step)
        epoch, step_in_epoch = divmod(host.step - 1, self.timeline.steps_per_epoch)
        first_epoch = self.plan.spec.first_step // self.timeline.steps_per_epoch
        self.stopwatch.record_training(self.execution_steps, epoch - first_epoch)
        self.display.update_bar(
            host.step, lambda: state.means("epoch"), self.stopwatch.examples_per_second
        )
        with self.workers.alone():
            self.user_callbacks.on_train_batch_end(step_in_epoch, logs)
        if host.step % self.plan.log_steps == 0:
            self._log_train_line()
        if is_due:
            self._do_due_work()
        host.is_settled = True
        self._save_or_stop_if_due()
        self.learner.stop_training = self._is_finished
        self._choose_execution_steps()

    @property
    def _is_finished(self) -> bool:
        return self.host.is_finished(self.timeline.total_steps)

    def _next_due_step(self, step: int) -> int:
        """Returns the first step after `step` at which the host has some work to do."""
        train = self.config.train
        periods = [
            self.timeline.steps_per_epoch,
            self.plan.log_steps,
            train.checkpoint.every_steps,
            self.evaluation_period,
            *(method.period for method in self.state.methods),
        ]
        next_multiples = [(step // period + 1) * period for period in periods if period]
        first_profiled, last_profiled = train.tensorboard.profile_steps or (0, 0)
        fixed_steps = [
            *self.writer.kept_steps,
            first_profiled - 1,
            last_profiled,
            self.learner.last_step or 0,
            self.timeline.total_steps,
        ]
        return min(next_multiples + [fixed for fixed in fixed_steps if fixed > step])

    def _choose_execution_steps(self) -> None:
        """Sets how many steps to run at once, up to the next log line, evaluation or save."""
        step = self.host.step
        self.execution_steps = min(self.learner.steps_per_loop, self._next_due_step(step) - step)
        if self.learner.steps_per_loop > 1:
            self.learner.steps_per_execution = self.execution_steps

    def _begin_epoch(self, step: int) -> None:
        """Calls the user's `on_epoch_begin`, unless an epoch is already under way."""
        if self.current_epoch is None:
            self.current_epoch = step // self.timeline.steps_per_epoch
            with self.workers.alone():
                self.user_callbacks.on_epoch_begin(self.current_epoch)

    def _log_train_line(self) -> None:
        learning_rate = self.state.schedule(self.host.step - 1)
        line = {
            "split": "train",
            **self._step_and_epoch(),
            **self._logged_means("line"),
            "learning_rate": float(learning_rate),
            **self.state.figures(),
        }
        if self.config.train.callbacks.enable_time_history:
            line["examples_per_second"] = round(self.stopwatch.examples_per_second, 3)
        self.writer.log(line)
        self.display.show_train_line(line, self.stopwatch.examples_per_second)
        self.stopwatch.reset_throughput()
        self.stopwatch.log_timestamps.append((self.host.step, time.time()))

    def _do_due_work(self) -> None:
        """Evaluates, ends the epoch and saves a checkpoint, each only if it is due at this step."""
        host = self.host
        step = host.step
        is_last = host.ended_early or step == self.timeline.total_steps
        was_validated = self._current_validation() is not None
        if self.validates and not was_validated:
            is_milestone = is_last or step in self.state.milestones
            if is_milestone or step % self.evaluation_period == 0:
                self._validate()
        validation = self._current_validation()
        ends_epoch = is_last or step % self.timeline.steps_per_epoch == 0
        if ends_epoch and self.current_epoch is not None:
            self._end_epoch(validation)
        elif validation and not was_validated:
            self.display.show_scores(step, None, validation)
        host.is_settled = True
        keeps_best = self.config.train.callbacks.enable_keep_best
        is_best = keeps_best and validation and validation == host.best
        save_period = self.config.train.checkpoint.every_steps
        is_scheduled = step in self.writer.kept_steps or (save_period and step % save_period == 0)
        if is_best or is_scheduled or self._is_finished:
            self.writer.save(may_overlap=not self._is_finished)
        self.stopwatch.discard_elapsed()

    def _current_validation(self) -> dict[str, Any] | None:
        """Returns the validation scores of the current step, or None if it has none yet."""
        validation = self.host.validation
        return validation if validation and validation.get("step") == self.host.step else None

    def _validate(self) -> None:
        """Scores the validation data, updates the best result, and applies early stopping."""
        host = self.host
        state = self.state
        evaluation = self.config.evaluation
        early_stopping = self.config.train.early_stopping
        with self.workers.alone():
            self.user_callbacks.on_test_begin()
        scores = self.score("validation", state.inference_weights(), host.step)
        host.validation = scores
        scores.update(state.figures())
        self.writer.log({"split": "validation", **scores})
        if all(method.may_be_best(host.step) for method in state.methods):
            sign = -1 if evaluation.metric in self.plan.task.scoring.minimised else 1
            host.note_evaluation(scores, evaluation.monitor, sign, early_stopping.min_delta)
        patience = early_stopping.patience
        is_out_of_patience = patience and host.stale_evaluations >= patience
        if is_out_of_patience and host.step < self.timeline.total_steps:
            log.info(f"Stopping early: no improvement in {patience} evaluations.")
            host.ended_early = True
        with self.workers.alone():
            self.user_callbacks.on_test_end(
                {name: scores[name] for name in self.config.logged_metrics}
            )

    def _end_epoch(self, validation: dict[str, Any] | None) -> None:
        """Shows the epoch's scores, and calls the user's `on_epoch_end`, which may end the run."""
        train_means = self._logged_means("epoch")
        self.host.train = train_means
        self.display.show_scores(self.host.step, train_means, validation)
        self.writer.log_weights()
        self.last_epoch_logs = dict(train_means)
        for name in self.config.logged_metrics:
            if validation and name in validation:
                self.last_epoch_logs[f"val_{name}"] = validation[name]
        epoch = self.current_epoch
        self.current_epoch = None
        with self.workers.alone():
            self.user_callbacks.on_epoch_end(epoch, self.last_epoch_logs)
        is_stop_requested = self.workers.vote(self.learner.stop_training)
        if is_stop_requested and self.host.step < self.timeline.total_steps:
            self.host.ended_early = True

    def _save_or_stop_if_due(self) -> None:
        """Makes the save of `checkpoint.every_minutes`, then lets the workers vote on stopping.

        There is one vote after each execution. A signal takes priority over the time limit, and
        the time limit over a callback that has set `stop_training`.
        """
        now = time.monotonic()
        save_minutes = self.config.train.checkpoint.every_minutes
        if save_minutes and now - self.writer.saved_at > 60 * save_minutes:
            self.writer.save(may_overlap=True)
            self.stopwatch.discard_elapsed()
        self.writer.raise_if_save_failed()
        status = self.workers.vote(self._stop_vote(now))
        if status >= OUT_OF_TIME:
            self._save_and_stop(status)
        if status == _END_EARLY:
            self.host.ended_early = True
            self.host.is_settled = False
            self._do_due_work()

    def _stop_vote(self, now: float) -> int:
        """Returns this worker's vote: an exit status, `_END_EARLY` or `_KEEP_TRAINING`."""
        if self.stop.exit_status:
            return self.stop.exit_status
        if self._is_finished:
            return _KEEP_TRAINING
        if now > self.deadline:
            return OUT_OF_TIME
        return _END_EARLY if self.learner.stop_training else _KEEP_TRAINING

    def _save_and_stop(self, exit_status: int) -> None:
        self.writer.save()
        self.workers.vote(0)  # This tells the other workers whether the chief's save failed.
        self.workers.wait_before_exit()
        raise Stopped(exit_status)

    def _step_and_epoch(self) -> dict[str, Any]:
        return {"step": self.host.step, "epoch": self.timeline.epoch_at(self.host.step)}

    def _logged_means(self, span: str) -> dict[str, float]:
        """Returns `TrainState.means` for only the metrics that the config logs."""
        means = self.state.means(span)
        return {name: means[name] for name in self.config.logged_metrics if name in means}
