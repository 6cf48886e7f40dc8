"""Finishes a run: fits the decision rules, scores the test data, exports, and writes the report.

Nothing here changes the training state, so a job that is stopped midway simply repeats all of it.
"""

import dataclasses
from typing import Any

from classifier.config.tasks import Decision
from classifier.data.images.preprocessing import Preprocessing
from classifier.errors import Stopped, UserError
from classifier.evaluation.answers import write_answers
from classifier.evaluation.details import make_details, store_details
from classifier.evaluation.evaluator import Evaluator
from classifier.evaluation.scores import score
from classifier.evaluation.shipped import SeenImages, shipped_scores
from classifier.inference import drift
from classifier.inference.decisions import Decisions, is_fitted
from classifier.inference.model import AnsweredSplit
from classifier.planning.plan import Plan
from classifier.reports import page
from classifier.reports.history import History
from classifier.runs.directory import check_classes, open_saved
from classifier.runs.export_folder import SAVED_MODEL, ExportFolder
from classifier.runs.tensors import Tensors
from classifier.runtime.files import absolute
from classifier.runtime.hardware import return_free_memory
from classifier.serving.export import write_export
from classifier.tasks.base import task_of
from classifier.tasks.records import Scores
from classifier.training.job import Job
from classifier.training.loop import Loop
from classifier.training.start import Resume, Start

# These values of `export.checkpoint` always name a checkpoint of the run itself.
_OWN_CHECKPOINTS = ("best", "latest")


def check_can_export(job: Job, plan: Plan) -> None:
    """Raises before training if the export folder or `export.checkpoint` would fail after it."""
    config = plan.config
    run = job.run
    if not (job.workers.is_chief and config.train.callbacks.enable_checkpoint_and_export):
        return
    if not (job.is_restart and run.is_run):
        ExportFolder(run / "export", SAVED_MODEL).check()
    name = config.export.checkpoint
    if name in _OWN_CHECKPOINTS:
        return
    possible_paths = {absolute(name), run / name, run / f"checkpoints/{name}"}
    if possible_paths & {run.checkpoints.path(step) for step in _steps_kept_at_end(plan)}:
        return
    try:
        checkpoint = run.checkpoint(name)
    except UserError as error:
        raise UserError(
            f"export.checkpoint: {error} To export a checkpoint that has not been saved yet, list "
            "its step in train.checkpoint.at_steps."
        ) from None
    check_classes(checkpoint, plan.spec, run)


def _steps_kept_at_end(plan: Plan) -> set[int]:
    """Returns the steps whose checkpoints the config says will exist when training ends."""
    timeline = plan.timeline
    options = plan.config.train.checkpoint
    steps = {*(options.at_steps or ()), timeline.total_steps}
    if timeline.stage_steps:
        steps.update(timeline.stage_ends)
    if period := options.every_steps:
        last_periodic = timeline.total_steps // period * period
        steps.update(last_periodic - age * period for age in range(options.keep))
    return {step for step in steps if step <= timeline.total_steps}


def check_new_targets(job: Job, evaluator: Evaluator) -> None:
    """Raises if an exported run cannot meet the config's precision or recall targets.

    This runs before any of the run's files change, so that a refusal leaves the run as it was.
    """
    config = evaluator.spec.config
    workers = job.workers
    if not (config.decision.precision or config.decision.recall):
        return
    if not workers.from_chief(lambda: "export" in job.run.summary()):
        return
    checkpoint = workers.from_chief(lambda: job.run.checkpoint(config.export.checkpoint))
    if evaluator.can_score_features:  # The feature cache may already have them.
        with workers.together():
            evaluator.cache_features(checkpoint.weights, ["validation"])
    outputs = evaluator.outputs("validation", checkpoint.weights)
    task = task_of(evaluator.spec)
    evaluator.drop_cached_features(["validation"])
    rule = workers.from_chief(lambda: task.calibration.fit_rule(outputs, config.decision))
    Decisions(dataclasses.replace(task, rule=rule)).require_targets()


