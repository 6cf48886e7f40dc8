"""The run directory: its files, who may write to it, and setting an old run aside."""

import contextlib
import itertools
import json
import logging
import os
from collections.abc import Iterator
from typing import Any

from classifier.config.loading import dump_config
from classifier.errors import StorageError, UserError, listing
from classifier.garden import checkpoints as garden_checkpoints
from classifier.garden import directory as garden_directory
from classifier.runs.checkpoints import METADATA, Checkpoint, Checkpoints, read_checkpoint
from classifier.runs.lock import Lock
from classifier.runs.record import Record
from classifier.runtime.files import absolute, files_at, is_remote

log = logging.getLogger(__name__)

RECORD = "run.json"
_OURS = (
    "summary.json",
    "metrics.jsonl",
    "params.yaml",
    "report.html",
    "predictions.json",
    "export",
    "tflite",
    "tensorboard",
    "data",
    "checkpoints",
    RECORD,
)
_EARLIER = "earlier"
_RESTARTING = ".restarting"
# What people and schedulers put in a run directory before the job starts.
_HARMLESS = (".log", ".out", ".err", ".yaml", ".yml", "lost+found")


class RunDirectory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.shown = os.path.expanduser(os.fspath(path)).rstrip("/") or "/"
        self.path = absolute(self.shown)
        self.files = files_at(self.path)
        self.checkpoints = Checkpoints(self.files, self / "checkpoints")
        self.lock = Lock(self.files, self.path)

    def __truediv__(self, name: str) -> str:
        return f"{self.path}/{name}"

    @property
    def is_run(self) -> bool:
        return self.files.exists(self / RECORD)

    @contextlib.contextmanager
    def held(self, restart: bool = False) -> Iterator["RunDirectory"]:
        """For training. A job that fails before it has written anything leaves no folder."""
        is_new = not is_remote(self.path) and not os.path.exists(self.path)
        with contextlib.ExitStack() as stack:
            if is_new:
                stack.callback(_remove_if_empty, self.path)
            try:
                self._check_is_ours()
                stack.enter_context(self.lock)
            except (OSError, StorageError) as error:
                reason = getattr(error.__cause__ or error, "strerror", error)
                raise UserError(
                    f"model_dir: cannot write to {self.shown}: {reason}. Choose another."
                ) from None
            if (restart and self.is_run) or self.files.exists(self / _RESTARTING):
                self._set_aside()
            self.files.clear_partial(self.checkpoints.folder)
            yield self

    def record(self) -> Record:
        if not self.is_run:
            if garden_directory.is_model_dir(self.files, self.path):
                raise UserError(
                    f"{self.shown}: is Model Garden's. Use its command with classifier/train.py, "
                    "and --mode=eval or --mode=export_only."
                )
            problem = "is not a run directory" if self.files.exists(self.path) else "does not exist"
            raise UserError(f"{self.shown}: {problem}. Name the model_dir of a training run.")
        return Record.decode(self.files.read(self / RECORD), self / RECORD)

    def write_record(self, record: Record) -> None:
        self.files.write(self / RECORD, record.encode())

    def begin(self, record: Record, manifests: dict[str, bytes]) -> None:
        """From here until the job ends there is no summary or report, so none is out of date."""
        garden_directory.keep_params(self.files, self.path)
        self.write_record(record)
        for name in ("summary.json", "report.html", "predictions.json"):
            self.files.delete(self / name)
        self.files.write(self / "params.yaml", dump_config(record.config))
        for split, manifest in manifests.items():
            if manifest != self.manifest(split):
                self.files.write(self / f"data/{split}.npz", manifest)

    def manifest(self, split: str) -> bytes:
        try:
            return self.files.read(self / f"data/{split}.npz")
        except OSError:
            return b""

    def manifests(self) -> list[bytes]:
        return [self.manifest(split) for split in ("train", "validation", "test", "unlabelled")]

    def summary(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self.files.read(self / "summary.json")))
        except (FileNotFoundError, ValueError, TypeError):
            return {}

    def write_summary(self, summary: dict[str, Any]) -> None:
        self.lock.verify()
        self.files.write(self / "summary.json", json.dumps(summary, indent=1).encode() + b"\n")

    def checkpoint(self, which: str | os.PathLike[str]) -> Checkpoint:
        """`best`, `latest` or a path. It changes nothing, so it is safe beside a running job."""
        if which not in ("best", "latest"):
            inside = (self / f"{folder}{os.fspath(which)}" for folder in ("", "checkpoints/"))
            there = (p for p in inside if self.files.exists(p) or self.files.exists(f"{p}.index"))
            return find_checkpoint(next(there, os.fspath(which)))
        latest, faults = self.checkpoints.newest_whole()
        for step, fault in faults.items():
            log.warning(f"{self.checkpoints.path(step)} is not used: {fault}.")
        if latest is None:
            raise UserError(f"{self.shown}: has no whole checkpoint. Train first.")
        if which == "latest" or latest.best_step in (None, latest.step):
            return latest
        if not self.record().config.train.callbacks.enable_keep_best:
            log.info("This run keeps no best checkpoint, so its latest is used.")
            return latest
        return self.checkpoints.read(int(latest.best_step or 0))

    def _check_is_ours(self) -> None:
        if self.is_run or self.files.exists(self / _RESTARTING):
            return
        names = self.files.names(self.path)
        if garden_directory.is_model_dir(self.files, self.path):
            if taken := [name for name in names if name in _OURS and name != "params.yaml"]:
                raise UserError(
                    f"model_dir: going on in {self.shown} would replace its {listing(taken, 4)}. "
                    "Rename that first."
                )
            return
        others = [
            name
            for name in names
            if name in _OURS
            or not (name.startswith(".") or name.endswith(_HARMLESS) or name == _EARLIER)
        ]
        if others:
            raise UserError(
                f"model_dir: {self.shown} is not a run directory (it has no {RECORD}), but holds "
                f"{listing(others, 4)}. Choose a new or empty folder."
            )

    def _set_aside(self) -> None:
        """The target is noted first, so that the next start can finish an interrupted move."""
        if not self.files.exists(self / _RESTARTING):
            names = (f"{_EARLIER}/{number}" for number in itertools.count(1))
            target = next(name for name in names if not self.files.exists(self / name))
            self.files.write(self / _RESTARTING, target.encode())
        target = self.files.read(self / _RESTARTING).decode()
        for name in _OURS:
            if self.files.exists(self / name):
                self.files.move(self / name, self / f"{target}/{name}")
        self.files.delete(self / _RESTARTING)
        log.info(f"The earlier run is now in {self.shown}/{target}.")


def find_checkpoint(path: str, of_a_run: str = "latest") -> Checkpoint:
    """From the path of a checkpoint's folder or of a run, ours or Model Garden's."""
    place = RunDirectory(path)
    if place.is_run:
        return place.checkpoint(of_a_run)
    if gardens := garden_checkpoints.find(place.files, place.path):
        return gardens
    if not place.files.exists(place.path):
        raise UserError(f"{path}: does not exist. Name a run directory, or one of its checkpoints.")
    if not place.files.exists(place / METADATA):
        raise UserError(f"{path}: is no run and no checkpoint. Name a run, or its step-00000100.")
    return read_checkpoint(place.files, place.path)


def _remove_if_empty(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(folder)
