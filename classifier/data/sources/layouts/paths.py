"""From the cells of a table to the files that they name."""

import os
import re
import unicodedata
import urllib.parse
from collections.abc import Iterator, Sequence

from classifier.data.images.formats import is_image_name
from classifier.data.sources.layouts.tree import Tree, is_under, within
from classifier.data.split_names import split_among
from classifier.errors import UserError, listing

Found = tuple[str, str]  # a file's path, and its name: as much of the path as the cell has


class AmbiguousImageFolder(UserError):
    """Raised when the names in a table fit the images of several folders."""

    def __init__(self, table: str, folders: Sequence[str]) -> None:
        super().__init__(
            f"{table}: its images may be in {listing(folders)}. Set image_dir to one of them."
        )
        self.folders = folders

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return UserError, (str(self),)


def composed(name: str) -> str:
    """macOS spells an accent as two characters, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def comparable(name: str) -> str:
    return composed(name).casefold()


def steps_of(cell: str) -> list[str]:
    return [step for step in cell.replace("\\", "/").split("/") if step not in ("", ".")]


class Endings:
    """Finds the images under a folder by how their paths end."""

    def __init__(self, tree: Tree, folder: str) -> None:
        self.tree, self.folder = tree, folder
        self._before: dict[tuple[str, ...], dict[str, list[str]]] = {}
        self._folders = set[str]()

    def matches(self, cell: str) -> tuple[list[str], int]:
        """The images that share the longest ending with the cell, and that ending's steps."""
        for steps in map(steps_of, _spellings(cell)):
            ending, found = tuple[str, ...](), list[str]()
            for step in map(comparable, reversed(steps)):
                if len(found) == 1:  # which needs no index
                    above = _steps(found[0])[-len(ending) - 1 : -len(ending)]
                    longer = found * (list(map(comparable, above)) == [step])
                else:
                    longer = self._by_step_before(ending, found).get(step, [])
                if not longer:
                    # It names one of our folders, and is not there: another's namesake won't do.
                    found = (
                        [] if step in self._folders and self._is_deeper(found, ending) else found
                    )
                    break
                ending, found = (step, *ending), longer
            if found:
                exact = [
                    path for path in found if _steps(path)[-len(ending) :] == steps[-len(ending) :]
                ]
                kept = [path for path in exact or found if path not in self.tree.aside]
                return kept or exact or found, len(ending)
        return [], 0

    def split_of(self, path: str) -> str | None:
        return split_of(within(path, self.folder))

    def _is_deeper(self, found: list[str], ending: tuple[str, ...]) -> bool:
        """Whether only the name agrees, and they lie in folders of their own."""
        return len(ending) == 1 and all("/" in within(path, self.folder) for path in found)

    def _by_step_before(self, ending: tuple[str, ...], found: list[str]) -> dict[str, list[str]]:
        if ending not in self._before:
            index = self._before[ending] = {}
            aside = (path for path in sorted(self.tree.aside) if is_under(path, self.folder))
            for path in found if ending else (*self.tree.images(self.folder), *aside):
                step = "".join(_steps(path)[-len(ending) - 1 :][:1])
                for spelt in [step] if ending else _with_stem(step):
                    index.setdefault(comparable(spelt), []).append(path)
            if not ending:
                walked = (contents.folders for _, contents in self.tree.walk(self.folder))
                self._folders = {comparable(name) for names in walked for name in names}
        return self._before[ending]


