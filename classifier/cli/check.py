"""Check a config and its data without training.

The command reads every image, describes the data and the training plan, and writes a picture of one
augmented batch. With --device or --tpu_topology, it reads no data, and checks the training step for
that hardware instead.
"""

import argparse
import json
from typing import Any

from classifier.cli.flags import add_config_flags, config_from
from classifier.garden import flags as garden_flags
from classifier.runtime.console import printable, recorded_warnings
from classifier.runtime.startup import import_tensorflow


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser)
    parser.add_argument(
        "--model_dir",
        metavar="DIR",
        help="the run directory that training would use; the picture of a batch is written next to "
        "it, as DIR-batch.png",
    )
    parser.add_argument(
        "--output_format",
        choices=("text", "json"),
        default="text",
        help="print lines of text, or one JSON object (default: text)",
    )
    device = parser.add_mutually_exclusive_group()
    device.add_argument(
        "--device",
        choices=("gpu",),
        type=str.lower,
        help="check that every operation of the training step has a GPU kernel, without reading "
        "the data",
    )
    device.add_argument(
        "--tpu_topology",
        metavar="TOPOLOGY",
        help="check that the training step compiles for a TPU such as v5e:2x2 and fits in its "
        "memory, without reading the data",
    )
    garden_flags.add_flags(parser, show_in_help=False)
    parser.epilog = "Model Garden's flags are accepted too. See docs/from-model-garden.md."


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
            all_lines = list(lines)
            print(json.dumps(figures | {"warnings": warnings, "lines": all_lines}))
        for line in lines:
            print(printable(line), flush=True)
