"""Reads one `.npz` file of images and labels, as MedMNIST and Keras write them."""

import re
import zipfile

import numpy as np

from classifier.config.dataset import Source
from classifier.data.examples import Examples
from classifier.data.sources import arrays
from classifier.data.sources.context import ReadContext
from classifier.data.sources.layouts.tree import Tree
from classifier.data.sources.tables.formats import library_errors
from classifier.data.split_names import split_in_words
from classifier.errors import UserError, listing
from classifier.runtime.files import files_at

MAX_BYTES = 8 * 2**30
# This limits unpacked bytes per packed byte. Only constant data compresses that well.
_MAX_RATIO = 1000
_WORDS = {
    "images": {"images", "image", "imgs", "x", "data"},
    "labels": {"labels", "label", "y", "targets"},
}


def files_in(tree: Tree, path: str) -> list[str]:
    """Returns the `.npz` file at `path`, or the `.npz` files of a folder that has no images."""
    if not files_at(path).is_folder(path):
        return [path] if path.lower().endswith(".npz") else []
    found = [
        f"{path}/{name}" for name in tree.contents(path).files if name.lower().endswith(".npz")
    ]
    return [] if found and tree.has_many_image_files(path) else found


def splits(source: Source, context: ReadContext) -> list[str]:
    return [split for split in _array_names(_only_file(source, context)) if split]


def read(source: Source, split: str | None, context: ReadContext) -> Examples:
    path = _only_file(source, context)
    keys = _array_names(path)[split]
    with library_errors(path), files_at(path).open(path) as file, np.load(file) as stored:
        images = stored[keys["images"]]
        labels = stored[keys["labels"]] if "labels" in keys else None
    return arrays.of_file(f"{path}[{keys['images']}]", images, labels, context)


def _only_file(source: Source, context: ReadContext) -> str:
    paths = files_in(context.tree, source.folder)
    if len(paths) != 1:
        raise UserError(
            f"{source.folder}: has {listing(paths, 3) or 'no .npz file'}. Name one .npz file in "
            "data_dir."
        )
    return paths[0]


def _array_names(path: str) -> dict[str | None, dict[str, str]]:
    """Returns, for each split, the names of its arrays of `images` and `labels`."""
    with library_errors(path), files_at(path).open(path) as file:
        members = zipfile.ZipFile(file).infolist()
    size = sum(member.file_size for member in members)
    if size > min(MAX_BYTES, 2**28 + _MAX_RATIO * sum(member.compress_size for member in members)):
        raise UserError(f"{path}: unpacks to over the limit of 8 GiB. Save its images as files.")
    names = [member.filename.removesuffix(".npy") for member in members]
    found = dict[str | None, dict[str, str]]()
    for name in names:
        parts = set(re.split(r"[\W_]+", name.lower()))
        kind = next((kind for kind in ("labels", "images") if parts & _WORDS[kind]), None)
        if not kind:
            continue
        first = found.setdefault(split_in_words(name), {}).setdefault(kind, name)
        if first != name:
            raise UserError(
                f"{path}: both {first} and {name} may be the {kind}. Save it with only one of them."
            )
    found = {split: keys for split, keys in found.items() if "images" in keys}
    if not found or (None in found and len(found) > 1):
        raise UserError(
            f"{path}: has the arrays {listing(names) or 'none'}. Call them train_images, "
            "train_labels, val_images and so on; or else images and labels."
        )
    return found
