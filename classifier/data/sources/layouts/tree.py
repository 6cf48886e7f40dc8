"""What is in a folder, without reading a file."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from classifier.data.images.formats import is_image_name
from classifier.errors import UserError
from classifier.runtime.files import files_at

_MOST_NEIGHBOURS, _MOST_ILLUSTRATIONS = 50, 3
_LITTER = (
    "__MACOSX",
    "__pycache__",
    "@eaDir",
    "$RECYCLE.BIN",
    "lost+found",
    "System Volume Information",
    "folder.ico",
    "favicon.ico",
)
_WITHOUT_EXTENSION = re.compile(
    r"(?!readme|licen[cs]e|makefile|icon\r)[^.]+(\.\d+)*", re.IGNORECASE
)


class Contents(NamedTuple):
    """Holds the sorted names in one folder."""

    folders: list[str]
    files: list[str]
    hidden: list[str]


class Tree:
    """Lists each folder at most once. Paths are absolute."""

    def __init__(self) -> None:
        self._contents: dict[str, Contents] = {}
        self._images: dict[str, list[str]] = {}
        self.aside = set[str]()  # files that count for nothing, unless a table names just them

    def set_aside(self, paths: Collection[str]) -> None:
        if not self.aside.issuperset(paths):
            self.aside.update(paths)
            self._images.clear()

    def contents(self, folder: str) -> Contents:
        if folder not in self._contents:
            files = files_at(folder)
            try:
                names, folders = files.names(folder), set(files.folders(folder))
            except OSError as error:
                raise UserError(f"{error.filename}: cannot be read: {error.strerror}.") from None
            found = self._contents[folder] = Contents([], [], [])
            for name in names:
                kind = found.folders if name in folders else found.files
                (kind if is_visible(name) else found.hidden).append(name)
        return self._contents[folder]

    def walk(self, folder: str, above: Collection[str] = ()) -> Iterator[tuple[str, Contents]]:
        """Links are followed, unless they lead back up."""
        if (real := os.path.realpath(folder)) not in above:
            yield folder, (contents := self.contents(folder))
            for name in contents.folders:
                yield from self.walk(os.path.join(folder, name), {*above, real})

    def files(self, folder: str) -> list[str]:
        walked = ((inner.rstrip("/"), found.files) for inner, found in self.walk(folder))
        found = [f"{inner}/{name}" for inner, names in walked for name in names]
        return [path for path in found if path not in self.aside] if self.aside else found

    def readable_folders(self, folder: str) -> Iterator[str]:
        """Yields the first sub-folders, but for those that belong to another user."""
        with contextlib.suppress(UserError):
            for name in self.contents(folder).folders[:_MOST_NEIGHBOURS]:
                with contextlib.suppress(UserError):
                    self.contents(inner := os.path.join(folder, name))
                    yield inner

    def has_data_in_images(self, folder: str) -> bool:
        """Returns whether it has more image files than a README's illustrations would be."""
        return sum(map(is_image_name, self.images(folder))) > _MOST_ILLUSTRATIONS

    def images(self, folder: str) -> list[str]:
        """By their names: those with an image's extension, or if there are none, with none."""
        if folder not in self._images:
            files = self.files(folder)
            self._images[folder] = list(filter(is_image_name, files)) or [
                path for path in files if _WITHOUT_EXTENSION.fullmatch(path.rpartition("/")[2])
            ]
        return self._images[folder]

    def with_images(self, folder: str) -> list[str]:
        """The names of the sub-folders that hold any."""
        here = os.path.realpath(folder)
        paths = {name: os.path.join(folder, name) for name in self.contents(folder).folders}
        return [
            name
            for name, path in paths.items()
            if os.path.realpath(path) != here and self._holds_images(path)
        ]

    def _holds_images(self, folder: str) -> bool:
        """Tells whether a folder has images. Files without an extension may be annotations."""
        images = self.images(folder)
        if not images or is_image_name(images[0]):
            return bool(images)
        return not (_is_markup(images[0]) and _is_markup(images[-1]))


def _is_markup(path: str) -> bool:
    """Tells whether a file starts as XML or JSON does."""
    try:
        start = files_at(path).read_range(path, 0, 200)
    except OSError:
        return False
    return start.lstrip().startswith((b"<", b"{")) and b"\0" not in start


def is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in _LITTER


def sub_folders(folder: str) -> list[str]:
    return list(filter(is_visible, files_at(folder).folders(folder)))


def is_under(path: str, folder: str) -> bool:
    return path.startswith(folder.rstrip("/") + "/")


def within(path: str, folder: str) -> str:
    return path.removeprefix(folder.rstrip("/") + "/")
