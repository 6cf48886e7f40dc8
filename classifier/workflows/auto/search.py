"""Runs the search of `auto`: asks the policy for a step, records the step, and carries it out."""

import functools
import logging
from collections.abc import Callable

import tensorflow as tf

from classifier.errors import UserError, argument, listing
from classifier.runs.lock import Lock
from classifier.runtime import ray_cluster
from classifier.runtime.console import JobProgress
from classifier.training.state import Diverged
from classifier.workflows.auto import estimates, policy
from classifier.workflows.auto.candidates import Candidate
from classifier.workflows.auto.clock import Pace, RanLate
from classifier.workflows.auto.comparison import Evidence, TrainedModel
from classifier.workflows.auto.head_trials import HeadTrials
from classifier.workflows.auto.judging import Judge
from classifier.workflows.auto.policy import MeasureFeatures, MeasureTraining
from classifier.workflows.auto.record import RAN_LATE, Record, Speed, Trial, Unsuitable, best_head
from classifier.workflows.auto.run_trials import Hopeless, RunTrials, Supervision
from classifier.workflows.auto.workbench import Workbench

log = logging.getLogger(__name__)
_MAX_OVERRUN = 1.1


class Search:
    """Tries candidates until the policy has no more. `record` always holds the best so far."""

    def __init__(
        self,
        bench: Workbench,
        record: Record,
        lock: Lock,
        strategy: tf.distribute.Strategy,
        progress: JobProgress,
    ) -> None:
        self.bench, self.record = bench, record
        self._lock, self._progress = lock, progress
        self.heads = HeadTrials(bench)
        self.runs = RunTrials(bench, strategy)
        self.judge = Judge(bench, record, self._evidence_of)
        self._flips: bool | None = None
        self._interrupted = [trial.name for trial in record.trials if trial.outcome is None]

    def run(self) -> None:
        """Goes on until `record.winner` is set."""
        record = self.record
        while not record.winner:
            pending = next((trial for trial in record.trials if trial.outcome is None), None)
            if pending:
                self._try(pending)
            elif step := self._next_step():
                self._prepare(step)
            else:
                self._end()
            self.save()

    def save(self) -> None:
        self.record.spent = self.bench.clock.spent()
        self._write()

    def _write(self) -> None:
        self._lock.verify()
        self.record.write(self.bench.directory)

    def _evidence_of(self, trial: Trial) -> Evidence:
        """Returns a scored trial's answers. If they were deleted, the trial is repeated."""
        return Evidence.stored(self.bench.directory, trial.name) or self._repeat(trial).evidence

    def _next_step(self) -> policy.Step | None:
        if self.record.is_format_1:  # Such a search only finishes the trials that it had planned.
            return None
        return policy.next_step(self.bench.situation(self.record))

    def _prepare(self, step: policy.Step) -> None:
        """Makes a measurement, or adds a trial to the record. It may find a backbone missing."""
        record = self.record
        candidate = step if isinstance(step, Candidate) else step.candidate
        if not self.bench.try_download(candidate.backbone):
            return
        trial = self._plan(candidate, checks_flips=isinstance(step, Candidate))
        key = candidate.features
        self._progress.show_activity(f"Timing {trial.title}")
        if isinstance(step, MeasureFeatures):
            record.speeds[key] = self.heads.measure(trial)
        elif isinstance(step, MeasureTraining):
            seconds, speed = self.runs.measure(trial)
            record.training_speeds[estimates.training_key(candidate)] = seconds
            if not candidate.backbone:
                record.speeds[key] = speed
        else:
            if not record.trials:
                self._warn_if_too_short(candidate)
            now = self.bench.situation(record)
            trial.planned_seconds = estimates.seconds_to_train(now, candidate)
            record.trials.append(trial)

    def _plan(self, candidate: Candidate, checks_flips: bool) -> Trial:
        name = f"{len(self.record.trials) + 1}-{candidate.method}"
        if candidate.method == "head":
            return self.heads.plan(name, candidate)
        head = best_head(self.record.trials)
        start = self._teacher() if candidate.method == "student" else head
        has_augmentation = candidate.method != "head_run" and candidate.train_blocks != 0
        if head and checks_flips and has_augmentation and self._flips is None:
            self._flips = self.heads.are_flips_safe(head)
        return self.runs.plan(name, candidate, start, bool(self._flips))

    def _try(self, trial: Trial) -> None:
        """Trains or resumes a trial, and fills in its outcome."""
        clock = self.bench.clock
        began = clock.spent()
        self._progress.show_activity(f"Trying {trial.title}")
        model = None
        try:
            is_head = trial.candidate.method == "head"
            model = self._try_head(trial) if is_head else self._try_run(trial)
        except RanLate:
            trial.outcome = RAN_LATE
        except Hopeless:
            trial.outcome = "dropped half-way, since it was far behind"
        except Unsuitable as reason:
            trial.outcome = f"skipped, since {reason}"
        except Diverged:
            if not self._has_fallback():
                raise
            trial.outcome = "diverged"
        if model:
            self.judge.score(trial, model)
        if model and trial.name in self._interrupted:  # An earlier job did a part of the work.
            clock.set_spent(max(clock.spent(), began + trial.planned_seconds))
        trial.took += clock.spent() - began
        verdict = "New best model" if trial.was_best else "Not kept"
        log.info(f"[{clock.spent():,.0f} s] {verdict}: {self.judge.describe(trial)}.")

    def _try_head(self, trial: Trial) -> TrainedModel:
        candidate, clock = trial.candidate, self.bench.clock
        now = self.bench.situation(self.record)
        speed = estimates.speed_for(now, candidate)
        after = estimates.seconds_to_fit(now, candidate)
        after += estimates.seconds_to_finish(now, candidate)
        pace = Pace(clock, speed.rounded_image, after if self._has_fallback() else None)
        began = clock.spent()
        try:
            self.heads.encode(trial, self._noting(pace))
        finally:
            speed = self._with_pace(candidate, speed, pace)
        began = pace.last_time or began
        model = self.heads.fit(trial)
        # The held-out images' features are counted apart from the fitting.
        cached_train, cached_held_out = self.heads.count_cached(trial)
        judged = estimates.judged_images(now.data, candidate.examples)
        other_seconds = max(judged - speed.cached_held_out, 0) * speed.exact_image
        other_seconds += estimates.AUGMENTED_IMAGES * speed.rounded_image
        seconds = clock.spent() - began
        self.record.speeds[candidate.features] = speed._replace(
            fitting=max(seconds - other_seconds, seconds / 4) / candidate.examples,
            cached_train=cached_train,
            cached_held_out=cached_held_out,
        )
        return model

    def _with_pace(self, candidate: Candidate, planned: Speed, pace: Pace) -> Speed:
        """Records the speed that a pass over the images has shown, and returns it."""
        key = candidate.features
        speed = planned._replace(
            cached_train=max(planned.cached_train, candidate.examples - pace.units_left)
        )
        if pace.unit_seconds:
            factor = pace.unit_seconds / planned.rounded_image
            was_measured = key in self.record.speeds and planned.fitting > 0
            if ray_cluster.current():  # The cluster's speed says nothing about this machine's.
                speed = speed._replace(rounded_image=pace.unit_seconds)
            elif was_measured:  # So it is the whole machine that has changed its speed.
                self.record.scale_speeds(factor)
                speed = speed.slowed(factor)
            else:
                exact_image = planned.exact_image * factor
                speed = speed._replace(rounded_image=pace.unit_seconds, exact_image=exact_image)
        self.record.speeds[key] = speed
        return speed

    def _try_run(self, trial: Trial) -> TrainedModel:
        bench, candidate = self.bench, trial.candidate
        self.heads.release()
        if candidate.method == "student":
            self.restore_run(self._teacher())
        if "duplicates" not in trial.keys["train_dataset"] and "validation" not in bench.splits:
            bench.keep_duplicates_together(trial, bench.sample(candidate.examples), None)
        planned = self.record.training_speeds.get(estimates.training_key(candidate))
        if not (planned and self._has_fallback()):
            progress = self._noting(Pace(bench.clock, 0, None), "images to go")
            return self.runs.train(trial, Supervision(progress))
        self._require_enough_for_targets(trial)
        now = self.bench.situation(self.record)
        after = estimates.seconds_to_judge(now, candidate)
        after += estimates.seconds_to_finish(now, candidate)
        pace = Pace(bench.clock, planned, after, waits_for_last_chance=True)
        progress = self._noting(pace, "images to go")
        is_hopeless = functools.partial(self.judge.is_hopeless, trial)
        try:
            return self.runs.train(trial, Supervision(progress, is_hopeless, self._write))
        finally:
            self.record.scale_speeds((pace.unit_seconds or planned) / planned)

    def _require_enough_for_targets(self, trial: Trial) -> None:
        config = self.bench.config(trial)
        labels = self.bench.splits_for(config)["validation"].labels
        try:
            self.bench.task.calibration.check_targets(config.decision, labels)
        except UserError:
            raise Unsuitable(
                "it would hold out too few images for the `decision` targets"
            ) from None

    def _noting(self, pace: Pace, unit: str | None = None) -> Callable[[int], None]:
        """Returns a function that takes the amount of work that is left."""

        def note(units_left: int) -> None:
            if unit:
                self._progress.show_detail(f"Training: {units_left:,} {unit}")
            pace.note(units_left)

        return note

    def _has_fallback(self) -> bool:
        """Tells whether the search has a model that it could end with, or at least go on from."""
        best = self.record.best_trial
        if not best:
            return False
        needs_student = best.is_too_large
        return not needs_student or self.record.trials[-1].candidate.method == "head"

    def _teacher(self) -> Trial:
        return [trial for trial in self.record.trials if trial.candidate.method == "head_run"][-1]

    def restore_run(self, trial: Trial) -> None:
        """Trains a scored trial's run again, if the run was deleted."""
        if not self.bench.run_of(trial).summary().get("best"):
            self._repeat(trial)

    def _repeat(self, trial: Trial) -> TrainedModel:
        if trial.candidate.method == "head":
            return self.heads.fit(trial)
        if trial.candidate.method == "student":
            self.restore_run(self._teacher())
        return self.runs.train(trial)

    def _warn_if_too_short(self, candidate: Candidate) -> None:
        now, request = self.bench.situation(self.record), self.bench.request
        needed = self.bench.clock.spent() + estimates.seconds_to_train(now, candidate)
        needed += estimates.seconds_to_finish(now, candidate)
        if needed > _MAX_OVERRUN * now.budget_seconds:
            log.warning(
                f"{argument('minutes', request.minutes)} is too short for this data on this "
                f"machine. The quickest good model takes about {needed / 60:.1f} minutes, "
                "including startup and export. That model is trained anyway."
            )

    def _end(self) -> None:
        record = self.record
        record.winner = record.best
        training_keys = self.bench.request.training_keys
        methods = {trial.candidate.method for trial in record.trials}
        if training_keys and methods <= {"head", "head_run"}:
            log.warning(
                f"only heads were fitted, so {listing(training_keys)} had no effect. Fine-tuning "
                f"is tried if the heads make mistakes, and if {argument('minutes')} leaves time."
            )
