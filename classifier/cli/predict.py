"""Classify images with a trained or published model.

The command prints one result for each image. Unreadable images are reported on stderr, and make the
exit status 2.
"""

import argparse
import csv
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import classifier
from classifier.cli.flags import add_classes_flag, add_model_argument
from classifier.errors import UserError, listing
from classifier.runtime.console import printable
from classifier.runtime.startup import IMPORTING
from classifier.text import escape_cell

if TYPE_CHECKING:
    from classifier.tasks.base import Task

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
        default="table",
        help="print aligned text, CSV, or one JSON object on each line (default: table)",
    )
    parser.add_argument(
        "--explain",
        metavar="DIR",
        help="explain each prediction: write a heatmap and a picture of the most similar training "
        "images to this folder",
    )


def add_image_flags(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument(
        "paths",
        metavar="PATH",
        nargs="+",
        help="the images: a file, a folder, a glob pattern, an archive or a table",
    )
    parser.add_argument(
        "--image_dir",
        metavar="DIR",
        help="the folder that the image paths in a table are relative to",
    )


def run(flags: argparse.Namespace) -> None:
    if flags.top_k < 1:
        raise UserError(f"--top_k: should be 1 or more, not {flags.top_k}.")
    if flags.explain and os.path.isfile(flags.explain):
        raise UserError(f"--explain: {flags.explain} is a file. Name a folder.")
    predictor = classifier.Predictor(flags.model, classes=flags.classes)
    from classifier.serving.inputs import has_ids

    keys = ["path"]
    if flags.output_format == "csv" and any(map(has_ids, flags.paths)):
        keys.append("id")
    write = _FORMATS[flags.output_format](predictor.model.task, keys)
    written: set[str] = set()
    stream = predictor.stream_explanations if flags.explain else predictor.stream
    for result in skip_unreadable(
        stream(flags.paths, flags.top_k, image_dir=flags.image_dir), flags
    ):
        write(_save_explanations(result, flags.explain, written) if flags.explain else result)
        sys.stdout.flush()


def skip_unreadable(
    results: Iterator[dict[str, Any]], flags: argparse.Namespace
) -> Iterator[dict[str, Any]]:
    """Yields the results of the readable images, and prints an error for each other image.

    After the last result, it raises `UserError` if any image was unreadable or none was found.
    """
    from classifier.serving.inputs import has_ids

    if flags.image_dir and not any(map(has_ids, flags.paths)):
        raise UserError(
            "--image_dir: applies only to the image paths in a table. Pass a table as PATH, or "
            "remove the flag."
        )
    scored = failed = 0
    for result in results:
        if "error" in result:
            failed += 1
            with IMPORTING:
                print(f"error: {_one_line(result['path'])}: {result['error']}", file=sys.stderr)
        else:
            scored += 1
            yield result
    if not scored + failed:
        raise UserError(f"{listing(flags.paths, 3)}: holds no images.")
    if failed:
        raise UserError(
            f"{failed:,} of the {failed + scored:,} images could not be read. The errors above "
            "name them."
        )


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


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def _table_writer(task: "Task", keys: list[str]) -> ResultWriter:
    def write(result: dict[str, Any]) -> None:
        decision = f"{result['decision']:10}  " if "decision" in result else ""
        source = result["path"] + (f"  (id {result['id']})" if "id" in result else "")
        source += f"  -> {result['heatmap']}" if "heatmap" in result else ""
        print(_one_line(decision + task.presentation.line(result) + source))

    return write


def _csv_writer(task: "Task", keys: list[str]) -> ResultWriter:
    from classifier.evaluation.answers import csv_cells

    writer = csv.writer(sys.stdout, lineterminator="\n")
    header: list[str] = []

    def write(result: dict[str, Any]) -> None:
        cells = {key: escape_cell(result.get(key, "")) for key in keys} | csv_cells(task, result)
        if not header:
            header.extend(cells)
            writer.writerow(map(_one_line, header))
        writer.writerow(map(_one_line, cells.values()))

    return write


def _jsonl_writer(task: "Task", keys: list[str]) -> ResultWriter:
    return lambda result: print(json.dumps(result))


_FORMATS = {"table": _table_writer, "csv": _csv_writer, "jsonl": _jsonl_writer}
