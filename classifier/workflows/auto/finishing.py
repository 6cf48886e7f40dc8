"""Finishes `auto`: audits the data, makes the winner an ordinary run, and exports that run."""

import logging
import shlex
from typing import Any

import numpy as np
import tensorflow as tf

from classifier.config.experiment import ExperimentConfig
from classifier.config.suggesting import command_for
from classifier.data.samples import as_png
from classifier.errors import UserError, argument
from classifier.evaluation.audit.findings import Audit
from classifier.evaluation.cost import measure_costs
from classifier.inference import best_so_far
from classifier.inference.opening import open_model
from classifier.runs.directory import RunDirectory
from classifier.runs.export_folder import LITERT, ExportFolder
from classifier.runtime import signals
from classifier.serving.export import export
from classifier.serving.exporters.verification import TooLossy
from classifier.training.trainer import train_and_eval
from classifier.workflows.auto import comparison
from classifier.workflows.auto.comparison import Evidence
from classifier.workflows.auto.estimates import MIN_IMAGES_FOR_GUARD
from classifier.workflows.auto.record import SCORED, Trial, best_head
from classifier.workflows.auto.search import Search
from classifier.workflows.auto.workbench import AUDIT_EFFORT
from classifier.workflows.compare.command import closing_lines, run_comparison

log = logging.getLogger(__name__)


def finish(
    search: Search, strategy: tf.distribute.Strategy
) -> tuple[ExperimentConfig, dict[str, Any]]:
    """Scores and exports the winner in the run directory. Returns its config and its summary."""
    bench, record = search.bench, search.record
    directory = bench.directory
    winner = record.trial(record.winner)
    config = bench.config(winner).replace(model_dir=directory.shown)
    if record.finished != winner.name:
        log.info(f"[{bench.clock.spent():,.0f} s] The search has ended.")
        with directory.held(for_auto=True):
            directory.set_aside(keeps_search=True)
        if not record.is_format_1:
            record.leaks = _audit(search, winner, config)
        record.finished = winner.name
        search.save()
    elif directory.summary().get("export"):
        log.info("The search in this folder has already ended.")
    if not directory.is_run:
        _mention_missing_guard(search, config)
        if winner.candidate.method != "head":
            search.restore_run(winner)
        with directory.held(for_auto=True):
            directory.write_leaks(record.leaks)
            if winner.candidate.method != "head":
                directory.copy_from(bench.run_of(winner))
    search.heads.release()
    data = bench.request.in_memory_data
    summary = train_and_eval(
        config,
        strategy,
        bench.request.callbacks,
        data=data,
        _prepared=bench.prepared,
        _for_auto=True,
    )
    signals.end_run()
    directory.files.delete(directory / best_so_far.FILE)
    if max_megabytes := bench.request.max_megabytes:
        export_int8(directory, winner, max_megabytes, summary)
    return config, summary


def describe_trials(search: Search) -> list[str]:
    """Returns a line for each trial, in which a star marks the winner, and any caveats."""
    record, task = search.record, search.bench.task
    has_targets = search.bench.request.base.decision.recall
    lines = [f"Models tried{', before the recall targets are applied' if has_targets else ''}:"]
    for trial in record.trials:
        mark = "*" if trial.name == record.winner else " "
        lines.append(f"{mark} {search.judge.describe(trial)} ({trial.took:,.0f} s)")
    directory = search.bench.directory
    scored = [trial.name for trial in record.trials if trial.outcome == SCORED]
    evidence = {name: each for name in scored if (each := Evidence.stored(directory, name))}
    if winner := evidence.pop(str(record.winner), None):
        count, bias = comparison.optimism(task, winner, list(evidence.values()))
        if count > 1:
            lines.append(
                f"Counting each mean of heads, the same images chose among {count} models, so the "
                f"winner's validation {task.main} may be optimistic by about "
                f"{task.presentation.show_roughly(bias)}."
            )
    return lines


