"""Reads and writes `gs://` with TensorFlow's own client, which the input pipeline uses too."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator

from classifier.errors import StorageError
from classifier.runtime.files import Entry, not_found, partial_name, scheme_of
from classifier.runtime.hardware import local_cpu
from classifier.runtime.startup import LazyModule, tf
from classifier.runtime.stores.base import ObjectFiles, denied, failed

private = LazyModule("classifier.runtime.private")


@contextlib.contextmanager
def store_errors(verb: str, path: str) -> Iterator[None]:
    """Converts TensorFlow's errors to the exceptions that the `files` module documents."""
    try:
        yield
    except tf.errors.OpError as error:
        if isinstance(error, tf.errors.NotFoundError) and verb == "read":
            raise not_found(path) from error
        raise explained(error, verb, path) from error


def explained(error: tf.errors.OpError, verb: str, path: str) -> StorageError:
    """Returns the exception to raise for a failed request to a store, with its cause and fix."""
    if isinstance(error, tf.errors.PermissionDeniedError | tf.errors.UnauthenticatedError):
        return denied(verb, path, "GOOGLE_APPLICATION_CREDENTIALS")
    status = re.search(r"HTTP response code \d+", error.message)
    return failed(verb, path, status[0] if status else " ".join(error.message.split())[:200])


class GfileFiles(ObjectFiles):
    """Implements `Files` on any `tf.io.gfile` file system.

    `gfile.isdir` is avoided, because it returns False on any failure.
    """

    def __init__(self, path: str) -> None:
        self._scheme = scheme_of(path)

    def read(self, path: str) -> bytes:
        """Reads the file in one request. A `GFile` would make two requests for each megabyte."""
        with store_errors("read", path), tf.device(local_cpu()):
            return tf.io.read_file(path).numpy()

    def read_range(self, path: str, start: int, length: int) -> bytes:
        with store_errors("read", path):
            return private.read_range(path, start, length)

    def entry(self, path: str) -> Entry | None:
        try:
            with store_errors("read", path):
                status = tf.io.gfile.stat(path)
        except FileNotFoundError:
            # In `ram://`, a folder that was not explicitly created has no entry of its own.
            is_implied = self._scheme == "ram" and tf.io.gfile.glob(f"{path}/*")
            return Entry(True, 0, 0) if is_implied else None
        return Entry(status.is_directory, status.length, status.mtime_nsec)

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

    def move_in(self, local_file: str, path: str) -> None:
        with store_errors("write", path):
            tf.io.gfile.copy(local_file, path, overwrite=True)
        os.remove(local_file)

    def _remove(self, path: str, is_folder: bool) -> None:
        with store_errors("delete", path):
            (tf.io.gfile.rmtree if is_folder else tf.io.gfile.remove)(path)

    def _copy(self, source: str, target: str) -> None:
        if self._scheme == "gs":  # GCS copies the object on the server.
            with store_errors("move", source):
                tf.io.gfile.rename(source, target, overwrite=True)
        else:
            self.write(target, self.read(source))

    def _list(self, folder: str) -> list[str]:
        try:
            with store_errors("read", folder):
                return tf.io.gfile.listdir(folder)
        except FileNotFoundError:  # `listdir` also raises this when its own `isdir` call fails.
            if not self.is_folder(folder):
                return []
        with store_errors("list", folder):
            return tf.io.gfile.listdir(folder)
