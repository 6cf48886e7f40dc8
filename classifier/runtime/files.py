"""Files on a local disk or an object store. A reader never sees half of anything written here.

Failures to read are OSError; failures to write are StorageError, which says why.
"""

import abc
import contextlib
import errno
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from classifier.errors import StorageError, UserError

PARTIAL = ".partial"  # ends the name of whatever is not yet, or no longer, whole


class Entry(NamedTuple):
    name: str
    is_folder: bool
    size: int
    modified_ns: int


def is_remote(path: str) -> bool:
    return re.match(r"[a-zA-Z][a-zA-Z0-9+.-]*://", path) is not None


def absolute(path: str) -> str:
    return path.rstrip("/") if is_remote(path) else os.path.abspath(path)


def files_at(path: str) -> "Files":
    if not is_remote(path):
        return LocalFiles()
    scheme, gfile = path.partition("://")[0], _gfile()
    # With a scheme that has no plug-in, TensorFlow can lose writes in silence.
    if scheme not in gfile.get_registered_schemes():
        raise UserError(
            f"{path}: TensorFlow has no file system for {scheme}://. Use a local path or gs://."
        )
    return ObjectFiles(gfile)


def _gfile() -> Any:
    import tensorflow as tf

    return tf.io.gfile


@contextlib.contextmanager
def _changing(verb: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot {verb} {path}: {error.strerror or error}.") from error


class Files(abc.ABC):
    can_append: bool

    @abc.abstractmethod
    def read(self, path: str) -> bytes: ...

    @abc.abstractmethod
    def exists(self, path: str) -> bool: ...

    @abc.abstractmethod
    def is_folder(self, path: str) -> bool: ...

    @abc.abstractmethod
    def names(self, folder: str) -> list[str]:
        """Sorted; none if there is no such folder."""

    @abc.abstractmethod
    def entry(self, folder: str, name: str) -> Entry: ...

    @abc.abstractmethod
    def write(self, path: str, data: bytes) -> None:
        """Replaces the file in one step, durably."""

    @abc.abstractmethod
    def publish(self, folder: str, files: Mapping[str, bytes]) -> None:
        """Replaces the folder. The last file is its marker: while that is there, all are."""

    @abc.abstractmethod
    def delete(self, path: str, marker: str | None = None) -> None:
        """Deletes a file, or a folder: its marker first."""

    @abc.abstractmethod
    def move(self, source: str, target: str) -> None:
        """Moves a file or folder. If that is cut short, the same call finishes it."""

    def append(self, path: str, data: bytes) -> None:
        self.write(path, self.read(path) + data if self.exists(path) else data)

    def clear_partial(self, folder: str) -> None:
        for name in self.names(folder):
            if name.startswith(".") and name.endswith(PARTIAL):
                self.delete(f"{folder}/{name}")


def _partial(path: str, tag: str = "") -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}{tag}{PARTIAL}")


