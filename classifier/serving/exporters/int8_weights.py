"""Stores a model's larger kernels in int8, while all its arithmetic stays in float32.

A network's small kernels, such as the first and the depthwise ones, lose the most to rounding and
take the least room. So they stay in float32, and more of them do if the answers still change.
"""

from typing import Any

import flatbuffers
import numpy as np

SMALLEST_KERNELS = (2**10, 2**12, 2**14)  # the values that a kernel needs, in the order of trial


def described(smallest: int) -> str:
    return " weights" if smallest == SMALLEST_KERNELS[0] else f" kernels of {smallest:,}+ values"


def quantized(kernel: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the kernel in int8, and a scale for each output along `axis`."""
    others = tuple(np.delete(np.arange(kernel.ndim), axis))
    scales = np.maximum(np.abs(kernel).max(others, keepdims=True), 1e-30) / 127
    return (kernel / scales).round().astype(np.int8), scales


def in_litert(float_model: bytes, smallest: int) -> bytes:
    """Puts a DEQUANTIZE before each large kernel, which the runtime folds when it loads.

    The converter's own int8 weights would quantize each layer's input too.
    """
    from ai_edge_litert import schema_py_generated as schema

    model, kinds = schema.ModelT.InitFromPackedBuf(float_model), schema.BuiltinOperator
    output_axes = {kinds.CONV_2D: 0, kinds.DEPTHWISE_CONV_2D: 3, kinds.FULLY_CONNECTED: 0}
    code = schema.OperatorCodeT()
    code.builtinCode = code.deprecatedBuiltinCode = kinds.DEQUANTIZE
    code.version = 5  # the first with a scale for each channel
    model.operatorCodes.append(code)
    graph = model.subgraphs[0]
    for operator in list(graph.operators):
        axis = output_axes.get(model.operatorCodes[operator.opcodeIndex].builtinCode)
        kernel = None if axis is None else graph.tensors[operator.inputs[1]]
        if kernel is None or kernel.type != schema.TensorType.FLOAT32:
            continue
        data = model.buffers[kernel.buffer].data
        if data is not None and len(data) >= 4 * smallest:
            step = schema.OperatorT()
            step.opcodeIndex = len(model.operatorCodes) - 1
            step.inputs, step.outputs = [len(graph.tensors)], [operator.inputs[1]]
            graph.tensors.append(_move_to_int8(schema, model, kernel, axis or 0))
            graph.operators.insert(0, step)
    in_use = {tensor.buffer for each in model.subgraphs for tensor in each.tensors}
    in_use |= {entry.buffer for entry in model.metadata or ()}
    for index in set(range(len(model.buffers))) - in_use:
        model.buffers[index].data = None
    builder = flatbuffers.Builder(len(float_model))
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _move_to_int8(schema: Any, model: Any, kernel: Any, axis: int) -> Any:
    """Returns a new tensor with the kernel's values in int8, and leaves the kernel without any."""
    values = np.frombuffer(model.buffers[kernel.buffer].data, "<f4").reshape(kernel.shape)
    rounded, scales = quantized(values, axis)
    buffer, tensor = schema.BufferT(), schema.TensorT()
    buffer.data = rounded.view(np.uint8).ravel()
    tensor.shape, tensor.type, tensor.name = kernel.shape, schema.TensorType.INT8, b"int8 kernel"
    tensor.quantization = schema.QuantizationParametersT()
    tensor.quantization.scale, tensor.quantization.quantizedDimension = scales.ravel(), axis
    tensor.quantization.zeroPoint = np.zeros(scales.size, np.int64)
    tensor.buffer, kernel.buffer = len(model.buffers), 0  # buffer 0 is always empty
    model.buffers.append(buffer)
    return tensor
