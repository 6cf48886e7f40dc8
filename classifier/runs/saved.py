"""Opening a saved run, to evaluate or export it."""

import os

from classifier.errors import UserError, listing
from classifier.runs.checkpoints import Checkpoint
from classifier.runs.directory import RunDirectory
from classifier.runs.record import Record
from classifier.runtime.imports import search_also


def open_saved(
    run: RunDirectory, which: str | os.PathLike[str] | None = None
) -> tuple[Record, Checkpoint]:
    """`which` is `best`, `latest` or a path; by default, the run's `export.checkpoint`."""
    record = run.record()
    checkpoint = run.checkpoint(which or record.config.export.checkpoint)
    if (classes := checkpoint.metadata["class_names"]) not in (None, record.class_names):
        raise UserError(
            f"{checkpoint.path}: has the classes {listing(classes)}, but {run.shown} has "
            f"{listing(record.class_names)}. Use one of this run's checkpoints."
        )
    if record.import_root:
        search_also(record.import_root)
    return record, checkpoint
