"""Evaluate a model on its validation data, or on other labelled data.

The command prints the metrics as one JSON object.
"""

import argparse
import json

import classifier
from classifier.cli.flags import (
    add_checkpoint_flag,
    add_image_dir_flag,
    add_model_argument,
    add_set_flag,
)


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    add_checkpoint_flag(parser)
    parser.add_argument(
        "--data_dir",
        metavar="DIR",
        help="evaluate on this labelled folder, archive or table instead of the run's validation "
        "data",
    )
    add_image_dir_flag(parser)
    add_set_flag(parser, example="train_dataset.label_column=species")


def run(flags: argparse.Namespace) -> None:
    scores = classifier.evaluate(
        flags.model,
        flags.checkpoint,
        flags.data_dir,
        image_dir=flags.image_dir,
        overrides=flags.set,
    )
    print(json.dumps(scores))
