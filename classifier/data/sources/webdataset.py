"""Reads WebDataset shards: tar files in which each image is next to its label's files."""

import contextlib
import dataclasses
import itertools
import json
import os
import tarfile
from collections.abc import Iterator
from typing import Any, NamedTuple, cast

import numpy as np

from classifier.config.dataset import Source
from classifier.data import cache
from classifier.data.examples import Shards
from classifier.data.images import formats
from classifier.data.sources import archives, packed, records
from classifier.data.sources.context import ReadContext
from classifier.data.sources.layouts import folders, splitting
from classifier.data.sources.layouts.layout import Item, Layout, Subset
from classifier.data.sources.layouts.tree import Tree, within
from classifier.data.sources.tables.formats import library_errors
from classifier.data.sources.tables.grid import from_records
from classifier.data.sources.tables.table import parse
from classifier.errors import UserError
from classifier.runtime.files import files_at
from classifier.text import decode_text

Sample = dict[str, Any]  # an image's `path` and `span`, and the fields of its label files
_CLASS_NAMES = "classnames.txt"  # one on each line, as clip-benchmark writes them
_LABEL_FIELDS = {"label", "labels", "cls", "class", "class_name", "category", "target"}
_MAX_LABEL_BYTES = 2**20
_MAX_SKIPPED_BYTES = 2**16  # the largest gap between two images that one read spans
_MAX_READ_BYTES = 2**24


class _SampleFile(NamedTuple):
    """Describes one file of a sample."""

    key: str  # the path up to the first dot of the file's name
    ending: str
    value: tuple[int, int] | dict[str, Any]  # an image's span, or a label's fields


def shards_in(tree: Tree, path: str) -> list[str]:
    """Returns the tar files at or under the path, if the first of them holds labelled samples."""
    is_folder = files_at(path).is_folder(path)
    found = [
        file
        for file in (tree.files(path) if is_folder else [path])
        if file.lower().endswith(".tar")
    ]
    first = min(found, key=lambda shard: records.split_in_path(shard) != "train", default=None)
    try:
        samples = list(itertools.islice(_samples(first), 8)) if first else []
    except UserError:
        return []
    # An archive of class folders may have a JSON file beside each image.
    is_flat = is_folder or not any("/" in sample["path"] for sample in samples)
    fields = _LABEL_FIELDS if is_flat else {"cls"}
    return found if any(fields & sample.keys() for sample in samples) else []


def find(source: Source, key: str, root: str, context: ReadContext) -> Layout:
    """Returns the layout of the shards at `root`. A shard's name or folder gives its split."""
    is_folder = files_at(root).is_folder(root)
    files = context.tree.files(root) if is_folder else [root]
    paths = [path for path in files if path.lower().endswith(".tar")]
    if not paths:
        raise UserError(f"{key}.data_dir: {source.folder} has no uncompressed .tar shard.")
    splits = {
        path: records.split_in_path(within(path, root)) if is_folder else None for path in paths
    }
    if any(splits.values()) and (without_split := [path for path in paths if not splits[path]]):
        raise UserError(
            f"{without_split[0]}: is of no split, unlike other shards. Put a split in its name, "
            "or move it out."
        )
    names_file = f"{root}/{_CLASS_NAMES}"
    names = _class_names(names_file, source) if names_file in files else {}
    suffix = " and those beside it" if len(paths) > 1 else ""
    subsets = [
        Subset(split, path + suffix, _items(path, names, source, context))
        for path, split in splits.items()
    ]
    images = {item.path: "" for subset in subsets for item in subset.items}
    description = f"{len(paths):,} WebDataset {'shards' if len(paths) > 1 else 'shard'}"
    layout = Layout(
        source.folder, description, {}, images, root=root, is_packed=True, has_coded_labels=True
    )
    return splitting.assembled(layout, source, subsets, context)


def index(items: list[Item], context: ReadContext) -> tuple[np.ndarray, np.ndarray, Shards]:
    return packed.index(_Members(), items, context)


@dataclasses.dataclass(frozen=True)
class _Members:
    """Implements `packed.Container` for tar files. A span is in bytes."""

    def span_of(self, item: Item) -> tuple[int, int]:
        assert item.table
        return item.table.grid.spans[item.row]

    def seekable(self, path: str, stamp: int, cache_dir: str) -> str:
        return path

    def images_at(self, path: str, spans: np.ndarray) -> Iterator[bytes]:
        """Yields the files at `spans`. Images that lie close together are fetched in one read."""
        starts, ends = spans[:, 0], spans.sum(1)
        buffer = b""
        buffer_start = 0
        for index, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
            if end > buffer_start + len(buffer):
                last = index
                while (
                    last + 1 < len(spans)
                    and starts[last + 1] - ends[last] <= _MAX_SKIPPED_BYTES
                    and ends[last + 1] - start <= _MAX_READ_BYTES
                ):
                    last += 1
                with library_errors(path):
                    buffer = files_at(path).read_range(path, start, int(ends[last]) - start)
                buffer_start = start
            yield buffer[start - buffer_start : end - buffer_start]


