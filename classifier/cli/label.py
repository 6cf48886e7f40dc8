"""Label images in a web browser, with a model that learns as you go.

The command prints the page's address. The page shows the most useful images to label next, with a
suggestion for each. Every label is saved at once, and the same command resumes.
"""

import argparse

from classifier.cli import closing
from classifier.cli.flags import add_address_flags, add_classes_flag, add_ray_flag, add_set_flag
from classifier.runtime.startup import prepare_environment


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data",
        metavar="DATA",
        help="the images, with or without labels: a folder, an archive or a table, which may be "
        "the result of `predict` or `compare`",
    )
    add_classes_flag(parser, "the classes to start with; more can be added on the page")
    parser.add_argument(
        "--destination",
        metavar="FILE",
        default="labels.csv",
        help="the table to write the labels to (default: labels.csv)",
    )
    add_address_flags(parser, default_port=8502)
    add_set_flag(parser, example="task=multilabel")
    add_ray_flag(parser)


def run(flags: argparse.Namespace) -> None:
    prepare_environment()
    from classifier.serving.server import listening
    from classifier.workflows.label.command import label

    with listening.bound_socket(flags.host, flags.port) as listener:
        lines = label(
            flags.data, flags.classes, flags.destination, flags.set, listener, flags.host, flags.ray
        )
    closing.show(lines)
