"""Locks an open file until it is closed, or until the process dies."""

import errno
import os

try:
    import fcntl
except ImportError:  # Windows
    fcntl = None  # type: ignore[assignment]

ARE_SUPPORTED = fcntl is not None


def lock(descriptor: int, *, shared: bool = False, wait: bool = False) -> None:
    """Raises `BlockingIOError` if another process has the lock, or else any `OSError`."""
    if not ARE_SUPPORTED:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    fcntl.flock(descriptor, mode if wait else mode | fcntl.LOCK_NB)
