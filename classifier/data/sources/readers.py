"""Lists the reader of each `builder`, with the way to recognise its files and to open them."""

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
    """Holds the names of a source's splits, and the function that reads one split."""

    splits: list[str]  # empty if the data has no splits
    read: Callable[[str | None, ReadContext], Examples]
    layout: Layout | None = None  # only for sources whose images have file names


# The arguments are the source, its config section for messages, and `data_dir` after unpacking.
Open = Callable[[Source, str, str, ReadContext], OpenedSource]


class Reader(NamedTuple):
    """Describes how to recognise and open one kind of data."""

    builder: Builder
    title: str
    open: Open
    # This returns the files of this kind at a path. If there are none, the reader does not fit.
    files_in: Callable[[Tree, str], list[str]] = lambda tree, path: []
    reads_one_file: bool = False  # True if `data_dir` may be a file
    reads_columns: bool = False  # True if it takes keys such as `label_column`


def _open_numbered(
    read: Read, splits: Callable[[Source, ReadContext], list[str]] | None = None
) -> Open:
    """Returns the `open` function for a source whose images have only numbers, such as arrays."""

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


def _open_named(find: FindLayout, index: items.Indexer = items.index_files) -> Open:
    """Returns the `open` function for a source whose images have file names, and so a `Layout`."""

    def open_source(source: Source, key: str, path: str, context: ReadContext) -> OpenedSource:
        layout = find(source, key, path, context)
        account = context.account
        account.layouts.pop(source.data_dir or "", None)
        account.layouts[layout.path] = layout.description
        for image, reason in layout.images.items():
            account.reasons.setdefault(image, reason)
        account.others.update(layout.others)
        account.tables.update(layout.tables)
        names = [name for name in layout.splits if name is not None]
        return OpenedSource(names, functools.partial(items.read, layout, source, index), layout)

    return open_source


def _open_given(source: Source, key: str, path: str, context: ReadContext) -> OpenedSource:
    """Opens the DataFrames or arrays that Python's `data=` passed."""
    data_by_split = given.by_split(context.given)
    if all(map(given.is_frame, data_by_split.values())):
        open_source = _open_named(lambda *_: given.layout_of(data_by_split, source, context))
    else:
        names = [name for name in data_by_split if name is not None]
        open_source = _open_numbered(
            functools.partial(given.read_arrays, data_by_split), lambda *_: names
        )
    return open_source(source, key, path, context)


def _tfds_files(tree: Tree, path: str) -> list[str]:
    return list(filter(files_at(path).exists, [f"{path}/{tfds.INFO}"]))


def _record_files(tree: Tree, path: str) -> list[str]:
    is_shard = ".tfrec" in os.path.basename(path)
    return [path] if is_shard else [f"{path}/{name}" for name in records.shard_names(path)]


def _idx_files(tree: Tree, path: str) -> list[str]:
    return [file for pair in idx.files_by_split(path).values() for file in pair.values()]


def _table_file(tree: Tree, path: str) -> list[str]:
    return [path] if is_table_name(path) and not files_at(path).is_folder(path) else []


def _folder_itself(tree: Tree, path: str) -> list[str]:
    return [path] if files_at(path).is_folder(path) else []


_TABULAR = {"reads_one_file": True, "reads_columns": True}
# The readers are tried in this order. `evidence` then looks for reasons to doubt the choice.
_READERS = (
    Reader(
        "tfds", "a set of tensorflow-datasets", _open_numbered(tfds.read, tfds.splits), _tfds_files
    ),
    Reader(
        "records", "TFRecords", _open_numbered(records.read, records.splits), _record_files, True
    ),
    Reader("idx", "IDX files", _open_numbered(idx.read, idx.splits), _idx_files),
    Reader("npz", "NumPy arrays", _open_numbered(npz.read, npz.splits), npz.files_in, True),
    Reader(
        "parquet",
        "Parquet shards",
        _open_named(parquet.find, parquet.index),
        parquet.shards_in,
        **_TABULAR,
    ),
    Reader(
        "webdataset",
        "WebDataset shards",
        _open_named(webdataset.find, webdataset.index),
        webdataset.shards_in,
        **_TABULAR,
    ),
    Reader(
        "pixels",
        "a table of pixels",
        _open_numbered(pixel_tables.read, pixel_tables.splits),
        pixel_tables.files_in,
        **_TABULAR,
    ),
    Reader("csv", "a table", _open_named(finding.find), _table_file, **_TABULAR),
    Reader("folder", "a folder", _open_named(finding.find), _folder_itself, reads_columns=True),
    Reader("python", "data from Python", _open_given),
    Reader("digits", "the digits", _open_numbered(lambda *_: embedded.digits())),
    Reader("synthetic", "generated images", _open_numbered(embedded.read_synthetic)),
)
READERS = {reader.builder: reader for reader in _READERS}


def first_that_fits(tree: Tree, path: str, has_columns: bool) -> tuple[Reader, list[str]] | None:
    """Returns the first reader that recognises files at the path, and the files.

    `has_columns` says that the config names columns, which rules out readers without any.
    """
    for reader in READERS.values():
        if (reader.reads_columns or not has_columns) and (files := reader.files_in(tree, path)):
            return reader, files
    return None
