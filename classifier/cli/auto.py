"""Train the best model that the minutes allow."""

import argparse
import shlex
import time

from classifier.cli import closing
from classifier.cli.flags import add_run_dir_flags, add_set_flag
from classifier.runtime.startup import import_tensorflow


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="a folder, archive or table")
    parser.add_argument("--minutes", type=float, default=10, metavar="N", help="default: 10")
    parser.add_argument(
        "--max_megabytes",
        type=float,
        metavar="N",
        help="end with an int8 export of at most this size",
    )
    add_run_dir_flags(parser, "runs/NAME-auto")
    add_set_flag(parser)


def run(flags: argparse.Namespace) -> None:
    began = time.monotonic()
    import_tensorflow()
    from classifier.workflows.auto.request import Request
    from classifier.workflows.auto.search import Search

    limit = flags.max_megabytes
    request = Request(flags.data, flags.minutes, flags.model_dir, flags.set, max_megabytes=limit)
    search = Search(request, began, flags.restart)
    config, summary = search.run()
    scores = {key: value for key, value in summary.items() if key != "validation"}
    yaml, again = (shlex.quote(config.run_path + end) for end in ("/params.yaml", "-again"))
    repeat = f"  classifier train --config {yaml} --model_dir {again}  # the same model again"
    closing.show([*search.tried(), *closing.words(config, scores), repeat])
