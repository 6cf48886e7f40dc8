"""`classifier.evaluate`: scores a saved run."""

import logging
import os
from typing import Any

from classifier.data.examples import Examples
from classifier.data.prepared import PreparedData
from classifier.errors import UserError
from classifier.evaluation import saved_data
from classifier.evaluation.answers import Answered
from classifier.evaluation.decisions import Decisions, is_fitted
from classifier.evaluation.details import Details, make_details
from classifier.evaluation.evaluator import Evaluator
from classifier.evaluation.shipped import Seen, describe_scores, shipped_scores, warnings_of
from classifier.planning.plan import task_of
from classifier.runs.checkpoints import Checkpoint
from classifier.runs.directory import RunDirectory, open_saved
from classifier.runs.spec import RunSpec
from classifier.runtime.console import show_logs
from classifier.runtime.devices.strategy import one_device
from classifier.runtime.failures import explained_errors
from classifier.runtime.files import absolute
from classifier.runtime.settings import exact_float32
from classifier.tasks.base import Scores

log = logging.getLogger(__name__)
PathLike = str | os.PathLike[str]


def evaluate(
    run_dir: PathLike,
    checkpoint: PathLike | None = None,
    data_dir: PathLike | None = None,
    *,
    image_dir: PathLike | None = None,
    data: Any = None,
) -> dict[str, Any]:
    """Scores the run's validation data, or all of `data_dir` or `data`, on one device in float32.

    Of the run's own data, moved to `data_dir` or given again as `data`, the validation split is
    scored. `image_dir` is where a table's paths start. `checkpoint` is `best`, `latest` or a path;
    by default, the run's `export.checkpoint`.
    """
    show_logs()
    one_device()
    run = RunDirectory(run_dir)
    spec, chosen = open_saved(run, checkpoint)
    path, images = (
        None if p is None else absolute(os.path.expanduser(p)) for p in (data_dir, image_dir)
    )
    if path is None and data is None:
        split, examples = saved_data.scored_data(run, saved_data.moved(spec, None, images))
    else:
        split, examples = saved_data.named_data(run, spec, path, images, data)
    decisions = decisions_of(run, spec, chosen)
    return score_checkpoint(spec, chosen, split, examples, decisions, Seen.by(run))


def score_checkpoint(
    spec: RunSpec,
    chosen: Checkpoint,
    split: str,
    examples: Examples,
    decisions: Decisions,
    seen: Seen,
) -> Scores:
    task, answered = decisions.task, _answered(spec, chosen, split, examples, decisions)
    scores = shipped_scores(spec, decisions, answered, seen, spec.config.logged_metrics)
    for warning in scores["warnings"]:
        log.warning(warning)
    for line in describe_scores(task, scores):
        log.info(line)
    which = {"step": chosen.step, "checkpoint": chosen.path}
    return scores | which | task.breakdown(answered.outputs)


def details_of(run: RunDirectory) -> Details:
    """Works out the report's figures, for a run that has stored none."""
    spec, chosen = open_saved(run)
    decisions = decisions_of(run, spec, chosen)
    if "test" in run.summary():
        split, examples = "test", saved_data.own_data(run, spec, "test")
    else:
        split, examples = saved_data.scored_data(run, spec)
    answered = _answered(spec, chosen, split, examples, decisions)
    network = _evaluator(spec, {}).loaded(chosen.weights)
    return make_details(spec, decisions, answered, Seen.by(run), chosen.step, network)


def scores_to_export(
    run: RunDirectory, spec: RunSpec, chosen: Checkpoint, decisions: Decisions
) -> dict[str, Scores]:
    """Returns the checkpoint's recorded scores by split, as its decisions make them."""
    summary = run.summary() if chosen.path.startswith(run.checkpoints.folder) else {}
    logged = [line for line in chosen.metadata.progress.lines if line["split"] == "validation"]
    recorded = {
        "validation": [summary.get("best"), summary.get("validation"), *logged],
        "test": [summary.get("test")],
    }
    found = {}
    for split, entries in recorded.items():
        own = (x for x in entries if x and x.get("checkpoint_step", x["step"]) == chosen.step)
        if not (scores := next(own, None)):
            continue
        if decisions.options.is_stated and "warnings" not in scores:  # from before the decisions
            try:
                examples = saved_data.own_data(run, spec, split)
            except UserError:
                continue
            answered = _answered(spec, chosen, split, examples, decisions)
            metrics = spec.config.logged_metrics
            scores = shipped_scores(spec, decisions, answered, Seen.by(run), metrics)
        found[split] = scores | {"warnings": warnings_of(spec, decisions.task, split, scores)}
    return found


@exact_float32()
@explained_errors()
def decisions_of(run: RunDirectory, spec: RunSpec, chosen: Checkpoint) -> Decisions:
    """Those that the run's end has stored. For any other checkpoint, they are fitted now."""
    task, options = task_of(spec), spec.config.decision
    if not is_fitted(task, options) or "validation" not in spec.data:
        return Decisions(task)
    if stored := Decisions.stored(run, chosen, task, options):
        return stored
    log.info(f"Fitting the decisions of step {chosen.step} to the validation data.")
    try:
        needed = ["validation", *["train"] * bool(options.unfamiliar)]
        splits = {name: saved_data.own_data(run, spec, name) for name in needed}
    except UserError as error:
        raise UserError(
            f"{chosen.path}: its thresholds have not been fitted, and that takes the run's data. "
            f"Let the run finish, and use its export.checkpoint; or put the data back: {error}"
        ) from None
    evaluator = _evaluator(spec, splits)
    outputs = evaluator.outputs("validation", chosen.weights, chosen.path)
    return evaluator.decisions(chosen.weights, outputs)


@exact_float32()
@explained_errors()
def _answered(
    spec: RunSpec, chosen: Checkpoint, split: str, examples: Examples, decisions: Decisions
) -> Answered:
    log.info(f"Scoring step {chosen.step} on {len(examples):,} examples of {examples.origin}.")
    evaluator, features = _evaluator(spec, {split: examples}), None
    if decisions.bank is not None:
        if evaluator.can_score_features:  # one pass gives both
            evaluator.keep_features(chosen.weights, [split])
        features = evaluator.features(split, chosen.weights)
    outputs = evaluator.outputs(split, chosen.weights, chosen.path)
    return Answered(split, examples, outputs, decisions.of_split(outputs.logits, features))


def _evaluator(spec: RunSpec, splits: dict[str, Examples]) -> Evaluator:
    return Evaluator(one_device(), spec, PreparedData().pipelines(spec.config.datasets, splits))
