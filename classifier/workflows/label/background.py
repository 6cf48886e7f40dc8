"""Runs slow work in another process, which never delays a request and can be stopped at once."""

import contextlib
import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from classifier.errors import RunError, UserError, spell_arguments_as_flags
from classifier.runtime.console import show_logs
from classifier.runtime.startup import prepare_environment

log = logging.getLogger(__name__)
_NICENESS = 10


class _End(NamedTuple):
    """Ends a job's results."""

    problem: str | None


class Job:
    """Runs the generator `work()` in a new process, and passes each of its results to `take`.

    `work` has to be picklable. `take` is called on a thread of this process.
    """

    def __init__(self, work: Callable[[], Iterator[Any]], take: Callable[[Any], None]) -> None:
        self.is_running = True
        self.problem: str | None = None
        self._is_stopped = False
        context = multiprocessing.get_context("spawn")
        self._connection, other_end = context.Pipe()
        self._process = context.Process(target=_run, args=(other_end,), daemon=True)
        self._process.start()
        other_end.close()
        self._thread = threading.Thread(target=self._listen, args=(work, take), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._is_stopped = True
        self._process.kill()
        self._thread.join()

    def _listen(self, work: Callable[[], Iterator[Any]], take: Callable[[Any], None]) -> None:
        try:
            self._connection.send(work)
            while not isinstance(result := self._connection.recv(), _End):
                take(result)
            self.problem = result.problem
        except (EOFError, OSError):
            self.problem = "its process was killed, perhaps for lack of memory."
        except (UserError, RunError) as error:
            self.problem = str(error)
        finally:
            self._process.kill()
            self._process.join()
            self._connection.close()
            self.is_running = False
        was_asked_to_stop = self._process.exitcode in (-signal.SIGTERM, -signal.SIGINT)
        if self._is_stopped or was_asked_to_stop:
            self.problem = None
        if self.problem:
            log.warning(f"some background work has stopped: {self.problem}")


def _run(connection: multiprocessing.connection.Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The server gets Ctrl-C too, and stops this.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    os.nice(_NICENESS)
    prepare_environment()
    spell_arguments_as_flags(True)
    show_logs()
    for name in ("inference", "runtime"):  # The page shows the progress.
        logging.getLogger(f"classifier.{name}").setLevel(logging.WARNING)
    problem = None
    with contextlib.suppress(EOFError, BrokenPipeError):
        try:
            for result in connection.recv()():
                connection.send(result)
        except (EOFError, BrokenPipeError):
            raise
        except (UserError, RunError) as error:
            problem = str(error)
        except Exception as error:
            traceback.print_exc()
            problem = f"{error!r}. The terminal has the details."
        connection.send(_End(problem))


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
