"""Accepts the flags of Model Garden's `classifier_trainer` and of absl.

It also accepts the flags of a Model Garden fork that changes the batch size in the middle of
training.
"""

import argparse
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from classifier.config.files import reading, yaml_text
from classifier.config.files.layers import Layer, set_key
from classifier.errors import UserError
from classifier.garden.defaults import MODEL_TYPES
from classifier.runtime.files import is_remote, read_before_tensorflow

log = logging.getLogger(__name__)
# Each of these flags sets one config key.
_KEY_BY_FLAG = {
    "tpu": "runtime.tpu",
    "log_steps": "train.time_history.log_steps",
    "run_eagerly": "runtime.run_eagerly",
    "init_chkpt": "train.init_checkpoint",
    "freeze_lr": "train.freeze_lr",
    "SWITCH_FROM": "train.init_batch_size",
    "SWITCH_TO": "train_dataset.batch_size",
}
# Model Garden accepts these flags, but its classifier never reads them.
_UNREAD_FLAGS = """train_batch_size eval_batch_size precision save_checkpoint_freq tpu_zone
tpu_gcp_project num_tpu_shards num_gpus ng worker_hosts task_index all_reduce_alg ara num_packs
strategy_type log_dir logger_levels stderrthreshold"""
# These absl switches are accepted and ignored, because logs always go to stderr without a prefix.
_LOGGING_SWITCHES = ("logtostderr", "alsologtostderr", "showprefixforinfo")
_LEVELS = {"fatal": -3, "error": -2, "warning": -1, "warn": -1, "info": 0, "debug": 1}
_ASSIGNMENT = re.compile(
    r"""\s*([A-Za-z][\w.]*)(?:\[(\d{1,3})\])?\s*=\s*('[^']*'|"[^"]*"|\[[^\]]*\]|[^,]*)\s*(?:,|$)"""
)


def add_flags(parser: argparse.ArgumentParser, show_in_help: bool = True) -> None:
    """Adds Model Garden's flags. They work whether or not `--help` lists them."""
    group = parser.add_argument_group(
        "Model Garden's flags (see docs/from-model-garden.md)" if show_in_help else None
    )

    def help_text(text: str) -> str:
        return text if show_in_help else argparse.SUPPRESS

    group.add_argument(
        "--model_type",
        type=str.lower,
        choices=MODEL_TYPES,
        help=help_text("start from Model Garden's default config for this model"),
    )
    group.add_argument(
        "--dataset",
        type=str.lower,
        choices=("imagenet",),
        help=help_text("the dataset of that default config; needs --model_type"),
    )
    group.add_argument(
        "--config_file",
        metavar="FILE",
        help=help_text("a YAML file with Model Garden's keys, applied after --config"),
    )
    group.add_argument(
        "--params_override",
        metavar="A=1,B=2|YAML|FILE",
        help=help_text(
            "override Model Garden's keys after --config_file: comma-separated assignments, YAML "
            "or JSON text, or a file"
        ),
    )
    group.add_argument(
        "--flagfile", metavar="FILE", help=help_text("read more flags from FILE, one on each line")
    )
    group.add_argument(
        "--verbosity",
        "--v",
        "-v",
        type=_parse_verbosity,
        metavar="LEVEL",
        help=help_text("the absl log level; -1 hides the progress and shows only warnings"),
    )
    for name, key in _KEY_BY_FLAG.items():
        text = help_text(f"set the config key {key}")
        if name in ("run_eagerly", "freeze_lr"):
            _add_switch(group, name, text)
        else:
            group.add_argument(f"--{name}", metavar="VALUE", help=text)
    for name in _LOGGING_SWITCHES:
        _add_switch(group, name, argparse.SUPPRESS)
    for name in _UNREAD_FLAGS.split():
        group.add_argument(f"--{name}", dest=f"unread_{name}", help=argparse.SUPPRESS)


def expand(arguments: Sequence[str]) -> list[str]:
    """Replaces each `--flagfile` with the flags in that file, and absl's `-flag` with `--flag`."""
    from absl import flags

    try:
        expanded = flags.FlagValues().read_flags_from_files(list(arguments), force_gnu=True)
    except flags.Error as error:
        raise UserError(f"--flagfile: {error}") from None
    return [
        re.sub(r"^-(?=[A-Za-z]\w+(=|$))", "--", argument.lstrip("\ufeff")) for argument in expanded
    ]


