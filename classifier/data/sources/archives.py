"""Zip and tar archives, unpacked once into the cache."""

import contextlib
import fcntl
import logging
import os
import shutil
import tarfile
import zipfile
from collections.abc import Iterator
from typing import IO, Any, BinaryIO, NamedTuple, cast

from classifier.data import cache
from classifier.data import unpacked as entries
from classifier.data.sources.tables.formats import library_errors
from classifier.errors import UserError
from classifier.runtime.files import files_at, is_remote
from classifier.text import encoding_of

log = logging.getLogger(__name__)
MAX_FILES = 1_000_000
MAX_BYTES = 200 * 2**30
MAX_RATIO = 100  # of unpacked to packed bytes, once there are more than `_ANY_RATIO_BYTES`
_ANY_RATIO_BYTES = 2**28
_BLOCK_BYTES = 4096  # what even an empty file takes
_ENDINGS = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")


class _Member(NamedTuple):
    """Stands for one file in an archive."""

    name: str
    content: IO[bytes] | str  # or, of a link, the name that it points to


def is_archive_name(name: str) -> bool:
    return name.lower().endswith(_ENDINGS)


def unpacked(path: str, cache_dir: str, encoding: str | None = None) -> str:
    """The folder that stands for an archive, and has its name. Any other path stands for itself."""
    entry = files_at(path).entry(path) if is_archive_name(path) else None
    if entry is None or entry.is_folder:
        return path
    if is_remote(cache_dir):
        raise UserError(f"train_dataset.cache_dir: has to be on a disk, to unpack {path} into.")
    home = cache.entry_path(cache_dir, cache.stamp(path, entry), entries.ENDING)
    folder, partial = f"{home}/{os.path.basename(path)}", f"{home}/.partial"
    with contextlib.suppress(OSError):  # a read-only cache may have it already
        entries.hold(home)
    if os.path.isdir(folder):
        return folder
    with cache.writing(home):
        entries.hold(home)
        lock = os.open(home, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)  # of jobs that start together, one unpacks
        if not os.path.isdir(folder):
            log.info(f"Unpacking {path} into {home}.")
            shutil.rmtree(partial, ignore_errors=True)
            entries.make_room(cache_dir, needed_bytes=2 * entry.size)
            with library_errors(path), files_at(path).open(path) as file:
                limits = _Limits(path, entry.size, shutil.disk_usage(home).free)
                _unpack(path, _members(file, limits, encoding), partial)
            os.sync()
            os.rename(partial, folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        os.close(lock)
        if not os.path.isdir(folder):
            entries.release(home)
            entries.delete(home)
    return folder


class _Limits:
    """Refuses an archive by what its members state, before their bytes are written."""

    def __init__(self, path: str, packed_bytes: int, free_bytes: int) -> None:
        self.path, self.packed_bytes, self.free_bytes = path, packed_bytes, free_bytes

    def check(self, files: int, size: int) -> None:
        size += files * _BLOCK_BYTES
        if files > MAX_FILES or size > MAX_BYTES:
            problem = f"holds over {MAX_FILES:,} files, or over {MAX_BYTES // 2**30} GiB"
        elif size > max(MAX_RATIO * self.packed_bytes, _ANY_RATIO_BYTES):
            problem = f"unpacks to over {MAX_RATIO} times its size, as images do not"
        elif size > self.free_bytes:
            raise UserError(
                f"train_dataset.cache_dir: has no room to unpack {self.path}. Choose another."
            )
        else:
            return
        raise UserError(f"{self.path}: {problem}. If you trust it, unpack it, and name the folder.")


def _members(file: BinaryIO, limits: _Limits, encoding: str | None) -> Iterator[_Member]:
    if limits.path.lower().endswith(".zip"):
        yield from _of_zip(file, limits, encoding)
        return
    size = 0
    with tarfile.open(fileobj=file) as archive:
        for count, member in enumerate(iter(archive.next, None), 1):
            cast(Any, archive).members.clear()  # which it would keep for all
            size += member.size
            limits.check(count, size)
            if member.isfile():
                yield _Member(member.name, cast(IO[bytes], archive.extractfile(member)))
            elif member.islnk() or member.issym():
                home = os.path.dirname(member.name) if member.issym() else ""
                yield _Member(member.name, os.path.join(home, member.linkname))
        # A tar that is cut off between two members ends without an error.
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it is cut off or damaged")
        while archive.fileobj.tell() < archive.offset + 2**24 and archive.fileobj.read(2**20):
            pass  # to the checksum of a compressed one


def _of_zip(file: BinaryIO, limits: _Limits, encoding: str | None) -> Iterator[_Member]:
    if end := cast(Any, zipfile)._EndRecData(file):  # listing millions of members takes a minute
        limits.check(end[cast(Any, zipfile)._ECD_ENTRIES_TOTAL], 0)
    with zipfile.ZipFile(file) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        limits.check(len(members), sum(member.file_size for member in members))
        if any(member.flag_bits & 1 for member in members):
            raise UserError(f"{limits.path}: has a password. Unpack it, and name the folder.")
        # Without a flag, `zipfile` takes names for cp437. Those of macOS and Linux are UTF-8.
        bare = {m: m.filename.encode("cp437") for m in members if not m.flag_bits & 0x800}
        guess = encoding_of(b"\n".join(bare.values()))
        encoding = encoding or ("cp437" if guess == "windows-1252" else guess)
        for member in members:
            name = bare[member].decode(encoding) if member in bare else member.filename
            with archive.open(member) as content:
                yield _Member(name.replace("\\", "/"), content)


def _unpack(path: str, members: Iterator[_Member], folder: str) -> None:
    """Only folders and plain files are made, so nothing can lead out of the folder."""

    def place(name: str) -> str:
        if os.path.isabs(name) or os.path.normpath(name).split("/")[0] == "..":
            raise UserError(f"{path}: {name} is outside the archive. Pack it again without that.")
        return os.path.normpath(f"{folder}/{name}")

    os.makedirs(folder)
    links = {}
    for name, content in members:
        target = place(name)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        if isinstance(content, str):
            links[target] = place(content)
            continue
        with open(target, "wb") as file:
            shutil.copyfileobj(content, file)
    for target, source in links.items():
        if not os.path.isfile(source):
            name = os.path.relpath(target, folder)
            raise UserError(
                f"{path}: the link {name} leads to no file in it. Pack the file itself."
            )
        os.link(source, target)
