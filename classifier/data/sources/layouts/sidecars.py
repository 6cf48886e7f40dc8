"""Files that lie beside each image, under its name: `.cls` files, and those that we don't read."""

import collections
import os
from collections.abc import Collection, Iterable

from classifier.data.sources.layouts.tree import Tree, within
from classifier.data.sources.tables.formats import library_errors
from classifier.data.sources.tables.grid import Cells, Grid
from classifier.runtime.files import files_at

CLASS_FILES = "*.cls"  # what stands for them among a folder's tables
_MOST_CLASS_BYTES = 1000


def class_files(tree: Tree, folder: str) -> Grid | None:
    """Returns a row for each image with a `.cls` file, as an unpacked WebDataset has them."""
    files = {
        path.removesuffix(".cls"): path for path in tree.files(folder) if path.endswith(".cls")
    }
    rows = list[Cells]()
    for image in tree.images(folder) if files else ():
        if path := files.get(os.path.splitext(image)[0]):
            with library_errors(path):
                label = files_at(path).read_range(path, 0, _MOST_CLASS_BYTES).decode("utf-8-sig")
            rows.append((len(rows) + 1, [within(image, folder), label.strip()]))
    if not rows:
        return None
    table = f"{folder}/{CLASS_FILES}"
    return Grid(table, rows, ["path", "label"], image_column="path", labels_whole_images=True)


def of_most(images: Collection[str], files: Iterable[str]) -> dict[str, str]:
    """Returns each image's file, if most images have one of the same kind with their own name."""
    by_ending = collections.defaultdict[str, dict[str, str]](dict)
    for path in files:
        stem, ending = os.path.splitext(os.path.basename(path))
        by_ending[ending.lower()][stem] = path
    stems = set(map(_stem, images)) if by_ending else set()
    for by_stem in by_ending.values():
        if 2 * len(stems & by_stem.keys()) > len(stems):
            return {image: by_stem[_stem(image)] for image in images if _stem(image) in by_stem}
    return {}


def _stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]
