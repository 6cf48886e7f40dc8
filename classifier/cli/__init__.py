"""Implements the command line. TensorFlow is imported only when a command needs it.

Each command is a module with `add_flags` and `run`. The module's docstring is the command's
`--help` text, and its first paragraph is the summary in `classifier --help`.
"""

import argparse
import errno
import gc
import importlib.metadata
import re
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from classifier.cli import (
    audit,
    auto,
    cache,
    check,
    compare,
    embed,
    evaluate,
    export,
    label,
    predict,
    report,
    serve,
    sweep,
    train,
)
from classifier.errors import RunError, UserError, spell_arguments_as_flags
from classifier.garden import flags as garden_flags
from classifier.runtime import packages, signals
from classifier.runtime.console import discard_stdout, printable, show_logs, take_over_streams
from classifier.runtime.startup import limit_heaps

_STATUS_OF_SIGPIPE = 128 + 13
_COMMANDS = {
    "auto": auto,
    "label": label,
    "audit": audit,
    "train": train,
    "sweep": sweep,
    "evaluate": evaluate,
    "compare": compare,
    "export": export,
    "predict": predict,
    "serve": serve,
    "embed": embed,
    "check": check,
    "report": report,
    "cache": cache,
}


class _Parser(argparse.ArgumentParser):
    """Reports a wrong flag in one line, with exit status 2."""

    def __init__(self, **options: object) -> None:
        # An abbreviated flag that works today would break when a new flag has the same prefix.
        super().__init__(allow_abbrev=False, **options)  # type: ignore[arg-type]

    def print_help(self, file: object = None) -> None:
        # argparse's own method would hide a failure to write.
        print(self.format_help(), end="", flush=True)

    def error(self, message: str) -> NoReturn:
        if re.search(r"unrecognized arguments: [^-]\S*\.ya?ml$", message):
            message += " (a config goes after --config)"
        self.exit(UserError.exit_status, f"error: {message}. See {self.prog} --help.\n")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Parses the arguments of `classifier`. The result's `command` is the function to run."""
    parser = _Parser(
        prog="classifier",
        description="Train, evaluate and deploy image classifiers. Run `classifier COMMAND "
        "--help` for a command's flags.",
    )
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("classifier")
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        description = module.__doc__ or ""
        summary = description.partition("\n\n")[0]
        command = commands.add_parser(name, help=summary, description=description)
        module.add_flags(command)
        command.set_defaults(command=module.run)
    if list(arguments[:1]) == ["check"]:
        return _parse_as_absl(parser, arguments)
    flags, unknown = parser.parse_known_args(arguments or ["--help"])
    if unknown:
        # argparse would point to the help of the whole program, and not of the command.
        command_parser = commands.choices.get(arguments[0], parser)
        command_parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return flags


def execute(flags: argparse.Namespace) -> int:
    """Runs a parsed command in this process, and returns its exit status."""
    return _exit_status_of(lambda: flags.command(flags))


def _exit_status_of(work: Callable[[], None]) -> int:
    """Calls `work`, prints any expected error as one line, and returns the exit status."""
    show_logs()
    spell_arguments_as_flags(True)
    try:
        work()
        sys.stdout.flush()
    except (UserError, RunError) as error:
        return _fail(str(error), error.exit_status)
    except BrokenPipeError:  # The reader has closed the pipe, as `| head` does.
        discard_stdout()
        return _STATUS_OF_SIGPIPE
    except ModuleNotFoundError as error:
        if not packages.is_left_out(error):
            raise
        return _fail(f"this {packages.advice(error.name)}.", UserError.exit_status)
    except OSError as error:
        if error.filename is not None:
            return _fail(f"{error.filename}: {error.strerror}.")
        if error.errno not in (errno.ENOSPC, errno.EBADF, errno.EIO, errno.EFBIG, errno.EDQUOT):
            raise
        discard_stdout()
        return _fail(f"cannot write the output: {error.strerror}.")
    except MemoryError as error:
        reason = f" ({error})" if str(error) else ""
        return _fail(
            f"out of memory{reason}. Lower the sizes and counts in the config, such as batch_size "
            "or image_size."
        )
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    finally:
        spell_arguments_as_flags(False)
    return 0


def _fail(message: str, status: int = RunError.exit_status) -> int:
    print(f"error: {printable(message)}", file=sys.stderr)
    return status


def run() -> NoReturn:
    """Runs the `classifier` command, and exits."""
    _run_process(parse)


def run_script() -> NoReturn:
    """Runs `python classifier/train.py`, and exits."""
    _run_process(parse_script)


def parse_script(arguments: Sequence[str]) -> argparse.Namespace:
    """Parses the arguments of `python classifier/train.py`, including Model Garden's flags."""
    parser = _Parser(description=train.__doc__)
    train.add_flags(parser, with_mode=True)
    parser.set_defaults(command=train.run)
    return _parse_as_absl(parser, arguments)


def _parse_as_absl(parser: _Parser, arguments: Sequence[str]) -> argparse.Namespace:
    """Parses `arguments` after expanding absl's `--flagfile` and single-dash flags."""
    try:
        return parser.parse_args(garden_flags.expand(arguments))
    except UserError as error:
        parser.error(str(error))


def _run_process(parse_flags: Callable[[Sequence[str]], argparse.Namespace]) -> NoReturn:
    def work() -> None:
        flags = parse_flags(sys.argv[1:])
        if flags.command in (train.run, auto.run, sweep.run):
            packages.require_tensorflow()
            limit_heaps()
            # This must happen before NumPy is imported, because NumPy starts threads.
            signals.take_over_process()
        flags.command(flags)

    take_over_streams()
    # Importing TensorFlow and tracing create about a million long-lived objects. By default, the
    # garbage collector would scan them many times, and once more at exit.
    gc.set_threshold(100_000)
    status = _exit_status_of(work)
    gc.freeze()
    sys.exit(status)
