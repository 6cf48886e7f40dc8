"""Explains the TensorFlow errors that have a known cause and fix."""

import contextlib
import re
from collections.abc import Iterator

import tensorflow as tf

from classifier.errors import RunError, UserError
from classifier.runtime.stores import gfile, in_graph

CHANGED = "an image has changed"  # the message of the input pipeline's assertion


def changed_image(error: tf.errors.OpError) -> str | None:
    """Returns the image's path if the error is the input pipeline refusing a changed file."""
    match = re.search(rf"\[{CHANGED}\] \[(.*)\]", error.message)
    return match[1] if match else None


@contextlib.contextmanager
def explained_errors(workers: int = 1) -> Iterator[None]:
    """Re-raises TensorFlow errors with a known cause as a `UserError` or `RunError`.

    `workers` is the number of worker processes in the job.
    """
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        raise UserError(
            "train_dataset.batch_size: the device ran out of memory. Set train.accumulation_steps "
            "to 2 or more, which splits each batch into microbatches, or choose a smaller model."
        ) from error
    except tf.errors.OpError as error:
        if name := changed_image(error):
            raise UserError(
                f"{name}: has changed while it was in use. Run the same command again."
            ) from None
        if path := re.search(r"when reading (?:metadata of )?(gs://\S+)", error.message):
            raise gfile.explained(error, "read", path[1]) from error
        if failure := in_graph.failure_in(error):
            raise failure from None
        connection_errors = ("Unavailable", "Aborted", "Cancelled", "DeadlineExceeded")
        is_connection_error = type(error).__name__.startswith(connection_errors)
        is_collective_error = "ollective" in error.message  # matches either case of the C
        if workers > 1 and (is_connection_error or is_collective_error):
            raise RunError(
                "another worker has died or cannot be reached. Run the same commands again to "
                "resume from the last checkpoint."
            ) from error
        raise
