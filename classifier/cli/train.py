"""Train a model, or go on with a run that was stopped."""

import argparse
import json
import shlex
from typing import Any

import classifier
from classifier.cli.flags import add_config_flags, config_from
from classifier.config.experiment import ExperimentConfig
from classifier.errors import UserError
from classifier.garden import flags as garden_flags
from classifier.runtime import tpu
from classifier.runtime.console import printable
from classifier.runtime.startup import import_tensorflow


def add_flags(parser: argparse.ArgumentParser, with_mode: bool = False) -> None:
    add_config_flags(parser)
    parser.add_argument("--model_dir", metavar="DIR", help="the run directory; default: runs/NAME")
    parser.add_argument(
        "--restart", action="store_true", help="set the run in model_dir aside and start again"
    )
    parser.set_defaults(mode="train_and_eval")
    if with_mode:
        parser.add_argument(
            "--mode",
            choices=("train_and_eval", "train", "eval", "export_only"),
            help="train skips evaluation; eval and export_only use the run in model_dir",
        )
        garden_flags.add_flags(parser)


def run(flags: argparse.Namespace) -> None:
    if flags.mode == "train":
        flags.set.append("evaluation.skip_eval=true")
    if flags.restart and flags.mode in ("eval", "export_only"):
        raise UserError(f"--restart: has no meaning with --mode {flags.mode}. Remove it.")
    config = config_from(flags)
    if flags.mode in ("eval", "export_only"):
        import_tensorflow()
        from classifier.training.modes import evaluate_only, export_only

        print(json.dumps(evaluate_only(config)) if flags.mode == "eval" else export_only(config))
    else:
        if name := tpu.wanted_tpu(config.runtime):
            tpu.prepare_environment(name)
        summary = classifier.train_and_eval(config, restart=flags.restart)
        print(printable(_closing_words(config, summary)))


def _closing_words(config: ExperimentConfig, summary: dict[str, Any]) -> str:
    lines = [f"Finished at epoch {summary['epoch']:g} (step {summary['step']:,})."]
    titles = {"validation": "Last validation", "best": "Best validation", "test": "Test"}
    for key, title in titles.items():
        if result := summary.get(key):
            epoch = f" at epoch {result['epoch']:g}" if key == "best" else ""
            examples = f"{result['examples']:,} examples{', partial' * ('partial' in result)}"
            if key == "best" and (monitor := config.evaluation.monitor) != "accuracy":
                examples += f"; chosen by {monitor} {result[monitor]:.4g}"
            lines.append(f"{title} accuracy: {result['accuracy']:.2%}{epoch} ({examples}).")
    run_dir = shlex.quote(config.run_path)
    commands = []
    if "export" in summary:
        step = summary["export"]["step"]
        lines.append(f"The model of step {step:,} is exported to {config.run_path}/export.")
        commands.append(f"classifier predict {run_dir} PHOTO_OR_FOLDER")
        commands.append(
            f"classifier evaluate {run_dir}{'' if summary['best'] else ' --data_dir DIR'}"
        )
    if config.train.callbacks.enable_report:
        lines.append(f"The report is {config.run_path}/report.html.")
    if config.train.callbacks.enable_tensorboard:
        commands.append(f"tensorboard --logdir {run_dir}")
    return "\n".join(lines + ["Next:"] * bool(commands) + [f"  {command}" for command in commands])
