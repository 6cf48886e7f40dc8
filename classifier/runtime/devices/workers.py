"""Coordinates a job's worker processes. With one process, every method is a plain call.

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
_FAILURE_VOTE = 1_000  # above every exit status, so that a failure always wins a vote
_CHUNK_BYTES = 64 * 2**20
WORD = tf.int64  # the dtype of all exchanges, since GPUs cannot all-reduce int32


class Workers:
    """Lets a job's processes vote, receive the chief's results, and fail together."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.strategy = strategy
        self.size = 1
        self.index = 0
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
        """Wraps work that may fail on only one worker, and defers its error to the next `vote`."""
        try:
            yield
        except Exception as error:
            if self.size == 1:
                raise
            self._failure = self._failure or error

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Wraps work that all workers must finish. If one fails, all raise at the context's end."""
        with self.alone():
            yield
        self.vote(0)

    def vote(self, value: int) -> int:
        """Returns the largest of the workers' values, or raises on all workers if one failed."""
        if self.size == 1:
            return value
        votes = self._all_gather(_FAILURE_VOTE if self._failure else value)
        if votes.max() < _FAILURE_VOTE:
            return int(votes.max())
        worker = int(votes.argmax())
        error, self._failure = self._failure, None
        report = json.dumps([isinstance(error, UserError), str(error) or repr(error)]).encode()
        is_user_error, message = json.loads(self._broadcast(report, worker))
        self.wait_before_exit()
        raise error or (UserError if is_user_error else RunError)(f"worker {worker}: {message}")

    def wait_before_exit(self) -> None:
        """Waits until every worker has completed all the exchanges before this one.

        A worker that exits breaks an exchange that a slower worker is still completing. So a job
        ends with this extra exchange, whose failure does not matter.
        """
        if self.size > 1:
            with contextlib.suppress(tf.errors.OpError):
                self._all_gather(0)

    def from_chief(self, decide: Callable[[], T]) -> T:
        """Calls `decide` on the chief only, and returns its result on every worker.

        The other workers therefore need no access to the disk. Using pickle adds no risk, because
        TensorFlow already lets a worker run code on its peers.
        """
        if self.size == 1:
            return decide()
        data = b""
        with self.together():
            data = pickle.dumps(decide()) if self.is_chief else data
        return pickle.loads(self._broadcast(data))

    def _broadcast(self, data: bytes, sender: int = 0) -> bytes:
        """Returns the `data` of worker `sender` on every worker."""
        size = int(self._all_gather(len(data))[sender])
        received = []
        for start in range(0, size, _CHUNK_BYTES):
            length = min(_CHUNK_BYTES, size - start)
            words = np.zeros(-(-length // WORD.size), WORD.as_numpy_dtype)
            if self.index == sender:
                words.view(np.uint8)[:length] = np.frombuffer(data, np.uint8, length, start)
            received.append(self._reduce(words).numpy().tobytes()[:length])
        return b"".join(received)

    def _all_gather(self, value: int) -> np.ndarray:
        """Returns an array of every worker's `value`, in worker order."""
        values = np.zeros(self.size, WORD.as_numpy_dtype)
        values[self.index] = value
        return self._reduce(values).numpy()

    def _sum(self, words: tf.Tensor) -> tf.Tensor:
        """Sums the tensor over the workers. Only the first replica of each worker contributes."""
        local_replicas = len(self.strategy.extended.worker_devices)
        values = self.strategy.experimental_distribute_values_from_function(
            lambda replica: words * int(replica.replica_id_in_sync_group % local_replicas == 0)
        )
        return self.strategy.reduce("SUM", self.strategy.run(tf.identity, (values,)), axis=None)
