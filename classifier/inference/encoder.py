"""`Encoder`: images in, a backbone's features out. Each image's features are computed once."""

import contextlib
import functools
import logging
import math
import random
import tempfile
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from classifier.data import samples
from classifier.data.examples import Examples
from classifier.errors import argument
from classifier.inference import remote_features
from classifier.inference.engines import Engine, OnnxEngine, batch_size_for, choose_engine
from classifier.inference.feature_cache import FeatureCache
from classifier.inference.network import LazyNetwork, sha256_of
from classifier.models.records import POOLED, TOKENS
from classifier.runtime import hardware, ray_cluster
from classifier.runtime.console import progress_bar
from classifier.runtime.threads import ahead
from classifier.text import warn_once

log = logging.getLogger(__name__)

MAX_TOKEN_BYTES = 4 * 2**30  # for the tokens of one split
_MOST_BYTES_IN_MEMORY = 2**30  # larger arrays are backed by a temporary file
_BATCHES_PER_STRETCH = 32  # jobs that run at once take the stretches in different orders
_SAVE_SECONDS = 3
_FILLER = -1  # the id of an image that only fills a place in a batch


# A watcher gets the number of images that are still missing. It may raise, to stop the work.
Watcher = Callable[[int], None]


class _Batch(NamedTuple):
    """Holds the resized images of some examples."""

    ids: np.ndarray
    images: np.ndarray


class _Computed(NamedTuple):
    """Holds the features of some examples, by name."""

    ids: np.ndarray
    features: dict[str, np.ndarray]


class _Collection:
    """Collects one kind of features for some distinct images, from the cache or as computed."""

    def __init__(
        self, rows: np.ndarray, digests: np.ndarray, places: np.ndarray, cache: FeatureCache | None
    ) -> None:
        """`digests` is sorted, and `places` has the index in `rows` for each digest."""
        self.rows, self._digests, self._places, self.cache = rows, digests, places, cache
        self.is_known = np.zeros(len(digests), bool)

    def read_cache(self) -> None:
        for cached in self.cache.read_new(self._digests[~self.is_known]) if self.cache else ():
            self._store(*cached)

    def add(self, digests: np.ndarray, rows: np.ndarray) -> None:
        self._store(digests, rows)
        if self.cache:
            self.cache.add(digests, rows)

    def _store(self, digests: np.ndarray, rows: np.ndarray) -> None:
        indices = np.searchsorted(self._digests, digests)
        self.is_known[indices] = True
        self.rows[self._places[indices]] = rows.reshape(-1, *self.rows.shape[1:])


