"""The ONNX export: uint8 images of any size in, and the SavedModel's outputs out."""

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
from classifier.errors import UserError, listing
from classifier.inference.onnx_session import onnx_runtime
from classifier.runs.export_folder import ONNX
from classifier.serving.exporters import int8_weights, verification
from classifier.serving.exporters.verification import Answers, Converted
from classifier.serving.served import ServedModel

_OPSET = 18  # the first whose Resize antialiases
_TOLERANCE = 0.02  # its resizing rounds a few pixels the other way


@tf_op("Erfc")
class _Erfc:
    """Is in exact GELU. Without this, tf2onnx writes an invalid model, and says nothing."""

    @classmethod
    def version_9(cls, ctx: Any, node: Any, **_: Any) -> None:
        one = ctx.make_const(f"{node.name}/one", np.array(1, np.float32))
        erf = ctx.make_node("Erf", node.input)
        node.type = "Sub"
        ctx.replace_inputs(node, [one.output[0], erf.output[0]])


@tf_op("ScaleAndTranslate")
class _AntialiasedResize:
    """Is what `tf.image.resize` makes, which only scales the whole image."""

    @classmethod
    def version_18(cls, ctx: Any, node: Any, **_: Any) -> None:
        def made(kind: str, inputs: list[str], **attributes: Any) -> str:
            return ctx.make_node(kind, inputs, attributes, infer_shape_dtype=False).output[0]

        kernel = node.get_attr_value("kernel_type").decode()
        if kernel not in (modes := {"triangle": "linear", "keyscubic": "cubic"}):
            return  # and is named as unknown
        planes = made(
            "Transpose",
            [made("Cast", node.input[:1], to=onnx.TensorProto.FLOAT)],
            perm=[0, 3, 1, 2],
        )
        size = made("Cast", node.input[1:2], to=onnx.TensorProto.INT64)
        sizes = made("Concat", [made("Shape", [planes], end=2), size], axis=0)
        options = {
            "antialias": node.get_attr_value("antialias", 1),
            "cubic_coeff_a": -0.5,
            "exclude_outside": 1,
        }
        resized = made("Resize", [planes, "", "", sizes], mode=modes[kernel], **options)
        shapes, dtypes = node.output_shapes, node.output_dtypes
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


def conversions(served: ServedModel, precision: str, train: Examples | None) -> Iterator[Converted]:
    """In the order of preference. With `train`, the first has int8 activations too."""
    preprocessing = served.preprocessing

    def prepare(file: bytes) -> np.ndarray:
        return decode_to_depth(file, preprocessing.needed_size, preprocessing.bit_depth).numpy()[
            None
        ]

    def converted(model: onnx.ModelProto, tolerance: float | None, how: str = "") -> Converted:
        model = _with_texts(model, served)
        onnx.checker.check_model(model)
        (options := onnx_runtime().SessionOptions()).log_severity_level = 3
        session = onnx_runtime().InferenceSession(data := model.SerializeToString(), options)
        names = [output.name for output in session.get_outputs()]

        def run(images: np.ndarray) -> Answers:
            return dict(zip(names, session.run(None, {"images": images}), strict=True))

        return Converted({ONNX.marker: data}, prepare, run, tolerance, how)

    model = _graph(served)
    if precision == "float32":
        yield converted(model, _TOLERANCE)
        return
    if train:
        files = (
            file
            for batch in verification.files_of(train, verification.CALIBRATION_IMAGES)
            for file in batch
        )
        yield converted(
            _with_int8_weights(
                _calibrated(model, map(prepare, files)), int8_weights.SMALLEST_KERNELS[0]
            ),
            None,
            " weights and activations",
        )
    for smallest in int8_weights.SMALLEST_KERNELS:
        yield converted(_with_int8_weights(model, smallest), None, int8_weights.described(smallest))


