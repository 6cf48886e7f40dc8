"""Reads and writes files on a disk or an object store. Readers never see a partial write.

A missing file, or a failure to read a disk, raises `OSError`. A failure to write, or any failure of
an object store, raises `StorageError`. So a store's failure, even denied access, can never be
mistaken for a missing file.
"""

import abc
import contextlib
import errno
import os
import re
import subprocess
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import BinaryIO, NamedTuple

from classifier.errors import StorageError, UserError
from classifier.runtime.packages import has_tensorflow
from classifier.runtime.startup import import_tensorflow, tf

STAGING_NAME = "classifier-files"
_PARTIAL_NAME = re.compile(r"\.(.+?)(\.[0-9a-f]{12}|\.old)?\.partial")
_TENSORFLOW_SCHEMES = ("gs", "file", "ram")
# This matches `user:password@`, whose password may have a slash, and `https://token@`.
_PASSWORD_IN_URL = re.compile(r"[^/]*//[^/]*:(?!\d+/)[^@]*@|https?://[^/]*@")
_SIGNATURE_IN_URL = re.compile(r"[?&][\w-]*(sig|signature|token|key|credential)=", re.IGNORECASE)


class Entry(NamedTuple):
    """Holds the file system's metadata about one file or folder."""

    is_folder: bool
    size: int
    version: int  # changes whenever the file is written


def is_remote(path: str) -> bool:
    return re.match(r"[a-zA-Z][a-zA-Z0-9+.-]*://", path) is not None


def scheme_of(path: str) -> str:
    return path.partition("://")[0] if is_remote(path) else ""


def is_read_by_tensorflow(path: str) -> bool:
    """Tells whether TensorFlow's own operations can open the path. `fsspec` opens any other."""
    scheme = scheme_of(path)
    if not scheme or scheme in _TENSORFLOW_SCHEMES:
        return has_tensorflow()
    # A program may have added a plug-in. Without one, TensorFlow can silently lose writes.
    return "tensorflow_io" in sys.modules and scheme in tf.io.gfile.get_registered_schemes()


def absolute(path: str) -> str:
    if not is_remote(path):
        return os.path.abspath(path)
    _refuse_credentials(path)
    return path.rstrip("/")


def _refuse_credentials(url: str) -> None:
    """Refuses a password or a signature in a URL, since runs record and show their paths."""
    if _PASSWORD_IN_URL.match(url) or _SIGNATURE_IN_URL.search(url):
        raise UserError(
            f"{scheme_of(url)}://...: has credentials in it, which the run would record. Remove "
            "them, and put them in the environment or in fsspec's configuration."
        )


def absolute_if_given(path: str | os.PathLike[str] | None) -> str | None:
    """Returns the absolute form of an optional argument, in which `~` is the home folder."""
    return None if path is None else absolute(os.path.expanduser(path))


