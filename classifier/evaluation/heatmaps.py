"""Where in an image a network finds the evidence for its answer."""

import numpy as np
import tensorflow as tf
import tf_keras
from PIL import Image

from classifier.data.images.tf_preprocessing import TfPreprocessing
from classifier.models.network import Network
from classifier.tasks.base import Task

_BATCH = 4
_COLOURS = np.array([(0, 0, 90), (120, 20, 130), (240, 70, 20), (255, 240, 60)])  # cold to hot


class Heatmaps:
    """Makes Grad-CAM's maps (Selvaraju et al. 2017), or for a transformer, maps of its patches."""

    def __init__(self, network: Network, task: Task, preprocessing: TfPreprocessing) -> None:
        self.network, self.task, self.preprocessing = network, task, preprocessing
        with tf.init_scope():
            maps = list(network.token_maps[-2:]) or [network.feature_map]
            self._model = tf_keras.Model(network.model.input, [network.model.output, *maps])

    @staticmethod
    def can_explain(network: Network) -> bool:
        found = network.feature_map
        return bool(network.token_maps) or not (found is None or found is network.model.input)

    def of(self, images: np.ndarray) -> np.ndarray:
        """Of resized images: [N, rows, columns], from 0 to 1, as coarse as the network's map."""
        starts = range(0, len(images), _BATCH)
        heat = np.concatenate([self._heat(images[start : start + _BATCH]) for start in starts])
        heat = np.maximum(heat - np.maximum(heat.min((1, 2), keepdims=True), 0), 0)
        return heat / np.maximum(heat.max((1, 2), keepdims=True), 1e-30)

    def over_photo(self, heat: np.ndarray, height: int, width: int) -> np.ndarray:
        """Through the inverse of the crop or padding. What the model never saw is 0."""
        top, left, rows, columns = self.preprocessing.window(height, width)
        y, x = max(round(top), 0), max(round(left), 0)
        bottom, right = min(round(top + rows), height), min(round(left + columns), width)
        box = np.array([x - left, y - top, right - left, bottom - top]) / ([columns, rows] * 2)
        seen = Image.fromarray(heat).resize(
            (right - x, bottom - y),
            Image.Resampling.BILINEAR,
            tuple(box.clip(0, 1) * (heat.shape[::-1] * 2)),
        )
        return np.pad(np.asarray(seen), [(y, height - bottom), (x, width - right)])

    def _heat(self, images: np.ndarray) -> np.ndarray:
        normalised = self.preprocessing.normalize(images)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(normalised)
            logits, *maps = self._model(normalised, training=False)
            evidence = self.task.evidence(logits)
        pairs = list(zip(maps, tape.gradient(evidence, maps), strict=True))
        if not self.network.token_maps:
            ((values, slopes),) = pairs
            return tf.reduce_sum(values * tf.reduce_mean(slopes, (1, 2), keepdims=True), 3).numpy()
        # Each patch's own product: as the class token reads it, and as the head's mean does.
        heat = sum(tf.reduce_sum(values * slopes, 2)[:, 1:] for values, slopes in pairs)
        (grid,) = self.network.position_grids
        return tf.reshape(heat, [-1, *self.network.weights[grid].shape[:2]]).numpy()


def painted(pixels: np.ndarray, heat: np.ndarray) -> Image.Image:
    """An image, with its heatmap of the same size over it."""
    stops = np.linspace(0, 1, len(_COLOURS))
    colours = np.stack([np.interp(heat, stops, channel) for channel in _COLOURS.T], axis=2)
    return Image.fromarray((0.55 * pixels + 0.45 * colours).astype(np.uint8))
