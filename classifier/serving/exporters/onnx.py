"""Exports to ONNX. The model takes uint8 images of any size, and has the SavedModel's outputs."""

import importlib
import json
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import tensorflow as tf
import tf2onnx
from onnx import helper, numpy_helper
from tf2onnx.handler import tf_op

from classifier.data.examples import Examples
from classifier.data.images.decode import decode_to_depth
from classifier.errors import UserError, argument, listing
from classifier.inference.onnx_session import onnx_runtime
from classifier.runs.export_folder import ONNX
from classifier.serving.exporters import int8_weights, verification
from classifier.serving.exporters.verification import Answers, Converted
from classifier.serving.served import ServedModel

_OPSET = 18  # the first opset whose Resize can antialias
_TOLERANCE = 0.02  # ONNX's Resize rounds a few pixels differently from TensorFlow's


@tf_op("Erfc")
class _Erfc:
    """Converts Erfc, which exact GELU uses, to 1 - Erf.

    Without this handler, tf2onnx silently writes an invalid model.
    """

    @classmethod
    def version_9(cls, ctx: Any, node: Any, **_: Any) -> None:
        one = ctx.make_const(f"{node.name}/one", np.array(1, np.float32))
        erf = ctx.make_node("Erf", node.input)
        node.type = "Sub"
        ctx.replace_inputs(node, [one.output[0], erf.output[0]])


@tf_op("ScaleAndTranslate")
class _AntialiasedResize:
    """Converts ScaleAndTranslate to ONNX's Resize.

    The operation comes from `tf.image.resize`, which scales the whole image and never translates.
    """

    @classmethod
    def version_18(cls, ctx: Any, node: Any, **_: Any) -> None:
        def add_node(kind: str, inputs: list[str], **attributes: Any) -> str:
            return ctx.make_node(kind, inputs, attributes, infer_shape_dtype=False).output[0]

        kernel = node.get_attr_value("kernel_type").decode()
        modes = {"triangle": "linear", "keyscubic": "cubic"}
        if kernel not in modes:
            return  # `_to_onnx` then reports the operation as unsupported
        floats = add_node("Cast", node.input[:1], to=onnx.TensorProto.FLOAT)
        channels_first = add_node("Transpose", [floats], perm=[0, 3, 1, 2])
        size = add_node("Cast", node.input[1:2], to=onnx.TensorProto.INT64)
        sizes = add_node("Concat", [add_node("Shape", [channels_first], end=2), size], axis=0)
        options = {
            "antialias": node.get_attr_value("antialias", 1),
            "cubic_coeff_a": -0.5,
            "exclude_outside": 1,
        }
        resized = add_node("Resize", [channels_first, "", "", sizes], mode=modes[kernel], **options)
        shapes = node.output_shapes
        dtypes = node.output_dtypes
        ctx.remove_node(node.name)
        ctx.make_node(
            "Transpose",
            [resized],
            {"perm": [0, 2, 3, 1]},
            outputs=node.output,
            name=node.name,
            shapes=shapes,
            dtypes=dtypes,
        )


def conversions(
    served: ServedModel, precision: str, calibration_data: Examples | None
) -> Iterator[Converted]:
    """Yields the candidate conversions at a precision, with the most quantized first.

    With `calibration_data`, the first int8 candidate also has int8 activations.
    """
    preprocessing = served.preprocessing

    def prepare(file: bytes) -> np.ndarray:
        pixels = decode_to_depth(file, preprocessing.needed_size, preprocessing.bit_depth)
        return pixels.numpy()[None]

    def candidate(
        model: onnx.ModelProto, tolerance: float | None, quantization: str = ""
    ) -> Converted:
        model = _with_text_outputs(model, served)
        onnx.checker.check_model(model)
        options = onnx_runtime().SessionOptions()
        options.log_severity_level = 3  # errors only
        data = model.SerializeToString()
        session = onnx_runtime().InferenceSession(data, options)
        names = [output.name for output in session.get_outputs()]

        def run(images: np.ndarray) -> Answers:
            return dict(zip(names, session.run(None, {"images": images}), strict=True))

        return Converted({ONNX.marker: data}, prepare, run, tolerance, quantization)

    model = _to_onnx(served)
    if precision == "float32":
        yield candidate(model, _TOLERANCE)
        return
    if calibration_data:
        batches = verification.file_batches(calibration_data, verification.CALIBRATION_IMAGES)
        images = (prepare(file) for batch in batches for file in batch)
        quantized = _with_int8_activations(model, images)
        quantized = _with_int8_weights(quantized, int8_weights.MIN_KERNEL_SIZES[0])
        yield candidate(quantized, None, "weights and activations")
    for min_size in int8_weights.MIN_KERNEL_SIZES:
        yield candidate(_with_int8_weights(model, min_size), None, int8_weights.describe(min_size))


def _to_onnx(served: ServedModel) -> onnx.ModelProto:
    """Converts the preprocessing, network and decisions to one float32 graph of numeric outputs."""
    spec = [tf.TensorSpec([None, None, None, 3], tf.uint8, "images")]
    function = tf.function(
        lambda images: served.outputs(
            served.preprocessing.from_pixels(tf.cast(images, tf.float32))
        ),
        autograph=served.needs_autograph,
    )
    try:
        with verification.quietly():
            model = tf2onnx.convert.from_function(function, spec, opset=_OPSET)[0]
    except Exception as error:  # each operation's handler may raise its own kind of error
        reason = " ".join(str(error).split())[-300:]
        raise UserError(
            "model.name: ONNX cannot express this model. Change the model, or choose another "
            f"{argument('format')}. The converter reported: {reason}"
        ) from None
    _embed_captured_tensors(model, function.get_concrete_function(*spec).graph)
    unsupported = dict.fromkeys(
        f"{node.op_type} in {node.name}"
        for node in _all_nodes(model.graph)
        if not onnx.defs.has(node.op_type, node.domain)
    )
    if unsupported:
        raise UserError(
            f"model.name: ONNX has no operator for {listing(unsupported, 4)}. Replace those "
            f"layers, or choose another {argument('format')}."
        )
    return model


