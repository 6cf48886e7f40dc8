"""After the last step: the test score, the export, the report and the summary.

Nothing here changes the state, so a job that is stopped just does all of it again.
"""

from typing import Any

from classifier.errors import Stopped
from classifier.reports import page
from classifier.reports.details import Details, make_details, store_details
from classifier.runs.checkpoints import Checkpoint
from classifier.runs.saved import open_saved
from classifier.runs.tensors import WEIGHTS, Tensors
from classifier.runtime.hardware import return_free_memory
from classifier.serving.export import is_exported, write_export
from classifier.training.job import Job
from classifier.training.loop import Loop
from classifier.training.plan import Plan


def finish(job: Job, loop: Loop) -> dict[str, Any]:
    config, recorder, pipelines = loop.config, loop.recorder, loop.evaluator.pipelines
    loop.evaluator.forget_features()  # the chosen checkpoint may be any
    chosen = None
    if config.train.callbacks.enable_checkpoint_and_export:
        recorder.save()
        return_free_memory()
        chosen = job.checkpoint_from_chief(lambda: open_saved(job.run)[1])
    tensors = chosen.weights if chosen else loop.learner.state.tensors(*WEIGHTS)
    step = chosen.step if chosen else loop.progress.step
    return_free_memory()
    results = _best_record(job, loop)
    if "test" in pipelines and not config.evaluation.skip_eval:
        results["test"] = loop.score("test", tensors, step) | {"checkpoint_step": step}
        recorder.log({"split": "test", **results["test"]})
    if chosen:
        results["export"] = {"checkpoint": config.export.checkpoint, "step": step}
        split = next(name for name in ("validation", "test", "train") if name in pipelines)
        with job.team.together():
            if job.team.is_chief:
                examples, test = pipelines[split].examples, results.get("test")
                write_export(recorder.record, chosen, job.run / "export", examples, test)
    reports = config.train.callbacks.enable_report
    details = _details(loop, tensors, step) if reports else None
    if status := job.team.vote(job.stop.exit_status):
        raise Stopped(status)
    summary = recorder.summary("finished", **results)
    with job.team.together():
        if reports and job.team.is_chief:
            history = page.History(
                job.run.shown, recorder.record, loop.progress.lines, summary, summary["best"]
            )
            page.write(page.report(history, details), job.run / "report.html")
            if details:
                store_details(job.run, details)
    with job.team.together():
        recorder.end(summary)
    return summary


def summary_if_done(job: Job, plan: Plan, own: Checkpoint | None) -> dict[str, Any] | None:
    summary, config = job.run.summary(), plan.config
    has_ended = summary.get("stopped_early") or summary.get("step") == plan.timeline.total_steps
    if summary.get("status") != "finished" or not has_ended:
        return None
    if not config.train.callbacks.enable_checkpoint_and_export:
        return summary
    is_exported_as_asked = summary["export"]["checkpoint"] == config.export.checkpoint
    is_whole = own and own.step == summary["step"] and is_exported(job.run / "export")
    return summary if is_whole and is_exported_as_asked else None


def _best_record(job: Job, loop: Loop) -> dict[str, Any]:
    best, switches = loop.progress.best, loop.config.train.callbacks
    if not best:
        return {}

    def score(split: str) -> dict[str, Any]:
        if best["step"] == loop.progress.step:
            return loop.score(split, loop.learner.state.tensors(*WEIGHTS), best["step"])
        if not (switches.enable_checkpoint_and_export and switches.enable_keep_best):
            return {}
        saved = job.checkpoint_from_chief(lambda: job.run.checkpoint("best"))
        return loop.score(split, saved.weights, saved.step) if saved else {}

    methods = loop.learner.state.methods
    more = {key: value for each in methods for key, value in each.describe_best(score).items()}
    if more:
        loop.recorder.plot_best(best | more)
    return {"best": best | more}


def _details(loop: Loop, tensors: Tensors, step: int) -> Details | None:
    evaluator = loop.evaluator
    split = next((name for name in ("test", "validation") if name in evaluator.pipelines), None)
    if split is None or loop.config.evaluation.skip_eval:
        return None
    is_own = loop.config.export.checkpoint in ("best", "latest")
    if split == "validation" and not (is_own and (split, step) in loop.predictions):
        loop.score(split, tensors, step)
    examples = evaluator.pipelines[split].examples
    return make_details(
        loop.predictions[split, step], examples, evaluator.preprocessing, split, step
    )
