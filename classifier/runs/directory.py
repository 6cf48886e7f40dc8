"""Manages a run directory: its files, which job may write to it, and archiving an old run."""

import contextlib
import dataclasses
import functools
import itertools
import json
import logging
import os
import re
from collections.abc import Iterator
from typing import Any

from classifier.config.files.reading import dump_config
from classifier.config.user_code import add_import_folder
from classifier.errors import StorageError, UserError, listing
from classifier.runs import garden
from classifier.runs.checkpoints import METADATA, Checkpoint, Checkpoints, read_checkpoint
from classifier.runs.lock import Lock
from classifier.runs.spec import UNCHECKED_INT8, RunSpec
from classifier.runtime.files import Files, absolute, files_at, is_remote, remove_if_empty

log = logging.getLogger(__name__)

SPEC = "run.json"
AUTO = "auto"  # the folder of `auto`'s search; without RECORD in it, the folder is the user's
RECORD = f"{AUTO}/record.json"
TRACKING_ID = "data/tracking_id"  # by which a tracker finds its record of the run
_RUN_FILES = (
    "summary.json",
    "metrics.jsonl",
    "params.yaml",
    "report.html",
    "predictions.json",
    "answers.csv",
    "decision.npz",
    "export",
    "tflite",
    "onnx",
    "comparison",
    "tensorboard",
    "data",
    "checkpoints",
    SPEC,
)
_LEAKS = "data/leaks.json"
_EARLIER = "earlier"
_RESTARTING = ".restarting"  # exists during `set_aside`, and holds the target folder's name
_KEEPS_SEARCH = ", without the search"  # may follow that name
# People and schedulers put such files in a run directory before the job starts.
_ALLOWED_SUFFIXES = (".log", ".out", ".err", ".yaml", ".yml", "lost+found")