def _embed_captured_tensors(model: onnx.ModelProto, graph: tf.Graph) -> None:
    """Makes constants of the tensors that a layer keeps, which `tf2onnx` turns into inputs."""
    captured = {placeholder.name: value for value, placeholder in graph.captures}
    for each in [each for each in model.graph.input if each.name in captured]:
        model.graph.input.remove(each)
        value = np.asarray(captured[each.name])
        model.graph.initializer.append(numpy_helper.from_array(value, each.name))


def _all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """Yields the nodes of a graph, including the nodes of its nested subgraphs."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g)


def _copy(model: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def _with_text_outputs(original: onnx.ModelProto, served: ServedModel) -> onnx.ModelProto:
    """Returns a copy of the model that also has the text outputs, such as `class_name`.

    The copy has its main output first, named input dimensions, and the class names as metadata.
    """
    model = _copy(original)
    graph = model.graph
    task = served.task
    outputs = sorted(original.graph.output, key=lambda output: output.name != task.answer_name)
    for index_name, (name, texts) in served.decisions.texts.items():
        if any(output.name == index_name for output in outputs):
            values = [text.encode(errors="replace") for text in texts]
            graph.initializer.append(
                helper.make_tensor(f"{name}s", onnx.TensorProto.STRING, [len(values)], values)
            )
            graph.node.append(helper.make_node("Gather", [f"{name}s", index_name], [name]))
            outputs.append(helper.make_tensor_value_info(name, onnx.TensorProto.STRING, [None]))
    del graph.output[:]
    graph.output.extend(outputs)
    input_dimensions = graph.input[0].type.tensor_type.shape.dim
    for dimension, name in zip(input_dimensions, ("batch", "height", "width"), strict=False):
        dimension.dim_param = name
    helper.set_model_props(
        model, {"task": task.name, "class_names": json.dumps(list(task.class_names))}
    )
    return model


def _with_int8_activations(model: onnx.ModelProto, images: Iterator[np.ndarray]) -> onnx.ModelProto:
    """Quantizes the convolutional layers statically, with ranges calibrated on `images`."""
    quantization = importlib.import_module(".quantization", onnx_runtime().__name__)

    class CalibrationReader:
        def get_next(self) -> dict[str, np.ndarray] | None:
            image = next(images, None)
            return None if image is None else {"images": image}

    with tempfile.TemporaryDirectory() as folder, verification.quietly():
        float_path = f"{folder}/float32.onnx"
        int8_path = f"{folder}/int8.onnx"
        onnx.save(model, float_path)
        quantization.quantize_static(
            float_path,
            int8_path,
            CalibrationReader(),
            op_types_to_quantize=["Conv", "Relu", "Add", "MaxPool"],
            nodes_to_exclude=_nodes_outside_convolutions(model),
            per_channel=True,
            reduce_range=True,  # without this, the sums overflow on a CPU that lacks VNNI
            activation_type=quantization.QuantType.QUInt8,
        )
        return onnx.load(int8_path)


def _nodes_outside_convolutions(model: onnx.ModelProto) -> list[str]:
    """Returns the names of the nodes before the first convolution and after the last.

    Those nodes include the resizing and the decisions, which have to stay in float32.
    """
    nodes = list(model.graph.node)
    convolutions = [index for index, node in enumerate(nodes) if node.op_type == "Conv"] or [0]
    return [node.name for node in nodes[: convolutions[0]] + nodes[convolutions[-1] + 1 :]]


def _with_int8_weights(original: onnx.ModelProto, min_size: int) -> onnx.ModelProto:
    """Returns a copy that stores each float kernel of at least `min_size` elements as int8.

    The runtime converts the kernels back to float32 when it loads the model.
    """
    model = _copy(original)
    graph = model.graph
    output_axes = {
        node.input[1]: _kernel_output_axis(node)
        for node in graph.node
        if node.op_type in ("Conv", "MatMul", "Gemm")
    }
    for weight in list(graph.initializer):
        values = numpy_helper.to_array(weight)
        name = weight.name
        if name in output_axes and values.dtype == np.float32 and values.size >= min_size:
            rounded, scales = int8_weights.quantize(values, output_axes[name])
            weight.CopyFrom(numpy_helper.from_array(rounded, f"{name}/int8"))
            graph.initializer.append(numpy_helper.from_array(scales, f"{name}/scales"))
            cast = helper.make_node(
                "Cast", [f"{name}/int8"], [f"{name}/float"], to=onnx.TensorProto.FLOAT
            )
            rescale = helper.make_node("Mul", [f"{name}/float", f"{name}/scales"], [name])
            graph.node.insert(0, rescale)
            graph.node.insert(0, cast)
    del graph.value_info[:]
    return model


def _kernel_output_axis(node: onnx.NodeProto) -> int:
    """Returns the axis of a Conv, MatMul or Gemm kernel that indexes the output channels."""
    is_transposed = any(attribute.name == "transB" and attribute.i for attribute in node.attribute)
    return 0 if node.op_type == "Conv" or is_transposed else -1
