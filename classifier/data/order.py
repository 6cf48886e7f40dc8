"""Which examples make up a step: a function of the seed and the step, so a resume is a seek."""

import tensorflow as tf

from classifier.runtime.randomness import fold


def permutation(seed: int, data_pass: tf.Tensor, count: int) -> tf.Tensor:
    """The order of one pass over the data. `fold` is a bijection, so no two examples tie."""
    ranks = fold(seed, "order", data_pass, tf.range(count))
    return tf.argsort(tf.bitcast(ranks, tf.int32))


def training_order(seed: int, count: int, batch: int, first_step: int) -> tf.data.Dataset:
    """(step, the examples of its global batch), without end.

    A pass leaves out the examples that don't fill a batch: other ones each time. Only a set that
    is smaller than one batch has an example twice in a pass.
    """
    steps_per_pass = max(count // batch, 1)

    def batches(data_pass: tf.Tensor) -> tf.data.Dataset:
        order = permutation(seed, data_pass, count)
        rows = tf.reshape(tf.gather(order, tf.range(steps_per_pass * batch) % count), [-1, batch])
        steps = data_pass * steps_per_pass + tf.range(steps_per_pass, dtype=tf.int64)
        done = tf.maximum(first_step - steps[0], 0)
        return tf.data.Dataset.from_tensor_slices((steps[done:], rows[done:]))

    return tf.data.Dataset.counter(first_step // steps_per_pass).flat_map(batches)
