"""Reads a table's file into grids: text, Excel, JSON, XML or Parquet."""

import contextlib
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
_JSON_LINES = (".jsonl", ".ndjson")
_JSON = (".json", *_JSON_LINES)
PARQUET = (".parquet", ".pq")
EXTENSIONS = (*_TEXT, *_JSON, *PARQUET, ".xlsx", ".xlsm", ".xls", ".ods", ".xml")
_PREVIEW_BYTES = 2**16
_PREVIEW_ROWS = 500
_ZIP_AND_XLS_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_ENCODING_FIX = "Save it as UTF-8, or state the dataset's `encoding`, such as cp1251."


def is_table_name(name: str) -> bool:
    """Tells whether a name has a table's extension, and is not one of Excel's lock files."""
    return name.lower().endswith(EXTENSIONS) and not name.rpartition("/")[2].startswith("~$")


def read(path: str, encoding: str | None, only_start: bool = False) -> list[Grid]:
    """Returns a grid for each sheet of the file, which is one grid for most formats.

    `only_start` reads just the first rows, for a quick look at a file that may be no table.
    """
    files = files_at(path)
    name = path.lower()
    with library_errors(path):
        if name.endswith(PARQUET):
            return [read_parquet(path, _PREVIEW_ROWS if only_start else None)]
        if only_start and name.endswith((*_TEXT, *_JSON_LINES)):
            data = files.read_range(path, 0, _PREVIEW_BYTES)
            data = data.rpartition(b"\n")[0] if len(data) == _PREVIEW_BYTES else data
            text = data.decode(encoding or encoding_of(data), "replace")
        else:
            entry = files.entry(path)
            check_size(path, entry.size if entry else 0)
            data = files.read(path)
            if data.startswith(_ZIP_AND_XLS_SIGNATURES):
                return _read_workbook(path, data, _PREVIEW_ROWS if only_start else None)
            if name.endswith(".xml"):
                return [annotations.of_cvat(path, data)]
            text = decode_text(data, path, _ENCODING_FIX, encoding)
        if name.endswith(_JSON):
            return [_read_json(path, text.lstrip("\ufeff"))]
        grid = attribute_lists.grid_of(text, path) or delimited.grid_of(text, path)
        return [attribute_lists.with_named_partitions(grid)]


@contextlib.contextmanager
def library_errors(path: str) -> Iterator[None]:
    """Turns any error that a library raises for a damaged file into a `UserError` naming it."""
    try:
        yield
    except (UserError, RunError, ImportError):
        raise
    except KeyError as error:
        raise UserError(f"{path}: lacks the field {str(error)[:80]}. Save it again.") from None
    except Exception as error:
        reason = str(getattr(error, "strerror", None) or error).partition("\n")[0][:200]
        raise UserError(f"{path}: cannot be read: {reason}. Save or copy it again.") from None


def check_size(path: str, size: int) -> None:
    if size > MAX_BYTES:
        raise UserError(f"{path}: is over the limit of 1 GiB for a table. Is it the right file?")


def _read_workbook(path: str, data: bytes, max_rows: int | None) -> list[Grid]:
    import openpyxl

    members = zipfile.ZipFile(io.BytesIO(data)).infolist() if _is_zip(data) else []
    if not any(member.filename.startswith("xl/") for member in members):
        raise UserError(
            f"{path}: is in a spreadsheet format that is not read. Save it as CSV or .xlsx."
        )
    check_size(path, sum(member.file_size for member in members))
    grids = []
    with warnings.catch_warnings(action="ignore"):  # openpyxl warns of the styles that it drops.
        for sheet in openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True):
            if sheet.sheet_state != "visible":
                continue
            sheet.reset_dimensions()  # Some programs write wrong dimensions.
            rows = list[Cells]()
            for number, values in enumerate(itertools.islice(sheet.values, max_rows), 1):
                cells = list(map(as_text, values))
                while cells and not cells[-1]:
                    cells.pop()
                if cells:
                    rows.append((number, cells))
            grids.append(Grid(path, rows, sheet=sheet.title))
    return grids or [Grid(path, [])]


def _is_zip(data: bytes) -> bool:
    return zipfile.is_zipfile(io.BytesIO(data))