class RunDirectory:
    """Reads and writes the files of one run, on a disk or in a bucket."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.shown = os.path.expanduser(os.fspath(path)).rstrip("/") or "/"  # for messages
        self.path = absolute(self.shown)

    @functools.cached_property
    def files(self) -> Files:
        return files_at(self.path)

    @functools.cached_property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.files, self / "checkpoints")

    @functools.cached_property
    def lock(self) -> Lock:
        return Lock(self.files, self.path)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return RunDirectory, (self.path,)

    def __truediv__(self, name: str) -> str:
        return f"{self.path}/{name}"

    @property
    def is_run(self) -> bool:
        return self.files.exists(self / SPEC)

    @contextlib.contextmanager
    def held(self, for_auto: bool = False) -> Iterator["RunDirectory"]:
        """Locks the directory for training, and cleans up after any job that was killed in it.

        A job that fails before it has written anything leaves no folder behind. With `for_auto`,
        the directory of an unfinished `classifier auto` is accepted too.
        """
        is_new = not is_remote(self.path) and not os.path.exists(self.path)
        with contextlib.ExitStack() as stack:
            if is_new:
                stack.callback(remove_if_empty, self.path)
            try:
                if not (for_auto and self.files.exists(self / RECORD)):
                    self._check_can_be_used()
                stack.enter_context(self.lock)
            except (OSError, StorageError) as error:
                if isinstance(error, StorageError) and is_remote(self.path):
                    raise  # A store's error already has its cause and its fix.
                reason = getattr(error.__cause__ or error, "strerror", error)
                raise UserError(
                    f"model_dir: cannot write to {self.shown}: {reason}. Choose another folder."
                ) from None
            if self.files.exists(self / _RESTARTING):
                self.set_aside()
            self.files.clear_partial(self.path, of="|".join(map(re.escape, _RUN_FILES)))
            self.files.clear_partial(self.checkpoints.folder, of=r"step-\d+")
            yield self

    def spec(self) -> RunSpec:
        """Reads the run's `run.json`, or raises an error that explains why this is not a run."""
        if not self.is_run:
            if garden.is_model_dir(self.files, self.path):
                raise UserError(
                    f"{self.shown}: was written by Model Garden. Run its Model Garden command with "
                    "classifier/train.py, and --mode=eval or --mode=export_only."
                )
            if self.files.exists(self / RECORD):
                raise UserError(
                    f"{self.shown}: `classifier auto` has not finished here. Run it again to "
                    "finish. Once it has a first model, `predict` works without that."
                )
            problem = "is not a run directory" if self.files.exists(self.path) else "does not exist"
            raise UserError(f"{self.shown}: {problem}. Name the model_dir of a training run.")
        return self._with_feature_precision(
            RunSpec.decode(self.files.read(self / SPEC), self / SPEC)
        )

    def _with_feature_precision(self, spec: RunSpec) -> RunSpec:
        """Fills in `feature_precision` for a run from a release that did not record it.

        On a CPU, such a release used unchecked int8 features for ViT and ConvNeXt.
        """
        model = spec.config.model
        may_be_int8 = model.finetune.fit_head and model.name in ("vit", "convnext")
        if spec.feature_precision or not may_be_int8 or spec.config.runtime.precision == "float32":
            return spec
        saved = self.checkpoints.newest_intact()[0]
        was_on_cpu = saved is not None and not saved.metadata.hardware.get("gpus")
        return dataclasses.replace(spec, feature_precision=UNCHECKED_INT8) if was_on_cpu else spec

    def write_spec(self, spec: RunSpec) -> None:
        self.files.write(self / SPEC, spec.encode())

    def begin(self, spec: RunSpec, manifests: dict[str, bytes]) -> None:
        """Writes the spec, `params.yaml` and each split's manifest at the start of a job.

        This also deletes the summary and report, so that neither is out of date while the job runs.
        """
        garden.keep_params(self.files, self.path)
        self.write_spec(spec)
        for name in ("summary.json", "report.html", "predictions.json"):
            self.files.delete(self / name)
        self.files.write(self / "params.yaml", dump_config(spec.config))
        for split, manifest in manifests.items():
            if manifest != self.manifest(split):
                self.files.write(self / f"data/{split}.npz", manifest)

    def manifest(self, split: str) -> bytes:
        """Returns the stored manifest of a split's examples, or b"" if it cannot be read."""
        try:
            return self.files.read(self / f"data/{split}.npz")
        except OSError:
            return b""

    def manifests(self) -> list[bytes]:
        return [self.manifest(split) for split in ("train", "validation", "test", "unlabelled")]

    @property
    def has_leak_record(self) -> bool:
        """Tells whether an audit has searched the held-out images for copies of training images."""
        return self.files.exists(self / _LEAKS)

    def leaks(self) -> list[int]:
        """Returns the digests of the held-out images that an audit linked to training images."""
        try:
            return [int(digest, 16) for digest in json.loads(self.files.read(self / _LEAKS))]
        except (FileNotFoundError, ValueError, TypeError):
            return []

    def write_leaks(self, digests: list[int]) -> None:
        self.files.write(
            self / _LEAKS, json.dumps([f"{digest:016x}" for digest in digests]).encode()
        )

    def summary(self) -> dict[str, Any]:
        """Returns the contents of `summary.json`, or {} if it is missing or damaged."""
        try:
            return dict(json.loads(self.files.read(self / "summary.json")))
        except (FileNotFoundError, ValueError, TypeError):
            return {}

    def write_summary(self, summary: dict[str, Any]) -> None:
        self.lock.verify()
        self.files.write(self / "summary.json", json.dumps(summary, indent=1).encode() + b"\n")

    def checkpoint(self, which: str | os.PathLike[str]) -> Checkpoint:
        """Reads the checkpoint that `which` names: `best`, `latest` or a path.

        This writes nothing, so it is safe while a job is running in the directory.
        """
        if which not in ("best", "latest"):
            candidates = (self / f"{folder}{os.fspath(which)}" for folder in ("", "checkpoints/"))
            existing = (
                p for p in candidates if self.files.exists(p) or self.files.exists(f"{p}.index")
            )
            return find_checkpoint(next(existing, os.fspath(which)))
        while True:
            steps = self.checkpoints.committed_steps()
            try:
                return self._best_or_latest(which)
            except UserError:
                if steps == self.checkpoints.committed_steps():  # Otherwise a job saved; retry.
                    raise

    def _best_or_latest(self, which: str | os.PathLike[str]) -> Checkpoint:
        latest, faults = self.checkpoints.newest_intact()
        faults = {
            step: fault for step, fault in faults.items() if self.checkpoints.is_committed(step)
        }
        for step, fault in faults.items():
            log.warning(f"{self.checkpoints.path(step)} is not used: {fault}.")
        if latest is None:
            raise UserError(f"{self.shown}: has no intact checkpoint. Train the run first.")
        if which == "latest" or latest.best_step in (None, latest.step):
            return latest
        if not self.spec().config.train.callbacks.enable_keep_best:
            log.info("This run keeps no best checkpoint, so its latest is used.")
            return latest
        return self.checkpoints.read(int(latest.best_step or 0))

    def _check_can_be_used(self) -> None:
        """Raises an error if training here could overwrite files that are not a run's."""
        if self.is_run or self.files.exists(self / _RESTARTING):
            return
        if self.files.exists(self / RECORD):
            raise UserError(
                f"model_dir: {self.shown} belongs to an unfinished `classifier auto`. Run that "
                "command again, or choose another folder."
            )
        names = [
            name for name in self.files.names(self.path) if not self._is_empty_run_folder(name)
        ]
        if garden.is_model_dir(self.files, self.path):
            taken = [name for name in names if name in _RUN_FILES and name != "params.yaml"]
            if taken:
                raise UserError(
                    f"model_dir: resuming in {self.shown} would replace its {listing(taken, 4)}. "
                    "Rename that first."
                )
            return
        unexpected = [
            name
            for name in names
            if name in _RUN_FILES
            or not (name.startswith(".") or name.endswith(_ALLOWED_SUFFIXES) or name == _EARLIER)
        ]
        if unexpected:
            raise UserError(
                f"model_dir: {self.shown} is not a run directory (it has no {SPEC}), but holds "
                f"{listing(unexpected, 4)}. Choose a new or empty folder."
            )

    def _is_empty_run_folder(self, name: str) -> bool:
        """Tells whether `name` is one of a run's folders, but empty, as a new mount point is."""
        path = self / name
        if name not in (*_RUN_FILES, AUTO) or not self.files.is_folder(path):
            return False
        return all(
            child == "lost+found" or child.startswith(".record.json.")
            for child in self.files.names(path)
        )

    def copy_from(self, other: "RunDirectory") -> None:
        """Copies another run's checkpoints, manifests, TensorBoard logs and spec into this run.

        If the copy is interrupted, repeating the call finishes it.
        """
        for step in other.checkpoints.committed_steps():
            saved = other.checkpoints.read(step)
            self.checkpoints.save(saved.files, saved.metadata)
        folders = ["data", "tensorboard"]
        for folder in folders:
            for name in (f"{folder}/{name}" for name in self.files.names(other / folder)):
                if self.files.is_folder(other / name):
                    folders.append(name)
                else:
                    self.files.write(self / name, self.files.read(other / name))
        self.write_spec(other.spec())

    def last_earlier_model(self) -> str | None:
        """Returns the path of the newest run that `set_aside` has moved, and that has an export."""
        numbers = [int(name) for name in self.files.names(self / _EARLIER) if name.isdecimal()]
        paths = (f"{self.shown}/{_EARLIER}/{number}" for number in sorted(numbers, reverse=True))
        return next((path for path in paths if RunDirectory(path).summary().get("export")), None)

    def set_aside(self, keeps_search: bool = False) -> None:
        """Moves the existing run into `earlier/N`, so that a new run can start in the directory.

        The target is recorded first, so that the next start can finish an interrupted move. With
        `keeps_search`, the folder of `auto` stays.
        """
        if not self.files.exists(self / _RESTARTING):
            # A search's folder holds only our files, which a kill may have left without a spec.
            signs_of_a_run = _RUN_FILES if keeps_search else (SPEC, RECORD)
            if not any(self.files.exists(self / name) for name in signs_of_a_run):
                return
            names = (f"{_EARLIER}/{number}" for number in itertools.count(1))
            target = next(name for name in names if not self.files.exists(self / name))
            self.files.write(
                self / _RESTARTING, f"{target}{_KEEPS_SEARCH if keeps_search else ''}".encode()
            )
        marker = self.files.read(self / _RESTARTING).decode()
        target = marker.removesuffix(_KEEPS_SEARCH)
        has_search = any(self.files.exists(self / path) for path in (RECORD, f"{target}/{RECORD}"))
        names_to_move = (*_RUN_FILES, AUTO) if has_search and marker == target else _RUN_FILES
        for name in names_to_move:
            if self.files.exists(self / name):
                self.files.move(self / name, self / f"{target}/{name}")
        self.files.delete(self / _RESTARTING)
        log.info(f"The earlier run is now in {self.shown}/{target}.")


