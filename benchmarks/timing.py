"""Running a command against the clock, and setting contenders side by side."""

import dataclasses
import os
import re
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

Figures = dict[str, float]
Contenders = dict[str, Callable[[int], Figures]]  # each is given the repeat's number
_QUIET = {"NO_GCE_CHECK": "true", "PYTHONUNBUFFERED": "1"}  # Garden may ask a metadata server


@dataclasses.dataclass
class Timed:
    lines: list[tuple[float, str]]  # each with the seconds since the start
    seconds: float
    peak_gb: float  # of the largest process, so without PyTorch's loader workers

    def times(self, pattern: str) -> list[float]:
        return [at for at, line in self.lines if re.search(pattern, line)]

    def last(self, pattern: str) -> float:
        return float(re.findall(pattern, "".join(line for _, line in self.lines))[-1])


def timed(*command: object, until: str | None = None) -> Timed:
    """With `until`, the command is killed at the first line that matches."""
    began, lines = time.monotonic(), []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(
        list(map(str, command)), env=os.environ | _QUIET, text=True, **pipes
    ) as process:
        for line in process.stdout:
            lines.append((time.monotonic() - began, line))
            if until and re.search(until, line):
                os.kill(process.pid, signal.SIGKILL)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != (-signal.SIGKILL if until else 0):
        raise RuntimeError(f"{command} failed:\n{''.join(line for _, line in lines[-20:])}")
    return Timed(lines, time.monotonic() - began, usage.ru_maxrss * 1024 / 1e9)


def compare(title: str, contenders: Contenders, repeats: int) -> None:
    """Each in turn, for each repeat."""
    results: dict[str, dict[str, list[float]]] = {}
    for repeat in range(repeats):
        for name, measure in contenders.items():
            figures = measure(repeat)
            print(f"{name}: {figures}", file=sys.stderr, flush=True)
            for key, value in figures.items():
                results.setdefault(key, {}).setdefault(name, []).append(value)
    print(f"\n{title}\n  {'':34}   median ours/it  each")
    for key, columns in results.items():
        for name, values in columns.items():
            median, each = statistics.median(values), " ".join(f"{v:.4g}" for v in values)
            ratio = (
                f"{statistics.median(columns['ours']) / median:.2f}" if "ours" in columns else ""
            )
            print(f"  {key:16} {name:17} {median:8.4g} {ratio:>7}  {each}", flush=True)
