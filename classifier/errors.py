"""Defines the errors that end a command with a message and an exit status, but no traceback."""

from collections.abc import Iterable

_are_arguments_flags = False


class UserError(ValueError):
    """Reports a wrong config, dataset or run directory, naming the key or file and the fix."""

    exit_status = 2


class RunError(RuntimeError):
    """Reports that the run cannot continue, for a reason that the message explains."""

    exit_status = 1


class StorageError(RunError):
    """Reports that a file could not be written, moved or deleted, or that a store has failed."""


class AccessDenied(StorageError):
    """Reports that a store refuses this user. Like any `StorageError`, it never means "missing"."""

    exit_status = 2


class Stopped(SystemExit):
    """Signals that the run was asked to stop, and has saved its state.

    If nothing catches this exception, the process exits with the status in `code`.
    """


def listing(items: Iterable[object], max_items: int = 8) -> str:
    """Joins up to `max_items` items with commas, and adds "and N more" for the rest."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - max_items:,} more" if len(texts) > max_items else ""
    return ", ".join(texts[:max_items]) + rest


def spell_arguments_as_flags(as_flags: bool) -> None:
    """Tells `argument` whether the caller is the command line or a Python program."""
    global _are_arguments_flags
    _are_arguments_flags = as_flags


def argument(name: str, value: object = None) -> str:
    """Formats an argument as the caller writes it: `--format onnx`, or `format="onnx"` in Python.

    A value of True stands for a switch: `--restart`, or `restart=True` in Python.
    """
    if _are_arguments_flags:
        return f"--{name}" if value is None or value is True else f"--{name} {value}"
    if value is None:
        return name
    return f'{name}="{value}"' if isinstance(value, str) else f"{name}={value}"
