"""WebDataset shards: tar files in which each image is followed by the files of its label."""

import contextlib
import dataclasses
import itertools
import json
import os
import tarfile
from collections.abc import Iterator
from typing import Any, cast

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

Sample = dict[str, Any]  # its `path` and `span`, and its labels' fields
_CLASS_NAMES = "classnames.txt"  # one on each line, as clip-benchmark writes them
_LABEL_FIELDS = {"label", "labels", "cls", "class", "class_name", "category", "target"}
_MOST_LABEL_BYTES = 2**20
_MOST_SKIPPED_BYTES = 2**16  # between two images that one read fetches
_MOST_READ_BYTES = 2**24


def shards_in(tree: Tree, path: str) -> list[str]:
    """Returns the tar files at or under the path, if the first of them holds labelled samples."""
    is_folder = files_at(path).is_folder(path)
    found = [x for x in (tree.files(path) if is_folder else [path]) if x.lower().endswith(".tar")]
    first = min(found, key=lambda each: records.split_in_path(each) != "train", default=None)
    try:
        samples = list(itertools.islice(_samples(first), 8)) if first else []
    except UserError:
        return []
    # An archive of class folders may have a JSON file beside each image.
    is_flat = is_folder or not any("/" in sample["path"] for sample in samples)
    fields = _LABEL_FIELDS if is_flat else {"cls"}
    return found if any(fields & sample.keys() for sample in samples) else []


def find(source: Source, key: str, root: str, context: ReadContext) -> Layout:
    """A shard's split is in its name, or in that of its folder."""
    is_folder = files_at(root).is_folder(root)
    files = context.tree.files(root) if is_folder else [root]
    if not (paths := [path for path in files if path.lower().endswith(".tar")]):
        raise UserError(f"{key}.data_dir: {source.folder} has no uncompressed .tar shard.")
    splits = {
        path: records.split_in_path(within(path, root)) if is_folder else None for path in paths
    }
    if any(splits.values()) and (odd := [path for path in paths if not splits[path]]):
        raise UserError(
            f"{odd[0]}: is of no split, unlike other shards. Rename it, or move it out."
        )
    names_file = f"{root}/{_CLASS_NAMES}"
    names = _class_names(names_file, source) if names_file in files else {}
    subsets = [
        Subset(
            split,
            path + " and those beside it" * (len(paths) > 1),
            _items(path, names, source, context),
        )
        for path, split in splits.items()
    ]
    images = {item.path: "" for subset in subsets for item in subset.items}
    description = f"{len(paths):,} WebDataset shard{'s' * (len(paths) > 1)}"
    layout = Layout(
        source.folder, description, {}, images, root=root, is_packed=True, has_coded_labels=True
    )
    return splitting.assembled(layout, source, subsets, context)


def index(items: list[Item], context: ReadContext) -> tuple[np.ndarray, np.ndarray, Shards]:
    return packed.index(_Members(), items, context)


@dataclasses.dataclass(frozen=True)
class _Members:
    """Is the `packed.Container` of tar files. A span is in bytes."""

    def span_of(self, item: Item) -> tuple[int, int]:
        assert item.table
        return item.table.grid.spans[item.row]

    def seekable(self, path: str, stamp: int, cache_dir: str) -> str:
        return path

    def images_at(self, path: str, spans: np.ndarray) -> Iterator[bytes]:
        """Images that lie close together are fetched in one read."""
        first, data, starts, ends = 0, b"", spans[:, 0], spans.sum(1)
        for at, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
            if end > first + len(data):
                last = at
                while (
                    last + 1 < len(spans)
                    and starts[last + 1] - ends[last] <= _MOST_SKIPPED_BYTES
                    and ends[last + 1] - start <= _MOST_READ_BYTES
                ):
                    last += 1
                with library_errors(path):
                    first, data = (
                        start,
                        files_at(path).read_range(path, start, int(ends[last]) - start),
                    )
            yield data[start - first : end - first]


