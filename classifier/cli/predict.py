"""Classify images with a run or its export."""

import argparse
import csv
import json
import sys
from collections.abc import Callable
from typing import Any

import classifier
from classifier.errors import UserError, listing
from classifier.runtime.console import printable

Write = Callable[[dict[str, Any]], object]


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="RUN_DIR|EXPORT_DIR")
    parser.add_argument("paths", metavar="PATH", nargs="+", help="a file, folder or pattern")
    parser.add_argument("--top_k", type=int, default=1, metavar="N", help="classes an image")
    parser.add_argument("--output_format", choices=tuple(_FORMATS), default="table")


def run(flags: argparse.Namespace) -> None:
    if flags.top_k < 1:
        raise UserError(f"--top_k: should be 1 or more, not {flags.top_k}.")
    predictor = classifier.Predictor(flags.model)
    top_k = min(flags.top_k, len(predictor.class_names))
    write, scored, failed = _FORMATS[flags.output_format](predictor.class_names, top_k), 0, 0
    for result in predictor.stream(flags.paths, top_k):
        if "error" in result:
            failed += 1
            print(f"error: {_one_line(result['path'])}: {result['error']}", file=sys.stderr)
        else:
            scored += 1
            write(result)
            sys.stdout.flush()
    if not scored + failed:
        raise UserError(f"{listing(flags.paths, 3)}: holds no images.")
    if failed:
        raise UserError(f"{failed:,} could not be read, and {scored:,} were scored.")


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def _table(class_names: list[str], top_k: int) -> Write:
    width = min(max(len(_one_line(name)) for name in class_names), 30)

    def write(result: dict[str, Any]) -> None:
        cells = (
            f"{_one_line(each['class_name']):{width}} {each['probability']:6.1%}"
            for each in result["top_k"]
        )
        print(*cells, _one_line(result["path"]), sep="   ")

    return write


def _csv(class_names: list[str], top_k: int) -> Write:
    writer, keys = csv.writer(sys.stdout, lineterminator="\n"), ("class_name", "probability")
    more = (f"{key}_{rank}" for rank in range(2, top_k + 1) for key in keys)
    writer.writerow(["path", *keys, *more])

    def text(cell: str) -> str:
        """A spreadsheet would run what starts like a formula."""
        return "'" * cell.lstrip().startswith(("=", "+", "-", "@")) + _one_line(cell)

    def write(result: dict[str, Any]) -> None:
        pairs = ((text(e["class_name"]), f"{e['probability']:.6f}") for e in result["top_k"])
        writer.writerow([text(result["path"]), *(cell for pair in pairs for cell in pair)])

    return write


def _jsonl(class_names: list[str], top_k: int) -> Write:
    return lambda result: print(json.dumps(result))


_FORMATS = {"table": _table, "csv": _csv, "jsonl": _jsonl}