class LocalFiles(Files):
    can_append = True

    def read(self, path: str) -> bytes:
        with open(path, "rb") as file:
            return file.read()

    def exists(self, path: str) -> bool:
        return os.path.exists(path)

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def names(self, folder: str) -> list[str]:
        return sorted(os.listdir(folder)) if os.path.isdir(folder) else []

    def entry(self, folder: str, name: str) -> Entry:
        stat = os.stat(f"{folder}/{name}")
        return Entry(name, stat.st_mode & 0o170000 == 0o040000, stat.st_size, stat.st_mtime_ns)

    def write(self, path: str, data: bytes) -> None:
        with _changing("write", path), self._staged(path) as partial:
            self._create(partial, data)
            self._rename(partial, path)

    def append(self, path: str, data: bytes) -> None:
        with _changing("write", path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "ab", buffering=0) as file:
                size = file.tell()
                if file.write(data) < len(data):
                    file.truncate(size)
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def publish(self, folder: str, files: Mapping[str, bytes]) -> None:
        with _changing("write", folder), self._staged(folder) as partial:
            for name, data in files.items():
                self._create(f"{partial}/{name}", data)
            for inner, _, _ in os.walk(partial):
                _sync_folder(inner)
            with self._staged(folder, ".old") as old:
                if os.path.exists(folder):
                    self._rename(folder, old)
                try:
                    self._rename(partial, folder)
                except OSError:
                    if os.path.exists(old) and not os.path.exists(folder):
                        os.rename(old, folder)
                    raise

    def delete(self, path: str, marker: str | None = None) -> None:
        with _changing("delete", path):
            if marker and os.path.exists(path):
                self._remove(doomed := _partial(path))
                self._rename(path, doomed)
                path = doomed
            self._remove(path)

    def move(self, source: str, target: str) -> None:
        with _changing("move", source):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            self._rename(source, target)

    @contextlib.contextmanager
    def _staged(self, path: str, tag: str = "") -> Iterator[str]:
        self._remove(partial := _partial(path, tag))
        try:
            yield partial
        finally:
            with contextlib.suppress(OSError):
                self._remove(partial)  # on a full disk, this gives the space back

    def _create(self, path: str, data: bytes) -> None:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def _rename(self, source: str, target: str) -> None:
        os.replace(source, target)
        _sync_folder(os.path.dirname(target))

    def _remove(self, path: str) -> None:
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        elif os.path.lexists(path):
            os.remove(path)


def _sync_folder(folder: str) -> None:
    descriptor = os.open(folder or ".", os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some mounts cannot sync a folder
            raise
    finally:
        os.close(descriptor)


class ObjectFiles(Files):
    """Any `tf.io.gfile` file system. It is never asked to append, or to rename a folder."""

    can_append = False

    def __init__(self, gfile: Any) -> None:
        self._gfile = gfile

    @contextlib.contextmanager
    def _store(self) -> Iterator[Any]:
        import tensorflow as tf

        try:
            yield self._gfile
        except tf.errors.NotFoundError as error:
            raise FileNotFoundError(errno.ENOENT, error.message) from error
        except tf.errors.OpError as error:
            raise OSError(errno.EIO, error.message) from error

    def read(self, path: str) -> bytes:
        with self._store() as store, store.GFile(path, "rb") as file:
            return file.read()

    def exists(self, path: str) -> bool:
        with self._store() as store:
            return store.exists(path)

    def is_folder(self, path: str) -> bool:
        with self._store() as store:
            return store.isdir(path)

    def names(self, folder: str) -> list[str]:
        with self._store() as store:
            listed = store.listdir(folder) if store.isdir(folder) else []
        return sorted({name.split("/")[0] for name in listed})

    def entry(self, folder: str, name: str) -> Entry:
        with self._store() as store:
            stat = store.stat(f"{folder}/{name}")
        return Entry(name, stat.is_directory, stat.length, stat.mtime_nsec)

    def write(self, path: str, data: bytes) -> None:
        with _changing("write", path), self._store() as store:
            if store.exists(partial := _partial(path)):
                store.remove(partial)
            store.makedirs(os.path.dirname(path))
            with store.GFile(partial, "wb") as file:
                file.write(data)
            store.rename(partial, path, overwrite=True)

    def publish(self, folder: str, files: Mapping[str, bytes]) -> None:
        self.delete(folder, marker=list(files)[-1])
        for name, data in files.items():
            self.write(f"{folder}/{name}", data)

    def delete(self, path: str, marker: str | None = None) -> None:
        with _changing("delete", path), self._store() as store:
            if marker and store.exists(f"{path}/{marker}"):
                store.remove(f"{path}/{marker}")
            if store.isdir(path):
                store.rmtree(path)
            elif store.exists(path):
                store.remove(path)

    def move(self, source: str, target: str) -> None:
        with _changing("move", source):
            if self.is_folder(source):
                for name in self.names(source):
                    self.move(f"{source}/{name}", f"{target}/{name}")
            else:
                self.write(target, self.read(source))
            self.delete(source)
