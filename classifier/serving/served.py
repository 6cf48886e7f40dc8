"""Defines `ServedModel`: a whole `Model` as TensorFlow operations, the source of every export."""

import tensorflow as tf

from classifier.data.images.decode import only_8_bits
from classifier.data.images.tf_preprocessing import in_tensorflow
from classifier.inference.model import Model
from classifier.models.network import Network


class ServedModel:
    """Chains a model's preprocessing, Keras network and decisions into TensorFlow functions."""

    def __init__(self, model: Model) -> None:
        self.spec = model.spec
        self.decisions = model.decisions
        self.task = model.task
        self.network: Network = model.network.keras()
        self.preprocessing = in_tensorflow(model.preprocessing)
        self._options = model.spec.config.model
        files = tf.TensorSpec([None], tf.string, "image_bytes")
        pixels = tf.TensorSpec([None] * 4, tf.uint8, "images")
        # AutoGraph is needed only for a user's own model, which may use `if` on a tensor.
        self.needs_autograph = bool(self._options.import_path)
        # Both signatures call this one function, so the network is traced and saved only once.
        self._signature = tf.function(self._all_outputs, autograph=self.needs_autograph)
        self.serve_bytes = tf.function(self._serve_bytes, [files], autograph=self.needs_autograph)
        self.serve_pixels = tf.function(
            self._serve_pixels, [pixels], autograph=self.needs_autograph
        )

    def module(self) -> tf.Module:
        """Returns the module to save, which has the variables and the two serving functions.

        The Keras model itself is left out, so that loading the export does not need it.
        """
        module = tf.Module()
        module.weights = dict(self.network.weights)
        module.serve_bytes = self.serve_bytes
        module.serve_pixels = self.serve_pixels
        return module

    def outputs(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns the numeric outputs for a batch of images that are already resized."""
        images = self.preprocessing.normalize(images)
        flips = self._options.average_flips
        if self.decisions.bank is None:
            return self.decisions.outputs(self.network.infer(images, flips), None)
        return self.decisions.outputs(*self.network.infer_with_features(images, flips))

    def _all_outputs(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns all of the outputs, including the text outputs, for resized images."""
        count = tf.shape(images)[0]
        if self.network.batch_norms:
            # oneDNN's convolution with batch norm is far faster on two images than on one, so a
            # single image is duplicated.
            images = tf.concat([images, images[: tf.cast(tf.equal(count, 1), tf.int32)]], 0)
        outputs = {name: values[:count] for name, values in self.outputs(images).items()}
        text_outputs = {
            name: tf.gather([text.encode(errors="replace") for text in texts], outputs[key])
            for key, (name, texts) in self.decisions.texts.items()
            if key in outputs
        }
        return outputs | text_outputs

    def _resized(self, image_bytes: tf.Tensor) -> tf.Tensor:
        def resized(file: tf.Tensor) -> tf.Tensor:
            if self.preprocessing.value_range:  # the graph would scale a 16-bit PNG differently
                file = only_8_bits(file)
            return self.preprocessing.from_bytes(file)

        image_spec = tf.TensorSpec(self.preprocessing.shape, self.preprocessing.dtype)
        return tf.map_fn(resized, image_bytes, fn_output_signature=image_spec)

    def _serve_bytes(self, image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
        return self._signature(self._resized(image_bytes))

    def _serve_pixels(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        return self._signature(self.preprocessing.from_pixels(images))
