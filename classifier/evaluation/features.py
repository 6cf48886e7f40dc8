"""What a backbone makes of each image: computed once, and then read from the cache."""

import functools
import hashlib
import itertools
import json
import logging
import random
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from classifier.config.dataset import TrainDataset
from classifier.data import cache
from classifier.data.batching.pipeline import Pipeline
from classifier.data.examples import Examples, digest
from classifier.data.images.preprocess import Preprocessing
from classifier.evaluation.engines import Worker, batch_for, engine_for
from classifier.evaluation.feature_cache import Shelf
from classifier.models.network import Network
from classifier.runs.spec import RunSpec
from classifier.runtime import hardware
from classifier.runtime.console import progress_bar
from classifier.runtime.threads import ahead

log = logging.getLogger(__name__)

_MOST_BYTES_IN_MEMORY = 2**30  # more rows than this go to a temporary file
_STRETCH = 32  # batches. Jobs that run at once take these in different orders
_SAVE_SECONDS = 5


def kind_of(pretrained: str | None, dataset: TrainDataset, precision: str) -> int:
    """Tells which shelves may be of use, without the weights."""
    facts = (pretrained, dataset.image_size, dataset.resize, precision, _code_digest())
    return digest(repr(facts).encode())


@functools.cache
def _code_digest() -> bytes:
    """Hashes the source that computes features, so that no other version's are ever read."""
    package, hasher = Path(__file__).parents[1], hashlib.sha256()
    for name in ("features.py", "engines.py"):
        hasher.update(Path(__file__).with_name(name).read_bytes())
    for folder in ("models", "data/images"):
        for source in sorted((package / folder).rglob("*.py")):
            hasher.update(source.read_bytes())
    return hasher.digest()


def room_for(count: int, shape: tuple[int, ...]) -> np.ndarray:
    """float32 [count, *shape]."""
    if 4 * count * np.prod(shape) <= _MOST_BYTES_IN_MEMORY:
        return np.empty((count, *shape), np.float32)
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, np.float32, "w+", shape=(count, *shape))


