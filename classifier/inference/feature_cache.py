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
from classifier.data.examples import digest
from classifier.errors import StorageError, UserError
from classifier.runtime.files import files_at

log = logging.getLogger(__name__)
MOST_BYTES = 20 * 2**30
_MOST_UNSAVED_BYTES = 2**30
_FOLDER = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}")
_FILE = re.compile(r"(\d+)-([0-9a-f]{16})\.rows")  # that many digests, and then as many rows
_PARTIAL = re.compile(rf"{_FILE.pattern}\.[0-9a-f]{{32}}\.partial")
_FAILURES = (OSError, StorageError, UserError)  # of a disk or bucket that is full or read-only
# The digests and rows that could not be written, by folder. `auto` needs them several times.
_unsaved = collections.defaultdict[str, list[tuple[np.ndarray, np.ndarray]]](list)


class FeatureCache:
    """Reads and adds the features that belong to one key, which is a hexadecimal hash."""

    def __init__(self, home: str, key: str) -> None:
        self.home, self.folder = home, f"{home}/features/{key[:16]}-{key[16:32]}"
        self._files, self._seen = files_at(home), set[str]()

    def read_new(self, wanted: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields the wanted digests and their rows, from each whole file not seen before."""
        for digests, rows in _unsaved.get(self.folder, ()):
            if (is_wanted := np.isin(digests, wanted)).any():
                yield digests[is_wanted], rows[is_wanted]
        for name, digests in _contents(self.folder, self._seen):
            self._seen.add(name)
            if not (is_wanted := np.isin(digests, wanted)).any():
                continue
            try:
                data = self._files.read(f"{self.folder}/{name}")
            except _FAILURES:
                continue
            if f"{digest(data):016x}" in name:
                rows = np.frombuffer(data, "<f4", offset=digests.nbytes).reshape(len(digests), -1)
                yield digests[is_wanted], rows[is_wanted]

    def count_missing(self, wanted: np.ndarray) -> int:
        """Counts the wanted digests that the cache lacks, without reading any features."""
        held = [digests for _, digests in _contents(self.folder, set())]
        held += [digests for digests, _ in _unsaved.get(self.folder, ())]
        return int((~np.isin(wanted, np.concatenate([wanted[:0], *held]))).sum())

    def add(self, digests: np.ndarray, rows: np.ndarray) -> None:
        data = digests.astype("<u8").tobytes() + rows.astype("<f4").tobytes()
        self._seen.add(name := f"{len(digests)}-{digest(data):016x}.rows")
        try:
            cache.put(f"{self.folder}/{name}", [data])
        except cache.Vanished:  # the cache is being cleared
            pass
        except _FAILURES:
            self._keep_in_memory(digests, rows)

    def make_room(self, coming: int) -> None:
        """Deletes other folders, the longest unchanged first, until all fit in MOST_BYTES."""
        with contextlib.suppress(*_FAILURES):
            folders = sizes(self.home)
            total = coming + sum(folders.values())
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
        if held_bytes < _MOST_UNSAVED_BYTES:
            _unsaved[self.folder].append((digests, rows))


def sizes(home: str) -> dict[str, int]:
    """Each folder's bytes, the longest unchanged first."""
    files, found = files_at(home), []
    for name in filter(_FOLDER.fullmatch, files.names(f"{home}/features")):
        entries = list(filter(None, files.entries(_own_files(folder := f"{home}/features/{name}"))))
        changed = max((entry.version for entry in entries), default=0)
        found.append((changed, folder, sum(entry.size for entry in entries)))
    return {folder: size for _, folder, size in sorted(found)}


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


def _contents(folder: str, seen: set[str]) -> Iterator[tuple[str, np.ndarray]]:
    for name in _names(folder):
        if name not in seen and (match := _FILE.fullmatch(name)):
            try:
                start = files_at(folder).read_range(f"{folder}/{name}", 0, 8 * int(match[1]))
            except _FAILURES:
                continue
            yield name, np.frombuffer(start, "<u8", len(start) // 8)
