"""The ways in which a command ends early. Each has its exit status and needs no traceback."""

from collections.abc import Iterable

_are_arguments_flags = False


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


def spell_arguments_as_flags(as_flags: bool) -> None:
    """Tells `argument` whether the caller is the command line or a Python program."""
    global _are_arguments_flags
    _are_arguments_flags = as_flags


def argument(name: str, value: object = None) -> str:
    """Spells an argument as the caller would: `--format onnx`, or in Python `format="onnx"`.

    A value of True is a switch: `--restart`, or `restart=True`.
    """
    if _are_arguments_flags:
        return f"--{name}" if value is None or value is True else f"--{name} {value}"
    if value is None:
        return name
    return f'{name}="{value}"' if isinstance(value, str) else f"{name}={value}"
