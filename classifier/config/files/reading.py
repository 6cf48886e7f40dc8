"""Reads files, recipes and overrides as layers, and builds a config from the merged layers."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from classifier.config.experiment import ExperimentConfig
from classifier.config.files import yaml_text
from classifier.config.files.layers import Layer, set_key
from classifier.config.section import Choice, ConfigError, Key, Section, UnknownKeyError, nearest
from classifier.errors import UserError, argument, listing

MAX_BASES = 16
_PACKAGE = Path(__file__).parents[2]
# The recipes are inside the package in an installed wheel, and next to it in a checkout.
RECIPES = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def dump_config(config: ExperimentConfig) -> bytes:
    return yaml_text.dump(config.to_dict()).encode()


def recipe_names() -> list[str]:
    return sorted(file.stem for file in RECIPES.glob("*.yaml"))


def find(name: str, folder: Path) -> Path:
    """Returns the path of the config file `name` in `folder`, or else of the recipe `name`."""
    file = folder / os.path.expanduser(name)
    if os.path.exists(file) and not os.path.isdir(file):
        return file
    recipes = recipe_names()
    stem = name.removeprefix("configs/").removesuffix(".yaml")
    if stem in recipes:
        return RECIPES / f"{stem}.yaml"
    if os.path.isdir(file):
        raise UserError(
            f"{name}: is a folder, not a config. For images, use {argument('data_dir')}."
        )
    nearby_files = [
        os.path.join(os.path.dirname(name), sibling.name) for sibling in file.parent.glob("*.y*ml")
    ]
    guess = nearest(name, [*nearby_files, *recipes])
    fix = f"Did you mean {guess}?" if guess else f"The recipes are {listing(recipes, 20)}."
    raise UserError(f"{name}: no such file or recipe. {fix}")


def override_layer(overrides: Iterable[str], flag: str = "--set") -> Layer:
    """Parses `KEY=VALUE` overrides into a layer. Errors name `flag` as their source.

    A Python caller may give one override as a string.
    """
    layer = Layer()
    for override in [overrides] if isinstance(overrides, str) else overrides:
        dotted, equals, text = override.partition("=")
        key = tuple(dotted.strip().split("."))
        if not equals or not all(key) or len(key) > yaml_text.MAX_DEPTH:
            raise UserError(f"{flag} {override[:60]}: write KEY=VALUE, as in train.epochs=5.")
        text = text.strip()
        # A value is parsed as YAML only if it starts with a bracket or a quote, or is a null. This
        # lets a path contain `#` or `: `.
        is_yaml = text.startswith(("[", "{", "'", '"')) or text in yaml_text.NULLS
        value = yaml_text.parse(text, flag).value if is_yaml else yaml_text.Unquoted(text)
        set_key(layer.values, key, value)
        layer.places.update({key[: n + 1]: flag for n in range(len(key))})
    return layer


def text_layer(data: bytes, source: str) -> Layer:
    """Parses the bytes of a YAML file into a layer. Errors name `source` as the file."""
    document = yaml_text.parse(yaml_text.decode(data, source), source)
    if not isinstance(document.value, dict | None):
        raise UserError(
            f"{source}:1: should hold `key: value` lines, with a space after the colon."
        )
    places = {key: f"{source}:{line}" for key, line in document.lines.items()}
    return Layer(document.value or {}, places, document.blanks)


def file_layer(file: Path, children: tuple[Path, ...] = ()) -> Layer:
    """Reads a config file, and merges it over its chain of `base` files.

    `children` lists the files that inherit from `file`, so that a cycle can be detected.
    """
    try:
        with file.open("rb") as stream:
            layer = text_layer(stream.read(yaml_text.MAX_BYTES + 1), str(file))
    except OSError as error:
        raise UserError(f"{file}: cannot be read: {error.strerror}.") from None
    name = layer.values.pop("base", None)
    if name is None:
        return layer.over(Layer())
    place = f"{layer.places.get(('base',), file)}: base"
    chain = (*children, file)
    if not isinstance(name, str):
        raise UserError(f"{place}: should name one file or recipe.")
    try:
        base = find(name, file.parent)
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
    if any(base.samefile(child) for child in chain):
        cycle = " -> ".join(str(step) for step in (*chain, base))
        raise UserError(f"{place}: goes in a cycle ({cycle}). Remove one `base`.")
    if len(chain) > MAX_BASES:
        raise UserError(
            f"{place}: the chain of base files is over {MAX_BASES} files deep. Merge some of the "
            "files."
        )
    return layer.over(file_layer(base, chain))


def build(layer: Layer) -> ExperimentConfig:
    """Builds the config from a merged layer.

    Inherited keys that a later key contradicts are dropped. Any other mistake raises a `UserError`
    that says where the key was written.
    """
    try:
        return ExperimentConfig.parse(_with_types(layer.values, ()))
    except ConfigError as error:
        if error.rival and layer.drop_earlier(error.key, error.rival, error.is_mutual):
            return build(layer)
        message = str(error)
        if isinstance(error, UnknownKeyError):
            matching_keys = [
                key for key in _all_keys(ExperimentConfig) if _ends_with(key, error.key[-1])
            ]
            if matching_keys:
                position = _describe_position(matching_keys[0])
                message = f"{'.'.join(error.key)}: unknown key. It belongs at {position}."
        place = layer.place_of(error.key)
        raise UserError(f"{place}: {message}" if place else message) from None


def _ends_with(dotted: str, tail: str) -> bool:
    return f".{dotted}".endswith(f".{tail}")


def _describe_position(dotted: str) -> str:
    """Describes where a dotted key belongs in a YAML file, for an error message."""
    *parents, _ = dotted.split(".")
    return f"{dotted}, indented under {parents[-1]}" if parents else "the top level"


def _all_keys(section: type[Section]) -> Iterator[str]:
    """Yields the dotted name of every key in `section` and in its nested sections."""
    for name, field in section.fields().items():
        yield name
        kind = field.metadata.get("kind")
        if kind is None:
            continue
        for inner in kind.kinds.values() if isinstance(kind, Choice) else [kind]:
            yield from (f"{name}.{key}" for key in _all_keys(inner))


def _with_types(value: Any, key: Key) -> Any:
    """Guesses the types of arguments for users' own code, which have no declared types.

    All other scalars stay text, and are later parsed by the type of their key.
    """
    if key in (("model", "model_params"), ("train", "callbacks", "custom")):
        return yaml_text.typed(value)
    if isinstance(value, dict):
        return {name: _with_types(item, (*key, name)) for name, item in value.items()}
    return yaml_text.as_text(value)
