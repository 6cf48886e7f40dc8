"""Scores each model that `auto` has trained, and decides whether it replaces the best so far."""

from collections.abc import Callable
from typing import Any

from classifier.inference.best_so_far import BestSoFar
from classifier.inference.decisions import Decisions
from classifier.tasks.base import task_of
from classifier.workflows.auto import comparison, estimates, policy
from classifier.workflows.auto.comparison import Evidence, TrainedModel
from classifier.workflows.auto.record import SCORED, Record, Trial
from classifier.workflows.auto.workbench import Workbench


class Judge:
    """Keeps `record.best` up to date. `evidence_of` returns the answers of an earlier trial."""

    def __init__(
        self, bench: Workbench, record: Record, evidence_of: Callable[[Trial], Evidence]
    ) -> None:
        self._bench, self._record, self._evidence_of = bench, record, evidence_of

    def score(self, trial: Trial, model: TrainedModel) -> None:
        """Fills in a trial's scores, and stores its model for `predict` if that is the best."""
        bench, record = self._bench, self._record
        task, evidence = task_of(model.spec), model.evidence
        evidence.store(bench.directory, trial.name)
        trial.scores = comparison.scores_of(task, evidence)
        if model.spec.is_cross_validated:
            trial.scores["out_of_fold"] = True
        if best := record.best_trial:
            trial.sample_gain = self._sample_gain(trial, evidence)
            trial.was_best = self._beats(trial, evidence, best)
        else:
            trial.was_best = True
        trial.outcome = SCORED
        if trial.was_best:
            options = bench.request.base.decision.replace(unfamiliar=None)
            decisions = Decisions.fit(task, options, evidence.plain.outputs, guard=None)
            trial_run = None if model.head else trial.name
            BestSoFar(model.spec, decisions, model.head, trial_run).store(bench.directory)
            record.best = trial.name

    def is_hopeless(self, trial: Trial, half_way_scores: dict[str, Any]) -> bool:
        """Tells whether a run is too far behind the best model to catch up."""
        best = self._record.best_trial
        assert best
        examples = estimates.held_out_count(self._bench.data_facts, trial.candidate)
        return comparison.is_hopeless(self._bench.task, half_way_scores, best.scores, examples)

    def describe(self, trial: Trial) -> str:
        """States a trial's score or other outcome, and what the trial is."""
        if trial.outcome != SCORED:
            return f"{trial.title}: {trial.outcome}"
        scores, task = trial.scores, self._bench.task
        names = [task.main]
        if task.objective.is_uneven(self._bench.train.labels) and "balanced_accuracy" in scores:
            names.append("balanced_accuracy")
        shown = ", ".join(f"{name} {task.presentation.show(scores[name])}" for name in names)
        kind = "out-of-fold" if scores.get("out_of_fold") else "validation"
        return f"{shown} on {scores['examples']:,} {kind} images, by {trial.title}"

    def _sample_gain(self, trial: Trial, evidence: Evidence) -> float | None:
        """Compares a head with the best earlier head that learnt from just as many images."""
        rivals = [
            other
            for other in self._record.trials
            if other.was_best and other.candidate.examples == trial.candidate.examples
        ]
        if trial.candidate.method != "head" or not rivals:
            return None
        gain = comparison.gain_over(self._bench.task, evidence, self._evidence_of(rivals[-1]))
        return gain.mean / (gain.standard_error or 1)

    def _beats(self, trial: Trial, evidence: Evidence, best: Trial) -> bool:
        if trial.is_too_large != best.is_too_large:
            return best.is_too_large
        if trial.candidate.method == "head_run":
            return False
        request, task = self._bench.request, self._bench.task
        old = self._evidence_of(best)
        is_format_1 = self._record.is_format_1
        if is_format_1 or (request.states("evaluation.monitor") and not request.balances):
            metric = self._bench.config(trial).evaluation.metric
            gain = comparison.metric_gain(task, evidence, old, metric)
            if abs(gain.mean) > gain.standard_error > 0:
                return gain.mean > 0
        if is_format_1:  # Its stages were chosen without augmented images.
            return comparison.gain_over(task, evidence.without_augmented(), old).exceeds(0)
        has_new_weights = trial.candidate.is_balanced and not best.candidate.is_balanced
        if has_new_weights and not request.balances:
            return comparison.are_class_weights_better(task, evidence, old)
        situation = self._bench.situation(self._record)
        margin = policy.margin_to_win(situation, trial.candidate, best.candidate)
        return comparison.gain_over(task, evidence, old, request.balances).exceeds(margin)
