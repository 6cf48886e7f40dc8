"""Score a run on its validation data, or on other data. Prints one JSON object."""

import argparse
import json

import classifier
from classifier.cli.flags import add_run_flags


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_run_flags(parser)
    parser.add_argument("--data_dir", metavar="DIR", help="score this labelled data instead")


def run(flags: argparse.Namespace) -> None:
    print(json.dumps(classifier.evaluate(flags.run_dir, flags.checkpoint, flags.data_dir)))
