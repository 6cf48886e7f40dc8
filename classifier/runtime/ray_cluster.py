"""Maps a function over tasks on a Ray cluster. Ray Data schedules the tasks, and retries them."""

import contextlib
import functools
import hashlib
import importlib.util
import itertools
import logging
import os
import pickle
import socket
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from classifier.errors import RunError, UserError, argument

log = logging.getLogger(__name__)
Task = TypeVar("Task")
Result = TypeVar("Result")

# Ray Data leaves a CPU idle for about 0.25 s between tasks, and a stop loses the running tasks.
SECONDS_PER_TASK = 5
# Ray Data wants all of a dataset's tasks at its start, so a long job is a series of datasets.
_MAX_TASKS_PER_CPU = 200
_MAX_DATASET_BYTES = 128 * 2**20
_CONNECT_SECONDS = 10

_current: "Cluster | None" = None


def current() -> "Cluster | None":
    """Returns the cluster of the enclosing `connected`, or None if the work stays here."""
    return _current


def check_address(address: str) -> None:
    """Raises a UserError unless Ray is installed and something listens at the address.

    Ray itself would go on trying for many minutes.
    """
    flag = argument("ray")
    if not importlib.util.find_spec("ray"):
        raise UserError(
            f"{flag}: needs Ray, which is not installed. Run `./run.sh install-ray`, or "
            "`pip install '.[ray]'` in the project's folder."
        )
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if "://" in address or not (host and port.isdecimal() and int(port) < 2**16):
        raise UserError(
            f"{flag}: should be the head node's HOST:PORT, or `auto`, and not {address!r}. Run the "
            "command on one of the cluster's nodes."
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except OSError as error:
        raise UserError(
            f"{flag}: cannot reach {address} ({error.strerror or error}). Start the cluster with "
            "`ray start --head`, and give the address that it prints."
        ) from None


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Makes the cluster at `address` the `current` one. Does nothing if `address` is None."""
    global _current
    if address is None:
        yield
        return
    check_address(address)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray
    import ray.data

    for name in ("ray", "ray.data"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError) as error:
        reason = " ".join(str(error).split())[:300]
        raise UserError(f"{argument('ray')}: cannot join the cluster: {reason}") from None
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    _current = Cluster()
    log.info(f"The Ray cluster has {_current.cpus:,} CPUs.")
    try:
        yield
    finally:
        _current = None
        ray.shutdown()


class Cluster:
    """Runs work on the Ray cluster that this process has joined."""

    @property
    def cpus(self) -> int:
        import ray

        return int(ray.cluster_resources().get("CPU", 0))

    def share(self, function: Callable[[Task], Result]) -> "SharedFunction":
        """Stores a picklable function in the cluster. Each worker fetches it only once."""
        import ray

        return SharedFunction(ray.put((_package_digest(), pickle.dumps(function))))

    def map(self, function: "SharedFunction", tasks: Iterable[Task]) -> Iterator[tuple[Task, Any]]:
        """Yields each task with its result, in order. Each task takes one CPU."""
        import ray
        import ray.data

        tasks = iter(tasks)
        while window := _take(tasks, _MAX_TASKS_PER_CPU * max(self.cpus, 1)):
            rows = [{"task": pickled} for _, pickled in window]
            dataset = ray.data.from_items(rows, override_num_blocks=len(rows)).map(function.on_row)
            blocks: Iterable[Any] = dataset.iter_batches(
                batch_size=None, batch_format="pyarrow", prefetch_batches=0
            )
            results = (result for block in blocks for result in block["result"].to_pylist())
            try:
                for (task, _), result in zip(window, results, strict=True):
                    yield task, pickle.loads(result)
            except ray.exceptions.RayError as error:
                reason = str(error).strip().rpartition("\n")[2]
                raise RunError(
                    f"{argument('ray')}: the cluster could not finish a task: {reason}"
                ) from None


class SharedFunction:
    """Refers to a function in the cluster's object store."""

    def __init__(self, reference: Any) -> None:
        self._reference = reference

    def on_row(self, row: dict[str, bytes]) -> dict[str, bytes]:
        """Carries out one task, on a worker."""
        result = _fetch(self._reference)(pickle.loads(row["task"]))
        return {"result": pickle.dumps(result)}


@functools.lru_cache(maxsize=1)
def _fetch(reference: Any) -> Callable[[Any], Any]:
    import ray

    digest, pickled = ray.get(reference)
    if digest != _package_digest():
        raise RuntimeError(
            f"{socket.gethostname()} has another version of classifier. Install the same version "
            "on every node."
        )
    function: Callable[[Any], Any] = pickle.loads(pickled)
    return function


def _take(tasks: Iterator[Task], count: int) -> list[tuple[Task, bytes]]:
    """Returns the next dataset's tasks, each with its pickle."""
    window, size = [], 0
    for task in itertools.islice(tasks, count):
        window.append((task, pickle.dumps(task)))
        size += len(window[-1][1])
        if size > _MAX_DATASET_BYTES:
            break
    return window


@functools.cache
def _package_digest() -> str:
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
