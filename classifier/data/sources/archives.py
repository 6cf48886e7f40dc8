"""Unpacks zip and tar archives into the cache, once each."""

import contextlib
import logging
import os
import shutil
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple, cast

import filelock

from classifier.data import cache
from classifier.data import unpacked as entries
from classifier.data.sources.tables.formats import library_errors
from classifier.errors import UserError
from classifier.runtime.files import files_at, is_remote
from classifier.text import encoding_of, encoding_warning, warn_once

log = logging.getLogger(__name__)
MAX_FILES = 1_000_000
MAX_BYTES = 200 * 2**30
MAX_RATIO = 100  # the limit on unpacked bytes per packed byte, above `_ANY_RATIO_BYTES`
_ANY_RATIO_BYTES = 2**28
_BLOCK_BYTES = 4096  # the disk space that even an empty file takes
_UTF_8_FLAG = 0x800
_UNICODE_PATH_FIELD = 0x7075
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
# Windows writes a zip's file names in the language's DOS code page, not in its usual text encoding.
_DOS_CODE_PAGES = {"windows-1252": "cp850", "windows-1250": "cp852", "shift_jis": "cp932"}
# A warning about guessed file names is kept in this file, so that every job shows it.
_WARNING_FILE = ".doubt"
_NAMES_FIX = "State the dataset's `encoding`, such as gbk, cp932 or cp850."
_ENDINGS = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz")


class _Member(NamedTuple):
    """Holds one file of an archive."""

    name: str
    content: IO[bytes] | str  # the open file, or the name that a link points to


def is_archive_name(name: str) -> bool:
    return name.lower().endswith(_ENDINGS)


def unpacked(path: str, cache_dir: str, encoding: str | None = None) -> str:
    """Returns the cache folder that an archive is unpacked into. Other paths are returned as is.

    The folder has the archive's name. `encoding` is that of the file names in a zip.
    """
    entry = files_at(path).entry(path) if is_archive_name(path) else None
    if entry is None or entry.is_folder:
        return path
    if is_remote(cache_dir):
        raise UserError(
            f"train_dataset.cache_dir: has to be on a disk, to unpack {path} into. Choose a local "
            "folder."
        )
    key = cache.stamp(f"{path}:names in {encoding}" if _is_zip(path) else path, entry)
    entry_dir = cache.entry_path(cache_dir, key, entries.ENDING)
    folder = f"{entry_dir}/{os.path.basename(path)}"
    with contextlib.suppress(OSError):  # A read-only cache may already hold the archive.
        entries.hold(entry_dir)
    if not os.path.isdir(folder):
        _unpack_once(path, entry.size, folder, cache_dir, encoding)
    with contextlib.suppress(FileNotFoundError):
        warn_once(f"{path}: {Path(entry_dir, _WARNING_FILE).read_text('utf-8')} {_NAMES_FIX}")
    return folder