def _class_names(path: str, source: Source) -> dict[str, str]:
    text = decode_text(files_at(path).read(path), path, "Save it as UTF-8.", source.encoding)
    lines = text.lstrip("\ufeff").strip().splitlines()
    return {str(number): line.strip() for number, line in enumerate(lines)}


def _items(path: str, names: dict[str, str], source: Source, context: ReadContext) -> list[Item]:
    samples = _cached_samples(path, context.cache_dir)
    if not samples:
        return []
    spans = [tuple(sample.pop("span")) for sample in samples]
    has_cls = any("cls" in sample for sample in samples)
    grid = from_records(
        path,
        enumerate(samples, 1),
        spans=spans,
        image_column="path",
        label_columns=["cls"] if has_cls else [],
        allows_blank=True,
    )
    table = parse(grid, source, lambda _: False, needs_labels=not context.is_unlabelled)
    items = []
    pattern = source.label_pattern
    for row, sample in enumerate(samples):
        name = sample["path"]
        label = table.label(row)
        label = folders.search(pattern, name) if pattern else names.get(label, label)
        # Samples in different shards may have the same name.
        unique = f"{os.path.basename(path)}/{name}"
        items.append(Item(f"{path}#{row}/{name}", unique, label, None, table, row))
    return items


def _cached_samples(path: str, cache_dir: str) -> list[Sample]:
    """Returns a shard's samples, and caches them so that a resume need not scan the shard."""
    stamp = cache.stamp(f"{path}:samples", files_at(path).entry(path))
    target = cache.entry_path(cache_dir, stamp, ".json")
    with contextlib.suppress(OSError, ValueError):
        return list(json.loads(files_at(target).read(target)))
    samples = list(_samples(path))
    with contextlib.suppress(UserError):  # A cache that cannot be written only costs time.
        cache.put(target, [json.dumps(samples).encode()])
    return samples


def _samples(path: str) -> Iterator[Sample]:
    """Yields a shard's samples. Consecutive files with the same key make up one sample."""
    for key, members in itertools.groupby(_members(path), lambda member: member.key):
        sample = dict[str, Any]()
        images = []
        for _, ending, value in members:
            if isinstance(value, tuple):
                images.append((f"{key}.{ending}", value))
            else:
                sample |= value
        if len(images) > 1:
            raise UserError(
                f"{path}: a sample has two images, {images[0][0]} and {images[1][0]}. Write the "
                "shards with one image in each sample."
            )
        if images:
            yield sample | {"path": images[0][0], "span": images[0][1]}


def _members(path: str) -> Iterator[_SampleFile]:
    """Yields the image files and label files of a shard."""
    with (
        library_errors(path),
        files_at(path).open(path) as file,
        tarfile.open(fileobj=file, mode="r:") as tar,
    ):
        for count, member in enumerate(iter(tar.next, None)):
            cast(Any, tar).members.clear()  # `tarfile` would keep every member in memory.
            if count > 2 * archives.MAX_FILES or member.size > formats.MAX_FILE_BYTES:
                raise UserError(
                    f"{path}: has over 2,000,000 files, or one of over 512 MiB. Write smaller "
                    "shards or files."
                )
            folder, name = os.path.split(member.name.removeprefix("./"))
            stem, _, ending = name.partition(".")
            if not (member.isreg() and stem):
                continue
            key = os.path.join(folder, stem)
            if formats.is_image_name(name):
                yield _SampleFile(key, ending, (member.offset_data, member.size))
            elif ending in ("cls", "json") and member.size <= _MAX_LABEL_BYTES:
                file.seek(member.offset_data)
                yield _SampleFile(key, ending, _fields(ending, file.read(member.size)))
        archives.check_tar_is_whole(tar)


def _fields(ending: str, data: bytes) -> dict[str, Any]:
    """Parses a `.cls` or `.json` file, and keeps the fields that may be labels or columns."""
    if ending == "cls":
        return {"cls": data.decode().strip()}
    parsed = json.loads(data)
    fields = parsed if isinstance(parsed, dict) else {"label": parsed}
    return {
        name: value for name, value in fields.items() if name in _LABEL_FIELDS or np.isscalar(value)
    }
