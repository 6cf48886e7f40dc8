"""Reads and writes files in a bucket, through TensorFlow's file systems."""

from __future__ import annotations

import concurrent.futures
import contextlib
import errno
import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO

from classifier.errors import StorageError, UserError
from classifier.runtime.files import Entry, Files, partial_name
from classifier.runtime.hardware import local_cpu
from classifier.runtime.startup import LazyModule, tf

private = LazyModule("classifier.runtime.private")

PARALLEL_REQUESTS = 64


@contextlib.contextmanager
def store_errors(verb: str, path: str) -> Iterator[None]:
    """Converts TensorFlow's errors to the exceptions that the `files` module documents."""
    try:
        yield
    except tf.errors.OpError as error:
        if isinstance(error, tf.errors.NotFoundError) and verb == "read":
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path) from error
        raise explained(error, verb, path) from error


def explained(error: tf.errors.OpError, verb: str, path: str) -> UserError | StorageError:
    """Returns the exception to raise for a failed request to a store, with its cause and fix."""
    if isinstance(error, tf.errors.PermissionDeniedError | tf.errors.UnauthenticatedError):
        return UserError(
            f"cannot {verb} {path}: access is denied. Check the credentials "
            "(GOOGLE_APPLICATION_CREDENTIALS), and their permissions on the bucket."
        )
    status = re.search(r"HTTP response code \d+", error.message)
    reason = status[0] if status else " ".join(error.message.split())[:200]
    return StorageError(f"cannot {verb} {path}: {reason}. Run the same command to try again.")


class ObjectFiles(Files):
    """Implements `Files` on any `tf.io.gfile` file system, without appends or folder renames.

    `gfile.isdir` is avoided, because it returns False on any failure.
    """

    can_append = False

    def __init__(self, path: str) -> None:
        self._scheme = path.partition("://")[0]
        # For a scheme that has no plug-in, TensorFlow can silently lose writes.
        if self._scheme not in tf.io.gfile.get_registered_schemes():
            raise UserError(
                f"{path}: TensorFlow has no file system for {self._scheme}://. Use a local path or "
                "gs://."
            )

    def read(self, path: str) -> bytes:
        """Reads the file in one request. A `GFile` would make two requests for each megabyte."""
        with store_errors("read", path), tf.device(local_cpu()):
            return tf.io.read_file(path).numpy()

    def read_range(self, path: str, start: int, length: int) -> bytes:
        with store_errors("read", path):
            return private.read_range(path, start, length)

    def open(self, path: str) -> BinaryIO:
        if (entry := self.entry(path)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return io.BufferedReader(_RangeReader(self, path, entry.size), 2**18)

    def entry(self, path: str) -> Entry | None:
        try:
            with store_errors("read", path):
                status = tf.io.gfile.stat(path)
        except FileNotFoundError:
            # In `ram://`, a folder that was not explicitly created has no entry of its own.
            is_implied = self._scheme == "ram" and tf.io.gfile.glob(f"{path}/*")
            return Entry(True, 0, 0) if is_implied else None
        return Entry(status.is_directory, status.length, status.mtime_nsec)

    def entries(self, paths: Sequence[str]) -> list[Entry | None]:
        """Fetches the entries in parallel.

        Each entry needs its own request, because TensorFlow's listings include no sizes.
        """
        with concurrent.futures.ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            chunks = (paths[start : start + 4096] for start in range(0, len(paths), 4096))
            return [entry for chunk in chunks for entry in pool.map(self.entry, chunk)]

    def names(self, folder: str) -> list[str]:
        return sorted({name.split("/")[0] for name in self._list(folder)})

    def folders(self, folder: str) -> list[str]:
        if self._scheme != "gs":
            return super().folders(folder)
        return sorted(name[:-1] for name in self._list(folder) if name.endswith("/"))

    def write(self, path: str, data: bytes) -> None:
        """Writes the file atomically.

        This avoids `GFile`, which retries a failed upload whenever it is garbage-collected, while
        holding the GIL.
        """
        with store_errors("write", path), tf.device(local_cpu()):
            partial = path if self._scheme == "gs" else partial_name(path)  # GCS is atomic.
            tf.io.write_file(partial, data)
            if partial != path:
                tf.io.gfile.rename(partial, path, overwrite=True)

    def publish(self, folder: str, files: Mapping[str, bytes]) -> None:
        self.delete(folder, marker=list(files)[-1])
        for name, data in files.items():
            self.write(f"{folder}/{name}", data)

    def delete(self, path: str, marker: str | None = None) -> None:
        if marker:
            self.delete(f"{path}/{marker}")
        if entry := self.entry(path):
            if entry.is_folder:
                # Files are deleted singly, because `rmtree` reports any failure as access denied.
                for name in self.names(path):
                    self.delete(f"{path}/{name}")
                if not self.exists(path):
                    return
            with store_errors("delete", path):
                (tf.io.gfile.rmtree if entry.is_folder else tf.io.gfile.remove)(path)

    def move(self, source: str, target: str) -> None:
        if self.is_folder(source):
            for name in self.names(source):
                self.move(f"{source}/{name}", f"{target}/{name}")
        elif self._scheme == "gs":  # GCS copies the object on the server.
            with store_errors("move", source):
                tf.io.gfile.rename(source, target, overwrite=True)
        else:
            self.write(target, self.read(source))
        self.delete(source)

    def move_in(self, local_file: str, path: str) -> None:
        with store_errors("write", path):
            tf.io.gfile.copy(local_file, path, overwrite=True)
        os.remove(local_file)

    def _list(self, folder: str) -> list[str]:
        try:
            with store_errors("read", folder):
                return tf.io.gfile.listdir(folder)
        except FileNotFoundError:  # `listdir` also raises this when its own `isdir` call fails.
            if not self.is_folder(folder):
                return []
        with store_errors("list", folder):
            return tf.io.gfile.listdir(folder)


class _RangeReader(io.RawIOBase):
    """Reads an object with range requests. A `GFile` would hold the GIL while it waits."""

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
