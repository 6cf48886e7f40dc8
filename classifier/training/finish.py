"""After the last step: the decisions, the test score, the export, the report and the summary.

Nothing here changes the state, so a job that is stopped just does all of it again.
"""

import dataclasses
from typing import Any

from classifier.config.tasks import Decision
from classifier.errors import Stopped, UserError
from classifier.evaluation.answers import write_answers
from classifier.evaluation.details import make_details, store_details
from classifier.evaluation.evaluator import Evaluator
from classifier.evaluation.scores import score
from classifier.evaluation.shipped import Seen, shipped_scores
from classifier.inference.decisions import Decisions, is_fitted
from classifier.inference.model import AnsweredSplit
from classifier.planning.plan import Plan
from classifier.reports import page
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


def check_can_finish(job: Job, plan: Plan) -> None:
    """Refuses now what would otherwise be refused after all the training."""
    config, run = plan.config, job.run
    if not (job.workers.is_chief and config.train.callbacks.enable_checkpoint_and_export):
        return
    if not (job.is_restart and run.is_run):
        ExportFolder(run / "export", SAVED_MODEL).check()
    if (which := config.export.checkpoint) in ("best", "latest"):
        return
    timeline = plan.timeline
    coming = {*(config.train.checkpoint.at_steps or ()), timeline.total_steps}
    coming |= set(timeline.stage_ends if timeline.stage_steps else ())
    if every := config.train.checkpoint.every_steps:
        coming |= {
            (timeline.total_steps // every - n) * every for n in range(config.train.checkpoint.keep)
        }
    paths = {absolute(which), run / which, run / f"checkpoints/{which}"}
    if not paths & {run.checkpoints.path(step) for step in coming if step <= timeline.total_steps}:
        try:
            checkpoint = run.checkpoint(which)
        except UserError as error:
            raise UserError(
                f"export.checkpoint: {error} To export one that is yet to come, list its step in "
                "train.checkpoint.at_steps."
            ) from None
        check_classes(checkpoint, plan.spec, run)


def check_new_targets(job: Job, evaluator: Evaluator) -> None:
    """For a finished run: refuses targets that it cannot meet, before any of its files change."""
    config, workers = evaluator.spec.config, job.workers
    if not (config.decision.precision or config.decision.recall):
        return
    if not workers.from_chief(lambda: "export" in job.run.summary()):
        return
    chosen = workers.from_chief(lambda: job.run.checkpoint(config.export.checkpoint))
    if evaluator.can_score_features:  # which the cache may have
        with workers.together():
            evaluator.keep_features(chosen.weights, ["validation"])
    outputs, task = evaluator.outputs("validation", chosen.weights), task_of(evaluator.spec)
    evaluator.forget_features(["validation"])
    rule = workers.from_chief(lambda: task.calibration.fit_rule(outputs, config.decision))
    Decisions(dataclasses.replace(task, rule=rule)).require_targets()


def finish(job: Job, loop: Loop) -> dict[str, Any]:
    config, writer, pipelines = loop.config, loop.writer, loop.evaluator.pipelines
    is_own = config.export.checkpoint in ("best", "latest")  # or its backbone may be any
    loop.evaluator.forget_features(["train"] if is_own else pipelines)
    chosen = None
    if config.train.callbacks.enable_checkpoint_and_export:
        writer.save()
        return_free_memory()
        chosen = job.workers.from_chief(lambda: open_saved(job.run)[1])
    weights = chosen.weights if chosen else loop.state.inference_weights()
    step = chosen.step if chosen else loop.host.step
    return_free_memory()
    results: dict[str, Any] = {"validation": loop.host.validation, **_best_record(job, loop)}
    decisions, answered = _decide(job, loop, weights, step)
    decisions.require_targets()
    if fits := is_fitted(decisions.task, config.decision):
        results["decision"] = decisions.describe()
    if "test" in pipelines and not config.evaluation.skip_eval:
        moment = loop.score("test", weights, step) | {"checkpoint_step": step}
        answered.append(last := _answered(job, loop, decisions, "test", weights, step))
        plain = score(decisions.task, last.outputs, last.examples, config.logged_metrics)
        results["test"] = moment | plain
        writer.log({"split": "test", **results["test"]})
    seen = job.workers.from_chief(lambda: Seen.by(job.run))
    shipped = {
        each.split: shipped_scores(writer.spec, decisions, each, seen, config.logged_metrics)
        for each in answered
    }
    _put_shipped_scores(results, shipped, step, config.decision)
    if chosen:
        results["export"] = {"checkpoint": config.export.checkpoint, "step": step}
        split = next(name for name in ("validation", "test", "train") if name in pipelines)
        with job.workers.together():
            if job.workers.is_chief:
                examples = pipelines[split].examples
                if fits:
                    decisions.store(job.run, chosen)
                write_export(writer.spec, chosen, decisions, job.run / "export", examples, shipped)
    if status := job.workers.vote(job.stop.exit_status):
        raise Stopped(status)
    summary = writer.summary("finished", **results)
    with job.workers.together():
        if answered and config.train.callbacks.enable_metrics_log and job.workers.is_chief:
            write_answers(job.run, decisions.task, answered)
        if config.train.callbacks.enable_report and job.workers.is_chief:
            details = None
            if answered:
                network = loop.evaluator.loaded(weights)
                details = make_details(writer.spec, decisions, answered[-1], seen, step, network)
            history = page.History(
                job.run.shown, writer.spec, loop.host.lines, summary, summary["best"]
            )
            page.write(page.report(history, details), job.run / "report.html")
            if details:
                store_details(job.run, details)
    with job.workers.together():
        writer.end(summary)
    return summary


def leave_unfinished(job: Job, loop: Loop) -> dict[str, Any]:
    """For a stage of `auto`: the best validation scores, with a loss that stages can compare."""
    best = loop.host.best
    assert best
    if ("validation", best["step"]) not in loop.outputs:
        loop.score("validation", job.run.checkpoint("best").weights, best["step"])
    loss = loop.plan.task.scoring.calibrated_loss(loop.outputs["validation", best["step"]])
    loop.writer.end(loop.writer.summary("stopped"))
    return best | {"calibrated_loss": loss}


def summary_if_done(job: Job, plan: Plan, start: Start) -> dict[str, Any] | None:
    summary, config = {} if job.is_restart else job.run.summary(), plan.config
    has_ended = summary.get("stopped_early") or summary.get("step") == plan.timeline.total_steps
    if summary.get("status") != "finished" or not has_ended:
        return None
    if Decision.parse(summary.get("decision", {}).get("options")) != config.decision:
        return None
    if config.decision.recall and "recall_thresholds" not in summary["decision"]:
        return None  # its release fitted each target alone, and scored the answers without them
    if not config.train.callbacks.enable_checkpoint_and_export:
        return summary
    is_exported_as_asked = summary["export"]["checkpoint"] == config.export.checkpoint
    is_exported = ExportFolder(job.run / "export", SAVED_MODEL).has_model
    is_whole = (
        isinstance(start, Resume) and start.checkpoint.step == summary["step"] and is_exported
    )
    return summary if is_whole and is_exported_as_asked else None


def _put_shipped_scores(
    results: dict[str, Any], shipped: dict[str, Scores], step: int, options: Decision
) -> None:
    """Merges the two, so that each entry of the summary at the exported step is the export's."""
    for key, split in (("validation", "validation"), ("best", "validation"), ("test", "test")):
        if not (entry := results.get(key)):
            continue
        if split in shipped and entry.get("checkpoint_step", entry["step"]) == step:
            results[key] = shipped[split] = entry | shipped[split]
        elif options.is_stated:
            results[key] = entry | {"before_decisions": True}


def _best_record(job: Job, loop: Loop) -> dict[str, Any]:
    best, switches = loop.host.best, loop.config.train.callbacks
    if not best:
        return {}

    def score_best(split: str) -> dict[str, Any]:
        if best["step"] == loop.host.step:
            return loop.score(split, loop.state.inference_weights(), best["step"])
        if not (switches.enable_checkpoint_and_export and switches.enable_keep_best):
            return {}
        saved = job.workers.from_chief(lambda: job.run.checkpoint("best"))
        return loop.score(split, saved.weights, saved.step) if saved else {}

    methods = loop.state.methods
    more = {key: value for each in methods for key, value in each.describe_best(score_best).items()}
    if more:
        loop.writer.plot_best(best | more)
    return {"best": best | more}


def _decide(
    job: Job, loop: Loop, weights: Tensors, step: int
) -> tuple[Decisions, list[AnsweredSplit]]:
    """With the answers of the validation data, if that is scored."""
    config, evaluator, task = loop.config, loop.evaluator, task_of(loop.plan.spec)
    fits, scores = is_fitted(task, config.decision), not config.evaluation.skip_eval
    if "validation" not in evaluator.pipelines or not (fits or scores):
        return Decisions(task), []
    if config.decision.unfamiliar and evaluator.can_score_features:  # one pass gives both
        splits = filter(evaluator.pipelines.get, ["validation", *["test"] * scores])
        with job.workers.together():
            lacking = [split for split in splits if evaluator.pipelines[split].features is None]
            evaluator.keep_features(weights, lacking)
    is_own = config.export.checkpoint in ("best", "latest")
    # Outputs from images and from features differ in their last bits.
    if config.decision.unfamiliar or not (is_own and ("validation", step) in loop.outputs):
        loop.score("validation", weights, step)
    outputs, decisions = loop.outputs["validation", step], Decisions(task)
    if fits:
        decisions = job.workers.from_chief(lambda: evaluator.decisions(weights, outputs))
    return decisions, [_answered(job, loop, decisions, "validation", weights, step)] * scores


def _answered(
    job: Job, loop: Loop, decisions: Decisions, split: str, weights: Tensors, step: int
) -> AnsweredSplit:
    evaluator, outputs = loop.evaluator, loop.outputs[split, step]
    with job.workers.together():
        features = None if decisions.bank is None else evaluator.features(split, weights)
        decided = decisions.of_split(outputs.logits, features)
    return AnsweredSplit(split, evaluator.pipelines[split].examples, outputs, decided)
