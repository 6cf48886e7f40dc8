"""Progress and logs go to stderr, as plain lines."""

import logging
import re
import sys


def printable(text: str) -> str:
    """File and class names stay text: none can move the cursor or recolour a terminal."""
    unsafe = r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]"
    return re.sub(unsafe, lambda match: ascii(match[0])[1:-1], text)


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        try:
            # Looked up each time: a progress bar replaces it, to print above itself.
            print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)
        except OSError:  # a closed pipe or a full disk under the log is no reason to lose a run
            return


def show_logs() -> None:
    """Unless the caller has given the `classifier` logger a handler of its own."""
    logger = logging.getLogger("classifier")
    if not logger.handlers:
        logger.addHandler(_Stderr())
        logger.setLevel(logger.level or logging.INFO)
        logger.propagate = False
