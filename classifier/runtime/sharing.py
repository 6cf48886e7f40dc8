"""A change to the whole process that several threads need at once."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any


def shared(change: Callable[[], Iterator[None]]) -> Callable[[], Any]:
    """As `contextmanager`, for several threads: the first in makes it, the last out undoes it."""
    lock, undo, users = threading.Lock(), contextlib.ExitStack(), 0

    @functools.wraps(change)
    @contextlib.contextmanager
    def use() -> Iterator[None]:
        nonlocal users
        with lock:
            if not users:
                undo.enter_context(contextlib.contextmanager(change)())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if not users:
                    undo.close()

    return use
