"""Reads the limits that Linux's control groups put on this process, as in a container or Slurm.

A limit on any ancestor of the process's group applies too. Other systems have no such limits.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

ROOT = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")


def cpu_quotas() -> Iterator[float]:
    """Yields each quota, as a number of CPUs."""
    version_1 = _numbers("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    for quota, period in (*_numbers("", "cpu.max"), *version_1):
        if quota > 0:
            yield quota / period


def memory_limits() -> Iterator[int]:
    """Yields each limit, in bytes."""
    for (limit,) in (*_numbers("", "memory.max"), *_numbers("memory", "memory.limit_in_bytes")):
        yield limit


def _numbers(controller: str, *names: str) -> Iterator[list[int]]:
    """Yields the files' numbers, for each group that sets them. Version 2's controller is ""."""
    group = PurePosixPath(_own_group(controller).lstrip("/"))
    for folder in (ROOT / controller / path for path in (group, *group.parents)):
        try:
            words = " ".join((folder / name).read_text() for name in names).split()
            numbers = list(map(int, words))
        except (OSError, ValueError):  # There is no such group, or its limit is `max`.
            continue
        yield numbers


def _own_group(controller: str) -> str:
    with contextlib.suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controller in controllers.split(","):
                return path
    return "/"
