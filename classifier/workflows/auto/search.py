"""Runs `auto`: plans, records and trains one stage after another, and exports the best model."""

import contextlib
import functools
import html
import logging
import os
import shlex
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from classifier.config import changes
from classifier.config.experiment import ExperimentConfig
from classifier.config.suggesting import command_for
from classifier.data.holdout import NothingToHoldOut
from classifier.data.prepared import PreparedData
from classifier.data.splits import Splits
from classifier.data.stored import Stored
from classifier.errors import Stopped, UserError, argument, listing
from classifier.runs.directory import AUTO, RunDirectory
from classifier.runs.export_folder import LITERT, ExportFolder
from classifier.runs.lock import Lock
from classifier.runtime import hardware, settings, signals
from classifier.runtime.console import deduplicated_logs, show_logs
from classifier.serving.export import export
from classifier.serving.exporters.verification import TooLossy
from classifier.serving.predictor import Predictor
from classifier.training.loop import OUT_OF_TIME
from classifier.training.state import Diverged
from classifier.training.trainer import train_and_eval
from classifier.workflows.audit.findings import Audit
from classifier.workflows.auto import evidence
from classifier.workflows.auto.planner import MAX_OVERRUN, Planner
from classifier.workflows.auto.record import Record, Stage
from classifier.workflows.auto.request import Request
from classifier.workflows.auto.speed import Speed
from classifier.workflows.backbone import features_of
from classifier.workflows.one_machine import local_strategy

log = logging.getLogger(__name__)
# A stage is abandoned once it overruns the time budget by this fraction of the budget.
_GRACE_FRACTION = 0.15
_AUDIT_EFFORT = 0.25  # relative to the `audit` command


class FinishedRun(NamedTuple):
    """Holds the config and the summary of the winning stage's run."""

    config: ExperimentConfig
    summary: dict[str, Any]


class _WinningPredictor(Predictor):
    """Predicts with the best model. A notebook displays it as the stages tried and the report."""

    def __init__(self, run: RunDirectory, tried: list[str]) -> None:
        super().__init__(run.path)
        self._run = run
        self._tried = "\n".join(tried)

    def __repr__(self) -> str:
        return f"{self._tried}\nThe run is {self._run.shown}."

    def _repr_html_(self) -> str:
        run = self._run
        stages = f"<pre>{html.escape(self._tried)}</pre>"
        if not run.files.exists(run / "report.html"):
            return stages
        page = html.escape(run.files.read(run / "report.html").decode())
        return f'{stages}<iframe sandbox srcdoc="{page}" width="100%" height="720"></iframe>'


def auto(
    data: Any,
    minutes: float = 10,
    model_dir: str | os.PathLike[str] | None = None,
    overrides: Iterable[str] = (),
    *,
    restart: bool = False,
    max_megabytes: float | None = None,
) -> Predictor:
    """Trains the best model that fits in `minutes`, and returns its `Predictor`.

    If `model_dir` holds an interrupted search, that search is resumed, unless `restart` is set.
    `data` is a path, or anything that `train_and_eval` accepts as `data=`. Each override has the
    form `dotted.key=value`. With `max_megabytes`, the run also gets an int8 LiteRT export of at
    most that size. Errors and stop signals are handled as in `train_and_eval`.
    """
    began = time.monotonic()
    request = Request(
        data,
        minutes,
        os.fspath(model_dir) if model_dir else None,
        [overrides] if isinstance(overrides, str) else overrides,
        max_megabytes=max_megabytes,
    )
    search = Search(request, began, restart)
    search.run()
    return _WinningPredictor(search.directory, search.tried())


