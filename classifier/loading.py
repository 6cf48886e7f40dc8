"""Implements `classifier.load_config`: merges base files, Model Garden's keys and overrides."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from classifier.config.experiment import ExperimentConfig
from classifier.config.files import reading
from classifier.config.files.layers import Layer
from classifier.config.user_code import add_import_folder
from classifier.errors import UserError
from classifier.garden.translate import translate
from classifier.runtime.files import is_remote, read_before_tensorflow


def load_config(
    path: str | os.PathLike[str] | None, overrides: Iterable[str] = ()
) -> ExperimentConfig:
    """Loads a config from a YAML file, or from a built-in recipe such as `digits`.

    A `path` of None gives the default config. Each override is a string `dotted.key=value`, and is
    applied after the file. An invalid config raises a `ValueError` that names the key.
    """
    return load(path, reading.override_layer(overrides))


def load(
    path: str | os.PathLike[str] | None,
    *later: Layer,
    garden_layers: Sequence[Layer] = (),
    model_type: str | None = None,
) -> ExperimentConfig:
    """Builds a config from a file or recipe, and from the layers that override it.

    The file and `garden_layers` are merged first, and Model Garden's keys in them are translated.
    Then the `later` layers are applied in order. `model_type` adds Model Garden's defaults for that
    model.
    """
    layer = Layer()
    file = None
    if path is not None and is_remote(os.fspath(path)):
        layer = _layer_in_bucket(os.fspath(path))
    elif path is not None:
        file = reading.find(os.fspath(path), Path())
        layer = reading.file_layer(file)
        if file.name == "params.yaml" and file.with_name("run.json").exists():
            layer.values["model_dir"] = str(file.parent)  # The run may have been moved.
        _name_run_after(file, layer)
    layer = translate([layer, *garden_layers], model_type)
    for overrides in later:
        layer = overrides.over(layer)
    config = reading.build(translate([layer]))
    if file and (config.model.import_path or config.train.callbacks.custom):
        add_import_folder(os.path.abspath(file.parent))
    return config


def _name_run_after(config_file: Path, layer: Layer) -> None:
    """Gives the layer a `model_dir` with the config's name, unless it has one."""
    if layer.values.get("model_dir") is None:
        layer.values["model_dir"] = os.path.join("runs", config_file.stem)


def _layer_in_bucket(path: str) -> Layer:
    """Reads a config on a store. Its only `base` can be a recipe."""
    try:
        layer = reading.text_layer(read_before_tensorflow(path), path)
    except OSError as error:
        raise UserError(f"{path}: cannot be read: {error.strerror}.") from None
    _name_run_after(Path(path), layer)
    base = layer.values.pop("base", None)
    if base is not None and base not in reading.recipe_names():
        raise UserError(
            f"{path}: base: a config in a bucket can build only on a recipe. Copy the keys of "
            f"{base} into it."
        )
    return layer.over(reading.file_layer(reading.RECIPES / f"{base}.yaml") if base else Layer())


def as_config(config: ExperimentConfig | Mapping[str, Any], has_data: bool) -> ExperimentConfig:
    """Converts the `config` argument of the Python API, a config or a dict, to a config.

    `has_data` means that the caller also passed `data=`, which selects the `python` builder.
    """
    if isinstance(config, Mapping):
        config = ExperimentConfig.parse(config)
    if not isinstance(config, ExperimentConfig):
        raise UserError(
            f"config: should be an ExperimentConfig or a dict, not {type(config).__name__}. For a "
            "file, use classifier.load_config."
        )
    builder = config.train_dataset.builder
    if has_data and builder not in ("auto", "python"):
        raise UserError(
            f"train_dataset.builder: is {builder}, but `data=` is given. Remove one of the two."
        )
    train = config.train_dataset.replace(builder="python") if has_data else config.train_dataset
    return config.replace(train_dataset=train)
