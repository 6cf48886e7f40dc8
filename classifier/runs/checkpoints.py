"""A run's checkpoints: writing them whole, verifying them, and choosing which to keep."""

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
from classifier.runtime.files import Files

FORMAT = 1
METADATA = "metadata.json"  # written last and deleted first: the checkpoint exists while it does


class DamagedCheckpoint(UserError):
    def __init__(self, path: str, fault: str) -> None:
        super().__init__(f"{path}: is damaged: {fault}. Use another checkpoint.")
        self.fault = fault


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: str
    metadata: dict[str, Any]
    files: dict[str, bytes]

    @property
    def step(self) -> int:
        return self.metadata["step"]

    @property
    def best_step(self) -> int | None:
        return (self.metadata["progress"]["best"] or {}).get("step")

    @functools.cached_property
    def weights(self) -> tensors.Tensors:
        """All that inference needs."""
        return tensors.decode(self.files, *tensors.WEIGHTS)

    def tensors(self) -> tensors.Tensors:
        return tensors.decode(self.files)


def check_format(stored: Any, path: str) -> None:
    if isinstance(stored, int) and stored > FORMAT:
        raise UserError(
            f"{path}: has format {stored}, from a newer classifier. Upgrade to open it."
        )


def read_checkpoint(files: Files, path: str) -> Checkpoint:
    """Verified against its checksums. A failure to read is an OSError: it may be passing."""
    name = METADATA
    try:
        try:
            metadata = json.loads(files.read(f"{path}/{name}"))
            is_whole = metadata.pop("checksum") == _checksum(metadata)
        except (ValueError, LookupError, AttributeError, TypeError):
            metadata, is_whole = {}, False
        check_format(metadata.get("format"), path)
        if not is_whole:
            raise DamagedCheckpoint(path, f"{name} is cut off or altered")
        contents = {}
        for name, expected in metadata["files"].items():
            contents[name] = files.read(f"{path}/{name}")
            if _sha256(contents[name]) != expected:
                raise DamagedCheckpoint(path, f"{name} is cut off or altered")
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedCheckpoint(path, f"{name} is missing") from None
    return Checkpoint(path, metadata, contents)


class Checkpoints:
    def __init__(self, files: Files, folder: str) -> None:
        self.files = files
        self.folder = folder

    def path(self, step: int) -> str:
        return f"{self.folder}/step-{step:08d}"

    def steps(self) -> list[int]:
        """Oldest first, whole or not."""
        matches = (re.fullmatch(r"step-(\d{8,})", name) for name in self.files.names(self.folder))
        return sorted(int(match[1]) for match in matches if match)

    def is_committed(self, step: int) -> bool:
        return self.files.exists(f"{self.path(step)}/{METADATA}")

    def read(self, step: int) -> Checkpoint:
        return read_checkpoint(self.files, self.path(step))

    def save(self, contents: dict[str, bytes], metadata: dict[str, Any]) -> None:
        path = self.path(metadata["step"])
        checksums = {name: _sha256(data) for name, data in contents.items()}
        metadata = json.loads(json.dumps({"format": FORMAT, **metadata, "files": checksums}))
        marker = json.dumps(metadata | {"checksum": _checksum(metadata)}, indent=1).encode()
        # An evaluation that a stop cut short is finished on the same weights. Replacing only the
        # metadata is one step on any store, where replacing the folder is not.
        if self._has_files(metadata["step"], checksums):
            self.files.write(f"{path}/{METADATA}", marker)
        else:
            self.files.publish(path, contents | {METADATA: marker})

    def prune(self, keep: int, always: Collection[int | None]) -> None:
        steps = self.steps()
        committed = [step for step in steps if self.is_committed(step)]
        for step in steps:
            if step not in committed[-keep:] and step not in always:
                self.files.delete(self.path(step), marker=METADATA)

    def newest_whole(
        self, before: float = float("inf")
    ) -> tuple[Checkpoint | None, dict[int, str]]:
        """And what is wrong with each newer one."""
        faults: dict[int, str] = {}
        for step in reversed([step for step in self.steps() if step < before]):
            try:
                return self.read(step), faults
            except DamagedCheckpoint as damage:
                faults[step] = damage.fault
        return None, faults

    def set_aside(self, step: int) -> str:
        names = (
            f"{self.folder}/set-aside/{number}-step-{step:08d}" for number in itertools.count(1)
        )
        target = next(name for name in names if not self.files.exists(name))
        self.files.move(self.path(step), target)
        return target

    def _has_files(self, step: int, checksums: dict[str, str]) -> bool:
        try:
            return self.is_committed(step) and self.read(step).metadata["files"] == checksums
        except DamagedCheckpoint:
            return False


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _checksum(metadata: dict[str, Any]) -> str:
    return _sha256(json.dumps(metadata, sort_keys=True).encode())
