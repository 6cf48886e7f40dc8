"""Try a config without training: on its data, or with the TPU compiler."""

import argparse

from classifier.cli.flags import add_config_flags, config_from
from classifier.garden import flags as garden_flags
from classifier.runtime.console import printable
from classifier.runtime.startup import import_tensorflow


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flags(parser)
    parser.add_argument("--model_dir", metavar="DIR", help="the picture is written beside it")
    parser.add_argument(
        "--tpu_topology",
        metavar="v5e:2x2",
        help="read no data; say whether the train step compiles for this TPU and fits its memory",
    )
    garden_flags.add_flags(parser)


def run(flags: argparse.Namespace) -> None:
    config = config_from(flags)
    import_tensorflow()
    from classifier.training.check import check_experiment, check_on_tpu

    topology = flags.tpu_topology
    for line in check_on_tpu(config, topology) if topology else check_experiment(config):
        print(printable(line), flush=True)