def open_saved(
    run: RunDirectory, which: str | os.PathLike[str] | None = None
) -> tuple[RunSpec, Checkpoint]:
    """Returns a run's spec and one of its checkpoints, and makes the user's model importable.

    `which` is `best`, `latest` or a path. The default is the run's `export.checkpoint`.
    """
    spec = run.spec()
    checkpoint = run.checkpoint(which or spec.config.export.checkpoint)
    check_classes(checkpoint, spec, run)
    if spec.import_root:
        add_import_folder(spec.import_root)
    return spec, checkpoint


def check_classes(checkpoint: Checkpoint, spec: RunSpec, run: RunDirectory) -> None:
    """Raises an error if the checkpoint was trained on other classes or labels than the run."""
    classes = checkpoint.metadata.class_names
    if classes not in (None, spec.class_names):
        raise UserError(
            f"{checkpoint.path}: has the classes {listing(classes)}, but {run.shown} has "
            f"{listing(spec.class_names)}. Use one of this run's checkpoints."
        )
    if checkpoint.metadata.label_statistics != spec.label_statistics:
        raise UserError(
            f"{checkpoint.path}: was trained on different labels from {run.shown}. Use one of "
            "this run's checkpoints."
        )


def find_checkpoint(path: str, of_a_run: str = "latest") -> Checkpoint:
    """Reads the checkpoint at a path, which may be a checkpoint or a run, or Model Garden's.

    For a run, `of_a_run` chooses between its `latest` and its `best` checkpoint.
    """
    directory = RunDirectory(path)
    if directory.is_run:
        return directory.checkpoint(of_a_run)
    if garden_checkpoint := garden.find(directory.files, directory.path):
        return garden_checkpoint
    if not directory.files.exists(directory.path):
        raise UserError(f"{path}: does not exist. Name a run directory, or one of its checkpoints.")
    if not directory.files.exists(directory / METADATA):
        raise UserError(
            f"{path}: is neither a run nor a checkpoint. Name a run directory, or a checkpoint "
            "folder such as checkpoints/step-00000100."
        )
    return read_checkpoint(directory.files, directory.path)
