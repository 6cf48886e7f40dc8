"""Finds a table's header, and which of its columns holds what."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence

from classifier.config.dataset import Source
from classifier.data.images.formats import is_image_name
from classifier.data.sources.tables.grid import SIGNS, Cells, Grid, Values, as_text, is_several
from classifier.data.split_names import split_among, words
from classifier.errors import UserError, listing

_HEADER_WITHIN = 50
# For each kind of column, the names that mean it: surely, and only if there is no surer one.
_USUAL = {
    "path": (
        "path filepath filename file fname imagepath imgpath imagefile imagename imgname",
        "image img photo picture imageid imgid",
        "id name",
    ),
    "label": ("label labels class classname labelname category target", "y classid labelid"),
    "split": ("split subset partition", "set usage dataset"),
}
_LABEL_STUDIOS = {"id", "annotationid", "annotator", "createdat", "updatedat", "leadtime"}
MARKS: dict[str, bool | None] = {  # what a cell of a class's or tag's own column may hold
    **dict.fromkeys(("1", "1.0", "1,0", "true", "yes"), True),
    **dict.fromkeys(("0", "0.0", "0,0", "false", "no"), False),
    **dict.fromkeys(("", "?", "na", "n/a", "nan", "null"), None),
}
IsFile = Callable[[str], bool]


class NoSuchColumn(UserError):
    """No column, or more than one, may hold something that is needed."""

    def __init__(self, table: "Table", kind: str) -> None:
        self.kind = kind
        free = table.other_columns() or {name: i for i, name in enumerate(table.header) if name}
        first = listing((repr(table.rows[0][1][index][:30]) for index in free.values()), 12)
        several = " For several tags or targets, give a list." * (kind == "label" and len(free) > 1)
        super().__init__(
            f"{table.grid.path}: which column holds the {kind}? Set {kind}_column to one of "
            f"{listing(free, 12)}. The first row has {first}.{several}"
        )

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return UserError, (str(self),)


@dataclasses.dataclass(frozen=True, eq=False)
class Table:
    """Holds a table's rows below its header, and the column of each kind that it has."""

    grid: Grid
    header: Sequence[str]
    rows: list[Cells]
    columns: dict[str, int]  # by kind: path, and perhaps label, split, environment and group
    label_columns: Sequence[int] = ()  # one for each class, tag or target
    is_label_marked: bool = False  # as opposed to being the one column that was left

    @property
    def has_labels(self) -> bool:
        return "label" in self.columns or bool(self.label_columns)

    @property
    def allows_blank(self) -> bool:
        return self.grid.allows_blank or bool(self.label_columns) or self.is_label_studios

    @property
    def is_label_studios(self) -> bool:
        return {"annotationid", "annotator"} <= set(map(plain, self.header))

    @property
    def label_name(self) -> str | None:
        return self.header[self.columns["label"]] if "label" in self.columns else None

    def place(self, row: int) -> str:
        return f"{self.grid.path}:{self.rows[row][0]}"

    def cell(self, row: int, kind: str) -> str | None:
        return self.rows[row][1][self.columns[kind]] if kind in self.columns else None

    def split(self, row: int) -> str | None:
        """A column such as `is_valid` marks the rows of one split."""
        if (cell := self.cell(row, "split")) is None or cell.lower() not in MARKS:
            return cell
        if not (marked := marked_split(self.header[self.columns["split"]])):
            return cell
        return marked if MARKS[cell.lower()] else "test" if marked == "train" else "train"

    def label(self, row: int) -> str:
        """Empty if it has none, and `Values` if it may have more than one."""
        if not self.label_columns:
            cell = self.rows[row][1][self.columns["label"]] if self.has_labels else ""
            return _choices(cell) if cell.startswith('{"choices"') else cell
        cells = self.label_cells(row)
        if self.is_marks:
            return Values.of(name for name, cell in cells.items() if self.marks[cell.lower()])
        return Values.of(cells.values()) if any(cells.values()) else ""

    def label_cells(self, row: int) -> dict[str, str]:
        """By column. Roboflow has one that marks an image without any label."""
        cells = {self.header[index]: self.rows[row][1][index] for index in self._labels_at}
        return {name: cell for name, cell in cells.items() if name != "Unlabeled"}

    @functools.cached_property
    def is_marks(self) -> bool:
        """Whether the labels' cells all say yes or no."""
        return self.has_labels and all(
            cells[at].lower() in self.marks for at in self._labels_at for _, cells in self.rows
        )

    @functools.cached_property
    def marks(self) -> Mapping[str, bool | None]:
        """-1 means no only where all cells are 1 or -1. Beside 0 or a blank, it may mean unsure."""
        are_signs = all(cells[at] in SIGNS for at in self._labels_at for _, cells in self.rows)
        return SIGNS if are_signs else MARKS

    @property
    def _labels_at(self) -> Sequence[int]:
        return self.label_columns or [self.columns["label"]]

    def is_binary(self, column: int) -> bool:
        return any(
            all(cells[column].lower() in marks for _, cells in self.rows)
            for marks in (MARKS, SIGNS)
        )

    def is_unlabelled(self, row: int) -> bool:
        """Whether nobody has labelled it yet, as opposed to having found no tag."""
        if self.label_columns:
            return not any(self.label_cells(row).values())
        if self.is_label_studios:
            return not self.rows[row][1][_called(self.header, ["annotationid"])[0]]
        return self.grid.allows_blank and not (isinstance(cell := self.label(row), Values) or cell)

    def other_columns(self) -> dict[str, int]:
        taken = {*self.columns.values(), *self.label_columns}
        return {name: i for i, name in enumerate(self.header) if name and i not in taken}

    def spare_columns(self) -> dict[str, int]:
        """Returns the other columns, without those that Label Studio adds to every export."""
        its_own = _LABEL_STUDIOS if self.is_label_studios else ()
        return {k: at for k, at in self.other_columns().items() if plain(k) not in its_own}

    def id_of(self, row: int) -> str:
        """What the table's owner knows the image by."""
        for names in (("id",), ("imageid", "imgid")):
            if found := [i for i, name in enumerate(self.header) if plain(name) in names]:
                return self.rows[row][1][found[0]]
        return self.cell(row, "path") or ""