class Encoder:
    """Computes a network's features at one precision, and keeps them in the feature cache.

    A kernel may round differently for each batch size, and for each place in a batch. So all
    batches have one size, and an image's content decides its place. Its features then have the
    same bits whichever other images are computed with it.
    """

    def __init__(self, network: LazyNetwork, precision: str = "float32") -> None:
        self.network, self.precision = network, precision
        self.batch_size = batch_size_for(network.preprocessing)

    def encode(self, examples: Examples, split: str | None) -> np.ndarray:
        """Returns the pooled features. `split` names the images in the log; None is quiet."""
        return self._encode(examples, split, [POOLED], None)[POOLED]

    def encode_for_heads(
        self, examples: Examples, split: str | None, watch: Watcher | None = None
    ) -> dict[str, np.ndarray]:
        """Returns the pooled features and all else that the network's heads read, by name."""
        return self._encode(examples, split, list(self.network.facts.shapes), watch)

    def encode_held_out(self, examples: Examples, split: str) -> np.ndarray:
        """Returns the pooled features, and caches the tokens too if they are within the limit."""
        if len(examples) > max_images_with_tokens(self.network):
            return self.encode(examples, split)
        return self.encode_for_heads(examples, split)[POOLED]

    @property
    def parallel_batches(self) -> int:
        return self._engine.parallel_batches

    @property
    def cluster_speedup(self) -> float:
        """Estimates how many times quicker a Ray cluster makes a large pass. Without one, 1."""
        cluster = ray_cluster.current()
        if not (cluster and isinstance(self._engine, OnnxEngine)):
            return 1.0
        return max(cluster.cpus, 1) / self._engine.parallel_batches

    def count_missing(self, examples: Examples) -> int:
        """Counts the images that `encode_for_heads` would compute."""
        digests = np.unique(examples.facts["digest"])
        caches = [self._cache(examples, name) for name in self.network.facts.shapes]
        return max(cache.count_missing(digests) if cache else len(digests) for cache in caches)

    def encode_pixels(self, images: np.ndarray) -> np.ndarray:
        """Returns the pooled features of resized images, without the cache."""
        padding = -len(images) % self.batch_size
        ids = np.pad(np.arange(len(images)), (0, padding), constant_values=_FILLER)
        batches = (_Batch(each, images[each]) for each in ids.reshape(-1, self.batch_size))
        return np.concatenate([each.features[POOLED] for each in self._run(batches, [POOLED])])

    def key(self, examples: Examples, name: str) -> str:
        """Returns the one cache key, which covers all that could change a bit of the features."""
        identity = [
            *self.network.describe_architecture(),
            self.network.facts.backbone_digest,
            self._engine.describe(),
            hardware.decoder_versions(),
            None if examples.is_encoded else examples.images.shape[1:],  # a digest has no shape
            name,
        ]
        return sha256_of(identity)

    def _encode(
        self, examples: Examples, split: str | None, names: Sequence[str], watch: Watcher | None
    ) -> dict[str, np.ndarray]:
        digests, first, inverse = np.unique(
            examples.facts["digest"], return_index=True, return_inverse=True
        )
        collections = {}
        for name in names:
            rows = allocate_rows(len(examples), self.network.facts.shapes[name], _dtype_of(name))
            collections[name] = _Collection(rows, digests, first, self._cache(examples, name))

        def read_cache() -> np.ndarray:
            """Takes in what is cached, perhaps by another job. Returns which images are known."""
            for collection in collections.values():
                collection.read_cache()
            return np.logical_and.reduce([each.is_known for each in collections.values()])

        def is_still_needed(batch: _Batch) -> bool:
            return not is_known[inverse[batch.ids[batch.ids != _FILLER]]].all()

        is_known = read_cache()
        missing, computed = np.sort(first[~is_known]), 0
        if len(missing):
            if watch:
                watch(len(missing))
            for collection in collections.values():
                if collection.cache:
                    collection.cache.make_room(len(missing) * collection.rows[0].nbytes)
            computing = self._compute(examples, missing, names, is_still_needed)
            title = f"Features of the {split} data" if split else "Features of a sample"
            with (
                progress_bar(title, len(digests), "images", int(is_known.sum())) as show,
                # If the watcher raises, the engine's settings have to be restored at once.
                contextlib.closing(computing) as results,
            ):
                for ids, features in _group_for_saving(results):
                    for name, rows in features.items():
                        collections[name].add(digests[inverse[ids]], rows)
                    is_known = read_cache()
                    computed += len(ids)
                    show(int(is_known.sum()))
                    if watch:
                        watch(int((~is_known).sum()))
        if computed and split:
            log.info(
                f"Computed the features of {computed:,} of the {len(examples):,} {split} images."
            )
        for collection in collections.values():
            for copy in np.flatnonzero(first[inverse] != np.arange(len(examples))):
                collection.rows[copy] = collection.rows[first[inverse[copy]]]
        return {name: collection.rows for name, collection in collections.items()}

    @functools.cached_property
    def _engine(self) -> Engine:
        return choose_engine(self.network, self.precision)

    def _cache(self, examples: Examples, name: str) -> FeatureCache | None:
        if not self.network.cache_folder:
            return None
        return FeatureCache(self.network.cache_folder, self.key(examples, name), _dtype_of(name))

    def _compute(
        self,
        examples: Examples,
        ids: np.ndarray,
        names: Sequence[str],
        is_still_needed: Callable[[_Batch], bool],
    ) -> Generator[_Computed, None, None]:
        """Yields the features of the examples `ids`, from the Ray cluster if there is one."""
        table = self._batch_table(examples, ids)
        is_wanted = table != _FILLER
        filled = np.where(is_wanted, table, table.max(1, keepdims=True))
        cluster = ray_cluster.current()
        if cluster and len(ids) > remote_features.MIN_IMAGES and self._can_run_on_cluster():
            batches = list(zip(filled, is_wanted, strict=True))
            results = remote_features.compute(
                cluster, self.network, self.precision, names, examples, batches
            )
            for row, features in zip(table, results, strict=True):
                yield _Computed(row[row != _FILLER], _as_stored(features))
        else:
            images = samples.resized_batches(
                examples.subset(filled.ravel()), self.network.preprocessing, self.batch_size
            )
            yield from self._run(filter(is_still_needed, map(_Batch, table, images)), names)

    def _can_run_on_cluster(self) -> bool:
        if not isinstance(self._engine, OnnxEngine):
            warn_once(
                f"{argument('ray')}: this network's features are computed on this machine, since "
                "it runs in TensorFlow here. The cluster takes those that run in ONNX Runtime."
            )
        return isinstance(self._engine, OnnxEngine)

    def _batch_table(self, examples: Examples, ids: np.ndarray) -> np.ndarray:
        """Returns the ids as a row for each batch, with `_FILLER` in the empty places."""
        places = (examples.facts["digest"][ids] % self.batch_size).astype(int)
        table = np.full((np.bincount(places).max(), self.batch_size), _FILLER)
        for place in range(self.batch_size):
            table[: np.sum(places == place), place] = ids[places == place]
        stretches = np.split(table, range(_BATCHES_PER_STRETCH, len(table), _BATCHES_PER_STRETCH))
        return np.concatenate(random.SystemRandom().sample(stretches, len(stretches)))

    def _run(
        self, batches: Iterable[_Batch], names: Sequence[str]
    ) -> Generator[_Computed, None, None]:
        engine = self._engine

        def run(batch: _Batch) -> _Computed:
            is_wanted = batch.ids != _FILLER
            features = engine.features(batch.images, is_wanted, names)
            return _Computed(batch.ids[is_wanted], _as_stored(features))

        with engine.encoding():
            tasks = (functools.partial(run, batch) for batch in batches)
            yield from ahead(tasks, engine.parallel_batches)


