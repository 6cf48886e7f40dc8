"""Writes `metrics.jsonl` and TensorBoard's files. A resume rewinds both to its checkpoint."""

import io
import json
import re
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.plugins.histogram.summary_v2 import histogram_pb
from tensorboard.summary.writer.record_writer import RecordWriter

from classifier.runs.sink import Sink
from classifier.runtime.files import Files

_UPLOAD_SECONDS = 30
_NOT_PLOTTED = (
    "split",
    "step",
    "epoch",
    "examples",
    "partial",
    "checkpoint_step",
)


class _AppendOnlyFile:
    """Appends to a file. On a store that cannot append, it rewrites the file periodically."""

    def __init__(self, files: Files, path: str, content: bytes = b"") -> None:
        self.files = files
        self.path = path
        self.content = bytearray(content)
        self.written_at = time.monotonic()

    def add(self, data: bytes) -> None:
        self.content += data
        if self.files.can_append:
            self.files.append(self.path, data)
        elif time.monotonic() - self.written_at > _UPLOAD_SECONDS:
            self.write()

    def write(self) -> None:
        self.files.write(self.path, bytes(self.content))
        self.written_at = time.monotonic()


class MetricsLog(Sink):
    """Writes `metrics.jsonl`, starting from the lines that the checkpoint carries."""

    def __init__(self, files: Files, path: str, lines: list[dict[str, Any]]) -> None:
        self._file = _AppendOnlyFile(files, path, b"".join(map(_encode, lines)))
        self._file.write()

    def add(self, line: Mapping[str, Any]) -> None:
        self._file.add(_encode(line))

    def flush(self) -> None:
        if not self._file.files.can_append:
            self._file.write()


def _encode(line: Mapping[str, Any]) -> bytes:
    return json.dumps(line, allow_nan=False).encode() + b"\n"


class TensorBoardLog(Sink):
    """Writes TensorBoard events, starting a new file after each checkpoint.

    `closed_files` is the number of files that were complete at the checkpoint being resumed. All
    later files are deleted.
    """

    def __init__(
        self, files: Files, folder: str, closed_files: int, plots_rate: bool = True
    ) -> None:
        self._not_plotted = _NOT_PLOTTED if plots_rate else (*_NOT_PLOTTED, "learning_rate")
        self.files = files
        self.folder = folder
        self.closed_files = closed_files
        self._file: _AppendOnlyFile | None = None
        for name in files.names(folder):
            match = re.fullmatch(r"events\.out\.tfevents\.(\d{8})\.\d+", name)
            if match and int(match[1]) >= closed_files:
                files.delete(f"{folder}/{name}")
        files.clear_partial(folder, of=r"events\.out\.tfevents\..*")

    def add(self, line: Mapping[str, Any]) -> None:
        values = [
            summary_pb2.Summary.Value(tag=f"{line['split']}/{name}", simple_value=value)
            for name, value in line.items()
            if name not in self._not_plotted
            and not name.startswith("baseline_")
            and np.isscalar(value)
        ]
        self._add(line["step"], values)

    def add_histograms(self, step: int, weights: Mapping[str, np.ndarray]) -> None:
        summaries = (histogram_pb(f"weights/{name}", value) for name, value in weights.items())
        self._add(step, [summary.value[0] for summary in summaries])

    def flush(self) -> None:
        """Completes the current event file, so that the next event starts a new file."""
        if self._file:
            self._file.write()
            self._file = None
            self.closed_files += 1

    def _add(self, step: int, values: list[Any]) -> None:
        now = time.time()
        events = [
            event_pb2.Event(wall_time=now, step=step, summary=summary_pb2.Summary(value=values))
        ]
        if self._file is None:
            name = f"events.out.tfevents.{self.closed_files:08d}.{int(now)}"
            self._file = _AppendOnlyFile(self.files, f"{self.folder}/{name}")
            events.insert(0, event_pb2.Event(wall_time=now, file_version="brain.Event:2"))
        records = io.BytesIO()
        for event in events:
            RecordWriter(records).write(event.SerializeToString())
        self._file.add(records.getvalue())
