"""The table of readers. Each says which files of a path it would use, and why it reads them so."""

import functools
import os
from collections.abc import Callable
from typing import NamedTuple

from classifier.config.dataset import Builder, Source
from classifier.data.examples import Examples
from classifier.data.labels import CLASSES
from classifier.data.sources import (
    embedded,
    given,
    idx,
    items,
    npz,
    parquet,
    pixel_tables,
    records,
    tfds,
    webdataset,
)
from classifier.data.sources.context import ReadContext
from classifier.data.sources.labels import READERS as LABEL_READERS
from classifier.data.sources.layouts import finding
from classifier.data.sources.layouts.layout import Layout
from classifier.data.sources.layouts.tree import Tree
from classifier.data.sources.tables.formats import is_table_name
from classifier.runtime.files import files_at

Read = Callable[[Source, str | None, ReadContext], Examples]
FindLayout = Callable[[Source, str, str, ReadContext], Layout]


class OpenedSource(NamedTuple):
    """Holds what a source has, and the way to read one split of it."""

    splits: list[str]  # none, if the data is all one
    read: Callable[[str | None, ReadContext], Examples]
    layout: Layout | None = None  # of images that have names: the files that it uses, and why


# Takes the source, its section's key for messages, and its `data_dir` once that is unpacked.
Open = Callable[[Source, str, str, ReadContext], OpenedSource]


class Reader(NamedTuple):
    """Describes one kind of data."""

    builder: Builder
    title: str
    open: Open
    # Returns the files at a path that are of this kind. With none, the reader does not fit.
    files_in: Callable[[Tree, str], list[str]] = lambda tree, path: []
    reads_one_file: bool = False  # whether `data_dir` may be a file
    reads_columns: bool = False  # whether it goes with keys such as `label_column`


def _numbered(read: Read, splits: Callable[[Source, ReadContext], list[str]] | None = None) -> Open:
    """Makes the `open` of a source whose images have numbers, and no names."""

    def open_source(source: Source, key: str, path: str, context: ReadContext) -> OpenedSource:
        source = source.replace(data_dir=path or None)

        def read_split(split: str | None, context: ReadContext) -> Examples:
            examples = read(source, split, context)
            examples = context.rules.apply(examples, context.class_names, context.account)
            if context.is_unlabelled:
                return examples
            if examples.kind is CLASSES:
                examples = LABEL_READERS[context.labels].of_classes(examples)
            return context.rules.corrected(examples, examples.origin, context.class_names is None)

        return OpenedSource(splits(source, context) if splits else [], read_split)

    return open_source


def _named(find: FindLayout, index: items.Index = items.index_files) -> Open:
    """Makes the `open` of a source whose images have names, and so a `Layout`."""

    def open_source(source: Source, key: str, path: str, context: ReadContext) -> OpenedSource:
        layout, account = find(source, key, path, context), context.account
        account.layouts.pop(source.data_dir or "", None)
        account.layouts[layout.path] = layout.description
        account.reasons |= {p: why for p, why in layout.images.items() if p not in account.reasons}
        account.others.update(layout.others)
        account.tables.update(layout.tables)
        names = [name for name in layout.splits if name is not None]
        return OpenedSource(names, functools.partial(items.read, layout, source, index), layout)

    return open_source


def _open_given(source: Source, key: str, path: str, context: ReadContext) -> OpenedSource:
    found = given.by_split(context.given)
    if all(map(given.is_frame, found.values())):
        open_source = _named(lambda *_: given.layout_of(found, source, context))
    else:
        names = [name for name in found if name is not None]
        open_source = _numbered(functools.partial(given.read_arrays, found), lambda *_: names)
    return open_source(source, key, path, context)


def _tfds_files(tree: Tree, path: str) -> list[str]:
    return list(filter(files_at(path).exists, [f"{path}/{tfds.INFO}"]))


def _record_files(tree: Tree, path: str) -> list[str]:
    is_shard = ".tfrec" in os.path.basename(path)
    return [path] if is_shard else [f"{path}/{name}" for name in records.shard_names(path)]


def _idx_files(tree: Tree, path: str) -> list[str]:
    return [file for pair in idx.files_by_split(path).values() for file in pair.values()]


def _table(tree: Tree, path: str) -> list[str]:
    return [path] if is_table_name(path) and not files_at(path).is_folder(path) else []


def _folder(tree: Tree, path: str) -> list[str]:
    return [path] if files_at(path).is_folder(path) else []


_TABULAR = {"reads_one_file": True, "reads_columns": True}
# In the order in which they are tried. `evidence` then looks for what speaks against the choice.
_READERS = (
    Reader("tfds", "a set of tensorflow-datasets", _numbered(tfds.read, tfds.splits), _tfds_files),
    Reader("records", "TFRecords", _numbered(records.read, records.splits), _record_files, True),
    Reader("idx", "IDX files", _numbered(idx.read, idx.splits), _idx_files),
    Reader("npz", "NumPy arrays", _numbered(npz.read, npz.splits), npz.files_in, True),
    Reader(
        "parquet",
        "Parquet shards",
        _named(parquet.find, parquet.index),
        parquet.shards_in,
        **_TABULAR,
    ),
    Reader(
        "webdataset",
        "WebDataset shards",
        _named(webdataset.find, webdataset.index),
        webdataset.shards_in,
        **_TABULAR,
    ),
    Reader(
        "pixels",
        "a table of pixels",
        _numbered(pixel_tables.read, pixel_tables.splits),
        pixel_tables.files_in,
        **_TABULAR,
    ),
    Reader("csv", "a table", _named(finding.find), _table, **_TABULAR),
    Reader("folder", "a folder", _named(finding.find), _folder, reads_columns=True),
    Reader("python", "data from Python", _open_given),
    Reader("digits", "the digits", _numbered(lambda *_: embedded.digits())),
    Reader("synthetic", "generated images", _numbered(embedded.read_synthetic)),
)
READERS = {reader.builder: reader for reader in _READERS}


def first_that_fits(tree: Tree, path: str, has_columns: bool) -> tuple[Reader, list[str]] | None:
    """Returns the reader and its files. `has_columns` says that the config names some."""
    for reader in READERS.values():
        if (reader.reads_columns or not has_columns) and (files := reader.files_in(tree, path)):
            return reader, files
    return None
