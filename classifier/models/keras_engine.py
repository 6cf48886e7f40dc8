"""Builds and runs networks in Keras, for `inference`, which imports this only when it has to.

That is on a GPU, for a network that ONNX Runtime cannot run, and for a network's first conversion.
"""

import contextlib
import functools
import hashlib
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from classifier.config.experiment import ExperimentConfig
from classifier.data.images.preprocessing import Preprocessing
from classifier.data.images.tf_preprocessing import in_tensorflow
from classifier.models import to_onnx
from classifier.models.factory import build_network
from classifier.models.network import Network
from classifier.models.records import NetworkFacts, NetworkOutputs, OnnxGraph, WeightsSource
from classifier.models.weights import load_pretrained, load_weights
from classifier.runtime import hardware, private, settings
from classifier.runtime.devices.strategy import one_device
from classifier.runtime.failures import explained_errors
from classifier.runtime.files import files_at


def load_network(config: ExperimentConfig, outputs: int, weights: WeightsSource) -> Network:
    start_devices()
    shape = Preprocessing.of(config.train_dataset).shape
    network = build_network(config.model, shape, outputs, task=config.task, seed=config.seed)
    if weights.is_pretrained:
        load_pretrained(network, weights.read(), weights.source, may_keep_head=True)
    else:
        load_weights(network, weights.read(), weights.source)
    return network


def facts_of(network: Network) -> NetworkFacts:
    hasher = hashlib.sha256()
    for name, weight in network.weights.items():
        if name not in network.head:
            hasher.update(weight.numpy().tobytes())
    return NetworkFacts(
        backbone_digest=hasher.hexdigest(),
        feature_shape=None if network.features is None else tuple(network.features.shape[1:]),
        linear_head=tuple(network.head) if network.has_linear_head else None,
        parameters=network.model.count_params(),
        is_convertible=to_onnx.can_convert(network),
        other_shapes={name: x.shape[1:].as_list() for name, x in network.head_inputs.items()},
    )


def weights_of(network: Network) -> dict[str, np.ndarray]:
    return {name: weight.numpy() for name, weight in network.weights.items()}


def convert(network: Network, preprocessing: Preprocessing, precision: str) -> OnnxGraph:
    return to_onnx.convert(network, preprocessing, in_int8=precision == "int8")


class KerasEngine:
    """Implements `inference.engines.Engine`. It calls `network` only once it has work to do."""

    def __init__(
        self, network: Callable[[], Network], config: ExperimentConfig, precision: str
    ) -> None:
        start_devices()
        self._network, self._config, self._precision = network, config, precision
        self._preprocessing = in_tensorflow(config.train_dataset)
        self._is_users_model = bool(config.model.import_path)  # its layers may need AutoGraph
        # On a CPU, two batches at once keep the cores busy between layers.
        devices = hardware.local_gpus() or ["/device:CPU:0"] * 2
        self.parallel_batches, self._devices = len(devices), itertools.cycle(devices)
        self._traced, self._tracing = dict[tuple[str, int], Any](), threading.Lock()

    def describe(self) -> dict[str, object]:
        machine = hardware.describe(tf.distribute.get_strategy(), self._precision)
        return machine | hardware.versions() | {"xla": self._config.runtime.enable_xla}

    @contextlib.contextmanager
    def encoding(self) -> Iterator[None]:
        """Applies training's settings, since a run may train on the cached features."""
        runtime = self._config.runtime
        with (
            settings.for_training(deterministic=runtime.deterministic, xla=runtime.enable_xla),
            explained_errors(),
        ):
            yield

    def features(
        self, images: np.ndarray, is_wanted: np.ndarray, names: Sequence[str]
    ) -> dict[str, np.ndarray]:
        with self._tracing:
            key = (next(self._devices), len(images))
            if key not in self._traced:
                self._traced[key] = self._trace_backbone(*key)
        outputs = self._traced[key](tf.constant(images))
        return {name: outputs[name].numpy()[is_wanted] for name in names}

    def outputs(self, images: np.ndarray) -> NetworkOutputs:
        count = len(images)
        # oneDNN's convolution with batch norm is far quicker on two images than on one.
        if count == 1 and self._network().batch_norms:
            images = np.concatenate([images, images])
        with settings.exact_float32(), explained_errors():
            logits, features = self._whole_network(tf.constant(images))
        return NetworkOutputs(
            logits.numpy()[:count], None if features is None else features.numpy()[:count]
        )

    @functools.cached_property
    def _whole_network(self) -> Callable[[tf.Tensor], Any]:
        network = self._network()

        def run(images: tf.Tensor) -> Any:
            normalised = self._preprocessing.normalize(images)
            if network.features is None:
                return network.infer(normalised), None
            return network.infer_with_features(normalised, average_flips=False)

        return tf.function(run, [self._input(None)], autograph=self._is_users_model)

    @functools.cached_property
    def _backbone(self) -> Any:
        network = self._network()
        if self._precision == "bfloat16" and not self._is_users_model:
            weights, outputs = network.model.get_weights(), network.model.output.shape[1]
            shape = self._preprocessing.shape
            network = build_network(self._config.model, shape, outputs, precision="bfloat16")
            network.model.set_weights(weights)
        return network.backbone

    def _trace_backbone(self, device: str, batch_size: int) -> Any:
        backbone = self._backbone

        def run(images: tf.Tensor) -> dict[str, tf.Tensor]:
            with tf.device(device):
                outputs = backbone(self._preprocessing.normalize(images), training=False)
                return {name: tf.cast(values, tf.float32) for name, values in outputs.items()}

        function = tf.function(run, autograph=self._is_users_model)
        return function.get_concrete_function(self._input(batch_size))

    def _input(self, batch_size: int | None) -> tf.TensorSpec:
        return tf.TensorSpec((batch_size, *self._preprocessing.shape), self._preprocessing.dtype)


class LoadedExport(NamedTuple):
    """Holds a SavedModel's `serving_default` signature, and the weights that it names."""

    signature: Callable[[list[bytes]], dict[str, np.ndarray]]
    read_weights: Callable[[], Mapping[str, np.ndarray]]


def load_export(folder: str) -> LoadedExport | None:
    """Returns None if the SavedModel cannot be loaded."""
    start_devices()
    with files_at(folder).read_by_tensorflow(folder) as readable:
        try:
            model = tf.saved_model.load(readable)
        except Exception:  # each damaged file raises another kind of error
            return None

    @settings.exact_float32()
    def signature(files: list[bytes]) -> dict[str, np.ndarray]:
        outputs = model.signatures["serving_default"](image_bytes=tf.constant(files))
        return {name: values.numpy() for name, values in outputs.items()}

    def read_weights() -> dict[str, np.ndarray]:
        return {name: np.asarray(each) for name, each in getattr(model, "weights", {}).items()}

    return LoadedExport(signature, read_weights)


def start_devices() -> None:
    """Leaves the devices alone if a training job has already set them up."""
    if not private.devices_are_fixed():
        one_device()
