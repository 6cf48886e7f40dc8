"""`Encoder`: images in, a backbone's features out. Each image's features are computed once."""

import functools
import logging
import random
import tempfile
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from classifier.data import samples
from classifier.data.examples import Examples
from classifier.inference.engines import Engine, batch_size_for, choose_engine
from classifier.inference.feature_cache import FeatureCache
from classifier.inference.network import LazyNetwork, sha256_of
from classifier.runtime import hardware
from classifier.runtime.console import progress_bar
from classifier.runtime.threads import ahead

log = logging.getLogger(__name__)

_MOST_BYTES_IN_MEMORY = 2**30  # larger arrays are backed by a temporary file
_BATCHES_PER_STRETCH = 32  # jobs that run at once take the stretches in different orders
_SAVE_SECONDS = 5
_FILLER = -1  # the id of an image that only fills a place in a batch


class _Rows(NamedTuple):
    """Holds the images or the features of some examples."""

    ids: np.ndarray
    values: np.ndarray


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
        """Returns each example's features. `split` names the images in the log; None is quiet."""
        digests, first, inverse = np.unique(
            examples.facts["digest"], return_index=True, return_inverse=True
        )
        feature_shape = self.network.facts.feature_shape
        assert feature_shape is not None
        features = allocate_rows(len(examples), feature_shape)
        is_known, cache = np.zeros(len(digests), bool), self._cache(examples)

        def store(new_digests: np.ndarray, rows: np.ndarray) -> None:
            places = np.searchsorted(digests, new_digests)
            is_known[places] = True
            features[first[places]] = rows.reshape(-1, *feature_shape)

        def read_cache() -> None:
            for cached in cache.read_new(digests[~is_known]) if cache else ():
                store(*cached)

        def is_still_needed(batch: _Rows) -> bool:
            """Another job may have put the batch into the cache meanwhile."""
            return not is_known[inverse[batch.ids[batch.ids != _FILLER]]].all()

        read_cache()
        missing, computed = np.sort(first[~is_known]), 0
        if len(missing):
            if cache:
                cache.make_room(len(missing) * features[0].nbytes)
            batches = filter(is_still_needed, self._batches(examples, missing))
            title = f"Features of the {split} data" if split else "Features of a sample"
            with progress_bar(title, len(digests), "images", int(is_known.sum())) as show:
                for ids, rows in _group_for_saving(self._run(batches)):
                    store(digests[inverse[ids]], rows)
                    if cache:
                        cache.add(digests[inverse[ids]], rows)
                    read_cache()
                    computed += len(ids)
                    show(int(is_known.sum()))
        if computed and split:
            log.info(
                f"Computed the features of {computed:,} of the {len(examples):,} {split} images."
            )
        for copy in np.flatnonzero(first[inverse] != np.arange(len(examples))):
            features[copy] = features[first[inverse[copy]]]
        return features

    def encode_pixels(self, images: np.ndarray) -> np.ndarray:
        """Returns the features of resized images, without the cache."""
        padding = -len(images) % self.batch_size
        ids = np.pad(np.arange(len(images)), (0, padding), constant_values=_FILLER)
        batches = (_Rows(each, images[each]) for each in ids.reshape(-1, self.batch_size))
        return np.concatenate([rows for _, rows in self._run(batches)])

    def count_missing(self, examples: Examples) -> int:
        """Counts the images that `encode` would compute. It never builds the network for this."""
        digests = np.unique(examples.facts["digest"])
        cache = self._cache(examples) if self.network.known_facts() else None
        return cache.count_missing(digests) if cache else len(digests)

    @functools.cached_property
    def _engine(self) -> Engine:
        return choose_engine(self.network, self.precision)

    def _cache(self, examples: Examples) -> FeatureCache | None:
        """Returns the cache under the one key, which covers all that could change a bit."""
        if not self.network.cache_folder:
            return None
        identity = [
            *self.network.describe_architecture(),
            self.network.facts.backbone_digest,
            self._engine.describe(),
            hardware.decoder_versions(),
            None if examples.is_encoded else examples.images.shape[1:],  # a digest has no shape
        ]
        return FeatureCache(self.network.cache_folder, sha256_of(identity))

    def _batches(self, examples: Examples, ids: np.ndarray) -> Iterator[_Rows]:
        places = (examples.facts["digest"][ids] % self.batch_size).astype(int)
        table = np.full((np.bincount(places).max(), self.batch_size), _FILLER)
        for place in range(self.batch_size):
            table[: np.sum(places == place), place] = ids[places == place]
        stretches = np.split(table, range(_BATCHES_PER_STRETCH, len(table), _BATCHES_PER_STRETCH))
        table = np.concatenate(random.SystemRandom().sample(stretches, len(stretches)))
        filled = np.where(table == _FILLER, table.max(1, keepdims=True), table)
        images = samples.resized_batches(
            examples.subset(filled.ravel()), self.network.preprocessing, self.batch_size
        )
        return map(_Rows, table, images)

    def _run(self, batches: Iterable[_Rows]) -> Iterator[_Rows]:
        engine = self._engine

        def run(batch: _Rows) -> _Rows:
            is_wanted = batch.ids != _FILLER
            return _Rows(batch.ids[is_wanted], engine.features(batch.values, is_wanted))

        with engine.encoding():
            tasks = (functools.partial(run, batch) for batch in batches)
            yield from ahead(tasks, engine.parallel_batches)


def pooled(features: np.ndarray) -> np.ndarray:
    """Returns one vector for each image. Only a user's own model has features of higher rank."""
    inner_axes = tuple(range(1, features.ndim - 1))
    return features.mean(inner_axes) if inner_axes else features


def allocate_rows(count: int, shape: tuple[int, ...]) -> np.ndarray:
    """Returns an empty float32 array [count, *shape], which is on disk if it is large."""
    if 4 * count * np.prod(shape) <= _MOST_BYTES_IN_MEMORY:
        return np.empty((count, *shape), np.float32)
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, np.float32, "w+", shape=(count, *shape))


def _group_for_saving(batches: Iterator[_Rows]) -> Iterator[_Rows]:
    """Joins a few seconds' batches, so that a kill loses little and the cache has few files."""
    group, began = list[_Rows](), time.monotonic()
    for batch in batches:
        group.append(batch)
        if time.monotonic() - began > _SAVE_SECONDS:
            yield _Rows(*map(np.concatenate, zip(*group, strict=True)))
            group, began = [], time.monotonic()
    if group:
        yield _Rows(*map(np.concatenate, zip(*group, strict=True)))
