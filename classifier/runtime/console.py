"""Progress and logs go to stderr, as plain lines. Losing them is no reason to lose a run."""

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
    """File and class names stay text: none can move the cursor or recolour a terminal."""
    unsafe = r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]"
    return re.sub(unsafe, lambda match: ascii(match[0])[1:-1], text)


class Forgiving:
    """Wraps a stream, and drops what cannot be written: to a closed pipe, or a full disk."""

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
    """For the command line. The next file to be opened would take a closed stream's number."""
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            # Results that cannot be delivered are still an error.
            os.dup2(os.open(os.devnull, os.O_WRONLY if number == 2 else os.O_RDONLY), number)
            os.set_inheritable(number, True)
            setattr(sys, name, open(number, "w" if number else "r", closefd=False))  # noqa: SIM115
    sys.stderr = Forgiving(sys.stderr)


def discard_stdout() -> None:
    """After a failure to write it, which Python would meet again at the exit."""
    with contextlib.suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _Stderr(logging.Handler):
    """Prints log records as plain lines."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        # Looked up each time: a progress bar replaces it, to print above itself.
        print(prefix + printable(record.getMessage()), file=Forgiving(sys.stderr), flush=True)


def show_logs() -> None:
    """Unless the caller has given the `classifier` logger a handler of its own."""
    logger = logging.getLogger("classifier")
    if not logger.handlers:
        logger.addHandler(_Stderr())
        logger.setLevel(logger.level or logging.INFO)
        logger.propagate = False


@contextlib.contextmanager
def once_each() -> Iterator[None]:
    """For several runs on the same data: what they say alike is shown once."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        was_seen = record.getMessage() in seen
        seen.add(record.getMessage())
        return not was_seen

    ours = [each for each in logging.getLogger("classifier").handlers if isinstance(each, _Stderr)]
    with contextlib.ExitStack() as stack:
        for handler in ours:
            handler.addFilter(is_new)
            stack.callback(handler.removeFilter, is_new)
        yield


@contextlib.contextmanager
def recorded_warnings() -> Iterator[list[str]]:
    """Yields a list that receives each of our warnings, which is shown as usual too."""
    warnings = list[str]()

    class Recorder(logging.Handler):
        """Appends to `warnings`."""

        def emit(self, record: logging.LogRecord) -> None:
            warnings.append(record.getMessage())

    show_logs()
    logging.getLogger("classifier").addHandler(recorder := Recorder(logging.WARNING))
    try:
        yield warnings
    finally:
        logging.getLogger("classifier").removeHandler(recorder)


def progress(
    work: str, total: int, unit: str, clock: Callable[[], float] = time.monotonic, first: int = 0
) -> Callable[[int], None]:
    """Returns a function that logs, now and then, how many are done."""
    began = shown_at = clock()

    def show(done: int) -> None:
        nonlocal shown_at
        if (now := clock()) - shown_at > _PROGRESS_SECONDS and done > first:
            shown_at, left = now, (now - began) * (total - done) / (done - first)
            log.info(f"{work}: {done:,} of {total:,} {unit}, {left:,.0f} s left.")

    return show


@contextlib.contextmanager
def progress_bar(work: str, total: int, unit: str, first: int) -> Iterator[Callable[[int], None]]:
    """As `progress`, but a bar on a terminal. `first` were done before."""
    if not (Forgiving(sys.stderr).isatty() and log.isEnabledFor(logging.INFO)):
        yield progress(work, total, unit, first=first)
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(file=cast(TextIO, Forgiving(sys.stderr)))
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        console.show_cursor()  # a kill would leave it hidden
        row = bar.add_task(work, total=total, completed=first)
        yield lambda done: bar.update(row, completed=done)
