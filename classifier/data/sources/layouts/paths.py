"""Finds the image files that the cells of a table name."""

import os
import re
import unicodedata
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from classifier.data.images.formats import is_image_name
from classifier.data.sources.layouts.tree import Tree, is_under, within
from classifier.data.split_names import split_in_words
from classifier.errors import UserError, listing

_SAMPLED_CELLS = 50


class FoundFile(NamedTuple):
    """Holds the file that one cell names."""

    path: str
    name: str  # the end of the path, with as many components as the cell matched


class EndingMatch(NamedTuple):
    """Holds the images whose paths end as a cell does."""

    paths: list[str]
    length: int  # the number of path components that match


class AmbiguousImageFolder(UserError):
    """Reports that the names in a table fit the images of several folders."""

    def __init__(self, table: str, folders: Sequence[str]) -> None:
        super().__init__(
            f"{table}: its images may be in any of {listing(folders)}. Set image_dir to one of "
            "these folders."
        )
        self.folders = folders

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return UserError, (str(self),)


def composed(name: str) -> str:
    """Returns the name in Unicode's NFC, since macOS stores an accent as a separate character."""
    return unicodedata.normalize("NFC", name)


def comparable(name: str) -> str:
    """Returns a form of the name for comparisons that ignore case and Unicode normalization."""
    return composed(name).casefold()


def path_components(cell: str) -> list[str]:
    """Splits a path into its components, at slashes and backslashes."""
    return [step for step in cell.replace("\\", "/").split("/") if step not in ("", ".")]


class Endings:
    """Finds the images under a folder by how their paths end.

    This resolves cells that lead nowhere as they are: bare ids, URLs and another machine's paths.
    """

    def __init__(self, tree: Tree, folder: str) -> None:
        self.tree = tree
        self.folder = folder
        self._indexes: dict[tuple[str, ...], dict[str, list[str]]] = {}
        self._folder_names = set[str]()

    def matches(self, cell: str) -> EndingMatch:
        """Returns the images whose paths share the longest ending with the cell.

        Images that match in letter case too, and images that are not set aside, are preferred.
        """
        for steps in map(path_components, _spellings(cell)):
            paths, length = self._longest_match(steps)
            if paths:
                exact = [path for path in paths if path.split("/")[-length:] == steps[-length:]]
                visible = [path for path in exact or paths if path not in self.tree.aside]
                return EndingMatch(visible or exact or paths, length)
        return EndingMatch([], 0)

    def split_of(self, path: str) -> str | None:
        """Returns the split that the folders of an image's path name, if any."""
        return split_of(within(path, self.folder))

    def _longest_match(self, steps: list[str]) -> EndingMatch:
        ending: tuple[str, ...] = ()
        paths: list[str] = []
        for step in map(comparable, reversed(steps)):
            if len(paths) == 1:  # A single candidate needs no index.
                previous = paths[0].split("/")[-len(ending) - 1 : -len(ending)]
                narrowed = paths if list(map(comparable, previous)) == [step] else []
            else:
                narrowed = self._by_previous_step(ending, paths).get(step, [])
            if not narrowed:
                # The cell names a folder that exists here, and the image is not in it. An image
                # of the same name in another folder is a different image.
                if step in self._folder_names and self._only_name_matches(paths, ending):
                    paths = []
                break
            ending = (step, *ending)
            paths = narrowed
        return EndingMatch(paths, len(ending))

    def _only_name_matches(self, paths: list[str], ending: tuple[str, ...]) -> bool:
        """Tells whether only the file name matches, though the images all lie in sub-folders."""
        return len(ending) == 1 and all("/" in within(path, self.folder) for path in paths)

    def _by_previous_step(self, ending: tuple[str, ...], paths: list[str]) -> dict[str, list[str]]:
        """Groups the paths that have this ending by the component before it, and caches that.

        The empty ending groups all images by file name, with and without the extension.
        """
        if ending in self._indexes:
            return self._indexes[ending]
        if not ending:
            aside = [path for path in sorted(self.tree.aside) if is_under(path, self.folder)]
            paths = [*self.tree.images(self.folder), *aside]
            walked = (contents.folders for _, contents in self.tree.walk(self.folder))
            self._folder_names = {comparable(name) for names in walked for name in names}
        index = self._indexes[ending] = {}
        for path in paths:
            step = path.split("/")[-len(ending) - 1 :][0]
            for spelling in [step] if ending else _with_stem(step):
                index.setdefault(comparable(spelling), []).append(path)
        return index


