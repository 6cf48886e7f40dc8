"""A trained model with its preprocessing and class names: what is exported, and what predicts."""

import dataclasses
import functools

import tensorflow as tf

from classifier.data.images.decode import only_8_bits
from classifier.data.images.preprocess import Preprocessing
from classifier.data.images.resizer import Resizer
from classifier.evaluation.decisions import Decisions
from classifier.evaluation.engines import written_for
from classifier.models.inference import graph
from classifier.models.network import pooled
from classifier.models.weights import load_pretrained, load_weights
from classifier.planning.plan import network_of
from classifier.planning.pretrained import Pretrained
from classifier.runs.checkpoints import Checkpoint
from classifier.runs.spec import RunSpec
from classifier.serving.direct import Direct


class ServedModel:
    """Puts a checkpoint's network between its preprocessing and its decisions."""

    def __init__(
        self, spec: RunSpec, source: Checkpoint | Pretrained, decisions: Decisions
    ) -> None:
        self.spec, self.decisions, self.task = spec, decisions, decisions.task
        self.network, self._options = network_of(spec), spec.config.model
        self.preprocessing = Preprocessing.of(spec.config.train_dataset)
        if isinstance(source, Pretrained):
            load_pretrained(self.network, source.weights, source.path, may_keep_head=True)
        else:
            load_weights(self.network, source.weights, source.path)
        files = tf.TensorSpec([None], tf.string, "image_bytes")
        pixels = tf.TensorSpec([None] * 4, tf.uint8, "images")
        is_users = bool(self._options.import_path)  # only then may a layer use `if` on a tensor
        self.serve_bytes = tf.function(self._serve_bytes, [files], autograph=is_users)
        self.serve_pixels = tf.function(self._serve_pixels, [pixels], autograph=is_users)
        self.serve_features = tf.function(self._serve_features, [files], autograph=is_users)

    def module(self) -> tf.Module:
        """With the variables, but not the Keras model around them, which loading would need."""
        module = tf.Module()
        module.weights = dict(self.network.weights)
        module.serve_bytes, module.serve_pixels = self.serve_bytes, self.serve_pixels
        return module

    @functools.cached_property
    def direct(self) -> Direct | None:
        """None for a network with layers that only TensorFlow can run."""
        if not graph.can_write(self.network):
            return None
        written = written_for(self.network, ["features", "logits"], self.preprocessing)
        resize = Resizer(dataclasses.asdict(self.preprocessing))
        return Direct(written, resize, self._options.average_flips, self.decisions)

    def outputs(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        """Those that are numbers, of images that have been resized."""
        images, flips = self.preprocessing.normalize(images), self._options.average_flips
        if self.decisions.bank is None:
            return self.decisions.outputs(self.network.infer(images, flips), None)
        return self.decisions.outputs(*self.network.infer_with_features(images, flips))

    def _signature(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        """oneDNN's convolution with batch norm is far quicker on two images than on one."""
        count = tf.shape(images)[0]
        if self.network.batch_norms:
            images = tf.concat([images, images[: tf.cast(tf.equal(count, 1), tf.int32)]], 0)
        return self.decisions.with_texts({k: x[:count] for k, x in self.outputs(images).items()})

    def _resized(self, image_bytes: tf.Tensor) -> tf.Tensor:
        def resized(file: tf.Tensor) -> tf.Tensor:
            is_scaled_before = bool(self.preprocessing.value_range)
            return self.preprocessing.from_bytes(only_8_bits(file) if is_scaled_before else file)

        image = tf.TensorSpec(self.preprocessing.shape, self.preprocessing.dtype)
        return tf.map_fn(resized, image_bytes, fn_output_signature=image)

    def _serve_bytes(self, image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
        return self._signature(self._resized(image_bytes))

    def _serve_features(self, image_bytes: tf.Tensor) -> tf.Tensor:
        images = self.preprocessing.normalize(self._resized(image_bytes))
        return pooled(self.network.halves[0](images, training=False))

    def _serve_pixels(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        return self._signature(self.preprocessing.from_pixels(images))
