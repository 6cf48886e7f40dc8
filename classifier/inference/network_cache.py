"""Keeps converted networks on disk, so that using one again needs no TensorFlow.

Like the feature cache, it only saves time: a file that is missing, damaged or cannot be written
means another conversion.
"""

import contextlib
import io
import json
import re
import zipfile

import numpy as np

from classifier.data import cache
from classifier.errors import StorageError, UserError
from classifier.models.records import NetworkFacts, OnnxGraph
from classifier.runtime.files import files_at

MOST_BYTES = 4 * 2**30
_FILE = re.compile(r"[0-9a-f]{32}(\.json|-\w+\.npz)(\.[0-9a-f]{32}\.partial)?")
_STORAGE_FAILURES = (OSError, StorageError, UserError)
_READ_FAILURES = (*_STORAGE_FAILURES, ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile)


class NetworkCache:
    """Reads and writes the facts and the graphs of the network that `key` identifies."""

    def __init__(self, home: str, key: str) -> None:
        self._home, self._stem = home, f"{home}/networks/{key[:32]}"
        self._files = files_at(home)

    def read_facts(self) -> NetworkFacts | None:
        try:
            return NetworkFacts.stored(json.loads(self._files.read(f"{self._stem}.json")))
        except _READ_FAILURES:
            return None

    def write_facts(self, facts: NetworkFacts) -> None:
        self._write(f"{self._stem}.json", json.dumps(facts).encode())

    def read_graph(self, precision: str) -> OnnxGraph | None:
        try:
            with np.load(io.BytesIO(self._files.read(f"{self._stem}-{precision}.npz"))) as arrays:
                names = json.loads(str(arrays["names"]))
                weights = {name: arrays[f"arr_{index}"] for index, name in enumerate(names)}
                return OnnxGraph(arrays["model"].tobytes(), weights)
        except _READ_FAILURES:
            return None

    def write_graph(self, precision: str, graph: OnnxGraph) -> None:
        file, model = io.BytesIO(), np.frombuffer(graph.model, np.uint8)
        np.savez(file, *graph.weights.values(), names=json.dumps(list(graph.weights)), model=model)
        self._write(f"{self._stem}-{precision}.npz", file.getvalue())

    def _write(self, path: str, data: bytes) -> None:
        """Deletes the oldest files first, until the new one fits within MOST_BYTES."""
        with contextlib.suppress(*_STORAGE_FAILURES):
            held = sizes(self._home)
            total = len(data) + sum(held.values())
            for old_path, size in held.items():
                if total > MOST_BYTES:
                    cache.delete(old_path)
                    total -= size
            cache.put(path, [data])


def sizes(home: str) -> dict[str, int]:
    """Returns the size in bytes of each cached file, the oldest first."""
    files, folder = files_at(home), f"{home}/networks"
    paths = [f"{folder}/{name}" for name in files.names(folder) if _FILE.fullmatch(name)]
    pairs = zip(paths, files.entries(paths), strict=True)
    by_age = sorted((entry.version, path, entry.size) for path, entry in pairs if entry)
    return {path: size for _, path, size in by_age}
