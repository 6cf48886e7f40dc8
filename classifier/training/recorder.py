"""All that a job writes to its run directory. Only the chief writes."""

import contextlib
import copy
import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

import numpy as np
import tensorflow as tf

from classifier.config.dataset import PREPROCESSING_KEYS
from classifier.data import manifest
from classifier.data.examples import Examples
from classifier.errors import RunError
from classifier.runs.log import MetricsLog, TensorBoardLog
from classifier.runs.tensors import encode
from classifier.runtime.background import Background
from classifier.runtime.imports import root_of
from classifier.training.job import Job
from classifier.training.plan import Plan
from classifier.training.state import Progress, Variables

P = ParamSpec("P")
OVERLAP_BYTES = 16 * 2**20  # a smaller state is written in a moment


class Diverged(RunError):
    def __init__(self, what: str, step: int) -> None:
        super().__init__(
            f"{what} not finite at step {step}, and nothing was saved after that. Likely causes: a "
            "model.learning_rate.initial_lr that is too high or has no warm-up, or float16. "
            "model.optimizer.global_clipnorm may help too."
        )


def _on_chief(
    method: Callable[Concatenate["Recorder", P], None],
) -> Callable[Concatenate["Recorder", P], None]:
    @functools.wraps(method)
    def guarded(self: "Recorder", /, *args: P.args, **options: P.kwargs) -> None:
        with self.job.team.alone():
            if self.job.team.is_chief:
                method(self, *args, **options)

    return guarded


