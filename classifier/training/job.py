"""One start of the command: its workers, its devices and its hold on the run directory."""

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
_jobs = itertools.count()


@dataclasses.dataclass(frozen=True)
class Job:
    """Holds the devices, workers and run directory of one start of the command."""

    strategy: tf.distribute.Strategy
    workers: Workers
    run: RunDirectory  # only the chief reads or writes it
    stop: StopRequest
    precision: str
    steps_per_loop: int
    deadline: float  # of `train.max_minutes`, by the monotonic clock
    is_restart: bool
    tpu_name: str | None
    feature_rounding: str | None = None  # of a run that trains on the features of `fit_head`

    @property
    def hardware(self) -> dict[str, object]:
        rounding = {"feature rounding": self.feature_rounding} if self.feature_rounding else {}
        return hardware.describe(self.strategy, self.precision) | rounding


@contextlib.contextmanager
def start_job(
    config: ExperimentConfig, strategy: tf.distribute.Strategy | None, restart: bool
) -> Iterator[Job]:
    deadline = time.monotonic() + 60 * (config.train.max_minutes or math.inf)
    restart = restart or not config.train.resume_checkpoint
    show_logs()
    if next(_jobs):  # an earlier job's graphs and models refer to each other
        gc.collect()
        hardware.return_free_memory()
    with stop_requests() as stop, contextlib.ExitStack() as stack:
        if tpu_name := None if strategy else tpu.wanted_tpu(config.runtime):
            tpu.check_config_reachable(tpu_name, config.run_path, config.datasets)
        strategy = strategy or make_strategy(config.runtime)
        workers, device = Workers(strategy), hardware.device_type(strategy)
        # A TPU is repeatable as it is, and the switch makes XLA refuse max pooling's gradient.
        deterministic = config.runtime.deterministic and device != "TPU"
        xla = config.runtime.enable_xla and device != "TPU"
        stack.enter_context(settings.for_training(deterministic=deterministic, xla=xla))
        tf_keras.utils.set_random_seed(config.seed)  # for what users' own code draws
        stack.enter_context(explained_errors(workers.size))
        with workers.together():
            run = RunDirectory(config.run_path)
            if workers.is_chief:
                stack.enter_context(run.held())
        precision = choose_precision(config.runtime.precision, device)
        # Workers' CPUs may differ, and all have to make the same choice.
        if workers.vote(precision == "float32") and config.runtime.precision == "auto":
            precision = "float32"
        steps = config.train.steps_per_loop or (_TPU_STEPS_PER_LOOP if device == "TPU" else 1)
        finetune, rounding = config.model.finetune, None
        if finetune.fit_head and finetune.freeze_backbone:
            rounding = "off" if config.runtime.precision == "float32" else "allowed"
        yield Job(
            strategy, workers, run, stop, precision, steps, deadline, restart, tpu_name, rounding
        )
