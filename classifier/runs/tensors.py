"""Named arrays to the files of a TensorFlow checkpoint, and back, without touching a disk."""

import contextlib
import uuid
from collections.abc import Iterator, Mapping

import numpy as np
import tensorflow as tf

from classifier.runtime.hardware import local_cpu

Tensors = dict[str, np.ndarray]
_PREFIX = "state"


def encode(tensors: Tensors) -> dict[str, bytes]:
    with _scratch() as folder, tf.device(local_cpu()):
        tf.raw_ops.SaveV2(
            prefix=f"{folder}/{_PREFIX}",
            tensor_names=list(tensors),
            shape_and_slices=[""] * len(tensors),
            tensors=[tf.constant(value) for value in tensors.values()],
        )
        files = {}
        for name in sorted(tf.io.gfile.listdir(folder)):
            with tf.io.gfile.GFile(f"{folder}/{name}", "rb") as file:
                files[name] = file.read()
    # With this, `tf.train.load_checkpoint` takes the folder's path.
    return files | {"checkpoint": f'model_checkpoint_path: "{_PREFIX}"\n'.encode()}


def decode(files: Mapping[str, bytes]) -> Tensors:
    with _scratch() as folder:
        for name, data in files.items():
            with tf.io.gfile.GFile(f"{folder}/{name}", "wb") as file:
                file.write(data)
        reader = tf.compat.v1.train.NewCheckpointReader(f"{folder}/{_PREFIX}")
        return {
            name: np.asarray(reader.get_tensor(name)) for name in reader.get_variable_to_shape_map()
        }


def inference_weights(tensors: Tensors) -> Tensors:
    """The weights that are evaluated and exported: the averaged ones, where there are any."""
    names = [key.removeprefix("model/") for key in tensors if key.startswith("model/")]
    return {name: tensors.get(f"average/{name}", tensors[f"model/{name}"]) for name in names}


@contextlib.contextmanager
def _scratch() -> Iterator[str]:
    folder = f"ram://{uuid.uuid4().hex}"
    try:
        yield folder
    finally:
        for path in tf.io.gfile.glob(f"{folder}/*"):
            tf.io.gfile.remove(path)
