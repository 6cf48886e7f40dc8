"""Train several variants of a config, and compare them.

The command trains one run for each combination of the --vary values and each fold, and prints a
table of their validation scores.
"""

import argparse
import itertools
import re
from typing import NamedTuple

from classifier.cli import closing
from classifier.cli.flags import add_config_flags, add_run_dir_flags, config_from
from classifier.config.experiment import ExperimentConfig
from classifier.config.files import reading
from classifier.errors import UserError
from classifier.loading import load
from classifier.runtime.startup import import_tensorflow

MAX_RUNS = 1000


class _ValidTrial(NamedTuple):
    """Holds one combination of the varied values on one fold, and its config."""

    setting: dict[str, str]
    fold: int
    config: ExperimentConfig


class _InvalidTrial(NamedTuple):
    """Holds one combination of the varied values on one fold, and why its config is invalid."""

    setting: dict[str, str]
    fold: int
    error: UserError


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
    varied = varied_values(flags.vary)
    if flags.folds is not None and flags.folds < 2:
        raise UserError(f"--folds: should be 2 or more, not {flags.folds}.")
    if not (varied or flags.folds):
        raise UserError("there is nothing to compare. Add --vary KEY=A,B or --folds K.")
    folds = range(1, flags.folds + 1) if flags.folds else [0]
    combinations = list(itertools.islice(itertools.product(*varied.values()), MAX_RUNS + 1))
    if len(combinations) * len(folds) > MAX_RUNS:
        raise UserError(
            f"--vary, --folds: these flags ask for over {MAX_RUNS:,} runs. Use fewer values or "
            "folds."
        )
    valid: list[_ValidTrial] = []
    invalid: list[_InvalidTrial] = []
    for values, fold in itertools.product(combinations, folds):
        setting = dict(zip(varied, values, strict=True))
        layers = [reading.override_layer(map("=".join, setting.items()), "--vary")]
        if fold:
            layers.append(
                reading.override_layer([f"train_dataset.fold=[{fold}, {flags.folds}]"], "--folds")
            )
        try:
            valid.append(_ValidTrial(setting, fold, config_from(flags, *layers)))
        except UserError as error:
            invalid.append(_InvalidTrial(setting, fold, error))
    if not valid:
        raise invalid[0].error
    _refuse_mistyped(valid, invalid)
    import_tensorflow()
    from classifier.workflows.sweep import Trial, sweep

    first_config = valid[0].config
    trials = [Trial(setting, fold, config) for setting, fold, config in valid]
    trials += [Trial(setting, fold, first_config, str(error)) for setting, fold, error in invalid]
    has_model_dir = flags.model_dir or any(item.startswith("model_dir=") for item in flags.set)
    folder = first_config.run_path + ("" if has_model_dir else "-sweep")
    closing.show(sweep(trials, folder, flags.restart))


def _refuse_mistyped(valid: list[_ValidTrial], invalid: list[_InvalidTrial]) -> None:
    """Raises the error of any `--vary` value that is invalid on its own, such as a typo.

    A value that only conflicts with other keys is not refused. The sweep skips those trials.
    """
    valid_pairs = {pair for trial in valid for pair in trial.setting.items()}
    for trial in invalid:
        for pair in trial.setting.items() - valid_pairs:
            try:
                load(None, reading.override_layer(["=".join(pair)], "--vary"))
            except UserError as error_alone:
                if str(error_alone) == str(trial.error):
                    raise


def varied_values(flags: list[str]) -> dict[str, list[str]]:
    """Parses each `--vary KEY=A,B,C`, and returns the values by key."""
    varied: dict[str, list[str]] = {}
    for flag in flags:
        key, equals, text = (piece.strip() for piece in flag.partition("="))
        values = _split_values(text)
        if not (equals and all(values)):
            raise UserError(f"--vary {flag[:60]}: write KEY=A,B,C, as in train.epochs=5,10.")
        if key in varied or len(set(values)) < len(values):
            raise UserError(
                f"--vary {key}: the key, or one of its values, is given twice. Remove the "
                "repetition."
            )
        if key.partition(".")[0] in ("model_dir", "runtime") and key != "runtime.precision":
            raise UserError(f"--vary {key}: must be the same for all of a sweep's runs. Use --set.")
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
