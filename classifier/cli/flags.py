"""The flags that several commands share."""

import argparse
import os
from pathlib import Path

from classifier.config import loading
from classifier.config.experiment import ExperimentConfig
from classifier.config.layers import set_key
from classifier.garden import flags as garden_flags
from classifier.runtime.imports import search_also


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    recipes = ", ".join(loading.recipe_names())
    parser.add_argument("--config", metavar="FILE|RECIPE", help=f"a YAML file, or one of {recipes}")
    parser.add_argument("--data_dir", metavar="DIR", help="the data: a folder of images a class")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="override a key, as in --set train.epochs=5; may be repeated",
    )


def config_from(flags: argparse.Namespace) -> ExperimentConfig:
    shortcuts = loading.Layer()
    for flag, key in (("model_dir", ("model_dir",)), ("data_dir", ("train_dataset", "data_dir"))):
        is_gardens = flag == "data_dir" and getattr(flags, "model_type", None)
        if (value := getattr(flags, flag, None)) is not None and not is_gardens:
            set_key(shortcuts.values, key, value)
            shortcuts.places[key] = f"--{flag}"
    config = loading.load(
        flags.config,
        shortcuts,
        loading.override_layer(flags.set),
        gardens=garden_flags.layers(flags) if "model_type" in flags else (),
        model_type=getattr(flags, "model_type", None),
    )
    if flags.config:  # a user's model or callback may lie beside the config
        search_also(os.path.abspath(loading.find(flags.config, Path()).parent))
    return config


def add_run_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR", help="the model_dir of a training run")
    parser.add_argument(
        "--checkpoint", metavar="best|latest|PATH", help="default: the run's export.checkpoint"
    )
