"""Groups tasks, runs them in several threads, and shares context managers between threads."""

import collections
import concurrent.futures
import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")


def in_groups(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yields lists of `size` items. The last list may be shorter."""
    remaining = iter(items)
    while group := list(itertools.islice(remaining, size)):
        yield group


def ahead(tasks: Iterable[Callable[[], T]], threads: int) -> Iterator[T]:
    """Runs the tasks in a thread pool, and yields their results in order.

    Unlike `Executor.map`, this takes only a few tasks ahead from the iterable.
    """
    pending = collections.deque[concurrent.futures.Future[T]]()
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        for task in tasks:
            pending.append(pool.submit(task))
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def shared(change: Callable[[], Iterator[None]]) -> Callable[[], Any]:
    """Works like `contextlib.contextmanager`, for a context that several threads share.

    The first thread to enter applies the change, and the last thread to leave undoes it.
    """
    lock = threading.Lock()
    undo = contextlib.ExitStack()
    users = 0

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
