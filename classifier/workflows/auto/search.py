"""`classifier.auto`: plans a stage, records it, runs it, and at last finishes the best."""

import contextlib
import functools
import html
import logging
import os
import shlex
import time
from collections.abc import Iterable, Sequence
from typing import Any

from classifier.config import changes
from classifier.config.experiment import ExperimentConfig
from classifier.config.suggesting import command_for
from classifier.data.holdout import NothingToHoldOut
from classifier.data.prepared import PreparedData
from classifier.data.splits import Splits
from classifier.data.stored import Stored
from classifier.errors import Stopped, UserError, listing
from classifier.runs.directory import AUTO, RunDirectory
from classifier.runs.export_folder import LITERT, ExportFolder
from classifier.runs.lock import Lock
from classifier.runtime import hardware, settings, signals
from classifier.runtime.console import once_each, show_logs
from classifier.serving.export import export
from classifier.serving.exporters.verification import TooLossy
from classifier.serving.predictor import Predictor
from classifier.training.loop import OUT_OF_TIME
from classifier.training.state import Diverged
from classifier.training.trainer import train_and_eval
from classifier.workflows.audit.findings import Audit
from classifier.workflows.auto import evidence
from classifier.workflows.auto.planner import STRETCHED, Planner
from classifier.workflows.auto.record import Record, Stage
from classifier.workflows.auto.request import Request
from classifier.workflows.auto.speed import Speed
from classifier.workflows.backbone import features_of
from classifier.workflows.one_machine import local_strategy

log = logging.getLogger(__name__)
_GRACE = 0.15  # of the minutes: a stage that runs this late is given up
_AUDIT_EFFORT = 0.25


class _Winner(Predictor):
    """Is the predictor of the best model, which a notebook shows as its report."""

    def __init__(self, run: RunDirectory, tried: list[str]) -> None:
        super().__init__(run.path)
        self._run, self._tried = run, "\n".join(tried)

    def __repr__(self) -> str:
        return f"{self._tried}\nThe run is {self._run.shown}."

    def _repr_html_(self) -> str:
        run, shown = self._run, f"<pre>{html.escape(self._tried)}</pre>"
        if not run.files.exists(run / "report.html"):
            return shown
        page = html.escape(run.files.read(run / "report.html").decode())
        return f'{shown}<iframe sandbox srcdoc="{page}" width="100%" height="720"></iframe>'


def auto(
    data: Any,
    minutes: float = 10,
    model_dir: str | os.PathLike[str] | None = None,
    overrides: Iterable[str] = (),
    *,
    restart: bool = False,
    max_megabytes: float | None = None,
) -> Predictor:
    """Trains the best model that the minutes allow, or goes on doing so. Returns its `Predictor`.

    `data` is a path, or what `train_and_eval` takes as `data=`. Each override is
    `dotted.key=value`. With `max_megabytes`, the run also gets an int8 LiteRT export of at most
    that size. Errors and stops are those of `train_and_eval`.
    """
    began, overrides = time.monotonic(), [overrides] if isinstance(overrides, str) else overrides
    request = Request(
        data,
        minutes,
        os.fspath(model_dir) if model_dir else None,
        overrides,
        max_megabytes=max_megabytes,
    )
    search = Search(request, began, restart)
    search.run()
    return _Winner(search.home, search.tried())


