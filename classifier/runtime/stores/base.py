"""Builds the operations on folders from the few requests that every object store has."""

import abc
import concurrent.futures
import io
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, BinaryIO, TypeVar

from classifier.errors import AccessDenied, StorageError
from classifier.runtime.files import Entry, Files, not_found
from classifier.runtime.threads import in_groups

PARALLEL_REQUESTS = 64
Item = TypeVar("Item")
Result = TypeVar("Result")


def in_parallel(request: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Makes one request for each item, many at a time, and returns the results in order."""
    with concurrent.futures.ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        return list(pool.map(request, items))


def denied(verb: str, path: str, credentials: str) -> AccessDenied:
    return AccessDenied(
        f"cannot {verb} {path}: access is denied. Check the credentials ({credentials}), and their "
        "permissions on the bucket."
    )


def failed(verb: str, path: str, reason: str) -> StorageError:
    return StorageError(f"cannot {verb} {path}: {reason}. Run the same command to try again.")


class ObjectFiles(Files):
    """Implements `Files` on a store that can neither append nor rename a folder."""

    can_append = False

    @abc.abstractmethod
    def _remove(self, path: str, is_folder: bool) -> None:
        """Removes one object, or whatever marks an empty folder."""

    @abc.abstractmethod
    def _copy(self, source: str, target: str) -> None:
        """Copies one object atomically."""

    def open(self, path: str) -> BinaryIO:
        if (entry := self.entry(path)) is None:
            raise not_found(path)
        return io.BufferedReader(_RangeReader(self, path, entry.size), 2**18)

    def entries(self, paths: Sequence[str]) -> list[Entry | None]:
        chunks = in_groups(paths, 4096)
        return [entry for chunk in chunks for entry in in_parallel(self.entry, chunk)]

    def publish(self, folder: str, files: Mapping[str, bytes]) -> None:
        self.delete(folder, marker=list(files)[-1])
        for name, data in files.items():
            self.write(f"{folder}/{name}", data)

    def delete(self, path: str, marker: str | None = None) -> None:
        if marker:
            self.delete(f"{path}/{marker}")
        if entry := self.entry(path):
            if entry.is_folder:
                # Files are deleted singly, since a recursive delete can hide a failure's cause.
                for name in self.names(path):
                    self.delete(f"{path}/{name}")
                if not self.exists(path):
                    return
            self._remove(path, entry.is_folder)

    def move(self, source: str, target: str) -> None:
        if self.is_folder(source):
            for name in self.names(source):
                self.move(f"{source}/{name}", f"{target}/{name}")
        else:
            self._copy(source, target)
        self.delete(source)


class _RangeReader(io.RawIOBase):
    """Reads an object with range requests, whose failures are those of `Files.read_range`."""

    def __init__(self, files: Files, path: str, size: int) -> None:
        self.files = files
        self.path = path
        self.size = size
        self.position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self.position, os.SEEK_END: self.size}
        self.position = max(origins[whence] + offset, 0)
        return self.position

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self.size - self.position)
        data = self.files.read_range(self.path, self.position, length) if length > 0 else b""
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def readall(self) -> bytes:
        """Reads the rest in one request. The inherited method would make one for each 8 KiB."""
        rest = bytearray(max(self.size - self.position, 0))
        return bytes(rest[: self.readinto(rest)])
