"""Writes a run's checkpoints atomically, verifies them, and chooses which to keep."""

import dataclasses
import functools
import hashlib
import itertools
import json
import re
from collections.abc import Collection
from typing import Any

from classifier.errors import UserError
from classifier.runs import tensors
from classifier.runs.metadata import HostState, Metadata
from classifier.runtime.files import Files

FORMAT = 1
# This file is the commit marker: it is written last, and deleted first.
METADATA = "metadata.json"
_CHECKPOINT_FILE_NAME = re.compile(
    r"\.?(state\.(index|data-\d+-of-\d+)|checkpoint|metadata\.json)(.*\.partial)?"
)


class DamagedCheckpoint(UserError):
    """Reports a checkpoint that is truncated, altered or incomplete. `fault` says how."""

    def __init__(self, path: str, fault: str) -> None:
        super().__init__(f"{path}: is damaged: {fault}. Use another checkpoint.")
        self.fault = fault


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Holds one complete saved training state in memory."""

    path: str
    metadata: Metadata
    files: dict[str, bytes]

    @property
    def step(self) -> int:
        return self.metadata.step

    @property
    def best_step(self) -> int | None:
        return (self.metadata.progress.best or {}).get("step")

    @property
    def digest(self) -> str:
        """Returns a hash of the index file, which identifies the tensors by their checksums."""
        return _sha256(
            b"".join(data for name, data in self.files.items() if name.endswith(".index"))
        )

    @functools.cached_property
    def weights(self) -> tensors.Tensors:
        """Returns the weights that are evaluated and exported, by name."""
        return tensors.inference_weights(tensors.decode(self.files, *tensors.WEIGHTS))


def check_format(stored: Any, path: str, newest: int = FORMAT) -> None:
    """Raises an error if a stored format number is newer than this release can read."""
    if isinstance(stored, int) and stored > newest:
        raise UserError(
            f"{path}: has format {stored}, from a newer classifier release. Upgrade classifier to "
            "open it."
        )


def read_checkpoint(files: Files, path: str) -> Checkpoint:
    """Reads a checkpoint, and raises `DamagedCheckpoint` unless it matches its checksums.

    Any other failure to read stays an `OSError`, because it may be temporary.
    """
    name = METADATA
    try:
        try:
            metadata = json.loads(files.read(f"{path}/{name}"))
            is_intact = metadata.pop("checksum") == _checksum(metadata)
        except (ValueError, LookupError, AttributeError, TypeError):
            metadata = {}
            is_intact = False
        check_format(metadata.pop("format", None), path)
        if not is_intact:
            raise DamagedCheckpoint(path, f"{name} is cut off or altered")
        contents = {}
        for name, expected in metadata.pop("files").items():
            contents[name] = files.read(f"{path}/{name}")
            if _sha256(contents[name]) != expected:
                raise DamagedCheckpoint(path, f"{name} is cut off or altered")
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedCheckpoint(path, f"{name} is missing") from None
    metadata["progress"] = HostState(**metadata["progress"])
    return Checkpoint(path, Metadata(**metadata), contents)


class Checkpoints:
    """Saves, finds and prunes the checkpoints in a run's folder."""

    def __init__(self, files: Files, folder: str) -> None:
        self.files = files
        self.folder = folder

    def path(self, step: int) -> str:
        return f"{self.folder}/step-{step:08d}"

    def steps(self) -> list[int]:
        """Returns the steps of all checkpoint folders, oldest first, including damaged ones."""
        matches = (re.fullmatch(r"step-(\d{8,})", name) for name in self.files.names(self.folder))
        return sorted(int(match[1]) for match in matches if match)

    def is_committed(self, step: int) -> bool:
        """Tells whether the checkpoint's save finished, which its metadata file shows."""
        return self.files.exists(f"{self.path(step)}/{METADATA}")

    def committed_steps(self) -> list[int]:
        return [step for step in self.steps() if self.is_committed(step)]

    def read(self, step: int) -> Checkpoint:
        return read_checkpoint(self.files, self.path(step))

    def digest(self, step: int) -> str | None:
        """Returns a checkpoint's `digest` without reading its tensors, or None if it is gone."""
        try:
            return _sha256(self.files.read(f"{self.path(step)}/{tensors.INDEX}"))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def save(self, contents: dict[str, bytes], metadata: Metadata) -> None:
        path = self.path(metadata.step)
        checksums = {name: _sha256(data) for name, data in contents.items()}
        values = {"format": FORMAT, **vars(metadata), "progress": vars(metadata.progress)}
        values = json.loads(json.dumps(values | {"files": checksums}))
        marker = json.dumps(values | {"checksum": _checksum(values)}, indent=1).encode()
        # An interrupted evaluation is finished later, and saves the same weights again. Replacing
        # only the metadata is atomic on any store, whereas replacing the folder is not.
        if self._has_same_files(metadata.step, contents):
            self.files.write(f"{path}/{METADATA}", marker)
        else:
            if self._holds_other_files(metadata.step):
                self.set_aside(metadata.step)
            self.files.publish(path, contents | {METADATA: marker})

    def prune(self, keep: int, always: Collection[int | None]) -> None:
        """Deletes all checkpoints except the newest `keep`, and those whose step is in `always`."""
        newest = self.committed_steps()[-keep:]
        for step in self.steps():
            if step not in newest and step not in always:
                self.delete(step)

    def delete(self, step: int) -> None:
        """Deletes a checkpoint, unless its folder also holds a file that is not part of it."""
        if not self._holds_other_files(step):
            self.files.delete(self.path(step), marker=METADATA)

    def newest_intact(
        self, before: float = float("inf")
    ) -> tuple[Checkpoint | None, dict[int, str]]:
        """Returns the newest intact checkpoint before a step, and the faults of newer ones by step.

        The checkpoint is None if none is intact.
        """
        faults: dict[int, str] = {}
        for step in reversed([step for step in self.steps() if step < before]):
            try:
                return self.read(step), faults
            except DamagedCheckpoint as damage:
                faults[step] = damage.fault
        return None, faults

    def set_aside(self, step: int) -> str:
        """Moves a checkpoint into the `set-aside` folder, and returns its new path."""
        names = (
            f"{self.folder}/set-aside/{number}-step-{step:08d}" for number in itertools.count(1)
        )
        target = next(name for name in names if not self.files.exists(name))
        self.files.move(self.path(step), target)
        return target

    def _holds_other_files(self, step: int) -> bool:
        return not all(map(_CHECKPOINT_FILE_NAME.fullmatch, self.files.names(self.path(step))))

    def _has_same_files(self, step: int, contents: dict[str, bytes]) -> bool:
        try:
            return self.is_committed(step) and self.read(step).files == contents
        except DamagedCheckpoint:
            return False


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _checksum(metadata: dict[str, Any]) -> str:
    return _sha256(json.dumps(metadata, sort_keys=True).encode())
