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
        with destination.replacing() as file:
            write = tables.WRITERS[destination.ending]
            write(file, job.schema.columns, _blocks_of_rows(job, parts, total, observe))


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
    log.info(f"{scored:,} files were new or had changed." if done else f"Read {scored:,} files.")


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


def _blocks_of_rows(
    job: Job, parts: Parts, total: int, observe: Callable[[Input, Result], None]
) -> Iterator[list[tables.Row]]:
    """Yields the table's rows. It raises at the end if no image was readable."""
    first_error, has_answer, done = None, False, 0
    with progress_bar("Writing", total, "rows", 0) as show:
        for items in in_groups(job.list_inputs(), _BLOCK_ROWS):
            rows = []
            for item, stored in zip(items, parts.results(items), strict=True):
                if stored is None:
                    continue
                result = item.identity | stored
                observe(item, result)
                rows.append(job.schema.row_of(result))
                if "error" in result:
                    first_error = first_error or f"{item.path}: {result['error']}"
                else:
                    has_answer = True
            done += len(items)
            show(min(done, total))
            yield rows
    if first_error and not has_answer:  # A mistyped path must not replace a night's results.
        raise UserError(f"no image could be read, so nothing was written. {first_error}")
    if not has_answer:
        raise NoImages
