"""The SavedModel: encoded files or pixels in, and every output."""

import tempfile
from pathlib import Path

import tensorflow as tf

from classifier.errors import StorageError
from classifier.runtime import hardware
from classifier.serving import direct
from classifier.serving.exporters.trial import Answers, Converted
from classifier.serving.served import ServedModel


def conversion(served: ServedModel) -> Converted:
    """What is run has been loaded from the files."""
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
        found = loaded.signatures["serving_default"](image_bytes=tf.constant(files))
        return {name: values.numpy() for name, values in found.items()}

    others = []
    if served.direct:
        contents[direct.GRAPH] = direct.packed(served.direct, contents[direct.VARIABLES])
        others = [direct.unpacked(contents).outputs]
    return Converted(contents, lambda file: [file], run, 1e-3, run_files=(run, *others))
