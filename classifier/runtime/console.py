"""Writes progress and logs to stderr as plain lines. A failure to write them never ends a run."""

import contextlib
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TextIO, cast

log = logging.getLogger(__name__)
_PROGRESS_SECONDS = 5


def printable(text: str) -> str:
    """Escapes control characters, so that a file or class name cannot control the terminal."""
    unsafe = r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]"
    return re.sub(unsafe, lambda match: ascii(match[0])[1:-1], text)


class ErrorIgnoringStream:
    """Wraps a stream and ignores write errors, such as those of a closed pipe or a full disk."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            self._stream.write(text)  # type: ignore[union-attr]
        return len(text)

    def flush(self) -> None:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            self._stream.flush()  # type: ignore[union-attr]

    def isatty(self) -> bool:
        return bool(self._stream and not self._stream.closed and self._stream.isatty())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def take_over_streams() -> None:
    """Makes the command line safe against closed standard streams and a failing stderr.

    A closed stream is reopened on the null device. Otherwise, the next file to be opened would get
    that stream's file descriptor.
    """
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            # stdout is opened read-only, so that writing results to it is still an error.
            os.dup2(
                os.open(os.devnull, os.O_WRONLY if descriptor == 2 else os.O_RDONLY), descriptor
            )
            os.set_inheritable(descriptor, True)
            setattr(sys, name, open(descriptor, "w" if descriptor else "r", closefd=False))  # noqa: SIM115
    sys.stderr = ErrorIgnoringStream(sys.stderr)


def discard_stdout() -> None:
    """Points stdout at the null device after a failed write, so that the final flush succeeds."""
    with contextlib.suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _StderrHandler(logging.Handler):
    """Prints log records as plain lines."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        # `sys.stderr` is looked up each time, because a progress bar replaces it while it is shown.
        print(
            prefix + printable(record.getMessage()),
            file=ErrorIgnoringStream(sys.stderr),
            flush=True,
        )


def show_logs() -> None:
    """Prints the `classifier` logger's messages to stderr, unless it already has a handler."""
    logger = logging.getLogger("classifier")
    if not logger.handlers:
        logger.addHandler(_StderrHandler())
        logger.setLevel(logger.level or logging.INFO)
        logger.propagate = False


@contextlib.contextmanager
def deduplicated_logs() -> Iterator[None]:
    """Prints each distinct log message only once, for commands that make several similar runs."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        was_seen = record.getMessage() in seen
        seen.add(record.getMessage())
        return not was_seen

    handlers = logging.getLogger("classifier").handlers
    stderr_handlers = [handler for handler in handlers if isinstance(handler, _StderrHandler)]
    with contextlib.ExitStack() as stack:
        for handler in stderr_handlers:
            handler.addFilter(is_new)
            stack.callback(handler.removeFilter, is_new)
        yield


@contextlib.contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    """Yields a list that collects this package's warnings, which are still shown as usual."""
    warnings = list[str]()

    class Recorder(logging.Handler):
        """Appends each record's message to `warnings`."""

        def emit(self, record: logging.LogRecord) -> None:
            warnings.append(record.getMessage())

    show_logs()
    recorder = Recorder(logging.WARNING)
    logging.getLogger("classifier").addHandler(recorder)
    try:
        yield warnings
    finally:
        logging.getLogger("classifier").removeHandler(recorder)


def progress(
    work: str, total: int, unit: str, clock: Callable[[], float] = time.monotonic, first: int = 0
) -> Callable[[int], None]:
    """Returns a function that takes the number of items done, and logs it every few seconds.

    `work` is the title of the log line. `first` is the number of items that were already done.
    """
    began = shown_at = clock()

    def show(done: int) -> None:
        nonlocal shown_at
        now = clock()
        if now - shown_at > _PROGRESS_SECONDS and done > first:
            shown_at = now
            seconds_left = (now - began) * (total - done) / (done - first)
            log.info(f"{work}: {done:,} of {total:,} {unit}, {seconds_left:,.0f} s left.")

    return show


@contextlib.contextmanager
def progress_bar(work: str, total: int, unit: str, first: int) -> Iterator[Callable[[int], None]]:
    """Yields a function like that of `progress`, which draws a bar if stderr is a terminal."""
    if not (ErrorIgnoringStream(sys.stderr).isatty() and log.isEnabledFor(logging.INFO)):
        yield progress(work, total, unit, first=first)
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(file=cast(TextIO, ErrorIgnoringStream(sys.stderr)))
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        console.show_cursor()  # A killed process would otherwise leave the cursor hidden.
        row = bar.add_task(work, total=total, completed=first)
        yield lambda done: bar.update(row, completed=done)
