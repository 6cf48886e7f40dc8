"""One start of the command: its workers, its devices and its hold on the run directory."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator

import tensorflow as tf

from classifier.config.experiment import ExperimentConfig
from classifier.errors import RunError, UserError
from classifier.runs.checkpoints import Checkpoint
from classifier.runs.directory import RunDirectory
from classifier.runtime import hardware, tpu
from classifier.runtime.console import show_logs
from classifier.runtime.precision import choose_precision
from classifier.runtime.signals import StopRequest, stop_requests
from classifier.runtime.strategy import make_strategy
from classifier.runtime.team import Team

_TPU_STEPS_PER_LOOP = 100


@dataclasses.dataclass(frozen=True)
class Job:
    strategy: tf.distribute.Strategy
    team: Team
    run: RunDirectory  # only the chief reads or writes it
    stop: StopRequest
    precision: str
    steps_per_loop: int
    started_at: float
    is_restart: bool

    def environment(self) -> dict[str, dict[str, object]]:
        described = hardware.describe(self.strategy, self.precision)
        return {"versions": hardware.versions(), "hardware": described}

    def checkpoint_from_chief(self, find: Callable[[], Checkpoint | None]) -> Checkpoint | None:
        contents: dict[str, bytes] = {}

        def read() -> tuple[str, dict] | None:
            found = find()
            contents.update(found.files if found else {})
            return (found.path, found.metadata) if found else None

        if (header := self.team.from_chief(read)) is None:
            return None
        path, metadata = header
        files = {name: self.team.send(contents.get(name, b"")) for name in metadata["files"]}
        return Checkpoint(path, metadata, files)


@contextlib.contextmanager
def start_job(
    config: ExperimentConfig, strategy: tf.distribute.Strategy | None, restart: bool
) -> Iterator[Job]:
    started_at = time.monotonic()
    restart = restart or not config.train.resume_checkpoint
    show_logs()
    with stop_requests() as stop, contextlib.ExitStack() as stack:
        if strategy is None and (tpu_name := tpu.wanted_tpu(config.runtime)):
            datasets = ("train_dataset", "validation_dataset", "test_dataset")
            paths = {f"{name}.data_dir": getattr(config, name).data_dir for name in datasets}
            tpu.check_reachable(tpu_name, {"model_dir": config.run_path, **paths})
        strategy = strategy or make_strategy(config.runtime)
        team, device = Team(strategy), hardware.device_type(strategy)
        # A TPU is repeatable as it is, and the switch makes XLA refuse max pooling's gradient.
        if config.runtime.deterministic and device != "TPU":
            tf.config.experimental.enable_op_determinism()
        stack.enter_context(_explained(team))
        with team.together():
            run = RunDirectory(config.run_path)
            if team.is_chief:
                stack.enter_context(run.held(restart))
        precision = choose_precision(config.runtime.precision, device)
        # Workers' CPUs may differ, and all have to make the same choice.
        if team.vote(precision == "float32") and config.runtime.precision == "auto":
            precision = "float32"
        steps = config.train.steps_per_loop or (_TPU_STEPS_PER_LOOP if device == "TPU" else 1)
        yield Job(strategy, team, run, stop, precision, steps, started_at, restart)


@contextlib.contextmanager
def _explained(team: Team) -> Iterator[None]:
    """TensorFlow's errors that have a known cause and fix."""
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        raise UserError(
            "train_dataset.batch_size: the device ran out of memory. Set train.accumulation_steps "
            "to 2 or more, to make the same batch in parts."
        ) from error
    except tf.errors.OpError as error:
        lost = ("Unavailable", "Aborted", "Cancelled", "DeadlineExceeded")
        is_lost = type(error).__name__.startswith(lost) or "ollective" in error.message
        if team.size > 1 and is_lost:
            raise RunError(
                "another worker has died or cannot be reached. Run the same commands again to go "
                "on from the last checkpoint."
            ) from error
        raise
