"""Writes a job's results as CSV, JSON Lines or Parquet. The same rows give the same bytes."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from classifier.evaluation.answers import answers_of, format_cell
from classifier.serving.batches import Result
from classifier.tasks.base import Task

Row = dict[str, Any]  # A missing column is an empty cell.
Blocks = Iterable[list[Row]]


class Schema(NamedTuple):
    """Holds a table's columns, and the function that turns a result into a row."""

    columns: Mapping[str, type]  # the type of each column's cells: str, float or np.ndarray
    row_of: Callable[[Result], Row]


def schema_of_answers(task: Task, top_k: int) -> Schema:
    """Returns the schema of `predict`, which depends on the model and not on the inputs."""
    decided = task.decide(task.activate(np.zeros((1, task.width), np.float32)))
    example = task.presentation.cells(next(answers_of(task, decided, top_k)))
    answer_columns = {name: type(cell) for name, cell in example.items()}

    def row_of(result: Result) -> Row:
        return result if "error" in result else result | task.presentation.cells(result)

    return Schema({"path": str, "id": str, **answer_columns, "decision": str, "error": str}, row_of)


EMBEDDINGS = Schema({"path": str, "id": str, "embedding": np.ndarray, "error": str}, dict)


def _write_csv(file: BinaryIO, columns: Mapping[str, type], blocks: Blocks) -> None:
    def write(lines: Iterable[Iterable[str]]) -> None:
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(lines)
        file.write(text.getvalue().encode(errors="backslashreplace"))

    write([columns])
    for rows in blocks:
        write([format_cell(name, row.get(name, "")) for name in columns] for row in rows)


def _write_json_lines(file: BinaryIO, columns: Mapping[str, type], blocks: Blocks) -> None:
    for rows in blocks:
        lines = (json.dumps({name: row.get(name) for name in columns}) + "\n" for row in rows)
        file.write("".join(lines).encode())


def _write_parquet(file: BinaryIO, columns: Mapping[str, type], blocks: Blocks) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    types = {str: pa.string(), float: pa.float32(), np.ndarray: pa.list_(pa.float32())}
    schema = pa.schema({name: types[kind] for name, kind in columns.items()})
    texts = [name for name, kind in columns.items() if kind is str]

    def storable(cell: Any) -> Any:
        """Escapes the bytes of a file name that are not UTF-8."""
        return cell.encode(errors="backslashreplace") if isinstance(cell, str) else cell

    with pq.ParquetWriter(file, schema, use_dictionary=texts) as writer:
        for rows in filter(None, blocks):
            cells = {name: [storable(row.get(name)) for row in rows] for name in columns}
            writer.write_table(pa.table(cells, schema))


WRITERS = {".csv": _write_csv, ".jsonl": _write_json_lines, ".parquet": _write_parquet}
