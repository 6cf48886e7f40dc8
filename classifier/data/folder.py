"""A folder of images for each class."""

import dataclasses
import logging
import os
import unicodedata
from collections.abc import Iterator

import numpy as np

from classifier.config.dataset import Source
from classifier.data import probe, roles
from classifier.data.examples import Examples
from classifier.data.formats import is_image_name
from classifier.data.reading import Reading
from classifier.errors import UserError, listing
from classifier.runtime.files import Entry, Files, files_at

log = logging.getLogger(__name__)
_LITTER_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN")


def splits(source: Source) -> list[str]:
    """None if the folder holds classes. A `train` of images alone is one, beside `bus` and `car`.

    Competitions ship a `test` folder without classes, which there is no scoring.
    """
    names = sub_folders(source.folder)
    usual = [name for name in names if roles.role_of(name)]
    if usual != names and not any(len(sub_folders(f"{source.folder}/{n}")) > 1 for n in usual):
        return names if source.split else []
    return [name for name in names if sub_folders(f"{source.folder}/{name}")]


def read(source: Source, split: str | None, reading: Reading) -> Examples:
    folder = f"{source.folder}/{split}" if split else source.folder
    files, class_folders = files_at(folder), sub_folders(folder)
    names, classes, stamps, hidden = [], [], [], 0
    for class_name in [""] if reading.is_unlabelled else class_folders:
        above = {os.path.realpath(folder)} if class_name else set()
        for name, entry in _walk(files, folder, class_name, above):
            if entry is None:
                hidden += 1
                continue
            names.append(name)
            classes.append(class_name)
            stamps.append(probe.stamp(f"{folder}/{name}", entry))
    examples = probe.read_files(
        folder, folder, names, classes, np.array(stamps, np.uint64), reading, allows_litter=True
    )
    if reading.is_unlabelled:
        if not len(examples):
            raise UserError(f"{folder}: has no images. Name the folder that holds them.")
        return examples
    if not len(examples):
        raise UserError(
            f"{folder}: has no images in class folders. Give each class a folder, as in "
            f"{folder}/cat/1.jpg, or name a table of labels."
        )
    found = set(examples.class_names)
    if empty := [n for n in class_folders if unicodedata.normalize("NFC", n) not in found]:
        log.warning(
            f"{folder}: these folders have no images, and are no classes: {listing(empty)}."
        )
    others = sorted(set(files.names(folder)) - set(class_folders))
    if loose := [name for name in others if is_visible(name) and is_image_name(name)]:
        log.warning(
            f"{folder}: images outside the class folders are not used: {listing(loose, 3)}."
        )
    return dataclasses.replace(examples, ignored=examples.ignored + hidden + len(others))


def files_under(folder: str) -> Iterator[str]:
    """The paths within it of all visible files."""
    found = _walk(files_at(folder), folder.rstrip("/"), "", set())
    return (name for name, entry in found if entry)


def sub_folders(folder: str) -> list[str]:
    files = files_at(folder)
    return [n for n in filter(is_visible, files.names(folder)) if files.is_folder(f"{folder}/{n}")]


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _LITTER_FOLDERS


def _walk(
    files: Files, root: str, inner: str, above: set[str]
) -> Iterator[tuple[str, Entry | None]]:
    """Each file's path within the root, with no entry if it is hidden."""
    folder = os.path.join(root, inner).rstrip("/") or "/"
    if (real := os.path.realpath(folder)) in above:
        return  # a link back up
    try:
        names = files.names(folder)
    except OSError as error:
        raise UserError(f"{folder}: cannot be read: {error.strerror}.") from None
    for name in names:
        try:
            entry = files.entry(folder, name) if is_visible(name) else None
        except OSError:  # a broken link, which is reported if it is named as an image
            entry = Entry(name, False, 0, 0)
        if entry and entry.is_folder:
            yield from _walk(files, root, os.path.join(inner, name), above | {real})
        else:
            yield os.path.join(inner, name), entry
