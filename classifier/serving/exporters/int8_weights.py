"""Stores a model's larger kernels as int8, while all of its arithmetic stays in float32.

Small kernels, such as the first layer's and the depthwise kernels, suffer most from quantization
and save the least space. So they stay in float32. If the answers still change, the exporters try
again with a higher minimum kernel size.
"""

from typing import Any, NamedTuple

import flatbuffers
import numpy as np

MIN_KERNEL_SIZES = (2**10, 2**12, 2**14)  # in elements, in the order in which they are tried


def describe(min_size: int) -> str:
    """Names what is quantized at this minimum kernel size, for `Converted.quantization`."""
    return "weights" if min_size == MIN_KERNEL_SIZES[0] else f"kernels of {min_size:,}+ values"


class QuantizedKernel(NamedTuple):
    """Holds a kernel as int8 `values`, which give the original when multiplied by `scales`."""

    values: np.ndarray
    scales: np.ndarray


def quantize(kernel: np.ndarray, axis: int) -> QuantizedKernel:
    """Quantizes a kernel symmetrically, with one scale for each output channel along `axis`."""
    other_axes = tuple(np.delete(np.arange(kernel.ndim), axis))
    scales = np.maximum(np.abs(kernel).max(other_axes, keepdims=True), 1e-30) / 127
    return QuantizedKernel((kernel / scales).round().astype(np.int8), scales)


def quantize_litert(float_model: bytes, min_size: int) -> bytes:
    """Returns a LiteRT model whose kernels of at least `min_size` elements are stored as int8.

    Each such kernel gets a DEQUANTIZE operator, which the runtime folds when it loads the model.
    The converter's own int8 mode is not used, because it also quantizes each layer's input.
    """
    from ai_edge_litert import schema_py_generated as schema

    model = schema.ModelT.InitFromPackedBuf(float_model)
    builtins = schema.BuiltinOperator
    output_axes = {builtins.CONV_2D: 0, builtins.DEPTHWISE_CONV_2D: 3, builtins.FULLY_CONNECTED: 0}
    code = schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = builtins.DEQUANTIZE
    code.version = 5  # the first version that supports per-channel scales
    model.operatorCodes.append(code)
    graph = model.subgraphs[0]
    for operator in list(graph.operators):
        axis = output_axes.get(model.operatorCodes[operator.opcodeIndex].builtinCode)
        kernel = None if axis is None else graph.tensors[operator.inputs[1]]
        if kernel is None or kernel.type != schema.TensorType.FLOAT32:
            continue
        data = model.buffers[kernel.buffer].data
        if data is not None and len(data) >= 4 * min_size:
            dequantize = schema.OperatorT()
            dequantize.opcodeIndex = len(model.operatorCodes) - 1
            dequantize.inputs = [len(graph.tensors)]
            dequantize.outputs = [operator.inputs[1]]
            graph.tensors.append(_move_to_int8(schema, model, kernel, axis or 0))
            graph.operators.insert(0, dequantize)
    in_use = {tensor.buffer for subgraph in model.subgraphs for tensor in subgraph.tensors}
    in_use |= {entry.buffer for entry in model.metadata or ()}
    for index in set(range(len(model.buffers))) - in_use:
        model.buffers[index].data = None
    builder = flatbuffers.Builder(len(float_model))
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _move_to_int8(schema: Any, model: Any, kernel: Any, axis: int) -> Any:
    """Returns a new tensor with the kernel's values in int8, and detaches `kernel`'s data."""
    values = np.frombuffer(model.buffers[kernel.buffer].data, "<f4").reshape(kernel.shape)
    rounded, scales = quantize(values, axis)
    buffer = schema.BufferT()
    buffer.data = rounded.view(np.uint8).ravel()
    tensor = schema.TensorT()
    tensor.shape = kernel.shape
    tensor.type = schema.TensorType.INT8
    tensor.name = b"int8 kernel"
    tensor.quantization = schema.QuantizationParametersT()
    tensor.quantization.scale = scales.ravel()
    tensor.quantization.quantizedDimension = axis
    tensor.quantization.zeroPoint = np.zeros(scales.size, np.int64)
    tensor.buffer = len(model.buffers)
    kernel.buffer = 0  # buffer 0 is always empty
    model.buffers.append(buffer)
    return tensor
