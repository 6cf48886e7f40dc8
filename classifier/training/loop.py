"""What happens between train steps: logging, evaluation, saving and stopping.

The whole run is one `fit` on an endless dataset, so the input pipeline never drains. This
callback shortens an execution so that it ends on the next step at which something is due.
"""

import contextlib
import logging
import math
import time
from typing import Any

import tf_keras

from classifier.errors import Stopped
from classifier.reports.figures import Predictions
from classifier.runs.tensors import WEIGHTS, Tensors
from classifier.runtime import private
from classifier.training import model_checks
from classifier.training.display import Display
from classifier.training.evaluator import Evaluator
from classifier.training.recorder import Diverged, Recorder
from classifier.training.state import logged_metrics
from classifier.training.step import Learner
from classifier.training.stopwatch import Stopwatch

log = logging.getLogger(__name__)
OUT_OF_TIME = 75  # EX_TEMPFAIL: run me again


class Loop(tf_keras.callbacks.Callback):
    def __init__(
        self,
        learner: Learner,
        evaluator: Evaluator,
        recorder: Recorder,
        display: Display,
        users: tf_keras.callbacks.CallbackList,
    ) -> None:
        super().__init__()
        private.pass_tensors_to(self)
        self.learner, self.evaluator, self.recorder = learner, evaluator, recorder
        self.display, self.users = display, users
        self.job, self.plan, self.progress = recorder.job, recorder.plan, recorder.progress
        self.config, self.timeline = self.plan.config, self.plan.timeline
        self.watch = Stopwatch(self.progress, self.plan.record.global_batch)
        evaluation = self.config.evaluation
        self.validates = "validation" in evaluator.pipelines and not evaluation.skip_eval
        self.evaluation_period = evaluation.every_steps or int(
            self.timeline.steps(evaluation.epochs_between_evals)
        )
        self._starting = contextlib.ExitStack()  # open until `fit` has made its iterator
        self.length = 0  # of the execution that is under way
        self.open_epoch: int | None = None
        self.last_logs: dict[str, float] = {}
        self.predictions: dict[tuple[str, int], Predictions] = {}  # the best and the latest

    def run(self, batches: Any) -> None:
        """Trains to the end, or raises Stopped once the state is saved."""
        self.learner.stop_training = False
        self.users.on_train_begin()
        if not self.progress.is_settled:  # the last job stopped in this step's evaluation
            if self.progress.step > self.plan.record.first_step:
                self._begin_epoch(self.progress.step - 1)
            with self.job.strategy.scope():
                self._settle()
            self._vote_on_stopping()
        if not self.progress.is_finished(self.timeline.total_steps):
            remaining = self.timeline.total_steps - self.progress.step
            with self._starting:
                self._starting.enter_context(private.parallel_iterators())
                self.learner.fit(batches, steps_per_epoch=remaining, callbacks=[self], verbose=0)
        self.recorder.profile(False)
        self.users.on_train_end(self.last_logs)

    def score(self, split: str, tensors: Tensors, step: int) -> dict[str, Any]:
        """A signal ends it between two batches. `max_minutes` doesn't, or it might never finish."""

        def answer_signals() -> None:
            if status := self.job.team.vote(self.job.stop.exit_status):
                self._save_and_stop(status)

        self.watch.skip()
        found = self.evaluator.predict(split, tensors, before_batch=answer_signals)
        result, best = self.evaluator.score(split, found), (self.progress.best or {}).get("step")
        self.predictions = {key: p for key, p in self.predictions.items() if key[1] == best}
        self.predictions[split, step] = found
        self.watch.evaluated()
        if not math.isfinite(result["loss"]):
            raise Diverged(f"the {split} loss was", self.progress.step)
        return self._moment() | result

    @property
    def is_between_steps(self) -> bool:
        """Whether the state is whole, if the input has just failed.

        A lone step begins only once it has its batch. Other replicas or steps may be half done.
        """
        is_lone = self.plan.replicas == 1 and self.job.steps_per_loop == 1
        return is_lone and 0 < self.progress.step == self.learner.state.step.numpy()

    def on_train_begin(self, logs: Any = None) -> None:
        self._choose_length()
        self.watch.skip()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._starting.close()
        step = self.progress.step
        first, last = self.config.train.tensorboard.profile_steps or (0, 0)
        self.recorder.profile(first <= step + 1 <= last)
        self._begin_epoch(step)
        self.learner.prepare_for(step)
        with self.job.team.alone():
            self.users.on_train_batch_begin(step % self.timeline.steps_per_epoch)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        progress, state = self.progress, self.learner.state
        progress.step += self.length
        progress.is_settled = False
        self.job.stop.deferred = True  # from now on, there is something to save
        if state.traced_graph:
            model_checks.warn_of_stateful_randomness(self.learner)
        is_due = progress.step == self._next_due(progress.step - 1)
        if is_due and (diverged_at := int(state.diverged_at.numpy())):  # waits for the device
            raise Diverged("the loss was", diverged_at)
        for method in state.methods if is_due else ():
            method.after_step(progress.step)
        epoch, index = divmod(progress.step - 1, self.timeline.steps_per_epoch)
        self.watch.trained(
            self.length, epoch - self.plan.record.first_step // self.timeline.steps_per_epoch
        )
        self.display.step(progress.step, lambda: state.means("epoch"), self.watch.speed)
        with self.job.team.alone():
            self.users.on_train_batch_end(index, logs)
        if progress.step % self.plan.log_steps == 0:
            self._log_train_line()
        if is_due:
            self._settle()
        progress.is_settled = True
        self._vote_on_stopping()
        self.learner.stop_training = progress.is_finished(self.timeline.total_steps)
        self._choose_length()

    def _next_due(self, step: int) -> int:
        """The first later step at which there is something to do."""
        train = self.config.train
        periods = [self.timeline.steps_per_epoch, self.plan.log_steps]
        periods += filter(None, [train.checkpoint.every_steps, self.evaluation_period])
        periods += filter(None, (method.period for method in self.learner.state.methods))
        first, last = train.tensorboard.profile_steps or (0, 0)
        listed = [*self.recorder.kept_steps, first - 1, last, self.timeline.total_steps]
        return min(*((step // p + 1) * p for p in periods), *(s for s in listed if s > step))

    def _choose_length(self) -> None:
        step = self.progress.step
        self.length = min(self.job.steps_per_loop, self._next_due(step) - step)
        if self.job.steps_per_loop > 1:
            self.learner.steps_per_execution = self.length

    def _begin_epoch(self, step: int) -> None:
        if self.open_epoch is None:
            self.open_epoch = step // self.timeline.steps_per_epoch
            with self.job.team.alone():
                self.users.on_epoch_begin(self.open_epoch)

    def _log_train_line(self) -> None:
        rate = self.learner.state.schedule(self.progress.step - 1)
        line = {
            "split": "train",
            **self._moment(),
            **self._means("line"),
            "learning_rate": float(rate),
            **self.learner.state.figures(),
        }
        if self.config.train.callbacks.enable_time_history:
            line["examples_per_second"] = round(self.watch.speed, 3)
        self.recorder.log(line)
        self.display.train_line(line, self.watch.speed)
        self.watch.start_line()
        self.watch.line_times.append((self.progress.step, time.time()))

    def _settle(self) -> None:
        """Evaluates, ends the epoch and saves, as far as each is due at this step."""
        progress, options = self.progress, self.config.train.checkpoint
        step = progress.step
        is_last = progress.ended_early or step == self.timeline.total_steps
        is_new = step != (progress.validation or {}).get("step")
        is_marked = is_last or step in self.learner.state.milestones
        if self.validates and is_new and (is_marked or step % self.evaluation_period == 0):
            self._validate()
        validation = (
            progress.validation if step == (progress.validation or {}).get("step") else None
        )
        ends_epoch = is_last or step % self.timeline.steps_per_epoch == 0
        if ends_epoch and self.open_epoch is not None:
            self._end_epoch(validation)
        elif validation and is_new:
            self.display.result(step, None, validation)
        progress.is_settled = True
        is_best = (
            self.config.train.callbacks.enable_keep_best
            and validation
            and validation == progress.best
        )
        is_listed = step in self.recorder.kept_steps or (
            options.every_steps and step % options.every_steps == 0
        )
        is_finished = progress.is_finished(self.timeline.total_steps)
        if is_best or is_listed or is_finished:
            self.recorder.save(may_overlap=not is_finished)
        self.watch.skip()

    def _validate(self) -> None:
        progress, early = self.progress, self.config.train.early_stopping
        with self.job.team.alone():
            self.users.on_test_begin()
        weights = self.learner.state.tensors(*WEIGHTS)
        state = self.learner.state
        progress.validation = result = self.score("validation", weights, progress.step)
        result |= state.figures()
        self.recorder.log({"split": "validation", **result})
        if all(method.may_be_best(progress.step) for method in state.methods):
            progress.note_evaluation(result, self.config.evaluation.monitor, early.min_delta)
        is_stale = early.patience and progress.stale_evaluations >= early.patience
        if is_stale and progress.step < self.timeline.total_steps:
            log.info(f"Stopping early: no improvement in {early.patience} evaluations.")
            progress.ended_early = True
        with self.job.team.alone():
            self.users.on_test_end({name: result[name] for name in logged_metrics(self.config)})

    def _end_epoch(self, validation: dict[str, Any] | None) -> None:
        means = self.progress.train = self._means("epoch")
        self.display.result(self.progress.step, means, validation)
        self.recorder.log_weights()
        names = logged_metrics(self.config)
        self.last_logs = means | {
            f"val_{n}": validation[n] for n in names if validation and n in validation
        }
        epoch, self.open_epoch = self.open_epoch, None
        with self.job.team.alone():
            self.users.on_epoch_end(epoch, self.last_logs)
        if self.job.team.vote(self.learner.stop_training):
            self.progress.ended_early |= self.progress.step < self.timeline.total_steps

    def _vote_on_stopping(self) -> None:
        """One vote a step: a signal beats the time limit, which beats a callback's wish to end."""
        progress, train, now = self.progress, self.config.train, time.monotonic()
        if (
            train.checkpoint.every_minutes
            and now - self.recorder.saved_at > 60 * train.checkpoint.every_minutes
        ):
            self.recorder.save(may_overlap=True)
            self.watch.skip()
        self.recorder.raise_failed_save()
        is_finished = progress.is_finished(self.timeline.total_steps)
        is_late = train.max_minutes and now - self.job.started_at > 60 * train.max_minutes
        wish = OUT_OF_TIME if is_late else int(self.learner.stop_training)
        status = self.job.team.vote(self.job.stop.exit_status or (0 if is_finished else wish))
        if status >= OUT_OF_TIME:
            self._save_and_stop(status)
        if status:
            progress.ended_early, progress.is_settled = True, False
            self._settle()

    def _save_and_stop(self, status: int) -> None:
        self.recorder.save()
        self.job.team.vote(0)  # the others learn whether the chief could save
        raise Stopped(status)

    def _moment(self) -> dict[str, Any]:
        return {"step": self.progress.step, "epoch": self.timeline.epoch_at(self.progress.step)}

    def _means(self, span: str) -> dict[str, float]:
        means = self.learner.state.means(span)
        return {name: means[name] for name in logged_metrics(self.config) if name in means}
