"""The SavedModel: preprocessing, network and class names in one, for TensorFlow alone."""

import json
import os
import tempfile
from pathlib import Path

import tensorflow as tf

from classifier.config.runtime import Runtime
from classifier.data.preprocess import Preprocessing
from classifier.errors import StorageError, UserError, listing
from classifier.models.factory import build_network, named_weights
from classifier.models.weights import load_weights
from classifier.runs.checkpoints import FORMAT, Checkpoint
from classifier.runs.directory import RunDirectory
from classifier.runs.record import Record
from classifier.runs.saved import open_saved
from classifier.runs.tensors import inference_weights
from classifier.runtime.console import show_logs
from classifier.runtime.files import absolute, files_at
from classifier.runtime.hardware import local_cpu
from classifier.runtime.strategy import make_strategy

PathLike = str | os.PathLike[str]
_MARKER = "saved_model.pb"
_CONTENTS = (_MARKER, "fingerprint.pb", "variables", "assets", "assets.extra")


def export(
    run_dir: PathLike, checkpoint: PathLike | None = None, destination: PathLike | None = None
) -> str:
    """Writes a SavedModel, by default to the run's `export/`, and returns its path.

    `checkpoint` is `best`, `latest` or a path; by default, the run's `export.checkpoint`.
    """
    show_logs()
    run = RunDirectory(run_dir)
    record, chosen = open_saved(run, checkpoint)
    make_strategy(Runtime(distribution_strategy="off"))
    target = absolute(os.path.expanduser(destination)) if destination else run / "export"
    write_export(record, chosen, target)
    return target


def is_exported(folder: str) -> bool:
    return files_at(folder).exists(f"{folder}/{_MARKER}")


def write_export(record: Record, checkpoint: Checkpoint, folder: str) -> None:
    _check_replaceable(folder)
    module = _Served(record, checkpoint)
    signatures = {"serving_default": module.serve_bytes, "serve_pixels": module.serve_pixels}
    about = {
        "format": FORMAT,
        "step": checkpoint.step,
        "class_names": record.class_names,
        "image_shape": module.preprocessing.shape,
    }
    contents = {"assets.extra/classifier.json": json.dumps(about, indent=1).encode()}
    with tempfile.TemporaryDirectory() as scratch:
        try:
            options = tf.saved_model.SaveOptions(experimental_io_device=local_cpu())
            tf.saved_model.save(module, scratch, signatures, options)
        except tf.errors.OpError as error:
            raise StorageError(f"cannot build the export in {scratch}: {error.message}") from error
        for file in sorted(Path(scratch).rglob("*"), key=lambda file: file.name == _MARKER):
            if file.is_file():
                contents[file.relative_to(scratch).as_posix()] = file.read_bytes()
    files_at(folder).publish(folder, contents)


def _check_replaceable(folder: str) -> None:
    files = files_at(folder)
    if files.exists(folder) and not files.is_folder(folder):
        raise UserError(f"{folder}: is a file. Name a new folder for the export.")
    litter = (".DS_Store", ".partial")
    others = [n for n in files.names(folder) if n not in _CONTENTS and not n.endswith(litter)]
    if others:
        raise UserError(
            f"{folder}: holds {listing(others, 4)}, which an export would replace. Move that, or "
            "name a new folder with --destination."
        )


class _Served(tf.Module):
    def __init__(self, record: Record, checkpoint: Checkpoint) -> None:
        super().__init__()
        self.preprocessing = preprocessing = Preprocessing.of(record.config.train_dataset)
        with tf.device(local_cpu()):
            network = build_network(
                record.config.model, preprocessing.shape, len(record.class_names)
            )
        load_weights(network, inference_weights(checkpoint.tensors()), checkpoint.path)
        # The variables are saved, but not the Keras model around them, which loading would need.
        self.weights = named_weights(network)
        names = [name.encode(errors="replace") for name in record.class_names]

        def classify(images: tf.Tensor) -> dict[str, tf.Tensor]:
            logits = tf.cast(network(preprocessing.normalize(images), training=False), tf.float32)
            class_id = tf.argmax(logits, axis=1)
            return {
                "probabilities": tf.nn.softmax(logits),
                "class_id": class_id,
                "class_name": tf.gather(names, class_id),
            }

        @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "image_bytes")])
        def serve_bytes(image_bytes: tf.Tensor) -> dict[str, tf.Tensor]:
            image = tf.TensorSpec(preprocessing.shape, tf.uint8)
            return classify(
                tf.map_fn(preprocessing.from_bytes, image_bytes, fn_output_signature=image)
            )

        @tf.function(input_signature=[tf.TensorSpec([None] * 4, tf.uint8, "images")])
        def serve_pixels(images: tf.Tensor) -> dict[str, tf.Tensor]:
            return classify(preprocessing.from_pixels(images))

        self.serve_bytes, self.serve_pixels = serve_bytes, serve_pixels
