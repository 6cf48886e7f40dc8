"""Declares `Sink`, the interface of everything that receives a run's metrics."""

from collections.abc import Mapping, Sequence
from typing import Any

Line = Mapping[str, Any]  # as in `metrics.jsonl`


class Sink:
    """Receives a run's events, on the chief. A subclass overrides those that it needs.

    A killed job repeats the steps after its last checkpoint. A sink that can rewind takes each line
    as it comes. One that cannot rewind waits for `commit`.
    """

    def add(self, line: Line) -> None:
        """Takes a line as soon as it is logged."""

    def flush(self) -> None:
        """Stores all that was added. A checkpoint or the summary is written next."""

    def commit(self, lines: Sequence[Line]) -> None:
        """Takes all the lines so far, now that no later job will log them differently."""

    def close(self, status: str) -> None:
        """Ends the job, whose summary is written. `status` is that of `summary.json`."""
