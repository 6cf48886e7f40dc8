"""A table's file, in any format, to its grids."""

import contextlib
import functools
import io
import itertools
import json
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from classifier.data.sources.tables import annotations, attribute_lists, delimited
from classifier.data.sources.tables.grid import Cells, Grid, Values, as_text, from_records
from classifier.errors import RunError, UserError
from classifier.runtime.files import files_at
from classifier.text import decode_text, encoding_of

MAX_BYTES = 2**30
_TEXT = (".csv", ".tsv", ".txt", ".lst")
_JSON = (".json", ".jsonl", ".ndjson")
PARQUET = (".parquet", ".pq")
EXTENSIONS = (*_TEXT, *_JSON, *PARQUET, ".xlsx", ".xlsm", ".xls", ".ods", ".xml")
_GLANCE_BYTES, _GLANCE_ROWS = 2**16, 500
_FIX = "Save it as UTF-8, or state the dataset's `encoding`, such as cp1251."


def is_table_name(name: str) -> bool:
    return name.lower().endswith(EXTENSIONS) and not name.rpartition("/")[2].startswith("~$")


def read(path: str, encoding: str | None, only_start: bool = False) -> list[Grid]:
    """A grid for each sheet. `only_start` is for a quick look at what may be no table at all."""
    files, name = files_at(path), path.lower()
    with library_errors(path):
        if name.endswith(PARQUET):
            return [read_parquet(path, _GLANCE_ROWS if only_start else None)]
        if only_start and name.endswith((*_TEXT, *_JSON[1:])):
            data = files.read_range(path, 0, _GLANCE_BYTES)
            data = data.rpartition(b"\n")[0] if len(data) == _GLANCE_BYTES else data
            text = data.decode(encoding or encoding_of(data), "replace")
        else:
            check_size(path, entry.size if (entry := files.entry(path)) else 0)
            data = files.read(path)
            if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
                return _workbook(path, data, _GLANCE_ROWS if only_start else None)
            if name.endswith(".xml"):
                return [annotations.of_cvat(path, data)]
            text = decode_text(data, path, _FIX, encoding)
        if name.endswith(_JSON):
            return [_json(path, text.lstrip("\ufeff"))]
        grid = attribute_lists.grid_of(text, path) or delimited.grid_of(text, path)
        return [attribute_lists.with_named_partitions(grid)]


@contextlib.contextmanager
def library_errors(path: str) -> Iterator[None]:
    """The readers of these formats raise errors of many kinds."""
    try:
        yield
    except (UserError, RunError):
        raise
    except KeyError as error:
        raise UserError(f"{path}: lacks the field {str(error)[:80]}. Save it again.") from None
    except Exception as error:
        reason = str(getattr(error, "strerror", None) or error).partition("\n")[0][:200]
        raise UserError(f"{path}: cannot be read: {reason}. Save or copy it again.") from None


def check_size(path: str, size: int) -> None:
    if size > MAX_BYTES:
        raise UserError(f"{path}: is over the limit of 1 GiB. Is it the table?")


def _workbook(path: str, data: bytes, most: int | None) -> list[Grid]:
    import openpyxl

    members = zipfile.ZipFile(io.BytesIO(data)).infolist() if _is_zip(data) else []
    if not any(member.filename.startswith("xl/") for member in members):
        raise UserError(f"{path}: is a spreadsheet that we cannot read. Save it as CSV or .xlsx.")
    check_size(path, sum(member.file_size for member in members))
    grids = []
    with warnings.catch_warnings(action="ignore"):  # of styles and validations that it drops
        for sheet in openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True):
            if sheet.sheet_state != "visible":
                continue
            sheet.reset_dimensions()  # some programs state them wrongly
            rows = list[Cells]()
            for number, values in enumerate(itertools.islice(sheet.values, most), 1):
                cells = list(map(as_text, values))
                while cells and not cells[-1]:
                    cells.pop()
                rows += [(number, cells)] * bool(cells)
            grids.append(Grid(path, rows, sheet=sheet.title))
    return grids or [Grid(path, [])]


def _is_zip(data: bytes) -> bool:
    return zipfile.is_zipfile(io.BytesIO(data))


