"""From a dataset section to its builder and split."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

from classifier.config.dataset import GENERATED, TABLE_KEYS, Builder, EvalDataset, Source
from classifier.config.section import ConfigError
from classifier.data.examples import Examples
from classifier.data.labels import CLASSES
from classifier.data.sources import archives, embedded, given, idx, items, parquet, records, tfds
from classifier.data.sources.context import ReadContext
from classifier.data.sources.labels import READERS
from classifier.data.sources.layouts import finding
from classifier.data.sources.layouts.layout import Layout
from classifier.data.sources.tables.formats import is_table_name
from classifier.data.split_names import standard_split
from classifier.errors import UserError, listing
from classifier.runtime.files import absolute, files_at

Read = Callable[[Source, str | None, ReadContext], Examples]


class Opened(NamedTuple):
    """Holds what a source has, and the way to read one split of it."""

    splits: list[str]  # none, if the data is all one
    read: Callable[[str | None, ReadContext], Examples]
    layout: Layout | None = None


def _numbered(
    read: Read, splits: Callable[[Source], list[str]] = lambda _: []
) -> Callable[..., Opened]:
    """For a source whose images have no paths."""

    def open_source(source: Source, key: str, context: ReadContext) -> Opened:
        if source.data_dir and source.builder != "python":
            source = source.replace(data_dir=_unpacked(source, context))

        def read_split(split: str | None, context: ReadContext) -> Examples:
            examples = read(source, split, context)
            examples = context.rules.apply(examples, context.class_names, context.account)
            if context.is_unlabelled:
                return examples
            if examples.kind is CLASSES:
                examples = READERS[context.labels].of_classes(examples)
            return context.rules.corrected(examples, examples.origin, context.class_names is None)

        return Opened(splits(source), read_split)

    return open_source


def _of_layout(
    layout: Layout, source: Source, context: ReadContext, index: items.Index = items.index_files
) -> Opened:
    account = context.account
    account.layouts.setdefault(layout.path, layout.description)
    account.reasons.update({p: why for p, why in layout.images.items() if p not in account.reasons})
    account.others.update(layout.others)
    account.tables.update(layout.tables)
    names = [name for name in layout.splits if name is not None]
    return Opened(names, functools.partial(items.read, layout, source, index), layout)


def _open_files(source: Source, key: str, context: ReadContext) -> Opened:
    return _of_layout(
        finding.find(source, key, _unpacked(source, context), context), source, context
    )


def _open_parquet(source: Source, key: str, context: ReadContext) -> Opened:
    layout = parquet.find(source, key, _unpacked(source, context), context)
    return _of_layout(layout, source, context, parquet.index)


def _open_given(source: Source, key: str, context: ReadContext) -> Opened:
    found = given.by_split(context.given)
    if all(map(given.is_frame, found.values())):
        return _of_layout(given.layout_of(found, source, context), source, context)
    names = [name for name in found if name is not None]
    return _numbered(functools.partial(given.read_arrays, found), lambda _: names)(
        source, key, context
    )


_BUILDERS: dict[str, Callable[[Source, str, ReadContext], Opened]] = {
    "folder": _open_files,
    "csv": _open_files,
    "parquet": _open_parquet,
    "records": _numbered(records.read, records.splits),
    "tfds": _numbered(tfds.read, tfds.splits),
    "idx": _numbered(idx.read, idx.splits),
    "python": _open_given,
    "digits": _numbered(lambda *_: embedded.digits()),
    "synthetic": _numbered(embedded.read_synthetic),
}


@dataclasses.dataclass(frozen=True)
class Location:
    """Points to one split of a source."""

    source: Source  # with its builder, and an absolute `data_dir`
    split: str | None
    opened: Opened | None  # None if each of its environments is a source of its own

    @property
    def splits(self) -> list[str]:
        return self.opened.splits if self.opened else []

    @property
    def layout(self) -> Layout | None:
        return self.opened.layout if self.opened else None

    def read(self, context: ReadContext) -> Examples:
        assert self.opened
        return self.opened.read(self.split, context)

    def beside(self, standard: str) -> "Location | None":
        split = next((name for name in self.splits if standard_split(name) == standard), None)
        return dataclasses.replace(self, split=split) if split and split != self.split else None

    def is_same(self, other: "Location") -> bool:
        mine, theirs = ((p.source.data_dir, p.source.name, p.split) for p in (self, other))
        return mine == theirs


def locate(section: Source, standard: str, context: ReadContext) -> Location:
    """A validation or test section takes what it doesn't state from the training data's."""
    key = f"{standard}_dataset"
    if isinstance(section, EvalDataset):
        section = section.beside(context.train)
    if getattr(section, "is_all_elsewhere", False):
        return Location(section, None, None)
    context = dataclasses.replace(context, is_unlabelled=standard == "unlabelled")
    source = _with_builder(section, key, context)
    opened = _BUILDERS[source.builder](source, key, context)
    names, where = opened.splits, source.data_dir or "data"
    if source.builder in GENERATED:
        return Location(source, standard, opened)
    if source.split:
        meant = standard_split(source.split)
        usual = (name for name in names if meant and standard_split(name) == meant)
        is_slice = source.builder == "tfds"
        split = source.split if source.split in names or is_slice else next(usual, None)
        if not split:
            there = listing(names) or "one split"
            raise UserError(f"{key}.split: {where} has no {source.split}, only {there}.")
        return Location(source, split, opened)
    if standard == "unlabelled" and source.builder in ("folder", "csv"):
        return Location(source, None, opened)
    wanted = [standard, "test"] if standard == "validation" else [standard]
    split = next((name for each in wanted for name in names if standard_split(name) == each), None)
    if names and not split and (len(names) > 1 or source.builder == "folder"):
        raise UserError(f"{key}.split: {where} has {listing(names)}, none for {standard}. Set it.")
    return Location(source, split or next(iter(names), None), opened)


def _unpacked(source: Source, context: ReadContext) -> str:
    return archives.unpacked(source.folder, context.cache_dir, source.encoding)


def _with_builder(section: Source, key: str, context: ReadContext) -> Source:
    builder, path = section.builder, section.data_dir
    if builder == "auto":
        builder = "tfds" if section.name else "records" if section.filenames else builder
    if builder in (*GENERATED, "python") or (builder == "auto" and not path):
        builder = "digits" if builder == "auto" else builder
    elif builder == "tfds" and section.name:
        return section.replace(builder=builder, data_dir=absolute(path or tfds.default_folder()))
    elif not path and not section.filenames:
        raise UserError(f"{key}.data_dir: the {builder} builder needs it. Set it, or --data_dir.")
    else:
        path = absolute(path or ".")
        if not files_at(path).exists(path):
            raise UserError(
                f"{key}.data_dir: {path} does not exist. Name the folder that holds the data."
            )
        inner = archives.unpacked(path, context.cache_dir, section.encoding)
        if builder == "auto":
            builder = recognise(inner, key, context, any(map(section.states, TABLE_KEYS)))
        if builder not in ("csv", "parquet", "records") and not files_at(inner).is_folder(inner):
            raise UserError(
                f"{key}.data_dir: {path} is a file. Name the folder, archive or table that holds "
                "the data."
            )
    try:
        if isinstance(section, EvalDataset) and section.builder == "auto":
            section = section.without_inherited(context.train, builder)
        section.check_source(builder)
        return section.replace(builder=builder, data_dir=path)
    except ConfigError as error:
        raise error.under(key) from None


def recognise(path: str, key: str, context: ReadContext, wants_table: bool = False) -> Builder:
    is_folder = files_at(path).is_folder(path)
    if not wants_table:
        if files_at(path).exists(f"{path}/{tfds.INFO}"):
            return "tfds"
        if ".tfrec" in path.rpartition("/")[2] or records.shard_names(path):
            return "records"
        if idx.files_by_split(path):
            return "idx"
    if parquet.is_the_data(context.tree, path, key):
        return "parquet"
    return "csv" if not is_folder and (wants_table or is_table_name(path)) else "folder"
