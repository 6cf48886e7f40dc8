"""Exports a SavedModel, which takes encoded image files or pixels and gives every output."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import tensorflow as tf

from classifier.errors import StorageError
from classifier.inference.engines import OnnxEngine
from classifier.inference.exported_graph import GRAPH, ExportedGraph
from classifier.inference.model import ModelSource
from classifier.models import to_onnx
from classifier.models.keras_engine import facts_of
from classifier.runs.export_folder import VARIABLES
from classifier.runtime import hardware
from classifier.serving.exporters.verification import Answers, Converted
from classifier.serving.served import ServedModel


def conversion(served: ServedModel) -> Converted:
    """Builds the SavedModel's files, and loads them back so that the files are what is verified.

    If the network has a direct ONNX conversion, that graph is added, so that `predict` can run
    without TensorFlow. The graph is verified too.
    """
    device = {"experimental_io_device": hardware.local_cpu()}
    with tempfile.TemporaryDirectory() as scratch:
        signatures = {"serving_default": served.serve_bytes, "serve_pixels": served.serve_pixels}
        try:
            tf.saved_model.save(
                served.module(), scratch, signatures, tf.saved_model.SaveOptions(**device)
            )
        except tf.errors.OpError as error:
            raise StorageError(f"cannot build the export in {scratch}: {error.message}") from error
        loaded = tf.saved_model.load(scratch, options=tf.saved_model.LoadOptions(**device))
        paths = sorted(file for file in Path(scratch).rglob("*") if file.is_file())
        contents = {file.relative_to(scratch).as_posix(): file.read_bytes() for file in paths}

    def run(files: list[bytes]) -> Answers:
        outputs = loaded.signatures["serving_default"](image_bytes=tf.constant(files))
        return {name: values.numpy() for name, values in outputs.items()}

    batch_runners: list[Callable[[list[bytes]], Answers]] = [run]
    if to_onnx.can_convert(served.network):
        graph = to_onnx.convert(served.network, served.preprocessing)
        exported = ExportedGraph(graph, facts_of(served.network), served.decisions)
        contents[GRAPH] = exported.encode(contents[VARIABLES])
        reloaded = ExportedGraph.decode(contents, served.task)
        model = reloaded.as_model(served.spec, ModelSource("export"))
        model.engine = OnnxEngine(model.network)  # verifies the graph even if there is a GPU
        batch_runners.append(model.answer)
    return Converted(contents, lambda file: [file], run, 1e-3, batch_runners=batch_runners)
