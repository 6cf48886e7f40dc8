"""Named arrays or variables to the files of a TensorFlow checkpoint, and back, all in memory."""

from __future__ import annotations

import contextlib
import math
import uuid
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from classifier.runtime.hardware import local_cpu
from classifier.runtime.startup import tf

Tensors = dict[str, np.ndarray]
WEIGHTS = ("model/", "average/")  # the names of all that inference needs begin so
SHARD_BYTES = 8 * 2**20
_MOST_SHARDS = 16
_PREFIX = "state"
INDEX = f"{_PREFIX}.index"


def encode(
    tensors: Mapping[str, np.ndarray | tf.Variable],
    check: Callable[[str, np.ndarray], None] = lambda name, value: None,
) -> dict[str, bytes]:
    """A shard at a time, since TensorFlow holds five copies of what it saves."""

    def read(name: str) -> tf.Tensor:
        value = tensors[name]
        check(name, array := value.numpy() if isinstance(value, tf.Variable) else value)
        return tf.constant(array)

    with _scratch() as folder, tf.device(local_cpu()):
        shards, contents = _shards(tensors), []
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
            tf.io.write_file(path, "")  # the merge only renames it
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
    # With `checkpoint`, `tf.train.load_checkpoint` takes the folder's path.
    pointer = f'model_checkpoint_path: "{_PREFIX}"\n'.encode()
    return files | {INDEX: index, "checkpoint": pointer}


def _shards(tensors: Mapping[str, np.ndarray | tf.Variable]) -> list[list[str]]:
    sizes = {name: math.prod(v.shape) * tf.as_dtype(v.dtype).size for name, v in tensors.items()}
    most = max(SHARD_BYTES, sum(sizes.values()) // _MOST_SHARDS)
    shards, size = [list[str]()], 0
    for name in tensors:
        if size >= most:
            shards.append([])
            size = 0
        shards[-1].append(name)
        size += sizes[name]
    return shards


def decode(files: Mapping[str, bytes], *prefixes: str) -> Tensors:
    with _scratch() as folder:
        for name, data in files.items():
            with tf.io.gfile.GFile(f"{folder}/{name}", "wb") as file:
                file.write(data)
        reader = tf.compat.v1.train.NewCheckpointReader(f"{folder}/{_PREFIX}")
        names = [n for n in reader.get_variable_to_shape_map() if n.startswith(prefixes or "")]
        return {name: np.asarray(reader.get_tensor(name)) for name in names}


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
