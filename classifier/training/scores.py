"""What training and evaluation measure of each example."""

import tensorflow as tf


def cross_entropy(logits: tf.Tensor, targets: tf.Tensor, smoothing: float = 0.0) -> tf.Tensor:
    """A row of `targets` is each class's share, times the example's weight."""
    if smoothing:
        targets = (1 - smoothing) * targets + smoothing * tf.reduce_mean(targets, 1, keepdims=True)
    return -tf.reduce_sum(targets * tf.nn.log_softmax(logits), axis=1)


def hits(logits: tf.Tensor, labels: tf.Tensor) -> list[tf.Tensor]:
    """1 where the label is the first choice, and among the first five. Ties go as in argmax."""
    classes = logits.shape[-1]
    own = tf.reduce_sum(logits * tf.one_hot(labels, classes), axis=1, keepdims=True)
    is_ahead = (logits > own) | ((logits == own) & (tf.range(classes) < labels[:, None]))
    rank = tf.reduce_sum(tf.cast(is_ahead, tf.int32), axis=1)
    return [tf.cast(rank < top, tf.float32) for top in (1, 5)]
