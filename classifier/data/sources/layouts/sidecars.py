"""Finds sidecar files, which share an image's name: `.cls` labels, and unsupported formats."""

import collections
import os
from collections.abc import Collection, Iterable

from classifier.data.sources.layouts.tree import Tree, within
from classifier.data.sources.tables.formats import library_errors
from classifier.data.sources.tables.grid import Cells, Grid
from classifier.runtime.files import files_at

CLASS_FILES = "*.cls"  # the name under which all `.cls` files count as one table
_MAX_CLASS_BYTES = 1000


def class_files(tree: Tree, folder: str) -> Grid | None:
    """Returns a table of the images that have a `.cls` file, as an unpacked WebDataset does."""
    by_stem = {
        path.removesuffix(".cls"): path for path in tree.files(folder) if path.endswith(".cls")
    }
    if not by_stem:
        return None
    rows = list[Cells]()
    for image in tree.images(folder):
        if path := by_stem.get(os.path.splitext(image)[0]):
            with library_errors(path):
                label = files_at(path).read_range(path, 0, _MAX_CLASS_BYTES).decode("utf-8-sig")
            rows.append((len(rows) + 1, [within(image, folder), label.strip()]))
    if not rows:
        return None
    table = f"{folder}/{CLASS_FILES}"
    return Grid(table, rows, ["path", "label"], image_column="path", labels_whole_images=True)


def by_image(images: Collection[str], files: Iterable[str]) -> dict[str, str]:
    """Maps each image to its sidecar, if most images have a sidecar with the same extension."""
    by_extension = collections.defaultdict[str, dict[str, str]](dict)
    for path in files:
        stem, extension = os.path.splitext(os.path.basename(path))
        by_extension[extension.lower()][stem] = path
    stems = set(map(_stem, images)) if by_extension else set()
    for by_stem in by_extension.values():
        if 2 * len(stems & by_stem.keys()) > len(stems):
            return {image: by_stem[_stem(image)] for image in images if _stem(image) in by_stem}
    return {}


def _stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]
