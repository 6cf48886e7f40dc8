"""Resolves a dataset's config section to the builder, path and split to read."""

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

# A command that has no flag for the data's place replaces this advice with its own.
NAME_THE_FOLDER = " Name the folder that holds the data."


@dataclasses.dataclass(frozen=True)
class Location:
    """Points to one split of a source."""

    source: Source  # with its builder resolved, and an absolute `data_dir`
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
        """Returns the same source's "validation" or "test" split, if it is another than this."""
        split = next((name for name in self.splits if standard_split(name) == standard), None)
        return dataclasses.replace(self, split=split) if split and split != self.split else None

    def is_same(self, other: "Location") -> bool:
        """Tells whether both locations point to the same split of the same data."""
        return (
            self.source.data_dir == other.source.data_dir
            and self.source.name == other.source.name
            and self.split == other.split
        )


def locate(section: Source, standard: str, context: ReadContext) -> Location:
    """Opens the source of a dataset section, and finds the split that the section reads.

    `standard` is "train", "validation", "test" or "unlabelled". A validation or test section
    inherits the keys that it does not state from the training section.
    """
    key = f"{standard}_dataset"
    if isinstance(section, EvalDataset):
        section = section.beside(context.train)
    if getattr(section, "all_environments_have_own_source", False):
        return Location(section, None, None)
    context = dataclasses.replace(context, is_unlabelled=standard == "unlabelled")
    source = _with_builder(section, key, context)
    has_files = source.data_dir and source.builder != "python"
    path = _unpacked(source, source.folder, context) if has_files else source.data_dir or ""
    opened = READERS[source.builder].open(source, key, path, context)
    split = _split_to_read(source, opened.splits, standard)
    return Location(source, split, opened, is_builder_stated=section.builder != "auto")


def _split_to_read(source: Source, names: list[str], standard: str) -> str | None:
    """Returns which of the source's split `names` to read, or None to read all of the data."""
    key = f"{standard}_dataset"
    data = source.data_dir or "data"
    if source.builder in GENERATED:
        return standard
    if source.split:
        if source.split in names or source.builder == "tfds":  # For `tfds` it may be a slice.
            return source.split
        meant = standard_split(source.split)
        split = next((name for name in names if meant and standard_split(name) == meant), None)
        if not split:
            available = listing(names) or "one split"
            raise UserError(f"{key}.split: {data} has no {source.split}, only {available}.")
        return split
    if standard == "unlabelled" and source.builder in ("folder", "csv"):
        return None
    for wanted in [standard, "test"] if standard == "validation" else [standard]:
        for name in names:
            if standard_split(name) == wanted:
                return name
    if len(names) > 1 or (names and source.builder == "folder"):
        raise UserError(
            f"{key}.split: {data} has {listing(names)}, none for {standard}. Set this key to the "
            "split to read."
        )
    return next(iter(names), None)


def _unpacked(source: Source, path: str, context: ReadContext) -> str:
    """Unpacks the path if it is an archive, but not a WebDataset shard, which is read in place."""
    may_be_shard = source.builder in ("auto", "webdataset") and path.lower().endswith(".tar")
    if may_be_shard and (source.builder != "auto" or webdataset.shards_in(context.tree, path)):
        return path
    return archives.unpacked(path, context.cache_dir, source.encoding)


def _with_builder(section: Source, key: str, context: ReadContext) -> Source:
    """Returns the section with `builder: auto` resolved, and with an absolute `data_dir`."""
    builder = _builder_from_keys(section)
    path = section.data_dir
    if builder == "tfds" and section.name:
        return section.replace(builder=builder, data_dir=absolute(path or tfds.default_folder()))
    if builder not in (*GENERATED, "python"):
        if not path and not section.filenames:
            raise UserError(
                f"{key}.data_dir: the {builder} builder needs it. Set it to the data's path."
            )
        path = absolute(path or ".")
        builder = _builder_for_path(section, builder, key, path, context)
    try:
        if isinstance(section, EvalDataset) and section.builder == "auto":
            section = section.without_inherited(context.train, builder)
        section.check_source(builder)
        return section.replace(builder=builder, data_dir=path)
    except ConfigError as error:
        raise error.under(key) from None


def _builder_from_keys(section: Source) -> Builder:
    """Returns the builder that the keys state or imply, or "auto" if the files have to show it."""
    if section.builder != "auto":
        return section.builder
    if section.name:
        return "tfds"
    if section.filenames:
        return "records"
    return "auto" if section.data_dir else "digits"


def _builder_for_path(
    section: Source, builder: Builder, key: str, path: str, context: ReadContext
) -> Builder:
    """Resolves "auto" from the files at the path, and checks that the builder can read the path."""
    if not files_at(path).exists(path):
        raise UserError(f"{key}.data_dir: {path} does not exist.{NAME_THE_FOLDER}")
    unpacked = _unpacked(section, path, context)
    if builder == "auto":
        builder = _recognise_builder(section, path, unpacked, context)
    if not (READERS[builder].reads_one_file or files_at(unpacked).is_folder(unpacked)):
        fix = unread.describe([path]) or "Name the folder, archive or table that holds the data."
        raise UserError(f"{key}.data_dir: {path} is a file. {fix}")
    return builder


def _recognise_builder(section: Source, path: str, unpacked: str, context: ReadContext) -> Builder:
    has_columns = any(map(section.states, TABLE_KEYS))
    match = readers.first_that_fits(context.tree, unpacked, has_columns)
    if not match:
        return "csv" if has_columns and not unread.describe([path]) else "folder"
    reader, files = match
    names = listing(map(os.path.basename, files), 3)
    # A reader that works out a layout replaces this description with the layout's.
    context.account.layouts.setdefault(path, f"{reader.title}, in {names}")
    return reader.builder
