"""Try a config without training: on its data, or for a GPU or a TPU."""

import argparse
import json
from typing import Any

from classifier.cli.flags import add_config_flags, config_from
from classifier.garden import flags as garden_flags
from classifier.runtime.console import printable, recorded_warnings
from classifier.runtime.startup import import_tensorflow


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser)
    parser.add_argument("--model_dir", metavar="DIR", help="the picture is written beside it")
    parser.add_argument("--output_format", choices=("text", "json"), default="text")
    device = parser.add_mutually_exclusive_group()
    device.add_argument(
        "--device",
        choices=("gpu",),
        type=str.lower,
        help="read no data; say whether a GPU has a kernel for every operation of the train step",
    )
    device.add_argument(
        "--tpu_topology",
        metavar="v5e:2x2",
        help="read no data; say whether the train step compiles for this TPU and fits its memory",
    )
    garden_flags.add_flags(parser)


def run(flags: argparse.Namespace) -> None:
    with recorded_warnings() as warnings:
        _check(flags, warnings)


def _check(flags: argparse.Namespace, warnings: list[str]) -> None:
    config = config_from(flags)
    import_tensorflow()
    from classifier.runtime.failures import explained_errors
    from classifier.workflows.check import check_experiment
    from classifier.workflows.device_checks import check_on_gpu, check_on_tpu

    figures: dict[str, Any] = {}
    if flags.tpu_topology:
        lines = check_on_tpu(config, flags.tpu_topology)
    else:
        lines = check_on_gpu(config) if flags.device else check_experiment(config, figures)
    with explained_errors():
        if flags.output_format == "json":
            said = list(lines)
            print(json.dumps(figures | {"warnings": warnings, "lines": said}))
        for line in lines:
            print(printable(line), flush=True)
