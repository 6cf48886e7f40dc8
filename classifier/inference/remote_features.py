"""Computes an `Encoder`'s batches on a Ray cluster.

The workers are sent the network and the images' bytes, so they need no access to the data.
"""

import functools
import time
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import numpy as np

from classifier.data import samples
from classifier.data.examples import Examples
from classifier.data.images.resizer import Resizer
from classifier.inference.engines import OnnxEngine
from classifier.inference.network import LazyNetwork
from classifier.runtime import hardware, ray_cluster
from classifier.runtime.threads import in_groups
from classifier.text import warn_once

MIN_IMAGES = 64  # Fewer are done sooner here than a cluster would start on them.
Features = dict[str, np.ndarray]


class RawBatch(NamedTuple):
    """Holds a batch's images before they are resized."""

    images: list[bytes] | np.ndarray  # encoded files, or pixels
    is_wanted: np.ndarray


class _Worker:
    """Computes the features of a task's batches. It is pickled and sent to the cluster."""

    def __init__(self, network: LazyNetwork, precision: str, names: Sequence[str]) -> None:
        self._network, self._precision, self._names = network, precision, names

    @functools.cached_property
    def _engine(self) -> OnnxEngine:
        return OnnxEngine(self._network, self._precision)

    def features(self, batch: RawBatch) -> Features:
        resizer = Resizer(self._network.preprocessing)
        resize: Callable = (
            resizer.from_bytes if isinstance(batch.images, list) else resizer.from_pixels
        )
        images = np.stack(list(map(resize, batch.images)))
        return self._engine.features(images, batch.is_wanted, self._names)

    def __call__(self, batches: list[RawBatch]) -> tuple[object, list[Features | None]]:
        """Describes the machine, and gives None for each batch that only TensorFlow can decode."""
        results: list[Features | None] = []
        for batch in batches:
            try:
                results.append(self.features(batch))
            except ImportError:
                results.append(None)
        return _arithmetic(), results


def compute(
    cluster: ray_cluster.Cluster,
    network: LazyNetwork,
    precision: str,
    names: Sequence[str],
    examples: Examples,
    batches: Sequence[tuple[np.ndarray, np.ndarray]],
) -> Generator[Features, None, None]:
    """Yields each batch's features. A batch is its examples' ids, and a mask of the wanted ones."""

    def read(ids: np.ndarray, is_wanted: np.ndarray) -> RawBatch:
        if not examples.is_encoded:
            return RawBatch(examples.images[ids], is_wanted)
        return RawBatch(samples.unchanged_files_of(examples, ids), is_wanted)

    shared = cluster.share(_Worker(network.portable(precision), precision, names))
    here = _Worker(network, precision, names)
    yield here.features(read(*batches[0]))  # This loads the graph, so it is not timed.
    began = time.monotonic()
    second = here.features(read(*batches[1]))
    per_task = round(ray_cluster.SECONDS_PER_TASK / (time.monotonic() - began))
    yield second
    per_task = max(min(per_task, len(batches) // max(cluster.cpus, 1)), 1)
    tasks = in_groups((read(*batch) for batch in batches[2:]), per_task)
    for task, (arithmetic, results) in cluster.map(shared, tasks):
        if arithmetic != _arithmetic():
            warn_once(
                "some of the cluster's nodes have other CPU instructions or library versions than "
                "this machine, so the features may differ from this machine's in their last bits."
            )
        for batch, features in zip(task, results, strict=True):
            yield features or here.features(batch)


@functools.cache
def _arithmetic() -> object:
    """Returns what could make two machines round differently."""
    versions = map(hardware.version_of, ("numpy", "scipy", "pillow", "onnxruntime"))
    return hardware.describe_cpu()["cpu_instructions"], *versions
