"""Named environments of a dataset: sub-folders, a table's column, other sources, or rotations."""

import dataclasses
import functools
import io
import logging
from collections.abc import Iterator

import numpy as np
from PIL import Image

from classifier.config.dataset import Environment, check_environment_name
from classifier.data import cache, folder, samples, table
from classifier.data.decode import decode
from classifier.data.examples import Examples, digest, joined
from classifier.data.locating import Location, locate
from classifier.data.reading import Reading
from classifier.data.roles import role_of
from classifier.errors import UserError, listing
from classifier.runtime.files import files_at

log = logging.getLogger(__name__)
_ROTATED_SIDE = 1024


def read(place: Location, role: str, reading: Reading, is_inherited: bool = False) -> Examples:
    """A split that was found beside the training data inherits its environments, in full."""
    stated = getattr(place.source, "environments", None)
    if not stated:
        return place.read(reading)
    key, whole = f"{role}_dataset.environments", functools.cache(lambda: place.read(reading))
    if stated == "auto":
        stated = dict.fromkeys(_found_names(place, key, reading), Environment())
    parts: dict[str, Examples] = {}
    for name, options in stated.items():
        check_environment_name(name)
        if options.is_elsewhere or (options.split and not is_inherited):
            if is_inherited:
                own = locate(options.replace(split=None), "train")
                own = own.beside(role) or own
            else:
                own = _own_place(place, options, role)
            if is_inherited and role_of(own.split or "") != role:
                continue  # all that it has is trained on
            examples = _named_within(name, own.read(reading))
        elif place.source.environment_column:
            examples = place.read(dataclasses.replace(reading, environment=name))
        elif (options.is_view or options.split) and not _has_folder(place, name):
            if is_inherited and not any(each.rotate for each in stated.values()):
                return whole()  # ranges of the training examples mean nothing here
            examples = whole()
        else:
            examples = _named_within(name, _sub_folder(place, name, key, role).read(reading))
        options = options.replace(examples=None) if is_inherited else options
        parts |= _views(name, examples, options, f"{key}.{name}", reading)
    return joined(parts)


def _root(place: Location) -> str:
    return f"{place.source.folder}/{place.split}" if place.split else place.source.folder


def _has_folder(place: Location, name: str) -> bool:
    return place.source.builder == "folder" and name in folder.sub_folders(_root(place))


def _found_names(place: Location, key: str, reading: Reading) -> list[str]:
    if place.source.environment_column:
        names = table.environments(place.source, place.split, reading.is_unlabelled)
    else:
        names = folder.sub_folders(_root(place)) if place.source.builder == "folder" else []
    if not names:
        raise UserError(f"{key}: auto finds none. It needs sub-folders, or environment_column.")
    return names


def _sub_folder(place: Location, name: str, key: str, role: str) -> Location:
    if not _has_folder(place, name):
        there = folder.sub_folders(_root(place)) if place.source.builder == "folder" else []
        raise UserError(
            f"{key}: {name} is no sub-folder of the data (there is {listing(there) or 'none'}). "
            "Name one, or set environment_column, or give it a data_dir, examples or rotate."
        )
    if role != "unlabelled" and not folder.sub_folders(f"{_root(place)}/{name}"):
        raise UserError(f"{key}: {_root(place)}/{name} should hold a folder for each class.")
    inner = locate(Environment(data_dir=f"{_root(place)}/{name}"), role)
    if role == "train" and len(inner.splits) > 1:
        log.info(
            f"Of {name}, {inner.split} is trained on. To score its other splits, name it under "
            "validation_dataset.environments or test_dataset.environments."
        )
    return inner


def _own_place(place: Location, options: Environment, role: str) -> Location:
    if options.is_elsewhere:
        return locate(options, role)
    return locate(place.source.replace(split=options.split, environments=None), role)


def _named_within(name: str, examples: Examples) -> Examples:
    names = np.array([f"{name}/{each}" for each in examples.names], object)
    return dataclasses.replace(examples, names=names)


def _views(
    name: str, examples: Examples, options: Environment, key: str, reading: Reading
) -> Iterator[tuple[str, Examples]]:
    start, stop = options.examples or (0, len(examples))
    if stop > len(examples) or stop - start < options.parts:
        raise UserError(f"{key}: {examples.origin} has only {len(examples):,} examples. Use fewer.")
    low, high = options.rotate or (0, 0)
    order = np.arange(len(examples))
    if examples.is_encoded and not examples.shards:  # files come sorted by name, and so by class
        order = np.argsort(examples.facts["digest"] % 2**32, kind="stable")
    for index, ids in enumerate(np.array_split(order[start:stop], options.parts)):
        part = examples.subset(np.sort(ids))
        if options.rotate:
            # By each image's content, so that an angle is the same under any seed.
            shares = (index + part.facts["digest"] / 2.0**64) / options.parts
            part = _rotated(part, low + (high - low) * shares, reading.cache_dir)
        yield f"{name}{index + 1}" if options.parts > 1 else name, part


def _rotated(examples: Examples, angles: np.ndarray, cache_dir: str) -> Examples:
    """Anticlockwise, on black. Files are turned once, into the cache."""

    def turned(pixels: np.ndarray, angle: float) -> Image.Image:
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        return image.rotate(angle, Image.Resampling.BILINEAR)

    facts = examples.facts.copy()
    pairs = zip(facts["digest"].tolist(), angles.tolist(), strict=True)
    facts["digest"] = np.array([digest(f"{d} {a:.6f}".encode()) for d, a in pairs], np.uint64)
    facts["stamp"] = facts["shard_length"] = 0  # these facts are not those of any file
    if not examples.is_encoded:
        pixels = np.array([turned(*pair) for pair in zip(examples.images, angles, strict=True)])
        return dataclasses.replace(
            examples, facts=facts, images=pixels.reshape(examples.images.shape)
        )
    paths = [cache.entry_path(cache_dir, each, ".png") for each in facts["digest"].tolist()]
    for index, path in enumerate(paths):
        if not files_at(path).exists(path):
            (data,) = samples.files_of(examples, np.array([index]))
            image = turned(decode(data, [_ROTATED_SIDE // 2] * 2).numpy(), angles[index])
            image.thumbnail((_ROTATED_SIDE, _ROTATED_SIDE))
            image.save(png := io.BytesIO(), "PNG", compress_level=1)
            cache.put(path, [png.getvalue()])
    images = np.array([path.encode(errors="surrogateescape") for path in paths], object)
    return dataclasses.replace(examples, facts=facts, images=images, shards=None)