class Finder:
    """Finds one table's files: where its paths lead from a root, or else by their endings."""

    def __init__(
        self, tree: Tree, table: str, roots: Sequence[str], endings: Endings | None
    ) -> None:
        self.tree, self.table, self.roots, self.endings = tree, table, roots, endings
        self._listings: dict[str, dict[str, list[str]]] = {}

    def leads_to_file(self, cell: str) -> bool:
        return any(self._direct(root, cell) for root in self.roots)

    def may_name_file(self, cell: str) -> bool:
        return self.leads_to_file(cell) or bool(self.endings and self.endings.matches(cell)[0])

    def is_whole_path(self, cell: str) -> bool:
        is_ending = self.endings and self.endings.matches(cell)[1] == len(steps_of(cell))
        return bool(is_ending) or self.leads_to_file(cell)

    def find(self, cells: Sequence[str], split: str | None) -> list[Found | None]:
        """`split` is the rows' own, which tells train/1.jpg from test/1.jpg."""
        sample = [cell for cell in cells[:: max(len(cells) // 50, 1)] if cell]
        hits = {root: sum(self._is_kept(root, c) for c in sample) for root in self.roots}
        best = [root for root in self.roots if hits[root] == max(hits.values())]
        if best[0] != self.roots[0]:
            # The split's own folder may lack an image whose namesake another split has.
            own = {r: n for r, n in hits.items() if n and split == split_among(os.path.basename(r))}
            named = [root for root, count in own.items() if split and count == max(own.values())]
            best = named or [r for r in best if self.endings and r == self.endings.folder] or best
            if len(best) > 1 and (hits[best[0]] == len(sample) or not self.endings):
                raise AmbiguousImageFolder(self.table, best)
        root = best[0]
        direct = [self._direct(root, cell) for cell in cells]
        if self.endings and not hits[root]:  # they lead only to masks, or to nothing
            direct = (
                [None] * len(cells)
                if any(x and x[0] in self.tree.aside for x in direct)
                else direct
            )
        if not (endings := self.endings) or all(direct):
            return direct
        # A folder that holds only some of them is no better a guess than any other.
        is_sure = root == self.roots[0] or not is_under(root + "/", endings.folder)
        # Where each split numbers its own images, another split's 1.jpg never stands in for ours.
        namesakes = (found for cell in sample if len(found := endings.matches(cell)[0]) > 1)
        is_own = any(endings.split_of(path) == split for found in namesakes for path in found)
        return [
            (known if is_sure else None) or self._by_ending(endings, cell, split, is_own) or known
            for cell, known in zip(cells, direct, strict=True)
        ]

    def _is_kept(self, root: str, cell: str) -> bool:
        found = self._direct(root, cell)
        return found is not None and found[0] not in self.tree.aside

    def _by_ending(
        self, endings: Endings, cell: str, split: str | None, only_own: bool
    ) -> Found | None:
        found, length = endings.matches(cell)
        if split and length == 1:
            own = [path for path in found if endings.split_of(path) == split]
            found = own if own or only_own else [p for p in found if endings.split_of(p) != "test"]
        if len(found) > 1:
            shown = listing((within(path, endings.folder) for path in found), 3)
            raise UserError(
                f"{self.table}: {cell} may be {shown}. Write its path in full, or set image_dir."
            )
        return (
            (found[0], "/".join(_steps(within(found[0], endings.folder))[-length:]))
            if found
            else None
        )

    def _direct(self, root: str, cell: str) -> Found | None:
        """A table may omit a file's extension, or have Windows's letter case."""
        name, steps = "/" if cell.startswith("/") else "", steps_of(cell)
        for number, step in enumerate(steps, 1):
            folder = os.path.join(root, name) if name else root
            names = self._listing(folder, number == len(steps)).get(comparable(step), [])
            if step != ".." and step not in names:
                kept = [x for x in names if os.path.join(folder, x) not in self.tree.aside]
                if len(names := kept or names) > 1:
                    raise UserError(
                        f"{self.table}: {cell} may be {listing(names)}. Write it in full, or leave "
                        f"one kind out, as with exclude: '*{os.path.splitext(names[-1])[1]}'."
                    )
                if not names:
                    return None
                step = names[0]
            name = os.path.join(name, step) if name else step
        path = os.path.join(root, name)
        return (os.path.normpath(path) if ".." in steps else path, name) if steps else None

    def _listing(self, folder: str, of_files: bool) -> dict[str, list[str]]:
        if (key := folder + "/" * of_files) not in self._listings:
            index = self._listings[key] = {}
            try:
                folders, files, hidden = self.tree.contents(folder)
            except UserError:  # a folder beside the table, and another user's
                return index
            for name in (files if of_files else folders) + hidden:
                for spelt in _with_stem(name):
                    index.setdefault(comparable(spelt), []).append(name)
        return self._listings[key]


def split_of(path: str) -> str | None:
    """By the names of the folders in a relative path."""
    return next(filter(None, map(split_among, path.split("/")[:-1])), None)


def _steps(path: str) -> list[str]:
    return path.split("/")


def _with_stem(name: str) -> list[str]:
    return [name, name.rpartition(".")[0]] if is_image_name(name) else [name]


def _spellings(cell: str) -> Iterator[str]:
    """As it is; as an address; and without the eight digits that Label Studio gives an upload."""
    yield cell
    address = urllib.parse.unquote(re.sub(r"\?(?!d=).*", "", cell).replace("?d=", "/"))
    yield from [address] * (address != cell)
    if upload := re.search(r"upload/(?:\d+/)?[0-9a-f]{8}-([^/]+)$", address):
        yield upload[1]
