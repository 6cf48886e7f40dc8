"""Reads a dataset's named environments: sub-folders, a column, other sources or rotations."""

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
_MAX_ROTATED_SIDE = 1024


def read(
    location: Location, split: str, context: ReadContext, is_inherited: bool = False
) -> Examples:
    """Reads a split, divided into the environments that its source states, if there are any.

    `is_inherited` marks a split that was found beside the training data. Such a split takes the
    training data's environments, but ignores their `examples` ranges.
    """
    stated = getattr(location.source, "environments", None)
    if not stated:
        return location.read(context)
    key = f"{split}_dataset.environments"
    read_whole = functools.cache(lambda: location.read(context))
    if stated == "auto":
        stated = dict.fromkeys(found_names(location, key, context), Environment())
    environments: dict[str, Examples] = {}
    for name, options in stated.items():
        check_environment_name(name)
        if options.has_own_source or (options.split and not is_inherited):
            if is_inherited:
                own_location = locate(options.replace(split=None), "train", context)
                own_location = own_location.beside(split) or own_location
            else:
                own_location = _own_location(location, options, split, context)
            if is_inherited and standard_split(own_location.split or "") != split:
                continue  # All of this environment's data is trained on.
            examples = _with_name_prefix(name, own_location.read(context))
        elif location.source.environment_column:
            examples = location.read(dataclasses.replace(context, environment=name))
        elif (options.is_view or options.split) and name not in _folders(location, context):
            if is_inherited and not any(other.rotate for other in stated.values()):
                return read_whole()  # Ranges of training examples don't apply to this split.
            examples = read_whole()
        else:
            examples = _with_name_prefix(
                name, _locate_sub_folder(location, name, key, split, context).read(context)
            )
        options = options.replace(examples=None) if is_inherited else options
        environments |= _views(name, examples, options, f"{key}.{name}", context)
    return joined(environments)


def _root(location: Location, context: ReadContext) -> str:
    folder = archives.unpacked(location.source.folder, context.cache_dir, location.source.encoding)
    return f"{folder}/{location.split}" if location.split else folder


def _folders(location: Location, context: ReadContext) -> list[str]:
    return sub_folders(_root(location, context)) if location.source.builder == "folder" else []


def found_names(location: Location, key: str, context: ReadContext) -> list[str]:
    """Returns the names that `environments: auto` finds: a column's values, or sub-folders."""
    if location.source.environment_column and location.layout:
        names = items.environments(location.layout, location.split, context.is_unlabelled)
    else:
        names = _folders(location, context)
    if not names:
        raise UserError(
            f"{key}: auto finds none. Give each environment a sub-folder, or set "
            "environment_column."
        )
    return names


def _locate_sub_folder(
    location: Location, name: str, key: str, split: str, context: ReadContext
) -> Location:
    folders = _folders(location, context)
    if name not in folders:
        raise UserError(
            f"{key}: {name} is no sub-folder of the data (there is {listing(folders) or 'none'}). "
            "Name a sub-folder, set environment_column, or give the environment a data_dir, "
            "examples or rotate."
        )
    folder = f"{_root(location, context)}/{name}"
    if split != "unlabelled" and not sub_folders(folder):
        raise UserError(f"{key}: {folder} should hold a folder for each class.")
    patterns = {key: getattr(location.source, key) for key in ("label_pattern", "group_pattern")}
    inner = locate(Environment(data_dir=folder, **patterns), split, context)
    if split == "train" and len(inner.splits) > 1:
        log.info(
            f"Of {name}, {inner.split} is trained on. To score its other splits, name the "
            "environment under validation_dataset.environments or test_dataset.environments."
        )
    return inner


def _own_location(
    location: Location, options: Environment, split: str, context: ReadContext
) -> Location:
    """Locates an environment that states its own source or its own split."""
    if options.has_own_source:
        return locate(options, split, context)
    return locate(location.source.replace(split=options.split, environments=None), split, context)


def _with_name_prefix(name: str, examples: Examples) -> Examples:
    names = np.array([f"{name}/{image_name}" for image_name in examples.names], object)
    return dataclasses.replace(examples, names=names)


def _views(
    name: str, examples: Examples, options: Environment, key: str, context: ReadContext
) -> Iterator[tuple[str, Examples]]:
    """Yields the name and examples of each part, after applying `examples` and `rotate`."""
    start, stop = options.examples or (0, len(examples))
    if stop > len(examples) or stop - start < options.parts:
        raise UserError(f"{key}: {examples.origin} has only {len(examples):,} examples. Use fewer.")
    low, high = options.rotate or (0, 0)
    order = np.arange(len(examples))
    # Files are sorted by name, and so by class. Sorting by digest mixes the classes.
    if examples.is_encoded and not examples.shards:
        order = np.argsort(examples.facts["digest"] % 2**32, kind="stable")
    for index, ids in enumerate(np.array_split(order[start:stop], options.parts)):
        view = examples.subset(np.sort(ids))
        if options.rotate:
            # An image's content decides its angle, so that the angle is the same under any seed.
            fractions = (index + view.facts["digest"] / 2.0**64) / options.parts
            view = _rotated(view, low + (high - low) * fractions, context)
        yield f"{name}{index + 1}" if options.parts > 1 else name, view


def _rotated(examples: Examples, angles: np.ndarray, context: ReadContext) -> Examples:
    """Rotates each image anticlockwise on black. Files are rotated once, into the cache."""

    def rotate(pixels: np.ndarray, angle: float) -> Image.Image:
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        return image.rotate(angle, Image.Resampling.BILINEAR)

    facts = examples.facts.copy()
    bit_depth = context.train.bit_depth
    pairs = zip(facts["digest"].tolist(), angles.tolist(), strict=True)
    facts["digest"] = np.array(
        [digest(f"{content} {angle:.6f}".encode()) for content, angle in pairs], np.uint64
    )
    # A rotated image is no longer the file that these facts describe.
    facts["stamp"] = facts["shard_length"] = facts["checksum"] = 0
    if not examples.is_encoded:
        pixels = np.array([rotate(*pair) for pair in zip(examples.images, angles, strict=True)])
        return dataclasses.replace(
            examples, facts=facts, images=pixels.reshape(examples.images.shape)
        )
    ending = f"{context.pixels.cache_key}.png"
    paths = [cache.entry_path(context.cache_dir, key, ending) for key in facts["digest"].tolist()]
    for index, path in enumerate(paths):
        if not files_at(path).exists(path):
            (data,) = samples.files_of(examples, np.array([index]))
            image = rotate(resizer.decode(data, _MAX_ROTATED_SIDE // 2, bit_depth), angles[index])
            image.thumbnail((_MAX_ROTATED_SIDE, _MAX_ROTATED_SIDE))
            png = io.BytesIO()
            image.save(png, "PNG", compress_level=1)
            cache.put(path, [png.getvalue()])
    images = np.array([path.encode(errors="surrogateescape") for path in paths], object)
    return dataclasses.replace(examples, facts=facts, images=images, shards=None)
