"""The worker processes of a job, acting as one. With one process, all of this is a plain call.

Every worker must make the same calls in the same order.
"""

import contextlib
import json
import pickle
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import tensorflow as tf

from classifier.errors import RunError, UserError

T = TypeVar("T")
_FAILED = 1_000  # above every exit status, so that it wins a vote
_CHUNK_BYTES = 64 * 2**20
WORD = tf.int64  # what the workers sum; a GPU refuses to sum int32 between them


class Workers:
    """Lets a job's processes vote, share the chief's findings, and fail together."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.strategy = strategy
        self.size, self.index = 1, 0
        self._failure: Exception | None = None
        if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
            resolver = strategy.cluster_resolver
            jobs = resolver.cluster_spec().as_dict()
            chiefs = len(jobs.get("chief", ()))
            self.size = max(1, chiefs + len(jobs.get("worker", ())))
            self.index = chiefs + resolver.task_id if resolver.task_type == "worker" else 0
        self._reduce = tf.function(self._sum, input_signature=[tf.TensorSpec([None], WORD)])

    @property
    def is_chief(self) -> bool:
        return self.index == 0

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Work that can fail on one worker only. All learn of a failure at the next vote."""
        try:
            yield
        except Exception as error:
            if self.size == 1:
                raise
            self._failure = self._failure or error

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """No worker goes past the end of this unless all get there without a failure."""
        with self.alone():
            yield
        self.vote(0)

    def vote(self, value: int) -> int:
        """The largest of the workers' values. Raises, on every worker, if one has failed."""
        if self.size == 1:
            return value
        votes = self._each(_FAILED if self._failure else value)
        if votes.max() < _FAILED:
            return int(votes.max())
        worker, error, self._failure = int(votes.argmax()), self._failure, None
        report = json.dumps([isinstance(error, UserError), str(error) or repr(error)]).encode()
        is_users, message = json.loads(self._send(report, worker))
        # Nobody exits until all have the message. The first to exit may break this last exchange.
        with contextlib.suppress(tf.errors.OpError):
            self._each(0)
        raise error or (UserError if is_users else RunError)(f"worker {worker}: {message}")

    def from_chief(self, decide: Callable[[], T]) -> T:
        """What the chief alone works out, on every worker, so that the others need no disk.

        A pickle adds no risk: TensorFlow already lets a worker run code on its peers.
        """
        if self.size == 1:
            return decide()
        data = b""
        with self.together():
            data = pickle.dumps(decide()) if self.is_chief else data
        return pickle.loads(self._send(data))

    def _send(self, data: bytes, sender: int = 0) -> bytes:
        size = int(self._each(len(data))[sender])
        received = []
        for start in range(0, size, _CHUNK_BYTES):
            length = min(_CHUNK_BYTES, size - start)
            words = np.zeros(-(-length // WORD.size), WORD.as_numpy_dtype)
            if self.index == sender:
                words.view(np.uint8)[:length] = np.frombuffer(data, np.uint8, length, start)
            received.append(self._reduce(words).numpy().tobytes()[:length])
        return b"".join(received)

    def _each(self, value: int) -> np.ndarray:
        values = np.zeros(self.size, WORD.as_numpy_dtype)
        values[self.index] = value
        return self._reduce(values).numpy()

    def _sum(self, words: tf.Tensor) -> tf.Tensor:
        """Over workers: only the first replica of each contributes."""
        local = len(self.strategy.extended.worker_devices)
        values = self.strategy.experimental_distribute_values_from_function(
            lambda replica: words * int(replica.replica_id_in_sync_group % local == 0)
        )
        return self.strategy.reduce("SUM", self.strategy.run(tf.identity, (values,)), axis=None)
