"""Finds a table's header, and the columns that hold the paths, labels, splits and groups."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence

from classifier.config.dataset import Source
from classifier.data.examples import SOURCE_COLUMN, are_label_sources
from classifier.data.images.formats import is_image_name
from classifier.data.sources.tables.grid import SIGNS, Cells, Grid, Values, as_text, is_several
from classifier.data.split_names import split_in_words, words
from classifier.errors import UserError, listing
from classifier.text import unescape_cell

_MAX_ROWS_ABOVE_DATA = 50
# The usual names of each kind of column, in tiers. A tier counts only if no earlier one matches.
_USUAL_NAMES = {
    "path": (
        "path filepath filename file fname imagepath imgpath imagefile imagename imgname",
        "image img photo picture imageid imgid",
        "id name",
    ),
    "label": ("label labels class classname labelname category target", "y classid labelid"),
    "split": ("split subset partition", "set usage dataset"),
}
_LABEL_STUDIO_COLUMNS = {"id", "annotationid", "annotator", "createdat", "updatedat", "leadtime"}
_GROUP_WORDS = (
    "patient|subject|person|participant|sender|seller|user|author|photographer|owner|video|"
    "clip|sequence|session|study|series|lesion|slide|case|scene|site|specimen|individual|group"
)
# What each value means in a column that is for one class or tag: yes, no or unknown.
MARKS: dict[str, bool | None] = {
    **dict.fromkeys(("1", "1.0", "1,0", "true", "yes"), True),
    **dict.fromkeys(("0", "0.0", "0,0", "false", "no"), False),
    **dict.fromkeys(("", "?", "na", "n/a", "nan", "null"), None),
}
IsFile = Callable[[str], bool]


class NoSuchColumn(UserError):
    """Reports that no column, or more than one, may hold the path, the label or another `kind`."""

    def __init__(self, table: "Table", kind: str) -> None:
        self.kind = kind
        all_columns = {name: index for index, name in enumerate(table.header) if name}
        candidates = table.other_columns() or all_columns
        first_row = table.rows[0][1]
        examples = listing((repr(first_row[index][:30]) for index in candidates.values()), 12)
        message = (
            f"{table.grid.path}: which column holds the {kind}? Set {kind}_column to one of "
            f"{listing(candidates, 12)}. The first row has {examples}."
        )
        if kind == "label" and len(candidates) > 1:
            message += " For several tags or targets, give a list."
        super().__init__(message)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return UserError, (str(self),)


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Holds the rows below a table's header, and the index of each column that has a known use."""

    grid: Grid
    header: Sequence[str]
    rows: list[Cells]
    columns: dict[str, int]  # by kind: path, and perhaps label, split, environment and group
    label_columns: Sequence[int] = ()  # if each class, tag or target has a column of its own
    # True if a name, the format or the config shows which column is the label. False if the label
    # is merely the one column that was left over.
    is_label_marked: bool = False

    @property
    def has_labels(self) -> bool:
        return "label" in self.columns or bool(self.label_columns)

    @property
    def allows_blank(self) -> bool:
        """Tells whether a row without a label is left out, and is not an error."""
        return self.grid.allows_blank or bool(self.label_columns) or self.is_label_studio_export

    @property
    def is_label_studio_export(self) -> bool:
        return {"annotationid", "annotator"} <= set(map(plain, self.header))

    @functools.cached_property
    def has_label_sources(self) -> bool:
        """Tells whether a column says who gave each label, as in the tables that `label` writes."""
        if SOURCE_COLUMN not in self.header:
            return False
        column = self.header.index(SOURCE_COLUMN)
        return are_label_sources(cells[column] for _, cells in self.rows)

    @property
    def label_name(self) -> str | None:
        """Returns the name of the label column, or None unless there is exactly one."""
        return self.header[self.columns["label"]] if "label" in self.columns else None

    def place(self, row: int) -> str:
        """Returns a row's `path:line`, for messages."""
        return f"{self.grid.path}:{self.rows[row][0]}"

    def cell(self, row: int, kind: str) -> str | None:
        """Returns a row's cell in the column of that kind, or None if there is no such column."""
        return self.rows[row][1][self.columns[kind]] if kind in self.columns else None

    def split(self, row: int) -> str | None:
        """Returns a row's split. True and false in a column such as `is_valid` become names."""
        cell = self.cell(row, "split")
        if cell is None or cell.lower() not in MARKS:
            return cell
        marked = marked_split(self.header[self.columns["split"]])
        if not marked:
            return cell
        if MARKS[cell.lower()]:
            return marked
        return "test" if marked == "train" else "train"

    def label(self, row: int) -> str:
        """Returns a row's label: "" if it has none, and a `Values` if it may have several."""
        if not self.label_columns:
            cell = self.rows[row][1][self.columns["label"]] if self.has_labels else ""
            if self.has_label_sources:
                return cell if isinstance(cell, Values) else unescape_cell(cell)
            return _parse_choices(cell) if cell.startswith('{"choices"') else cell
        cells = self.label_cells(row)
        if self.has_yes_no_labels:
            return Values.of(name for name, cell in cells.items() if self.marks[cell.lower()])
        return Values.of(cells.values()) if any(cells.values()) else ""

    def label_cells(self, row: int) -> dict[str, str]:
        """Returns a row's label cells by column name, without Roboflow's `Unlabeled` column."""
        cells = {self.header[index]: self.rows[row][1][index] for index in self._label_indices}
        return {name: cell for name, cell in cells.items() if name != "Unlabeled"}

    @functools.cached_property
    def has_yes_no_labels(self) -> bool:
        """Tells whether every label cell says yes, no or unknown."""
        return self.has_labels and all(
            cells[index].lower() in self.marks
            for index in self._label_indices
            for _, cells in self.rows
        )

    @functools.cached_property
    def marks(self) -> Mapping[str, bool | None]:
        """Returns what each value of a label cell means: yes, no or unknown.

        -1 means no only if all the cells are 1 or -1. Beside 0 or a blank, it may mean "unsure".
        """
        are_signs = all(
            cells[index] in SIGNS for index in self._label_indices for _, cells in self.rows
        )
        return SIGNS if are_signs else MARKS

    @property
    def _label_indices(self) -> Sequence[int]:
        return self.label_columns or [self.columns["label"]]

    def is_binary(self, column: int) -> bool:
        """Tells whether every cell of a column says yes, no or unknown."""
        return any(
            all(cells[column].lower() in marks for _, cells in self.rows)
            for marks in (MARKS, SIGNS)
        )

    def is_unlabelled(self, row: int) -> bool:
        """Tells whether nobody has labelled a row yet, as opposed to having found no tag in it."""
        if self.label_columns:
            return not any(self.label_cells(row).values())
        if self.is_label_studio_export:
            return not self.rows[row][1][_columns_called(self.header, ["annotationid"])[0]]
        if not self.grid.allows_blank:
            return False
        label = self.label(row)
        return not (label or isinstance(label, Values))

    def other_columns(self) -> dict[str, int]:
        """Returns the index of each named column that has no known use."""
        used = {*self.columns.values(), *self.label_columns}
        return {name: index for index, name in enumerate(self.header) if name and index not in used}

    def spare_columns(self) -> dict[str, int]:
        """Returns `other_columns`, without the columns that Label Studio adds to every export."""
        ignored = _LABEL_STUDIO_COLUMNS if self.is_label_studio_export else ()
        others = self.other_columns()
        return {name: index for name, index in others.items() if plain(name) not in ignored}

    def id_of(self, row: int) -> str:
        """Returns a row's cell in the `id` or `image_id` column, or else its path."""
        for names in (["id"], ["imageid", "imgid"]):
            if columns := _columns_called(self.header, names):
                return self.rows[row][1][columns[0]]
        return self.cell(row, "path") or ""