def finish(job: Job, loop: Loop) -> dict[str, Any]:
    """Scores and exports the chosen checkpoint, writes the report, and returns the summary."""
    config = loop.config
    writer = loop.writer
    pipelines = loop.evaluator.pipelines
    # Another run's checkpoint may have another backbone, for which no kept feature is valid.
    is_own_checkpoint = config.export.checkpoint in _OWN_CHECKPOINTS
    loop.evaluator.drop_cached_features(["train"] if is_own_checkpoint else pipelines)
    checkpoint = None
    if config.train.callbacks.enable_checkpoint_and_export:
        writer.save()
        return_free_memory()
        checkpoint = job.workers.from_chief(lambda: open_saved(job.run)[1])
    weights = checkpoint.weights if checkpoint else loop.state.inference_weights()
    step = checkpoint.step if checkpoint else loop.host.step
    return_free_memory()

    results: dict[str, Any] = {"validation": loop.host.validation}
    if loop.host.best:
        results["best"] = _best_entry(job, loop, loop.host.best)
    decisions, answered_splits = _fit_decisions(job, loop, weights, step)
    decisions.require_targets()
    has_fitted_decisions = is_fitted(decisions.task, config.decision)
    if has_fitted_decisions:
        results["decision"] = decisions.describe()
    if "test" in pipelines and not config.evaluation.skip_eval:
        raw_scores = loop.score("test", weights, step) | {"checkpoint_step": step}
        test = _answer_split(job, loop, decisions, "test", weights, step)
        answered_splits.append(test)
        scores = score(decisions.task, test.outputs, test.examples, config.logged_metrics)
        results["test"] = raw_scores | scores
        writer.log({"split": "test", **results["test"]})
    seen = job.workers.from_chief(lambda: SeenImages.by(job.run))
    export_scores = {
        answered.split: shipped_scores(
            writer.spec, decisions, answered, seen, config.logged_metrics
        )
        for answered in answered_splits
    }
    _merge_export_scores(results, export_scores, step, config.decision)

    if checkpoint:
        results["export"] = {"checkpoint": config.export.checkpoint, "step": step}
        split = next(name for name in ("validation", "test", "train") if name in pipelines)
        with job.workers.together():
            if job.workers.is_chief:
                examples = pipelines[split].examples
                if has_fitted_decisions:
                    decisions.store(job.run, checkpoint)
                folder = job.run / "export"
                preprocessing = Preprocessing.of(config.train_dataset)
                reference: drift.Reference = {}
                if answered_splits:
                    reference = answered_splits[0].drift_reference(decisions.task, preprocessing)
                write_export(
                    writer.spec, checkpoint, decisions, folder, examples, export_scores, reference
                )
    if status := job.workers.vote(job.stop.exit_status):
        job.workers.wait_before_exit()
        raise Stopped(status)

    summary = writer.make_summary("finished", **results)
    with job.workers.together():
        if answered_splits and config.train.callbacks.enable_metrics_log and job.workers.is_chief:
            write_answers(job.run, decisions.task, answered_splits)
        if config.train.callbacks.enable_report and job.workers.is_chief:
            details = None
            if answered_splits:
                network = loop.evaluator.loaded(weights)
                details = make_details(
                    writer.spec, decisions, answered_splits[-1], seen, step, network
                )
            history = History(job.run.shown, writer.spec, loop.host.lines, summary, summary["best"])
            page.write(page.report(history, details), job.run / "report.html")
            if details:
                store_details(job.run, details)
    with job.workers.together():
        writer.write_summary(summary)
    return summary


def leave_unfinished(job: Job, loop: Loop) -> dict[str, Any]:
    """Marks the run as stopped, without a test score or an export, as a trial of `auto` needs.

    Returns the best validation scores, with the `outputs` and the `split` that gave them.
    """
    best = loop.host.best
    assert best
    if ("validation", best["step"]) not in loop.outputs:
        loop.score("validation", job.run.checkpoint("best").weights, best["step"])
    loop.writer.write_summary(loop.writer.make_summary("stopped"))
    validation = loop.evaluator.pipelines["validation"].examples
    return best | {"outputs": loop.outputs["validation", best["step"]], "split": validation}


def summary_if_done(job: Job, plan: Plan, start: Start) -> dict[str, Any] | None:
    """Returns the stored summary if the run is finished and exported as the config asks."""
    config = plan.config
    summary = {} if job.is_restart else job.run.summary()
    has_ended = summary.get("stopped_early") or summary.get("step") == plan.timeline.total_steps
    if summary.get("status") != "finished" or not has_ended:
        return None
    if Decision.parse(summary.get("decision", {}).get("options")) != config.decision:
        return None
    if config.decision.recall and "recall_thresholds" not in summary["decision"]:
        # An earlier release fitted each recall target separately, and left them out of the scores.
        return None
    if not config.train.callbacks.enable_checkpoint_and_export:
        return summary
    is_exported_as_asked = summary["export"]["checkpoint"] == config.export.checkpoint
    has_export = ExportFolder(job.run / "export", SAVED_MODEL).has_model
    has_last_checkpoint = isinstance(start, Resume) and start.checkpoint.step == summary["step"]
    return summary if has_last_checkpoint and has_export and is_exported_as_asked else None


