"""A trained model with its preprocessing and class names: what is exported, and what predicts."""

import tensorflow as tf

from classifier.data.preprocess import Preprocessing
from classifier.models.factory import build_network, inference_logits, named_weights
from classifier.models.weights import load_weights
from classifier.runs.checkpoints import Checkpoint
from classifier.runs.record import Record
from classifier.runs.tensors import inference_weights

Outputs = dict[str, tf.Tensor]


class Served:
    def __init__(self, record: Record, checkpoint: Checkpoint) -> None:
        self.class_names, self._model = record.class_names, record.config.model
        self.preprocessing = Preprocessing.of(record.config.train_dataset)
        self.network = build_network(
            record.config.model, self.preprocessing.shape, len(self.class_names)
        )
        load_weights(self.network, inference_weights(checkpoint.weights), checkpoint.path)
        files = tf.TensorSpec([None], tf.string, "image_bytes")
        pixels = tf.TensorSpec([None] * 4, tf.uint8, "images")
        is_users = bool(self._model.import_path)  # only then may a layer use `if` on a tensor
        self.serve_bytes = tf.function(self._serve_bytes, [files], autograph=is_users)
        self.serve_pixels = tf.function(self._serve_pixels, [pixels], autograph=is_users)

    def module(self) -> tf.Module:
        """With the variables, but not the Keras model around them, which loading would need."""
        module = tf.Module()
        module.weights = named_weights(self.network)
        module.serve_bytes, module.serve_pixels = self.serve_bytes, self.serve_pixels
        return module

    def probabilities(self, images: tf.Tensor) -> tf.Tensor:
        """Of images that have been resized."""
        images = self.preprocessing.normalize(images)
        return tf.nn.softmax(inference_logits(self.network, images, self._model))

    def _serve_bytes(self, image_bytes: tf.Tensor) -> Outputs:
        image = tf.TensorSpec(self.preprocessing.shape, self.preprocessing.dtype)
        images = tf.map_fn(self.preprocessing.from_bytes, image_bytes, fn_output_signature=image)
        return self._classify(images)

    def _serve_pixels(self, images: tf.Tensor) -> Outputs:
        return self._classify(self.preprocessing.from_pixels(images))

    def _classify(self, images: tf.Tensor) -> Outputs:
        probabilities = self.probabilities(images)
        class_id = tf.argmax(probabilities, axis=1)
        names = [name.encode(errors="replace") for name in self.class_names]
        return {
            "probabilities": probabilities,
            "class_id": class_id,
            "class_name": tf.gather(names, class_id),
        }
