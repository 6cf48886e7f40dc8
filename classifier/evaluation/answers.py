"""Each image's answer, as `predict` gives it and as a run's `answers.csv` lists it."""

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
from classifier.text import as_cell

log = logging.getLogger(__name__)
_FILE = "answers.csv"
_FIRST_COLUMNS = ("split", "path", "label")


def answers_of(task: Task, decided: Decided, top_k: int = 1) -> Iterator[dict[str, Any]]:
    for values in zip(*decided.values(), strict=True):
        row = dict(zip(decided, values, strict=True))
        verdict = {"decision": VERDICTS[row["decision_id"]]} if "decision_id" in row else {}
        yield task.presentation.answer(row, top_k) | verdict


def cells_of(task: Task, answer: dict[str, Any]) -> dict[str, str]:
    """For a CSV file."""

    def text(name: str, value: str | float) -> str:
        if isinstance(value, str):
            return as_cell(value)
        return f"{value:.6f}" if name.startswith("probability") else f"{value:.8g}"

    cells = task.presentation.cells(answer) | {
        key: answer[key] for key in answer.keys() & {"decision"}
    }
    return {name: text(name, value) for name, value in cells.items()}


def write_answers(run: RunDirectory, task: Task, splits: Iterable[AnsweredSplit]) -> None:
    path = run / _FILE
    if not ownership.is_replaceable(path, ownership.starts_with(",".join(_FIRST_COLUMNS))):
        log.warning(f"{path} was not written by classifier, so the answers are not saved. Move it.")
        return
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    for split, examples, _, decided in splits:
        for index, answer in enumerate(answers_of(task, decided)):
            cells = cells_of(task, answer)
            if not text.tell():
                writer.writerow([*_FIRST_COLUMNS, *cells])
            own = (examples.path(index), examples.label_text(index))
            writer.writerow([split, *map(as_cell, own), *cells.values()])
    run.files.write(path, text.getvalue().encode(errors="backslashreplace"))
