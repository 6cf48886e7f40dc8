"""Tracks which of the cache's unpacked archives are in use, and deletes the others.

A process holds a shared lock on each archive that it has read, until it ends. So no other job
deletes images that it is still training on, and a kill leaves no lock behind.
"""

import contextlib
import glob
import os
import shutil
import uuid
from collections.abc import Iterator

from classifier.data import cache
from classifier.runtime import file_locks

MAX_UNUSED_BYTES = 20 * 2**30  # the total size of the archives that no job is using
ENDING = ".unpacked"
_IN_USE = ".in-use"
_locks: dict[str, int] = {}  # the descriptor of each held entry's lock file


def hold(entry: str) -> None:
    """Creates the entry's folder if needed, and locks it against deletion until exit."""
    marker = f"{entry}/{_IN_USE}"
    while not _is_held(entry):
        release(entry)
        os.makedirs(entry, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # Another job may have just deleted the entry.
            _locks[entry] = os.open(marker, os.O_RDONLY | os.O_CREAT, 0o666)
            if file_locks.ARE_SUPPORTED:  # Without locks, `delete` never deletes.
                file_locks.lock(_locks[entry], shared=True, wait=True)
    with contextlib.suppress(OSError):  # The cache may be read-only.
        os.utime(entry)


def release(entry: str) -> None:
    if entry in _locks:
        os.close(_locks.pop(entry))


def sizes(cache_dir: str) -> dict[str, int]:
    """Returns each entry's size in bytes, least recently used first."""
    entries = []
    for entry in glob.glob(cache.entry_pattern(cache_dir, ENDING)):
        with contextlib.suppress(FileNotFoundError):  # Another job may have just deleted the entry.
            entries.append((os.stat(entry).st_mtime, entry, sum(_file_sizes(entry))))
    return {entry: size for _, entry, size in sorted(entries)}


def delete(entry: str) -> bool:
    """Deletes an entry and returns True, or returns False if a job is using the entry."""
    try:
        with open(f"{entry}/{_IN_USE}", "ab") as marker:
            file_locks.lock(marker.fileno())
            if not os.path.samestat(os.fstat(marker.fileno()), os.stat(marker.name)):
                return False  # The entry was deleted meanwhile, and another job has recreated it.
            # The files are moved aside first, so that a kill never leaves a partial archive in
            # place.
            trash = f"{entry}/.deleted-{uuid.uuid4().hex}"
            names = set(os.listdir(entry)) - {_IN_USE}
            os.mkdir(trash)
            for name in names:
                os.rename(f"{entry}/{name}", f"{trash}/{name}")
            shutil.rmtree(trash)
            os.remove(marker.name)
    except OSError:
        return False
    with contextlib.suppress(OSError):  # Another job may already be unpacking it again.
        os.rmdir(entry)
    return True


def make_room(cache_dir: str, needed_bytes: int = 0) -> None:
    """Deletes the least recently used archives that no job holds.

    It stops once the rest fit in MAX_UNUSED_BYTES and the disk has `needed_bytes` free.
    """
    others = {entry: size for entry, size in sizes(cache_dir).items() if entry not in _locks}
    total = sum(others.values())
    for entry, size in others.items():
        must_delete = total > MAX_UNUSED_BYTES or shutil.disk_usage(cache_dir).free < needed_bytes
        if must_delete and delete(entry):
            total -= size


def _is_held(entry: str) -> bool:
    try:
        return os.path.samestat(os.fstat(_locks[entry]), os.stat(f"{entry}/{_IN_USE}"))
    except (KeyError, FileNotFoundError):
        return False


def _file_sizes(folder: str) -> Iterator[int]:
    for inner, _, names in os.walk(folder):
        yield from (os.lstat(f"{inner}/{name}").st_size for name in names)
