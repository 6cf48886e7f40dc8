"""Gathers concurrent requests' images into batches, for the one thread that runs the model."""

import asyncio
import collections
import concurrent.futures
import itertools
from collections.abc import Sequence

from classifier.inference.model import BATCH_SIZE
from classifier.serving.predictor import Result, Work, isolate_failures

MOST_WAITING = 256  # images


class Full(Exception):
    """Too many images are waiting."""


class Batcher:
    """Starts a batch whenever the model is free, with whatever has come meanwhile."""

    def __init__(self) -> None:
        self._waiting = collections.deque[tuple[Work, bytes, asyncio.Future[Result]]]()
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "model")
        self._running: asyncio.Task[None] | None = None

    async def results(self, work: Work, files: Sequence[bytes]) -> list[Result]:
        if len(self._waiting) + len(files) > MOST_WAITING:
            raise Full
        futures = [asyncio.get_running_loop().create_future() for _ in files]
        self._waiting.extend(zip(itertools.repeat(work), files, futures))
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(self._run())
        return await asyncio.gather(*futures)

    async def _run(self) -> None:
        while self._waiting:
            work, batch = self._waiting[0][0], list[tuple[bytes, asyncio.Future[Result]]]()
            while self._waiting and self._waiting[0][0] == work and len(batch) < BATCH_SIZE:
                batch.append(self._waiting.popleft()[1:])
            await self._answer(work, batch)

    async def _answer(self, work: Work, batch: list[tuple[bytes, asyncio.Future[Result]]]) -> None:
        """An image on which the model fails gets the exception as `failure`, and harms no other."""
        files, loop = [file for file, _ in batch], asyncio.get_running_loop()
        try:
            results = await loop.run_in_executor(self._thread, isolate_failures, work, files)
        except Exception as error:
            if len(batch) > 1:
                for each in batch:
                    await self._answer(work, [each])
                return
            results = [{"failure": error}]
        for (_, future), result in zip(batch, results, strict=True):
            if not future.done():
                future.set_result(result)
