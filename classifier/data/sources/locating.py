"""From a dataset section to its builder and split."""

import dataclasses
import os

from classifier.config.dataset import GENERATED, TABLE_KEYS, Builder, EvalDataset, Source
from classifier.config.section import ConfigError
from classifier.data.examples import Examples
from classifier.data.sources import archives, readers, tfds, unread, webdataset
from classifier.data.sources.context import ReadContext
from classifier.data.sources.layouts.layout import Layout
from classifier.data.sources.readers import READERS, OpenedSource
from classifier.data.split_names import standard_split
from classifier.errors import UserError, listing
from classifier.runtime.files import absolute, files_at


@dataclasses.dataclass(frozen=True)
class Location:
    """Points to one split of a source."""

    source: Source  # with its builder, and an absolute `data_dir`
    split: str | None
    opened: OpenedSource | None  # None if each of its environments is a source of its own
    is_builder_stated: bool = False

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
    has_files = source.data_dir and source.builder != "python"
    path = _unpacked(source, source.folder, context) if has_files else source.data_dir or ""
    opened = READERS[source.builder].open(source, key, path, context)
    split = _split_to_read(source, opened.splits, standard)
    return Location(source, split, opened, is_builder_stated=section.builder != "auto")


def _split_to_read(source: Source, names: list[str], standard: str) -> str | None:
    key, where = f"{standard}_dataset", source.data_dir or "data"
    if source.builder in GENERATED:
        return standard
    if source.split:
        meant = standard_split(source.split)
        usual = (name for name in names if meant and standard_split(name) == meant)
        is_slice = source.builder == "tfds"
        split = source.split if source.split in names or is_slice else next(usual, None)
        if not split:
            there = listing(names) or "one split"
            raise UserError(f"{key}.split: {where} has no {source.split}, only {there}.")
        return split
    if standard == "unlabelled" and source.builder in ("folder", "csv"):
        return None
    wanted = [standard, "test"] if standard == "validation" else [standard]
    split = next((name for each in wanted for name in names if standard_split(name) == each), None)
    if names and not split and (len(names) > 1 or source.builder == "folder"):
        raise UserError(f"{key}.split: {where} has {listing(names)}, none for {standard}. Set it.")
    return split or next(iter(names), None)


def _unpacked(source: Source, path: str, context: ReadContext) -> str:
    """A tar of WebDataset's samples is read where it is."""
    may_be_shard = source.builder in ("auto", "webdataset") and path.lower().endswith(".tar")
    if may_be_shard and (source.builder != "auto" or webdataset.shards_in(context.tree, path)):
        return path
    return archives.unpacked(path, context.cache_dir, source.encoding)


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
        inner = _unpacked(section, path, context)
        if builder == "auto":
            builder = _recognised(section, path, inner, context)
        if not (READERS[builder].reads_one_file or files_at(inner).is_folder(inner)):
            why = (
                unread.describe([path]) or "Name the folder, archive or table that holds the data."
            )
            raise UserError(f"{key}.data_dir: {path} is a file. {why}")
    try:
        if isinstance(section, EvalDataset) and section.builder == "auto":
            section = section.without_inherited(context.train, builder)
        section.check_source(builder)
        return section.replace(builder=builder, data_dir=path)
    except ConfigError as error:
        raise error.under(key) from None


def _recognised(section: Source, path: str, unpacked: str, context: ReadContext) -> Builder:
    has_columns = any(map(section.states, TABLE_KEYS))
    if not (found := readers.first_that_fits(context.tree, unpacked, has_columns)):
        return "csv" if has_columns and not unread.describe([path]) else "folder"
    reader, files = found
    names = listing(map(os.path.basename, files), 3)
    # A reader that works out a layout describes that in its place.
    context.account.layouts.setdefault(path, f"{reader.title}, in {names}")
    return reader.builder