class Search:
    """Carries out one invocation of `auto`. `began` is its start, from `time.monotonic()`."""

    def __init__(self, request: Request, began: float, restart: bool) -> None:
        show_logs()
        log.info(f"Reading the data, and timing this machine. The run is {request.model_dir}.")
        self.request = request
        self.began = began
        self._restart = restart
        self.directory = RunDirectory(request.model_dir)
        self.prepared = PreparedData()
        self.strategy = local_strategy(request.base.runtime, "auto")
        # A resumed search reads the data in the same way as its first stage did.
        first_run = self._stage_directory("1-scratch")
        if not first_run.is_run:
            first_run = self._stage_directory("1-head")
        if first_run.is_run and not restart:
            self.prepared.stored = Stored.of(first_run, first_run.spec())
        self.splits = self._read_data(first_run.manifests())
        device = hardware.device_type(self.strategy)
        precision = hardware.choose_precision(request.base.runtime.precision, device)
        speed = Speed(self.strategy, self.splits["train"], precision)
        self.planner = Planner(request, self.splits, speed)
        self._safe_augmentations = functools.cache(self._find_safe_augmentations)

    def run(self) -> FinishedRun:
        """Trains stages until the planner has no more, then scores and exports the best one."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(deduplicated_logs())
            with self.directory.held(for_auto=True):
                lock = Lock(self.directory.files, self.directory.path, ".auto")
                self.lock = stack.enter_context(lock)
                self.record = self._open_record(self._restart)
            self.began -= self.record.spent
            self._keep_duplicates_together()
            while not self.record.winner:
                stages = self.record.stages
                if stages and self.record.duplicates is None:
                    self._audit(stages[0])
                elif stages and not stages[-1].outcome:
                    self._train_stage(stages[-1])
                else:
                    self._add_stage_or_choose_winner()
                self.record.spent = self._seconds_spent()
                self.lock.verify()
                self.record.write(self.directory)
            return self._finish(self.winner)

    @property
    def winner(self) -> Stage:
        return next(stage for stage in self.record.stages if stage.name == self.record.winner)

    def tried(self) -> list[str]:
        """Returns a heading and a line for each stage, with its scores. A star marks the winner."""
        config = self._config(self.winner)
        task = self.planner.task
        monitor = config.evaluation.monitor
        metric = task.main if monitor.endswith("loss") else monitor
        caveat = ", before the recall targets are applied" if config.decision.recall else ""
        lines = [f"Models tried, with their validation scores{caveat}:"]
        for stage in self.record.stages:
            result = stage.outcome
            if stage.scores:
                score = task.presentation.show(stage.scores[metric])
                result = f"{metric} {score}, calibrated loss {stage.scores['calibrated_loss']:.4f}"
            epochs = self._config(stage).train.epochs
            unit = "epoch" if epochs == 1 else "epochs"
            length = "" if stage.kind == "head" else f", {epochs} {unit}"
            mark = "*" if stage is self.winner else " "
            lines.append(f"{mark} {stage.title}{length}: {result} ({stage.took:,.0f} s)")
        return lines

    def _read_data(self, manifests: Sequence[bytes] = ()) -> Splits:
        """Reads the data, and raises a UserError if it has no validation split."""
        request = self.request
        splits = None
        with contextlib.suppress(NothingToHoldOut):
            splits = request.read(self.prepared, manifests)
        if splits and "validation" in splits:
            request.guard_against_unfamiliar(len(splits["validation"]))
            return splits
        dataset = request.base.train_dataset
        if not dataset.validation_fraction:
            raise UserError(
                "train_dataset.validation_fraction: `auto` needs validation data to choose the "
                "best model. Remove the key."
            )
        has_groups = dataset.group_column or dataset.group_pattern
        units = "groups" if has_groups else "photos"
        copies = " Copies of a photo count as one." if dataset.duplicates else ""
        raise UserError(
            f"{dataset.data_dir or 'data'}: has too few different {units} to hold any out, and "
            f"`auto` needs validation data to choose the best model.{copies} Add more {units} for "
            "each label."
        )

    def _open_record(self, restart: bool) -> Record:
        """Returns the record to resume, or a new record. Refuses another experiment's directory."""
        directory = self.directory
        identity = self.request.identity(self.splits)
        if restart:
            directory.set_aside()
        record = Record.read(directory)
        differences = changes.differences(record.request, identity) if record else []
        if self.splits.is_recovered:
            # Recovered data has already been verified against the first stage's own record.
            differences = [
                line for line in differences if not line.partition(":")[0].endswith(" data")
            ]
        if differences or (directory.is_run and not record):
            # The data's fingerprints would mean nothing to the user, so they are not shown.
            reasons = [
                f"{line.partition(':')[0]}: changed" if " data:" in line else line
                for line in differences
            ]
            raise UserError(
                f"{directory.shown}: holds another experiment "
                f"({listing(reasons) or 'a run of `train`'}). Choose a new "
                f"{argument('model_dir')}, or use {argument('restart', True)} to move the old "
                "experiment aside. Either way, cached image features are reused."
            )
        return record or Record(identity)

    def _seconds_spent(self) -> float:
        """Returns the time that this job and earlier jobs have used, not counting downloads."""
        return time.monotonic() - self.began - self.planner.candidates.download_seconds

    def _seconds_left(self) -> float:
        return 60 * self.request.minutes - self._seconds_spent()

    def _add_stage_or_choose_winner(self) -> None:
        stages = self.record.stages
        minutes = self.request.minutes
        runtime = self.request.base.runtime
        with settings.for_training(deterministic=runtime.deterministic, xla=runtime.enable_xla):
            new_stage = self.planner.next_stage(
                stages, self._seconds_left, self._safe_augmentations
            )
        contenders = [stage for stage in stages if stage.scores and not stage.is_too_large]
        if new_stage is None:
            self._choose_winner(contenders)
            return
        self._config(new_stage)  # This raises a mistake in the overrides before it is recorded.
        needed_seconds = self._seconds_spent() + new_stage.seconds + new_stage.finishing_seconds
        if contenders:  # There is a model to fall back on, so the new stage gets a time limit.
            reserved = max(stage.finishing_seconds for stage in [*stages, new_stage])
            grace_seconds = 60 * _GRACE_FRACTION * minutes
            new_stage.most_seconds = max(self._seconds_left() + grace_seconds - reserved, 1)
        elif not stages and needed_seconds > 60 * minutes * MAX_OVERRUN:
            log.warning(
                f"{argument('minutes', minutes)} is too short for this data on this machine. The "
                f"quickest good model takes about {needed_seconds / 60:.1f} minutes, including "
                "startup and export. That model is trained anyway."
            )
        stages.append(new_stage)

    def _choose_winner(self, contenders: list[Stage]) -> None:
        monitor = self._config(contenders[0]).evaluation.monitor
        self.record.winner = evidence.best_of(contenders, monitor, self.planner.task).name
        training_keys = self.request.training_keys
        if training_keys and all(stage.kind == "head" for stage in contenders):
            log.warning(
                f"there was only time to fit a head, so {listing(training_keys)} had no effect. "
                f"Raise {argument('minutes')}."
            )

    def _audit(self, first_stage: Stage) -> None:
        """Finds duplicates and leaks, using the features that the first stage needs anyway."""
        config = self._config(first_stage)
        began = time.monotonic()
        _announce(first_stage)
        features = features_of(config, self.splits) if first_stage.kind == "head" else None
        audit = Audit(dict(self.splits), config.task, config.train_dataset, features, _AUDIT_EFFORT)
        self.record.duplicates = []
        if self.splits.is_held_out and not self.request.states("train_dataset.duplicates"):
            self.record.duplicates = audit.sets_to_keep_together()
        if self.record.duplicates:
            # The data is about to be split again, which removes the leaks into the validation data.
            audit.findings = [
                finding._replace(kind="duplicate")
                if finding.kind == "leak" and audit.locate(finding.image).split == "validation"
                else finding
                for finding in audit.findings
            ]
        command = command_for("audit", self.request.base)
        log.info(
            f"A quick audit found {audit.describe_counts()}. For a full audit, with pictures, "
            f"run: {command}"
        )
        self._keep_duplicates_together()
        self.record.leaks = audit.leaks_into(self.splits)
        first_stage.took = time.monotonic() - began

    def _keep_duplicates_together(self) -> None:
        """Splits the data again, so that no recorded set of duplicates is in both splits."""
        duplicates = self.record.duplicates
        if duplicates:
            log.info(
                f"Each set of duplicates ({len(duplicates):,} in all) is kept on one side of the "
                "validation split."
            )
            self.request.add_defaults({"train_dataset.duplicates": duplicates})
            self.splits.update(self._read_data())

    def _find_safe_augmentations(self) -> evidence.SafeAugmentations:
        head = self._ensure_trained(self.record.stages[0])
        if self.request.states("train_dataset.augmenter.flip"):
            flips = self.request.users_flip
        else:
            flips = evidence.are_flips_safe(head, self.splits["validation"])
        color_jitter = evidence.is_color_jitter_safe(head, self.splits["train"])
        return evidence.SafeAugmentations(flips, color_jitter)

    def _ensure_trained(self, stage: Stage) -> RunDirectory:
        """Returns the run of a scored stage, after training it again if the run was deleted."""
        stage_run = self._stage_directory(stage.name)
        best = stage_run.summary().get("best") or {}
        if best.get("step") != stage.scores["step"]:
            self._train(self._config(stage).replace(model_dir=stage_run.shown), finishes=False)
            signals.end_run()
        return stage_run

    def _train_stage(self, stage: Stage) -> None:
        """Trains or resumes a stage, and fills in its outcome, scores and duration."""
        stage_run = self._stage_directory(stage.name)
        began = time.monotonic()
        _announce(stage)
        if stage.kind == "student":
            self._ensure_trained(self.record.stages[0])
        config = self._config(stage).replace(model_dir=stage_run.shown)
        is_resumed = stage_run.is_run
        if stage.most_seconds:
            config = config.replace(train=config.train.replace(max_minutes=stage.most_seconds / 60))
        try:
            stage.scores = self._train(config, finishes=False)
            stage.outcome = "scored"
        except Stopped as stop:
            if stop.code != OUT_OF_TIME:
                raise
            stage.outcome = "given up, since it ran late"
        except Diverged:
            if not stage.most_seconds:  # There is no other model to fall back on.
                raise
            stage.outcome = "diverged"
        stage.took += time.monotonic() - began
        if is_resumed and stage.took < stage.seconds:
            # Earlier jobs did not record their time, so assume that they used the rest.
            self.began -= stage.seconds - stage.took
            stage.took = stage.seconds
        signals.end_run()

    def _finish(self, winner: Stage) -> FinishedRun:
        """Copies the winner's run into `model_dir`, and resumes it there to score and export it."""
        directory = self.directory
        if not directory.is_run:
            log.info(f"The best model is {winner.title}. It is now scored and exported.")
            stage_run = self._ensure_trained(winner)
            with directory.held(for_auto=True):
                directory.write_leaks(self.record.leaks)
                directory.copy_from(stage_run)
        config = self._config(winner).replace(model_dir=directory.shown)
        has_other_decision = directory.spec().config.decision != config.decision
        if has_other_decision and directory.summary().get("export"):
            log.warning(
                f"{directory.shown} was last exported with different `decision` keys, and this "
                "command replaces them. To keep the earlier keys, pass them with --set."
            )
        summary = self._train(config, finishes=True)
        if self.request.max_megabytes:
            self._export_int8(self.request.max_megabytes, summary)
        return FinishedRun(config, summary)

    def _export_int8(self, max_megabytes: float, summary: dict[str, Any]) -> None:
        """Writes the int8 LiteRT export unless it is up to date, and checks the export's size."""
        directory = self.directory
        folder = ExportFolder(directory / "tflite", LITERT)
        expected = {"precision": "int8", "step": summary["export"]["step"]}
        if "decision" in summary:
            expected["decision"] = summary["decision"]
        is_up_to_date = folder.has_model and all(
            folder.about().get(key) == value for key, value in expected.items()
        )
        if not is_up_to_date:
            signals.end_run()
            max_bytes = 1e6 * max_megabytes
            try:
                export(directory.path, format="tflite", precision="int8", _max_bytes=max_bytes)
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
                f"{argument('max_megabytes')}: the int8 export of {self.winner.title} is "
                f"{megabytes:.2f} MB, which is over the limit. Raise the limit or name a smaller "
                f"model, and use a new {argument('model_dir')}."
            )
        log.info(
            f"The int8 model is {directory.shown}/tflite/{LITERT.marker} ({megabytes:.2f} MB)."
        )

    def _train(self, config: ExperimentConfig, finishes: bool) -> dict[str, Any]:
        """Trains or resumes a run, and returns its summary.

        Without `finishes`, the run stops before the test score and the export, and the result is
        its best validation scores.
        """
        data = self.request.in_memory_data
        return train_and_eval(
            config, self.strategy, data=data, _prepared=self.prepared, _finishes=finishes
        )

    def _config(self, stage: Stage) -> ExperimentConfig:
        return self.request.config(stage.keys, is_head=stage.kind == "head")

    def _stage_directory(self, name: str) -> RunDirectory:
        return RunDirectory(f"{self.directory.shown}/{AUTO}/{name}")


def _announce(stage: Stage) -> None:
    log.info(f"Stage {stage.name}: {stage.title}. It takes about {stage.seconds:,.0f} s.")
