"""Keeps images' features on disk, by content. It only saves time, and may be deleted at any moment.

Each `Encoder` key has a folder. Its files are written once, whole, and are named by their
checksum, so any number of jobs may share it, and be killed.
"""

import collections
import contextlib
import logging
import os
import re
from collections.abc import Iterator

import numpy as np

from classifier.data import cache
from classifier.data.examples import checksum
from classifier.errors import StorageError, UserError
from classifier.runtime.files import files_at

log = logging.getLogger(__name__)
MOST_BYTES = 20 * 2**30
_MAX_UNSAVED_BYTES = 2**30
_FOLDER = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}")
_FILE = re.compile(r"(\d+)-([0-9a-f]{16})\.rows")  # that many digests, and then as many rows
_PARTIAL = re.compile(rf"{_FILE.pattern}\.[0-9a-f]{{32}}\.partial")
_FAILURES = (OSError, StorageError, UserError)  # from a full or read-only disk or bucket
# The digests and rows that could not be written, by folder. `auto` needs them several times.
_unsaved = collections.defaultdict[str, list[tuple[np.ndarray, np.ndarray]]](list)


class FeatureCache:
    """Reads and adds the features that belong to one key, which is a hexadecimal hash."""

    def __init__(self, home: str, key: str, dtype: str = "<f4") -> None:
        self._dtype = dtype
        self.home, self.folder = home, f"{home}/features/{key[:16]}-{key[16:32]}"
        self._files, self._seen = files_at(home), set[str]()

    def read_new(self, wanted: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the wanted images' digests and features, from each file not read before."""
        for digests, rows in _unsaved.get(self.folder, ()):
            if (is_wanted := np.isin(digests, wanted)).any():
                yield digests[is_wanted], rows[is_wanted]
        for name, digests in _list_files(self.folder, self._seen):
            self._seen.add(name)
            if not (is_wanted := np.isin(digests, wanted)).any():
                continue
            try:
                data = self._files.read(f"{self.folder}/{name}")
            except _FAILURES:
                continue
            if f"{checksum(data):016x}" in name:
                rows = np.frombuffer(data, self._dtype, offset=digests.nbytes)
                rows = rows.reshape(len(digests), -1)
                yield digests[is_wanted], rows[is_wanted]

    def count_missing(self, wanted: np.ndarray) -> int:
        """Counts the wanted digests that the cache lacks, without reading any features."""
        held = [digests for _, digests in _list_files(self.folder, set())]
        held += [digests for digests, _ in _unsaved.get(self.folder, ())]
        return int((~np.isin(wanted, np.concatenate([wanted[:0], *held]))).sum())

    def add(self, digests: np.ndarray, rows: np.ndarray) -> None:
        data = digests.astype("<u8").tobytes() + rows.astype(self._dtype).tobytes()
        name = f"{len(digests)}-{checksum(data):016x}.rows"
        self._seen.add(name)
        try:
            cache.put(f"{self.folder}/{name}", [data])
        except cache.CacheEntryDeleted:  # the cache is being cleared
            pass
        except _FAILURES:
            self._keep_in_memory(digests, rows)

    def make_room(self, new_bytes: int) -> None:
        """Deletes other keys' features, the oldest first, until the new ones fit in the limit."""
        with contextlib.suppress(*_FAILURES):
            folders = sizes(self.home)
            total = new_bytes + sum(folders.values())
            for folder, size in folders.items():
                if total > MOST_BYTES and folder != self.folder:
                    clear(folder)
                    total -= size

    def _keep_in_memory(self, digests: np.ndarray, rows: np.ndarray) -> None:
        if not any(folder.startswith(f"{self.home}/") for folder in _unsaved):
            log.warning(
                f"the feature cache in {self.home} is full, read-only or no folder, so the next "
                "job will compute these features again. To keep them, change "
                "train_dataset.cache_dir."
            )
        held_bytes = sum(each.nbytes for pairs in _unsaved.values() for _, each in pairs)
        if held_bytes < _MAX_UNSAVED_BYTES:
            _unsaved[self.folder].append((digests, rows))


def sizes(home: str) -> dict[str, int]:
    """Returns the size in bytes of each key's folder, the least recently written first."""
    files, folders = files_at(home), []
    for name in filter(_FOLDER.fullmatch, files.names(f"{home}/features")):
        folder = f"{home}/features/{name}"
        entries = [entry for entry in files.entries(_own_files(folder)) if entry]
        last_written = max((entry.version for entry in entries), default=0)
        folders.append((last_written, folder, sum(entry.size for entry in entries)))
    return {folder: size for _, folder, size in sorted(folders)}


def clear(folder: str) -> None:
    for path in _own_files(folder):
        cache.delete(path)
    with contextlib.suppress(OSError):
        os.rmdir(folder)


def _own_files(folder: str) -> list[str]:
    names = files_at(folder).names(folder)
    return [f"{folder}/{n}" for n in names if _FILE.fullmatch(n) or _PARTIAL.fullmatch(n)]


def _names(folder: str) -> list[str]:
    try:
        return files_at(folder).names(folder)
    except _FAILURES:
        return []


def _list_files(folder: str, seen: set[str]) -> Iterator[tuple[str, np.ndarray]]:
    """Yields the name and the images' digests of each file that is not in `seen`."""
    for name in _names(folder):
        if name not in seen and (match := _FILE.fullmatch(name)):
            try:
                start = files_at(folder).read_range(f"{folder}/{name}", 0, 8 * int(match[1]))
            except _FAILURES:
                continue
            yield name, np.frombuffer(start, "<u8", len(start) // 8)
