"""Find wrong labels, duplicates and other problems in a dataset, before training.

The command also looks for leaks between the splits, outliers and poor-quality images. It writes its
findings to a web page, audit.html, on which you can review them.
"""

import argparse

from classifier.cli import closing
from classifier.cli.flags import add_ray_flag, add_set_flag
from classifier.runtime import ray_cluster
from classifier.runtime.startup import prepare_environment


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", metavar="DATA", help="the labelled images: a folder, an archive or a table"
    )
    parser.add_argument(
        "--destination",
        metavar="DIR",
        default="audit",
        help="the folder to write the findings to (default: audit)",
    )
    add_set_flag(parser, example="train_dataset.label_column=species")
    add_ray_flag(parser)


def run(flags: argparse.Namespace) -> None:
    prepare_environment()
    from classifier.workflows.audit import audit

    with ray_cluster.connected(flags.ray):
        closing.show(audit(flags.data, flags.destination, flags.set))
