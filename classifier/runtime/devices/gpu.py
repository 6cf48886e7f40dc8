"""Finds the operations in a traced graph that a GPU would refuse, and works around some.

None of this needs a GPU.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf
import tf_keras

from classifier.runtime import private

# In TensorFlow 2.20, the GPU kernels of these operations raise an error under op determinism.
_NONDETERMINISTIC_OPS = {
    *("AdjustContrast", "AdjustContrastv2", "Bincount", "DenseBincount", "Timestamp"),
    *("CropAndResizeGradBoxes", "CropAndResizeGradImage", "ResizeNearestNeighborGrad"),
    *("Dilation2DBackpropFilter", "Dilation2DBackpropInput", "MaxPoolGradWithArgmax"),
    *("FakeQuantWithMinMaxVarsGradient", "FakeQuantWithMinMaxVarsPerChannelGradient"),
    *("SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"),
    "SparseTensorDenseMatMul",
}
# Under op determinism, XLA refuses to compile any cluster that contains one of these operations.
_NONDETERMINISTIC_XLA_OPS = {"MaxPoolGrad", "MaxPoolGradV2", "MaxPool3DGrad"}
_GPU_ALL_REDUCE_DTYPES = (tf.float16, tf.float32, tf.float64, tf.int64)


class Refusal(NamedTuple):
    """Names an operation that a GPU would not run as it is."""

    operation: str  # includes the dtypes if they are the reason
    node: str
    reason: str


def unfuse(norms: Iterable[tf_keras.layers.BatchNormalization]) -> None:
    """Turns off fused batch norm, whose kernel has no deterministic gradient for a frozen layer."""
    for layer in norms:
        layer.fused = False


def exclude_nondeterministic_from_xla(graph: tf.Graph) -> None:
    """Excludes from XLA the operations that it cannot compile under op determinism."""
    for operation in graph.get_operations():
        if operation.type in _NONDETERMINISTIC_XLA_OPS:
            private.keep_from_xla(operation)


def can_sum_between_workers(dtype: tf.DType) -> bool:
    return dtype in _GPU_ALL_REDUCE_DTYPES


def nodes_of(graph: tf.Graph) -> list[Any]:
    """Returns all of the graph's nodes, including those in loops, branches and called functions."""
    definition = graph.as_graph_def()
    return [*definition.node, *(node for f in definition.library.function for node in f.node_def)]


def refusals(nodes: Iterable[Any], *, deterministic: bool, xla: bool) -> Iterator[Refusal]:
    """Yields each node that a GPU cannot run, or that XLA cannot compile, with these settings."""
    for node in nodes:
        is_frozen_norm = node.op.startswith("FusedBatchNormGrad") and not node.attr["is_training"].b
        is_excluded_from_xla = "_XlaCompile" in node.attr and not node.attr["_XlaCompile"].b
        if not any(_supports_dtypes(kernel, node) for kernel in _gpu_kernels(node.op)):
            types = sorted(
                {tf.as_dtype(attr.type).name for attr in node.attr.values() if attr.type}
            )
            yield Refusal(f"{node.op}[{', '.join(types)}]", node.name, "has no GPU kernel")
        elif deterministic and (node.op in _NONDETERMINISTIC_OPS or is_frozen_norm):
            yield Refusal(node.op, node.name, "raises under runtime.deterministic")
        elif (
            deterministic
            and xla
            and node.op in _NONDETERMINISTIC_XLA_OPS
            and not is_excluded_from_xla
        ):
            yield Refusal(
                node.op, node.name, "keeps XLA from compiling under runtime.deterministic"
            )


@functools.cache
def _gpu_kernels(operation: str) -> list[Any]:
    """Returns the operation's GPU kernels, including `DEFAULT` kernels, which run on any device."""
    return [
        kernel
        for kernel in private.kernels_of(operation)
        if kernel.device_type in ("GPU", "DEFAULT")
    ]


def _supports_dtypes(kernel: Any, node: Any) -> bool:
    """Tells whether the node's dtypes satisfy all of the kernel's type constraints."""
    for constraint in kernel.constraint:
        value = node.attr[constraint.name]
        allowed = constraint.allowed_values.list
        if not set(filter(None, [value.type, *value.list.type])) <= set(allowed.type):
            return False
    return True
