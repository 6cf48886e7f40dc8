"""All that a job writes to its run directory. Only the chief writes."""

import contextlib
import copy
import dataclasses
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec

import numpy as np
import tensorflow as tf

from classifier.config.dataset import PREPROCESSING_KEYS
from classifier.config.user_code import root_of
from classifier.data import manifest
from classifier.data.examples import Examples
from classifier.errors import RunError, Stopped
from classifier.planning.plan import Plan
from classifier.runs.log import MetricsLog, TensorBoardLog
from classifier.runs.metadata import HostState, Metadata
from classifier.runs.tensors import encode
from classifier.runtime import hardware
from classifier.training.job import Job
from classifier.training.state import Diverged, TrainState

log = logging.getLogger(__name__)
P = ParamSpec("P")
OVERLAP_BYTES = 16 * 2**20  # a smaller state is written in a moment


def _on_chief(
    method: Callable[Concatenate["RunWriter", P], None],
) -> Callable[Concatenate["RunWriter", P], None]:
    @functools.wraps(method)
    def guarded(self: "RunWriter", /, *args: P.args, **options: P.kwargs) -> None:
        with self.workers.alone():
            if self.workers.is_chief:
                method(self, *args, **options)

    return guarded


class RunWriter:
    """Writes a run's metrics, checkpoints and summary."""

    def __init__(self, job: Job, plan: Plan, state: TrainState, host: HostState) -> None:
        self.run, self.workers, self.hardware = job.run, job.workers, job.hardware
        self.plan, self.state, self.host = plan, state, host
        self.spec = plan.spec
        self.switches = plan.config.train.callbacks
        self.kept_steps = {*(plan.config.train.checkpoint.at_steps or ()), *state.milestones}
        self.saved_at = time.monotonic()
        self._thread = ThreadPoolExecutor(1, "saving")
        self._saving: Future[None] | None = None
        self._saved: tuple[int, bool, bool] | None = None
        self._metrics: MetricsLog | None = None
        self._tensorboard: TensorBoardLog | None = None
        self._is_profiling = False

    @_on_chief
    def begin(self, splits: dict[str, Examples], is_resumed: bool, is_restart: bool) -> None:
        """Winds the logs back to the step that the job starts from."""
        run, host, name = self.run, self.host, self.plan.config.model.import_path
        self.spec = dataclasses.replace(
            self.spec,
            import_root=root_of(name) if name else None,
            resumed_at=[*self.spec.resumed_at, host.step] if is_resumed else [],
            saved_step=host.step if is_resumed else None,
        )
        if is_restart:  # only now can nothing more be refused
            run.set_aside()
        run.begin(self.spec, {name: manifest.encode(split) for name, split in splits.items()})
        if self.switches.enable_metrics_log:
            self._metrics = MetricsLog(run.files, run / "metrics.jsonl", host.lines)
        if self.switches.enable_tensorboard:
            self._tensorboard = TensorBoardLog(
                run.files, run / "tensorboard", host.tensorboard_files
            )
        if is_resumed:
            # The last job may have died between a save and its deletions.
            run.checkpoints.prune(self.plan.config.train.checkpoint.keep, self._always_kept())

    @_on_chief
    def log(self, line: dict[str, Any]) -> None:
        self.run.lock.verify()
        self.host.lines.append(line)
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
            self._tensorboard.add_histograms(self.host.step, weights)

    @_on_chief
    def profile(self, wanted: bool) -> None:
        if wanted and not self._is_profiling:
            tf.profiler.experimental.start(self.run / "tensorboard")
        elif self._is_profiling and not wanted:
            tf.profiler.experimental.stop()
        self._is_profiling = wanted

    @_on_chief
    def save(self, may_overlap: bool = False) -> None:
        """With `may_overlap`, a large state is encoded now, and written while training goes on."""
        run, host = self.run, self.host
        self._wait_for_save()
        moment = (host.step, host.is_settled, host.ended_early)
        if not self.switches.enable_checkpoint_and_export or moment == self._saved:
            return
        self.state.check_step(host.step)
        contents = encode(self.state.named(), self._check_finite)
        run.lock.verify()
        self._flush()
        metadata, kept = self._metadata(), self._always_kept()

        def write() -> None:
            run.checkpoints.save(contents, metadata)
            self.spec = dataclasses.replace(self.spec, saved_step=metadata.step)
            run.write_spec(self.spec)
            run.checkpoints.prune(self.plan.config.train.checkpoint.keep, kept)
            self._saved, self.saved_at = moment, time.monotonic()

        if may_overlap and sum(map(len, contents.values())) >= OVERLAP_BYTES:
            self.saved_at = math.inf  # no save by the clock is due meanwhile
            self._saving = self._thread.submit(write)
        else:
            write()

    @_on_chief
    def raise_failed_save(self) -> None:
        if self._saving and self._saving.done():
            self._wait_for_save()

    def _wait_for_save(self) -> None:
        if saving := self._saving:
            saving.exception()  # if a signal ends this wait, the save is still there to wait for
            self._saving = None
            saving.result()

    def summary(self, status: str, **more: Any) -> dict[str, Any]:
        host, config = self.host, self.plan.config
        seconds = {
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
            **more,
            "global_batch": self.spec.global_batch,
            **(seconds if config.train.callbacks.enable_time_history else {}),
            "versions": hardware.versions(),
            "hardware": self.hardware,
        }

    @_on_chief
    def end(self, summary: dict[str, Any]) -> None:
        self.run.lock.verify()
        self._flush()
        self.run.write_summary(summary)

    @contextlib.contextmanager
    def until_any_ending(self) -> Iterator[None]:
        """Leaves a summary of a stop or a failure too."""
        try:
            yield
        except Stopped:
            self._end_unfinished(self.summary("stopped"))
            step = self.spec.saved_step
            if self.plan.config.only_fits_head:
                saved = ", with the fitted head saved" if step else ""
                log.info(f"Stopped{saved}. Run the same command to go on.")
            elif step:
                log.info(f"Stopped, with step {step:,} saved. Run the same command to go on.")
            else:
                log.info(f"Stopped at step {self.host.step:,}.")
            raise
        except Exception as error:
            self._end_unfinished(self.summary("failed", error=str(error)[:1000]))
            raise
        finally:
            self._thread.shutdown()  # nothing is written once the lock is let go

    def _end_unfinished(self, summary: dict[str, Any]) -> None:
        """Whatever ended the job may make this fail too, and is the better message."""
        with contextlib.suppress(RunError, OSError):
            self._wait_for_save()
        with contextlib.suppress(RunError, OSError):
            self.profile(False)
            self.end(summary)

    def _flush(self) -> None:
        if self._metrics:
            self._metrics.flush()
        if self._tensorboard:
            self._tensorboard.flush()
            self.host.tensorboard_files = self._tensorboard.closed_files

    def _always_kept(self) -> set[int | None]:
        best = self.host.best if self.switches.enable_keep_best else None
        return {*self.kept_steps, best["step"] if best else None}

    def _check_finite(self, name: str, value: np.ndarray) -> None:
        if value.dtype.kind == "f" and not np.isfinite(value).all():
            raise Diverged(f"{name} was", self.host.step)

    def _metadata(self) -> Metadata:
        timeline, config = self.plan.timeline, self.plan.config
        return Metadata(
            step=self.host.step,
            epoch=timeline.epoch_at(self.host.step),
            optimizer=config.model.optimizer.name,
            model={"name": config.model.name, "model_params": config.model.model_params},
            preprocessing={key: getattr(config.train_dataset, key) for key in PREPROCESSING_KEYS},
            progress=copy.deepcopy(self.host),  # training may go on while this is written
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
