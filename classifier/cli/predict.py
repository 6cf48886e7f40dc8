"""Classify images with a trained or published model.

The command prints one result for each image. With --destination, it writes them to a file instead,
in a job that the same command resumes. Unreadable images are reported on stderr, and make the exit
status 2.
"""

import argparse
import csv
import functools
import json
import logging
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import classifier
from classifier.cli.flags import add_classes_flag
from classifier.cli.scoring import Scoring, add_image_flags, one_line
from classifier.errors import UserError
from classifier.runtime import ray_cluster
from classifier.runtime.console import printable
from classifier.text import escape_cell

if TYPE_CHECKING:
    from classifier.serving.inputs import Input
    from classifier.serving.predictor import Predictor
    from classifier.tasks.base import Task

log = logging.getLogger(__name__)
ResultWriter = Callable[[dict[str, Any]], object]


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_image_flags(parser)
    add_classes_flag(
        parser,
        "the classes to choose from, for an image-text model such as "
        "google/siglip-base-patch16-224, which needs no training",
    )
    parser.add_argument(
        "--top_k",
        type=int,
        default=1,
        metavar="N",
        help="how many of the likeliest classes to show for each image (default: 1)",
    )
    parser.add_argument(
        "--output_format",
        choices=tuple(_FORMATS),
        help="print aligned text, CSV, or one JSON object on each line (default: table)",
    )
    parser.add_argument(
        "--destination",
        metavar="FILE",
        help="write the results to this .csv, .jsonl or .parquet file; run the same command again "
        "to resume, or to score only the images that were added",
    )
    parser.add_argument(
        "--sort_into",
        metavar="DIR",
        help="put a link to each image, or a copy of it, in a sub-folder of DIR for its answer",
    )
    parser.add_argument(
        "--explain",
        metavar="DIR",
        help="explain each prediction: write a heatmap and a picture of the most similar training "
        "images to this folder",
    )


def run(flags: argparse.Namespace) -> None:
    _check_flags(flags)
    predictor = classifier.Predictor(flags.model, classes=flags.classes)
    predictor.check_top_k(flags.top_k)
    with ray_cluster.connected(flags.ray):
        if flags.destination or flags.sort_into:
            _score_in_bulk(flags, predictor)
        else:
            _print_results(flags, predictor)


def _check_flags(flags: argparse.Namespace) -> None:
    if flags.top_k < 1:
        raise UserError(f"--top_k: should be 1 or more, not {flags.top_k}.")
    if flags.explain and os.path.isfile(flags.explain):
        raise UserError(f"--explain: {flags.explain} is a file. Name a folder.")
    for name in ("destination", "sort_into", "ray"):
        if getattr(flags, name) == "":
            raise UserError(f"--{name}: is empty. Give it a value, or remove the flag.")
        if flags.explain and getattr(flags, name):
            raise UserError(f"--explain: cannot be used with --{name}. Remove one of the two.")
    if flags.destination and flags.output_format:
        raise UserError(
            "--output_format: cannot be used with --destination, whose ending gives the format. "
            "Remove the flag."
        )
    if flags.restart and not flags.destination:
        raise UserError("--restart: applies only with --destination. Remove the flag.")


def _print_results(flags: argparse.Namespace, predictor: "Predictor") -> None:
    from classifier.serving import batches

    scoring, write = Scoring(flags, predictor.model), _stdout_writer(flags, predictor.model.task)
    process = functools.partial(batches.answer_files, predictor.model, flags.top_k)
    if flags.explain:
        process = functools.partial(predictor.explainer.explain_files, flags.top_k)
    written: set[str] = set()
    for _, result in scoring.stream(process):
        write(_save_explanations(result, flags.explain, written) if flags.explain else result)
        sys.stdout.flush()
    scoring.require_all_read()


