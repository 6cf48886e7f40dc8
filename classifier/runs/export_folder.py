"""Writes an export into a folder that may hold other files, and that other jobs may be using.

Each export lists its files with their SHA-256 hashes. Only a file that matches that list is ever
replaced.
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

    about: str  # the JSON description, which is written first and deleted last
    usual: tuple[str, ...]  # the other files that such an export normally has
    marker: str  # the model itself, which is written last and deleted first

    @property
    def names(self) -> tuple[str, ...]:
        return (self.about, *self.usual, self.marker)


VARIABLES = "variables/variables.data-00000-of-00001"
SAVED_MODEL = ExportFiles(
    "assets.extra/classifier.json",
    ("fingerprint.pb", "variables/variables.index", VARIABLES),
    "saved_model.pb",
)
LITERT = ExportFiles("classifier.json", ("labels.txt",), "model.tflite")
ONNX = ExportFiles("classifier.json", (), "model.onnx")
CARD = "model_card.md"


def labels_file(class_names: Sequence[str]) -> bytes:
    """Returns the contents of `labels.txt`, which has one class name on each line."""
    lines = [" ".join(name.splitlines()) + "\n" for name in class_names]
    return "".join(lines).encode(errors="replace")


class ExportFolder:
    """Checks and writes one kind of export in a folder."""

    def __init__(self, folder: str, layout: ExportFiles) -> None:
        self.folder = folder
        self.layout = layout
        self._files = files_at(folder)

    @property
    def has_model(self) -> bool:
        return self._files.exists(f"{self.folder}/{self.layout.marker}")

    def read(self, name: str) -> bytes:
        return self._files.read(f"{self.folder}/{name}")

    def about(self) -> dict[str, Any]:
        """Returns the description of the export in the folder, or {} if classifier wrote none."""
        try:
            about = dict(json.loads(self._files.read(f"{self.folder}/{self.layout.about}")))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError, TypeError):
            return {}
        return about if {"format", "class_names", "preprocessing", "versions"} <= set(about) else {}

    def check(self) -> None:
        """Raises the errors that `write` would raise, before any time is spent on the export."""
        self._check_folder()
        if self._files.is_folder(self.folder):
            with self._locked():
                self._replaceable_files((*self.layout.names, CARD))

    def write(self, contents: Mapping[str, bytes], about: Mapping[str, Any]) -> None:
        """Replaces the folder's export with these files, and with `about` as their description."""
        marker_last = dict(sorted(contents.items(), key=lambda item: item[0] == self.layout.marker))
        hashes = {name: hashlib.sha256(data).hexdigest() for name, data in marker_last.items()}
        description = json.dumps({**about, "files": hashes}, indent=1, default=str).encode()
        files = {self.layout.about: description} | marker_last
        self._check_folder()
        with self._locked():
            self._files.replace_in(self.folder, files, self._replaceable_files(files))

    def _check_folder(self) -> None:
        """Raises an error unless the folder, or its nearest existing parent, can be written to."""
        if is_remote(self.folder):
            return
        existing = os.path.realpath(self.folder)
        while not os.path.lexists(existing):
            existing = os.path.dirname(existing)
        if not os.path.isdir(existing):
            raise UserError(f"{existing}: is a file. Name a folder for the export.")
        if not os.access(existing, os.W_OK | os.X_OK):
            raise UserError(
                f"{existing}: cannot be written to. Name another folder for the export."
            )

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Holds the folder's export lock, and waits for it if another job has it."""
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

    def _replaceable_files(self, names: Collection[str]) -> list[str]:
        """Returns the names of the existing export's files, which may be replaced.

        Raises an error if writing `names` would overwrite any other file.
        """
        files = self._files
        exported = self._existing_export_files()
        conflicts = [
            name
            for name in names
            if name not in exported and files.is_taken(f"{self.folder}/{name}")
        ]
        for subfolder in sorted({os.path.dirname(name) for name in names} - {""}):
            path = f"{self.folder}/{subfolder}"
            if files.is_taken(path) and not files.is_folder(path):
                conflicts.append(subfolder)
        if conflicts:
            raise UserError(
                f"{self.folder}: an export would replace {listing(conflicts, 4)}, which classifier "
                "did not write, or which was edited since. Move that away, or name another folder."
            )
        return exported

    def _existing_export_files(self) -> list[str]:
        """Returns the names of the existing export's files that are unchanged since the export."""
        about = self.about()
        if not about:
            return []
        if self.layout.marker not in about.get("files", {LITERT.marker, SAVED_MODEL.marker}):
            raise UserError(
                f"{self.folder}: holds an export of another format. Name another folder."
            )
        # An export from an earlier release lists no files, so it is assumed to have the usual ones.
        # Only its labels are verified, because people edit that file.
        labels = {"labels.txt": hashlib.sha256(labels_file(about["class_names"])).hexdigest()}
        listed = about.get("files") or {name: labels.get(name) for name in self.layout.names[1:]}
        unchanged = [self.layout.about]
        for name, expected_hash in listed.items():
            entry = None if ".." in name.split("/") else self._files.entry(f"{self.folder}/{name}")
            if entry and not entry.is_folder:
                data = self._files.read(f"{self.folder}/{name}") if expected_hash else b""
                if expected_hash in (None, hashlib.sha256(data).hexdigest()):
                    unchanged.append(name)
        return unchanged