def layers(flags: argparse.Namespace) -> list[Layer]:
    """Returns the config layers that the flags give, in Model Garden's order and with its keys."""
    if flags.dataset and not flags.model_type:
        raise UserError(f"--dataset: needs --model_type, one of {', '.join(MODEL_TYPES)}.")
    if flags.verbosity is not None and flags.verbosity < 0:
        logging.getLogger("classifier").setLevel(logging.INFO - 10 * flags.verbosity)
    unread_flags = [
        f"--{name}"
        for name in _UNREAD_FLAGS.split()
        if getattr(flags, f"unread_{name}") is not None
    ]
    if unread_flags:
        log.warning(
            f"{', '.join(unread_flags)}: not used, because Model Garden's classifier ignores "
            "these flags too."
        )
    if flags.config_file and not flags.model_type:
        log.warning(
            "--config_file: without --model_type, the keys that the file leaves out get this "
            "program's defaults, not Model Garden's. Add --model_type for Model Garden's "
            "defaults."
        )
    flag_layer = Layer()

    def assign(flag: str, dotted: str, value: Any) -> None:
        key = tuple(dotted.split("."))
        set_key(flag_layer.values, key, value)
        flag_layer.places[key] = f"--{flag}"

    for flag, dotted in _KEY_BY_FLAG.items():
        if (value := getattr(flags, flag)) is not None:
            assign(flag, dotted, value)
    if flags.SWITCH_TO:
        assign("SWITCH_TO", "train_dataset.use_per_replica_batch_size", False)
    if flags.model_type and flags.data_dir:
        for section in ("train_dataset", "validation_dataset"):
            assign("data_dir", f"{section}.data_dir", flags.data_dir)
    texts = {f"--{name}": getattr(flags, name) for name in ("config_file", "params_override")}
    return [
        *(_parse_overrides(text, flag).over(Layer()) for flag, text in texts.items() if text),
        flag_layer,
    ]


def _parse_overrides(text: str, flag: str) -> Layer:
    """Parses comma-separated assignments, YAML or JSON text, or the file that `text` names."""
    if _ASSIGNMENT.match(text):
        return _parse_assignments(text.strip(), flag)
    if is_remote(text):
        try:
            return reading.text_layer(read_before_tensorflow(text), text)
        except OSError as error:
            raise UserError(f"{flag}: cannot read {text}: {error.strerror}.") from None
    if isinstance(yaml_text.parse(text, flag).value, dict):
        return reading.text_layer(text.encode(errors="replace"), flag)
    return reading.file_layer(reading.find(text, Path()))


def _parse_assignments(text: str, flag: str) -> Layer:
    """Parses Model Garden's assignments, such as `a.b=1,c=[2,3]` or `c[0]=2,c[1]=3`."""
    assignments = []
    lists: dict[str, dict[int, str]] = {}
    position = 0
    while position < len(text):
        match = _ASSIGNMENT.match(text, position)
        if not match:
            raise UserError(
                f"{flag}: cannot parse the text near {text[position:][:40]!r}. Write assignments "
                "as in a.b=1,c=[2,3]."
            )
        name, index, value = match.groups()
        if index:
            lists.setdefault(name, {})[int(index)] = value
        else:
            assignments.append(f"{name}={value}")
        position = match.end()
    for name, items in lists.items():
        if sorted(items) != list(range(len(items))):
            raise UserError(f"{flag}: {name}: give every element of the list, from [0] on.")
        assignments.append(f"{name}=[{', '.join(items[i] for i in sorted(items))}]")
    return reading.override_layer(assignments, flag)


def _add_switch(group: Any, name: str, text: str) -> None:
    """Adds an absl-style boolean flag, which accepts `--name`, `--name=false` and `--noname`."""

    def boolean(value: str) -> bool:
        if value.lower() not in ("true", "t", "1", "false", "f", "0"):
            raise ValueError(value)
        return value.lower() in ("true", "t", "1")

    group.add_argument(f"--{name}", nargs="?", const=True, type=boolean, metavar="BOOL", help=text)
    group.add_argument(
        f"--no{name}", dest=name, action="store_const", const=False, help=argparse.SUPPRESS
    )


def _parse_verbosity(text: str) -> int:
    return _LEVELS[text.lower()] if text.lower() in _LEVELS else int(text)
