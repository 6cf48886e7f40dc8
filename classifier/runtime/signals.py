"""Treats SIGTERM, SIGINT, SIGHUP and SIGUSR1 as requests to save and stop.

This module never imports TensorFlow.
"""

import contextlib
import dataclasses
import os
import signal
import threading
from collections.abc import Iterator

from classifier.errors import Stopped


def _stop_signals() -> list[signal.Signals]:
    """Returns the signals to handle. Under `nohup`, SIGHUP stays ignored and the job continues."""
    signals = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signals.append(signal.SIGHUP)
    return signals


@dataclasses.dataclass
class StopRequest:
    """Remembers the signal that has asked the job to stop."""

    exit_status: int = 0  # 128 + the first signal's number, or 0 before any signal
    deferred: bool = False  # set by the training loop once there is something to save

    def can_wait(self, number: int) -> bool:
        """Records the signal, and tells whether the process may save its state before it stops.

        The process must end at once if there is nothing to save, or on a second Ctrl-C.
        """
        is_second_interrupt = bool(self.exit_status) and number == signal.SIGINT
        self.exit_status = self.exit_status or 128 + number
        return self.deferred and not is_second_interrupt


_process_request: StopRequest | None = None


def take_over_process() -> None:
    """Handles the stop signals in a dedicated thread. Call this before any other thread exists.

    Only the command line calls this. The signals are blocked everywhere, and the dedicated thread
    waits for them. So they are handled even while the main thread is inside TensorFlow, and they
    never reach the SIGTERM handler that multi-worker TensorFlow installs.
    """
    global _process_request
    request = _process_request = StopRequest()
    numbers = _stop_signals()

    def wait_for_signals() -> None:
        while True:
            number = signal.sigwait(numbers)
            if not request.can_wait(number):
                os._exit(128 + number)  # Like SIGKILL, this is safe at any moment.

    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    threading.Thread(target=wait_for_signals, name="signals", daemon=True).start()


@contextlib.contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Yields the `StopRequest` that records the stop signals which arrive during a run.

    A Python caller's own signal handlers are restored afterwards.
    """
    request = _process_request or StopRequest()
    if _process_request or threading.current_thread() is not threading.main_thread():
        yield request
        return

    def handle(number: int, _frame: object) -> None:
        if not request.can_wait(number):
            raise Stopped(128 + number)

    previous_handlers = {number: signal.signal(number, handle) for number in _stop_signals()}
    try:
        yield request
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def end_run() -> None:
    """Marks the end of one of a command's several runs, and stops if a signal has arrived.

    Between runs there is nothing to save, so a later signal ends the process at once.
    """
    if request := _process_request:
        request.deferred = False
        if request.exit_status:
            raise Stopped(request.exit_status)


def reclaim_sigterm() -> None:
    """Reinstalls Python's SIGTERM handler after TensorFlow has replaced it in native code."""
    handler = signal.getsignal(signal.SIGTERM)
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)
