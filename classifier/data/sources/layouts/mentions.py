"""Searches files of any format for the names of images."""

import os
import re
import zlib
from collections.abc import Iterable, Sequence

from classifier.data.split_names import split_among, words
from classifier.runtime.files import files_at

_SEARCHED = (
    *(".csv", ".tsv", ".txt", ".lst", ".list", ".dat", ".arff", ".json", ".jsonl", ".ndjson"),
    *(".xml", ".yaml", ".yml", ".mat", ".pkl", ".pickle", ".xls", ".ods"),
)
_HARMLESS = re.compile(
    r"readme|licen[cs]e|credit|attribution|copyright|md5|sha\d|checksum|hash|\burls?\b"
    r"|b?box|landmark|keypoint|\bsizes?\b|caption"
)
_OF_SPLITS = {"split", "splits", "partition", "setid"}
_OF_LABELS = re.compile(r"label|anno|truth|target")
_SAMPLED_IMAGES, _MOST_FILES = 40, 50
_MOST_FILE_BYTES, _MOST_BYTES = 2**26, 2**28
_MATLAB_HEADER_BYTES = 128


def likely_labels(images: Sequence[str], files: Iterable[str]) -> list[str]:
    """Returns the files that together name most of the images, or are called as labels are."""
    searched = (path for path in files if path.lower().endswith(_SEARCHED))
    nearest = sorted(searched, key=lambda path: path.count("/"))[:_MOST_FILES]
    candidates = [path for path in nearest if not (is_harmless(path) or _is_ours_or_hidden(path))]
    sample = [os.path.basename(path) for path in images[:: len(images) // _SAMPLED_IMAGES + 1]]
    naming, named, left = list[str](), set[str](), _MOST_BYTES
    for path in candidates if sample else ():
        data = _content(path, min(left, _MOST_FILE_BYTES))
        left -= len(data)
        mine = {name for name in sample if _is_in(name, data)}
        if mine:
            naming.append(path)
            named |= mine
    is_most = 2 * len(named) > len(set(sample))
    by_name = filter(_is_called_as_labels_are, candidates)
    # A file of labels that is cut off names only some.
    naming = [path for path in naming if is_most or any(map(_OF_LABELS.search, _words(path)))]
    return sorted({*by_name, *naming})


def is_harmless(path: str) -> bool:
    """Returns whether its name says that it holds neither labels nor splits."""
    name = re.sub(r"[\W_]", " ", os.path.basename(path).lower())
    return bool(_HARMLESS.search(name)) and not is_named_for_splits(path) and "label" not in name


def is_named_for_splits(path: str) -> bool:
    return bool(_OF_SPLITS & set(_words(path)) or split_among(" ".join(_words(path))))


def _is_called_as_labels_are(path: str) -> bool:
    """MATLAB's files, and lists of splits, often go by the images' numbers."""
    if not path.lower().endswith(".mat"):
        return not _OF_SPLITS.isdisjoint(_words(path))
    return is_named_for_splits(path) or any(map(_OF_LABELS.search, _words(path)))


def _words(path: str) -> list[str]:
    return words(os.path.splitext(os.path.basename(path))[0])


def _is_ours_or_hidden(path: str) -> bool:
    """A run's own files name the images too."""
    folder, name = os.path.split(path)
    runs = (f"{folder}/run.json", f"{os.path.dirname(folder)}/run.json")
    return name.startswith(".") or any(map(files_at(path).exists, runs))


def _content(path: str, most: int) -> bytes:
    """MATLAB compresses each variable, and stores text in two bytes a letter."""
    try:
        data = files_at(path).read_range(path, 0, most)
    except OSError:
        return b""
    pieces, at = [data], _MATLAB_HEADER_BYTES
    while path.lower().endswith(".mat") and at + 8 < len(data) and sum(map(len, pieces)) < most:
        length = int.from_bytes(data[at + 4 : at + 8], "little")
        try:
            pieces.append(zlib.decompressobj().decompress(data[at + 8 : at + 8 + length], most))
        except zlib.error:
            break
        at += 8 + length
    return b"".join(pieces).replace(b"\0", b"")


def _is_in(name: str, data: bytes) -> bool:
    """A short name, or a bare number, counts only with its ending: any file has a `1` in it."""
    stem = os.path.splitext(name)[0]
    is_telling = len(stem) > 3 and (stem.startswith("0") or len(stem) > 5 or not stem.isdecimal())
    wanted = os.fsencode(stem if is_telling else name)
    whole = rb"%s(?<![0-9]%s)(?![0-9])" % (re.escape(wanted), re.escape(wanted))
    return wanted in data and bool(re.search(whole, data))


def with_a_line_for_each_image(image_count: int, files: Iterable[str]) -> list[str]:
    """Returns the text files that are named as labels are, and have one line for each image."""
    named = [
        path
        for path in files
        if path.lower().endswith((".txt", ".csv")) and any(map(_OF_LABELS.search, _words(path)))
    ]
    return [
        path
        for path in named[:_MOST_FILES]
        if len(_content(path, _MOST_FILE_BYTES).splitlines()) == image_count
    ]