def remove_if_empty(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.rmdir(folder)


def files_at(path: str) -> "Files":
    """Returns the `Files` implementation for this path: a local disk, or an object store."""
    if not is_remote(path):
        from classifier.runtime.stores.disk import LocalFiles

        return LocalFiles()
    _refuse_credentials(path)
    if is_read_by_tensorflow(path):
        import_tensorflow()
        from classifier.runtime.stores.gfile import GfileFiles

        return GfileFiles(path)
    from classifier.runtime.stores.fsspec_files import FsspecFiles

    return FsspecFiles(path)


def read_before_tensorflow(path: str) -> bytes:
    """Reads a file without importing TensorFlow into this process.

    A config on `gs://` needs TensorFlow to be read, yet decides how TensorFlow must be imported
    for a TPU. So a subprocess reads it.
    """
    if "tensorflow" in sys.modules or not (is_remote(path) and is_read_by_tensorflow(path)):
        return files_at(path).read(path)
    code = (
        "import sys; from classifier.runtime.files import files_at\n"
        "try: sys.stdout.buffer.write(files_at(sys.argv[1]).read(sys.argv[1]))\n"
        "except Exception as error: sys.exit(getattr(error, 'strerror', None) or str(error))"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TPU_LOAD_LIBRARY": "0"}
    process = subprocess.run(
        [sys.executable, "-c", code, path], env=environment, capture_output=True
    )
    if process.returncode:
        reason = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise OSError(errno.EIO, reason.removeprefix(f"cannot read {path}: ").rstrip("."), path)
    return process.stdout


def not_found(path: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)


def partial_name(path: str) -> str:
    """Returns a unique hidden path beside `path`, for a file or folder that is still incomplete."""
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.{uuid.uuid4().hex[:12]}.partial")


class Files(abc.ABC):
    """Declares the operations that a disk and an object store have in common."""

    can_append: bool

    @abc.abstractmethod
    def read(self, path: str) -> bytes: ...

    @abc.abstractmethod
    def read_range(self, path: str, start: int, length: int) -> bytes: ...

    @abc.abstractmethod
    def open(self, path: str) -> BinaryIO:
        """Opens the file for reading, with random access."""

    @abc.abstractmethod
    def entry(self, path: str) -> Entry | None:
        """Returns the path's metadata. Returns None only if the path certainly does not exist."""

    @abc.abstractmethod
    def names(self, folder: str) -> list[str]:
        """Returns the sorted names in the folder, or [] if there is no such folder."""

    @abc.abstractmethod
    def write(self, path: str, data: bytes) -> None:
        """Creates or replaces the file atomically and durably."""

    @abc.abstractmethod
    def publish(self, folder: str, files: Mapping[str, bytes]) -> None:
        """Replaces the folder with one that holds these files.

        The last file is the folder's commit marker: whenever it exists, all the other files do too.
        """

    @abc.abstractmethod
    def delete(self, path: str, marker: str | None = None) -> None:
        """Deletes a file or folder. A folder's commit `marker` goes before its other files."""

    @abc.abstractmethod
    def move(self, source: str, target: str) -> None:
        """Moves a file or folder. If the move is interrupted, repeating the call finishes it."""

    @abc.abstractmethod
    def move_in(self, local_file: str, path: str) -> None:
        """Does what `write` does, for contents that are in a local file and may be very large."""

    @contextlib.contextmanager
    def read_by_tensorflow(self, path: str, beside: Sequence[str] = ()) -> Iterator[str]:
        """Yields a path at which TensorFlow can open the file or folder, which may be a copy.

        `beside` names the files of the same folder that are needed instead, as for a prefix.
        """
        yield path

    @contextlib.contextmanager
    def written_by_tensorflow(self, folder: str) -> Iterator[str]:
        """Yields a folder that TensorFlow can write to. Its files end up in `folder`."""
        yield folder

    def entries(self, paths: Sequence[str]) -> list[Entry | None]:
        return [self.entry(path) for path in paths]

    def exists(self, path: str) -> bool:
        return self.entry(path) is not None

    def is_taken(self, path: str) -> bool:
        """Tells whether writing to the path would replace anything, even a broken link."""
        return self.exists(path)

    def is_folder(self, path: str) -> bool:
        entry = self.entry(path)
        return bool(entry and entry.is_folder)

    def folders(self, folder: str) -> list[str]:
        """Returns the sorted names of the folder's subfolders."""
        names = self.names(folder)
        entries = self.entries([f"{folder}/{name}" for name in names])
        return [
            name for name, entry in zip(names, entries, strict=True) if entry and entry.is_folder
        ]

    def append(self, path: str, data: bytes) -> None:
        self.write(path, self.read(path) + data if self.exists(path) else data)

    def replace_in(self, folder: str, files: Mapping[str, bytes], old: Sequence[str]) -> None:
        """Replaces the `old` files with `files`, and touches nothing else in the folder.

        Both list their files in order of creation, and the old files are deleted in reverse order.
        The caller must ensure that only one call runs in a folder at a time.
        """
        staging = partial_name(f"{folder}/{STAGING_NAME}")
        try:
            for name, data in files.items():
                self.write(f"{staging}/new/{name}", data)
        except StorageError:
            with contextlib.suppress(StorageError):
                self.delete(staging)
            raise
        self._swap(folder, staging, list(files), old)
        for name in self.names(folder):
            if re.fullmatch(rf"\.{STAGING_NAME}\.[0-9a-f]{{12}}\.partial", name):
                self.delete(f"{folder}/{name}")

    def clear_partial(self, folder: str, of: str) -> None:
        """Deletes the partial files that a killed job left, for names that match the regex `of`."""
        for name in self.names(folder):
            match = _PARTIAL_NAME.fullmatch(name)
            if match and re.fullmatch(of, match[1]):
                self.delete(f"{folder}/{name}")

    def _swap(self, folder: str, staging: str, new: Sequence[str], old: Sequence[str]) -> None:
        """Deletes the old files, and then moves the new files in from the staging folder."""
        for name in reversed(old):
            self.delete(f"{folder}/{name}")
        for name in new:
            self.move(f"{staging}/new/{name}", f"{folder}/{name}")
