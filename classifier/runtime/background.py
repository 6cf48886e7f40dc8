"""Work beside the main thread, one piece at a time. Its failure is raised in the main thread."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class Background:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "background")
        self._work: Future[None] | None = None

    def start(self, work: Callable[[], None]) -> None:
        self.wait()
        self._work = self._thread.submit(work)

    def wait(self) -> None:
        if work := self._work:
            work.exception()  # if a signal ends this wait, the work is still there to wait for
            self._work = None
            work.result()

    def check(self) -> None:
        if self._work and self._work.done():
            self.wait()

    def close(self) -> None:
        self._thread.shutdown()