def describe_cost(export_folder: str) -> str:
    """States the size of an export's weights, and measures how long one image takes."""
    model = open_model(export_folder)
    image = as_png(np.zeros((*model.preprocessing.shape[:2], 3), np.uint8))
    ((megabytes, milliseconds),) = measure_costs([model], image)
    return (
        f"The model's weights take {megabytes:,.1f} MB, and it answers one image in "
        f"{milliseconds:,.0f} ms on this machine."
    )


def compare_with_earlier(directory: RunDirectory, own_data: Any) -> list[str]:
    """Compares the run with the model that it has replaced, if any. Returns the lines to print."""
    earlier = directory.last_earlier_model()
    if not earlier:
        return []
    destination = f"{directory.shown}/comparison"
    try:
        result = run_comparison(earlier, directory.shown, None, destination, own_data=own_data)
    except UserError as error:
        return [f"This model could not be compared with the one before it, {earlier}: {error}"]
    lines = closing_lines(result, destination)
    return ["Compared with the model before it:", *(f"  {line}" for line in lines)]


def _audit(search: Search, winner: Trial, config: ExperimentConfig) -> list[int]:
    """Reports what a quick audit finds. Returns the held-out images that copy training images."""
    bench = search.bench
    sample = bench.sample(winner.candidate.examples)
    splits = {**bench.splits, "train": sample}
    head = best_head(search.record.trials)
    has_features = head and head.candidate.examples >= len(sample)
    features = search.heads.pooled_features(head, splits) if head and has_features else None
    audit = Audit(splits, config.task, config.train_dataset, features, AUDIT_EFFORT)
    counts = audit.describe_counts(("label", "duplicate", "leak"))
    log.info(
        f"A quick audit found {counts}. For a full audit, with pictures, run: "
        f"{command_for('audit', bench.request.base)}"
    )
    run_splits = bench.splits_for(config)
    if config.train_dataset.cross_validation_folds:
        del run_splits["validation"]
    return audit.leaks_into(run_splits)


def _mention_missing_guard(search: Search, config: ExperimentConfig) -> None:
    count = len(search.bench.splits_for(config)["validation"])
    if count < MIN_IMAGES_FOR_GUARD and not search.bench.request.states("decision.unfamiliar"):
        log.info(
            "The model gets no check for unfamiliar images. `auto` adds one from "
            f"{MIN_IMAGES_FOR_GUARD} validation images on, and there are {count}."
        )


def export_int8(
    directory: RunDirectory, winner: Trial, max_megabytes: float, summary: dict[str, Any]
) -> None:
    """Writes the int8 LiteRT export unless it is up to date, and checks the export's size."""
    folder = ExportFolder(directory / "tflite", LITERT)
    expected = {"precision": "int8", "step": summary["export"]["step"]}
    if "decision" in summary:
        expected["decision"] = summary["decision"]
    is_up_to_date = folder.has_model and all(
        folder.about().get(key) == value for key, value in expected.items()
    )
    if not is_up_to_date:
        try:
            export(
                directory.path, format="tflite", precision="int8", _max_bytes=1e6 * max_megabytes
            )
        except TooLossy:
            raise UserError(
                f"{argument('max_megabytes')}: every int8 export of at most {max_megabytes:g} "
                "MB changes this model's predictions too much. For a larger export, run: "
                f"classifier export {shlex.quote(directory.shown)} --format tflite "
                "--precision int8"
            ) from None
    megabytes = folder.about()["check"]["bytes"] / 1e6
    if megabytes > max_megabytes:
        raise UserError(
            f"{argument('max_megabytes')}: the int8 export of {winner.title} is "
            f"{megabytes:.2f} MB, which is over the limit. Raise the limit or name a smaller "
            f"model, and use a new {argument('model_dir')}."
        )
    log.info(f"The int8 model is {directory.shown}/tflite/{LITERT.marker} ({megabytes:.2f} MB).")
