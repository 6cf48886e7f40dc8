"""Exports to LiteRT. The model takes one resized uint8 image, and all its outputs are floats."""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from classifier.data.examples import Examples
from classifier.data.images.preprocessing import LUMA
from classifier.errors import UserError, argument
from classifier.inference.decisions import VERDICTS
from classifier.inference.exported_files import LiteRtModel
from classifier.runs.export_folder import LITERT
from classifier.runtime.hardware import usable_cpus
from classifier.serving.exporters import int8_weights, verification
from classifier.serving.exporters.litert_metadata import with_metadata
from classifier.serving.exporters.verification import Converted
from classifier.serving.served import ServedModel


def conversions(
    served: ServedModel, precision: str, calibration_data: Examples | None
) -> Iterator[Converted]:
    """Yields the candidate conversions at a precision, with the most quantized first.

    With `calibration_data`, the first int8 candidate also has int8 activations.
    """
    task = served.task
    resize = tf.function(served.preprocessing.from_bytes)
    output_labels = {task.answer_name: task.class_names}
    if task.calibration.needs_rule or task.rule.recall_thresholds:
        output_labels["answer"] = task.class_names
    if served.decisions.options.is_stated:
        output_labels["decision"] = VERDICTS
    height, width, channels = served.preprocessing.shape

    @tf.function(input_signature=[tf.TensorSpec([1, height, width, 3], tf.uint8)])
    def classify(image: tf.Tensor) -> dict[str, tf.Tensor]:
        """Runs the model in the form that MediaPipe needs: RGB in, a score for each label out."""
        if channels == 1:
            image = tf.reduce_sum(tf.cast(image, tf.float32) * LUMA, axis=3, keepdims=True)
        outputs = served.outputs(image)
        predicted_labels = task.objective.labels_of(outputs)
        outputs["answer"] = task.objective.targets(predicted_labels)[:, : task.width]
        outputs["decision"] = tf.one_hot(outputs.get("decision_id", [0]), len(VERDICTS))
        return {name: outputs[name] for name in output_labels}

    def prepare(file: bytes) -> np.ndarray:
        pixels = np.round(resize(tf.constant(file)).numpy()).astype(np.uint8)
        return np.broadcast_to(pixels, (1, height, width, 3)).copy()

    module = tf.Module()
    module.weights = served.network.model.weights
    module.classify = classify

    def convert(precision: str, calibration: Examples | None = None) -> bytes:
        converter = tf.lite.TFLiteConverter.from_concrete_functions(
            [classify.get_concrete_function()], module
        )
        if precision != "float32":
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
        if precision == "float16":
            converter.target_spec.supported_types = [tf.float16]
        if calibration:
            batches = verification.file_batches(calibration, verification.CALIBRATION_IMAGES)
            model_inputs = [[prepare(file)] for batch in batches for file in batch]
            converter.representative_dataset = lambda: iter(model_inputs)
        try:
            with verification.quietly():
                return converter.convert()
        except Exception as error:  # the converter's exception class is private
            reason = " ".join(str(error).split())[-300:]
            raise UserError(
                "model.name: LiteRT cannot express this model. Change the model, or choose another "
                f"{argument('format')}. The converter reported: {reason}"
            ) from None

    def candidate(model: bytes, quantization: str = "") -> Converted:
        model = with_metadata(model, output_labels)
        tolerance = 1e-3 if precision == "float32" else None
        run = LiteRtModel(model, task, usable_cpus())
        return Converted({LITERT.marker: model}, prepare, run, tolerance, quantization)

    if precision != "int8":
        yield candidate(convert(precision))
        return
    if calibration_data:
        yield candidate(convert("int8", calibration_data), "weights and activations")
    yield candidate(convert("int8"), "weights and products")  # dynamic-range quantization
    float_model = convert("float32")
    for min_size in int8_weights.MIN_KERNEL_SIZES:
        model = int8_weights.quantize_litert(float_model, min_size)
        yield candidate(model, int8_weights.describe(min_size))