def _graph(served: ServedModel) -> onnx.ModelProto:
    spec = [tf.TensorSpec([None, None, None, 3], tf.uint8, "images")]
    function = tf.function(
        lambda images: served.outputs(
            served.preprocessing.from_pixels(tf.cast(images, tf.float32))
        ),
        autograph=bool(served.spec.config.model.import_path),
    )
    try:
        with verification.quietly():
            model = tf2onnx.convert.from_function(function, spec, opset=_OPSET)[0]
    except Exception as error:  # of as many kinds as there are operations
        reason = " ".join(str(error).split())[-300:]
        raise UserError(f"model.name: ONNX cannot express this model: {reason}") from None
    if unknown := [
        node for node in _nodes(model.graph) if not onnx.defs.has(node.op_type, node.domain)
    ]:
        places = dict.fromkeys(f"{node.op_type} in {node.name}" for node in unknown)
        raise UserError(
            f"model.name: ONNX has nothing for {listing(places, 4)}. Replace those layers, or "
            "export another --format."
        )
    return model


def _nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _nodes(attribute.g)


def _with_texts(plain: onnx.ModelProto, served: ServedModel) -> onnx.ModelProto:
    """A copy, with the outputs that are text, and the main one first."""
    (model := onnx.ModelProto()).CopyFrom(plain)
    graph, task = model.graph, served.task
    outputs = sorted(plain.graph.output, key=lambda each: each.name != task.answer_name)
    for key, (name, texts) in served.decisions.texts.items():
        if any(output.name == key for output in outputs):
            values = [text.encode(errors="replace") for text in texts]
            graph.initializer.append(
                helper.make_tensor(f"{name}s", onnx.TensorProto.STRING, [len(values)], values)
            )
            graph.node.append(helper.make_node("Gather", [f"{name}s", key], [name]))
            outputs.append(helper.make_tensor_value_info(name, onnx.TensorProto.STRING, [None]))
    del graph.output[:]
    graph.output.extend(outputs)
    for dimension, name in zip(
        graph.input[0].type.tensor_type.shape.dim, ("batch", "height", "width"), strict=False
    ):
        dimension.dim_param = name
    helper.set_model_props(
        model, {"task": task.name, "class_names": json.dumps(list(task.class_names))}
    )
    return model


def _calibrated(model: onnx.ModelProto, images: Iterator[np.ndarray]) -> onnx.ModelProto:
    quantization = importlib.import_module(".quantization", onnx_runtime().__name__)

    class Reader:
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(({"images": each} for each in images), None)

    with tempfile.TemporaryDirectory() as folder, verification.quietly():
        onnx.save(model, plain := f"{folder}/plain.onnx")
        quantization.quantize_static(
            plain,
            target := f"{folder}/int8.onnx",
            Reader(),
            op_types_to_quantize=["Conv", "Relu", "Add", "MaxPool"],
            nodes_to_exclude=_outside_convolutions(model),
            per_channel=True,
            reduce_range=True,  # or the sums overflow on a CPU without VNNI
            activation_type=quantization.QuantType.QUInt8,
        )
        return onnx.load(target)


def _outside_convolutions(model: onnx.ModelProto) -> list[str]:
    """The names of the nodes before the first, and after the last: resizing and decisions."""
    nodes = list(model.graph.node)
    inner = [index for index, node in enumerate(nodes) if node.op_type == "Conv"] or [0]
    return [node.name for node in nodes[: inner[0]] + nodes[inner[-1] + 1 :]]


def _with_int8_weights(plain: onnx.ModelProto, smallest: int) -> onnx.ModelProto:
    """Returns a copy whose float kernels of at least that size are int8. Loading undoes that."""
    (model := onnx.ModelProto()).CopyFrom(plain)
    graph = model.graph
    axes = {
        node.input[1]: 0
        if node.op_type == "Conv" or any(a.name == "transB" and a.i for a in node.attribute)
        else -1
        for node in graph.node
        if node.op_type in ("Conv", "MatMul", "Gemm")
    }
    for weight in list(graph.initializer):
        values, name = numpy_helper.to_array(weight), weight.name
        if name in axes and values.dtype == np.float32 and values.size >= smallest:
            rounded, scales = int8_weights.quantized(values, axes[name])
            weight.CopyFrom(numpy_helper.from_array(rounded, f"{name}/int8"))
            graph.initializer.append(numpy_helper.from_array(scales, f"{name}/scales"))
            graph.node.insert(
                0, helper.make_node("Mul", [f"{name}/float", f"{name}/scales"], [name])
            )
            graph.node.insert(
                0,
                helper.make_node(
                    "Cast", [f"{name}/int8"], [f"{name}/float"], to=onnx.TensorProto.FLOAT
                ),
            )
    del graph.value_info[:]
    return model
