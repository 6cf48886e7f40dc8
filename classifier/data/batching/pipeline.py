"""Turns examples into batches. Each worker decodes only the images of its own replicas.

A "share" is one replica's part of a step's global batch. A "window" is a run of consecutive steps
whose examples are fetched together.
"""

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np
import tensorflow as tf

from classifier.config.dataset import Datasets, TrainDataset
from classifier.data.augment import mixing, transforms
from classifier.data.batching.order import DataStage, Order, staged_windows
from classifier.data.examples import CHECKSUM_BUCKETS, Examples, digest
from classifier.data.images.preprocessing import Preprocessing
from classifier.data.images.tf_preprocessing import RandomCrop, as_bytes, in_tensorflow
from classifier.data.samples import unchanged_files_of
from classifier.data.sources.shards import BLOCK
from classifier.runtime.failures import CHANGED
from classifier.runtime.files import is_read_by_tensorflow
from classifier.runtime.hardware import usable_cpus
from classifier.runtime.randomness import fold, step_key
from classifier.runtime.stores import in_graph
from classifier.runtime.stores.base import in_parallel

CACHE_BYTES = 2 * 2**30
_EVALUATION_WINDOW = 512
_PARALLEL_SHARES = 2  # how many are fetched from a store at a time
Batch = dict[str, tf.Tensor]
Decoded = dict[tuple[int, Preprocessing], tf.Tensor]  # resized images, by their content
# AutoGraph would rewrite every function that a `map` reaches, which takes seconds at each start.
_no_autograph = tf.autograph.experimental.do_not_convert


class FeatureRows(Protocol):
    """Gives a float32 row for each example, as an array does."""

    shape: tuple[int, ...]

    def __getitem__(self, ids: np.ndarray) -> np.ndarray: ...