def _merge_export_scores(
    results: dict[str, Any], export_scores: dict[str, Scores], step: int, options: Decision
) -> None:
    """Makes the summary's entries for the exported `step` agree with the export's scores.

    Both dicts are updated in place, and the export's values win. If the config sets any decision
    options, an entry of another step is marked as scored before the decision rules.
    """
    for key, split in (("validation", "validation"), ("best", "validation"), ("test", "test")):
        entry = results.get(key)
        if not entry:
            continue
        if split in export_scores and entry.get("checkpoint_step", entry["step"]) == step:
            results[key] = export_scores[split] = entry | export_scores[split]
        elif options.is_stated:
            results[key] = entry | {"before_decisions": True}


def _best_entry(job: Job, loop: Loop, best: dict[str, Any]) -> dict[str, Any]:
    """Returns the summary's `best`: the best validation scores, plus what the methods add."""
    callbacks = loop.config.train.callbacks

    def score_best(split: str) -> dict[str, Any]:
        if best["step"] == loop.host.step:
            return loop.score(split, loop.state.inference_weights(), best["step"])
        if not (callbacks.enable_checkpoint_and_export and callbacks.enable_keep_best):
            return {}
        checkpoint = job.workers.from_chief(lambda: job.run.checkpoint("best"))
        return loop.score(split, checkpoint.weights, checkpoint.step) if checkpoint else {}

    method_values: dict[str, Any] = {}
    for method in loop.state.methods:
        method_values |= method.describe_best(score_best)
    if method_values:
        loop.writer.plot_best(best | method_values)
    return best | method_values


def _fit_decisions(
    job: Job, loop: Loop, weights: Tensors, step: int
) -> tuple[Decisions, list[AnsweredSplit]]:
    """Fits the decision rules that the config asks for to the validation outputs of `weights`.

    Also returns the answered validation split in a list, which is empty if that is not scored.
    """
    config = loop.config
    evaluator = loop.evaluator
    task = task_of(loop.plan.spec)
    needs_fitting = is_fitted(task, config.decision)
    is_scored = not config.evaluation.skip_eval
    if "validation" not in evaluator.pipelines or not (needs_fitting or is_scored):
        return Decisions(task), []
    if config.decision.unfamiliar and evaluator.can_score_features:
        # One pass of the backbone then gives both the logits and the features.
        splits = ["validation", "test"] if is_scored else ["validation"]
        with job.workers.together():
            without_features = [
                split
                for split in splits
                if split in evaluator.pipelines and evaluator.pipelines[split].features is None
            ]
            evaluator.cache_features(weights, without_features)
    is_own_checkpoint = config.export.checkpoint in _OWN_CHECKPOINTS
    has_outputs = is_own_checkpoint and ("validation", step) in loop.outputs
    # Outputs from images and from features differ in their last bits, so `unfamiliar` never
    # reuses the outputs that were kept during training.
    if config.decision.unfamiliar or not has_outputs:
        loop.score("validation", weights, step)
    outputs = loop.outputs["validation", step]
    decisions = Decisions(task)
    if needs_fitting:
        decisions = job.workers.from_chief(lambda: evaluator.decisions(weights, outputs))
    validation = _answer_split(job, loop, decisions, "validation", weights, step)
    return decisions, [validation] if is_scored else []


def _answer_split(
    job: Job, loop: Loop, decisions: Decisions, split: str, weights: Tensors, step: int
) -> AnsweredSplit:
    """Applies the decision rules to the outputs that `loop.score` has kept for a split."""
    evaluator = loop.evaluator
    outputs = loop.outputs[split, step]
    with job.workers.together():
        distances = None
        if decisions.bank is not None:
            distances = evaluator.distances(split, weights, decisions)
        decided = decisions.of_split(outputs.logits, distances)
    examples = evaluator.pipelines[split].examples
    is_out_of_fold = evaluator.is_out_of_fold(split)
    return AnsweredSplit(split, examples, outputs, decided, is_out_of_fold, distances)
