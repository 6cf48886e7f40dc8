"""Implements `classifier.auto`: opens the run directory, searches, and finishes the winner."""

import contextlib
import html
import logging
import os
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from classifier.config.experiment import ExperimentConfig
from classifier.data.class_names import parse_classes
from classifier.data.prepared import PreparedData
from classifier.runs.directory import RunDirectory
from classifier.runs.lock import Lock
from classifier.runtime import signals
from classifier.runtime.console import JobProgress, deduplicated_logs, show_logs
from classifier.serving.predictor import Predictor
from classifier.training.trainer import train_and_eval
from classifier.workflows.auto import finishing, from_names, rounds
from classifier.workflows.auto.clock import Clock
from classifier.workflows.auto.request import Request
from classifier.workflows.auto.search import Search
from classifier.workflows.auto.workbench import Workbench
from classifier.workflows.one_machine import local_strategy

log = logging.getLogger(__name__)
# The runs inside a search would bury its own few lines under theirs.
_SILENCED = ("classifier.training", "classifier.inference", "classifier.serving")


class Result(NamedTuple):
    """Holds the config and the summary of the winner's run, and the lines that list the trials."""

    config: ExperimentConfig
    summary: dict[str, Any]
    trials: list[str]
    comparison: Sequence[str] = ()  # the lines that compare the model with the one before it


class _WinningPredictor(Predictor):
    """Predicts with the best model. A notebook displays it as the models tried and the report."""

    def __init__(self, run: RunDirectory, trials: list[str]) -> None:
        super().__init__(run.path)
        self._run = run
        self._trials = "\n".join(trials)

    def __repr__(self) -> str:
        return f"{self._trials}\nThe run is {self._run.shown}."

    def _repr_html_(self) -> str:
        run = self._run
        trials = f"<pre>{html.escape(self._trials)}</pre>"
        if not run.files.exists(run / "report.html"):
            return trials
        page = html.escape(run.files.read(run / "report.html").decode())
        return f'{trials}<iframe sandbox srcdoc="{page}" width="100%" height="720"></iframe>'


def auto(
    data: Any,
    minutes: float = 10,
    model_dir: str | os.PathLike[str] | None = None,
    overrides: Iterable[str] = (),
    *,
    restart: bool = False,
    max_megabytes: float | None = None,
    classes: Iterable[str] | None = None,
    callbacks: Sequence[Any] = (),
) -> Predictor:
    """Trains the best model that fits in `minutes`, and returns its `Predictor`.

    If `model_dir` holds an earlier search, that search goes on, unless `restart` is set.
    `data` is a path, or anything that `train_and_eval` accepts as `data=`. Each override has the
    form `dotted.key=value`. With `max_megabytes`, the run also gets an int8 LiteRT export of at
    most that size. With `classes`, the images need no labels: the model is trained from those
    names alone, and its accuracy is unknown. The Keras `callbacks` are given to every run that the
    search trains, and to the final run. Errors and stop signals are handled as in `train_and_eval`.
    """
    began = time.monotonic()
    request = Request(
        data,
        minutes,
        os.fspath(model_dir) if model_dir else None,
        overrides,
        calibrates=classes is None,
        max_megabytes=max_megabytes,
        callbacks=callbacks,
    )
    if classes is None:
        result = run_auto(request, began, restart)
    else:
        result = run_from_names(request, parse_classes(classes), began, restart)
    return _WinningPredictor(RunDirectory(request.model_dir), [*result.trials, *result.comparison])


def run_auto(request: Request, began: float, restart: bool) -> Result:
    """Carries out one invocation of `auto`. `began` is its start, from `time.monotonic()`."""
    show_logs()
    log.info(f"Reading the data. The run is {request.model_dir}.")
    strategy = local_strategy(request.base.runtime, "auto")
    directory = RunDirectory(request.model_dir)
    prepared = PreparedData()
    clock = Clock(60 * request.minutes, began)
    progress = JobProgress(clock.spent, clock.budget_seconds)
    with contextlib.ExitStack() as stack:
        stack.enter_context(deduplicated_logs(_SILENCED))
        stack.enter_context(progress.shown())
        progress.show_activity("Reading the data")
        with directory.held(for_auto=True), contextlib.ExitStack() as undo:
            lock = undo.enter_context(Lock(directory.files, directory.path, ".auto"))
            earlier_decision = rounds.exported_decision(directory)
            record, splits = rounds.open_round(request, prepared, restart)
            if record.spent:  # Starting again is free, or a stop would change the plans.
                clock.set_spent(record.spent)
            bench = Workbench(request, splits, prepared, clock)
            if not record.is_format_1:
                bench.check()
            search = Search(bench, record, lock, strategy, progress)
            search.save()
            stack.push(undo.pop_all())
        rounds.store_manifests(directory, splits)
        bench.announce_data()
        if earlier_decision and not restart:
            rounds.warn_of_dropped_decision_keys(earlier_decision, request)
        search.run()
        progress.show_activity("Scoring and exporting the winner")
        was_finished = record.finished == record.winner and "export" in directory.summary()
        config, summary = finishing.finish(search, strategy)
        if not was_finished:
            search.save()
        progress.show_activity("Comparing the model with the one before it")
        comparison = finishing.compare_with_earlier(directory, request.in_memory_data)
        return Result(config, summary, finishing.describe_trials(search), comparison)


def run_from_names(request: Request, classes: Sequence[str], began: float, restart: bool) -> Result:
    """Carries out one invocation of `auto --classes`."""
    show_logs()
    from_names.check_request(request)
    log.info(f"Reading the data. The run is {request.model_dir}.")
    strategy = local_strategy(request.base.runtime, "auto")
    directory = RunDirectory(request.model_dir)
    images = from_names.list_unlabelled(request, classes)
    clock = Clock(60 * request.minutes, began)
    progress = JobProgress(clock.spent, clock.budget_seconds)
    with contextlib.ExitStack() as stack:
        stack.enter_context(deduplicated_logs(_SILENCED))
        stack.enter_context(progress.shown())
        with directory.held(for_auto=True):
            stack.enter_context(Lock(directory.files, directory.path, ".auto"))
            identity = from_names.identity(request, classes, images)
            record = rounds.open_round_from_names(request, identity, restart)
            if not (record.trials and directory.files.exists(directory / from_names.TABLE)):
                from_names.label_sample(request, classes, images, record, clock, progress)
        progress.show_activity("Fitting and exporting the model")
        (trial,) = record.trials
        config = from_names.run_config(request, trial, images)
        summary = train_and_eval(config, strategy, request.callbacks, _for_auto=True)
        signals.end_run()
        if request.max_megabytes:
            finishing.export_int8(directory, trial, request.max_megabytes, summary)
    return Result(config, summary, from_names.closing_lines(request, classes))
