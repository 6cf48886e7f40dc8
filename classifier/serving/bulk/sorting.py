"""Puts a link to each image, or a copy of it, in a folder for its answer. It only adds files."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence

from classifier.data import cache
from classifier.data.examples import digest
from classifier.data.images import formats
from classifier.data.sources.layouts.tree import is_under
from classifier.errors import UserError, argument
from classifier.inference.decisions import VERDICTS
from classifier.inference.model import Model
from classifier.runtime.files import is_remote
from classifier.runtime.stores.disk import LocalFiles
from classifier.serving.batches import Result
from classifier.serving.inputs import SORTED_MARKER, Input

_NO_TAG = "no_tag"
_MAX_NAME_BYTES = 200


class Sorter:
    """Sorts images into the sub-folders of one folder. Sorting an image again changes nothing."""

    def __init__(self, folder: str, model: Model, input_paths: Sequence[str]) -> None:
        flag = argument("sort_into")
        self.folder = os.path.abspath(os.path.expanduser(folder))
        self._files, self._task, self._identity = LocalFiles(), model.task, model.identity
        if not model.task.presentation.has_names:
            raise UserError(f"{flag}: needs classes or tags, but this model answers with numbers.")
        if is_remote(folder) or os.path.isfile(self.folder):
            raise UserError(f"{flag}: {folder} should be a folder on this machine.")
        real_folder = os.path.realpath(self.folder)
        for path in input_paths:
            if is_under(f"{os.path.realpath(os.path.expanduser(path))}/", real_folder):
                raise UserError(f"{flag}: {folder} holds the images to sort. Name a new folder.")
        try:
            earlier = self._files.read(f"{self.folder}/{SORTED_MARKER}").decode()
        except FileNotFoundError:
            earlier = None
        if earlier not in (None, self._identity):
            raise UserError(
                f"{flag}: {folder} holds the answers of another model, which would be mixed with "
                "this model's. Name a new folder."
            )
        self._is_marked = earlier is not None
        self._subfolders = _subfolders(model.task.class_names)

    def add(self, item: Input, result: Result) -> None:
        """Sorts one readable image. An image with several tags goes into the folder of each."""
        if not self._is_marked:
            self._files.write(f"{self.folder}/{SORTED_MARKER}", self._identity.encode())
            self._is_marked = True
        if (verdict := result.get("decision", "accepted")) != "accepted":
            subfolders = [verdict]
        else:
            names = self._task.presentation.names_in(result)
            subfolders = [self._subfolders[name] for name in names] or [_NO_TAG]
        for subfolder in subfolders:
            os.makedirs(f"{self.folder}/{subfolder}", exist_ok=True)
            self._place(item, f"{self.folder}/{subfolder}")

    def _place(self, item: Input, folder: str) -> None:
        """Links or copies the image under the first name that is free, unless it is there."""
        file = item.source if isinstance(item.source, str) else None
        # A link into the cache would break when the cache is cleared.
        target = file if file and not (is_remote(file) or is_under(file, cache.folder())) else None
        for path in (f"{folder}/{name}" for name in _file_names(item)):
            if not os.path.lexists(path):
                self._create(path, item, target)
                return
            if self._holds(path, item, target):
                return

    def _create(self, path: str, item: Input, target: str | None) -> None:
        if target:
            with contextlib.suppress(OSError):  # Some file systems have no links.
                os.symlink(target, path)
                return
        self._files.write(path, item.read()[0])

    def _holds(self, path: str, item: Input, target: str | None) -> bool:
        if os.path.islink(path):
            return target is not None and os.path.realpath(path) == os.path.realpath(target)
        return os.path.isfile(path) and self._files.read(path) == item.read()[0]


def _file_names(item: Input) -> Iterator[str]:
    """Yields the image's own name, and then names for when other images have taken that."""
    stem, ending = os.path.splitext(os.path.basename(str(item.path)))
    if "#" in ending and not isinstance(item.source, str):  # A shard's row has no file name.
        stem, ending = f"{stem}-{ending.rpartition('#')[2]}", formats.ending_of(item.read()[0])
    stem = _shortened(stem)
    yield stem + ending
    tag = f"{digest(os.fsencode(str(item.path))):016x}"[:8]
    yield f"{stem}-{tag}{ending}"
    yield from (f"{stem}-{tag}-{number}{ending}" for number in itertools.count(2))


def _subfolders(names: Sequence[str]) -> dict[str, str]:
    """Gives each class a folder name that is safe and its own, even where case is ignored."""
    taken = {*VERDICTS[1:], _NO_TAG}
    subfolders = {}
    for name in names:
        safe = _shortened(re.sub(r'^\.|[\x00-\x1f\x7f/\\:*?"<>|]', "_", name)) or "_"
        numbered = (f"{safe}-{number}" for number in itertools.count(2))
        free = (each for each in itertools.chain([safe], numbered) if each.casefold() not in taken)
        subfolders[name] = next(free)
        taken.add(subfolders[name].casefold())
    return subfolders


def _shortened(name: str) -> str:
    encoded = os.fsencode(name)
    if len(encoded) <= _MAX_NAME_BYTES:
        return name
    return encoded[:_MAX_NAME_BYTES].decode(errors="ignore")
