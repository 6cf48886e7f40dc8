"""Which examples make up a step: a function of the seed and the step, so a resume is a seek."""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from classifier.runtime.randomness import fold

WINDOW_BLOCKS = 256


@dataclasses.dataclass(frozen=True)
class Order:
    """A pass permutes blocks of consecutive examples, then shuffles within windows of blocks.

    It leaves out the examples that don't fill a batch: other ones each time. Only balancing, or a
    set that is smaller than one batch, puts an example twice in a pass.
    """

    seed: int
    labels: np.ndarray
    batch: int
    block: int = 1  # more where reading is sequential
    is_balanced: bool = False

    @property
    def window_steps(self) -> int:
        return -(-self.block * WINDOW_BLOCKS // self.batch)

    def windows(self, first_step: int) -> tf.data.Dataset:
        """(steps [N], their examples [N, batch]) for each window, without end."""
        count, length = len(self.labels), self.window_steps
        steps_per_pass = max(count // self.batch, 1)

        def windows_of(data_pass: tf.Tensor) -> tf.data.Dataset:
            order = tf.gather(self._pass(data_pass), tf.range(steps_per_pass * self.batch) % count)
            rows = tf.reshape(order, [-1, self.batch])
            steps = data_pass * steps_per_pass + tf.range(steps_per_pass, dtype=tf.int64)
            done = tf.maximum(first_step - steps[0], 0)

            def window(start: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
                span = slice(tf.maximum(start, done), start + length)
                return steps[span], rows[span]

            return tf.data.Dataset.range(done // length * length, steps_per_pass, length).map(
                window
            )

        return tf.data.Dataset.counter(first_step // steps_per_pass).flat_map(windows_of)

    def _pass(self, data_pass: tf.Tensor) -> tf.Tensor:
        places = tf.range(len(self.labels))
        order = _sorted_by(places // self.block, fold(self.seed, "order", data_pass), places)
        if self.block > 1:
            window = tf.cast(places // (self.window_steps * self.batch), tf.int64)
            ranks = tf.cast(fold(self.seed, "window", data_pass, places), tf.int64)
            order = tf.gather(order, tf.argsort(window * 2**32 + ranks))
        return tf.gather(self._balanced(data_pass), order) if self.is_balanced else order

    def _balanced(self, data_pass: tf.Tensor) -> tf.Tensor:
        """A draw an example, from each class in turn. A class is used up before it repeats."""
        count = len(self.labels)
        sizes = np.unique(self.labels, return_counts=True)[1]
        ranks = tf.cast(fold(self.seed, "balance", tf.range(count)), tf.int64)
        members = tf.argsort(self.labels.astype(np.int64) * 2**32 + ranks)
        draws = data_pass * count + tf.range(count, dtype=tf.int64)
        turn = draws % len(sizes)
        within = draws // len(sizes) % tf.gather(sizes, turn)
        return tf.sort(tf.gather(members, tf.gather(np.cumsum(sizes) - sizes, turn) + within))


@dataclasses.dataclass(frozen=True)
class DataStage:
    """Until its end, each step takes an equal batch from each of these sets of examples."""

    members: list[np.ndarray]
    end: int | None = None
    is_labelled: bool = True


def staged_windows(whole: Order, stages: Sequence[DataStage], first_step: int) -> tf.data.Dataset:
    """As `whole.windows`. The sets take turns along the batch, and each has an order of its own."""
    if len(stages) == len(stages[0].members) == 1:
        return whole.windows(first_step)

    def rows(stage: DataStage, ids: np.ndarray, number: int, done: int) -> tf.data.Dataset:
        order = dataclasses.replace(
            whole,
            seed=int(fold(whole.seed, "environment", number)),
            labels=whole.labels[ids],
            batch=whole.batch // len(stage.members),
            is_balanced=whole.is_balanced and stage.is_labelled,
        )
        return order.windows(done).map(lambda _, at: tf.gather(ids.astype(np.int32), at)).unbatch()

    datasets, start, sets = [], 0, 0
    for stage in stages:
        end = None if stage is stages[-1] else stage.end
        if end is None or first_step < end:
            done = max(first_step - start, 0)
            each = (rows(stage, ids, n, done) for n, ids in enumerate(stage.members, sets))
            zipped = tf.data.Dataset.zip(tuple(each))
            batches = zipped.map(lambda *shares: tf.reshape(tf.stack(shares, 1), [whole.batch]))
            datasets.append(batches.take(end - start - done) if end else batches)
        start, sets = end or 0, sets + len(stage.members)
    chained = functools.reduce(tf.data.Dataset.concatenate, datasets)
    return chained.enumerate(first_step).batch(whole.window_steps)


def _sorted_by(groups: tf.Tensor, key: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """The places, with their groups in a random order. `fold` is a bijection, so none tie."""
    ranks = tf.cast(tf.bitcast(fold(key, groups), tf.int32), tf.int64)
    return tf.argsort(ranks * 2**31 + tf.cast(places, tf.int64))
