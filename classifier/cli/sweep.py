"""Train and compare several settings, perhaps on several folds."""

import argparse
import itertools
import re

from classifier.cli import closing
from classifier.cli.flags import add_config_flags, add_run_dir_flags, config_from
from classifier.config.files import reading
from classifier.errors import UserError
from classifier.loading import load
from classifier.runtime.startup import import_tensorflow

MAX_RUNS = 1000


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser)
    add_run_dir_flags(parser, "runs/NAME-sweep")
    parser.add_argument(
        "--vary",
        action="append",
        default=[],
        metavar="KEY=A,B,C",
        help="try each of these values; if repeated, every combination",
    )
    parser.add_argument("--folds", type=int, metavar="K", help="cross-validate on K folds")


def run(flags: argparse.Namespace) -> None:
    varied = varied_values(flags.vary)
    if flags.folds is not None and flags.folds < 2:
        raise UserError(f"--folds: should be 2 or more, not {flags.folds}.")
    if not (varied or flags.folds):
        raise UserError("there is nothing to compare. Add --vary KEY=A,B or --folds K.")
    folds = range(1, flags.folds + 1) if flags.folds else [0]
    combinations = list(itertools.islice(itertools.product(*varied.values()), MAX_RUNS + 1))
    if len(combinations) * len(folds) > MAX_RUNS:
        raise UserError(f"--vary, --folds: these make over {MAX_RUNS:,} runs. Use fewer.")
    trials, refusals = [], []
    for values, fold in itertools.product(combinations, folds):
        setting = dict(zip(varied, values, strict=True))
        layers = [reading.override_layer(map("=".join, setting.items()), "--vary")]
        if fold:
            layers.append(
                reading.override_layer([f"train_dataset.fold=[{fold}, {flags.folds}]"], "--folds")
            )
        try:
            trials.append((setting, fold, config_from(flags, *layers), ""))
        except UserError as error:
            refusals.append((setting, fold, error))
    if not trials:
        raise refusals[0][2]
    _refuse_mistyped([setting for setting, *_ in trials], refusals)
    trials += [(setting, fold, trials[0][2], str(error)) for setting, fold, error in refusals]
    import_tensorflow()
    from classifier.workflows.sweep import Trial, sweep

    is_named = flags.model_dir or any(each.startswith("model_dir=") for each in flags.set)
    folder = trials[0][2].run_path + ("" if is_named else "-sweep")
    closing.show(sweep([Trial(*trial) for trial in trials], folder, flags.restart))


def _refuse_mistyped(
    valid: list[dict[str, str]], refusals: list[tuple[dict[str, str], int, UserError]]
) -> None:
    """Refuses a value that is wrong in itself, and not only beside the other keys."""
    used = {pair for setting in valid for pair in setting.items()}
    for setting, _, error in refusals:
        for pair in setting.items() - used:
            try:
                load(None, reading.override_layer(["=".join(pair)], "--vary"))
            except UserError as alone:
                if str(alone) == str(error):
                    raise


def varied_values(flags: list[str]) -> dict[str, list[str]]:
    """Commas within brackets or quotes belong to a value."""
    varied: dict[str, list[str]] = {}
    for flag in flags:
        key, equals, text = (piece.strip() for piece in flag.partition("="))
        values, depth = [""], 0
        for token in re.findall(r"""(?<![^,\[{ ])(?:"[^"]*"|'[^']*')|.""", text):
            depth += (token in "[{") - (token in "]}")
            if token == "," and not depth:
                values.append("")
            else:
                values[-1] += token
        values = [value.strip() for value in values]
        if not (equals and all(values)):
            raise UserError(f"--vary {flag[:60]}: write KEY=A,B,C, as in train.epochs=5,10.")
        if key in varied or len(set(values)) < len(values):
            raise UserError(f"--vary {key}: is given a value, or given, twice. Remove one.")
        if key.partition(".")[0] in ("model_dir", "runtime") and key != "runtime.precision":
            raise UserError(f"--vary {key}: is the same for all of a sweep's runs. Use --set.")
        varied[key] = values
    return varied