def _score_in_bulk(flags: argparse.Namespace, predictor: "Predictor") -> None:
    """Writes the destination, sorts the images, or does both, and ends with a summary."""
    from classifier.serving import batches
    from classifier.serving.bulk import tables
    from classifier.serving.bulk.destination import Destination
    from classifier.serving.bulk.sorting import Sorter
    from classifier.serving.bulk.summary import Summary

    model = predictor.model
    summary = Summary(model)
    sorter = Sorter(flags.sort_into, model, flags.paths) if flags.sort_into else None
    scoring = Scoring(flags, model, outputs=[sorter.folder] if sorter else [])
    process = functools.partial(batches.answer_and_measure_files, model, flags.top_k)

    def observe(item: "Input", result: dict[str, Any]) -> None:
        summary.add(result)
        if sorter:
            sorter.add(item, result)

    if flags.destination:
        destination = Destination(flags.destination, tables.WRITERS)
        schema = tables.schema_of_answers(model.task, flags.top_k)
        settings = {"command": "predict", "--top_k": flags.top_k}
        scoring.write(process, destination, schema, settings, observe)
    else:
        write = _stdout_writer(flags, model.task)
        for item, result in scoring.stream(process):
            observe(item, result)
            write({key: value for key, value in result.items() if key != batches.MEASURES})
    if scoring.has_results:
        text = "\n".join([*summary.lines(), *_closing_lines(flags, model.task)])
        print(printable(text), file=sys.stdout if flags.destination else sys.stderr, flush=True)
        if warning := summary.drift_warning:
            log.warning(warning)
    scoring.require_all_read()


def _closing_lines(flags: argparse.Namespace, task: "Task") -> Iterator[str]:
    if flags.sort_into:
        yield f"The images are sorted into {flags.sort_into}."
    if flags.destination:
        yield f"The results are in {flags.destination}."
        if task.presentation.has_names:
            yield "To label the images, least certain first, run:"
            yield f"  classifier label {shlex.quote(flags.destination)}"


def _stdout_writer(flags: argparse.Namespace, task: "Task") -> ResultWriter:
    from classifier.serving.inputs import has_ids

    keys = ["path"]
    if flags.output_format == "csv" and any(map(has_ids, flags.paths)):
        keys.append("id")
    return _FORMATS[flags.output_format or "table"](task, keys)


def _save_explanations(result: dict[str, Any], folder: str, written: set[str]) -> dict[str, Any]:
    """Writes the explanation pictures of `result` to `folder`, and replaces them with their paths.

    `written` holds the paths that were already written, so that no picture overwrites another.
    """
    from classifier.evaluation.pictures import write_png

    stem = os.path.splitext(os.path.basename(result["path"]))[0]
    name = os.fsdecode(os.fsencode(stem)[:150])  # File systems limit a name's length in bytes.
    result["heatmap"] = result.pop("picture")
    for key, ending in (("heatmap", "heatmap"), ("nearest_picture", "nearest")):
        if key in result:
            result[key] = write_png(result[key], os.path.join(folder, f"{name}-{ending}"), written)
            written.add(result[key])
    return result


def _table_writer(task: "Task", keys: list[str]) -> ResultWriter:
    def write(result: dict[str, Any]) -> None:
        decision = f"{result['decision']:10}  " if "decision" in result else ""
        source = result["path"] + (f"  (id {result['id']})" if "id" in result else "")
        source += f"  -> {result['heatmap']}" if "heatmap" in result else ""
        print(one_line(decision + task.presentation.line(result) + source))

    return write


def _csv_writer(task: "Task", keys: list[str]) -> ResultWriter:
    from classifier.evaluation.answers import csv_cells

    writer = csv.writer(sys.stdout, lineterminator="\n")
    header: list[str] = []

    def write(result: dict[str, Any]) -> None:
        cells = {key: escape_cell(result.get(key, "")) for key in keys} | csv_cells(task, result)
        if not header:
            header.extend(cells)
            writer.writerow(map(one_line, header))
        writer.writerow(map(one_line, cells.values()))

    return write


def _jsonl_writer(task: "Task", keys: list[str]) -> ResultWriter:
    return lambda result: print(json.dumps(result))


_FORMATS = {"table": _table_writer, "csv": _csv_writer, "jsonl": _jsonl_writer}
