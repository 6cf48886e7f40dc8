"""Reads and writes `s3://`, and reads every other scheme that `fsspec` knows."""

import collections
import contextlib
import functools
import hashlib
import os
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import fsspec

from classifier.errors import AccessDenied, StorageError, UserError
from classifier.runtime.files import Entry, not_found, scheme_of
from classifier.runtime.stores.base import (
    PARALLEL_REQUESTS,
    ObjectFiles,
    denied,
    failed,
    in_parallel,
)

_S3_SCHEMES = ("s3", "s3a")
# On these stores, an object appears whole or not at all, and a listing is never out of date.
_WRITABLE_SCHEMES = (*_S3_SCHEMES, "gs")
# Each store has its own name for the field that changes when a file is written.
_VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "sha", "mtime", "Last-Modified")
# This is the version of a file that has none, so that a later job reads the file again.
_THIS_PROCESS = uuid.uuid4().hex
_MIN_FILES_TO_LIST = 256  # From this many files of a folder, listing it saves requests.
_DENIED_CODES = {401, 403, "InvalidToken", "ExpiredToken"}
_S3_CREDENTIALS = "AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"


class FsspecFiles(ObjectFiles):
    """Implements `Files` on the `fsspec` file system that a path names.

    `exists` and `isdir` are avoided, because they return False on any failure.
    """

    def __init__(self, path: str) -> None:
        self._scheme = scheme_of(path)
        host = path.split("/")[2]
        self._store = _connect(self._scheme, host, os.getpid())

    def read(self, path: str) -> bytes:
        with self._errors("read", path):
            return bytes(self._store.cat_file(path))

    def read_range(self, path: str, start: int, length: int) -> bytes:
        if length <= 0:
            return b""
        with self._errors("read", path):
            try:
                data = self._store.cat_file(path, start=start, end=start + length)
            except Exception as error:
                if 416 in _codes_of(error):  # The range starts past the end of the file.
                    return b""
                raise
        # A plain web server ignores the range, and sends the whole file.
        is_whole = len(data) > length or (
            start and self._scheme.startswith("http") and len(data) == self._size(path)
        )
        return bytes(data[start : start + length] if is_whole else data)

    def entry(self, path: str) -> Entry | None:
        try:
            with self._errors("read", path):
                info = self._store.info(path)
                if info["type"] == "file" and info["size"] is None:
                    info["size"] = len(self._store.cat_file(path))
        except FileNotFoundError:
            return None
        return _entry_of(info)

    def entries(self, paths: Sequence[str]) -> list[Entry | None]:
        """Takes the entries from their folders' listings, which hold a thousand for one request."""
        counts = collections.Counter(map(os.path.dirname, paths))
        found: dict[str, Entry | None] = {}
        for folder, count in counts.items():
            if count >= _MIN_FILES_TO_LIST and self._scheme in _S3_SCHEMES:
                found |= {f"{folder}/{name}": entry for name, entry in self._list(folder).items()}
        others = [path for path in paths if path not in found]
        found |= zip(others, super().entries(others), strict=True)
        return [found[path] for path in paths]

    def names(self, folder: str) -> list[str]:
        return sorted(self._list(folder))

    def folders(self, folder: str) -> list[str]:
        return sorted(name for name, entry in self._list(folder).items() if entry.is_folder)

    def write(self, path: str, data: bytes) -> None:
        with self._errors("write", path):
            self._store.pipe_file(path, data)

    def move_in(self, local_file: str, path: str) -> None:
        with self._errors("write", path):
            self._store.put_file(local_file, path)
        os.remove(local_file)

    @contextlib.contextmanager
    def read_by_tensorflow(self, path: str, beside: Sequence[str] = ()) -> Iterator[str]:
        with tempfile.TemporaryDirectory(prefix="classifier-") as scratch:
            parent, name = os.path.split(path.rstrip("/"))
            for each in beside or [name]:
                self._download(f"{parent}/{each}", f"{scratch}/{each}")
            yield f"{scratch}/{name}"

    @contextlib.contextmanager
    def written_by_tensorflow(self, folder: str) -> Iterator[str]:
        with tempfile.TemporaryDirectory(prefix="classifier-") as scratch:
            yield scratch
            for file in filter(Path.is_file, list(Path(scratch).rglob("*"))):
                self.move_in(str(file), f"{folder}/{file.relative_to(scratch)}")

    def _download(self, path: str, target: str) -> None:
        if self.is_folder(path):
            os.mkdir(target)
            names = [name for name in self.names(path) if name not in (".", "..")]
            in_parallel(lambda name: self._download(f"{path}/{name}", f"{target}/{name}"), names)
            return
        with self.open(path) as source, open(target, "wb") as file:
            file.writelines(iter(lambda: source.read(2**26), b""))

    def _remove(self, path: str, is_folder: bool) -> None:
        with self._errors("delete", path):
            if not is_folder:
                self._store.rm_file(path)
            elif self._scheme in _S3_SCHEMES:  # A console makes a folder as an empty object.
                self._store.rm_file(f"{path}/")

    def _copy(self, source: str, target: str) -> None:
        with self._errors("move", source):
            self._store.cp_file(source, target)

    def _size(self, path: str) -> int:
        entry = self.entry(path)
        return entry.size if entry else 0

    def _list(self, folder: str) -> dict[str, Entry]:
        """Returns the entries in a folder by name, or {} if there is no such folder."""
        try:
            with self._errors("read", folder):
                listed = self._store.ls(folder, detail=True)
        except FileNotFoundError:
            return {}
        own_name = self._store._strip_protocol(folder).strip("/")
        return {
            info["name"].rstrip("/").rpartition("/")[2]: _entry_of(info)
            # Where a file and a folder have one name, the folder is kept.
            for info in sorted(listed, key=lambda info: info["type"] == "directory")
            if info["name"].strip("/") != own_name
        }

    @contextlib.contextmanager
    def _errors(self, verb: str, path: str) -> Iterator[None]:
        """Converts a client's errors to the exceptions that the `files` module documents."""
        if verb != "read" and self._scheme not in _WRITABLE_SCHEMES:
            raise UserError(
                f"cannot {verb} {path}: {self._scheme}:// is only for reading data. Use a local "
                "path, gs:// or s3://."
            )
        try:
            yield
        except Exception as error:  # Each client raises errors of its own.
            # The client's error is left out, since it may quote a request's credentials.
            raise _explained(error, verb, path) from None


