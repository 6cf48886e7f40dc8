"""Images listed in a table, with their labels and perhaps their splits."""

import functools
import os
import unicodedata

import numpy as np

from classifier.config.dataset import Source
from classifier.data import folder, probe, roles, table_text
from classifier.data.examples import Examples
from classifier.data.formats import is_image_name
from classifier.data.reading import Reading
from classifier.data.table_text import Row
from classifier.errors import UserError, listing
from classifier.runtime.files import Entry, absolute, files_at

EXTENSIONS = (".csv", ".tsv")


def splits(source: Source) -> list[str]:
    """A split with no labels at all, as a competition's test images have, is none."""
    table = _Table(source)
    names = sorted({row.split for row in table.rows if row.split is not None and row.label})
    if not source.split and (odd := [name for name in names if not roles.role_of(name)]):
        line = next(row.line for row in table.rows if row.split == odd[0])
        raise UserError(
            f"{table.path}:{line}: the split {odd[0]!r} is not train, validation or test. Change "
            "it, or name each dataset's split."
        )
    return list(dict.fromkeys(map(_spelt_once, names)))


def tables_in(path: str) -> list[str]:
    names = filter(folder.is_visible, files_at(path).names(path))
    return [name for name in names if name.lower().endswith(EXTENSIONS)]


def environments(source: Source, split: str | None, is_unlabelled: bool) -> list[str]:
    """In the table's order: those that have labels, or those that have none."""
    rows = _Table(source).rows_of(None if is_unlabelled and not source.split else split)
    labelled = {row.environment for row in rows if row.label}
    names = dict.fromkeys(row.environment or "" for row in rows)
    return [name for name in names if (name in labelled) != is_unlabelled]


def read(source: Source, split: str | None, reading: Reading) -> Examples:
    table = _Table(source)
    rows = table.rows_of(None if reading.is_unlabelled and not source.split else split)
    there = listing(dict.fromkeys(row.environment for row in rows))
    rows = [row for row in rows if reading.environment in (None, row.environment)]
    if not rows:
        raise UserError(f"{table.path}: has no environment {reading.environment}, only {there}.")
    if reading.is_unlabelled:
        rows = [row._replace(label="none") for row in rows]
    root, labels = table.root_of(rows), dict[str, Row]()
    for row in rows:
        if not (row.path and row.label):
            missing = "label" if row.path else "path"
            raise UserError(
                f"{table.path}:{row.line}: has no {missing}. Add it, or remove the row."
            )
        first = labels.setdefault(table.find(root, row.path) or row.path.replace("\\", "/"), row)
        if first.label != row.label:
            raise UserError(
                f"{table.path}:{row.line}: {row.path} is {row.label!r} here and {first.label!r} on "
                f"line {first.line}. An image has one label: remove a row."
            )
    stamps = np.array([_stamp(os.path.join(root, name)) for name in labels], np.uint64)
    classes = [row.label for row in labels.values()]
    examples = probe.read_files(
        table.path, root, list(labels), classes, stamps, reading, allows_litter=False
    )
    if not len(examples):
        raise UserError(f"{table.path}: none of its images can be read. Check image_dir.")
    return examples


def _spelt_once(split: str) -> str:
    return roles.role_of(split) or split


def _stamp(path: str) -> int:
    try:
        return probe.stamp(path, files_at(path).entry(*os.path.split(path)))
    except (OSError, ValueError):
        return probe.stamp(path, Entry(path, False, 0, 0))


def _comparable(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


class _Table:
    def __init__(self, source: Source) -> None:
        self.path = self._locate(source.folder)
        files, (home, name) = files_at(self.path), os.path.split(self.path)
        if files.entry(home, name).size > table_text.MAX_BYTES:
            raise UserError(f"{self.path}: is over the limit of 1 GiB. Is it the table?")
        self.roots = [absolute(source.image_dir)] if source.image_dir else [home]
        if not source.image_dir:
            self.roots += [f"{home}/{inner}" for inner in folder.sub_folders(home)[:50]]
        self._listing = functools.cache(self._list)
        self.rows = table_text.parse(files.read(self.path), self.path, source, self._is_file)

    def rows_of(self, split: str | None) -> list[Row]:
        return [row for row in self.rows if not split or _spelt_once(row.split or "") == split]

    def root_of(self, rows: list[Row]) -> str:
        """The table's own folder, or else the one folder beside it that holds these images."""
        sample = rows[:: max(len(rows) // 50, 1)]
        hits = {root: sum(bool(self.find(root, row.path)) for row in sample) for root in self.roots}
        best = [root for root in self.roots if hits[root] == max(hits.values())]
        if not hits[best[0]]:
            raise UserError(
                f"{self.path}:{rows[0].line}: {rows[0].path} is not in {self.roots[0]}. Set "
                "image_dir to the folder that the paths start from."
            )
        usual = roles.role_of(rows[0].split or os.path.basename(self.path).partition(".")[0])
        named = [root for root in best if usual and roles.role_of(os.path.basename(root)) == usual]
        if len(best) > 1 and best[0] != self.roots[0] and len(best := named or best) > 1:
            raise UserError(f"{self.path}: its images may be in {listing(best)}. Set image_dir.")
        return best[0]

    def find(self, root: str, cell: str) -> str | None:
        """The file's own name: a table may omit its extension, or have Windows's letter case."""
        parts = [part for part in cell.replace("\\", "/").split("/") if part not in ("", ".")]
        found = "/" if cell.startswith("/") else ""
        for part in parts:
            names = self._listing(os.path.join(root, found)).get(_comparable(part), [])
            if part != ".." and part not in names:
                if len(names) > 1:
                    raise UserError(
                        f"{self.path}: {cell} may be {listing(names)}. Write it in full."
                    )
                if not names:
                    return None
                part = names[0]
            found = os.path.join(found, part)
        return found if parts else None

    def _is_file(self, cell: str) -> bool:
        found = ((root, self.find(root, cell)) for root in self.roots)
        return any(
            name and not files_at(root).is_folder(os.path.join(root, name)) for root, name in found
        )

    @staticmethod
    def _list(path: str) -> dict[str, list[str]]:
        by_spelling: dict[str, list[str]] = {}
        for name in files_at(path).names(path):
            by_spelling.setdefault(_comparable(name), []).append(name)
            if is_image_name(name):
                by_spelling.setdefault(_comparable(name.rpartition(".")[0]), []).append(name)
        return by_spelling

    @staticmethod
    def _locate(path: str) -> str:
        files = files_at(path)
        if not files.is_folder(path):
            return path
        tables = tables_in(path)
        if len(tables) != 1:
            raise UserError(
                f"{path}: holds {listing(tables) or 'no table'}. Set data_dir to one table."
            )
        return f"{path}/{tables[0]}"
