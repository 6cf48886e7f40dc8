"""Searches files of any format for the names of images, to find labels that would go unused."""

import os
import re
import zlib
from collections.abc import Iterable, Sequence

from classifier.data.split_names import split_in_words, words
from classifier.runtime.files import files_at

_SEARCHED_EXTENSIONS = (
    *(".csv", ".tsv", ".txt", ".lst", ".list", ".dat", ".arff", ".json", ".jsonl", ".ndjson"),
    *(".xml", ".yaml", ".yml", ".mat", ".pkl", ".pickle", ".xls", ".ods"),
)
_HARMLESS_NAME = re.compile(
    r"readme|licen[cs]e|credit|attribution|copyright|md5|sha\d|checksum|hash|\burls?\b"
    r"|b?box|landmark|keypoint|\bsizes?\b|caption"
)
_SPLIT_WORDS = {"split", "splits", "partition", "setid"}
_LABEL_WORD = re.compile(r"label|anno|truth|target")
_SAMPLED_IMAGES = 40
_MAX_FILES = 50
_MAX_FILE_BYTES = 2**26
_MAX_TOTAL_BYTES = 2**28
_MATLAB_HEADER_BYTES = 128


def likely_label_files(images: Sequence[str], files: Iterable[str]) -> list[str]:
    """Returns the files that may hold the images' labels or splits.

    These are the files that together mention most of the images, and the files whose own names
    suggest labels or splits.
    """
    searchable = (path for path in files if path.lower().endswith(_SEARCHED_EXTENSIONS))
    shallowest = sorted(searchable, key=lambda path: path.count("/"))[:_MAX_FILES]
    candidates = [
        path for path in shallowest if not (is_harmless(path) or _is_hidden_or_of_a_run(path))
    ]
    sample = {os.path.basename(path) for path in images[:: len(images) // _SAMPLED_IMAGES + 1]}
    mentioning = list[str]()
    mentioned = set[str]()
    bytes_left = _MAX_TOTAL_BYTES
    for path in candidates if sample else ():
        data = _searchable_bytes(path, min(bytes_left, _MAX_FILE_BYTES))
        bytes_left -= len(data)
        if names := {name for name in sample if _is_mentioned(name, data)}:
            mentioning.append(path)
            mentioned |= names
    if 2 * len(mentioned) <= len(sample):
        # A file of labels that was cut off mentions only some images, so its name has to decide.
        mentioning = list(filter(_is_named_for_labels, mentioning))
    return sorted({*filter(_may_list_image_numbers, candidates), *mentioning})


def with_a_line_for_each_image(image_count: int, files: Iterable[str]) -> list[str]:
    """Returns the text files whose names suggest labels, and that have one line for each image."""
    candidates = [
        path
        for path in files
        if path.lower().endswith((".txt", ".csv")) and _is_named_for_labels(path)
    ]
    return [
        path
        for path in candidates[:_MAX_FILES]
        if len(_searchable_bytes(path, _MAX_FILE_BYTES).splitlines()) == image_count
    ]


def is_harmless(path: str) -> bool:
    """Tells whether a file's name shows that it holds no labels or splits, as `LICENSE` does."""
    name = re.sub(r"[\W_]", " ", os.path.basename(path).lower())
    if is_named_for_splits(path) or "label" in name:
        return False
    return bool(_HARMLESS_NAME.search(name))


def is_named_for_splits(path: str) -> bool:
    """Tells whether a file's name has a word such as `split`, `partition` or `train`."""
    name_words = _name_words(path)
    return bool(_SPLIT_WORDS & set(name_words) or split_in_words(" ".join(name_words)))


def _is_named_for_labels(path: str) -> bool:
    return any(map(_LABEL_WORD.search, _name_words(path)))


def _may_list_image_numbers(path: str) -> bool:
    """Tells whether a file's name alone makes it a likely file of labels or splits.

    MATLAB files and lists of splits often refer to images by number, so a search finds no names.
    """
    if path.lower().endswith(".mat"):
        return is_named_for_splits(path) or _is_named_for_labels(path)
    return not _SPLIT_WORDS.isdisjoint(_name_words(path))


def _name_words(path: str) -> list[str]:
    return words(os.path.splitext(os.path.basename(path))[0])


def _is_hidden_or_of_a_run(path: str) -> bool:
    """Tells whether a file is hidden, or is in a run directory, whose reports name images too."""
    folder, name = os.path.split(path)
    run_files = (f"{folder}/run.json", f"{os.path.dirname(folder)}/run.json")
    return name.startswith(".") or any(map(files_at(path).exists, run_files))


def _searchable_bytes(path: str, max_bytes: int) -> bytes:
    """Returns the start of a file, in a form in which names can be searched for.

    MATLAB compresses each variable and stores two bytes for each letter, so its variables are
    decompressed and all zero bytes are removed.
    """
    try:
        data = files_at(path).read_range(path, 0, max_bytes)
    except OSError:
        return b""
    pieces = [data]
    is_matlab = path.lower().endswith(".mat")
    offset = _MATLAB_HEADER_BYTES
    while is_matlab and offset + 8 < len(data) and sum(map(len, pieces)) < max_bytes:
        length = int.from_bytes(data[offset + 4 : offset + 8], "little")
        variable = data[offset + 8 : offset + 8 + length]
        try:
            pieces.append(zlib.decompressobj().decompress(variable, max_bytes))
        except zlib.error:
            break
        offset += 8 + length
    return b"".join(pieces).replace(b"\0", b"")


def _is_mentioned(name: str, data: bytes) -> bool:
    """Tells whether an image's name occurs in the data, and not as part of a longer number.

    A short stem or a small number counts only with its extension, since any file has a `1` in it.
    """
    stem = os.path.splitext(name)[0]
    is_distinctive = len(stem) > 3 and (
        stem.startswith("0") or len(stem) > 5 or not stem.isdecimal()
    )
    wanted = os.fsencode(stem if is_distinctive else name)
    whole = rb"%s(?<![0-9]%s)(?![0-9])" % (re.escape(wanted), re.escape(wanted))
    return wanted in data and bool(re.search(whole, data))
