"""Converts named arrays or variables to and from TensorFlow checkpoint files, all in memory."""

from __future__ import annotations

import contextlib
import math
import uuid
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from classifier.runtime.hardware import local_cpu
from classifier.runtime.startup import tf

Tensors = dict[str, np.ndarray]
WEIGHTS = ("model/", "average/")  # the name prefixes of the tensors that inference needs
SHARD_BYTES = 8 * 2**20
_MAX_SHARDS = 16
_PREFIX = "state"
INDEX = f"{_PREFIX}.index"


def encode(
    tensors: Mapping[str, np.ndarray | tf.Variable],
    check: Callable[[str, np.ndarray], None] = lambda name, value: None,
) -> dict[str, bytes]:
    """Returns the checkpoint files for these tensors, by file name.

    `check` is called with each tensor's name and value. Shards are saved one at a time, because
    TensorFlow holds five copies of whatever it is saving.
    """

    def read(name: str) -> tf.Tensor:
        value = tensors[name]
        array = value.numpy() if isinstance(value, tf.Variable) else value
        check(name, array)
        return tf.constant(array)

    with _in_memory_folder() as folder, tf.device(local_cpu()):
        shards = _split_into_shards(tensors)
        contents = []
        for number, names in enumerate(shards):
            tf.raw_ops.SaveV2(
                prefix=f"{folder}/{number}",
                tensor_names=names,
                shape_and_slices=[""] * len(names),
                tensors=[read(name) for name in names],
            )
            path = f"{folder}/{number}.data-00000-of-00001"
            contents.append(tf.io.read_file(path).numpy())
            tf.io.gfile.remove(path)
            tf.io.write_file(path, "")  # The merge only renames this file, so it may be empty.
        tf.raw_ops.MergeV2Checkpoints(
            checkpoint_prefixes=[f"{folder}/{number}" for number in range(len(shards))],
            destination_prefix=f"{folder}/{_PREFIX}",
            delete_old_dirs=False,
        )
        index = tf.io.read_file(f"{folder}/{_PREFIX}.index").numpy()
    files = {
        f"{_PREFIX}.data-{number:05d}-of-{len(shards):05d}": data
        for number, data in enumerate(contents)
    }
    # The `checkpoint` file lets `tf.train.load_checkpoint` accept the folder's path.
    pointer = f'model_checkpoint_path: "{_PREFIX}"\n'.encode()
    return files | {INDEX: index, "checkpoint": pointer}


def _split_into_shards(tensors: Mapping[str, np.ndarray | tf.Variable]) -> list[list[str]]:
    sizes = {
        name: math.prod(value.shape) * tf.as_dtype(value.dtype).size
        for name, value in tensors.items()
    }
    shard_bytes = max(SHARD_BYTES, sum(sizes.values()) // _MAX_SHARDS)
    shards: list[list[str]] = [[]]
    size = 0
    for name in tensors:
        if size >= shard_bytes:
            shards.append([])
            size = 0
        shards[-1].append(name)
        size += sizes[name]
    return shards


def decode(files: Mapping[str, bytes], *prefixes: str) -> Tensors:
    """Returns the tensors in the checkpoint files. `prefixes`, if given, filter them by name."""
    with _in_memory_folder() as folder:
        for name, data in files.items():
            with tf.io.gfile.GFile(f"{folder}/{name}", "wb") as file:
                file.write(data)
        reader = tf.compat.v1.train.NewCheckpointReader(f"{folder}/{_PREFIX}")
        names = [
            name for name in reader.get_variable_to_shape_map() if name.startswith(prefixes or "")
        ]
        return {name: np.asarray(reader.get_tensor(name)) for name in names}


def inference_weights(tensors: Tensors) -> Tensors:
    """Returns the weights to evaluate and export, preferring their moving averages if saved."""
    names = [key.removeprefix("model/") for key in tensors if key.startswith("model/")]
    return {name: tensors.get(f"average/{name}", tensors[f"model/{name}"]) for name in names}


@contextlib.contextmanager
def _in_memory_folder() -> Iterator[str]:
    folder = f"ram://{uuid.uuid4().hex}"
    try:
        yield folder
    finally:
        for path in tf.io.gfile.glob(f"{folder}/*"):
            tf.io.gfile.remove(path)
