"""Classify images with a run, its export or a published model."""

import argparse
import csv
import json
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import classifier
from classifier.cli.flags import add_model_argument
from classifier.errors import UserError, listing
from classifier.runtime.console import printable
from classifier.runtime.startup import IMPORTING
from classifier.text import as_cell

if TYPE_CHECKING:
    from classifier.tasks.base import Task

Write = Callable[[dict[str, Any]], object]


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_image_flags(parser)
    parser.add_argument("--top_k", type=int, default=1, metavar="N", help="classes an image")
    parser.add_argument("--output_format", choices=tuple(_FORMATS), default="table")
    parser.add_argument(
        "--explain", metavar="DIR", help="write heatmaps, and the nearest training images, here"
    )


def add_image_flags(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    parser.add_argument(
        "paths", metavar="PATH", nargs="+", help="a file, folder, pattern, archive or table"
    )
    parser.add_argument("--image_dir", metavar="DIR", help="where the paths in a table start")


def run(flags: argparse.Namespace) -> None:
    if flags.top_k < 1:
        raise UserError(f"--top_k: should be 1 or more, not {flags.top_k}.")
    if flags.explain and os.path.isfile(flags.explain):
        raise UserError(f"--explain: {flags.explain} is a file. Name a folder.")
    predictor = classifier.Predictor(flags.model)
    from classifier.serving.inputs import has_ids

    keys = ["path", *["id"] * (flags.output_format == "csv" and any(map(has_ids, flags.paths)))]
    write, written = _FORMATS[flags.output_format](predictor.model.task, keys), set[str]()
    stream = predictor.stream_explanations if flags.explain else predictor.stream
    for result in readable(stream(flags.paths, flags.top_k, image_dir=flags.image_dir), flags):
        write(_with_files(result, flags.explain, written) if flags.explain else result)
        sys.stdout.flush()


def readable(
    results: Iterator[dict[str, Any]], flags: argparse.Namespace
) -> Iterator[dict[str, Any]]:
    """Yields the readable images' results. It names each other image, and fails at the end."""
    from classifier.serving.inputs import has_ids

    if flags.image_dir and not any(map(has_ids, flags.paths)):
        raise UserError("--image_dir: is for a table's paths. Name the table, or remove it.")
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
        raise UserError(f"{failed:,} could not be read, and {scored:,} were scored.")


def _with_files(result: dict[str, Any], folder: str, written: set[str]) -> dict[str, Any]:
    """With the paths of its pictures in place of them."""
    from classifier.evaluation.pictures import write_png

    name = os.fsdecode(os.fsencode(os.path.splitext(os.path.basename(result["path"]))[0])[:150])
    result["heatmap"] = result.pop("picture")
    for key, ending in (("heatmap", "heatmap"), ("nearest_picture", "nearest")):
        if key in result:
            result[key] = write_png(result[key], os.path.join(folder, f"{name}-{ending}"), written)
            written.add(result[key])
    return result


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def _table(task: "Task", keys: list[str]) -> Write:
    def write(result: dict[str, Any]) -> None:
        verdict = f"{result['decision']:10}  " if "decision" in result else ""
        which = result["path"] + (f"  (id {result['id']})" if "id" in result else "")
        which += f"  -> {result['heatmap']}" if "heatmap" in result else ""
        print(_one_line(verdict + task.presentation.line(result) + which))

    return write


def _csv(task: "Task", keys: list[str]) -> Write:
    from classifier.evaluation.answers import cells_of

    writer, header = csv.writer(sys.stdout, lineterminator="\n"), list[str]()

    def write(result: dict[str, Any]) -> None:
        cells = {key: as_cell(result.get(key, "")) for key in keys} | cells_of(task, result)
        if not header:
            header.extend(cells)
            writer.writerow(map(_one_line, header))
        writer.writerow(map(_one_line, cells.values()))

    return write


def _jsonl(task: "Task", keys: list[str]) -> Write:
    return lambda result: print(json.dumps(result))


_FORMATS = {"table": _table, "csv": _csv, "jsonl": _jsonl}
