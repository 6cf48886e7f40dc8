"""Notices that a user's model function has changed since a run was trained with it.

Weights fit any model of the same shapes, so an edited activation would go unnoticed. A run
therefore records what its model computes from fixed weights and images. Unlike a hash of the
source, that survives a reformatting, an edit elsewhere in the file, and a new version of Keras.
"""

import math
import re

import numpy as np
import tensorflow as tf

from classifier.config.experiment import ExperimentConfig
from classifier.data.images.preprocessing import Preprocessing
from classifier.errors import UserError
from classifier.models.factory import build_network
from classifier.models.keras_engine import start_devices
from classifier.runs.spec import RunSpec
from classifier.runtime import hardware, settings

_TOLERANCE = 0.01  # of the largest logit, which is far above any difference between machines
_SMALLEST_LOGIT = 1e-28  # Near float32's underflow, machines do differ.


def probe_logits(config: ExperimentConfig, outputs: int) -> list[list[float]] | None:
    """Returns the logits of two fixed images under fixed weights, or None if they are random.

    Runs store these numbers, so the images and the weights must never change.
    """
    start_devices()
    preprocessing = Preprocessing.of(config.train_dataset)
    random = np.random.RandomState(0)  # NumPy never changes this generator's numbers.
    pixels = random.randint(0, 256, (2, *preprocessing.shape)) / 255
    images = ((pixels - preprocessing.mean) / preprocessing.std).astype(np.float32)
    with tf.device(hardware.local_cpu()), settings.exact_float32():
        network = build_network(config.model, preprocessing.shape, outputs, seed=config.seed)
        for name, weight in network.weights.items():
            if weight.dtype.is_floating:
                weight.assign(_fixed_value(name, weight.shape.as_list(), random))
        first, again = (np.nan_to_num(network.infer(tf.constant(images))) for _ in range(2))
    return first.tolist() if _agree(first, again) else None


def require_same_model(spec: RunSpec, run_name: str) -> None:
    """Raises a UserError if the run's model function now builds a model that computes otherwise."""
    if not spec.probe_logits:
        return
    recorded = np.array(spec.probe_logits)
    found = probe_logits(spec.config, recorded.shape[1])
    if not (found and _agree(recorded, np.array(found))):
        raise UserError(
            f"model.name: {spec.config.model.name} has changed since {run_name} was trained with "
            "it. Restore the function, and give the new model another name and model_dir. The "
            "run's exports still work."
        )


def _agree(expected: np.ndarray, found: np.ndarray) -> bool:
    scale = max(np.abs(expected).max(), _SMALLEST_LOGIT)
    return bool(np.abs(found - expected).max() <= _TOLERANCE * scale)


def _fixed_value(name: str, shape: list[int], random: np.random.RandomState) -> np.ndarray:
    """Returns values that carry a signal through a deep network: scaled kernels, and no biases."""
    if len(shape) < 2:
        return np.full(shape, bool(re.search("gamma|variance|scale", name)), np.float32)
    inputs = math.prod(shape[:2] if "depthwise" in name else shape[:-1])
    return (random.standard_normal(shape) / math.sqrt(inputs)).astype(np.float32)
