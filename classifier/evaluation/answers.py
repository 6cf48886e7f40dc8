"""Formats each image's answer, for `predict` and for a run's `answers.csv`."""

import csv
import io
import logging
from collections.abc import Iterable, Iterator
from typing import Any

from classifier.inference.decisions import VERDICTS
from classifier.inference.model import AnsweredSplit
from classifier.runs.directory import RunDirectory
from classifier.runtime import ownership
from classifier.tasks.base import Task
from classifier.tasks.records import Decided
from classifier.text import escape_cell

log = logging.getLogger(__name__)
_FILE = "answers.csv"
_FIRST_COLUMNS = ("split", "path", "label")


def answers_of(task: Task, decided: Decided, top_k: int = 1) -> Iterator[dict[str, Any]]:
    """Splits a batch of outputs into one `predict` result for each image."""
    for values in zip(*decided.values(), strict=True):
        row = dict(zip(decided, values, strict=True))
        verdict = {"decision": VERDICTS[row["decision_id"]]} if "decision_id" in row else {}
        yield task.presentation.answer(row, top_k) | verdict


def csv_cells(task: Task, answer: dict[str, Any]) -> dict[str, str]:
    """Formats one image's answer as CSV cells, keyed by column name."""
    cells = dict(task.presentation.cells(answer))
    if "decision" in answer:
        cells["decision"] = answer["decision"]
    return {column: format_cell(column, value) for column, value in cells.items()}


def write_answers(run: RunDirectory, task: Task, splits: Iterable[AnsweredSplit]) -> None:
    """Writes the run's `answers.csv`, unless another program's file already has that name."""
    path = run / _FILE
    if not ownership.is_replaceable(path, ownership.starts_with(",".join(_FIRST_COLUMNS))):
        log.warning(
            f"{path} was not written by classifier, so it is left alone and the answers are not "
            "saved. Move that file to get them."
        )
        return
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    for answered in splits:
        split, examples = answered.split, answered.examples
        for index, answer in enumerate(answers_of(task, answered.decided)):
            cells = csv_cells(task, answer)
            if buffer.tell() == 0:
                writer.writerow([*_FIRST_COLUMNS, *cells])
            image_path = escape_cell(examples.path(index))
            label = escape_cell(examples.label_text(index))
            writer.writerow([split, image_path, label, *cells.values()])
    run.files.write(path, buffer.getvalue().encode(errors="backslashreplace"))


def format_cell(column: str, value: str | float) -> str:
    if isinstance(value, str):
        return escape_cell(value)
    return f"{value:.6f}" if column.startswith("probability") else f"{value:.8g}"
