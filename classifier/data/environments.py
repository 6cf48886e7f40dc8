"""Named environments of a dataset: sub-folders, a table's column, other sources, or rotations."""

import dataclasses
import functools
import io
import logging
from collections.abc import Iterator

import numpy as np
from PIL import Image

from classifier.config.dataset import Environment, check_environment_name
from classifier.data import cache, samples
from classifier.data.examples import Examples, digest, joined
from classifier.data.images import resizer
from classifier.data.sources import archives, items
from classifier.data.sources.context import ReadContext
from classifier.data.sources.layouts.tree import sub_folders
from classifier.data.sources.locating import Location, locate
from classifier.data.split_names import standard_split
from classifier.errors import UserError, listing
from classifier.runtime.files import files_at

log = logging.getLogger(__name__)
_ROTATED_SIDE = 1024


def read(place: Location, split: str, context: ReadContext, is_inherited: bool = False) -> Examples:
    """A split that was found beside the training data inherits its environments, in full."""
    stated = getattr(place.source, "environments", None)
    if not stated:
        return place.read(context)
    key, whole = f"{split}_dataset.environments", functools.cache(lambda: place.read(context))
    if stated == "auto":
        stated = dict.fromkeys(found_names(place, key, context), Environment())
    found: dict[str, Examples] = {}
    for name, options in stated.items():
        check_environment_name(name)
        if options.is_elsewhere or (options.split and not is_inherited):
            if is_inherited:
                own = locate(options.replace(split=None), "train", context)
                own = own.beside(split) or own
            else:
                own = _own_place(place, options, split, context)
            if is_inherited and standard_split(own.split or "") != split:
                continue  # all that it has is trained on
            examples = _named_within(name, own.read(context))
        elif place.source.environment_column:
            examples = place.read(dataclasses.replace(context, environment=name))
        elif (options.is_view or options.split) and name not in _folders(place, context):
            if is_inherited and not any(each.rotate for each in stated.values()):
                return whole()  # ranges of the training examples mean nothing here
            examples = whole()
        else:
            examples = _named_within(
                name, _sub_folder(place, name, key, split, context).read(context)
            )
        options = options.replace(examples=None) if is_inherited else options
        found |= _views(name, examples, options, f"{key}.{name}", context)
    return joined(found)


def _root(place: Location, context: ReadContext) -> str:
    home = archives.unpacked(place.source.folder, context.cache_dir, place.source.encoding)
    return f"{home}/{place.split}" if place.split else home


def _folders(place: Location, context: ReadContext) -> list[str]:
    return sub_folders(_root(place, context)) if place.source.builder == "folder" else []


def found_names(place: Location, key: str, context: ReadContext) -> list[str]:
    if place.source.environment_column and place.layout:
        names = items.environments(place.layout, place.split, context.is_unlabelled)
    else:
        names = _folders(place, context)
    if not names:
        raise UserError(f"{key}: auto finds none. It needs sub-folders, or environment_column.")
    return names


def _sub_folder(place: Location, name: str, key: str, split: str, context: ReadContext) -> Location:
    if name not in (there := _folders(place, context)):
        raise UserError(
            f"{key}: {name} is no sub-folder of the data (there is {listing(there) or 'none'}). "
            "Name one, or set environment_column, or give it a data_dir, examples or rotate."
        )
    folder = f"{_root(place, context)}/{name}"
    if split != "unlabelled" and not sub_folders(folder):
        raise UserError(f"{key}: {folder} should hold a folder for each class.")
    patterns = {key: getattr(place.source, key) for key in ("label_pattern", "group_pattern")}
    inner = locate(Environment(data_dir=folder, **patterns), split, context)
    if split == "train" and len(inner.splits) > 1:
        log.info(
            f"Of {name}, {inner.split} is trained on. To score its other splits, name it under "
            "validation_dataset.environments or test_dataset.environments."
        )
    return inner


def _own_place(place: Location, options: Environment, split: str, context: ReadContext) -> Location:
    if options.is_elsewhere:
        return locate(options, split, context)
    return locate(place.source.replace(split=options.split, environments=None), split, context)


def _named_within(name: str, examples: Examples) -> Examples:
    names = np.array([f"{name}/{each}" for each in examples.names], object)
    return dataclasses.replace(examples, names=names)


def _views(
    name: str, examples: Examples, options: Environment, key: str, context: ReadContext
) -> Iterator[tuple[str, Examples]]:
    start, stop = options.examples or (0, len(examples))
    if stop > len(examples) or stop - start < options.parts:
        raise UserError(f"{key}: {examples.origin} has only {len(examples):,} examples. Use fewer.")
    low, high = options.rotate or (0, 0)
    order = np.arange(len(examples))
    if examples.is_encoded and not examples.shards:  # files come sorted by name, and so by class
        order = np.argsort(examples.facts["digest"] % 2**32, kind="stable")
    for index, ids in enumerate(np.array_split(order[start:stop], options.parts)):
        view = examples.subset(np.sort(ids))
        if options.rotate:
            # By each image's content, so that an angle is the same under any seed.
            shares = (index + view.facts["digest"] / 2.0**64) / options.parts
            view = _rotated(view, low + (high - low) * shares, context)
        yield f"{name}{index + 1}" if options.parts > 1 else name, view


def _rotated(examples: Examples, angles: np.ndarray, context: ReadContext) -> Examples:
    """Anticlockwise, on black. Files are turned once, into the cache."""

    def turned(pixels: np.ndarray, angle: float) -> Image.Image:
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        return image.rotate(angle, Image.Resampling.BILINEAR)

    facts, depth = examples.facts.copy(), context.train.bit_depth
    pairs = zip(facts["digest"].tolist(), angles.tolist(), strict=True)
    facts["digest"] = np.array([digest(f"{d} {a:.6f}".encode()) for d, a in pairs], np.uint64)
    facts["stamp"] = facts["shard_length"] = facts["checksum"] = (
        0  # these facts are not those of any file
    )
    if not examples.is_encoded:
        pixels = np.array([turned(*pair) for pair in zip(examples.images, angles, strict=True)])
        return dataclasses.replace(
            examples, facts=facts, images=pixels.reshape(examples.images.shape)
        )
    ending = f"{context.pixels.cache_key}.png"
    paths = [cache.entry_path(context.cache_dir, key, ending) for key in facts["digest"].tolist()]
    for index, path in enumerate(paths):
        if not files_at(path).exists(path):
            (data,) = samples.files_of(examples, np.array([index]))
            image = turned(resizer.decode(data, _ROTATED_SIDE // 2, depth), angles[index])
            image.thumbnail((_ROTATED_SIDE, _ROTATED_SIDE))
            image.save(png := io.BytesIO(), "PNG", compress_level=1)
            cache.put(path, [png.getvalue()])
    images = np.array([path.encode(errors="surrogateescape") for path in paths], object)
    return dataclasses.replace(examples, facts=facts, images=images, shards=None)