class Recorder:
    def __init__(self, job: Job, plan: Plan, state: Variables, progress: Progress) -> None:
        self.job, self.plan, self.state, self.progress = job, plan, state, progress
        self.record = plan.record
        self.switches = plan.config.train.callbacks
        self.kept_steps = {*(plan.config.train.checkpoint.at_steps or ()), *state.milestones}
        self.saved_at = time.monotonic()
        self.writer = Background()
        self._saved: tuple[int, bool, bool] | None = None
        self._metrics: MetricsLog | None = None
        self._tensorboard: TensorBoardLog | None = None
        self._is_profiling = False

    @_on_chief
    def begin(self, splits: dict[str, Examples], is_resumed: bool) -> None:
        """Winds the logs back to the step that the job starts from."""
        run, progress, name = self.job.run, self.progress, self.plan.config.model.import_path
        self.record = dataclasses.replace(
            self.record,
            import_root=root_of(name) if name else None,
            resumed_at=[*self.record.resumed_at, progress.step] if is_resumed else [],
            saved_step=progress.step if is_resumed else None,
        )
        run.begin(self.record, {name: manifest.encode(split) for name, split in splits.items()})
        if self.switches.enable_metrics_log:
            self._metrics = MetricsLog(run.files, run / "metrics.jsonl", progress.lines)
        if self.switches.enable_tensorboard:
            self._tensorboard = TensorBoardLog(
                run.files, run / "tensorboard", progress.tensorboard_files
            )
        if is_resumed:
            # The last job may have died between a save and its deletions.
            run.checkpoints.prune(self.plan.config.train.checkpoint.keep, self._always_kept())

    @_on_chief
    def log(self, line: dict[str, Any]) -> None:
        self.job.run.lock.verify()
        self.progress.lines.append(line)
        if self._metrics:
            self._metrics.add(line)
        if self._tensorboard:
            shows_rate = self.plan.config.train.tensorboard.track_lr
            self._tensorboard.add(
                {k: v for k, v in line.items() if shows_rate or k != "learning_rate"}
            )

    @_on_chief
    def plot_best(self, best: dict[str, Any]) -> None:
        if self._tensorboard:
            self._tensorboard.add(best | {"split": "best"})

    @_on_chief
    def log_weights(self) -> None:
        if self._tensorboard and self.plan.config.train.tensorboard.write_model_weights:
            weights = {name: weight.numpy() for name, weight in self.state.weights.items()}
            self._tensorboard.add_histograms(self.progress.step, weights)

    @_on_chief
    def profile(self, wanted: bool) -> None:
        if wanted and not self._is_profiling:
            tf.profiler.experimental.start(self.job.run / "tensorboard")
        elif self._is_profiling and not wanted:
            tf.profiler.experimental.stop()
        self._is_profiling = wanted

    @_on_chief
    def save(self, may_overlap: bool = False) -> None:
        """With `may_overlap`, a large state is encoded now, and written while training goes on."""
        run, progress = self.job.run, self.progress
        self.writer.wait()
        moment = (progress.step, progress.is_settled, progress.ended_early)
        if not self.switches.enable_checkpoint_and_export or moment == self._saved:
            return
        if step := int(self.state.diverged_at.numpy()):
            raise Diverged("the loss was", step)
        contents = encode(self.state.named(), self._check_finite)
        run.lock.verify()
        self._flush()
        metadata, kept = copy.deepcopy(self._metadata()), self._always_kept()

        def write() -> None:
            run.checkpoints.save(contents, metadata)
            self.record = dataclasses.replace(self.record, saved_step=metadata["step"])
            run.write_record(self.record)
            run.checkpoints.prune(self.plan.config.train.checkpoint.keep, kept)
            self._saved, self.saved_at = moment, time.monotonic()

        if may_overlap and sum(map(len, contents.values())) >= OVERLAP_BYTES:
            self.saved_at = math.inf  # no save by the clock is due meanwhile
            self.writer.start(write)
        else:
            write()

    @_on_chief
    def raise_failed_save(self) -> None:
        self.writer.check()

    def summary(self, status: str, **more: Any) -> dict[str, Any]:
        progress, config = self.progress, self.plan.config
        seconds = {
            "epoch_seconds": [round(seconds, 4) for seconds in progress.epoch_seconds],
            "training_seconds": round(progress.training_seconds, 4),
            "evaluation_seconds": round(progress.evaluation_seconds, 4),
        }
        return {
            "status": status,
            "step": progress.step,
            "epoch": self.plan.timeline.epoch_at(progress.step),
            "stopped_early": progress.ended_early,
            "train": progress.train,
            "validation": progress.validation,
            "best": progress.best,
            **more,
            "global_batch": self.record.global_batch,
            **(seconds if config.train.callbacks.enable_time_history else {}),
            **self.job.environment(),
        }

    @_on_chief
    def end(self, summary: dict[str, Any]) -> None:
        self.job.run.lock.verify()
        self._flush()
        self.job.run.write_summary(summary)

    def end_unfinished(self, summary: dict[str, Any]) -> None:
        """Whatever ended the job may make this fail too, and is the better message."""
        with contextlib.suppress(RunError, OSError):
            self.writer.wait()
        with contextlib.suppress(RunError, OSError):
            self.profile(False)
            self.end(summary)

    def _flush(self) -> None:
        if self._metrics:
            self._metrics.flush()
        if self._tensorboard:
            self._tensorboard.flush()
            self.progress.tensorboard_files = self._tensorboard.closed_files

    def _always_kept(self) -> set[int | None]:
        best = self.progress.best if self.switches.enable_keep_best else None
        return {*self.kept_steps, best["step"] if best else None}

    def _check_finite(self, name: str, value: np.ndarray) -> None:
        if value.dtype.kind == "f" and not np.isfinite(value).all():
            raise Diverged(f"{name} was", self.progress.step)

    def _metadata(self) -> dict[str, Any]:
        timeline, config = self.plan.timeline, self.plan.config
        return {
            "step": self.progress.step,
            "epoch": timeline.epoch_at(self.progress.step),
            "steps_per_epoch": timeline.steps_per_epoch,
            "global_batch": self.record.global_batch,
            "rate_batch": self.record.rate_batch,
            "accumulation_steps": self.plan.accumulation_steps,
            "optimizer": config.model.optimizer.name,
            "model": {"name": config.model.name, "model_params": config.model.model_params},
            "import_root": self.record.import_root,
            "preprocessing": {k: getattr(config.train_dataset, k) for k in PREPROCESSING_KEYS},
            "class_names": self.record.class_names,
            **self.job.environment(),
            "progress": vars(self.progress),
        }
