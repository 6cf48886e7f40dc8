"""Zip and tar archives, unpacked once into the cache."""

import contextlib
import fcntl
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

from classifier.data import cache
from classifier.data import unpacked as entries
from classifier.data.sources.tables.formats import library_errors
from classifier.errors import UserError
from classifier.runtime.files import files_at, is_remote
from classifier.text import doubt_about, encoding_of, warn_once

log = logging.getLogger(__name__)
MAX_FILES = 1_000_000
MAX_BYTES = 200 * 2**30
MAX_RATIO = 100  # of unpacked to packed bytes, once there are more than `_ANY_RATIO_BYTES`
_ANY_RATIO_BYTES = 2**28
_BLOCK_BYTES = 4096  # what even an empty file takes
_UTF_8_FLAG = 0x800
_UNICODE_PATH_FIELD = 0x7075
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
# Windows writes a zip's names in the DOS code page of a language, and not in that of its text.
_DOS_CODE_PAGES = {"windows-1252": "cp850", "windows-1250": "cp852", "shift_jis": "cp932"}
_DOUBT = ".doubt"  # beside the unpacked folder, so that every job shows it
_NAMES_FIX = "State the dataset's `encoding`, such as gbk, cp932 or cp850."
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
    key = cache.stamp(f"{path}:names in {encoding}" if _is_zip(path) else path, entry)
    home = cache.entry_path(cache_dir, key, entries.ENDING)
    folder = f"{home}/{os.path.basename(path)}"
    with contextlib.suppress(OSError):  # a read-only cache may have it already
        entries.hold(home)
    if not os.path.isdir(folder):
        _unpack_once(path, entry.size, folder, cache_dir, encoding)
    with contextlib.suppress(FileNotFoundError):
        warn_once(f"{path}: {Path(home, _DOUBT).read_text('utf-8')} {_NAMES_FIX}")
    return folder


def _unpack_once(path: str, size: int, folder: str, cache_dir: str, encoding: str | None) -> None:
    home = os.path.dirname(folder)
    partial = f"{home}/.partial"
    with cache.writing(home):
        entries.hold(home)
        lock = os.open(home, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX)  # of jobs that start together, one unpacks
        if not os.path.isdir(folder):
            log.info(f"Unpacking {path} into {home}.")
            shutil.rmtree(partial, ignore_errors=True)
            entries.make_room(cache_dir, needed_bytes=2 * size)
            with library_errors(path), files_at(path).open(path) as file:
                limits = _Limits(path, size, shutil.disk_usage(home).free)
                is_zip = _is_zip(path)
                members = _of_zip(file, limits, encoding, home) if is_zip else _of_tar(file, limits)
                _unpack(path, members, partial)
            os.sync()
            os.rename(partial, folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
        os.close(lock)
        if not os.path.isdir(folder):
            entries.release(home)
            entries.delete(home)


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


def _of_tar(file: BinaryIO, limits: _Limits) -> Iterator[_Member]:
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
        check_tar_is_whole(archive)
        while archive.fileobj.tell() < archive.offset + 2**24 and archive.fileobj.read(2**20):
            pass  # to the checksum of a compressed one


def check_tar_is_whole(archive: tarfile.TarFile) -> None:
    """Call it after the last member. A tar that is cut off between two ends without an error."""
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError("it is cut off or damaged")


def _of_zip(file: BinaryIO, limits: _Limits, encoding: str | None, home: str) -> Iterator[_Member]:
    if end := cast(Any, zipfile)._EndRecData(file):  # listing millions of members takes a minute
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
        names, doubt = _names(members, limits.path, encoding)
        if doubt:
            Path(home, _DOUBT).write_text(doubt, "utf-8")
        for member, name in zip(members, names, strict=True):
            with archive.open(member) as content:
                yield _Member(name.replace("\\", "/"), content)


def _is_zip(path: str) -> bool:
    return path.lower().endswith(".zip")


def _names(
    members: list[zipfile.ZipInfo], path: str, stated: str | None
) -> tuple[list[str], str | None]:
    """Returns the members' names, and a doubt if their encoding had to be guessed."""
    names = list(map(_name_in_unicode, members))
    # `zipfile` has decoded those as cp437, which has a character for every byte.
    bare = {at: members[at].orig_filename.encode("cp437") for at, x in enumerate(names) if not x}
    guess = encoding_of(b"\n".join(bare.values()))
    encoding = stated or _DOS_CODE_PAGES.get(guess, guess)
    try:
        decoded = {at: name.decode(encoding) for at, name in bare.items()}
    except (UnicodeError, LookupError):
        raise UserError(f"{path}: its names are not in {encoding}. {_NAMES_FIX}") from None
    doubt = None if stated else doubt_about("\n".join(decoded.values()), encoding)
    return [name or decoded[at] for at, name in enumerate(names)], doubt


def _name_in_unicode(member: zipfile.ZipInfo) -> str | None:
    """Python 3.11 ignores the Unicode Path field, which WinRAR and Info-ZIP write."""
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
