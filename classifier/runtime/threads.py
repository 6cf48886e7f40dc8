"""Work in several threads."""

import collections
import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


def ahead(tasks: Iterable[Callable[[], T]], threads: int) -> Iterator[T]:
    """The tasks' results, in order. Unlike `Executor.map`, it takes only a few tasks at a time."""
    pending = collections.deque[concurrent.futures.Future[T]]()
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        for task in tasks:
            pending.append(pool.submit(task))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from (each.result() for each in pending)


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
