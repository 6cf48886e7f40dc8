"""Computes heatmaps, which show where in an image a network finds evidence for its answer."""

import numpy as np
import tensorflow as tf
import tf_keras
from PIL import Image

from classifier.data.images.tf_preprocessing import TfPreprocessing
from classifier.models.network import Network
from classifier.tasks.base import Task

_BATCH_SIZE = 4
_COLOURS = np.array([(0, 0, 90), (120, 20, 130), (240, 70, 20), (255, 240, 60)])  # cold to hot


class Heatmaps:
    """Computes Grad-CAM heatmaps (Selvaraju et al. 2017), or per-patch maps for a transformer."""

    def __init__(self, network: Network, task: Task, preprocessing: TfPreprocessing) -> None:
        self.network = network
        self.task = task
        self.preprocessing = preprocessing
        with tf.init_scope():
            maps = list(network.token_maps) or [network.feature_map]
            self._model = tf_keras.Model(network.model.input, [network.model.output, *maps])

    @staticmethod
    def can_explain(network: Network) -> bool:
        """Tells whether the network has the patch tokens or feature map that a heatmap needs."""
        if network.token_maps:
            return True
        return network.feature_map is not None and network.feature_map is not network.model.input

    def compute(self, images: np.ndarray) -> np.ndarray:
        """Returns heatmaps [N, rows, columns], from 0 to 1, for images that are already resized.

        A heatmap has the resolution of the network's feature map.
        """
        starts = range(0, len(images), _BATCH_SIZE)
        maps = np.concatenate([self._raw_maps(images[i : i + _BATCH_SIZE]) for i in starts])
        maps = np.maximum(maps - np.maximum(maps.min((1, 2), keepdims=True), 0), 0)
        return maps / np.maximum(maps.max((1, 2), keepdims=True), 1e-30)

    def align_to_photo(self, heatmap: np.ndarray, height: int, width: int) -> np.ndarray:
        """Maps a heatmap onto the original photo of that size, by undoing the crop or padding.

        The parts of the photo that were cropped away get 0.
        """
        top, left, rows, columns = self.preprocessing.window(height, width)
        # These are the edges of the part of the model's window that lies inside the photo.
        y0 = max(round(top), 0)
        x0 = max(round(left), 0)
        y1 = min(round(top + rows), height)
        x1 = min(round(left + columns), width)
        box = np.array([x0 - left, y0 - top, x1 - left, y1 - top]) / [columns, rows, columns, rows]
        map_height, map_width = heatmap.shape
        visible = Image.fromarray(heatmap).resize(
            (x1 - x0, y1 - y0),
            Image.Resampling.BILINEAR,
            tuple(box.clip(0, 1) * (map_width, map_height, map_width, map_height)),
        )
        return np.pad(np.asarray(visible), [(y0, height - y1), (x0, width - x1)])

    def _raw_maps(self, images: np.ndarray) -> np.ndarray:
        """Returns the unnormalised heatmaps of one batch."""
        normalised = self.preprocessing.normalize(images)
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(normalised)
            logits, *activations = self._model(normalised, training=False)
            target = self.task.heatmap_target(logits)
        pairs = list(zip(activations, tape.gradient(target, activations), strict=True))
        if not self.network.token_maps:
            ((feature_map, gradients),) = pairs
            channel_weights = tf.reduce_mean(gradients, (1, 2), keepdims=True)
            return tf.reduce_sum(feature_map * channel_weights, 3).numpy()
        # Each patch scores its activation x gradient, summed over the map that the class token
        # last attends to, and the maps that the heads read.
        scores = sum(tf.reduce_sum(tokens * gradients, -1) for tokens, gradients in pairs)
        (grid,) = self.network.position_grids
        rows, columns, _ = self.network.weights[grid].shape
        of_patches = np.reshape(scores, (len(images), -1))[:, -rows * columns :]
        return of_patches.reshape(-1, rows, columns)


def overlay_heatmap(pixels: np.ndarray, heatmap: np.ndarray) -> Image.Image:
    """Blends a colour-mapped heatmap over an image of the same size."""
    stops = np.linspace(0, 1, len(_COLOURS))
    colours = np.stack([np.interp(heatmap, stops, channel) for channel in _COLOURS.T], axis=2)
    return Image.fromarray((0.55 * pixels + 0.45 * colours).astype(np.uint8))
