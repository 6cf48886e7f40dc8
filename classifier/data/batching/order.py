"""Chooses each step's examples from the seed and the step alone, so that a resume can seek."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from classifier.runtime.randomness import fold

WINDOW_BLOCKS = 256


@dataclasses.dataclass(frozen=True)
class Order:
    """Shuffles the examples for each pass over the data.

    A pass permutes blocks of consecutive examples, and then shuffles within windows of blocks. It
    drops the examples that don't fill a last batch, which differ from pass to pass. An example
    repeats within a pass only under class balancing, or if the data is smaller than one batch.
    """

    seed: int
    labels: np.ndarray
    batch: int
    block: int = 1  # consecutive examples in a block; above 1 where sequential reads are faster
    is_balanced: bool = False

    @property
    def window_steps(self) -> int:
        return -(-self.block * WINDOW_BLOCKS // self.batch)

    def windows(self, first_step: int) -> tf.data.Dataset:
        """Returns an endless dataset of windows: (step numbers [N], example ids [N, batch])."""
        count = len(self.labels)
        length = self.window_steps
        steps_per_pass = max(count // self.batch, 1)

        def windows_of(data_pass: tf.Tensor) -> tf.data.Dataset:
            order = tf.gather(
                self._shuffled_ids(data_pass), tf.range(steps_per_pass * self.batch) % count
            )
            rows = tf.reshape(order, [-1, self.batch])
            steps = data_pass * steps_per_pass + tf.range(steps_per_pass, dtype=tf.int64)
            steps_done = tf.maximum(first_step - steps[0], 0)

            def window(start: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                span = slice(tf.maximum(start, steps_done), start + length)
                return steps[span], rows[span]

            return tf.data.Dataset.range(steps_done // length * length, steps_per_pass, length).map(
                window
            )

        return tf.data.Dataset.counter(first_step // steps_per_pass).flat_map(windows_of)

    def _shuffled_ids(self, data_pass: tf.Tensor) -> tf.Tensor:
        positions = tf.range(len(self.labels))
        order = _shuffle_groups(
            positions // self.block, fold(self.seed, "order", data_pass), positions
        )
        if self.block > 1:
            window = tf.cast(positions // (self.window_steps * self.batch), tf.int64)
            ranks = tf.cast(fold(self.seed, "window", data_pass, positions), tf.int64)
            order = tf.gather(order, tf.argsort(window * 2**32 + ranks))
        return tf.gather(self._balanced_ids(data_pass), order) if self.is_balanced else order

    def _balanced_ids(self, data_pass: tf.Tensor) -> tf.Tensor:
        """Draws one pass of example ids from the classes in turn, and returns them sorted.

        All the examples of a class are used before any of them repeats.
        """
        count = len(self.labels)
        sizes = np.unique(self.labels, return_counts=True)[1]
        ranks = tf.cast(fold(self.seed, "balance", tf.range(count)), tf.int64)
        members = tf.argsort(self.labels.astype(np.int64) * 2**32 + ranks)
        draws = data_pass * count + tf.range(count, dtype=tf.int64)
        class_ids = draws % len(sizes)
        index_in_class = draws // len(sizes) % tf.gather(sizes, class_ids)
        return tf.sort(
            tf.gather(members, tf.gather(np.cumsum(sizes) - sizes, class_ids) + index_in_class)
        )


@dataclasses.dataclass(frozen=True)
class DataStage:
    """Describes a stage of training, in which each step draws equally from each set of ids."""

    members: list[np.ndarray]  # the sets of example ids
    end: int | None = None  # the step at which the next stage starts
    is_labelled: bool = True


def staged_windows(
    base_order: Order, stages: Sequence[DataStage], first_step: int
) -> tf.data.Dataset:
    """Returns windows as `Order.windows` does, drawn from each stage's sets of examples.

    The sets are interleaved along the batch, and each set is shuffled on its own.
    """
    if len(stages) == len(stages[0].members) == 1:
        return base_order.windows(first_step)

    def rows(stage: DataStage, ids: np.ndarray, number: int, steps_done: int) -> tf.data.Dataset:
        order = dataclasses.replace(
            base_order,
            seed=int(fold(base_order.seed, "environment", number)),
            labels=base_order.labels[ids],
            batch=base_order.batch // len(stage.members),
            is_balanced=base_order.is_balanced and stage.is_labelled,
        )
        return (
            order.windows(steps_done)
            .map(lambda _, indices: tf.gather(ids.astype(np.int32), indices))
            .unbatch()
        )

    datasets = []
    start = set_count = 0
    for stage in stages:
        end = None if stage is stages[-1] else stage.end
        if end is None or first_step < end:
            steps_done = max(first_step - start, 0)
            set_rows = (
                rows(stage, ids, number, steps_done)
                for number, ids in enumerate(stage.members, set_count)
            )
            zipped = tf.data.Dataset.zip(tuple(set_rows))
            batches = zipped.map(lambda *parts: tf.reshape(tf.stack(parts, 1), [base_order.batch]))
            datasets.append(batches.take(end - start - steps_done) if end else batches)
        start = end or 0
        set_count += len(stage.members)
    chained = functools.reduce(tf.data.Dataset.concatenate, datasets)
    return chained.enumerate(first_step).batch(base_order.window_steps)


def _shuffle_groups(groups: tf.Tensor, key: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
    """Returns the positions with their groups in random order. `fold` is a bijection: no ties."""
    ranks = tf.cast(tf.bitcast(fold(key, groups), tf.int32), tf.int64)
    return tf.argsort(ranks * 2**31 + tf.cast(positions, tf.int64))
