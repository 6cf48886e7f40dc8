"""TFRecords, in the ImageNet layout or with other feature keys."""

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
    if found and (odd := [name for name in names if not split_of(name)]):
        log.warning(
            f"{source.folder}: these shards are of no split, and are not used: {listing(odd, 3)}."
        )
    return found


def read(source: Source, split: str | None, context: ReadContext) -> Examples:
    paths = _paths(source, split)
    if context.rules.new_names:  # the stored labels count the classes from before those
        before, train = context.rules.names_before, context.train.replace(num_classes=None)
        context = dataclasses.replace(context, class_names=before, train=train)
    keys = (source.image_key or "image/encoded", source.label_key or "image/class/label")
    origin = paths[0] if len(paths) == 1 else f"{paths[0]} and {len(paths) - 1:,} more"
    slices = [(path, slice(None)) for path in paths]
    if context.labels != "classes":
        first = context.first_label if source.first_label is None else source.first_label
        context = dataclasses.replace(context, first_label=first)
        return with_lists(origin, slices, keys[0], [keys[1]], source.class_names, context)
    examples = from_shards(origin, slices, keys, context)
    stored = examples.facts["label"]
    if stored.min() < 0 or stored.max() >= MAX_CLASSES:
        raise UserError(
            f"{origin}: labels should be from 0 to {MAX_CLASSES - 1:,}. Check label_key."
        )
    texts = {} if source.class_names else _texts(examples)
    is_every_class = context.class_names or context.train.num_classes in (None, len(texts))
    if (
        texts
        and is_every_class
        and set(texts.values()) <= set(context.class_names or texts.values())
    ):
        labels = np.searchsorted(list(texts), stored).astype(np.int32)
        return dataclasses.replace(examples, class_names=tuple(texts.values()), labels=labels)
    given = source.class_names or context.class_names
    first = _first_label(source, examples, context, given)
    count = len(given) if given else context.train.num_classes or int(stored.max()) + 1 - first
    if stored.min() < first or stored.max() >= first + count:
        raise UserError(
            f"{origin}: its labels run from {stored.min()} to {stored.max()}, but {count} classes "
            f"from {first} are expected. Check first_label and the classes."
        )
    # A number is the class of that name if the classes are numbers, or else the one at that place.
    numbers = tuple(map(str, range(count)))
    names = numbers if not source.class_names and set(given or numbers) == set(numbers) else given
    labels = (stored - first).astype(np.int32)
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
    """Those records, labelled by all the values of those features."""
    examples = from_shards(origin, slices, (image_key, None), context)
    assert examples.shards
    paths = zip((path for path, _ in slices), examples.shards.paths, strict=True)
    values = [shards.values_of(*pair, label_keys, context.cache_dir) for pair in paths]
    rows = [values[shard][number] for shard, number, *_ in examples.images.tolist()]
    return with_labels(examples, READERS[context.labels].of_rows(origin, rows, names, context))


def from_shards(
    origin: str, slices: list[tuple[str, slice]], keys: tuple[str, str | None], context: ReadContext
) -> Examples:
    """Those records of each shard, with their labels as stored, and no classes yet."""
    reader, facts, problems = shards.index([path for path, _ in slices], *keys, context)
    context.report(problems)
    places, chosen = [], []
    for shard, ((_, taken), rows) in enumerate(zip(slices, facts, strict=True)):
        numbers = np.arange(len(rows))[taken]
        numbers = numbers[rows["channels"][numbers] > 0]
        chosen.append(rows[numbers])
        edges = np.append(rows["offset"], shards.size_of(reader.paths[shard]))
        places.append(
            np.stack([numbers * 0 + shard, numbers, edges[numbers], edges[numbers + 1]], 1)
        )
    rows = np.concatenate(chosen)
    if not len(rows):
        raise UserError(f"{origin}: holds no images. Write the shards again.")
    names = np.array([str(index) for index in range(len(rows))], object)
    return Examples(
        origin, (), rows["label"].astype(np.int32), names, rows, np.concatenate(places), reader
    )


def split_of(name: str) -> str | None:
    return next(
        filter(None, map(split_names.standard_split, re.split(r"[-_.]|\d{2,}", name))), None
    )


def split_in_path(name: str) -> str | None:
    """Returns a shard's split, by its own name or else by that of a folder in its relative path."""
    return next(filter(None, map(split_of, reversed(name.split("/")))), None)


def _paths(source: Source, split: str | None) -> list[str]:
    if source.filenames:
        paths = [
            path for pattern in source.filenames for path in _matches(pattern, source.data_dir)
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


def _matches(pattern: str, folder: str | None) -> list[str]:
    whole = absolute(pattern if is_remote(pattern) else os.path.join(folder or "", pattern))
    home, name = os.path.split(whole)
    names = files_at(whole).names(home)
    if not (
        found := [n for n in names if is_visible(n) and (n == name or fnmatch.fnmatchcase(n, name))]
    ):
        raise UserError(
            f"filenames: {whole} matches nothing. There is {listing(names, 4) or 'nothing'}."
        )
    return [f"{home}/{n}" for n in found]


def check_series(folder: str, names: list[str]) -> None:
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


def _texts(examples: Examples) -> dict[int, str]:
    """Each stored label's name, if the records hold a different one for each."""
    assert examples.shards
    labels, firsts = np.unique(examples.facts["label"], return_index=True)
    found: dict[str, list[str]] = {key: [] for key in _NAME_KEYS}
    for shard, _, offset, _ in examples.images[firsts]:
        features = shards.features_at(examples.shards.paths[shard], int(offset))
        if not set(features) & set(found):
            return {}
        for key in set(features) & set(found):
            found[key] += [
                text.decode(errors="replace") for text in features[key].bytes_list.value[:1]
            ]
    names = next((texts for texts in found.values() if len(set(texts) - {""}) == len(labels)), None)
    return dict(zip(labels.tolist(), names, strict=True)) if names else {}


def _first_label(
    source: Source, examples: Examples, context: ReadContext, names: Sequence[str] | None
) -> int:
    if (
        stated := context.first_label if source.first_label is None else source.first_label
    ) is not None:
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
