"""Train a model, or resume a run that was stopped."""

import argparse
import json

import classifier
from classifier.cli import closing
from classifier.cli.flags import add_config_flags, add_run_dir_flags, config_from
from classifier.errors import UserError
from classifier.garden import flags as garden_flags
from classifier.runtime.devices import tpu
from classifier.runtime.startup import import_tensorflow


def add_flags(parser: argparse.ArgumentParser, with_mode: bool = False) -> None:
    """Adds the command's flags. `with_mode` also adds `--mode` and Model Garden's other flags."""
    add_config_flags(parser)
    add_run_dir_flags(parser)
    parser.set_defaults(mode="train_and_eval")
    if with_mode:
        parser.add_argument(
            "--mode",
            choices=("train_and_eval", "train", "eval", "export_only"),
            help="what to do: train_and_eval (the default) trains and evaluates, train skips "
            "evaluation, and eval and export_only score or export the existing run in model_dir",
        )
        garden_flags.add_flags(parser)


def run(flags: argparse.Namespace) -> None:
    if flags.mode == "train":
        flags.set.append("evaluation.skip_eval=true")
    if flags.restart and flags.mode in ("eval", "export_only"):
        raise UserError(
            f"--restart: has no meaning with --mode {flags.mode}, which does not train. Remove "
            "--restart."
        )
    config = config_from(flags)
    if flags.mode in ("eval", "export_only"):
        import_tensorflow()
        from classifier.workflows.modes import evaluate_only, export_only

        if flags.mode == "eval":
            print(json.dumps(evaluate_only(config)))
        else:
            print(export_only(config))
        return
    if tpu_name := tpu.wanted_tpu(config.runtime):
        tpu.prepare_environment(tpu_name)
    summary = classifier.train_and_eval(config, restart=flags.restart)
    lines = closing.words(config, summary)
    if not config.only_fits_head:
        lines.insert(0, f"Finished at epoch {summary['epoch']:g} (step {summary['step']:,}).")
    closing.show(lines)
