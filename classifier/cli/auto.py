"""Train the best model that fits in a time budget, without a config.

The command has a first model within a minute. It then tries more images, stronger backbones and
fine-tuning, and exports the best model. Run it again to continue, with more minutes if you like.
With --classes, the images need no labels.
"""

import argparse
import shlex
import time

from classifier.cli import closing
from classifier.cli.flags import add_classes_flag, add_ray_flag, add_run_dir_flags, add_set_flag
from classifier.runtime import ray_cluster
from classifier.runtime.startup import import_tensorflow


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("data", metavar="DATA", help="the images: a folder, an archive or a table")
    parser.add_argument(
        "--minutes",
        type=float,
        default=10,
        metavar="N",
        help="the time budget in minutes (default: 10)",
    )
    parser.add_argument(
        "--max_megabytes",
        type=float,
        metavar="N",
        help="also write a quantized int8 LiteRT export of at most N megabytes, and choose a model "
        "that is small enough",
    )
    add_classes_flag(
        parser, "for images without labels: train from the names of these classes alone"
    )
    add_run_dir_flags(parser, "runs/NAME-auto")
    add_set_flag(parser)
    add_ray_flag(parser)


def run(flags: argparse.Namespace) -> None:
    start_time = time.monotonic()
    import_tensorflow()
    with ray_cluster.connected(flags.ray):
        closing.show(_train(flags, start_time))


def _train(flags: argparse.Namespace, start_time: float) -> list[str]:
    """Carries out the command, and returns the lines to print."""
    from classifier.data.class_names import parse_classes
    from classifier.workflows.auto.command import run_auto, run_from_names
    from classifier.workflows.auto.finishing import describe_cost
    from classifier.workflows.auto.request import Request

    request = Request(
        flags.data,
        flags.minutes,
        flags.model_dir,
        flags.set,
        calibrates=flags.classes is None,
        max_megabytes=flags.max_megabytes,
    )
    if flags.classes is not None:
        classes = parse_classes(flags.classes)
        config, summary, caveat, _ = run_from_names(request, classes, start_time, flags.restart)
        cost = describe_cost(f"{config.run_path}/export")
        return [cost, *closing.words(config, summary), *caveat]
    config, summary, trials, comparison = run_auto(request, start_time, flags.restart)
    scores = {key: value for key, value in summary.items() if key != "validation"}
    params_file = shlex.quote(f"{config.run_path}/params.yaml")
    new_run_dir = shlex.quote(f"{config.run_path}-again")
    repeat = (
        f"  classifier train --config {params_file} --model_dir {new_run_dir}"
        "  # the same model again"
    )
    cost = describe_cost(f"{config.run_path}/export")
    return [*trials, cost, *closing.words(config, scores), repeat, *comparison]
