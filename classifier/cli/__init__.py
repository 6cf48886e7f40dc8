"""The command line: flags in, exit status out. TensorFlow is imported only once it is needed."""

import argparse
import gc
import importlib.metadata
import os
import re
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from classifier.cli import check, evaluate, export, predict, report, train
from classifier.errors import RunError, UserError
from classifier.garden import flags as garden_flags
from classifier.runtime import signals
from classifier.runtime.console import printable, show_logs

_COMMANDS = {
    "train": train,
    "evaluate": evaluate,
    "export": export,
    "predict": predict,
    "check": check,
    "report": report,
}


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: object) -> None:
        # An abbreviation that works today would break when a later flag shares it.
        super().__init__(allow_abbrev=False, **options)  # type: ignore[arg-type]

    def error(self, message: str) -> NoReturn:
        if re.search(r"unrecognized arguments: [^-]\S*\.ya?ml$", message):
            message += " (a config goes after --config)"
        self.exit(UserError.exit_status, f"error: {message}. See {self.prog} --help.\n")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="classifier", description="Train image classifiers from one YAML file.")
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("classifier")
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_flags(command)
        command.set_defaults(command=module.run)
    if list(arguments[:1]) == ["check"]:
        return _parse_as_absl(parser, arguments)
    return parser.parse_args(arguments or ["--help"])


def execute(flags: argparse.Namespace) -> int:
    show_logs()
    try:
        flags.command(flags)
    except (UserError, RunError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return error.exit_status
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        if error.filename is None:
            raise
        print(f"error: {printable(str(error.filename))}: {error.strerror}.", file=sys.stderr)
        return RunError.exit_status
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def run() -> NoReturn:
    """The `classifier` command."""
    _run_process(parse(sys.argv[1:]))


def run_script() -> NoReturn:
    """`python classifier/train.py`."""
    _run_process(parse_script(sys.argv[1:]))


def parse_script(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(description=train.__doc__)
    train.add_flags(parser, with_mode=True)
    parser.set_defaults(command=train.run)
    return _parse_as_absl(parser, arguments)


def _parse_as_absl(parser: _Parser, arguments: Sequence[str]) -> argparse.Namespace:
    try:
        return parser.parse_args(garden_flags.expand(arguments))
    except UserError as error:
        parser.error(str(error))


def _run_process(flags: argparse.Namespace) -> NoReturn:
    if flags.command is train.run:
        signals.take_over_process()
    # Importing and tracing make a million lasting objects, which the collector would walk over
    # again and again, and once more at the exit.
    gc.set_threshold(100_000)
    status = execute(flags)
    gc.freeze()
    sys.exit(status)
