"""Defines the flags that several commands share, and builds a config from them."""

import argparse

from classifier.config.experiment import ExperimentConfig
from classifier.config.files import reading
from classifier.config.files.layers import set_key
from classifier.garden import flags as garden_flags
from classifier.loading import load


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    recipes = ", ".join(reading.recipe_names())
    parser.add_argument(
        "--config",
        metavar="FILE|RECIPE",
        help=f"the config: a YAML file, or the name of a built-in recipe ({recipes})",
    )
    parser.add_argument(
        "--data_dir",
        metavar="DIR",
        help="the labelled images: a folder, an archive or a table (sets train_dataset.data_dir)",
    )
    add_set_flag(parser)


def add_run_dir_flags(parser: argparse.ArgumentParser, default: str = "runs/NAME") -> None:
    parser.add_argument(
        "--model_dir",
        metavar="DIR",
        help=f"the run directory, for the checkpoints, logs and export (default: {default}, where "
        "NAME is the name of the config or the data)",
    )
    parser.add_argument(
        "--restart",
        action="store_true",
        help="start from the beginning instead of resuming; the existing run is moved to "
        "earlier/ in the run directory",
    )


def add_set_flag(parser: argparse.ArgumentParser, example: str = "train.epochs=5") -> None:
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help=f"override a config key, as in --set {example}; may be repeated (docs/config.md "
        "lists the keys)",
    )


def config_from(flags: argparse.Namespace, *later: reading.Layer) -> ExperimentConfig:
    """Builds the config that the flags describe. The `later` layers are applied after `--set`."""
    model_type = getattr(flags, "model_type", None)
    key_by_flag: dict[str, tuple[str, ...]] = {"model_dir": ("model_dir",)}
    if not model_type:  # With --model_type, Model Garden's layers apply --data_dir.
        key_by_flag["data_dir"] = ("train_dataset", "data_dir")
    shortcuts = reading.Layer()
    for flag, key in key_by_flag.items():
        value = getattr(flags, flag, None)
        if value is not None:
            set_key(shortcuts.values, key, value)
            shortcuts.places[key] = f"--{flag}"
    return load(
        flags.config,
        shortcuts,
        reading.override_layer(flags.set),
        *later,
        garden_layers=garden_flags.layers(flags) if "model_type" in flags else (),
        model_type=model_type,
    )


def add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="the model: a run directory, an export (a SavedModel, ONNX or LiteRT), or a Hugging "
        "Face model name",
    )


def add_image_dir_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--image_dir",
        metavar="DIR",
        help="the folder that the image paths in a table are relative to",
    )


def add_checkpoint_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--checkpoint",
        metavar="best|latest|PATH",
        help="which of the run's checkpoints to use (default: the run's export.checkpoint, which "
        "is best unless you changed it)",
    )


def add_classes_flag(parser: argparse.ArgumentParser, purpose: str) -> None:
    parser.add_argument("--classes", metavar="A,B,C", help=purpose)


def add_ray_flag(
    parser: argparse.ArgumentParser, work: str = "compute the images' features"
) -> None:
    parser.add_argument(
        "--ray",
        metavar="ADDRESS",
        help=f"{work} on a Ray cluster, at its head node's HOST:PORT or at `auto`",
    )


def add_address_flags(parser: argparse.ArgumentParser, default_port: int) -> None:
    parser.add_argument(
        "--host",
        default="127.0.0.1",
        help="the address to listen on (default: 127.0.0.1, reachable only from this machine)",
    )
    parser.add_argument(
        "--port",
        type=int,
        default=default_port,
        help=f"the port to listen on; 0 picks a free port (default: {default_port})",
    )
