"""The LiteRT export: one resized uint8 image in, and its answers out, all as floats."""

from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from classifier.data.examples import Examples
from classifier.data.images.preprocessing import LUMA
from classifier.errors import UserError
from classifier.inference.decisions import VERDICTS
from classifier.runs.export_folder import LITERT
from classifier.runtime.hardware import usable_cpus
from classifier.serving.exporters import int8_weights, verification
from classifier.serving.exporters.litert_metadata import with_metadata
from classifier.serving.exporters.verification import Answers, Converted
from classifier.serving.served import ServedModel
from classifier.tasks.base import Task


def conversions(served: ServedModel, precision: str, train: Examples | None) -> Iterator[Converted]:
    """Yields the most quantized first. With `train`, that one has int8 activations too."""
    task, resize = served.task, tf.function(served.preprocessing.from_bytes)
    labels = {task.answer_name: task.class_names}
    labels |= (
        {"answer": task.class_names}
        if task.calibration.needs_rule or task.rule.recall_thresholds
        else {}
    )
    labels |= {"decision": VERDICTS} if served.decisions.options.is_stated else {}

    height, width, channels = served.preprocessing.shape

    @tf.function(input_signature=[tf.TensorSpec([1, height, width, 3], tf.uint8)])
    def classify(image: tf.Tensor) -> dict[str, tf.Tensor]:
        """MediaPipe takes only an RGB input, and outputs that have a score for each label."""
        if channels == 1:
            image = tf.reduce_sum(tf.cast(image, tf.float32) * LUMA, axis=3, keepdims=True)
        found = served.outputs(image)
        found["answer"] = task.objective.targets(task.objective.labels_of(found))[:, : task.width]
        found["decision"] = tf.one_hot(found.get("decision_id", [0]), len(VERDICTS))
        return {name: found[name] for name in labels}

    def prepare(file: bytes) -> np.ndarray:
        pixels = np.round(resize(tf.constant(file)).numpy()).astype(np.uint8)
        return np.broadcast_to(pixels, (1, height, width, 3)).copy()

    holder = tf.Module()
    holder.weights, holder.classify = served.network.model.weights, classify

    def convert(precision: str, calibration: Examples | None = None) -> bytes:
        converter = tf.lite.TFLiteConverter.from_concrete_functions(
            [classify.get_concrete_function()], holder
        )
        if precision != "float32":
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
        if precision == "float16":
            converter.target_spec.supported_types = [tf.float16]
        if calibration:
            files = verification.files_of(calibration, verification.CALIBRATION_IMAGES)
            converter.representative_dataset = [
                [prepare(x)] for batch in files for x in batch
            ].__iter__
        try:
            with verification.quietly():
                return converter.convert()
        except Exception as error:  # the converter's own kind is private
            reason = " ".join(str(error).split())[-300:]
            raise UserError(f"model.name: LiteRT cannot express this model: {reason}") from None

    def converted(model: bytes, how: str = "") -> Converted:
        model, tolerance = with_metadata(model, labels), 1e-3 if precision == "float32" else None
        return Converted({LITERT.marker: model}, prepare, _runner(model, task), tolerance, how)

    if precision != "int8":
        yield converted(convert(precision))
        return
    if train:
        yield converted(convert("int8", train), " weights and activations")
    yield converted(convert("int8"), " weights and products")
    in_float32 = convert("float32")
    for smallest in int8_weights.SMALLEST_KERNELS:
        model = int8_weights.in_litert(in_float32, smallest)
        yield converted(model, int8_weights.described(smallest))


def _runner(model: bytes, task: Task) -> Callable[[np.ndarray], Answers]:
    from ai_edge_litert.interpreter import Interpreter

    with verification.quietly():
        signature = Interpreter(
            model_content=model, num_threads=usable_cpus()
        ).get_signature_runner()

    def run(image: np.ndarray) -> Answers:
        found = signature(image=image)
        if "answer" in found:
            found |= task.decided_from(found["answer"])
        return found | ({"decision_id": found["decision"].argmax(1)} if "decision" in found else {})

    return run