def _json(path: str, text: str) -> Grid:
    """Reads records in a list or on a line each, a label under each path, or a tool's format."""
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise UserError(f"{path}:{error.lineno}: is not JSON: {error.msg}.") from None
        lines = enumerate(text.split("\n"), 1)
        records = [(n, _json_line(path, n, line)) for n, line in lines if line.strip()]
    else:
        if annotations.is_coco(whole):
            return annotations.of_coco(path, whole)
        if annotations.is_fiftyone(whole):
            return annotations.of_fiftyone(path, whole)
        if isinstance(whole, dict) and not path.lower().endswith(_JSON[1:]):
            lists = [value for value in whole.values() if isinstance(value, list) and value]
            tables = [value for value in lists if isinstance(value[0], dict)]
            pairs = [{"path": key, "label": value} for key, value in whole.items()]
            whole = tables[0] if len(tables) == 1 else pairs
        records = list(enumerate(whole if isinstance(whole, list) else [whole], 1))
    if odd := [number for number, record in records if not isinstance(record, dict)]:
        raise UserError(f"{path}:{odd[0]}: should be an object, with an image and its label.")
    if annotations.is_label_studio(records):
        return annotations.of_label_studio(path, records)
    return from_records(path, ((n, annotations.with_choices_as_lists(x)) for n, x in records))


def _json_line(path: str, number: int, line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{number}: is not JSON: {error.msg}.") from None


def open_parquet(path: str) -> Any:
    import pyarrow.parquet

    # With a buffer, a column is read a page at a time, however large its row group is.
    return pyarrow.parquet.ParquetFile(
        files_at(path).open(path), buffer_size=2**20, pre_buffer=False
    )


def image_columns(file: Any) -> list[str]:
    """Those of encoded files: plain bytes, or as the Hugging Face Hub has them, with a path."""
    import pyarrow as pa

    def holds_bytes(kind: Any) -> bool:
        if pa.types.is_struct(kind):
            return any(field.name == "bytes" and holds_bytes(field.type) for field in kind)
        return kind in (pa.binary(), pa.large_binary(), pa.binary_view())

    return [field.name for field in file.schema_arrow if holds_bytes(field.type)]


def read_parquet(path: str, most: int | None = None) -> Grid:
    """Without the images' bytes. A class that the Hub stores as a number gets its name."""
    import pyarrow as pa

    file = open_parquet(path)
    images, schema = image_columns(file), file.schema_arrow
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = about.get("info", {}).get("features", {}).items()
    classes = {name: names for name, feature in features if (names := _names_in(feature))}
    wanted = {
        field.name: f"{field.name}.path" if field.name in images else field.name
        for field in schema
        if field.name in images or not _is_bulky(pa, field)
    }
    batches = file.iter_batches(most or 2**16, columns=list(wanted.values()))
    rows, size = list[Cells](), 0
    for batch in itertools.islice(batches, 1 if most else None):
        check_size(path, size := size + batch.nbytes)
        found = batch.to_pydict()
        columns = [
            map(functools.partial(_cell, classes.get(name)), found.get(name, [None] * len(batch)))
            for name in wanted
        ]
        rows += enumerate(zip(*columns, strict=True), len(rows) + 1)
    return Grid(
        path,
        rows,
        list(wanted),
        label_columns=list(classes),
        class_names=classes,
        allows_blank=bool(classes),
    )


def _names_in(feature: Any) -> list[str] | None:
    """Of the Hub's `ClassLabel`, or of a list of those."""
    feature = feature[0] if isinstance(feature, list) and feature else feature
    if not isinstance(feature, dict):
        return None
    return feature.get("names") or _names_in(feature.get("feature"))


def _is_bulky(pa: Any, field: Any) -> bool:
    """Such as boxes or an embedding. A list of words may be labels."""
    inner = getattr(field.type, "value_type", None) if pa.types.is_nested(field.type) else None
    is_words = inner and (pa.types.is_integer(inner) or inner in (pa.string(), pa.large_string()))
    is_labels = (
        inner and pa.types.is_primitive(inner) and field.name.startswith(("label", "target"))
    )
    return pa.types.is_nested(field.type) and not (is_words or is_labels)


def _cell(class_names: list[str] | None, value: Any) -> str:
    if class_names and isinstance(value, list):
        return Values.of(_cell(class_names, each) for each in value)
    if class_names and isinstance(value, int):
        return class_names[value] if value >= 0 else ""
    return as_text(value.get("path") if isinstance(value, dict) else value)
