"""Runs `predict --destination` and `embed --destination`.

A job lists its inputs three times, and so never holds them: to count them, to score those that
have no outcome in its parts, and to write the outcomes in order.
"""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from classifier.data.examples import checksum
from classifier.data.images.rasters import PixelOptions
from classifier.errors import StorageError, UserError
from classifier.inference.model import BATCH_SIZE
from classifier.runtime.console import progress_bar
from classifier.runtime.threads import in_groups
from classifier.serving import batches, inputs
from classifier.serving.batches import BatchFunction, Result
from classifier.serving.bulk import tables
from classifier.serving.bulk.destination import Destination
from classifier.serving.bulk.parts import Parts
from classifier.serving.inputs import Input

log = logging.getLogger(__name__)
_BLOCK_ROWS = 64 * BATCH_SIZE  # also the size of a Parquet file's row groups


class Job(NamedTuple):
    """Says what to compute, and for which inputs."""

    list_inputs: Callable[[], Iterable[Input]]
    process: BatchFunction
    options: PixelOptions
    schema: tables.Schema
    settings: Mapping[str, object]  # what a resume must keep, by its name in a message


class NoImages(UserError):
    """Reports that the inputs hold no image at all."""


def run(
    job: Job, destination: Destination, restart: bool, observe: Callable[[Input, Result], None]
) -> None:
    """Scores what is missing, and writes the destination. `observe` gets every row, in order."""
    with destination.held():
        parts = Parts(destination.folder)
        if restart:
            parts.delete_all()
        elif len(parts):
            destination.check_settings(job.settings)
        total, done = _count(job, parts)
        if not total:
            raise NoImages
        destination.record_settings(job.settings)
        _score_missing(job, parts, total, done)
        parts.read_index()
        rows = _Rows(job, parts, total, observe)
        with destination.replacing() as file:
            tables.WRITERS[destination.ending](file, job.schema.columns, rows.in_blocks())
            rows.require_an_answer()
        destination.record_rows(rows.count)


def _count(job: Job, parts: Parts) -> tuple[int, int]:
    """Returns the number of inputs, and how many of them an earlier job has scored."""
    total = done = 0
    for items in in_groups(job.list_inputs(), _BLOCK_ROWS):
        total += len(items)
        done += sum(entry is not None and not entry["is_error"] for entry in parts.find(items))
    if done:
        log.info(f"{done:,} of the {total:,} files were scored earlier, and are kept if unchanged.")
    return total, done


def _score_missing(job: Job, parts: Parts, total: int, done: int) -> None:
    missing = (
        batch
        for items in in_groups(job.list_inputs(), _BLOCK_ROWS)
        for batch in _missing_batches(items, parts)
    )
    scored = 0
    with progress_bar("Scoring", total, "images", done) as show:
        try:
            for item, outcome in batches.outcomes(missing, job.process, job.options):
                parts.add(item, outcome)
                scored += 1
                show(min(done + scored, total))
        finally:
            parts.save()
    if done:
        log.info(f"New or changed files: {scored:,}.")


def _missing_batches(items: list[Input], parts: Parts) -> Iterator[list[Input]]:
    """Yields the inputs to score, in the batches of an unbroken job.

    On a GPU, the last bits of an answer may depend on the other images of its batch.
    """
    entries = parts.find(items)
    stamps = inputs.stamps_of([x for x, e in zip(items, entries, strict=True) if e is not None])
    is_missing = [
        entry is None or not _is_current(item, next(stamps), entry)
        for item, entry in zip(items, entries, strict=True)
    ]
    for start in range(0, len(items), BATCH_SIZE):
        rows = slice(start, start + BATCH_SIZE)
        if batch := list(itertools.compress(items[rows], is_missing[rows])):
            yield batch


def _is_current(item: Input, stamp: int, entry: np.void) -> bool:
    """Tells whether an outcome still holds. An error is always tried again."""
    if entry["is_error"]:
        return False
    if stamp and stamp == entry["stamp"]:
        return True
    try:  # The file may only have been copied, as to a new machine.
        return bool(checksum(item.read()[0]) == entry["checksum"])
    except (OSError, ValueError, StorageError):
        return False


class _Rows:
    """Turns the stored results into the table's rows, in the order of the inputs."""

    def __init__(
        self, job: Job, parts: Parts, total: int, observe: Callable[[Input, Result], None]
    ) -> None:
        self._job, self._parts, self._total, self._observe = job, parts, total, observe
        self.count = self._errors = 0
        self._first_error = ""

    def in_blocks(self) -> Iterator[list[tables.Row]]:
        with progress_bar("Writing", self._total, "rows", 0) as show:
            for items in in_groups(self._job.list_inputs(), _BLOCK_ROWS):
                pairs = zip(items, self._parts.results(items), strict=True)
                yield [self._row(item, result) for item, result in pairs if result is not None]
                show(min(self.count, self._total))

    def require_an_answer(self) -> None:
        """Raises unless an image was readable. A mistyped path must not replace a night's work."""
        if not self.count:
            raise NoImages
        if self._errors == self.count:
            raise UserError(f"no image could be read, so nothing was written. {self._first_error}")

    def _row(self, item: Input, stored: Result) -> tables.Row:
        result = item.identity | stored
        self.count += 1
        if "error" in result:
            self._errors += 1
            self._first_error = self._first_error or f"{item.path}: {result['error']}"
        self._observe(item, result)
        return self._job.schema.row_of(result)
