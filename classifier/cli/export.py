"""Write a run's model as a SavedModel, or for LiteRT. Prints its path."""

import argparse

import classifier
from classifier.cli.flags import add_run_flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser)
    parser.add_argument(
        "--destination", metavar="DIR", help="default: RUN_DIR/export, or RUN_DIR/tflite"
    )
    parser.add_argument("--format", choices=("saved_model", "tflite"), default="saved_model")
    parser.add_argument(
        "--precision", choices=("float32", "float16", "int8"), default="float32", help="of tflite"
    )


def run(flags: argparse.Namespace) -> None:
    options = {"format": flags.format, "precision": flags.precision}
    print(classifier.export(flags.run_dir, flags.checkpoint, flags.destination, **options))
