"""Keeps a job's outcomes as they are computed, in files of a few seconds' work each.

A part is written once, whole, so a job may be killed at any moment. Memory holds only an index.
"""

import functools
import io
import json
import os
import re
import time
import zipfile
from collections.abc import Sequence

import numpy as np

from classifier.data.examples import digest
from classifier.errors import RunError
from classifier.runtime.files import files_at
from classifier.runtime.threads import ahead
from classifier.serving.batches import Outcome, Result
from classifier.serving.inputs import Input

_SAVE_SECONDS = 3
_MAX_ROWS = 4096
_PART_NAME = r"\d{8}\.part"
_READING_THREADS = 8
_INDEX = np.dtype(
    [
        ("key", "<u8"),  # a hash of the input's path and id
        ("stamp", "<u8"),
        ("checksum", "<u8"),
        ("part", "<u4"),
        ("row", "<u2"),
        ("is_error", "?"),
    ]
)
_DAMAGE = (ValueError, KeyError, EOFError, zipfile.BadZipFile)


class Parts:
    """Reads and adds the parts in one folder. The newest outcome of an input counts."""

    def __init__(self, folder: str) -> None:
        self._folder, self._files = folder, files_at(folder)
        self._unsaved: list[tuple[int, Outcome]] = []  # by key
        self._saved_at = time.monotonic()
        self._last_read: tuple[int, list[bytes], np.ndarray] | None = None
        self._files.clear_partial(folder, of=_PART_NAME)
        self.read_index()

    def read_index(self) -> None:
        """Makes `find` see all the parts that are in the folder now."""
        numbers = self._numbers()
        self._next_number = max(numbers, default=0) + 1
        readers = (functools.partial(self._index_of, number) for number in reversed(numbers))
        newest_first = np.concatenate([np.zeros(0, _INDEX), *ahead(readers, _READING_THREADS)])
        self._keys, rows = np.unique(newest_first["key"], return_index=True)
        self._index = newest_first[rows]

    def __len__(self) -> int:
        return len(self._index)

    def find(self, items: Sequence[Input]) -> list[np.void | None]:
        """Returns each input's row of the index, or None if the input has no outcome."""
        keys = np.array(list(map(_key_of, items)), np.uint64)
        places = np.searchsorted(self._keys, keys).tolist()
        return [
            self._index[place] if place < len(self) and self._keys[place] == key else None
            for place, key in zip(places, keys, strict=True)
        ]

    def results(self, items: Sequence[Input]) -> list[Result | None]:
        """Returns each input's result, or None if it has none. Each part is read only once."""
        places = sorted(
            (int(entry["part"]), int(entry["row"]), position)
            for position, entry in enumerate(self.find(items))
            if entry is not None
        )
        results: list[Result | None] = [None] * len(items)
        for number, row, position in places:
            lines, embeddings = self._contents_of(number)
            result = results[position] = json.loads(lines[row])
            if result and "embedding" in result:
                result["embedding"] = embeddings[result["embedding"]].copy()
        return results

    def add(self, item: Input, outcome: Outcome) -> None:
        self._unsaved.append((_key_of(item), outcome))
        if len(self._unsaved) >= _MAX_ROWS or time.monotonic() - self._saved_at > _SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        """Writes the outcomes that were added since the last part."""
        unsaved, self._unsaved = self._unsaved, []
        self._saved_at = time.monotonic()
        if not unsaved:
            return
        number = self._next_number
        self._next_number += 1
        index = np.zeros(len(unsaved), _INDEX)
        lines, embeddings = [], list[np.ndarray]()
        for row, (key, (result, stamp, checksum)) in enumerate(unsaved):
            index[row] = (key, stamp, checksum, number, row, "error" in (result or {}))
            if result and "embedding" in result:
                embeddings.append(result["embedding"])
                result = result | {"embedding": len(embeddings) - 1}
            lines.append(json.dumps(result))
        text = np.frombuffer("\n".join(lines).encode(), np.uint8)
        file = io.BytesIO()
        np.savez(file, index=index, results=text, embeddings=np.array(embeddings, np.float32))
        self._files.write(self._path(number), file.getvalue())

    def delete_all(self) -> None:
        for number in self._numbers():
            self._files.delete(self._path(number))
        self.read_index()

    def _numbers(self) -> list[int]:
        names = self._files.names(self._folder)
        return [int(name[:8]) for name in names if re.fullmatch(_PART_NAME, name)]

    def _path(self, number: int) -> str:
        return f"{self._folder}/{number:08d}.part"

    def _index_of(self, number: int) -> np.ndarray:
        """Returns a part's index. A damaged part has none, so its images are scored again."""
        try:
            with self._files.open(self._path(number)) as file, np.load(file) as arrays:
                return np.asarray(arrays["index"], _INDEX)
        except _DAMAGE:
            return np.zeros(0, _INDEX)

    def _contents_of(self, number: int) -> tuple[list[bytes], np.ndarray]:
        if not self._last_read or self._last_read[0] != number:
            path = self._path(number)
            try:
                with np.load(io.BytesIO(self._files.read(path))) as arrays:
                    lines = arrays["results"].tobytes().split(b"\n")
                    self._last_read = number, lines, arrays["embeddings"]
            except _DAMAGE:
                self._files.delete(path)
                raise RunError(
                    f"{path}: was damaged, and has been deleted. Run the same command to score "
                    "its images again."
                ) from None
        return self._last_read[1:]


def _key_of(item: Input) -> int:
    return digest(json.dumps([os.path.normpath(str(item.path)), item.id]).encode())