def parse(
    grid: Grid,
    source: Source,
    is_file: IsFile,
    class_names: Collection[str] = (),
    *,
    needs_labels: bool = True,
) -> Table:
    """Finds a grid's header and the use of its columns, or raises `UserError`.

    `is_file` tells whether a cell names an image. If several columns may be the label, the column
    that holds only `class_names` is taken.
    """
    if not grid.rows and not grid.header:
        raise UserError(
            f"{grid.path}: is empty. Give it a row for each image, with its path and its label."
        )
    header, body = (grid.header, grid.rows) if grid.header else _split_header(grid, source, is_file)
    table = Table(grid, header, _padded_rows(grid.path, header, body), {})
    candidates = {
        kind: _columns_of_kind(header, kind, source) for kind in ("split", "environment", "group")
    }
    if not source.split_column:
        candidates["split"] = [x for x in candidates["split"] if not _is_one_of_the_tags(table, x)]
    for kind, columns in {"path": _path_columns(table, source, is_file), **candidates}.items():
        if columns or kind == "path" or getattr(source, f"{kind}_column"):
            table.columns[kind] = _only_column(table, kind, columns)
    if needs_labels and not source.label_pattern:
        table = _with_label_columns(table, source, class_names)
    if not grid.header:
        _check_quotes(table)
    return table


