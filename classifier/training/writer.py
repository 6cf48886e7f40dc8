"""Writes a job's logs, checkpoints and summary to the run directory, on the chief only."""

import contextlib
import copy
import dataclasses
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Concatenate, NamedTuple, ParamSpec

import numpy as np
import tensorflow as tf

from classifier.config.dataset import PREPROCESSING_KEYS
from classifier.config.user_code import import_root_of
from classifier.data import manifest
from classifier.data.examples import Examples
from classifier.errors import RunError, Stopped
from classifier.inference.out_of_fold import OutOfFold
from classifier.models.probe import probe_logits
from classifier.planning.plan import Plan
from classifier.runs.log import MetricsLog, TensorBoardLog
from classifier.runs.metadata import HostState, Metadata
from classifier.runs.mlflow_sink import MlflowSink
from classifier.runs.sink import Sink
from classifier.runs.tensors import encode
from classifier.runtime import hardware
from classifier.training.job import Job
from classifier.training.state import Diverged, TrainState

log = logging.getLogger(__name__)
P = ParamSpec("P")
OVERLAP_BYTES = 16 * 2**20  # the smallest checkpoint that is worth writing in the background


class _SavePoint(NamedTuple):
    """Identifies a point in the run, so that the same state is not saved twice."""

    step: int
    is_settled: bool
    ended_early: bool


def _on_chief(
    method: Callable[Concatenate["RunWriter", P], None],
) -> Callable[Concatenate["RunWriter", P], None]:
    """Makes a method run on the chief only. The others learn of a failure at the next vote."""

    @functools.wraps(method)
    def guarded(self: "RunWriter", /, *args: P.args, **options: P.kwargs) -> None:
        with self.workers.alone():
            if self.workers.is_chief:
                method(self, *args, **options)

    return guarded


