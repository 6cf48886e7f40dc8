"""From a dataset section to its builder and split."""

import dataclasses
from collections.abc import Callable

from classifier.config.dataset import GENERATED, Builder, EvalDataset, Source, TrainDataset
from classifier.config.section import ConfigError
from classifier.data import embedded, folder, idx, records, table, tfds
from classifier.data.examples import Examples
from classifier.data.reading import Reading
from classifier.data.roles import role_of
from classifier.errors import UserError, listing
from classifier.runtime.files import absolute, files_at


@dataclasses.dataclass(frozen=True)
class _Reader:
    splits: Callable[[Source], list[str]]  # none, if the data is all one
    read: Callable[[Source, str | None, Reading], Examples]


_BUILDERS = {
    "folder": _Reader(folder.splits, folder.read),
    "csv": _Reader(table.splits, table.read),
    "records": _Reader(records.splits, records.read),
    "tfds": _Reader(tfds.splits, tfds.read),
    "idx": _Reader(idx.splits, idx.read),
    "digits": _Reader(lambda _: [], lambda *_: embedded.digits()),
    "synthetic": _Reader(lambda _: [], embedded.read_synthetic),
}


@dataclasses.dataclass(frozen=True)
class Location:
    source: Source  # with its builder, and an absolute `data_dir`
    split: str | None
    splits: list[str]  # all that the source has

    def read(self, reading: Reading) -> Examples:
        return _BUILDERS[self.source.builder].read(self.source, self.split, reading)

    def beside(self, role: str) -> "Location | None":
        split = next((name for name in self.splits if role_of(name) == role), None)
        return dataclasses.replace(self, split=split) if split and split != self.split else None

    def is_same(self, other: "Location") -> bool:
        mine, theirs = ((p.source.data_dir, p.source.name, p.split) for p in (self, other))
        return mine == theirs


def locate(section: Source, role: str, train: TrainDataset | None = None) -> Location:
    """A validation or test section takes what it doesn't state from `train`."""
    key = f"{role}_dataset"
    if train and isinstance(section, EvalDataset):
        section = section.beside(train)
    if getattr(section, "is_all_elsewhere", False):
        return Location(section, None, [])
    source = _with_builder(section, key)
    if source.builder in GENERATED:
        return Location(source, role, [])
    names = _BUILDERS[source.builder].splits(source)
    if source.split:
        usual = (
            name for name in names if role_of(name) and role_of(name) == role_of(source.split or "")
        )
        is_slice = source.builder == "tfds"
        split = source.split if source.split in names or is_slice else next(usual, None)
        if not split:
            there = listing(names) or "one split"
            raise UserError(f"{key}.split: {source.folder} has no {source.split}, only {there}.")
        return Location(source, split, names)
    if role == "unlabelled" and source.builder in ("folder", "csv"):
        return Location(source, None, [])
    wanted = [role, "test"] if role == "validation" else [role]
    split = next((name for each in wanted for name in names if role_of(name) == each), None)
    if names and not split and (len(names) > 1 or source.builder == "folder"):
        raise UserError(
            f"{key}.split: {source.folder} has {listing(names)}, none for {role}. Set it."
        )
    return Location(source, split or next(iter(names), None), names)


def _with_builder(section: Source, key: str) -> Source:
    builder, path = section.builder, section.data_dir
    if builder == "auto":
        builder = "tfds" if section.name else "records" if section.filenames else builder
    if builder in GENERATED or (builder == "auto" and not path):
        return section.replace(builder="digits" if builder == "auto" else builder)
    if builder == "tfds" and section.name:
        return section.replace(builder=builder, data_dir=absolute(path or tfds.default_folder()))
    if not path and not section.filenames:
        raise UserError(f"{key}.data_dir: the {builder} builder needs it. Set it, or --data_dir.")
    path = absolute(path or ".")
    files = files_at(path)
    if not files.exists(path):
        raise UserError(
            f"{key}.data_dir: {path} does not exist. Name the folder that holds the data."
        )
    if builder == "auto":
        builder = "csv" if any(map(section.states, section.KEYS_OF["csv"])) else recognise(path)
        if builder == "csv" and files.is_folder(path) and not table.tables_in(path):
            stated = next(filter(section.states, section.KEYS_OF["csv"]), "data_dir")
            raise UserError(f"{key}.{stated}: is for a table, and {path} holds none. Remove it.")
    if builder not in ("csv", "records") and not files.is_folder(path):
        raise UserError(f"{key}.data_dir: {path} is a file. Name the folder that holds the data.")
    try:
        section.check_source(builder)
        return section.replace(builder=builder, data_dir=path)
    except ConfigError as error:
        raise error.under(key) from None


def recognise(path: str) -> Builder:
    if path.lower().endswith((*table.EXTENSIONS, ".txt", ".xlsx", ".xls", ".ods")):
        return "csv"
    if files_at(path).exists(f"{path}/{tfds.INFO}"):
        return "tfds"
    if ".tfrec" in path.rpartition("/")[2] or records.shard_names(path):
        return "records"
    return "idx" if idx.files_by_split(path) else "folder"