def _class_names(path: str, source: Source) -> dict[str, str]:
    text = decode_text(files_at(path).read(path), path, "Save it as UTF-8.", source.encoding)
    lines = text.lstrip("\ufeff").strip().splitlines()
    return {str(number): line.strip() for number, line in enumerate(lines)}


def _items(path: str, names: dict[str, str], source: Source, context: ReadContext) -> list[Item]:
    if not (samples := _indexed(path, context.cache_dir)):
        return []
    spans = [tuple(sample.pop("span")) for sample in samples]
    has_cls = any("cls" in sample for sample in samples)
    known = {"image_column": "path", "label_columns": ["cls"] * has_cls, "allows_blank": True}
    grid = from_records(path, enumerate(samples, 1), spans=spans, **known)
    table = parse(grid, source, lambda _: False, needs_labels=not context.is_unlabelled)
    items, pattern = [], source.label_pattern
    for row, sample in enumerate(samples):
        name, label = sample["path"], table.label(row)
        label = folders.search(pattern, name) if pattern else names.get(label, label)
        # Shards may number their samples alike.
        unique = f"{os.path.basename(path)}/{name}"
        items.append(Item(f"{path}#{row}/{name}", unique, label, None, table, row))
    return items


def _indexed(path: str, cache_dir: str) -> list[Sample]:
    """The samples are kept in the cache, so that a resume reads no shard to its end."""
    stamp = cache.stamp(f"{path}:samples", files_at(path).entry(path))
    target = cache.entry_path(cache_dir, stamp, ".json")
    with contextlib.suppress(OSError, ValueError):
        return list(json.loads(files_at(target).read(target)))
    samples = list(_samples(path))
    with contextlib.suppress(UserError):  # a cache that cannot be written only costs time
        cache.put(target, [json.dumps(samples).encode()])
    return samples


def _samples(path: str) -> Iterator[Sample]:
    """A sample's files are neighbours, whose names agree up to their first dot."""
    for key, members in itertools.groupby(_members(path), lambda member: member[0]):
        sample, images = dict[str, Any](), []
        for _, ending, value in members:
            if isinstance(value, tuple):
                images.append((f"{key}.{ending}", value))
            else:
                sample |= value
        if len(images) > 1:
            raise UserError(
                f"{path}: a sample has two images, {images[0][0]} and {images[1][0]}. Write the "
                "shards with one."
            )
        if images:
            yield sample | {"path": images[0][0], "span": images[0][1]}


def _members(path: str) -> Iterator[tuple[str, str, tuple[int, int] | dict[str, Any]]]:
    """Yields each file's key and ending, and an image's span or a label's fields."""
    with (
        library_errors(path),
        files_at(path).open(path) as file,
        tarfile.open(fileobj=file, mode="r:") as tar,
    ):
        for count, member in enumerate(iter(tar.next, None)):
            cast(Any, tar).members.clear()  # which it would keep for all
            if count > 2 * archives.MAX_FILES or member.size > formats.MAX_FILE_BYTES:
                raise UserError(f"{path}: has over 2,000,000 files, or one of over 512 MiB.")
            folder, name = os.path.split(member.name.removeprefix("./"))
            stem, _, ending = name.partition(".")
            if not (member.isreg() and stem):
                continue
            if formats.is_image_name(name):
                yield os.path.join(folder, stem), ending, (member.offset_data, member.size)
            elif ending in ("cls", "json") and member.size <= _MOST_LABEL_BYTES:
                file.seek(member.offset_data)
                yield os.path.join(folder, stem), ending, _fields(ending, file.read(member.size))
        archives.check_tar_is_whole(tar)


def _fields(ending: str, data: bytes) -> dict[str, Any]:
    if ending == "cls":
        return {"cls": data.decode().strip()}
    whole = json.loads(data)
    fields = whole if isinstance(whole, dict) else {"label": whole}
    return {name: x for name, x in fields.items() if name in _LABEL_FIELDS or np.isscalar(x)}
