"""Write a run's model as a SavedModel, for LiteRT or as ONNX. Prints its path."""

import argparse

import classifier
from classifier.cli.flags import add_checkpoint_flag


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR", help="the model_dir of a training run")
    add_checkpoint_flag(parser)
    parser.add_argument(
        "--destination",
        metavar="DIR",
        help="default: RUN_DIR/export, RUN_DIR/tflite or RUN_DIR/onnx",
    )
    parser.add_argument(
        "--format", choices=("saved_model", "tflite", "onnx"), default="saved_model"
    )
    parser.add_argument(
        "--precision",
        choices=("float32", "float16", "int8"),
        default="float32",
        help="of tflite and onnx",
    )


def run(flags: argparse.Namespace) -> None:
    options = {"format": flags.format, "precision": flags.precision}
    print(classifier.export(flags.run_dir, flags.checkpoint, flags.destination, **options))
