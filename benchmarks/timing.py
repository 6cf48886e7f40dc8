"""Running a command against the clock, and setting contenders side by side."""

import dataclasses
import itertools
import math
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
# Garden may ask a metadata server, and ONNX Runtime would report to its makers.
os.environ |= {"NO_GCE_CHECK": "true", "ORT_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}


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
    with subprocess.Popen(list(map(str, command)), text=True, **pipes) as process:
        for line in process.stdout:
            lines.append((time.monotonic() - began, line))
            if until and re.search(until, line):
                os.kill(process.pid, signal.SIGKILL)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != (-signal.SIGKILL if until else 0):
        raise RuntimeError(f"{command} failed:\n{''.join(line for _, line in lines[-20:])}")
    return Timed(lines, time.monotonic() - began, usage.ru_maxrss * 1024 / 1e9)


def with_interval(ratios: list[float]) -> str:
    """The median, with the order statistics that hold it with 95% confidence, or else the range."""
    ordered, count = sorted(ratios), len(ratios)
    tails = itertools.accumulate(math.comb(count, k) / 2**count for k in range(count))
    outer = sum(tail <= 0.025 for tail in tails)
    low, high = ordered[max(outer - 1, 0)], ordered[-max(outer, 1)]
    kind = "95%" if outer else f"range of {count}"
    return f"{statistics.median(ratios):.3f} ({low:.3f}-{high:.3f}, {kind})"


def compare(
    title: str, contenders: Contenders, repeats: int, against: str = ""
) -> dict[str, dict[str, list[float]]]:
    """Each in turn, forwards and then backwards. A ratio is of the two figures of one repeat.

    It is of "ours" to each of the others, or else of each to the one that they are `against`.
    """
    results: dict[str, dict[str, list[float]]] = {}
    for repeat in range(repeats):
        for name in list(contenders)[:: -1 if repeat % 2 else 1]:
            figures = contenders[name](repeat)
            print(f"{name}: {figures}", file=sys.stderr, flush=True)
            for key, value in figures.items():
                results.setdefault(key, {}).setdefault(name, []).append(value)
    print(f"\n{title}\n  {'':38}   median  {f'it/{against}' if against else 'ours/it'}")
    for key, columns in results.items():
        for name, values in columns.items():
            sides = (values, columns[against]) if against else (columns.get("ours", ()), values)
            ratios = [a / b for a, b in zip(*sides, strict=False)]
            ratio = with_interval(ratios) if ratios and name != (against or "ours") else ""
            print(f"  {key:16} {name:21} {statistics.median(values):8.4g}  {ratio}", flush=True)
    return results