def _read_json(path: str, text: str) -> Grid:
    """Reads JSON Lines, a list of records, a mapping from paths to labels, or a tool's export."""
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            raise UserError(f"{path}:{error.lineno}: is not JSON: {error.msg}.") from None
        lines = enumerate(text.split("\n"), 1)
        records = [(n, _json_line(path, n, line)) for n, line in lines if line.strip()]
    else:
        if annotations.is_coco(document):
            return annotations.of_coco(path, document)
        if annotations.is_fiftyone(document):
            return annotations.of_fiftyone(path, document)
        records = list(enumerate(_json_records(path, document), 1))
    for number, record in records:
        if not isinstance(record, dict):
            raise UserError(f"{path}:{number}: should be an object, with an image and its label.")
    if annotations.is_label_studio(records):
        return annotations.of_label_studio(path, records)
    return from_records(
        path, ((number, annotations.with_choices_as_lists(record)) for number, record in records)
    )


def _json_records(path: str, document: Any) -> list[Any]:
    """Returns a JSON document's records. An object holds one list of them, or a label by path."""
    if isinstance(document, list):
        return document
    if not isinstance(document, dict) or path.lower().endswith(_JSON_LINES):
        return [document]
    lists = [value for value in document.values() if isinstance(value, list) and value]
    tables = [value for value in lists if isinstance(value[0], dict)]
    if len(tables) == 1:
        return tables[0]
    return [{"path": key, "label": value} for key, value in document.items()]


def _json_line(path: str, number: int, line: str) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{number}: is not JSON: {error.msg}.") from None


def open_parquet(path: str) -> Any:
    """Opens a Parquet file for streaming, and returns its `pyarrow.parquet.ParquetFile`."""
    import pyarrow.parquet

    # With a buffer, a column is read a page at a time, however large its row group is.
    return pyarrow.parquet.ParquetFile(
        files_at(path).open(path), buffer_size=2**20, pre_buffer=False
    )


def image_columns(file: Any) -> list[str]:
    """Returns the columns of encoded files: plain bytes, or the Hugging Face Hub's structs."""
    import pyarrow as pa

    def holds_bytes(kind: Any) -> bool:
        if pa.types.is_struct(kind):
            return any(field.name == "bytes" and holds_bytes(field.type) for field in kind)
        return kind in (pa.binary(), pa.large_binary(), pa.binary_view())

    return [field.name for field in file.schema_arrow if holds_bytes(field.type)]


def read_parquet(path: str, max_rows: int | None = None) -> Grid:
    """Reads a Parquet file's columns, except the images' bytes and other bulky columns.

    A class that the Hugging Face Hub stores as a number is replaced by its name.
    """
    import pyarrow as pa

    file = open_parquet(path)
    images = image_columns(file)
    schema = file.schema_arrow
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {}).items()
    classes = {name: names for name, feature in features if (names := _class_names_in(feature))}
    wanted = {
        field.name: f"{field.name}.path" if field.name in images else field.name
        for field in schema
        if field.name in images or not _is_bulky(pa, field)
    }
    batches = file.iter_batches(max_rows or 2**16, columns=list(wanted.values()))
    rows = list[Cells]()
    size = 0
    for batch in itertools.islice(batches, 1 if max_rows else None):
        size += batch.nbytes
        check_size(path, size)
        by_name = batch.to_pydict()
        columns = []
        for name in wanted:
            values = by_name.get(name, [None] * len(batch))
            columns.append([_parquet_cell(classes.get(name), value) for value in values])
        rows += enumerate(zip(*columns, strict=True), len(rows) + 1)
    return Grid(
        path,
        rows,
        list(wanted),
        label_columns=list(classes),
        class_names=classes,
        allows_blank=bool(classes),
    )


def _class_names_in(feature: Any) -> list[str] | None:
    """Returns the class names of the Hub's `ClassLabel` feature, or of a list of that feature."""
    feature = feature[0] if isinstance(feature, list) and feature else feature
    if not isinstance(feature, dict):
        return None
    return feature.get("names") or _class_names_in(feature.get("feature"))


def _is_bulky(pa: Any, field: Any) -> bool:
    """Tells whether a column holds nested data that cannot be labels, such as boxes or embeddings.

    A list of strings or integers may be labels, and so may any list in a column called `label`.
    """
    inner = getattr(field.type, "value_type", None) if pa.types.is_nested(field.type) else None
    is_words = inner and (pa.types.is_integer(inner) or inner in (pa.string(), pa.large_string()))
    is_labels = (
        inner and pa.types.is_primitive(inner) and field.name.startswith(("label", "target"))
    )
    return pa.types.is_nested(field.type) and not (is_words or is_labels)


def _parquet_cell(class_names: list[str] | None, value: Any) -> str:
    if class_names and isinstance(value, list):
        return Values.of(_parquet_cell(class_names, element) for element in value)
    if class_names and isinstance(value, int):
        return class_names[value] if value >= 0 else ""
    return as_text(value.get("path") if isinstance(value, dict) else value)
