"""Stores converted images and unpacked shards and archives, under a hash of their source.

Any number of jobs may share the folder, and any may be killed. An entry is written under a unique
temporary name and then renamed, and all writers of one entry write the same bytes.
"""

import contextlib
import glob
import os
import uuid
from collections.abc import Iterable, Iterator

from classifier.data.examples import digest
from classifier.errors import StorageError, UserError
from classifier.runtime.files import Entry, absolute, files_at, is_remote

_FORMAT_VERSION = "v1"  # Change this whenever the same source would give a different entry.


class CacheEntryDeleted(UserError):
    """Signals that an entry's folder was deleted while the entry was being written."""


def folder(stated: str | None = None) -> str:
    """Returns the cache folder: `stated`, or else `classifier` in the user's cache directory."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return absolute(stated or f"{user_cache}/classifier")


def stamp(path: str, entry: Entry | None) -> int:
    """Hashes a file's path, size and modification time, as a cheap stand-in for its content."""
    return digest(os.fsencode(f"{path}:{entry and (entry.size, entry.version)}"))


def entry_path(cache_dir: str, key: int, ending: str) -> str:
    return f"{cache_dir}/{_FORMAT_VERSION}/{key >> 56:02x}/{key:016x}{ending}"


def entry_pattern(cache_dir: str, ending: str) -> str:
    """Returns the glob pattern that matches every `entry_path` with that ending."""
    digit = "[0-9a-f]"
    return f"{glob.escape(cache_dir)}/{_FORMAT_VERSION}/{digit * 2}/{digit * 16}{ending}"


def put(path: str, chunks: Iterable[bytes]) -> None:
    """Writes a cache entry atomically."""
    if is_remote(path):
        files_at(path).write(path, b"".join(chunks))
        return
    partial = f"{path}.{uuid.uuid4().hex}.partial"
    try:
        with writing(path):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(partial, "wb") as file:
                file.writelines(chunks)
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
    finally:
        with contextlib.suppress(OSError):
            os.remove(partial)


def delete(path: str) -> None:
    """Deletes one of the cache's files, unless another job has just done so."""
    try:
        files_at(path).delete(path)
    except StorageError as error:
        if not isinstance(error.__cause__, FileNotFoundError):
            raise


@contextlib.contextmanager
def writing(path: str) -> Iterator[None]:
    """Turns an OSError from writing `path` into a UserError that names `cache_dir`."""
    try:
        yield
    except OSError as error:
        if error.errno is None:  # An error without an errno comes from the source, not the cache.
            raise
        error_type = CacheEntryDeleted if isinstance(error, FileNotFoundError) else UserError
        raise error_type(
            f"train_dataset.cache_dir: cannot write {path}: {error.strerror}. Choose another "
            "folder."
        ) from None