def plain(name: str) -> str:
    """Returns a column's name in lower case, with only its letters and digits."""
    return re.sub(r"[\W_]", "", name.casefold())


def is_group_name(name: str) -> bool:
    """Tells whether a column's name suggests something that several images belong to."""
    return bool(re.search(rf"(?i:{_GROUP_WORDS}|(^|[\W_])id$)|[a-z]I[dD]$", name))


def marked_split(column: str) -> str | None:
    """Returns the split that a column such as `is_valid` marks, or None for other names."""
    return split_in_words(column) if words(column)[:1] == ["is"] else None


def _padded_rows(path: str, header: Sequence[str], body: list[Cells]) -> list[Cells]:
    """Returns the rows, each with as many cells as the header."""
    rows = list[Cells]()
    for line, cells in body:
        if len(cells) > len(header):
            raise UserError(
                f"{path}:{line}: has {len(cells)} cells, but the header has {len(header)}. Put "
                "quotes around a name that holds the separator."
            )
        if cells != header:  # The header repeats where two tables were concatenated.
            missing = len(header) - len(cells)
            rows.append((line, [*cells, *[""] * missing] if missing else cells))
    if not rows:
        raise UserError(f"{path}: has a header but no rows. Give it a row for each image.")
    return rows


def _check_quotes(table: Table) -> None:
    """Raises if a path or label spans lines, which shows that a quote was left open."""
    checked = [table.columns[kind] for kind in ("path", "label") if kind in table.columns]
    for line, cells in table.rows:
        if any("\n" in cells[index] or "\r" in cells[index] for index in checked):
            raise UserError(
                f"{table.grid.path}:{line}: a path or label spans lines. Check its quotes."
            )


def _parse_choices(cell: str) -> str:
    """Returns the labels in a cell of Label Studio's CSV, which has several as a JSON object."""
    try:
        return as_text(json.loads(cell)["choices"])
    except ValueError:
        return cell


def _is_one_of_the_tags(table: Table, column: int) -> bool:
    """Tells whether a column with a name such as `set` holds 0 and 1, as other columns do."""
    is_surely_split = plain(table.header[column]) in _USUAL_NAMES["split"][0].split()
    others = (index for index in range(len(table.header)) if index != column)
    return not is_surely_split and table.is_binary(column) and any(map(table.is_binary, others))


def _columns_of_kind(header: Sequence[str], kind: str, source: Source) -> list[int]:
    """Returns the columns that have the name in the config, or else a usual name for the kind."""
    if stated := getattr(source, f"{kind}_column"):
        return _stated_columns(header, stated if isinstance(stated, str) else stated[0])
    tiers = (_columns_called(header, names.split()) for names in _USUAL_NAMES.get(kind, ()))
    return next(filter(None, tiers), [])


def _columns_called(header: Sequence[str], plain_names: Sequence[str]) -> list[int]:
    return [index for index, name in enumerate(header) if plain(name) in plain_names]


def _stated_columns(header: Sequence[str], wanted: str) -> list[int]:
    """Returns the columns with exactly that name, or else with that name in another spelling."""
    exact = [index for index, name in enumerate(header) if name == wanted]
    return exact or _columns_called(header, [plain(wanted)])


def _only_column(table: Table, kind: str, columns: list[int]) -> int:
    if len(columns) != 1:
        raise NoSuchColumn(table, kind)
    return columns[0]


