"""Writes progress and logs to stderr as plain lines. A failure to write them never ends a run."""

import contextlib
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TextIO, cast

log = logging.getLogger(__name__)
_PROGRESS_SECONDS = 30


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
def deduplicated_logs(silenced: tuple[str, ...] = ()) -> Iterator[None]:
    """Prints each distinct log message only once, for commands that make several similar runs.

    Of the modules whose names start with one of `silenced`, only the warnings are printed.
    """
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING and record.name.startswith(silenced):
            return False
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
def hidden_logs() -> Iterator[None]:
    """Drops this package's messages and warnings."""
    logger = logging.getLogger("classifier")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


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


class JobProgress:
    """Shows a whole job's progress through its time budget, and what the job is doing now."""

    def __init__(self, seconds_spent: Callable[[], float], budget_seconds: float) -> None:
        self._seconds_spent, self._budget_seconds = seconds_spent, budget_seconds
        self._activity = self._detail = ""

    def show_activity(self, activity: str) -> None:
        self._activity, self._detail = activity, ""

    def show_detail(self, detail: str) -> None:
        self._detail = detail

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """Draws the job's bar, or logs a line every half minute, in place of all other progress."""
        global _job
        show = self._draw_bar if can_draw_bar() else self._log_lines
        has_ended = threading.Event()
        thread = threading.Thread(target=show, args=(has_ended,), name="progress", daemon=True)
        _job = self
        thread.start()
        try:
            yield
        finally:
            _job = None
            has_ended.set()
            thread.join()

    def _describe_time(self) -> str:
        return f"{self._seconds_spent():,.0f} of {self._budget_seconds:,.0f} s"

    def _log_lines(self, has_ended: threading.Event) -> None:
        while not has_ended.wait(_PROGRESS_SECONDS):
            parts = filter(None, (self._activity, self._detail))
            log.info(f"[{self._describe_time()}] {'. '.join(parts)}.")

    def _draw_bar(self, has_ended: threading.Event) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn
        from rich.table import Column

        console = Console(file=cast(TextIO, ErrorIgnoringStream(sys.stderr)))
        text = TextColumn(
            "{task.description}", markup=False, table_column=Column(ratio=1, no_wrap=True)
        )
        options: dict[str, Any] = {"transient": True, "expand": True, "redirect_stdout": False}
        with Progress(BarColumn(16), text, console=console, auto_refresh=False, **options) as bar:
            console.show_cursor()  # A killed process would otherwise leave the cursor hidden.
            row = bar.add_task("", total=self._budget_seconds)
            while not has_ended.wait(0.5):
                words = printable(f"{self._describe_time()}: {self._detail or self._activity}")
                bar.update(row, completed=self._seconds_spent(), description=words, refresh=True)


_job: JobProgress | None = None


def can_draw_bar() -> bool:
    """Tells whether stderr is a terminal on which no job's bar is drawn already."""
    is_terminal = ErrorIgnoringStream(sys.stderr).isatty()
    return is_terminal and not _job and log.isEnabledFor(logging.INFO)


def progress(
    work: str, total: int, unit: str, clock: Callable[[], float] = time.monotonic, first: int = 0
) -> Callable[[int], None]:
    """Returns a function that takes the number of items done, and logs it every half minute.

    `work` is the title of the log line. `first` is the number of items that were already done.
    """
    began = shown_at = clock()

    def show(done: int) -> None:
        nonlocal shown_at
        now = clock()
        if now - shown_at > _PROGRESS_SECONDS and done > first:
            shown_at = now
            seconds_left = (now - began) * (total - done) / (done - first)
            log.info(f"{work}: {done:,} of {total:,} {unit}, {_duration(seconds_left)} left.")

    return show


def _duration(seconds: float) -> str:
    if seconds < 1000:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours:,} h {minutes} min" if hours else f"{minutes} min"


@contextlib.contextmanager
def progress_bar(work: str, total: int, unit: str, first: int) -> Iterator[Callable[[int], None]]:
    """Yields a function like that of `progress`, which draws a bar if stderr is a terminal."""
    if job := _job:
        yield lambda done: job.show_detail(f"{work}: {done:,} of {total:,} {unit}")
        job.show_detail("")
        return
    if not can_draw_bar():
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