class RunWriter:
    """Writes a run's metrics, checkpoints and summary."""

    def __init__(self, job: Job, plan: Plan, state: TrainState, host: HostState) -> None:
        self.run = job.run
        self.workers = job.workers
        self.hardware = job.hardware
        self.plan = plan
        self.state = state
        self.host = host
        self.spec = plan.spec
        self.callback_options = plan.config.train.callbacks
        self.kept_steps = {*(plan.config.train.checkpoint.at_steps or ()), *state.milestones}
        self.saved_at = time.monotonic()
        self._profiling = contextlib.ExitStack()
        self._save_thread = ThreadPoolExecutor(1, "saving")
        self._pending_save: Future[None] | None = None
        self._last_saved: _SavePoint | None = None
        self._sinks: list[Sink] = []
        self._tensorboard: TensorBoardLog | None = None
        self._is_profiling = False

    @_on_chief
    def begin(
        self,
        splits: dict[str, Examples],
        is_resumed: bool,
        is_restart: bool,
        out_of_fold: OutOfFold | None,
        is_tracked: bool,
    ) -> None:
        """Writes the run's spec and manifests, and rewinds the logs to the job's first step."""
        run = self.run
        host = self.host
        import_path = self.plan.config.model.import_path
        if import_path and not self.spec.probe_logits:
            logits = probe_logits(self.plan.config, self.plan.task.width)
            self.spec = dataclasses.replace(self.spec, probe_logits=logits)
        self.spec = dataclasses.replace(
            self.spec,
            import_root=import_root_of(import_path) if import_path else None,
            resumed_at=[*self.spec.resumed_at, host.step] if is_resumed else [],
            saved_step=host.step if is_resumed else None,
        )
        if is_restart:  # Every check has passed, so a refusal can no longer displace the old run.
            run.set_aside()
        run.begin(self.spec, {name: manifest.encode(split) for name, split in splits.items()})
        if out_of_fold and not is_resumed:
            out_of_fold.store(run)
        if self.callback_options.enable_metrics_log:
            self._sinks.append(MetricsLog(run.files, run / "metrics.jsonl", host.lines))
        if self.callback_options.enable_tensorboard:
            plots_rate = self.plan.config.train.tensorboard.track_lr
            self._tensorboard = TensorBoardLog(
                run.files, run / "tensorboard", host.tensorboard_files, plots_rate
            )
            self._sinks.append(self._tensorboard)
        if is_tracked and self.plan.config.tracking.mlflow:
            self._sinks.append(MlflowSink(run, self.plan.config, host.lines))
        if is_resumed:
            # The previous job may have died after a save, before it deleted older checkpoints.
            run.checkpoints.prune(self.plan.config.train.checkpoint.keep, self._protected_steps())

    @_on_chief
    def log(self, line: dict[str, Any]) -> None:
        """Adds a line of metrics to the host state and to every sink."""
        self.run.lock.verify()
        self.host.lines.append(line)
        for sink in self._sinks:
            sink.add(line)
        if not self.callback_options.enable_checkpoint_and_export:  # No job will resume this one.
            self._commit(self.host.lines)

    @_on_chief
    def plot_best(self, best: dict[str, Any]) -> None:
        """Adds the best checkpoint's scores to TensorBoard, under `best/`."""
        if self._tensorboard:
            self._tensorboard.add(best | {"split": "best"})

    @_on_chief
    def log_weights(self) -> None:
        """Adds a histogram of each weight to TensorBoard, if the config asks for that."""
        if self._tensorboard and self.plan.config.train.tensorboard.write_model_weights:
            weights = {name: weight.numpy() for name, weight in self.state.weights.items()}
            self._tensorboard.add_histograms(self.host.step, weights)

    @_on_chief
    def set_profiling(self, enabled: bool) -> None:
        """Starts or stops TensorFlow's profiler, unless it is already in that state."""
        if enabled and not self._is_profiling:
            folder = self.run.files.written_by_tensorflow(self.run / "tensorboard")
            tf.profiler.experimental.start(self._profiling.enter_context(folder))
            self._profiling.callback(tf.profiler.experimental.stop)
        elif not enabled:
            self._profiling.close()
        self._is_profiling = enabled

    @_on_chief
    def save(self, may_overlap: bool = False) -> None:
        """Saves a checkpoint and deletes older ones, unless this state is already saved.

        With `may_overlap`, a large state is encoded now, and written while training continues.
        """
        run = self.run
        host = self.host
        self._wait_for_save()
        point = _SavePoint(host.step, host.is_settled, host.ended_early)
        if not self.callback_options.enable_checkpoint_and_export or point == self._last_saved:
            return
        self.state.check_step(host.step)
        contents = encode(self.state.named_variables(), self._check_finite)
        run.lock.verify()
        self._flush()
        metadata = self._metadata()
        protected_steps = self._protected_steps()

        def write() -> None:
            run.checkpoints.save(contents, metadata)
            self.spec = dataclasses.replace(self.spec, saved_step=metadata.step)
            run.write_spec(self.spec)
            self._commit(metadata.progress.lines)
            run.checkpoints.prune(self.plan.config.train.checkpoint.keep, protected_steps)
            self._last_saved = point
            self.saved_at = time.monotonic()

        if may_overlap and sum(map(len, contents.values())) >= OVERLAP_BYTES:
            self.saved_at = math.inf  # No timed save falls due while this one is written.
            self._pending_save = self._save_thread.submit(write)
        else:
            write()

    @_on_chief
    def raise_if_save_failed(self) -> None:
        """Raises the error of a background save that has failed. It never waits for a save."""
        if self._pending_save and self._pending_save.done():
            self._wait_for_save()

    def _wait_for_save(self) -> None:
        """Waits for the background save, if there is one, and raises any error that it had."""
        if pending := self._pending_save:
            # Wait before forgetting the save, so that it is still pending if a signal interrupts.
            pending.exception()
            self._pending_save = None
            pending.result()

    def make_summary(self, status: str, **results: Any) -> dict[str, Any]:
        """Returns the contents of `summary.json`. `results` add entries, or replace the scores."""
        host = self.host
        timings = {
            "epoch_seconds": [round(seconds, 4) for seconds in host.epoch_seconds],
            "training_seconds": round(host.training_seconds, 4),
            "evaluation_seconds": round(host.evaluation_seconds, 4),
        }
        return {
            "status": status,
            "step": host.step,
            "epoch": self.plan.timeline.epoch_at(host.step),
            "stopped_early": host.ended_early,
            "train": host.train,
            "validation": host.validation,
            "best": host.best,
            **results,
            "global_batch": self.spec.global_batch,
            **(timings if self.callback_options.enable_time_history else {}),
            "versions": hardware.versions(),
            "hardware": self.hardware,
        }

    @_on_chief
    def write_summary(self, summary: dict[str, Any]) -> None:
        self.run.lock.verify()
        self._flush()
        self.run.write_summary(summary)
        if summary["status"] == "finished":
            self._commit(self.host.lines)
        for sink in self._sinks:
            sink.close(summary["status"])

    @contextlib.contextmanager
    def recording_interruptions(self) -> Iterator[None]:
        """Writes `summary.json` if the block is stopped or fails, and waits for any last save."""
        try:
            yield
        except Stopped:
            self._try_to_write_summary(self.make_summary("stopped"))
            step = self.spec.saved_step
            if self.plan.config.only_fits_head:
                saved = ", with the fitted head saved" if step else ""
                log.info(f"Stopped{saved}. Run the same command to continue.")
            elif step:
                log.info(f"Stopped, with step {step:,} saved. Run the same command to continue.")
            else:
                log.info(f"Stopped at step {self.host.step:,}.")
            raise
        except Exception as error:
            self._try_to_write_summary(self.make_summary("failed", error=str(error)[:1000]))
            raise
        finally:
            self._save_thread.shutdown()  # Nothing may be written after the lock is released.

    def _try_to_write_summary(self, summary: dict[str, Any]) -> None:
        """Writes the summary, ignoring errors, which would hide the one that ended the job."""
        with contextlib.suppress(RunError, OSError):
            self._wait_for_save()
        with contextlib.suppress(RunError, OSError):
            self.set_profiling(False)
            self.write_summary(summary)

    def _commit(self, lines: list[dict[str, Any]]) -> None:
        for sink in self._sinks:
            sink.commit(lines)

    def _flush(self) -> None:
        for sink in self._sinks:
            sink.flush()
        if self._tensorboard:
            self.host.tensorboard_files = self._tensorboard.closed_files

    def _protected_steps(self) -> set[int | None]:
        """Returns the steps whose checkpoints are never deleted to make room for newer ones."""
        best = self.host.best if self.callback_options.enable_keep_best else None
        return {*self.kept_steps, best["step"] if best else None}

    def _check_finite(self, name: str, value: np.ndarray) -> None:
        if value.dtype.kind == "f" and not np.isfinite(value).all():
            raise Diverged(name, self.host.step)

    def _metadata(self) -> Metadata:
        timeline = self.plan.timeline
        config = self.plan.config
        return Metadata(
            step=self.host.step,
            epoch=timeline.epoch_at(self.host.step),
            optimizer=config.model.optimizer.name,
            model={"name": config.model.name, "model_params": config.model.model_params},
            preprocessing={key: getattr(config.train_dataset, key) for key in PREPROCESSING_KEYS},
            progress=copy.deepcopy(self.host),  # Training may continue during the write.
            steps_per_epoch=timeline.steps_per_epoch,
            global_batch=self.spec.global_batch,
            rate_batch=self.spec.rate_batch,
            accumulation_steps=self.plan.accumulation_steps,
            import_root=self.spec.import_root,
            class_names=self.spec.class_names,
            label_statistics=self.spec.label_statistics,
            versions=hardware.versions(),
            hardware=self.hardware,
        )