class FileFinder:
    """Finds one table's files: by following its paths from a root folder, or by their endings.

    `roots` are the folders that the paths may start from, the likeliest first.
    """

    def __init__(
        self, tree: Tree, table: str, roots: Sequence[str], endings: Endings | None
    ) -> None:
        self.tree = tree
        self.table = table
        self.roots = roots
        self.endings = endings
        self._listings: dict[tuple[str, bool], dict[str, list[str]]] = {}

    def leads_to_file(self, cell: str) -> bool:
        """Tells whether the cell is a file's path from one of the roots."""
        return any(self._follow(root, cell) for root in self.roots)

    def may_name_file(self, cell: str) -> bool:
        """Tells whether the cell is a file's path, or shares any ending with an image's path."""
        return self.leads_to_file(cell) or bool(self.endings and self.endings.matches(cell).paths)

    def is_whole_path(self, cell: str) -> bool:
        """Tells whether all of the cell, and not just its end, is part of a file's path."""
        is_ending = self.endings and self.endings.matches(cell).length == len(path_components(cell))
        return bool(is_ending) or self.leads_to_file(cell)

    def find(self, cells: Sequence[str], split: str | None) -> list[FoundFile | None]:
        """Returns the file that each cell names, or None where there is no such file.

        `split` is the split of these rows, which tells train/1.jpg from test/1.jpg.
        """
        sample = [cell for cell in cells[:: max(len(cells) // _SAMPLED_CELLS, 1)] if cell]
        hits = {root: sum(self._is_hit(root, cell) for cell in sample) for root in self.roots}
        root = self._best_root(hits, len(sample), split)
        followed = [self._follow(root, cell) for cell in cells]
        endings = self.endings
        if not endings:
            return followed
        if not hits[root] and any(file and file.path in self.tree.aside for file in followed):
            followed = [None] * len(cells)  # The paths lead only to masks, so look for the photos.
        if all(followed):
            return followed
        # A sub-folder that holds only some of the images is no better a guess than any other.
        is_root_certain = root == self.roots[0] or not is_under(root + "/", endings.folder)
        # Where each split numbers its own images, another split's 1.jpg must not be used instead.
        matches = (endings.matches(cell).paths for cell in sample)
        only_same_split = any(
            endings.split_of(path) == split for paths in matches if len(paths) > 1 for path in paths
        )
        files = list[FoundFile | None]()
        for cell, file in zip(cells, followed, strict=True):
            if file and is_root_certain:
                files.append(file)
            else:
                files.append(self._by_ending(endings, cell, split, only_same_split) or file)
        return files

    def _best_root(self, hits: dict[str, int], sample_size: int, split: str | None) -> str:
        """Returns the root from which most of the sampled cells lead to a file."""
        best = [root for root in self.roots if hits[root] == max(hits.values())]
        if best[0] == self.roots[0]:
            return best[0]
        # The split's own folder wins even if it lacks an image whose name another split has.
        of_split = {
            root: count
            for root, count in hits.items()
            if count and split and split == split_in_words(os.path.basename(root))
        }
        if of_split:
            best = [root for root, count in of_split.items() if count == max(of_split.values())]
        elif self.endings and self.endings.folder in best:
            best = [self.endings.folder]
        if len(best) > 1 and (hits[best[0]] == sample_size or not self.endings):
            raise AmbiguousImageFolder(self.table, best)
        return best[0]

    def _is_hit(self, root: str, cell: str) -> bool:
        file = self._follow(root, cell)
        return file is not None and file.path not in self.tree.aside

    def _by_ending(
        self, endings: Endings, cell: str, split: str | None, only_same_split: bool
    ) -> FoundFile | None:
        paths, length = endings.matches(cell)
        if split and length == 1:
            in_split = [path for path in paths if endings.split_of(path) == split]
            if in_split or only_same_split:
                paths = in_split
            else:
                paths = [path for path in paths if endings.split_of(path) != "test"]
        if len(paths) > 1:
            candidates = listing((within(path, endings.folder) for path in paths), 3)
            raise UserError(
                f"{self.table}: {cell} may be {candidates}. Write its path in full, or set "
                "image_dir."
            )
        if not paths:
            return None
        steps = within(paths[0], endings.folder).split("/")
        return FoundFile(paths[0], "/".join(steps[-length:]))

    def _follow(self, root: str, cell: str) -> FoundFile | None:
        """Follows a cell's path from a root, allowing another letter case or no extension."""
        steps = path_components(cell)
        if not steps:
            return None
        name = "/" if cell.startswith("/") else ""
        for number, step in enumerate(steps, 1):
            folder = os.path.join(root, name) if name else root
            names = self._listing(folder, of_files=number == len(steps)).get(comparable(step), [])
            if step != ".." and step not in names:
                if not names:
                    return None
                step = self._only_name(folder, names, cell)
            name = os.path.join(name, step) if name else step
        path = os.path.join(root, name)
        return FoundFile(os.path.normpath(path) if ".." in steps else path, name)

    def _only_name(self, folder: str, names: list[str], cell: str) -> str:
        """Returns the one name that the cell may mean, or raises if it may mean several."""
        visible = [name for name in names if os.path.join(folder, name) not in self.tree.aside]
        names = visible or names
        if len(names) > 1:
            raise UserError(
                f"{self.table}: {cell} may be {listing(names)}. Write the name in full, or leave "
                f"one kind of file out, as with exclude: '*{os.path.splitext(names[-1])[1]}'."
            )
        return names[0]

    def _listing(self, folder: str, of_files: bool) -> dict[str, list[str]]:
        """Returns a folder's files or sub-folders, keyed by each way to spell their names."""
        key = (folder, of_files)
        if key not in self._listings:
            index = self._listings[key] = {}
            try:
                folders, files, hidden = self.tree.contents(folder)
            except UserError:  # A folder beside the table may belong to another user.
                return index
            for name in (files if of_files else folders) + hidden:
                for spelling in _with_stem(name):
                    index.setdefault(comparable(spelling), []).append(name)
        return self._listings[key]


def split_of(path: str) -> str | None:
    """Returns the first split that a folder in a relative path is named after."""
    return next(filter(None, map(split_in_words, path.split("/")[:-1])), None)


def _with_stem(name: str) -> list[str]:
    """Returns the name, and for an image also the name without its extension."""
    return [name, name.rpartition(".")[0]] if is_image_name(name) else [name]


def _spellings(cell: str) -> Iterator[str]:
    """Yields the cell as it is, decoded as a URL, and without Label Studio's upload prefix."""
    yield cell
    address = urllib.parse.unquote(re.sub(r"\?(?!d=).*", "", cell).replace("?d=", "/"))
    if address != cell:
        yield address
    if upload := re.search(r"upload/(?:\d+/)?[0-9a-f]{8}-([^/]+)$", address):
        yield upload[1]