@functools.cache
def _connect(scheme: str, host: str, process: int) -> Any:
    """Returns the file system for a bucket or host. A forked process needs one of its own."""
    options: dict[str, Any] = {"use_listings_cache": False}
    if scheme in _S3_SCHEMES:
        stated = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        # s3fs retries too, so its client gets the mode with the fewest attempts.
        retries = {"mode": "standard"}
        client = {"max_pool_connections": PARALLEL_REQUESTS, "retries": retries} | stated
        # With one request for a file, a file that is replaced meanwhile is never read in halves.
        options |= {"config_kwargs": client, "max_concurrency": 1}
    place = f"{scheme}://{host}"
    if scheme not in fsspec.available_protocols() and scheme not in fsspec.registry:
        raise UserError(
            f"{place}: there is no file system for {scheme}://. Use a local path, gs:// or s3://."
        )
    try:
        return fsspec.core.url_to_fs(place, **options)[0]
    except ImportError as error:
        fix = f"{str(error).rstrip('.')}."
        if scheme in _S3_SCHEMES:
            fix = "Run `./run.sh install-s3`, or `pip install -c constraints.txt s3fs`."
        raise UserError(f"{place}: needs a client that is not installed. {fix}") from None
    except Exception as error:
        raise _explained(error, "connect to", place) from None


def _entry_of(info: Mapping[str, Any]) -> Entry:
    if info["type"] == "directory":
        return Entry(True, 0, 0)
    version = next((info[name] for name in _VERSION_FIELDS if info.get(name)), _THIS_PROCESS)
    digest = hashlib.sha256(str(version).encode()).digest()
    return Entry(False, int(info["size"] or 0), int.from_bytes(digest[:7]))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _codes_of(error: BaseException) -> set[object]:
    """Returns the HTTP statuses and the names of the errors that a store answered with."""
    codes: set[object] = set()
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, Mapping):
            codes.add(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
            codes.add(response.get("Error", {}).get("Code"))
        codes.add(getattr(cause, "status", None))
    return codes - {None}


def _explained(error: Exception, verb: str, path: str) -> OSError | StorageError:
    """Returns the exception to raise for a failed request, with its cause and its fix."""
    *_, root = _causes(error)
    codes = _codes_of(error)
    is_s3 = scheme_of(path) in _S3_SCHEMES
    if "NoSuchBucket" in codes:
        return AccessDenied(
            f"{'/'.join(path.split('/')[:3])}: there is no such bucket. Check its name."
        )
    # Over HTTP, fsspec reports every failure as a missing file. Its cause tells them apart.
    if verb == "read" and (isinstance(root, FileNotFoundError) or 404 in codes):
        return not_found(path)
    if type(root).__name__ in ("NoCredentialsError", "PartialCredentialsError"):
        return AccessDenied(
            f"cannot {verb} {path}: no credentials were found. Set {_S3_CREDENTIALS}. For a public "
            "bucket, set FSSPEC_S3_ANON=true."
        )
    if type(root).__name__ == "ProfileNotFound":
        return AccessDenied(f"cannot {verb} {path}: {root}. Check AWS_PROFILE.")
    if str(root).startswith("Invalid endpoint"):
        return AccessDenied(
            f"cannot {verb} {path}: AWS_ENDPOINT_URL is not valid. Write it as http://HOST:PORT."
        )
    if isinstance(error, PermissionError) or codes & _DENIED_CODES:
        return denied(verb, path, _S3_CREDENTIALS if is_s3 else "in fsspec's configuration")
    if codes:
        return failed(verb, path, f"the store answered {' '.join(sorted(map(str, codes)))}")
    kind = type(error if is_s3 else root).__name__
    if isinstance(root, ConnectionError | TimeoutError) or "Connect" in kind or "Timeout" in kind:
        return failed(verb, path, "the connection failed")
    return failed(verb, path, f"the request failed ({kind})")
