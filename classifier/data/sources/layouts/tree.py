"""Lists the folders and image files under a path, by their names, and caches the listings."""

import contextlib
import heapq
import os
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from classifier.data.images.formats import is_image_name
from classifier.errors import UserError
from classifier.runtime.files import files_at

_MAX_NEIGHBOURS = 50
_MAX_ILLUSTRATIONS = 3
_SYSTEM_NAMES = (
    "__MACOSX",
    "__pycache__",
    "@eaDir",
    "$RECYCLE.BIN",
    "lost+found",
    "System Volume Information",
    "folder.ico",
    "favicon.ico",
)
# Matches a name without an extension, or with only numbers after its dots, as DICOM files have.
_WITHOUT_EXTENSION = re.compile(
    r"(?!readme|licen[cs]e|makefile|icon\r)[^.]+(\.\d+)*", re.IGNORECASE
)


class FolderContents(NamedTuple):
    """Holds the sorted names in one folder."""

    folders: list[str]
    files: list[str]
    hidden: list[str]  # dot files, and what operating systems leave behind


class Tree:
    """Caches folder listings, so that each folder is listed once. All paths are absolute."""

    def __init__(self, ignored: str | None = None) -> None:
        """`ignored` is the path of a file that no listing should show."""
        self._ignored = os.path.split(ignored or "")
        self._contents: dict[str, FolderContents] = {}
        self._images: dict[str, list[str]] = {}
        # Masks, thumbnails and excluded images. A table's row leads to one of these files only if
        # it matches no other file.
        self.aside = set[str]()

    def set_aside(self, paths: Collection[str]) -> None:
        """Hides the files from later calls of `files` and `images`."""
        if not self.aside.issuperset(paths):
            self.aside.update(paths)
            self._images.clear()

    def contents(self, folder: str) -> FolderContents:
        """Returns the names in a folder, or raises `UserError` if it cannot be listed."""
        if folder not in self._contents:
            storage = files_at(folder)
            try:
                names = storage.names(folder)
                folder_names = set(storage.folders(folder))
            except OSError as error:
                raise UserError(f"{error.filename}: cannot be read: {error.strerror}.") from None
            if folder == self._ignored[0]:
                names = [name for name in names if name != self._ignored[1]]
            contents = FolderContents([], [], [])
            for name in names:
                if not is_visible(name):
                    contents.hidden.append(name)
                elif name in folder_names:
                    contents.folders.append(name)
                else:
                    contents.files.append(name)
            self._contents[folder] = contents
        return self._contents[folder]

    def walk(
        self, folder: str, ancestors: Collection[str] = ()
    ) -> Iterator[tuple[str, FolderContents]]:
        """Yields the folder and every folder below it, each with its contents.

        Symbolic links are followed, unless they lead back to one of the real paths in `ancestors`.
        """
        real_path = os.path.realpath(folder)
        if real_path in ancestors:
            return
        contents = self.contents(folder)
        yield folder, contents
        for name in contents.folders:
            yield from self.walk(os.path.join(folder, name), {*ancestors, real_path})

    def files(self, folder: str) -> list[str]:
        """Returns the visible files at any depth under a folder, except the files set aside."""
        walked = ((inner.rstrip("/"), contents.files) for inner, contents in self.walk(folder))
        paths = [f"{inner}/{name}" for inner, names in walked for name in names]
        return [path for path in paths if path not in self.aside] if self.aside else paths

    def readable_folders(self, folder: str) -> Iterator[str]:
        """Yields the paths of the first 50 sub-folders, skipping any that cannot be listed."""
        with contextlib.suppress(UserError):
            for name in self.contents(folder).folders[:_MAX_NEIGHBOURS]:
                path = os.path.join(folder, name)
                with contextlib.suppress(UserError):
                    self.contents(path)
                    yield path

    def has_many_image_files(self, folder: str) -> bool:
        """Tells whether a folder has more image files than the few that illustrate a README."""
        return sum(map(is_image_name, self.images(folder))) > _MAX_ILLUSTRATIONS

    def images(self, folder: str) -> list[str]:
        """Returns the files at any depth under a folder that have an image's extension.

        If there are none, the files without any extension are returned, since they may be images.
        """
        if folder not in self._images:
            files = self.files(folder)
            self._images[folder] = list(filter(is_image_name, files)) or [
                path for path in files if _WITHOUT_EXTENSION.fullmatch(path.rpartition("/")[2])
            ]
        return self._images[folder]

    def folders_with_images(self, folder: str) -> list[str]:
        """Returns the names of the direct sub-folders that hold images at any depth."""
        real_path = os.path.realpath(folder)
        paths = {name: os.path.join(folder, name) for name in self.contents(folder).folders}
        return [
            name
            for name, path in paths.items()
            if os.path.realpath(path) != real_path and self._holds_images(path)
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


def files_in_order(folder: str, skipped: Collection[str], marker: str) -> Iterator[str]:
    """Yields the visible files at any depth, sorted by name within each folder.

    Unlike a `Tree`, this keeps no listing of a folder that it has left. It leaves out the real
    paths in `skipped`, and any sub-folder that has a hidden file called `marker`.
    """

    def walk(folder: str, ancestors: Collection[str]) -> Iterator[str]:
        real_path = os.path.realpath(folder)
        if real_path in skipped or real_path in ancestors:
            return
        contents = Tree().contents(folder)
        if ancestors and marker in contents.hidden:
            return
        folders = set(contents.folders)
        for name in heapq.merge(contents.folders, contents.files):
            path = f"{folder.rstrip('/')}/{name}"
            if name in folders:
                yield from walk(path, {*ancestors, real_path})
            elif f"{real_path}/{name}" not in skipped:
                yield path

    return walk(folder, ())


def is_visible(name: str) -> bool:
    """Tells whether a name is neither a dot file nor something that an operating system made."""
    return not name.startswith(".") and name not in _SYSTEM_NAMES


def sub_folders(folder: str) -> list[str]:
    """Returns the names of a folder's visible sub-folders."""
    return list(filter(is_visible, files_at(folder).folders(folder)))


def is_under(path: str, folder: str) -> bool:
    return path.startswith(folder.rstrip("/") + "/")


def within(path: str, folder: str) -> str:
    """Returns the path relative to the folder, or unchanged if it is not under the folder."""
    return path.removeprefix(folder.rstrip("/") + "/")
