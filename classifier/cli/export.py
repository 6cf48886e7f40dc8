"""Export a run's model as a SavedModel, a LiteRT (TFLite) model or an ONNX model.

The command prints the path of the export.
"""

import argparse

import classifier
from classifier.cli.flags import add_checkpoint_flag


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run_dir", metavar="RUN_DIR", help="the run directory (model_dir) of a training run"
    )
    add_checkpoint_flag(parser)
    parser.add_argument(
        "--destination",
        metavar="DIR",
        help="the folder to write (default: RUN_DIR/export, RUN_DIR/tflite or RUN_DIR/onnx, "
        "depending on --format)",
    )
    parser.add_argument(
        "--format",
        choices=("saved_model", "tflite", "onnx"),
        default="saved_model",
        help="the export format (default: saved_model)",
    )
    parser.add_argument(
        "--precision",
        choices=("float32", "float16", "int8"),
        default="float32",
        help="the precision of a tflite or onnx export; float16 and int8 make a smaller file "
        "(default: float32)",
    )


def run(flags: argparse.Namespace) -> None:
    options = {"format": flags.format, "precision": flags.precision}
    print(classifier.export(flags.run_dir, flags.checkpoint, flags.destination, **options))
