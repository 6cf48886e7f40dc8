"""Guards a job's destination, with a record of the model and of the file that the job wrote."""

import contextlib
import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Collection, Iterator, Mapping
from typing import Any, BinaryIO

from classifier.errors import StorageError, UserError, argument, listing
from classifier.runs.lock import Busy, Lock
from classifier.runtime.files import absolute, files_at, is_remote, remove_if_empty

log = logging.getLogger(__name__)
_RECORD = "record"  # JSON. With that ending, it might be taken for a table of labels.
_UNFINISHED = ".unfinished"
_FORMAT = 1


class Destination:
    """Stands for the file to write, and for the folder beside it that holds the job's progress."""

    def __init__(self, name: str, endings: Collection[str]) -> None:
        self.shown = name
        self.path = absolute(os.path.expanduser(name))
        self.ending = os.path.splitext(self.path)[1].lower()
        if self.ending not in endings:
            raise UserError(
                f"{argument('destination')}: {name} should end in one of {listing(endings)}."
            )
        self.folder = f"{self.path}.parts"
        self._files = files_at(self.path)
        self._lock = Lock(self._files, self.folder)
        self._record: dict[str, Any] = {}

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Locks the destination, after checking that nothing of the user's would be replaced."""
        with contextlib.ExitStack() as stack:
            if not (is_remote(self.folder) or os.path.exists(self.folder)):
                stack.callback(remove_if_empty, self.folder)
            try:
                stack.enter_context(self._lock)
            except Busy:
                raise UserError(
                    f"{self.shown}: another job is writing it. Stop that job, or choose another "
                    f"{argument('destination')}."
                ) from None
            except (OSError, StorageError) as error:
                if isinstance(error, StorageError) and is_remote(self.path):
                    raise  # A store's error already has its cause and its fix.
                reason = getattr(error.__cause__ or error, "strerror", error)
                raise UserError(
                    f"{argument('destination')}: cannot write {self.shown}.parts: {reason}. Choose "
                    "another file."
                ) from None
            self._record = self._read_record()
            self._require_own_file()
            yield

    def check_settings(self, settings: Mapping[str, object]) -> None:
        """Raises a UserError if the job was begun with other settings, such as another model."""
        earlier = self._record.get("settings", settings)
        if differing := [name for name in settings if earlier.get(name) != settings[name]]:
            raise UserError(
                f"{self.shown}: was begun with another {differing[0]}. Choose another "
                f"{argument('destination')}, or add {argument('restart', True)} to score every "
                "image again."
            )

    def record_settings(self, settings: Mapping[str, object]) -> None:
        self._write_record(settings=settings)

    def record_rows(self, count: int) -> None:
        """Records the file's length, and warns if it is shorter than the file that it replaced."""
        if count < (earlier := self._record.get("rows", 0)):
            log.warning(
                f"{self.shown} had {earlier:,} rows, and now has {count:,}, since there are fewer "
                "inputs. Name the other images again to restore their rows, without scoring them."
            )
        self._write_record(rows=count)

    @contextlib.contextmanager
    def replacing(self) -> Iterator[BinaryIO]:
        """Yields a file to write. It replaces the destination only once it is whole."""
        with contextlib.ExitStack() as stack:
            folder = self.folder
            if is_remote(folder):
                folder = stack.enter_context(tempfile.TemporaryDirectory())
            unfinished = f"{folder}/{_UNFINISHED}"
            stack.callback(files_at(unfinished).delete, unfinished)
            with open(unfinished, "wb") as file:
                yield file
            existing, written = self._require_own_file(), _sha256_of(unfinished)
            if written != existing:
                # A kill may leave either file in place, so the record has to know both.
                self._write_record(files=[written, existing])
                self._files.move_in(unfinished, self.path)

    def _read_record(self) -> dict[str, Any]:
        if all(name.startswith(".") for name in self._files.names(self.folder)):
            return {}
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
            record = dict(json.loads(self._files.read(f"{self.folder}/{_RECORD}")))
            if record.get("format") == _FORMAT and "settings" in record:
                return record
        raise UserError(
            f"{self.shown}.parts: is damaged, or was not written by this release of classifier. "
            f"Move it, or choose another {argument('destination')}."
        )

    def _write_record(self, **changes: object) -> None:
        self._lock.verify()
        self._record |= {"format": _FORMAT, **changes}
        self._files.write(f"{self.folder}/{_RECORD}", json.dumps(self._record, indent=1).encode())

    def _require_own_file(self) -> str | None:
        """Returns the hash of the destination as this job wrote it, or None if there is no file."""
        if not self._files.is_taken(self.path):
            return None
        written = self._record.get("files")
        is_file = self._files.exists(self.path) and not self._files.is_folder(self.path)
        if written and is_file and (digest := _sha256_of(self.path)) in written:
            return digest
        reason = "has been changed since it was written"
        if not written:
            reason = f"was not written by classifier, or {self.shown}.parts was deleted"
        raise UserError(
            f"{self.shown}: {reason}, so it is left alone. Move it, or choose another "
            f"{argument('destination')}."
        )


def _sha256_of(path: str) -> str:
    with files_at(path).open(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
