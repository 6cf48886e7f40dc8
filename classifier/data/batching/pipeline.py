"""Examples to batches. Each worker builds, and decodes, only the shares of its own replicas."""

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

from classifier.config.dataset import Datasets, TrainDataset
from classifier.data.augment import mixing, transforms
from classifier.data.batching.order import DataStage, Order, staged_windows
from classifier.data.examples import CHECKSUM_BUCKETS, Examples, digest
from classifier.data.images.preprocessing import Preprocessing
from classifier.data.images.tf_preprocessing import RandomCrop, as_bytes, in_tensorflow
from classifier.data.sources.shards import BLOCK
from classifier.runtime.failures import CHANGED
from classifier.runtime.hardware import usable_cpus
from classifier.runtime.randomness import fold, step_key

CACHE_BYTES = 2 * 2**30
_EVALUATION_WINDOW = 512
Batch = dict[str, tf.Tensor]
Decoded = dict[tuple[int, Preprocessing], tf.Tensor]  # resized images, by their content
# AutoGraph would rewrite every function that a `map` reaches, which takes seconds at each start.
_as_written = tf.autograph.experimental.do_not_convert


class Pipeline:
    """Makes a split's batches, with the same bits whether images are kept or streamed."""

    features: np.ndarray | None = None  # of each example; once set, batches hold them, not images

    def __init__(
        self, examples: Examples, resolved: TrainDataset, decoded: Decoded | None = None
    ) -> None:
        self.examples, self.options = examples, resolved
        self.extras: dict[str, np.ndarray] = {}  # rows that go with each example, by name
        self._shared = {} if decoded is None else decoded
        self.preprocessing = in_tensorflow(resolved)
        is_small = (
            len(examples) * math.prod(self.preprocessing.shape) * self.preprocessing.dtype.itemsize
            <= CACHE_BYTES
        )
        self._caches = examples.is_encoded and (
            is_small if resolved.cache is None else resolved.cache
        )

    @_as_written
    def for_training(
        self,
        context: tf.distribute.InputContext,
        *,
        seed: int,
        batch: int,
        first_step: int,
        stages: Sequence[DataStage] = (),
    ) -> tf.data.Dataset:
        """Endless `images`, `labels` and `keys` (each example's randomness); see `mixing` too."""
        augmenter, positions = self.options.augmenter, _positions(context, batch)
        block = BLOCK if self.examples.shards else 1
        order = Order(
            seed, self.examples.strata(), batch, block, self.options.sampling == "balanced"
        )

        def describe(steps: tf.Tensor, examples: tf.Tensor) -> Batch:
            keys = fold(step_key(seed, steps)[:, None, None], positions)
            window = {"ids": tf.gather(examples, positions, axis=1), "keys": keys}
            return window | {"draws": draw(keys)} if area else window

        def crop(image: tf.Tensor, draws: tf.Tensor) -> tf.Tensor:
            return as_bytes(self.preprocessing.crop_of(image, lambda s: choose(s, draws, area)))

        def finish(share: Batch) -> Batch:
            if "images" in share:
                images = transforms.augment(share["images"], share["keys"], augmenter)
                share = mixing.mix(share | {"images": images}, augmenter)
            return share | {"keys": tf.bitcast(share["keys"], tf.int32)}

        area = getattr(augmenter, "resized_crop", None) or 0.0
        usual_crop = RandomCrop(transforms.crop_draws, transforms.random_crop)
        draw, choose = self.preprocessing.random_crop() or usual_crop
        stages = stages or [DataStage(self.examples.members())]
        windows = staged_windows(order, stages, first_step).map(describe)
        return self._batches(windows, positions, finish, crop if area else None)

    @_as_written
    def for_evaluation(self, context: tf.distribute.InputContext, *, batch: int) -> tf.data.Dataset:
        """`images` and `labels` in order, then the last example without end, as padding."""
        positions = _positions(context, batch)

        def describe(steps: tf.Tensor) -> Batch:
            ids = steps[:, None, None] * batch + tf.cast(positions, tf.int64)
            return {"ids": tf.minimum(ids, len(self.examples) - 1)}

        windows = tf.data.Dataset.counter().batch(-(-_EVALUATION_WINDOW // batch)).map(describe)
        return self._batches(windows, positions, lambda share: share)

    def _batches(
        self,
        windows: tf.data.Dataset,
        positions: np.ndarray,
        finish: Callable[[Batch], Batch],
        crop: Callable[[tf.Tensor, tf.Tensor], tf.Tensor] | None = None,
    ) -> tf.data.Dataset:
        """`windows` has `ids` [steps, this worker's replicas, examples], and `draws` for `crop`."""
        size, threads = positions.shape[1], usable_cpus()
        if self.features is not None:
            return self._feature_batches(windows, size, finish)
        with tf.device("CPU"):
            rows, checksums = self._rows(), self._checksums
            is_large = crop or not self.preprocessing.is_standard  # once decoded
            keeps_files = bool(is_large and self.options.cache and self.examples.is_encoded)
            if keeps_files:
                stored = self._loaded(lambda data: data)
            else:
                stored = self._decoded if self._caches and not crop else self._stored
        is_pixels = stored.dtype in (tf.uint8, tf.float32)
        reads_files = not (is_pixels or keeps_files)

        def label(share: Batch) -> Batch:
            ids = share.pop("ids")
            found = {name: on_device(tf.gather(values, ids)) for name, values in rows.items()}
            return share | found | ({"checksums": tf.gather(checksums, ids)} if reads_files else {})

        def load(one: Batch) -> Batch:
            image = one["images"]
            image = self._encoded(image, one.pop("checksums")) if reads_files else image
            image = crop(image, one.pop("draws")) if crop else self.preprocessing.from_bytes(image)
            return one | {"images": image}

        def fit(share: Batch) -> Batch:
            is_raw = not (crop or self.examples.is_encoded)
            pixels = self.preprocessing.from_pixels(share["images"]) if is_raw else share["images"]
            share = {name: tf.ensure_shape(v, [size, *v.shape[1:]]) for name, v in share.items()}
            return finish(
                share | {"images": tf.ensure_shape(pixels, [size, *self.preprocessing.shape])}
            )

        shares = self._fetched(stored, windows).map(label)
        if crop or not is_pixels:
            shares = shares.unbatch().map(load, threads).batch(size, drop_remainder=True)
        # `repeat` tells tf.distribute that there is no last batch, so that shapes stay static.
        return _untuned(shares.map(fit, min(threads, 8)).repeat().prefetch(2 * len(positions)))

    def _feature_batches(
        self, windows: tf.data.Dataset, size: int, finish: Callable[[Batch], Batch]
    ) -> tf.data.Dataset:
        features = self.features  # which may be on a disk, and larger than any constant
        assert features is not None
        with tf.device("CPU"):
            others = self._rows()

        def fetch(share: Batch) -> Batch:
            share = {name: tf.ensure_shape(values, [size]) for name, values in share.items()}
            ids = share.pop("ids")
            rows = tf.numpy_function(features.__getitem__, [ids], tf.float32, stateful=False)
            rows = tf.ensure_shape(rows, [size, *features.shape[1:]])
            found = {name: on_device(tf.gather(values, ids)) for name, values in others.items()}
            return finish(share | found | {"features": rows})

        return _untuned(windows.unbatch().unbatch().map(fetch).repeat().prefetch(2))

    def _rows(self) -> Batch:
        return {
            k: tf.constant(x) for k, x in {"labels": self.examples.labels, **self.extras}.items()
        }

    @functools.cached_property
    def _stored(self) -> tf.Tensor:
        return tf.constant(self.examples.images)

    @functools.cached_property
    def _checksums(self) -> tf.Tensor:
        return tf.constant(self.examples.facts["checksum"])

    @functools.cached_property
    def _decoded(self) -> tf.Tensor:
        key = (digest(self.examples.facts["digest"].tobytes()), self.preprocessing)
        if key not in self._shared:
            self._shared[key] = self._loaded(self.preprocessing.from_bytes)
        return self._shared[key]

    def _loaded(self, convert: Callable[[tf.Tensor], tf.Tensor]) -> tf.Tensor:
        whole = self._files(convert).batch(len(self.examples), drop_remainder=True)
        return _untuned(whole).get_single_element()

    @_as_written
    def _files(self, convert: Callable[[tf.Tensor], tf.Tensor]) -> tf.data.Dataset:
        """What `convert` makes of each example's file."""
        ids = tf.data.Dataset.range(len(self.examples)).batch(_EVALUATION_WINDOW)
        windows = ids.map(lambda window: {"ids": window[None, None]})
        items = self._fetched(self._stored, windows).unbatch()
        checksums = self._checksums

        def load(one: Batch) -> tf.Tensor:
            return convert(self._encoded(one["images"], tf.gather(checksums, one["ids"])))

        return items.map(load, usable_cpus())

    def _fetched(self, stored: tf.Tensor, windows: tf.data.Dataset) -> tf.data.Dataset:
        """Each replica's share of each step, with `images`: pixels, paths, or encoded files."""
        shards = self.examples.shards
        if not (shards and stored.dtype == tf.int64):
            shares = windows.unbatch().unbatch()
            return shares.map(lambda share: share | {"images": tf.gather(stored, share["ids"])})

        def read(window: Batch) -> tuple[tf.Tensor, Batch]:
            records, rows = shards.read(stored, window["ids"])
            return records, window | {"images": rows}

        def shares_of(records: tf.Tensor, window: Batch) -> tf.data.Dataset:
            shares = tf.data.Dataset.from_tensor_slices(window).unbatch()
            return shares.map(lambda s: s | {"images": shards.images(records, s["images"])})

        return windows.map(read).prefetch(1).flat_map(shares_of)

    def _encoded(self, item: tf.Tensor, expected: tf.Tensor) -> tf.Tensor:
        """The image's bytes, if they are still those that were indexed."""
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


def on_device(labels: tf.Tensor) -> tf.Tensor:
    """A TPU has no float64, and few kernels for int8."""
    return labels if labels.dtype == tf.int32 else tf.cast(labels, tf.float32)


def _positions(context: tf.distribute.InputContext, batch: int) -> np.ndarray:
    """The places in the global batch of each of this worker's replicas."""
    size = context.get_per_replica_batch_size(batch)
    by_worker = np.arange(batch, dtype=np.int32).reshape(context.num_input_pipelines, -1, size)
    return by_worker[context.input_pipeline_id]


def _untuned(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """An iterator with the autotuner on ends only when that next wakes, up to seconds later."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.inject_prefetch = False
    return dataset.with_options(options)
