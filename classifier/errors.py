"""The ways in which a command ends early. Each has its exit status and needs no traceback."""

from collections.abc import Iterable


class UserError(ValueError):
    """The config, data or run directory is wrong. The message names the key or file and the fix."""

    exit_status = 2


class RunError(RuntimeError):
    """The run cannot go on, for a reason that the message explains."""

    exit_status = 1


class StorageError(RunError):
    """A file could not be written, moved or deleted."""


class Stopped(SystemExit):
    """The run was asked to stop and has saved its state. Uncaught, it exits with `code`."""


def listing(items: Iterable[object], most: int = 8) -> str:
    """The first few items, for a message that has to stay short."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest
