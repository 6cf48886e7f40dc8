"""Reads TFRecords, in the ImageNet layout or with other feature keys."""

import dataclasses
import fnmatch
import logging
import os
import re
from collections.abc import Sequence

import numpy as np

from classifier.config.dataset import Source
from classifier.data import split_names
from classifier.data.examples import MAX_CLASSES, Examples
from classifier.data.sources import shards
from classifier.data.sources.context import ReadContext
from classifier.data.sources.labels import READERS
from classifier.data.sources.labels.classes import with_labels
from classifier.data.sources.layouts.tree import is_visible
from classifier.errors import UserError, listing
from classifier.runtime.files import absolute, files_at, is_remote

log = logging.getLogger(__name__)
_SHARD = re.compile(
    r".*(-\d+-of-\d+|\.tfrec(ords?)?)(\.(tfrec(ords?)?|gz|gzip|z|zlib))*", re.IGNORECASE
)
_NAME_KEYS = ("image/class/text", "image/class/synset")


def shard_names(folder: str) -> list[str]:
    return [
        name
        for name in files_at(folder).names(folder)
        if is_visible(name) and _SHARD.fullmatch(name)
    ]


def splits(source: Source, context: ReadContext) -> list[str]:
    names = [] if source.filenames else shard_names(source.folder)
    found = [standard for standard in split_names.SPLIT_NAMES if standard in map(split_of, names)]
    if found and (unused := [name for name in names if not split_of(name)]):
        log.warning(
            f"{source.folder}: these shards are of no split, and are not used: "
            f"{listing(unused, 3)}."
        )
    return found


def read(source: Source, split: str | None, context: ReadContext) -> Examples:
    paths = _shard_paths(source, split)
    if context.rules.new_names:
        # The stored labels number the classes as they were before any was renamed or ignored.
        train = context.train.replace(num_classes=None)
        context = dataclasses.replace(context, class_names=context.rules.names_before, train=train)
    keys = (source.image_key or "image/encoded", source.label_key or "image/class/label")
    origin = paths[0] if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1:,} more"
    slices = [(path, slice(None)) for path in paths]
    if context.labels != "classes":
        first = context.first_label if source.first_label is None else source.first_label
        context = dataclasses.replace(context, first_label=first)
        return with_lists(origin, slices, keys[0], [keys[1]], source.class_names, context)
    examples = from_shards(origin, slices, keys, context)
    stored_labels = examples.facts["label"]
    if stored_labels.min() < 0 or stored_labels.max() >= MAX_CLASSES:
        raise UserError(
            f"{origin}: labels should be from 0 to {MAX_CLASSES - 1:,}. Check label_key."
        )
    stored_names = {} if source.class_names else _stored_class_names(examples)
    is_every_class = context.class_names or context.train.num_classes in (None, len(stored_names))
    if (
        stored_names
        and is_every_class
        and set(stored_names.values()) <= set(context.class_names or stored_names.values())
    ):
        labels = np.searchsorted(list(stored_names), stored_labels).astype(np.int32)
        return dataclasses.replace(
            examples, class_names=tuple(stored_names.values()), labels=labels
        )
    given_names = source.class_names or context.class_names
    first = _first_label(source, examples, context, given_names)
    count = (
        len(given_names)
        if given_names
        else context.train.num_classes or int(stored_labels.max()) + 1 - first
    )
    if stored_labels.min() < first or stored_labels.max() >= first + count:
        raise UserError(
            f"{origin}: its labels run from {stored_labels.min()} to {stored_labels.max()}, but "
            f"{count} classes from {first} are expected. Check first_label and the classes."
        )
    # If the classes are named by numbers, a label is the class of that name. Otherwise it is an
    # index into the classes.
    numbers = tuple(map(str, range(count)))
    names = (
        numbers
        if not source.class_names and set(given_names or numbers) == set(numbers)
        else given_names
    )
    labels = (stored_labels - first).astype(np.int32)
    return dataclasses.replace(
        examples, class_names=tuple(names or ()), labels=labels, first_label=first
    )


def with_lists(
    origin: str,
    slices: list[tuple[str, slice]],
    image_key: str,
    label_keys: Sequence[str],
    names: Sequence[str] | None,
    context: ReadContext,
) -> Examples:
    """Reads records whose labels are all the values of `label_keys`, as tags or numbers."""
    examples = from_shards(origin, slices, (image_key, None), context)
    assert examples.shards
    paths = zip((path for path, _ in slices), examples.shards.paths, strict=True)
    values = [shards.values_of(*pair, label_keys, context.cache_dir) for pair in paths]
    rows = [values[shard][number] for shard, number, *_ in examples.images.tolist()]
    return with_labels(examples, READERS[context.labels].of_rows(origin, rows, names, context))


