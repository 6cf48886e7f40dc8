"""What happens between train steps: logging, evaluation, saving and stopping.

The whole run is one `fit` on an endless dataset, so the input pipeline never drains. This
callback shortens an execution so that it ends on the next step at which something is due.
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
OUT_OF_TIME = 75  # EX_TEMPFAIL: run me again


class Loop(tf_keras.callbacks.Callback):
    """Drives `fit`, and does on the host whatever is due after each execution."""

    def __init__(
        self,
        learner: Learner,
        evaluator: Evaluator,
        writer: RunWriter,
        display: Display,
        users: tf_keras.callbacks.CallbackList,
        workers: Workers,
        stop: StopRequest,
        deadline: float,
    ) -> None:
        super().__init__()
        private.pass_tensors_to(self)
        self.learner, self.evaluator, self.writer = learner, evaluator, writer
        self.display, self.users = display, users
        self.workers, self.stop, self.deadline = workers, stop, deadline
        self.plan, self.state, self.host = learner.plan, learner.state, writer.host
        self.config, self.timeline = self.plan.config, self.plan.timeline
        self.watch = Stopwatch(self.host, self.plan.spec.global_batch)
        evaluation = self.config.evaluation
        self.validates = "validation" in evaluator.pipelines and not evaluation.skip_eval
        self.evaluation_period = evaluation.every_steps or int(
            self.timeline.steps(evaluation.epochs_between_evals)
        )
        self._starting = contextlib.ExitStack()  # open until `fit` has made its iterator
        self.length = 0  # of the execution that is under way
        self.open_epoch: int | None = None
        self.last_logs: dict[str, float] = {}
        self.outputs: dict[tuple[str, int], Outputs] = {}  # the best and the latest

    def run(self, make_batches: Callable[[], tf.distribute.DistributedDataset]) -> None:
        """Trains to the end, or raises Stopped once the state is saved."""
        batches = None if self.host.is_finished(self.timeline.total_steps) else make_batches()
        self.learner.stop_training = False
        self.users.on_train_begin()
        if not self.host.is_settled:  # the last job stopped in this step's evaluation
            if self.host.step > self.plan.spec.first_step:
                self._begin_epoch(self.host.step - 1)
            with self.learner.distribute_strategy.scope():
                self._settle()
            self._vote_on_stopping()
        if not self.host.is_finished(self.timeline.total_steps):
            remaining = self.timeline.total_steps - self.host.step
            with self._starting:
                self._starting.enter_context(private.parallel_iterators())
                ours = private.untimed(tf_keras.callbacks.CallbackList([self], model=self.learner))
                self.learner.fit(batches, steps_per_epoch=remaining, callbacks=ours, verbose=0)
            if not self.host.is_finished(self.timeline.total_steps):
                # Keras takes a file that ends too soon for the end of the data.
                raise tf.errors.DataLossError(None, None, "the input ended before the run did")
        self.writer.profile(False)
        self.users.on_train_end(self.last_logs)

    def score(self, split: str, weights: Tensors, step: int) -> Scores:
        """A signal ends it between two batches. `max_minutes` doesn't, or it might never finish."""

        def answer_signals(done: int) -> None:
            if status := self.workers.vote(self.stop.exit_status):
                self._save_and_stop(status)

        self.watch.skip()
        found = self.evaluator.outputs(split, weights, before_batch=answer_signals)
        examples, best = (
            self.evaluator.pipelines[split].examples,
            (self.host.best or {}).get("step"),
        )
        result = score(self.plan.task, found, examples, self.config.logged_metrics)
        self.outputs = {key: p for key, p in self.outputs.items() if key[1] == best}
        self.outputs[split, step] = found
        self.watch.evaluated()
        if not math.isfinite(result["loss"]):
            raise Diverged(f"the {split} loss was", self.host.step)
        return self._moment() | result

    @property
    def is_between_steps(self) -> bool:
        """Whether the state is whole, if the input has just failed.

        A lone step begins only once it has its batch. Other replicas or steps may be half done.
        """
        is_lone = self.plan.replicas == 1 and self.learner.steps_per_loop == 1
        return is_lone and 0 < self.host.step == self.state.step.numpy()

    def on_train_begin(self, logs: Any = None) -> None:
        self._choose_length()
        self.watch.skip()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._starting.close()
        step = self.host.step
        first, last = self.config.train.tensorboard.profile_steps or (0, 0)
        self.writer.profile(first <= step + 1 <= last)
        self._begin_epoch(step)
        self.learner.prepare_for(step)
        with self.workers.alone():
            self.users.on_train_batch_begin(step % self.timeline.steps_per_epoch)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        host, state = self.host, self.state
        host.step += self.length
        host.is_settled = False
        self.stop.deferred = True  # from now on, there is something to save
        if state.traced_graph:
            model_checks.warn_of_stateful_randomness(self.learner)
        is_due = host.step == self._next_due(host.step - 1)
        if is_due:
            state.check_step(host.step)
        for method in state.methods if is_due else ():
            method.after_step(host.step)
        epoch, index = divmod(host.step - 1, self.timeline.steps_per_epoch)
        self.watch.trained(
            self.length, epoch - self.plan.spec.first_step // self.timeline.steps_per_epoch
        )
        self.display.step(host.step, lambda: state.means("epoch"), self.watch.speed)
        with self.workers.alone():
            self.users.on_train_batch_end(index, logs)
        if host.step % self.plan.log_steps == 0:
            self._log_train_line()
        if is_due:
            self._settle()
        host.is_settled = True
        self._vote_on_stopping()
        self.learner.stop_training = host.is_finished(self.timeline.total_steps)
        self._choose_length()

    def _next_due(self, step: int) -> int:
        """The first later step at which there is something to do."""
        train = self.config.train
        periods = [self.timeline.steps_per_epoch, self.plan.log_steps]
        periods += filter(None, [train.checkpoint.every_steps, self.evaluation_period])
        periods += filter(None, (method.period for method in self.state.methods))
        first, last = train.tensorboard.profile_steps or (0, 0)
        listed = [*self.writer.kept_steps, first - 1, last, self.timeline.total_steps]
        return min(*((step // p + 1) * p for p in periods), *(s for s in listed if s > step))

    def _choose_length(self) -> None:
        step = self.host.step
        self.length = min(self.learner.steps_per_loop, self._next_due(step) - step)
        if self.learner.steps_per_loop > 1:
            self.learner.steps_per_execution = self.length

    def _begin_epoch(self, step: int) -> None:
        if self.open_epoch is None:
            self.open_epoch = step // self.timeline.steps_per_epoch
            with self.workers.alone():
                self.users.on_epoch_begin(self.open_epoch)

    def _log_train_line(self) -> None:
        rate = self.state.schedule(self.host.step - 1)
        line = {
            "split": "train",
            **self._moment(),
            **self._means("line"),
            "learning_rate": float(rate),
            **self.state.figures(),
        }
        if self.config.train.callbacks.enable_time_history:
            line["examples_per_second"] = round(self.watch.speed, 3)
        self.writer.log(line)
        self.display.train_line(line, self.watch.speed)
        self.watch.start_line()
        self.watch.line_times.append((self.host.step, time.time()))

    def _settle(self) -> None:
        """Evaluates, ends the epoch and saves, as far as each is due at this step."""
        host, options = self.host, self.config.train.checkpoint
        step = host.step
        is_last = host.ended_early or step == self.timeline.total_steps
        is_new = step != (host.validation or {}).get("step")
        is_marked = is_last or step in self.state.milestones
        if self.validates and is_new and (is_marked or step % self.evaluation_period == 0):
            self._validate()
        validation = host.validation if step == (host.validation or {}).get("step") else None
        ends_epoch = is_last or step % self.timeline.steps_per_epoch == 0
        if ends_epoch and self.open_epoch is not None:
            self._end_epoch(validation)
        elif validation and is_new:
            self.display.result(step, None, validation)
        host.is_settled = True
        is_best = (
            self.config.train.callbacks.enable_keep_best and validation and validation == host.best
        )
        is_listed = step in self.writer.kept_steps or (
            options.every_steps and step % options.every_steps == 0
        )
        is_finished = host.is_finished(self.timeline.total_steps)
        if is_best or is_listed or is_finished:
            self.writer.save(may_overlap=not is_finished)
        self.watch.skip()

    def _validate(self) -> None:
        host, early = self.host, self.config.train.early_stopping
        with self.workers.alone():
            self.users.on_test_begin()
        state, evaluation = self.state, self.config.evaluation
        host.validation = result = self.score("validation", state.inference_weights(), host.step)
        result |= state.figures()
        self.writer.log({"split": "validation", **result})
        if all(method.may_be_best(host.step) for method in state.methods):
            sign = -1 if evaluation.metric in self.plan.task.scoring.minimised else 1
            host.note_evaluation(result, evaluation.monitor, sign, early.min_delta)
        is_stale = early.patience and host.stale_evaluations >= early.patience
        if is_stale and host.step < self.timeline.total_steps:
            log.info(f"Stopping early: no improvement in {early.patience} evaluations.")
            host.ended_early = True
        with self.workers.alone():
            self.users.on_test_end({name: result[name] for name in self.config.logged_metrics})

    def _end_epoch(self, validation: dict[str, Any] | None) -> None:
        means = self.host.train = self._means("epoch")
        self.display.result(self.host.step, means, validation)
        self.writer.log_weights()
        names = self.config.logged_metrics
        self.last_logs = means | {
            f"val_{n}": validation[n] for n in names if validation and n in validation
        }
        epoch, self.open_epoch = self.open_epoch, None
        with self.workers.alone():
            self.users.on_epoch_end(epoch, self.last_logs)
        if self.workers.vote(self.learner.stop_training):
            self.host.ended_early |= self.host.step < self.timeline.total_steps

    def _vote_on_stopping(self) -> None:
        """One vote a step: a signal beats the time limit, which beats a callback's wish to end."""
        host, train, now = self.host, self.config.train, time.monotonic()
        if (
            train.checkpoint.every_minutes
            and now - self.writer.saved_at > 60 * train.checkpoint.every_minutes
        ):
            self.writer.save(may_overlap=True)
            self.watch.skip()
        self.writer.raise_failed_save()
        is_finished = host.is_finished(self.timeline.total_steps)
        wish = OUT_OF_TIME if now > self.deadline else int(self.learner.stop_training)
        status = self.workers.vote(self.stop.exit_status or (0 if is_finished else wish))
        if status >= OUT_OF_TIME:
            self._save_and_stop(status)
        if status:
            host.ended_early, host.is_settled = True, False
            self._settle()

    def _save_and_stop(self, status: int) -> None:
        self.writer.save()
        self.workers.vote(0)  # the others learn whether the chief could save
        raise Stopped(status)

    def _moment(self) -> dict[str, Any]:
        return {"step": self.host.step, "epoch": self.timeline.epoch_at(self.host.step)}

    def _means(self, span: str) -> dict[str, float]:
        means = self.state.means(span)
        return {name: means[name] for name in self.config.logged_metrics if name in means}
