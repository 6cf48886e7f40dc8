"""The flags that several commands share."""

import argparse

from classifier.config.experiment import ExperimentConfig
from classifier.config.files import reading
from classifier.config.files.layers import set_key
from classifier.garden import flags as garden_flags
from classifier.loading import load


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    recipes = ", ".join(reading.recipe_names())
    parser.add_argument("--config", metavar="FILE|RECIPE", help=f"a YAML file, or one of {recipes}")
    parser.add_argument("--data_dir", metavar="DIR", help="the data: a folder, archive or table")
    add_set_flag(parser)


def add_run_dir_flags(parser: argparse.ArgumentParser, default: str = "runs/NAME") -> None:
    parser.add_argument("--model_dir", metavar="DIR", help=f"the run directory; default: {default}")
    parser.add_argument(
        "--restart", action="store_true", help="set the run in model_dir aside and start again"
    )


def add_set_flag(parser: argparse.ArgumentParser, example: str = "train.epochs=5") -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help=f"override a key, as in --set {example}; may be repeated",
    )


def config_from(flags: argparse.Namespace, *later: reading.Layer) -> ExperimentConfig:
    shortcuts = reading.Layer()
    for flag, key in (("model_dir", ("model_dir",)), ("data_dir", ("train_dataset", "data_dir"))):
        is_gardens = flag == "data_dir" and getattr(flags, "model_type", None)
        if (value := getattr(flags, flag, None)) is not None and not is_gardens:
            set_key(shortcuts.values, key, value)
            shortcuts.places[key] = f"--{flag}"
    return load(
        flags.config,
        shortcuts,
        reading.override_layer(flags.set),
        *later,
        gardens=garden_flags.layers(flags) if "model_type" in flags else (),
        model_type=getattr(flags, "model_type", None),
    )


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a run directory, its export, or a model's name on the hub"
    )


def add_checkpoint_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--checkpoint", metavar="best|latest|PATH", help="default: the run's export.checkpoint"
    )
