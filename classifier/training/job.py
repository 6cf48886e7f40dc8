"""Sets up a job: its workers, its devices and its lock on the run directory.

A job is one invocation of training. A run that is stopped and resumed consists of several jobs.
"""

import contextlib
import dataclasses
import gc
import itertools
import math
import time
from collections.abc import Iterator

import tensorflow as tf
import tf_keras

from classifier.config.experiment import ExperimentConfig
from classifier.runs.directory import RunDirectory
from classifier.runtime import hardware, settings
from classifier.runtime.console import show_logs
from classifier.runtime.devices import tpu
from classifier.runtime.devices.strategy import make_strategy
from classifier.runtime.devices.workers import Workers
from classifier.runtime.failures import explained_errors
from classifier.runtime.hardware import choose_precision
from classifier.runtime.signals import StopRequest, stop_requests

_TPU_STEPS_PER_LOOP = 100
_job_counter = itertools.count()


@dataclasses.dataclass(frozen=True)
class Job:
    """Holds the devices, workers and run directory of one invocation of training."""

    strategy: tf.distribute.Strategy
    workers: Workers
    run: RunDirectory  # read and written by the chief only
    stop: StopRequest
    precision: str
    steps_per_loop: int
    deadline: float  # the `time.monotonic()` at which `train.max_minutes` runs out
    is_restart: bool
    tpu_name: str | None
    # This is "allowed" or "off" if `fit_head` is used with a frozen backbone, and says whether
    # the training features may be computed in less than float32.
    feature_rounding: str | None = None

    @property
    def hardware(self) -> dict[str, object]:
        """Describes the devices and the precision, for checkpoints and the summary."""
        rounding = {"feature rounding": self.feature_rounding} if self.feature_rounding else {}
        return hardware.describe(self.strategy, self.precision) | rounding


@contextlib.contextmanager
def start_job(
    config: ExperimentConfig,
    strategy: tf.distribute.Strategy | None,
    restart: bool,
    for_auto: bool = False,
) -> Iterator[Job]:
    """Yields a job, while holding the run's lock, the signal handlers and TensorFlow's settings."""
    deadline = time.monotonic() + 60 * (config.train.max_minutes or math.inf)
    restart = restart or not config.train.resume_checkpoint
    show_logs()
    is_first_job = next(_job_counter) == 0
    if not is_first_job:  # An earlier job's graphs and models form reference cycles.
        gc.collect()
        hardware.return_free_memory()
    with stop_requests() as stop, contextlib.ExitStack() as stack:
        tpu_name = None if strategy else tpu.wanted_tpu(config.runtime)
        if tpu_name:
            tpu.check_config_reachable(tpu_name, config.run_path, config.datasets)
        strategy = strategy or make_strategy(config.runtime)
        workers = Workers(strategy)
        device = hardware.device_type(strategy)
        # A TPU is deterministic anyway, and op determinism makes XLA refuse max pooling's gradient.
        deterministic = config.runtime.deterministic and device != "TPU"
        xla = config.runtime.enable_xla and device != "TPU"
        stack.enter_context(settings.for_training(deterministic=deterministic, xla=xla))
        tf_keras.utils.set_random_seed(config.seed)  # The user's own code may draw from these.
        stack.enter_context(explained_errors(workers.size))
        with workers.together():
            run = RunDirectory(config.run_path)
            if workers.is_chief:
                stack.enter_context(run.held(for_auto))
        precision = choose_precision(config.runtime.precision, device)
        # Workers' CPUs may differ, and all have to make the same choice.
        if workers.vote(precision == "float32") and config.runtime.precision == "auto":
            precision = "float32"
        default_steps_per_loop = _TPU_STEPS_PER_LOOP if device == "TPU" else 1
        finetune = config.model.finetune
        feature_rounding = None
        if finetune.fit_head and finetune.freeze_backbone:
            feature_rounding = "off" if config.runtime.precision == "float32" else "allowed"
        yield Job(
            strategy=strategy,
            workers=workers,
            run=run,
            stop=stop,
            precision=precision,
            steps_per_loop=config.train.steps_per_loop or default_steps_per_loop,
            deadline=deadline,
            is_restart=restart,
            tpu_name=tpu_name,
            feature_rounding=feature_rounding,
        )
        workers.wait_before_exit()
