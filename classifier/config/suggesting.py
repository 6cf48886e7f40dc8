"""Knows which keys say how data is read, and builds the commands that messages suggest."""

import json
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from classifier.config.experiment import ExperimentConfig
from classifier.config.files import reading
from classifier.config.files.layers import keys_in
from classifier.errors import UserError

DATASETS = ("train_dataset", "validation_dataset", "test_dataset")
# These dataset keys control training and splitting, and do not affect how the data is read.
TRAINING_KEYS = (
    "augmenter",
    "sampling",
    "batch_size",
    "use_per_replica_batch_size",
    "validation_fraction",
    "fold",
    "cross_validation_folds",
    "split_by",
    "max_examples",
    "duplicates",
)


def command_for(name: str, config: ExperimentConfig, without: Collection[str] = ()) -> str:
    """Returns a command `classifier NAME DATA --set ...` that reads the data as `config` does.

    The command leaves out `TRAINING_KEYS`, and the dataset keys in `without`.
    """
    command = shlex.join(["classifier", name, config.train_dataset.data_dir or "DATA"])
    return (
        f"{command} {as_flags(dict(_keys_to_repeat(config, {*TRAINING_KEYS, *without})))}".rstrip()
    )


def check_reading_keys(
    overrides: Iterable[str], command: str, also_accepted: Sequence[str] = ()
) -> None:
    """Raises a UserError for any override that has no effect on a command that trains nothing."""
    accepted_keys = ("task", "model.pretrained", "runtime.precision", *also_accepted)
    for parts in keys_in(reading.override_layer(overrides).values):
        key = ".".join(parts)
        is_accepted = parts in (("model",), ("runtime",)) or any(
            f"{key}.".startswith(f"{accepted}.") for accepted in (*accepted_keys, *DATASETS)
        )
        if not is_accepted or parts[-1] in TRAINING_KEYS:
            raise UserError(
                f"{key}: cannot be used with `{command}`, which accepts only "
                f"{', '.join(accepted_keys)} and the keys that say how the data is read. Remove "
                "the key."
            )


def as_flags(keys: Mapping[str, Any]) -> str:
    """Returns `--set KEY=VALUE` for each dotted key, quoted for a shell."""
    return " ".join(
        f"--set {shlex.quote(f'{key}={_as_yaml(value)}')}" for key, value in keys.items()
    )


def _keys_to_repeat(config: ExperimentConfig, without: set[str]) -> Iterator[tuple[str, Any]]:
    """Yields each non-default key that the suggested command must repeat, with its value."""
    if config.states("task"):
        yield "task", config.task
    for name in DATASETS:
        section = getattr(config, name)
        for key, value in section.to_dict().items():
            is_the_data = (name, key) == ("train_dataset", "data_dir")
            if section.states(key) and key not in without and not is_the_data:
                yield f"{name}.{key}", value
    if config.model.pretrained:
        yield "model.pretrained", config.model.pretrained
    if config.runtime.states("precision"):
        yield "runtime.precision", config.runtime.precision


def _as_yaml(value: Any) -> str:
    """Formats a value so that `--set` reads it back unchanged, with quotes only if needed."""
    is_plain = isinstance(value, str) and re.fullmatch(r"[\w./][\w./-]*", value)
    if is_plain and value.lower() not in ("null", "none"):
        return str(value)
    if isinstance(value, str) and re.fullmatch(r"[(^][^\s#:'\"]*", value):  # a regular expression
        return value
    return json.dumps(value, ensure_ascii=False)