def from_shards(
    origin: str, slices: list[tuple[str, slice]], keys: tuple[str, str | None], context: ReadContext
) -> Examples:
    """Reads a slice of each shard, with the labels as stored and no class names yet.

    `keys` are the image's and the label's feature keys.
    """
    reader, facts, problems = shards.index([path for path, _ in slices], *keys, context)
    context.report(problems)
    places = []
    chosen = []
    for shard, ((_, taken), rows) in enumerate(zip(slices, facts, strict=True)):
        numbers = np.arange(len(rows))[taken]
        numbers = numbers[rows["channels"][numbers] > 0]
        chosen.append(rows[numbers])
        edges = np.append(rows["offset"], shards.size_of(reader.paths[shard]))
        shard_ids = np.full_like(numbers, shard)
        places.append(np.stack([shard_ids, numbers, edges[numbers], edges[numbers + 1]], 1))
    rows = np.concatenate(chosen)
    if not len(rows):
        raise UserError(f"{origin}: holds no images. Write the shards again.")
    names = np.array([str(index) for index in range(len(rows))], object)
    return Examples(
        origin, (), rows["label"].astype(np.int32), names, rows, np.concatenate(places), reader
    )


def split_of(name: str) -> str | None:
    """Returns the standard split that a word in a shard's name stands for, if there is one."""
    return next(
        filter(None, map(split_names.standard_split, re.split(r"[-_.]|\d{2,}", name))), None
    )


def split_in_path(name: str) -> str | None:
    """Returns a shard's split, by its own name or else by that of a folder in its relative path."""
    return next(filter(None, map(split_of, reversed(name.split("/")))), None)


def _shard_paths(source: Source, split: str | None) -> list[str]:
    if source.filenames:
        paths = [
            path
            for pattern in source.filenames
            for path in _matching_paths(pattern, source.data_dir)
        ]
    elif not files_at(source.folder).is_folder(source.folder):
        paths = [source.folder]
    else:
        names = [n for n in shard_names(source.folder) if not split or split_of(n) == split]
        paths = [f"{source.folder}/{name}" for name in names]
        check_series(source.folder, names)
    if not paths:
        raise UserError(
            f"{source.folder}: has no shards named like train-00000-of-00008 or x.tfrecord. List "
            "them in `filenames`."
        )
    return list(dict.fromkeys(paths))


def _matching_paths(pattern: str, folder: str | None) -> list[str]:
    whole = absolute(pattern if is_remote(pattern) else os.path.join(folder or "", pattern))
    parent, name = os.path.split(whole)
    names = files_at(whole).names(parent)
    found = [n for n in names if is_visible(n) and (n == name or fnmatch.fnmatchcase(n, name))]
    if not found:
        raise UserError(
            f"filenames: {whole} matches nothing. There is {listing(names, 4) or 'nothing'}."
        )
    return [f"{parent}/{n}" for n in found]


def check_series(folder: str, names: list[str]) -> None:
    """Raises an error if a series such as train-00000-of-00008 lacks some of its shards."""
    series: dict[tuple[str, int], int] = {}
    for name in names:
        if match := re.fullmatch(r"(.*)-\d+-of-(\d+).*", name):
            series[match[1], int(match[2])] = series.get((match[1], int(match[2])), 0) + 1
    for (prefix, total), count in series.items():
        if count < total:
            raise UserError(
                f"{folder}: has {count} of the {total} shards of {prefix}. Copy the rest, or list "
                "the ones to use in `filenames`."
            )


def _stored_class_names(examples: Examples) -> dict[int, str]:
    """Maps each stored label to its class name, if the records hold a distinct name for each."""
    assert examples.shards
    labels, first_indices = np.unique(examples.facts["label"], return_index=True)
    names_by_key: dict[str, list[str]] = {key: [] for key in _NAME_KEYS}
    for shard, _, offset, _ in examples.images[first_indices]:
        features = shards.features_at(examples.shards.paths[shard], int(offset))
        if not set(features) & set(names_by_key):
            return {}
        for key in set(features) & set(names_by_key):
            names_by_key[key] += [
                text.decode(errors="replace") for text in features[key].bytes_list.value[:1]
            ]
    names = next(
        (texts for texts in names_by_key.values() if len(set(texts) - {""}) == len(labels)), None
    )
    return dict(zip(labels.tolist(), names, strict=True)) if names else {}


def _first_label(
    source: Source, examples: Examples, context: ReadContext, names: Sequence[str] | None
) -> int:
    """Returns the stored label of the first class, 0 or 1: as stated, or else inferred."""
    stated = context.first_label if source.first_label is None else source.first_label
    if stated is not None:
        return stated
    stored = np.unique(examples.facts["label"])
    count = len(names) if names else context.train.num_classes or int(stored[-1])
    if stored[0] == 0:
        return 0
    if stored[-1] == count and (names or context.train.num_classes or len(stored) == count):
        log.warning(
            f"{examples.origin}: labels run up to {count}, so 1 is taken for the first class."
        )
        return 1
    raise UserError(
        f"{examples.origin}: its labels run from {stored[0]} to {stored[-1]}, so the first class "
        "may be 0 or 1. Set train_dataset.first_label."
    )