class Search:
    """Is one job of `auto`. `began` is by the monotonic clock."""

    def __init__(self, request: Request, began: float, restart: bool) -> None:
        show_logs()
        log.info(f"Reading the data, and timing this machine. The run is {request.model_dir}.")
        self.request, self.began = request, began
        self.home, self.prepared = RunDirectory(request.model_dir), PreparedData()
        self.strategy = local_strategy(request.base.runtime, "auto")
        # A job that goes on reads the data as its first stage did.
        first = self._place("1-scratch" if self._place("1-scratch").is_run else "1-head")
        if first.is_run and not restart:
            self.prepared.stored = Stored.of(first, first.spec())
        self._restart, self.splits = restart, self._read(first.manifests())
        device = hardware.device_type(self.strategy)
        precision = hardware.choose_precision(request.base.runtime.precision, device)
        self.planner = Planner(
            request, self.splits, Speed(self.strategy, self.splits["train"], precision)
        )
        self._harmless = functools.cache(self._find_harmless)

    def run(self) -> tuple[ExperimentConfig, dict[str, Any]]:
        """The winner's config and summary."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(once_each())
            with self.home.held(for_auto=True):
                self.lock = stack.enter_context(Lock(self.home.files, self.home.path, ".auto"))
                self.record = self._open_record(self._restart)
            self.began -= self.record.spent
            self._keep_duplicates_together()
            while not self.record.winner:
                stages = self.record.stages
                if stages and self.record.duplicates is None:
                    self._audit(stages[0])
                elif stages and not stages[-1].outcome:
                    self._train(stages[-1])
                else:
                    self._decide()
                self.record.spent = self._spent()
                self.lock.verify()
                self.record.write(self.home)
            return self._finish(self.winner)

    @property
    def winner(self) -> Stage:
        return next(stage for stage in self.record.stages if stage.name == self.record.winner)

    def tried(self) -> list[str]:
        config = self._config(self.winner)
        task, monitor = self.planner.task, config.evaluation.monitor
        monitor = task.main if monitor.endswith("loss") else monitor
        before = ", before the recall targets" if config.decision.recall else ""
        lines = [f"Tried, with the validation scores{before}:"]
        for stage in self.record.stages:
            scores, epochs = stage.scores, self._config(stage).train.epochs
            result = stage.outcome
            if scores:
                score = task.presentation.show(scores[monitor])
                result = f"{monitor} {score}, loss {scores['calibrated_loss']:.4f}"
            length = "" if stage.kind == "head" else f", {epochs} epoch{'s' * (epochs != 1)}"
            mark = "*" if stage is self.winner else " "
            lines.append(f"{mark} {stage.title}{length}: {result} ({stage.took:,.0f} s)")
        return lines

    def _read(self, manifests: Sequence[bytes] = ()) -> Splits:
        """Reads the data, which has to have a validation split."""
        request, splits = self.request, None
        with contextlib.suppress(NothingToHoldOut):
            splits = request.read(self.prepared, manifests)
        if splits and "validation" in splits:
            request.guard_against_unfamiliar(len(splits["validation"]))
            return splits
        dataset = request.base.train_dataset
        if not dataset.validation_fraction:
            raise UserError(
                "train_dataset.validation_fraction: `auto` needs validation data to choose by. "
                "Remove the key."
            )
        has_groups = dataset.group_column or dataset.group_pattern
        units = "groups" if has_groups else "photos"
        copies = " Copies of a photo count as one." if dataset.duplicates else ""
        raise UserError(
            f"{dataset.data_dir or 'data'}: has too few different {units} to hold any out, and "
            f"`auto` needs validation data to choose by.{copies} Add other {units} of each label."
        )

    def _open_record(self, restart: bool) -> Record:
        home, facts = self.home, self.request.facts(self.splits)
        if restart:
            home.set_aside()
        record = Record.read(home)
        found = changes.differences(record.request, facts) if record else []
        if self.splits.is_recovered:  # and so verified against the first stage's own record
            found = [line for line in found if not line.partition(":")[0].endswith(" data")]
        if found or (home.is_run and not record):
            lines = (f"{f.partition(':')[0]}: changed" if " data:" in f else f for f in found)
            raise UserError(
                f"{home.shown}: holds another experiment ({listing(lines) or 'a run of `train`'})"
                ". Choose a new --model_dir, or use --restart, which sets it aside. Either way, "
                "no image's features are computed twice."
            )
        return record or Record(facts)

    def _spent(self) -> float:
        return time.monotonic() - self.began - self.planner.rungs.download_seconds

    def _left(self) -> float:
        return 60 * self.request.minutes - self._spent()

    def _decide(self) -> None:
        """On another stage, or else on the winner."""
        stages, minutes = self.record.stages, self.request.minutes
        runtime = self.request.base.runtime
        with settings.for_training(deterministic=runtime.deterministic, xla=runtime.enable_xla):
            stage = self.planner.next_stage(stages, self._left, self._harmless)
        if stage is None:
            scored = [each for each in stages if each.scores and not each.is_too_large]
            self.record.winner = evidence.best_of(
                scored, self._config(scored[0]).evaluation.monitor, self.planner.task
            ).name
            if self.request.training_keys and all(each.kind == "head" for each in scored):
                log.warning(
                    f"only a head was fitted in the time, so {listing(self.request.training_keys)} "
                    "had no effect. Raise --minutes."
                )
            return
        self._config(stage)  # a mistake in the user's keys is never recorded
        needed = self._spent() + stage.seconds + stage.finishing_seconds
        if any(each.scores and not each.is_too_large for each in stages):
            reserved = max(each.finishing_seconds for each in [*stages, stage])
            stage.most_seconds = max(self._left() + 60 * _GRACE * minutes - reserved, 1)
        elif not stages and needed > 60 * minutes * STRETCHED:
            log.warning(
                f"--minutes {minutes:g} is too little here. With the start and the export, the "
                f"quickest good model takes about {needed / 60:.1f} minutes. It is trained now."
            )
        stages.append(stage)

    def _audit(self, first: Stage) -> None:
        """On the features that the first stage needs anyway."""
        config, began = self._config(first), time.monotonic()
        _announce(first)
        features = features_of(config, self.splits) if first.kind == "head" else None
        audit = Audit(dict(self.splits), config.task, config.train_dataset, features, _AUDIT_EFFORT)
        self.record.duplicates = []
        if self.splits.is_held_out and not self.request.states("train_dataset.duplicates"):
            self.record.duplicates = audit.sets_to_keep_together()
        if self.record.duplicates:  # which mends the leaks into the validation data
            audit.findings = [
                x._replace(kind="duplicate")
                if x.kind == "leak" and audit.locate(x.image)[0] == "validation"
                else x
                for x in audit.findings
            ]
        command = command_for("audit", self.request.base)
        log.info(f"A quick audit: {audit.counts()}. For a closer one, with pictures: {command}")
        self._keep_duplicates_together()
        self.record.leaks = audit.leaks_into(self.splits)
        first.took = time.monotonic() - began

    def _keep_duplicates_together(self) -> None:
        if sets := self.record.duplicates:
            log.info(f"Each set of duplicates ({len(sets):,}) is kept on one side of the split.")
            self.request.take({"train_dataset.duplicates": sets})
            self.splits.update(self._read())

    def _find_harmless(self) -> evidence.Harmless:
        head, flips = self._trained(self.record.stages[0]), self.request.users_flip
        if not self.request.states("train_dataset.augmenter.flip"):
            flips = evidence.survives_mirroring(head, self.splits["validation"])
        return evidence.Harmless(flips, evidence.survives_relighting(head, self.splits["train"]))

    def _trained(self, stage: Stage) -> RunDirectory:
        """The run of a stage that has been scored. If it was deleted since, it is made again."""
        place = self._place(stage.name)
        if (place.summary().get("best") or {}).get("step") != stage.scores["step"]:
            self._run(self._config(stage).replace(model_dir=place.shown), finishes=False)
            signals.end_run()
        return place

    def _train(self, stage: Stage) -> None:
        place, began = self._place(stage.name), time.monotonic()
        _announce(stage)
        if stage.kind == "student":
            self._trained(self.record.stages[0])
        config, was_begun = self._config(stage).replace(model_dir=place.shown), place.is_run
        if stage.most_seconds:
            config = config.replace(train=config.train.replace(max_minutes=stage.most_seconds / 60))
        try:
            stage.scores, stage.outcome = self._run(config, finishes=False), "scored"
        except Stopped as stop:
            if stop.code != OUT_OF_TIME:
                raise
            stage.outcome = "given up, since it ran late"
        except Diverged:
            if not stage.most_seconds:  # there is no other model
                raise
            stage.outcome = "diverged"
        stage.took += time.monotonic() - began
        if was_begun and stage.took < stage.seconds:  # earlier jobs have spent the rest
            self.began -= stage.seconds - stage.took
            stage.took = stage.seconds
        signals.end_run()

    def _finish(self, stage: Stage) -> tuple[ExperimentConfig, dict[str, Any]]:
        if not self.home.is_run:
            log.info(f"The best is {stage.title}. Its run now resumes, to be scored and exported.")
            place = self._trained(stage)
            with self.home.held(for_auto=True):
                self.home.write_leaks(self.record.leaks)
                self.home.copy_from(place)
        config = self._config(stage).replace(model_dir=self.home.shown)
        if self.home.spec().config.decision != config.decision and self.home.summary().get(
            "export"
        ):
            log.warning(
                f"{self.home.shown} was last exported with other `decision` keys, which this "
                "command's now replace. To keep them, give them to it with --set."
            )
        summary = self._run(config, finishes=True)
        if most := self.request.max_megabytes:
            self._export_within(most, summary)
        return config, summary

    def _export_within(self, most: float, summary: dict[str, Any]) -> None:
        place = ExportFolder(self.home / "tflite", LITERT)
        wanted = {"precision": "int8", "step": summary["export"]["step"]}
        wanted |= {"decision": summary["decision"]} if "decision" in summary else {}
        if not (place.has_model and all(place.about().get(k) == x for k, x in wanted.items())):
            signals.end_run()
            try:
                export(self.home.path, format="tflite", precision="int8", _most_bytes=1e6 * most)
            except TooLossy:
                raise UserError(
                    f"--max_megabytes: no int8 export of at most {most:g} MB keeps this model's "
                    f"answers. For a larger one: classifier export {shlex.quote(self.home.shown)} "
                    "--format tflite --precision int8"
                ) from None
        if (size := place.about()["check"]["bytes"] / 1e6) > most:
            raise UserError(
                f"--max_megabytes: the int8 export of {self.winner.title} has {size:.2f} MB. Raise "
                "the limit, or name a smaller model, in a new --model_dir."
            )
        log.info(f"The int8 model is {self.home.shown}/tflite/{LITERT.marker}, of {size:.2f} MB.")

    def _run(self, config: ExperimentConfig, finishes: bool) -> dict[str, Any]:
        given = self.request.given
        return train_and_eval(
            config, self.strategy, data=given, _prepared=self.prepared, _finishes=finishes
        )

    def _config(self, stage: Stage) -> ExperimentConfig:
        return self.request.config(stage.keys, is_head=stage.kind == "head")

    def _place(self, name: str) -> RunDirectory:
        return RunDirectory(f"{self.home.shown}/{AUTO}/{name}")


def _announce(stage: Stage) -> None:
    log.info(f"Stage {stage.name}: {stage.title}. It takes about {stage.seconds:,.0f} s.")
