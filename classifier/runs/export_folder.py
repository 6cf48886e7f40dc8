"""Putting an export into a folder that may hold other files, and be in use by other jobs.

Each export lists its files with their SHA-256. Only a file that is listed so is ever replaced.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from classifier.errors import StorageError, UserError, listing
from classifier.runs.lock import Busy, Lock
from classifier.runtime.files import files_at, is_remote


@dataclasses.dataclass(frozen=True)
class ExportFiles:
    """Names the files of one kind of export."""

    about: str  # the description, which appears first and goes last
    usual: tuple[str, ...]
    marker: str  # the model itself, which appears last and goes first

    @property
    def names(self) -> tuple[str, ...]:
        return (self.about, *self.usual, self.marker)


SAVED_MODEL = ExportFiles(
    "assets.extra/classifier.json",
    ("fingerprint.pb", "variables/variables.index", "variables/variables.data-00000-of-00001"),
    "saved_model.pb",
)
LITERT = ExportFiles("classifier.json", ("labels.txt",), "model.tflite")
ONNX = ExportFiles("classifier.json", (), "model.onnx")
CARD = "model_card.md"


def labels_file(class_names: Sequence[str]) -> bytes:
    return "".join(f"{' '.join(n.splitlines())}\n" for n in class_names).encode(errors="replace")


class ExportFolder:
    """Checks and writes one kind of export in a folder."""

    def __init__(self, folder: str, layout: ExportFiles) -> None:
        self.folder, self.layout, self._files = folder, layout, files_at(folder)

    @property
    def has_model(self) -> bool:
        return self._files.exists(f"{self.folder}/{self.layout.marker}")

    def read(self, name: str) -> bytes:
        return self._files.read(f"{self.folder}/{name}")

    def about(self) -> dict[str, Any]:
        """Empty unless one of our exports is described there."""
        try:
            about = dict(json.loads(self._files.read(f"{self.folder}/{self.layout.about}")))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, TypeError):
            return {}
        return about if {"format", "class_names", "preprocessing", "versions"} <= set(about) else {}

    def check(self) -> None:
        """Refuses now what `write` would refuse once the work is done."""
        self._check_folder()
        if self._files.is_folder(self.folder):
            with self._locked():
                self._replaceable((*self.layout.names, CARD))

    def write(self, contents: Mapping[str, bytes], about: Mapping[str, Any]) -> None:
        ordered = dict(sorted(contents.items(), key=lambda item: item[0] == self.layout.marker))
        hashes = {name: hashlib.sha256(data).hexdigest() for name, data in ordered.items()}
        files = {
            self.layout.about: json.dumps(
                {**about, "files": hashes}, indent=1, default=str
            ).encode()
        }
        self._check_folder()
        with self._locked():
            self._files.replace_in(self.folder, files | ordered, self._replaceable(files | ordered))

    def _check_folder(self) -> None:
        if is_remote(self.folder):
            return
        there = os.path.realpath(self.folder)
        while not os.path.lexists(there):
            there = os.path.dirname(there)
        if not os.path.isdir(there):
            raise UserError(f"{there}: is a file. Name a folder for the export.")
        if not os.access(there, os.W_OK | os.X_OK):
            raise UserError(f"{there}: cannot be written to. Name another folder for the export.")

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        folder = self.folder if is_remote(self.folder) else os.path.realpath(self.folder)
        with contextlib.ExitStack() as stack:
            while True:
                try:
                    stack.enter_context(Lock(self._files, folder, ".classifier-export"))
                    break
                except Busy:
                    time.sleep(0.05)
                except OSError as error:
                    raise StorageError(f"cannot write {folder}: {error.strerror}.") from error
            yield

    def _replaceable(self, names: Collection[str]) -> list[str]:
        """The files of the export that is there, unless any other is in the way of `names`."""
        ours, files = self._own_files(), self._files
        others = [n for n in names if n not in ours and files.is_taken(f"{self.folder}/{n}")]
        homes = {os.path.dirname(name) for name in names} - {""}
        paths = {home: f"{self.folder}/{home}" for home in sorted(homes)}
        others += [
            h for h, path in paths.items() if files.is_taken(path) and not files.is_folder(path)
        ]
        if others:
            raise UserError(
                f"{self.folder}: an export would replace {listing(others, 4)}, which is not as "
                "classifier wrote it. Move that away, or name another folder."
            )
        return ours

    def _own_files(self) -> list[str]:
        if not (about := self.about()):
            return []
        if self.layout.marker not in about.get("files", {LITERT.marker, SAVED_MODEL.marker}):
            raise UserError(
                f"{self.folder}: holds an export of another format. Name another folder."
            )
        # An export that lists no files has the usual ones; of those, people edit the labels.
        labels = {"labels.txt": hashlib.sha256(labels_file(about["class_names"])).hexdigest()}
        listed = about.get("files") or {name: labels.get(name) for name in self.layout.names[1:]}
        found = [self.layout.about]
        for name, expected in listed.items():
            entry = None if ".." in name.split("/") else self._files.entry(f"{self.folder}/{name}")
            if entry and not entry.is_folder:
                data = self._files.read(f"{self.folder}/{name}") if expected else b""
                found += [name] * (expected in (None, hashlib.sha256(data).hexdigest()))
        return found
