"""Write a run's model as a SavedModel. Prints its path."""

import argparse

import classifier
from classifier.cli.flags import add_run_flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser)
    parser.add_argument("--destination", metavar="DIR", help="default: RUN_DIR/export")
    parser.add_argument("--format", choices=("saved_model",), default="saved_model")


def run(flags: argparse.Namespace) -> None:
    print(classifier.export(flags.run_dir, flags.checkpoint, flags.destination))