def _split_header(grid: Grid, source: Source, is_file: IsFile) -> tuple[Sequence[str], list[Cells]]:
    """Returns the header and the rows below it.

    The header is the row before the first row that names an image, and a title may be above it.
    A table without a header gets the names `column 1`, `column 2` and so on.
    """
    rows = grid.rows
    min_cells = min(max(len(cells) for _, cells in rows), 2)  # A list of paths has one column.
    for index, (_, cells) in enumerate(rows[:_MAX_ROWS_ABOVE_DATA]):
        if len(cells) < min_cells:
            continue
        # In the header `file,cat`, only `file` is tested, since there may be an image cat.jpg.
        path_names = [cells[column] for column in _columns_of_kind(cells, "path", source)]
        names_an_image = any(map(is_image_name, cells)) or any(map(is_file, path_names or cells))
        if not names_an_image:
            if path_names and (min_cells == 1 or _columns_of_kind(cells, "label", source)):
                return cells, rows[index + 1 :]
            continue
        possible_headers = [row for row in rows[:index] if len(row[1]) >= len(cells)]
        if len(possible_headers) > 1:
            raise UserError(
                f"{grid.path}:{possible_headers[-1][0]}: is this the header, or a row whose image "
                "is missing? Set path_column and label_column, or remove the lines above the "
                "header."
            )
        if possible_headers:
            return possible_headers[0][1], rows[index:]
        return [f"column {number}" for number in range(1, len(cells) + 1)], rows[index:]
    raise UserError(
        f"{grid.path}: is read as a table, but no row names an image. Separate the columns with "
        "commas, and set image_dir if the images are elsewhere."
    )


def _path_columns(table: Table, source: Source, is_file: IsFile) -> list[int]:
    """Returns the columns that may hold the paths, judging by their names and the first row."""
    if table.grid.image_column is not None:
        return [table.header.index(table.grid.image_column)]
    by_name = _columns_of_kind(table.header, "path", source)
    if source.path_column:
        return by_name
    first_row = table.rows[0][1]
    by_content = [index for index, cell in enumerate(first_row) if is_image_name(cell)]
    if not by_content:
        labels = _columns_of_kind(table.header, "label", source)  # Class 1 is not the image 1.jpg.
        by_content = [
            index for index, cell in enumerate(first_row) if index not in labels and is_file(cell)
        ]
    return [index for index in by_name if index in by_content] or by_content or by_name


def _with_label_columns(table: Table, source: Source, class_names: Collection[str]) -> Table:
    """Returns the table with its label column, or its one-hot columns, if it has any."""
    stated = source.label_column
    if isinstance(stated, tuple):
        columns = [_only_column(table, "label", _stated_columns(table.header, x)) for x in stated]
        return dataclasses.replace(table, label_columns=columns, is_label_marked=True)
    named = candidates = _columns_of_kind(table.header, "label", source)
    if not stated:
        spare = table.spare_columns()
        if by_format := [spare[name] for name in table.grid.label_columns if name in spare]:
            named = [index for index in by_format if index in named] or by_format
        if one_hot := _as_one_hot(table, has_named_label=bool(named)):
            return one_hot
        candidates = named or list(spare.values())
        if not candidates:
            return table
        if len(candidates) > 1:
            of_known_classes = [
                index
                for index in candidates
                if all(cells[index] in class_names for _, cells in table.rows)
            ]
            candidates = of_known_classes or candidates
    return dataclasses.replace(
        table,
        columns=table.columns | {"label": _only_column(table, "label", candidates)},
        is_label_marked=bool(named) or table.is_label_studio_export,
    )


def _as_one_hot(table: Table, has_named_label: bool) -> Table | None:
    """Returns the table with each spare column as a class or tag, if all hold only yes and no.

    If one of the columns is called as labels are, each row may have only one yes.
    """
    columns = [
        index
        for name, index in table.spare_columns().items()
        if not marked_split(name) and (not is_group_name(name) or table.is_binary(index))
    ]
    min_columns = 3 if has_named_label else 2
    if len(columns) < min_columns or not all(map(table.is_binary, columns)):
        return None
    one_hot = dataclasses.replace(table, label_columns=columns, is_label_marked=True)
    if has_named_label and any(is_several(one_hot.label(row)) for row in range(len(table.rows))):
        return None
    return one_hot
