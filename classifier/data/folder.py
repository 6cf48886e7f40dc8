"""A folder of images for each class."""

import logging
import os
import unicodedata
from collections.abc import Iterator

import numpy as np

from classifier.data import probe
from classifier.data.examples import Examples
from classifier.errors import UserError, listing
from classifier.runtime.files import Entry, Files, files_at

log = logging.getLogger(__name__)
_LITTER_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")


def sub_folders(folder: str) -> list[str]:
    files = files_at(folder)
    visible = filter(_is_visible, files.names(folder))
    return [name for name in visible if files.is_folder(f"{folder}/{name}")]


def read(folder: str, known: np.ndarray) -> Examples:
    files, found = files_at(folder), []
    for class_folder in sub_folders(folder):
        found += [
            # macOS spells an accent as two characters, and other systems as one.
            (unicodedata.normalize("NFC", name), f"{folder}/{name}", entry)
            for name, entry in _walk(files, folder, class_folder, {os.path.realpath(folder)})
        ]
    found.sort()
    facts = probe.inspect([(path, entry) for _, path, entry in found], known)
    is_image = facts["channels"] > 0
    names = np.array([name for name, _, _ in found], object)[is_image]
    if not len(names):
        raise UserError(
            f"{folder}: has no images in class folders. Give each class a folder, as in "
            f"{folder}/cat/1.jpg."
        )
    class_names, labels = np.unique([name.partition("/")[0] for name in names], return_inverse=True)
    with_images = set(class_names)
    empty = [n for n in sub_folders(folder) if unicodedata.normalize("NFC", n) not in with_images]
    if empty:
        log.warning(f"{folder}: these folders have no images, and are no classes: {listing(empty)}")
    loose = [
        name for name in files.names(folder) if _is_visible(name) and probe.is_image_name(name)
    ]
    if loose:
        log.warning(f"{folder}: images outside the class folders are not used: {listing(loose, 3)}")
    paths = np.array([os.fsencode(path) for _, path, _ in found], object)[is_image]
    return Examples(
        folder, tuple(class_names.tolist()), labels.astype(np.int32), names, facts[is_image], paths
    )


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _LITTER_FOLDERS


def _walk(files: Files, root: str, inner: str, above: set[str]) -> Iterator[tuple[str, Entry]]:
    folder = f"{root}/{inner}"
    if (real := os.path.realpath(folder)) in above:
        return  # a link back up
    try:
        names = files.names(folder)
    except OSError as error:
        raise UserError(f"{folder}: cannot be read: {error.strerror}.") from None
    for name in filter(_is_visible, names):
        try:
            entry = files.entry(folder, name)
        except OSError:  # a broken link, which is reported if it is named as an image
            entry = Entry(name, False, 0, 0)
        if entry.is_folder:
            yield from _walk(files, root, f"{inner}/{name}", above | {real})
        elif entry.size or probe.is_image_name(name):
            yield f"{inner}/{name}", entry
