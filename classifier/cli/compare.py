"""Test whether a new model is better than an old one.

The command scores both models on the same images, and never on an image that either was trained on.
It prints the verdict, and writes a page that shows the images whose answers changed.
"""

import argparse
import json

from classifier.cli import closing
from classifier.cli.flags import add_image_dir_flag, add_set_flag
from classifier.runtime.startup import prepare_environment


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help="the model in use: a run directory or an export")
    parser.add_argument("new", metavar="NEW", help="the model that might replace it")
    parser.add_argument(
        "data",
        metavar="DATA",
        nargs="?",
        help="the images, with or without labels (default: those that both runs held out)",
    )
    parser.add_argument(
        "--destination",
        metavar="DIR",
        default="comparison",
        help="the folder for the page and the table of disagreements (default: comparison)",
    )
    parser.add_argument(
        "--output_format",
        choices=("text", "json"),
        default="text",
        help="print sentences, or one JSON object (default: text)",
    )
    add_image_dir_flag(parser)
    add_set_flag(parser, example="train_dataset.group_column=patient")


def run(flags: argparse.Namespace) -> None:
    prepare_environment()
    from classifier.workflows.compare.command import closing_lines, run_comparison

    comparison = run_comparison(
        flags.old, flags.new, flags.data, flags.destination, flags.image_dir, flags.set
    )
    if flags.output_format == "json":
        print(json.dumps(comparison.record()))
    else:
        closing.show(closing_lines(comparison, flags.destination))
