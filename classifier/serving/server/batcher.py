"""Gathers concurrent requests' images into batches, for the one thread that runs the model."""

import asyncio
import collections
import concurrent.futures
from collections.abc import Sequence
from typing import NamedTuple

from classifier.inference.model import BATCH_SIZE
from classifier.serving.batches import BatchFunction, Result, isolate_failures

MAX_QUEUED_IMAGES = 256


class ServerBusy(Exception):
    """Signals that too many requests or images are already waiting."""


class _QueuedImage(NamedTuple):
    """Holds an encoded image, the function to run on it, and the future for its result."""

    process: BatchFunction
    file: bytes
    future: asyncio.Future[Result]


class Batcher:
    """Starts a batch whenever the model is free, from the images that have queued up meanwhile."""

    def __init__(self) -> None:
        self._queue = collections.deque[_QueuedImage]()
        self._model_thread = concurrent.futures.ThreadPoolExecutor(1, "model")
        self._drain_task: asyncio.Task[None] | None = None

    async def results(self, process: BatchFunction, files: Sequence[bytes]) -> list[Result]:
        """Queues encoded images for `process`, and returns their results in order.

        Raises `ServerBusy` if the queue has no room for all of them.
        """
        if len(self._queue) + len(files) > MAX_QUEUED_IMAGES:
            raise ServerBusy
        loop = asyncio.get_running_loop()
        images = [_QueuedImage(process, file, loop.create_future()) for file in files]
        self._queue.extend(images)
        if self._drain_task is None or self._drain_task.done():
            self._drain_task = asyncio.create_task(self._drain())
        return await asyncio.gather(*(image.future for image in images))

    async def _drain(self) -> None:
        """Empties the queue, in batches of consecutive images that need the same function."""
        while self._queue:
            process = self._queue[0].process
            batch: list[_QueuedImage] = []
            while self._queue and self._queue[0].process == process and len(batch) < BATCH_SIZE:
                batch.append(self._queue.popleft())
            await self._run_batch(process, batch)

    async def _run_batch(self, process: BatchFunction, batch: list[_QueuedImage]) -> None:
        """Runs a batch and resolves its futures. If the batch fails, each image is retried alone.

        An image that still fails gets the exception as its result's `failure`.
        """
        files = [image.file for image in batch]
        loop = asyncio.get_running_loop()
        try:
            results = await loop.run_in_executor(
                self._model_thread, isolate_failures, process, files
            )
        except Exception as error:
            if len(batch) > 1:
                for image in batch:
                    await self._run_batch(process, [image])
                return
            results = [{"failure": error}]
        for image, result in zip(batch, results, strict=True):
            if not image.future.done():
                image.future.set_result(result)
