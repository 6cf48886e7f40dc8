"""Warm contenders, each in a process of its own, that take short turns.

A contender calls `take_turns`. This module needs only the standard library, so peers share it.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence

_MARK = "Turn:"


def take_turns(work: Callable[[], float], warm_ups: int = 2) -> None:
    """`work` waits for its result, and returns how much it has done, such as a count of images."""
    for _ in range(warm_ups):
        work()
    print(_MARK, 0, flush=True)
    for seconds in map(float, sys.stdin):
        began, done = time.perf_counter(), 0.0
        while time.perf_counter() - began < seconds:
            done += work()
        print(_MARK, done / (time.perf_counter() - began), flush=True)


@contextlib.contextmanager
def warmed(command: Sequence[object], seconds: float) -> Iterator[Callable[[], float]]:
    """Gives a turn's rate. Between its turns the process is frozen, so it can't work ahead."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "start_new_session": True}
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(list(map(str, command)), stderr=errors, text=True, **pipes) as process,
    ):

        def answer() -> float:
            for line in process.stdout:
                if line.startswith(_MARK):
                    os.killpg(process.pid, signal.SIGSTOP)
                    return float(line.split()[1])
            errors.seek(0)
            raise RuntimeError(f"{command} failed:\n{errors.read()[-3000:]}")

        def turn() -> float:
            os.killpg(process.pid, signal.SIGCONT)
            print(seconds, file=process.stdin, flush=True)
            return answer()

        try:
            answer()
            yield turn
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
