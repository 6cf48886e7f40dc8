"""Rebuild a run's HTML report, or write a page that compares several runs.

The command prints the path of the page.
"""

import argparse
import logging

from classifier.errors import UserError
from classifier.runtime.console import printable
from classifier.runtime.startup import import_tensorflow

log = logging.getLogger(__name__)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run_dirs",
        metavar="RUN_DIR",
        nargs="+",
        help="one run directory to report on, or several to compare",
    )
    parser.add_argument(
        "--destination",
        metavar="FILE",
        help="the HTML file to write (default: RUN_DIR/report.html, or comparison.html for several "
        "runs)",
    )


def run(flags: argparse.Namespace) -> None:
    import_tensorflow()
    from classifier.evaluation.details import compute_details, stored_details
    from classifier.reports import page
    from classifier.reports.differences import comparison_warnings
    from classifier.reports.history import History
    from classifier.runs.directory import RunDirectory
    from classifier.runtime.devices.strategy import one_device

    one_device()
    runs = [RunDirectory(path) for path in flags.run_dirs]
    histories = [History.read(run) for run in runs]
    if len(runs) > 1:
        html = page.comparison(histories)
        default_path = "comparison.html"
        for warning in comparison_warnings(histories):
            log.warning(warning)
    else:
        try:
            details = stored_details(runs[0]) or compute_details(runs[0])
        except UserError as error:
            log.warning(f"the report has only curves: {error}")
            details = None
        html = page.report(histories[0], details)
        default_path = f"{runs[0].shown}/report.html"
    path = flags.destination or default_path
    page.write(html, path)
    print(printable(path))
