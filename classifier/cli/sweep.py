"""Train several variants of a config, and compare them.

The command trains one run for each combination of the --vary values and each fold, and prints a
table of their validation scores.
"""

import argparse
import functools
import re

from classifier.cli import closing
from classifier.cli.flags import add_config_flags, add_run_dir_flags, config_from
from classifier.errors import UserError
from classifier.runtime.startup import import_tensorflow
from classifier.workflows.sweep.trials import plan_trials


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser)
    add_run_dir_flags(parser, "runs/NAME-sweep")
    parser.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="KEY=A,B,C",
        help="train with each of these values of a config key; if repeated, every combination is "
        "trained",
    )
    parser.add_argument(
        "--folds",
        type=int,
        metavar="K",
        help="use K-fold cross-validation, which trains each combination K times",
    )


def run(flags: argparse.Namespace) -> None:
    trials = plan_trials(
        varied_values(flags.vary), flags.folds, functools.partial(config_from, flags)
    )
    import_tensorflow()
    from classifier.workflows.sweep.running import run_sweep

    has_model_dir = flags.model_dir or any(item.startswith("model_dir=") for item in flags.set)
    folder = trials[0].config.run_path + ("" if has_model_dir else "-sweep")
    closing.show(run_sweep(trials, folder, flags.restart).lines)


def varied_values(flags: list[str]) -> dict[str, list[str]]:
    """Parses each `--vary KEY=A,B,C`, and returns the values by key."""
    varied: dict[str, list[str]] = {}
    for flag in flags:
        key, equals, text = (piece.strip() for piece in flag.partition("="))
        values = _split_values(text)
        if not (equals and all(values)):
            raise UserError(f"--vary {flag[:60]}: write KEY=A,B,C, as in train.epochs=5,10.")
        if key in varied:
            raise UserError(f"--vary {key}: the key is given twice. Remove the repetition.")
        varied[key] = values
    return varied


def _split_values(text: str) -> list[str]:
    """Splits `text` at its commas, except for commas inside brackets or quotes."""
    values = [""]
    depth = 0
    # A token is either a quoted string at the start of a value, or a single character.
    for token in re.findall(r"""(?<![^,\[{ ])(?:"[^"]*"|'[^']*')|.""", text):
        if token in ("[", "{"):
            depth += 1
        elif token in ("]", "}"):
            depth -= 1
        if token == "," and not depth:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]
