"""Converted images, and unpacked shards and archives, named by their source.

Any number of jobs may share the folder, and be killed: an entry is written under a name of the
writer's own and then renamed, and all writers of one entry write the same bytes.
"""

import contextlib
import glob
import os
import uuid
from collections.abc import Iterable, Iterator

from classifier.data.examples import digest
from classifier.errors import StorageError, UserError
from classifier.runtime.files import Entry, absolute, files_at, is_remote

_SETTINGS = "v1"  # changes whenever the same source would give another entry


class Vanished(UserError):
    """An entry's folder was deleted while the entry was being written."""


def folder(stated: str | None = None) -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return absolute(stated or f"{home}/classifier")


def stamp(path: str, entry: Entry | None) -> int:
    """Stands for a file's content while its size and time stay."""
    return digest(os.fsencode(f"{path}:{entry and (entry.size, entry.version)}"))


def entry_path(home: str, key: int, ending: str) -> str:
    return f"{home}/{_SETTINGS}/{key >> 56:02x}/{key:016x}{ending}"


def entry_pattern(home: str, ending: str) -> str:
    """Returns the glob pattern that matches every `entry_path` with that ending."""
    digit = "[0-9a-f]"
    return f"{glob.escape(home)}/{_SETTINGS}/{digit * 2}/{digit * 16}{ending}"


def put(path: str, chunks: Iterable[bytes]) -> None:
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
    try:
        yield
    except OSError as error:
        if error.errno is None:  # the source's fault, not the cache's
            raise
        raise (Vanished if isinstance(error, FileNotFoundError) else UserError)(
            f"train_dataset.cache_dir: cannot write {path}: {error.strerror}. Choose another."
        ) from None
