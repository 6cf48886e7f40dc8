"""`ServedModel`: a whole `Model` in TensorFlow operations, from which every export is made."""

import tensorflow as tf

from classifier.data.images.decode import only_8_bits
from classifier.data.images.tf_preprocessing import in_tensorflow
from classifier.inference.model import Model
from classifier.models.network import Network


class ServedModel:
    """Puts a model's Keras network between its preprocessing and its decisions."""

    def __init__(self, model: Model) -> None:
        self.spec, self.decisions, self.task = model.spec, model.decisions, model.task
        self.network: Network = model.network.keras()
        self.preprocessing = in_tensorflow(model.preprocessing)
        self._options = model.spec.config.model
        files = tf.TensorSpec([None], tf.string, "image_bytes")
        pixels = tf.TensorSpec([None] * 4, tf.uint8, "images")
        is_users = bool(self._options.import_path)  # only then may a layer use `if` on a tensor
        self.serve_bytes = tf.function(self._serve_bytes, [files], autograph=is_users)
        self.serve_pixels = tf.function(self._serve_pixels, [pixels], autograph=is_users)

    def module(self) -> tf.Module:
        """With the variables, but not the Keras model around them, which loading would need."""
        module = tf.Module()
        module.weights = dict(self.network.weights)
        module.serve_bytes, module.serve_pixels = self.serve_bytes, self.serve_pixels
        return module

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
        outputs = {name: values[:count] for name, values in self.outputs(images).items()}
        named = {
            name: tf.gather([text.encode(errors="replace") for text in texts], outputs[key])
            for key, (name, texts) in self.decisions.texts.items()
            if key in outputs
        }
        return outputs | named

    def _resized(self, image_bytes: tf.Tensor) -> tf.Tensor:
        def resized(file: tf.Tensor) -> tf.Tensor:
            is_scaled_before = bool(self.preprocessing.value_range)
            return self.preprocessing.from_bytes(only_8_bits(file) if is_scaled_before else file)

        image = tf.TensorSpec(self.preprocessing.shape, self.preprocessing.dtype)
        return tf.map_fn(resized, image_bytes, fn_output_signature=image)

    def _serve_bytes(self, image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
        return self._signature(self._resized(image_bytes))

    def _serve_pixels(self, images: tf.Tensor) -> dict[str, tf.Tensor]:
        return self._signature(self.preprocessing.from_pixels(images))
