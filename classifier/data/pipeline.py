"""Examples to batches. Each worker builds, and decodes, only the shares of its own replicas."""

import functools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from classifier.config.dataset import Augmenter
from classifier.data.augment import augment
from classifier.data.examples import Examples
from classifier.data.order import training_order
from classifier.data.preprocess import Preprocessing
from classifier.runtime.hardware import usable_cpus
from classifier.runtime.randomness import fold, step_key

CACHE_BYTES = 2 * 2**30
Batch = dict[str, tf.Tensor]


class Pipeline:
    """Batches are the same bits whether the images are kept in memory or streamed."""

    def __init__(
        self, examples: Examples, preprocessing: Preprocessing, cache: bool | None
    ) -> None:
        self.examples = examples
        self.preprocessing = preprocessing
        is_small = len(examples) * math.prod(preprocessing.shape) <= CACHE_BYTES
        self._caches = examples.is_files and (is_small if cache is None else cache)

    def for_training(
        self,
        context: tf.distribute.InputContext,
        *,
        seed: int,
        batch: int,
        first_step: int,
        augmenter: Augmenter,
    ) -> tf.data.Dataset:
        """Endless `images`, `labels` and `keys`: each example's own randomness."""

        def describe(step: tf.Tensor, examples: tf.Tensor, positions: tf.Tensor) -> Batch:
            return {
                "ids": tf.gather(examples, positions),
                "keys": fold(step_key(seed, step), positions),
            }

        def finish(share: Batch) -> Batch:
            images = augment(share["images"], share["keys"], augmenter)
            return share | {"images": images, "keys": tf.bitcast(share["keys"], tf.int32)}

        order = training_order(seed, len(self.examples), batch, first_step)
        return self._batches(order, describe, finish, batch, context)

    def for_evaluation(self, context: tf.distribute.InputContext, *, batch: int) -> tf.data.Dataset:
        """`images` and `labels` in order, then the last example without end, as padding."""

        def describe(step: tf.Tensor, positions: tf.Tensor) -> Batch:
            ids = step * batch + tf.cast(positions, tf.int64)
            return {"ids": tf.minimum(ids, len(self.examples) - 1)}

        order = tf.data.Dataset.zip((tf.data.Dataset.counter(),))
        return self._batches(order, describe, lambda share: share, batch, context)

    def _batches(
        self,
        order: tf.data.Dataset,
        describe: Callable[..., Batch],
        finish: Callable[[Batch], Batch],
        batch: int,
        context: tf.distribute.InputContext,
    ) -> tf.data.Dataset:
        size = context.get_per_replica_batch_size(batch)
        by_worker = np.arange(batch, dtype=np.int32).reshape(context.num_input_pipelines, -1, size)
        positions = by_worker[context.input_pipeline_id]
        with tf.device("CPU"):
            labels, images = tf.constant(self.examples.labels), self._images
        threads = usable_cpus()

        def gather(share: Batch) -> Batch:
            ids = share.pop("ids")
            return share | {"images": tf.gather(images, ids), "labels": tf.gather(labels, ids)}

        def fit(share: Batch) -> Batch:
            pixels = self.preprocessing.from_pixels(share["images"])
            return finish(share | {"images": tf.ensure_shape(pixels, [size, None, None, None])})

        shares = order.map(lambda *step: describe(*step, positions)).unbatch().map(gather)
        if images.dtype == tf.string:
            shares = (
                shares.unbatch()
                .map(lambda one: one | {"images": self._load(one["images"])}, threads)
                .batch(size, drop_remainder=True)
            )
        # `repeat` tells tf.distribute that there is no last batch, so that shapes stay static.
        return _untuned(shares.map(fit, min(threads, 4)).repeat().prefetch(2 * len(positions)))

    @functools.cached_property
    def _images(self) -> tf.Tensor:
        stored = tf.constant(self.examples.images)
        if not self._caches:
            return stored
        loaded = tf.data.Dataset.from_tensor_slices(stored).map(self._load, usable_cpus())
        return _untuned(loaded.batch(len(stored), drop_remainder=True)).get_single_element()

    def _load(self, path: tf.Tensor) -> tf.Tensor:
        return self.preprocessing.from_bytes(tf.io.read_file(path))


def _untuned(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """An iterator with the autotuner on ends only when that next wakes, up to seconds later."""
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.inject_prefetch = False
    return dataset.with_options(options)