class JoinedFeatures:
    """Presents the result of `encode_for_heads` as one float32 array, with a row for each image."""

    def __init__(self, features: Mapping[str, np.ndarray]) -> None:
        self.features = features
        self.shape = (len(features[POOLED]), *self[:1].shape[1:])

    def __getitem__(self, ids: Any) -> np.ndarray:
        parts = [rows[ids] for rows in self.features.values()]
        if len(parts) == 1:
            return parts[0]
        return np.hstack([part.reshape(len(part), -1) for part in parts], dtype=np.float32)

    @classmethod
    def concatenated(cls, splits: Sequence["JoinedFeatures"]) -> "JoinedFeatures":
        count, joined = sum(split.shape[0] for split in splits), {}
        for name, first in splits[0].features.items():
            rows = allocate_rows(count, first.shape[1:], first.dtype)
            joined[name] = np.concatenate([split.features[name] for split in splits], out=rows)
        return cls(joined)


def max_images_with_tokens(network: LazyNetwork) -> float:
    """Returns how many images' tokens fit in `MAX_TOKEN_BYTES`."""
    shape = network.facts.shapes.get(TOKENS)
    return MAX_TOKEN_BYTES // (2 * math.prod(shape)) if shape else math.inf


def pooled(features: np.ndarray) -> np.ndarray:
    """Returns one vector for each image. Only a user's own model has features of higher rank."""
    inner_axes = tuple(range(1, features.ndim - 1))
    return features.mean(inner_axes) if inner_axes else features


def allocate_rows(count: int, shape: tuple[int, ...], dtype: Any = np.float32) -> np.ndarray:
    """Returns an empty array [count, *shape], which is on disk if it is large."""
    if np.dtype(dtype).itemsize * count * np.prod(shape) <= _MOST_BYTES_IN_MEMORY:
        return np.empty((count, *shape), dtype)
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, dtype, "w+", shape=(count, *shape))


def _dtype_of(name: str) -> str:
    """Returns float16 for tokens, of which an image has hundreds, and otherwise float32."""
    return "<f2" if name == TOKENS else "<f4"


def _as_stored(features: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name: rows.astype(_dtype_of(name)) for name, rows in features.items()}


def _group_for_saving(batches: Iterator[_Computed]) -> Iterator[_Computed]:
    """Joins a few seconds' batches, so that a kill loses little and the cache has few files."""

    def joined(group: list[_Computed]) -> _Computed:
        names = group[0].features
        features = {name: np.concatenate([each.features[name] for each in group]) for name in names}
        return _Computed(np.concatenate([each.ids for each in group]), features)

    group, began = list[_Computed](), time.monotonic()
    for batch in batches:
        group.append(batch)
        if time.monotonic() - began > _SAVE_SECONDS:
            yield joined(group)
            group, began = [], time.monotonic()
    if group:
        yield joined(group)