def parse(
    grid: Grid,
    source: Source,
    is_file: IsFile,
    class_names: Collection[str] = (),
    *,
    needs_labels: bool = True,
) -> Table:
    """`is_file` says whether a cell names an image; `class_names` may show the label's column."""
    if not grid.rows and not grid.header:
        raise UserError(
            f"{grid.path}: is empty. Give it a row for each image: its path and its label."
        )
    header, body = (grid.header, grid.rows) if grid.header else _split_header(grid, source, is_file)
    rows = list[Cells]()
    for line, cells in body:
        if len(cells) > len(header):
            raise UserError(
                f"{grid.path}:{line}: has {len(cells)} cells, and the header {len(header)}. Put "
                "quotes around a name that holds the separator."
            )
        if cells != header:  # as where two tables were joined
            missing = len(header) - len(cells)
            rows.append((line, [*cells, *[""] * missing] if missing else cells))
    if not rows:
        raise UserError(f"{grid.path}: has a header but no rows. Give it a row for each image.")
    table = Table(grid, header, rows, {})
    found = {kind: _named(header, kind, source) for kind in ("split", "environment", "group")}
    if not source.split_column:  # a column of 0 and 1 that is called `set` is a tag
        found["split"] = [at for at in found["split"] if not _is_tag_among_others(table, at)]
    for kind, columns in {"path": _path_columns(table, source, is_file), **found}.items():
        if columns or kind == "path" or getattr(source, f"{kind}_column"):
            table.columns[kind] = _the_one(table, kind, columns)
    if needs_labels and not source.label_pattern:
        table = _with_labels(table, source, class_names)
    checked = [table.columns[kind] for kind in ("path", "label") if kind in table.columns]
    for line, cells in () if grid.header else rows:
        if any("\n" in cells[index] or "\r" in cells[index] for index in checked):
            raise UserError(f"{grid.path}:{line}: a path or label spans lines. Check its quotes.")
    return table


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def is_group_name(name: str) -> bool:
    """Whether a column's name suggests something that several images belong to."""
    words = (
        "patient|subject|person|participant|sender|seller|user|author|photographer|owner|video|"
        "clip|sequence|session|study|series|lesion|slide|case|scene|site|specimen|individual|group"
    )
    return bool(re.search(rf"(?i:{words}|(^|[\W_])id$)|[a-z]I[dD]$", name))


def marked_split(column: str) -> str | None:
    """The split that a column of true and false may mark, by its name."""
    return split_among(column) if words(column)[:1] == ["is"] else None


