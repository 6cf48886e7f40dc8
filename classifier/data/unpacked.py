"""The cache's unpacked archives: which are in use, and deleting the others.

A process holds a shared lock on each archive that it has read, until it ends. So no other job
deletes images that it is still training on, and a kill leaves no lock behind.
"""

import contextlib
import fcntl
import glob
import os
import shutil
import uuid
from collections.abc import Iterator

from classifier.data import cache

MOST_BYTES = 20 * 2**30  # of the archives that no job is using
ENDING = ".unpacked"
_IN_USE = ".in-use"
_held: dict[str, int] = {}  # each entry's locked file


def hold(entry: str) -> None:
    """Makes the entry's folder if need be, and keeps it from deletion while this process lives."""
    marker = f"{entry}/{_IN_USE}"
    while not _is_held(entry):
        release(entry)
        os.makedirs(entry, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # another job has just deleted it
            _held[entry] = os.open(marker, os.O_RDONLY | os.O_CREAT, 0o666)
            fcntl.flock(_held[entry], fcntl.LOCK_SH)
    with contextlib.suppress(OSError):  # the cache may be read-only
        os.utime(entry)


def release(entry: str) -> None:
    if entry in _held:
        os.close(_held.pop(entry))


def sizes(cache_dir: str) -> dict[str, int]:
    """Returns each entry's bytes, the longest unused first."""
    found = []
    for entry in glob.glob(cache.entry_pattern(cache_dir, ENDING)):
        with contextlib.suppress(FileNotFoundError):  # another job has just deleted it
            found.append((os.stat(entry).st_mtime, entry, sum(_file_sizes(entry))))
    return {entry: size for _, entry, size in sorted(found)}


def delete(entry: str) -> bool:
    """Returns False, and deletes nothing, if a job is using the entry."""
    try:
        with open(f"{entry}/{_IN_USE}", "ab") as marker:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(marker.fileno()), os.stat(marker.name)):
                return False  # it was deleted meanwhile, and another job has made it again
            # Moved aside first, so that a kill never leaves half of the images under their name.
            doomed = f"{entry}/.deleted-{uuid.uuid4().hex}"
            names = set(os.listdir(entry)) - {_IN_USE}
            os.mkdir(doomed)
            for name in names:
                os.rename(f"{entry}/{name}", f"{doomed}/{name}")
            shutil.rmtree(doomed)
            os.remove(marker.name)
    except OSError:
        return False
    with contextlib.suppress(OSError):  # another job may be unpacking it again already
        os.rmdir(entry)
    return True


def make_room(cache_dir: str, needed_bytes: int = 0) -> None:
    """Deletes the longest unused, until the rest fit in MOST_BYTES and that much is free."""
    others = {entry: size for entry, size in sizes(cache_dir).items() if entry not in _held}
    total = sum(others.values())
    for entry, size in others.items():
        is_needed = total > MOST_BYTES or shutil.disk_usage(cache_dir).free < needed_bytes
        if is_needed and delete(entry):
            total -= size


def _is_held(entry: str) -> bool:
    try:
        return os.path.samestat(os.fstat(_held[entry]), os.stat(f"{entry}/{_IN_USE}"))
    except (KeyError, FileNotFoundError):
        return False


def _file_sizes(folder: str) -> Iterator[int]:
    for inner, _, names in os.walk(folder):
        yield from (os.lstat(f"{inner}/{name}").st_size for name in names)