class Pipeline:
    """Makes a split's batches, with the same bits whether images are cached or streamed."""

    # If each example's features are set, batches hold them in place of the images.
    features: FeatureRows | None = None

    def __init__(
        self, examples: Examples, resolved: TrainDataset, decoded: Decoded | None = None
    ) -> None:
        self.examples = examples
        self.options = resolved
        self.extras: dict[str, np.ndarray] = {}  # more arrays to batch, with a row for each example
        self._decoded_cache = {} if decoded is None else decoded
        self.preprocessing = in_tensorflow(resolved)
        is_small = (
            len(examples) * math.prod(self.preprocessing.shape) * self.preprocessing.dtype.itemsize
            <= CACHE_BYTES
        )
        self._caches_images = examples.is_encoded and (
            is_small if resolved.cache is None else resolved.cache
        )

    @_no_autograph
    def for_training(
        self,
        context: tf.distribute.InputContext,
        *,
        seed: int,
        batch: int,
        first_step: int,
        stages: Sequence[DataStage] = (),
    ) -> tf.data.Dataset:
        """Returns endless training batches of `images`, `labels` and `keys`, from `first_step`.

        `keys` holds each example's random key. `mixing.mix` may add more entries.
        """
        augmenter = self.options.augmenter
        positions = _positions(context, batch)
        block = BLOCK if self.examples.shards else 1
        order = Order(
            seed, self.examples.strata(), batch, block, self.options.sampling == "balanced"
        )

        def make_window(steps: tf.Tensor, examples: tf.Tensor) -> Batch:
            keys = fold(step_key(seed, steps)[:, None, None], positions)
            window = {"ids": tf.gather(examples, positions, axis=1), "keys": keys}
            return window | {"draws": draw(keys)} if min_crop_area else window

        def crop(image: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
            return as_bytes(
                self.preprocessing.crop_of(image, lambda sides: choose(sides, draws, min_crop_area))
            )

        def finish(share: Batch) -> Batch:
            if "images" in share:
                images = transforms.augment(share["images"], share["keys"], augmenter)
                share = mixing.mix(share | {"images": images}, augmenter)
            return share | {"keys": tf.bitcast(share["keys"], tf.int32)}

        min_crop_area = getattr(augmenter, "resized_crop", None) or 0.0
        default_crop = RandomCrop(transforms.crop_draws, transforms.random_crop)
        draw, choose = self.preprocessing.random_crop() or default_crop
        stages = stages or [DataStage(self.examples.members())]
        windows = staged_windows(order, stages, first_step).map(make_window)
        return self._batches(windows, positions, finish, crop if min_crop_area else None)

    @_no_autograph
    def for_evaluation(self, context: tf.distribute.InputContext, *, batch: int) -> tf.data.Dataset:
        """Returns `images` and `labels` in order, then repeats the last example as padding."""
        positions = _positions(context, batch)

        def make_window(steps: tf.Tensor) -> Batch:
            ids = steps[:, None, None] * batch + tf.cast(positions, tf.int64)
            return {"ids": tf.minimum(ids, len(self.examples) - 1)}

        windows = tf.data.Dataset.counter().batch(-(-_EVALUATION_WINDOW // batch)).map(make_window)
        return self._batches(windows, positions, lambda share: share)

    def _batches(
        self,
        windows: tf.data.Dataset,
        positions: np.ndarray,
        finish: Callable[[Batch], Batch],
        crop: Callable[[tf.Tensor, tf.Tensor], tf.Tensor] | None = None,
    ) -> tf.data.Dataset:
        """Loads and preprocesses the examples in `windows`, and applies `finish` to each share.

        A window has `ids` of shape [steps, this worker's replicas, examples], and the `draws` that
        `crop` needs.
        """
        size = positions.shape[1]
        threads = usable_cpus()
        if self.features is not None:
            return self._feature_batches(windows, size, finish)
        with tf.device("CPU"):
            rows = self._per_example_tensors()
            checksums = self._checksums
            # Full-size or float images take too much memory, so the encoded files are cached.
            is_large = crop or not self.preprocessing.is_standard
            keeps_files = bool(is_large and self.options.cache and self.examples.is_encoded)
            if keeps_files:
                stored = self._load_all(lambda data: data)
            else:
                stored = self._decoded if self._caches_images and not crop else self._stored
        is_pixels = stored.dtype in (tf.uint8, tf.float32)
        reads_files = not (is_pixels or keeps_files)

        def add_labels(share: Batch) -> Batch:
            ids = share.pop("ids")
            gathered = {
                name: cast_for_device(tf.gather(values, ids)) for name, values in rows.items()
            }
            return (
                share | gathered | ({"checksums": tf.gather(checksums, ids)} if reads_files else {})
            )

        def load(example: Batch) -> Batch:
            image = example["images"]
            image = self._encoded(image, example.pop("checksums")) if reads_files else image
            image = (
                crop(image, example.pop("draws")) if crop else self.preprocessing.from_bytes(image)
            )
            return example | {"images": image}

        def finish_share(share: Batch) -> Batch:
            is_raw = not (crop or self.examples.is_encoded)
            pixels = self.preprocessing.from_pixels(share["images"]) if is_raw else share["images"]
            share = {
                name: tf.ensure_shape(values, [size, *values.shape[1:]])
                for name, values in share.items()
            }
            return finish(
                share | {"images": tf.ensure_shape(pixels, [size, *self.preprocessing.shape])}
            )

        shares = self._fetch_shares(stored, windows).map(add_labels)
        if crop or not is_pixels:
            shares = shares.unbatch().map(load, threads).batch(size, drop_remainder=True)
        # `repeat` tells tf.distribute that there is no last batch, so that shapes stay static.
        return _without_autotune(
            shares.map(finish_share, min(threads, 8)).repeat().prefetch(2 * len(positions))
        )

    def _feature_batches(
        self, windows: tf.data.Dataset, size: int, finish: Callable[[Batch], Batch]
    ) -> tf.data.Dataset:
        features = self.features  # The features may be on disk, and too large for a graph constant.
        assert features is not None
        with tf.device("CPU"):
            others = self._per_example_tensors()

        def fetch(share: Batch) -> Batch:
            share = {name: tf.ensure_shape(values, [size]) for name, values in share.items()}
            ids = share.pop("ids")
            rows = tf.numpy_function(features.__getitem__, [ids], tf.float32, stateful=False)
            rows = tf.ensure_shape(rows, [size, *features.shape[1:]])
            gathered = {
                name: cast_for_device(tf.gather(values, ids)) for name, values in others.items()
            }
            return finish(share | gathered | {"features": rows})

        return _without_autotune(windows.unbatch().unbatch().map(fetch).repeat().prefetch(2))

    def _per_example_tensors(self) -> Batch:
        return {
            name: tf.constant(values)
            for name, values in {"labels": self.examples.labels, **self.extras}.items()
        }

    @functools.cached_property
    def _stored(self) -> tf.Tensor:
        """Returns `Examples.images` as a tensor: pixels, file paths or places in shards."""
        return tf.constant(self.examples.images)

    @functools.cached_property
    def _checksums(self) -> tf.Tensor:
        return tf.constant(self.examples.facts["checksum"])

    @functools.cached_property
    def _decoded(self) -> tf.Tensor:
        """Returns all resized images. Pipelines with equal data and preprocessing share them."""
        key = (digest(self.examples.facts["digest"].tobytes()), self.preprocessing)
        if key not in self._decoded_cache:
            self._decoded_cache[key] = self._load_all(self.preprocessing.from_bytes)
        return self._decoded_cache[key]

    def _load_all(self, convert: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        whole = self._converted_files(convert).batch(len(self.examples), drop_remainder=True)
        return _without_autotune(whole).get_single_element()

    @_no_autograph
    def _converted_files(self, convert: Callable[[tf.Tensor], tf.Tensor]) -> tf.data.Dataset:
        """Returns a dataset of `convert` applied to each example's encoded file, in order."""
        ids = tf.data.Dataset.range(len(self.examples)).batch(_EVALUATION_WINDOW)
        windows = ids.map(lambda window: {"ids": window[None, None]})
        items = self._fetch_shares(self._stored, windows).unbatch()
        checksums = self._checksums

        def load(example: Batch) -> tf.Tensor:
            return convert(self._encoded(example["images"], tf.gather(checksums, example["ids"])))

        return items.map(load, usable_cpus())

    def _fetch_shares(self, stored: tf.Tensor, windows: tf.data.Dataset) -> tf.data.Dataset:
        """Splits the windows into shares, and adds `images`: pixels, paths or encoded files."""
        shards = self.examples.shards
        if not (shards and stored.dtype == tf.int64):
            shares = windows.unbatch().unbatch()
            if self._reads_in_python and stored is self._stored:
                return shares.map(self._with_files, _PARALLEL_SHARES)
            return shares.map(lambda share: share | {"images": tf.gather(stored, share["ids"])})

        def read(window: Batch) -> tuple[tf.Tensor, Batch]:
            records, rows = shards.read(stored, window["ids"])
            return records, window | {"images": rows}

        def shares_of(records: tf.Tensor, window: Batch) -> tf.data.Dataset:
            shares = tf.data.Dataset.from_tensor_slices(window).unbatch()
            return shares.map(
                lambda share: share | {"images": shards.images(records, share["images"])}
            )

        return windows.map(read).prefetch(1).flat_map(shares_of)

    @functools.cached_property
    def _reads_in_python(self) -> bool:
        """Tells whether the examples are files on a store that TensorFlow has no client for."""
        if self.examples.shards or not self.examples.is_encoded:
            return False
        urls = (os.fsdecode(path) for path in self.examples.images if b"://" in path)
        return not all(map(is_read_by_tensorflow, urls))

    def _with_files(self, share: Batch) -> Batch:
        """Adds the share's encoded files, which are fetched many at a time, and checked."""

        def read(ids: np.ndarray) -> list[bytes]:
            return in_parallel(lambda one: unchanged_files_of(self.examples, one)[0], ids[:, None])

        return share | {"images": in_graph.fetch(read, [share["ids"]])}

    def _encoded(self, item: tf.Tensor, expected: tf.Tensor) -> tf.Tensor:
        """Returns an image's bytes, and fails if they no longer have the `expected` checksum."""
        if self._reads_in_python:
            return item
        data = item if self.examples.shards else tf.io.read_file(item)
        name = os.fsencode(self.examples.origin) if self.examples.shards else item
        checksum = tf.raw_ops.StringToHashBucketFast(input=data, num_buckets=CHECKSUM_BUCKETS)
        is_same = tf.equal(expected, 0) | tf.equal(checksum, expected)
        with tf.control_dependencies([tf.raw_ops.Assert(condition=is_same, data=[CHANGED, name])]):
            return tf.identity(data)


def make_pipelines(
    datasets: Datasets, splits: Mapping[str, Examples], decoded: Decoded
) -> dict[str, Pipeline]:
    """Returns a pipeline for each split. They keep their resized images in `decoded`."""

    def options(split: str) -> TrainDataset:
        cache = getattr(datasets, split).cache
        return datasets.train if cache is None else datasets.train.replace(cache=cache)

    return {name: Pipeline(examples, options(name), decoded) for name, examples in splits.items()}


def cast_for_device(labels: tf.Tensor) -> tf.Tensor:
    """Casts all but int32 to float32, since a TPU has no float64 and few kernels for int8."""
    return labels if labels.dtype == tf.int32 else tf.cast(labels, tf.float32)


def _positions(context: tf.distribute.InputContext, batch: int) -> np.ndarray:
    """Returns the positions in the global batch that this worker fills: [replicas, examples]."""
    size = context.get_per_replica_batch_size(batch)
    by_worker = np.arange(batch, dtype=np.int32).reshape(context.num_input_pipelines, -1, size)
    return by_worker[context.input_pipeline_id]


def _without_autotune(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Turns off autotuning, which delays the end of an iterator by up to several seconds."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.inject_prefetch = False
    return dataset.with_options(options)
