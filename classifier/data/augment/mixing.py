"""Implements Mixup (Zhang et al. 2018) and CutMix (Yun et al. 2019).

Each example is mixed with its neighbour, at position i XOR 1, so that the pairs don't depend on the
number of replicas.
"""

import numpy as np
import tensorflow as tf

from classifier.config.augmenter import Augmenter
from classifier.data.augment.transforms import rectangles
from classifier.runtime.randomness import fold, for_each_key, uniform

_QUANTILES = 4096


def mix(batch: dict[str, tf.Tensor], options: Augmenter) -> dict[str, tf.Tensor]:
    """Mixes a replica's images in pairs, and adds `other_labels` and `own_shares` to the batch.

    `own_shares` is the fraction of each mixed image that comes from the example itself.
    """
    if not options.mixes:
        return batch
    images = tf.cast(batch["images"], tf.float32)
    keys = fold(batch["keys"], "mix")
    neighbours = np.arange(images.shape[0]) ^ 1
    masks = []
    if alpha := getattr(options, "mixup", None):
        masks.append(
            tf.ones(images.shape[1:3]) * draw_beta(fold(keys, "mixup"), alpha, alpha)[:, None, None]
        )
    if alpha := getattr(options, "cutmix", None):
        side = for_each_key(lambda k: tf.sqrt(1 - draw_beta(fold(k, "cutmix"), alpha, alpha)), keys)
        masks.append(1 - tf.cast(rectangles(keys, images.shape[1:3], side, side), tf.float32))
    own_weights = tf.where(uniform(fold(keys, "kind"))[:, None, None] < 0.5, masks[0], masks[-1])
    mixed = own_weights[..., None] * images + (1 - own_weights[..., None]) * tf.gather(
        images, neighbours
    )
    return batch | {
        "images": tf.saturate_cast(tf.round(mixed), tf.uint8),
        "other_labels": tf.gather(batch["labels"], neighbours),
        "own_shares": tf.reduce_mean(own_weights, axis=(1, 2)),
    }


def draw_beta(keys: tf.Tensor, alpha: float, beta: float) -> tf.Tensor:
    """Samples Beta(alpha, beta) once for each key.

    It uses a table of quantiles, because TensorFlow's sampler takes only one seed for a whole
    batch.
    """
    from scipy.special import betaincinv

    quantiles = betaincinv(alpha, beta, (np.arange(_QUANTILES) + 0.5) / _QUANTILES)
    return tf.gather(quantiles.astype(np.float32), tf.cast(uniform(keys) * _QUANTILES, tf.int32))