class Features:
    """Gives the features of a network that is in no strategy's scope, with its weights as they are.

    A kernel may round differently for each shape of batch, and each place in it. So all batches
    have one shape, and an image's content decides its place: what else is missing changes no bit.
    """

    def __init__(self, spec: RunSpec, network: Network, precision: str = "float32") -> None:
        self.spec, self.config, self.network, self.precision = spec, spec.config, network, precision
        self.preprocessing = Preprocessing.of(spec.config.train_dataset)
        self.batch, self._engine = (
            batch_for(self.preprocessing),
            engine_for(spec, network, precision),
        )

    def of(self, examples: Examples, split: str | None) -> np.ndarray:
        """`split` names the images in messages. A small sample has none, and gets no message."""
        digests, first, inverse = np.unique(
            examples.facts["digest"], return_index=True, return_inverse=True
        )
        rows = room_for(len(examples), tuple(self.network.features.shape[1:]))
        is_known, shelf = np.zeros(len(digests), bool), self._shelf(examples)

        def take(found: np.ndarray, values: np.ndarray) -> None:
            is_known[places := np.searchsorted(digests, found)] = True
            rows[first[places]] = values.reshape(-1, *rows.shape[1:])

        def look() -> None:
            for found, values in shelf.read_new(digests[~is_known]) if shelf else ():
                take(found, values)

        look()
        missing, computed = np.sort(first[~is_known]), 0
        if len(missing):
            if shelf:
                shelf.make_room(len(missing) * rows[0].nbytes)
            batches = self._batches(examples, missing)
            wanted = (b for b in batches if not is_known[inverse[b[0][b[0] >= 0]]].all())
            title = f"Features of the {split} data" if split else "Features of a sample"
            with progress_bar(title, len(digests), "images", int(is_known.sum())) as show:
                for ids, values in _now_and_then(self._computed(wanted)):
                    take(digests[inverse[ids]], values)
                    if shelf:
                        shelf.add(digests[inverse[ids]], values)
                    look()
                    computed += len(ids)
                    show(int(is_known.sum()))
        if computed and split:
            log.info(f"Computed the features of {computed:,} of the {len(rows):,} {split} images.")
        for index in np.flatnonzero(first[inverse] != np.arange(len(rows))):
            rows[index] = rows[first[inverse[index]]]
        return rows

    def of_pixels(self, images: np.ndarray) -> np.ndarray:
        """Of resized images, without the cache."""
        ids = np.pad(np.arange(len(images)), (0, -len(images) % self.batch), constant_values=-1)
        batches = ((each, images[each]) for each in ids.reshape(-1, self.batch))
        return np.concatenate([values for _, values in self._computed(batches)])

    @functools.cached_property
    def _workers(self) -> Sequence[Worker]:
        return self._engine.start()

    def _batches(
        self, examples: Examples, ids: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each batch's ids, with -1 where a place is only filled, and its images."""
        places = examples.facts["digest"][ids] % self.batch
        table = np.full((np.bincount(places.astype(int)).max(), self.batch), -1)
        for place in range(self.batch):
            table[: np.sum(places == place), place] = ids[places == place]
        stretches = np.split(table, range(_STRETCH, len(table), _STRETCH))
        table = np.concatenate(random.SystemRandom().sample(stretches, len(stretches)))
        filled = examples.subset(np.where(table < 0, table.max(1, keepdims=True), table).ravel())
        pipeline = Pipeline(filled, self.config.train_dataset.replace(cache=False))
        return zip(table, pipeline.in_order(self.batch), strict=True)

    def _computed(
        self, batches: Iterator[tuple[np.ndarray, np.ndarray]]
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        def compute(worker: Worker, ids: np.ndarray, images: np.ndarray) -> Any:
            return ids[ids >= 0], worker(images, ids >= 0)

        turns = zip(itertools.cycle(self._workers), batches)
        tasks = (functools.partial(compute, worker, *batch) for worker, batch in turns)
        return ahead(tasks, len(self._workers))

    def _shelf(self, examples: Examples) -> Shelf | None:
        """None for a user's own model, whose code may change while its weights stay."""
        model, dataset = self.config.model, self.config.train_dataset
        if model.import_path:
            return None
        shape = None if examples.is_encoded else examples.images.shape[1:]  # no digest holds it
        key = digest(repr((self._key, shape)).encode())
        kind = kind_of(model.pretrained, dataset, self.precision)
        return Shelf(cache.folder(dataset.cache_dir), kind, key)

    @functools.cached_property
    def _key(self) -> bytes:
        """Of all that could change a bit: the model, the machine, the libraries and our code."""
        model = self.config.model
        params = {k: v for k, v in (model.model_params or {}).items() if k != "dropout"}
        machine = hardware.describe(tf.distribute.get_strategy(), self.precision)
        facts = [model.name, params, repr(self.preprocessing), machine, hardware.versions()]
        engine = [self._engine.name, self.config.runtime.enable_xla]
        hasher = hashlib.sha256(json.dumps([*facts, *engine]).encode() + _code_digest())
        for name, weight in self.network.weights.items():
            hasher.update(b"" if name in self.network.head else weight.numpy().tobytes())
        return hasher.digest()


def _now_and_then(
    batches: Iterator[tuple[np.ndarray, np.ndarray]],
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Joins batches, so that a kill loses a few seconds' work, and the files stay few."""
    held, began = [], time.monotonic()
    for batch in itertools.chain(batches, [None]):
        held += [batch] if batch else []
        if held and (batch is None or time.monotonic() - began > _SAVE_SECONDS):
            yield np.concatenate([ids for ids, _ in held]), np.concatenate([v for _, v in held])
            held, began = [], time.monotonic()
