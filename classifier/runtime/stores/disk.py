"""Reads and writes files on a local disk."""

import contextlib
import errno
import os
import shutil
import stat
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import BinaryIO

from classifier.errors import StorageError
from classifier.runtime.files import STAGING_NAME, Entry, Files, partial_name


@contextlib.contextmanager
def _storage_errors(verb: str, path: str) -> Iterator[None]:
    """Re-raises an `OSError` as a `StorageError` that names the action and the path."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot {verb} {path}: {error.strerror or error}.") from error


class LocalFiles(Files):
    """Reads and writes a disk, or anything that is mounted like one."""

    can_append = True

    def read(self, path: str) -> bytes:
        with open(path, "rb") as file:
            return file.read()

    def read_range(self, path: str, start: int, length: int) -> bytes:
        with open(path, "rb") as file:
            file.seek(start)
            return file.read(length)

    def entry(self, path: str) -> Entry | None:
        try:
            status = os.stat(path)
        except ValueError:  # No file can have this name.
            return None
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG):
                return None
            raise
        # A copy can preserve its source's mtime but not its ctime, so the version uses both.
        version = status.st_mtime_ns + status.st_ctime_ns
        return Entry(stat.S_ISDIR(status.st_mode), status.st_size, version)

    def open(self, path: str) -> BinaryIO:
        return open(path, "rb")

    def folders(self, folder: str) -> list[str]:
        """Returns the sorted names of the subfolders, without a `stat` call for each file."""
        try:
            with os.scandir(folder) as entries:
                candidates = [e.name for e in entries if not e.is_file(follow_symlinks=False)]
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return []
        return sorted(name for name in candidates if self.is_folder(f"{folder}/{name}"))

    def is_taken(self, path: str) -> bool:
        is_leftover_staging_link = os.path.islink(path) and f".{STAGING_NAME}." in os.readlink(path)
        return self.exists(path) or (os.path.lexists(path) and not is_leftover_staging_link)

    def names(self, folder: str) -> list[str]:
        try:
            return sorted(os.listdir(folder)) if self.is_folder(folder) else []
        except FileNotFoundError:  # The folder was deleted just now.
            return []

    def write(self, path: str, data: bytes) -> None:
        with _storage_errors("write", path), self._partial_path(path) as partial:
            self._create(partial, data)
            self._rename(partial, path)

    def append(self, path: str, data: bytes) -> None:
        with _storage_errors("write", path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "ab", buffering=0) as file:
                size = file.tell()
                if file.write(data) < len(data):
                    file.truncate(size)
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def publish(self, folder: str, files: Mapping[str, bytes]) -> None:
        with _storage_errors("write", folder), self._partial_path(folder) as partial:
            for name, data in files.items():
                self._create(f"{partial}/{name}", data)
            _sync_folder(partial)
            self.delete(folder, marker=list(files)[-1])
            self._rename(partial, folder)

    def delete(self, path: str, marker: str | None = None) -> None:
        with _storage_errors("delete", path):
            if marker and os.path.exists(path):
                hidden = partial_name(path)
                self._rename(path, hidden)
                path = hidden
            self._remove(path)

    def move(self, source: str, target: str) -> None:
        with _storage_errors("move", source):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            try:
                self._rename(source, target)
            except OSError as error:
                if error.errno not in (errno.EBUSY, errno.EXDEV, errno.ENOTEMPTY):
                    raise
                self._move_across_mounts(source, target)

    def move_in(self, local_file: str, path: str) -> None:
        with _storage_errors("write", path), open(local_file, "rb+") as file:
            os.fsync(file.fileno())
        self.move(local_file, path)

    def _move_across_mounts(self, source: str, target: str) -> None:
        """Moves by copying and deleting. A source that is a mount point is left in place, empty."""
        if os.path.islink(source):
            shutil.move(source, target)
        elif os.path.isdir(source):
            for name in self.names(source):
                self.move(f"{source}/{name}", f"{target}/{name}")
            with contextlib.suppress(OSError):
                os.rmdir(source)
        else:
            self.write(target, self.read(source))
            self._remove(source)

    def _swap(self, folder: str, staging: str, new: Sequence[str], old: Sequence[str]) -> None:
        """Switches all files at once, without renaming the folder, which may be a mount point.

        For a moment, each file is a symbolic link through `staging/current`. One rename points that
        link from the old files to the new files. Every other step replaces a file with identical
        content.
        """
        if not (old and self._link_into_staging(folder, staging, old)):
            super()._swap(folder, staging, new, old)
            return
        temporary_link = f"{staging}/spare"
        with _storage_errors("write", folder):
            for name in dict.fromkeys([*old, *new]):
                parent = os.path.dirname(f"{folder}/{name}")
                os.makedirs(parent, exist_ok=True)
                staging_from_parent = os.path.relpath(
                    os.path.realpath(staging), os.path.realpath(parent)
                )
                os.symlink(f"{staging_from_parent}/current/{name}", temporary_link)
                self._rename(temporary_link, f"{folder}/{name}")
            os.symlink("new", temporary_link)
            self._rename(temporary_link, f"{staging}/current")
            for name in new:
                os.link(f"{staging}/new/{name}", temporary_link)
                self._rename(temporary_link, f"{folder}/{name}")
            for name in set(old) - set(new):
                self._remove(f"{folder}/{name}")

    def _link_into_staging(self, folder: str, staging: str, names: Collection[str]) -> bool:
        """Hard-links the old files into `staging/old`, and points `staging/current` there.

        Returns False on a file system that does not support links.
        """
        try:
            for name in names:
                os.makedirs(os.path.dirname(f"{staging}/old/{name}"), exist_ok=True)
                os.link(os.path.realpath(f"{folder}/{name}"), f"{staging}/old/{name}")
            os.symlink("old", f"{staging}/current")
            for subfolder, _, _ in os.walk(staging):
                _sync_folder(subfolder)
        except OSError:
            return False
        return True

    @contextlib.contextmanager
    def _partial_path(self, path: str) -> Iterator[str]:
        """Yields a temporary path beside `path`, and removes whatever is left there afterwards."""
        partial = partial_name(path)
        try:
            yield partial
        finally:
            with contextlib.suppress(OSError):
                self._remove(partial)  # On a full disk, this frees the space again.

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
    if os.name == "nt":  # Windows cannot open a folder.
        return
    descriptor = os.open(folder or ".", os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some mounts cannot sync a folder.
            raise
    finally:
        os.close(descriptor)
