"""The two ways to compute a batch's features: ONNX Runtime on a CPU, and else TensorFlow."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from classifier.data.images.preprocess import Preprocessing
from classifier.models.inference import graph
from classifier.models.inference.session import Session, Written, onnx_runtime
from classifier.models.network import Network
from classifier.planning.plan import network_of
from classifier.runs.spec import RunSpec
from classifier.runtime import hardware

Worker = Callable[[np.ndarray, np.ndarray], np.ndarray]  # of images, and which of them are wanted


class Engine(NamedTuple):
    """Describes one way. Each of its workers has a batch under way."""

    name: str
    start: Callable[[], Sequence[Worker]]


def engine_for(spec: RunSpec, network: Network, precision: str) -> Engine:
    """ONNX Runtime has no bfloat16 on a CPU, and TensorFlow no int8."""
    preprocessing = Preprocessing.of(spec.config.train_dataset)
    if precision != "bfloat16" and not hardware.local_gpus() and graph.can_write(network):
        name = f"onnxruntime {onnx_runtime().__version__}"
        return Engine(name, functools.partial(_in_onnx, network, preprocessing, precision))
    start = functools.partial(_in_tensorflow, spec, network, preprocessing, precision)
    return Engine("tensorflow", start)


def written_for(
    network: Network, outputs: Sequence[str], preprocessing: Preprocessing, in_int8: bool = False
) -> Written:
    dtype = preprocessing.dtype.as_numpy_dtype
    return graph.write(network, outputs, dtype, preprocessing.mean, preprocessing.std, in_int8)


def _in_onnx(network: Network, preprocessing: Preprocessing, precision: str) -> list[Worker]:
    """A core has its images to itself. A large one's maps then stay in its cache."""
    session = Session(written_for(network, ["features"], preprocessing, precision == "int8"))
    is_alone = precision == "int8" or preprocessing.shape[0] * preprocessing.shape[1] > 150**2

    def compute(images: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        if not is_alone:
            return session(images)["features"][wanted]
        return np.concatenate([session(one)["features"] for one in images[wanted, None]])

    return [compute] * hardware.usable_cpus()


def _in_tensorflow(
    spec: RunSpec, network: Network, preprocessing: Preprocessing, precision: str
) -> list[Worker]:
    """Two batches on a CPU keep its cores busy between layers."""
    is_users = bool(spec.config.model.import_path)
    if precision == "bfloat16" and not is_users:
        weights, network = network.model.get_weights(), network_of(spec, precision)
        network.model.set_weights(weights)
    backbone = network.halves[0]

    @functools.cache
    def worker_on(device: str) -> Worker:
        def compute(images: tf.Tensor) -> tf.Tensor:
            with tf.device(device):
                found = backbone(preprocessing.normalize(images), training=False)
                return tf.cast(found, tf.float32)

        shape = (batch_for(preprocessing), *preprocessing.shape)
        function = tf.function(compute, autograph=is_users)
        traced = function.get_concrete_function(tf.TensorSpec(shape, preprocessing.dtype))
        return lambda images, wanted: traced(tf.constant(images)).numpy()[wanted]

    return list(map(worker_on, hardware.local_gpus() or ["/device:CPU:0"] * 2))


def batch_for(preprocessing: Preprocessing) -> int:
    area = preprocessing.shape[0] * preprocessing.shape[1]
    return 32 if hardware.local_gpus() or area <= 64**2 else 8 if area <= 150**2 else 4