def _choices(cell: str) -> str:
    """As Label Studio's CSV has several."""
    try:
        return as_text(json.loads(cell)["choices"])
    except ValueError:
        return cell


def _is_tag_among_others(table: Table, column: int) -> bool:
    is_surely_split = plain(table.header[column]) in _USUAL["split"][0].split()
    others = (at for at in range(len(table.header)) if at != column)
    return not is_surely_split and table.is_binary(column) and any(map(table.is_binary, others))


def _named(header: Sequence[str], kind: str, source: Source) -> list[int]:
    if stated := getattr(source, f"{kind}_column"):
        return _stated(header, stated if isinstance(stated, str) else stated[0])
    tiers = (_called(header, names.split()) for names in _USUAL.get(kind, ()))
    return next(filter(None, tiers), [])


def _called(header: Sequence[str], names: Sequence[str]) -> list[int]:
    return [index for index, name in enumerate(header) if plain(name) in names]


def _stated(header: Sequence[str], wanted: str) -> list[int]:
    return [i for i, name in enumerate(header) if name == wanted] or _called(
        header, [plain(wanted)]
    )


def _the_one(table: Table, kind: str, columns: list[int]) -> int:
    if len(columns) != 1:
        raise NoSuchColumn(table, kind)
    return columns[0]


def _split_header(grid: Grid, source: Source, is_file: IsFile) -> tuple[Sequence[str], list[Cells]]:
    """The header is the row before the first image. Above it may be a title."""
    rows, table = grid.rows, grid.path
    least = min(max(len(cells) for _, cells in rows), 2)  # a list of paths has one column
    for index, (_, cells) in enumerate(rows[:_HEADER_WITHIN]):
        if len(cells) < least:
            continue
        named = [cells[i] for i in _named(cells, "path", source)]  # as in `file,cat`, by cat.jpg
        if not (any(map(is_image_name, cells)) or any(map(is_file, named or cells))):
            if named and (least == 1 or _named(cells, "label", source)):
                return cells, rows[index + 1 :]
            continue
        above = [row for row in rows[:index] if len(row[1]) >= len(cells)]
        if len(above) > 1:
            raise UserError(
                f"{table}:{above[-1][0]}: is this the header, or a row whose image is missing? "
                "Set path_column and label_column, or remove the lines above the header."
            )
        numbered = [f"column {number}" for number in range(1, len(cells) + 1)]
        return above[0][1] if above else numbered, rows[index:]
    raise UserError(
        f"{table}: no row names an image and its label. Separate the two with commas, and set "
        "image_dir if the images are elsewhere."
    )


def _path_columns(table: Table, source: Source, is_file: IsFile) -> list[int]:
    if table.grid.image_column is not None:
        return [table.header.index(table.grid.image_column)]
    named, first = _named(table.header, "path", source), table.rows[0][1]
    if source.path_column:
        return named
    files = [i for i, cell in enumerate(first) if is_image_name(cell)]
    labels = _named(table.header, "label", source)  # class 1 is not the image 1.jpg
    files = files or [i for i, cell in enumerate(first) if i not in labels and is_file(cell)]
    return [i for i in named if i in files] or files or named


def _with_labels(table: Table, source: Source, class_names: Collection[str]) -> Table:
    header, others = table.header, table.spare_columns()
    if isinstance(stated := source.label_column, tuple):
        columns = [_the_one(table, "label", _stated(header, name)) for name in stated]
        return dataclasses.replace(table, label_columns=columns, is_label_marked=True)
    named = _named(header, "label", source)
    if not stated and (marked := [others[n] for n in table.grid.label_columns if n in others]):
        named = [index for index in marked if index in named] or marked
    rest = [
        index
        for name, index in others.items()
        if not marked_split(name) and (not is_group_name(name) or table.is_binary(index))
    ]
    if not stated and len(rest) > 1 + bool(named) and all(table.is_binary(i) for i in rest):
        hot = dataclasses.replace(table, label_columns=rest, is_label_marked=True)
        if not (named and any(is_several(hot.label(r)) for r in range(len(hot.rows)))):
            return hot
    found = named if named or stated else list(others.values())
    if not (found or stated):
        return table
    if len(found) > 1 and not stated:
        found = [i for i in found if all(c[i] in class_names for _, c in table.rows)] or found
    columns_now = table.columns | {"label": _the_one(table, "label", found)}
    is_marked = bool(named) or table.is_label_studios
    return dataclasses.replace(table, columns=columns_now, is_label_marked=is_marked)