def _unpack_once(path: str, size: int, folder: str, cache_dir: str, encoding: str | None) -> None:
    entry_dir = os.path.dirname(folder)
    partial = f"{entry_dir}/.partial"
    with cache.writing(entry_dir):
        entries.hold(entry_dir)
        lock = filelock.FileLock(f"{entry_dir}/.unpacking")
        lock.acquire()  # If several jobs start together, only one unpacks.
    try:
        if not os.path.isdir(folder):
            log.info(f"Unpacking {path} into {entry_dir}.")
            shutil.rmtree(partial, ignore_errors=True)
            entries.make_room(cache_dir, needed_bytes=2 * size)
            with library_errors(path), files_at(path).open(path) as file:
                limits = _Limits(path, size, shutil.disk_usage(entry_dir).free)
                is_zip = _is_zip(path)
                members = (
                    _zip_members(file, limits, encoding, entry_dir)
                    if is_zip
                    else _tar_members(file, limits)
                )
                _unpack(path, members, partial)
            if hasattr(os, "sync"):
                os.sync()
            os.rename(partial, folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        lock.release()
        if not os.path.isdir(folder):
            entries.release(entry_dir)
            entries.delete(entry_dir)


class _Limits:
    """Refuses an archive whose members state too large a size, before any byte is written."""

    def __init__(self, path: str, packed_bytes: int, free_bytes: int) -> None:
        self.path = path
        self.packed_bytes = packed_bytes
        self.free_bytes = free_bytes

    def check(self, files: int, size: int) -> None:
        size += files * _BLOCK_BYTES
        if files > MAX_FILES or size > MAX_BYTES:
            problem = f"holds over {MAX_FILES:,} files, or over {MAX_BYTES // 2**30} GiB"
        elif size > max(MAX_RATIO * self.packed_bytes, _ANY_RATIO_BYTES):
            problem = f"unpacks to over {MAX_RATIO} times its size, which images never do"
        elif size > self.free_bytes:
            raise UserError(
                f"train_dataset.cache_dir: has no room to unpack {self.path}. Choose another "
                "folder."
            )
        else:
            return
        raise UserError(f"{self.path}: {problem}. If you trust it, unpack it, and name the folder.")


def _tar_members(file: BinaryIO, limits: _Limits) -> Iterator[_Member]:
    size = 0
    with tarfile.open(fileobj=file) as archive:
        for count, member in enumerate(iter(archive.next, None), 1):
            cast(Any, archive).members.clear()  # `tarfile` would keep every member in memory.
            size += member.size
            limits.check(count, size)
            if member.isfile():
                yield _Member(member.name, cast(IO[bytes], archive.extractfile(member)))
            elif member.islnk() or member.issym():
                parent = os.path.dirname(member.name) if member.issym() else ""
                yield _Member(member.name, os.path.join(parent, member.linkname))
        check_tar_is_whole(archive)
        # Reading to the end makes the decompressor verify its checksum.
        while archive.fileobj.tell() < archive.offset + 2**24 and archive.fileobj.read(2**20):
            pass


def check_tar_is_whole(archive: tarfile.TarFile) -> None:
    """Raises EOFError unless the tar's end marker follows. Call it after the last member.

    `tarfile` reports no error for an archive that is cut off between two members.
    """
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError("it is cut off or damaged")


def _zip_members(
    file: BinaryIO, limits: _Limits, encoding: str | None, entry_dir: str
) -> Iterator[_Member]:
    # The count is checked first, because listing millions of members takes a minute.
    if end := cast(Any, zipfile)._EndRecData(file):
        limits.check(end[cast(Any, zipfile)._ECD_ENTRIES_TOTAL], 0)
    with zipfile.ZipFile(file) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        limits.check(len(members), sum(member.file_size for member in members))
        if any(member.flag_bits & 1 for member in members):
            raise UserError(f"{limits.path}: has a password. Unpack it, and name the folder.")
        if any(member.compress_type not in _ZIP_METHODS for member in members):
            raise UserError(
                f"{limits.path}: is compressed in a way that Python cannot read, such as the "
                "Deflate64 of Windows. Unpack it with Explorer or 7-Zip, and name the folder."
            )
        names, doubt = _decode_names(members, limits.path, encoding)
        if doubt:
            Path(entry_dir, _WARNING_FILE).write_text(doubt, "utf-8")
        for member, name in zip(members, names, strict=True):
            with archive.open(member) as content:
                yield _Member(name.replace("\\", "/"), content)


def _is_zip(path: str) -> bool:
    return path.lower().endswith(".zip")


def _decode_names(
    members: list[zipfile.ZipInfo], path: str, stated: str | None
) -> tuple[list[str], str | None]:
    """Returns the members' names, and a warning if their encoding had to be guessed."""
    names = list(map(_name_in_unicode, members))
    # `zipfile` has decoded the other names as cp437, which has a character for every byte.
    raw_names = {
        index: members[index].orig_filename.encode("cp437")
        for index, known_name in enumerate(names)
        if not known_name
    }
    guess = encoding_of(b"\n".join(raw_names.values()))
    encoding = stated or _DOS_CODE_PAGES.get(guess, guess)
    try:
        decoded = {index: name.decode(encoding) for index, name in raw_names.items()}
    except (UnicodeError, LookupError):
        raise UserError(f"{path}: its names are not in {encoding}. {_NAMES_FIX}") from None
    doubt = None if stated else encoding_warning("\n".join(decoded.values()), encoding)
    return [name or decoded[index] for index, name in enumerate(names)], doubt


def _name_in_unicode(member: zipfile.ZipInfo) -> str | None:
    """Returns a member's name if the zip stores it as UTF-8, or else None.

    Python 3.11 ignores the Unicode Path field, which WinRAR and Info-ZIP write.
    """
    if member.flag_bits & _UTF_8_FLAG:
        return member.filename
    extra = member.extra
    while len(extra) >= 4:
        field, length = struct.unpack_from("<HH", extra)
        value, extra = extra[4 : 4 + length], extra[4 + length :]
        if field == _UNICODE_PATH_FIELD:
            # The field is stale if the file has been renamed since.
            checksum = zlib.crc32(member.orig_filename.encode("cp437"))
            return value[5:].decode() if value[1:5] == struct.pack("<I", checksum) else None
    return None


def _unpack(path: str, members: Iterator[_Member], folder: str) -> None:
    """Writes the members into `folder`. It makes no symbolic link, so no path can lead outside."""

    def target_of(name: str) -> str:
        if os.path.isabs(name) or os.path.normpath(name).split("/")[0] == "..":
            raise UserError(f"{path}: {name} is outside the archive. Pack it again without that.")
        return os.path.normpath(f"{folder}/{name}")

    os.makedirs(folder)
    links = {}
    for name, content in members:
        target = target_of(name)
        os.makedirs(os.path.dirname(target), exist_ok=True)
        if isinstance(content, str):
            links[target] = target_of(content)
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
