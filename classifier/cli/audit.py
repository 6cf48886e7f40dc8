"""Find wrong labels, duplicates, leaks, outliers and poor images, before any training."""

import argparse

from classifier.cli import closing
from classifier.cli.flags import add_set_flag
from classifier.runtime.startup import prepare_environment


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="a folder, archive or table")
    parser.add_argument("--destination", metavar="DIR", default="audit", help="default: audit")
    add_set_flag(parser)


def run(flags: argparse.Namespace) -> None:
    prepare_environment()
    from classifier.workflows.audit.command import audit

    closing.show(audit(flags.data, flags.destination, flags.set))
